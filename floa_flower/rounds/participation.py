"""The steps of a round between training and transmission, and the accounting after it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.parameters.layout import Layout
from floa_flower.radio import Aggregate, Link, Memory, Round, Scheme
from floa_flower.radio.feedback import Feedback, record_delivery
from floa_flower.radio.memory import Arrays, forbid_mutation, replace_namespace
from floa_flower.rounds import costs
from floa_flower.rounds.computing import has_workload
from floa_flower.rounds.downlink import record_reception
from floa_flower.rounds.encoding import EncodedUpdate
from floa_flower.rounds.network import Network, open_namespace
from floa_flower.rounds.privacy import build_selector_error
from floa_flower.rounds.selection import Schedule, TrainedDevices

_DEADLINE_KEY = "deadline was met"  # In `Memory.server`.


@dataclass(frozen=True, eq=False)
class Attendance:
    """What is known of a round's devices, apart from their updates.

    Attributes:
        schedule: The selector's choice, if it was asked.
        listener_ids: All devices that were sent the model, if some of them gave no update.
        metrics: What each device reported, which states its work.
        stateful_ids: The devices that store their encoder's memory themselves.
        lost_ids: The devices that may have encoded an update that never arrived.
    """

    schedule: Schedule | None = None
    listener_ids: Sequence[int] = ()
    metrics: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    stateful_ids: frozenset[int] = frozenset()
    lost_ids: frozenset[int] = frozenset()


class Participation:
    """Decides which of the encoded `updates` are transmitted, and then adds up the round's costs.

    Attributes:
        mean_weights: (devices,) the weights of the true mean, which leaves out late devices.
        sent_weights: (devices,) the weights of the transmitted sum. Their total may differ from that of `mean_weights`.
    """

    def __init__(
        self,
        network: Network,
        scheme: Scheme,
        round: Round,
        updates: Mapping[int, EncodedUpdate],
        weights: NDArray,
        attendance: Attendance,
        memory: Memory,
    ) -> None:
        self._network, self._scheme, self._round, self._updates = network, scheme, round, list(updates.values())
        self._attendance, self._memory, self._cost = attendance, memory, costs.RoundCost()
        self._is_on_time = self._apply_deadline()
        self.mean_weights = self.sent_weights = weights * self._is_on_time
        self._trained: TrainedDevices | None = None
        if (schedule := attendance.schedule) and self.mean_weights.any():
            self.sent_weights = self.mean_weights * self._weigh_devices(schedule)

    def _apply_deadline(self) -> NDArray[np.bool_]:
        network, metrics, update_ids = self._network, self._attendance.metrics, self._round.device_ids.tolist()
        if not network.computing:
            return np.ones(len(update_ids), bool)
        # A device whose update was rejected has computed too.
        device_ids = [*update_ids, *sorted(k for k in metrics.keys() - update_ids if has_workload(metrics[k]))]
        if not device_ids:
            return np.ones(0, bool)
        round = replace(self._round, device_ids=np.array(device_ids))
        seconds, watts = network.computing.compute_load([metrics[k] for k in device_ids], round)
        is_on_time = seconds <= (deadline_s := network.deadline_s or np.inf)
        if not is_on_time.any() and _DEADLINE_KEY not in self._memory.server:
            raise ValueError(
                f"no device meets deadline_s={deadline_s}: the fastest needs {seconds.min():.4g} s; raise it"
            )
        seconds = np.minimum(seconds, deadline_s)  # A late device stops at the deadline.
        late_count = int(np.count_nonzero(~is_on_time))
        self._cost = costs.RoundCost(
            computing_s=float(seconds.max()), computing_j=float(seconds @ watts), late_devices=late_count
        )
        return is_on_time[: len(update_ids)]

    def _weigh_devices(self, schedule: Schedule) -> NDArray:
        mask, selector, candidates = self._is_on_time, self._network.selection, schedule.candidates
        round = replace(candidates.round, device_ids=self._round.device_ids[mask])
        probes = [update.probe for update in self._updates]

        def get_norms() -> NDArray:
            if self._network.privacy:
                raise build_selector_error(selector, "reads the norm of the devices' updates")
            return np.linalg.norm(np.array(probes, float), axis=1)[mask]

        weights = self.mean_weights[mask] / self.mean_weights.sum()
        self._trained = TrainedDevices(round, candidates.count, self._scheme.uplink, weights, get_norms)
        with forbid_mutation(selector):
            result: Any = selector.weigh(self._trained)
        factors = np.ones(len(mask))
        if result is not None:
            if np.shape(result) != weights.shape or not (np.isfinite(result) & np.greater_equal(result, 0)).all():
                expected = f"{len(weights)} finite nonnegative factors"
                raise ValueError(f"{type(selector).__name__}.weigh must return {expected}, got {result!r:.80}")
            factors[mask] = result
        return factors

    def finish(
        self, layout: Layout, link: Link, radio: Aggregate | None, memory: Memory
    ) -> tuple[Aggregate | None, costs.RoundCost, Memory]:
        """Return `radio` with the selector's reports on the round's `link`, the other costs, and the next memory."""
        if radio and self._trained and "norms" in vars(self._trained):
            radio = costs.add_norm_reports(radio, link, self._round, self._is_on_time)
        payload_length = self._updates[0].payload.length if self._updates else 0
        received_count = payload_length + layout.bypassing_count if radio and radio.active.any() else 0
        downlink_cost, server = self._count_downlink(layout, received_count, memory.server)
        server = self._inform_selector(radio, server)
        server = self._record_delivery(radio, server, memory.devices.keys())
        if self._network.deadline_s and self._updates:
            server = server | {_DEADLINE_KEY: np.array(True)}
        cost = replace(self._cost, **downlink_cost, **self._count_pilots(radio, payload_length))
        return radio, cost, Memory(server, memory.devices)

    def _count_downlink(self, layout: Layout, received_count: int, server: Arrays) -> tuple[dict[str, Any], Arrays]:
        round, downlink = self._round, self._network.downlink
        if not downlink or not (listener_ids := sorted({*self._attendance.listener_ids, *round.device_ids.tolist()})):
            return {}, server
        listeners = open_namespace("downlink", round.seed, round.number, listener_ids, self._memory)
        broadcast = Feedback.from_memory(self._memory.server).broadcast
        seconds, joules = costs.compute_downlink_cost(downlink, self._scheme, layout, listeners, broadcast)
        record_reception(listeners.memory, received_count)
        return {"downlink_s": seconds, "downlink_j": joules}, replace_namespace(server, "downlink", listeners.memory)

    def _inform_selector(self, radio: Aggregate | None, server: Arrays) -> Arrays:
        if not self._attendance.schedule:
            return server
        candidates, selector = self._attendance.schedule.candidates, self._network.selection
        energy_j, device_ids = np.zeros(len(candidates.device_ids)), self._round.device_ids
        if radio:
            is_known = np.isin(device_ids, candidates.device_ids)  # A restarted node may have a new id.
            energy_j[candidates.device_ids.searchsorted(device_ids[is_known])] = radio.device_energy_j[is_known]
        with forbid_mutation(selector):
            selector.observe(candidates, energy_j)
        if candidates.round.broadcast:
            raise ValueError("a selector cannot write to round.broadcast; only a scheme's components can")
        return replace_namespace(server, "selection", candidates.round.memory)

    def _record_delivery(self, radio: Aggregate | None, server: Arrays, server_encoded_ids: Iterable[int]) -> Arrays:
        device_ids, attendance = self._round.device_ids, self._attendance
        sender_ids = {*device_ids.tolist(), *attendance.lost_ids} & {*server_encoded_ids, *attendance.stateful_ids}
        # The selector's weights make up for a device that it did not draw, so that device must not send it again.
        is_delivered = ((self.mean_weights > 0) & (self.sent_weights == 0)) | (radio.active if radio else False)
        return record_delivery(server, self._round.number, sender_ids, device_ids[is_delivered].tolist())

    def _count_pilots(self, radio: Aggregate | None, payload_length: int) -> dict[str, Any]:
        if not self._scheme.link.pilot_symbols:
            return {}
        groups = [self._attendance.schedule and self._attendance.schedule.candidates, self._trained]
        sounded_ids = set().union(*(group.device_ids.tolist() for group in groups if group and "gains" in vars(group)))
        sender_ids = self._round.device_ids[(self.sent_weights > 0) & ~radio.blocked].tolist() if radio else []
        group_count = min(self._network.defense.groups, len(sender_ids)) if self._network.defense else 1
        seconds, joules = costs.compute_pilot_cost(self._scheme, payload_length, sender_ids, sounded_ids, group_count)
        return {"pilot_s": seconds, "pilot_j": joules}
