"""The middle of a round: the encoded updates cross the uplink, under the network's roles, and become a mean model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from floa_flower.parameters import Model
from floa_flower.parameters.layout import Layout
from floa_flower.radio import Aggregate, IdealUplink, Round, Scheme, Uplink
from floa_flower.radio.error_measurement import ReferenceMean, compute_probe
from floa_flower.radio.memory import Arrays, copy_arrays
from floa_flower.radio.scheme import average_metrics
from floa_flower.rounds.costs import add_transmission
from floa_flower.rounds.encoding import EncodedUpdate
from floa_flower.rounds.network import Network
from floa_flower.rounds.privacy import require_private_updates
from floa_flower.rounds.reconstruction import DecodedAggregate, reconstruct_mean
from floa_flower.rounds.statistics import compute_scales, count_exact_numbers, transmit_statistics


@dataclass(frozen=True, eq=False)
class RoundTransmitter:
    """Transmits one round's `updates`, which are in the order of `round.device_ids`.

    Attributes:
        uplink: The scheme's, with the round's interference.
        round: The round. Its `memory` is the flat `Memory.server`, which is not modified.
        mean_weights: (devices,) the weights of the mean.
        sent_weights: (devices,) the weights of the transmitted sum, of which one or more are positive.
    """

    network: Network
    scheme: Scheme
    uplink: Uplink
    layout: Layout
    round: Round
    updates: Sequence[EncodedUpdate]
    mean_weights: NDArray
    sent_weights: NDArray

    def transmit(self, starts: Sequence[Model]) -> tuple[Aggregate, DecodedAggregate | None, Arrays]:
        """Return the radio's result, the mean model if a device was received, and the server's next memory."""
        radio, bypassing = self._send_payloads(), [update.bypassing for update in self.updates]
        weights, memory = self.sent_weights / self.sent_weights.sum() * ~radio.blocked, dict(radio.memory.server)
        if self._statistic_scales and weights.any():
            radio, bypassing = self._send_statistics(radio, bypassing, weights)
        if not weights.any() or (any(self._changed.values()) and not radio.active.any()):
            return radio, None, memory
        layout, reference = self.layout, self._reference
        tensors = layout.unflatten(radio.estimate).items()
        estimates = {name: tensor for name, tensor in tensors if self._changed[layout.roles.ties.get(name, name)]}

        def is_near_zero(start: Model) -> bool:
            return reference.compute_squared_error(layout.flatten(start)) < reference.squared_norm

        remainders = None if self.network.is_exact(self.scheme) else memory
        mean = reconstruct_mean(layout, starts, estimates, bypassing, weights / weights.sum(), remainders, is_near_zero)
        return radio, mean, memory

    @cached_property
    def _reference(self) -> ReferenceMean:
        """The honest devices' mean, which is NaN if there are none."""
        round = self.round
        weights = self.mean_weights * ~np.isin(round.device_ids, round.boost.device_ids if round.boost else [])
        mean = weights / (weights.sum() or np.nan) @ np.array([update.probe for update in self.updates])
        return ReferenceMean(mean, partial(compute_probe, seed=round.seed, round=round.number))

    @cached_property
    def _changed(self) -> dict[str, bool]:
        """Whether any device changed each carried tensor. Under privacy, the server must not use that."""
        flags = np.any([update.changed for update in self.updates], axis=0) | bool(self.network.privacy)
        return dict(zip(self.layout.slices, flags, strict=True))

    @cached_property
    def _statistic_scales(self) -> Model:
        is_analog = self.network.statistics == "analog" and not isinstance(self.scheme.uplink, IdealUplink)
        return compute_scales(self.layout) if is_analog else {}

    def _send_payloads(self) -> Aggregate:
        layout, updates, round = self.layout, self.updates, self.round
        if self.network.privacy:
            require_private_updates(layout, updates)
        exact_count = layout.bypassing_count
        if self._statistic_scales:
            exact_count = count_exact_numbers(layout, self._statistic_scales, [update.bypassing for update in updates])
        # The radio estimates a mean, so a sum of other weights needs this factor. A vote has no magnitude to correct.
        scale = 1.0 if self.scheme.uplink.needs_signs else float(self.sent_weights.sum() / self.mean_weights.sum())
        metrics = average_metrics(update.metrics for update in updates)
        tensors = [] if layout.roles.differences else [layout.model[name] for name in layout.slices]
        radio = self.network.wrap_scheme(self.scheme, self.uplink).transmit(
            [update.payload for update in updates],
            self.sent_weights,
            replace(round, memory=copy_arrays(round.memory), metrics=metrics, model=tensors),
            replace(self._reference, mean=self._reference.mean / scale),
            layout.dtype,
            exact_number_count=exact_count,
            unchanged_slices=[s for name, s in layout.slices.items() if not self._changed[name] and s.stop > s.start],
        )
        if scale == 1:
            return radio
        errors = {name: getattr(radio, name) * scale**2 for name in ("mse", "predicted_mse", "channel_mse")}
        return replace(radio, estimate=radio.estimate * scale, **errors)

    def _send_statistics(
        self, radio: Aggregate, bypassing: list[list[NDArray]], weights: NDArray
    ) -> tuple[Aggregate, list[list[NDArray]]]:
        """Add their cost to `radio`, and replace every device's statistics with the received means."""
        mask = weights > 0
        senders = list(compress(bypassing, mask)), weights[mask], self.round.only(mask)
        means, cost = transmit_statistics(self.uplink, self.layout, self._statistic_scales, *senders)
        names = self.layout.roles.bypassing
        received = [[means.get(name, tensor) for name, tensor in zip(names, row, strict=True)] for row in bypassing]
        return add_transmission(radio, cost, mask), received
