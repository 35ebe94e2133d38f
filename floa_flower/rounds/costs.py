"""The time and the energy of a whole round. Its phases are consecutive: downlink, computing, pilots and uplink."""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from floa_flower.parameters.layout import Layout
from floa_flower.radio import Aggregate, IdealUplink, Link, Round, Scheme, Transmission
from floa_flower.radio.link import Cost
from floa_flower.rounds.downlink import BITS_PER_NUMBER, DigitalDownlink


@dataclass(frozen=True)
class RoundCost:
    """The phases other than the uplink, in seconds and in joules over all devices.

    Attributes:
        late_devices: The number of devices that missed the deadline.
    """

    downlink_s: float = 0.0
    downlink_j: float = 0.0
    computing_s: float = 0.0
    computing_j: float = 0.0
    pilot_s: float = 0.0
    pilot_j: float = 0.0
    late_devices: int = 0

    def to_row(self, airtime_s: float, energy_j: float) -> dict[str, float]:
        """Return the columns, with the totals that include the uplink's `airtime_s` and `energy_j`."""
        latency_s = self.downlink_s + self.computing_s + self.pilot_s + airtime_s
        total_energy_j = self.downlink_j + self.computing_j + self.pilot_j + energy_j
        return {"latency_s": latency_s, "total_energy_j": total_energy_j, **vars(self)}


def compute_downlink_cost(
    downlink: DigitalDownlink, scheme: Scheme, layout: Layout, round: Round, broadcast: Mapping[str, NDArray]
) -> tuple[float, float]:
    """Return the seconds and the joules of the broadcast to the devices of `round`, apart from blocked ones."""
    link = scheme.link
    if isinstance(scheme.uplink, IdealUplink) and not link.noise_mw:
        return 0.0, 0.0
    if not len((round := round.only(~link.blocked(link.channel.mean_gains(round)))).device_ids):
        return 0.0, 0.0
    derived_keys = broadcast.keys() & scheme.encoder.derived_broadcast_keys  # They are sent only with the model.
    exact_size = layout.bypassing_count + sum(broadcast[key].size for key in derived_keys)
    state_bits = sum(
        broadcast[key].size * _count_entry_bits(broadcast[key].dtype) for key in broadcast.keys() - derived_keys
    )
    symbols = downlink.count_symbols(link, round, layout.entry_count, exact_size, state_bits)
    seconds = symbols / link.bandwidth_hz
    return seconds, 1e-3 * downlink.receive_mw * seconds * len(round.device_ids)


def _count_entry_bits(dtype: np.dtype) -> int:
    return {"b": 1, "f": BITS_PER_NUMBER, "c": 2 * BITS_PER_NUMBER}.get(dtype.kind, min(8 * dtype.itemsize, 32))


def compute_pilot_cost(
    scheme: Scheme, payload_length: int, sender_ids: Collection[int], sounded_ids: Set[int], group_count: int
) -> tuple[float, float]:
    """Return the seconds and the joules of the pilots.

    Args:
        scheme: Its uplink determines the pilots of a sender.
        payload_length: The number of entries in a payload.
        sender_ids: The devices that were to transmit.
        sounded_ids: The devices whose gains the selector read. Each sends a pilot on each subcarrier.
        group_count: The number of groups in which the senders transmit. Each has its own joint pilot.

    Returns:
        The cost at the power limit. A sender's pilots for the selector serve the uplink too.
    """
    link, (block_count, is_joint) = scheme.link, scheme.uplink.count_pilots(payload_length)
    sounding_count, sounded_senders = link.channel.subcarriers, sum(k in sounded_ids for k in sender_ids)
    slot_count = pilot_count = sounding_count * len(sounded_ids)
    pilot_count += block_count * len(sender_ids) - min(block_count, sounding_count) * sounded_senders
    slot_count = slot_count + group_count * block_count * (pilot_count > slot_count) if is_joint else pilot_count
    slot_s = link.pilot_symbols / link.bandwidth_hz
    return slot_count * slot_s, 1e-3 * (link.power_mw + link.circuit_mw) * pilot_count * slot_s


def add_norm_reports(radio: Aggregate, link: Link, round: Round, has_reported: NDArray[np.bool_]) -> Aggregate:
    """Add one number of side information from each device in the mask `has_reported`."""
    has_reported = has_reported & ~link.blocked(link.channel.mean_gains(round))
    zeros = np.zeros(has_reported.sum())
    cost = link.cost(Transmission(zeros, zeros > 0, 0, zeros), 1, round.only(has_reported))
    return add_transmission(radio, cost, has_reported)


def add_transmission(radio: Aggregate, cost: Cost, sender_mask: NDArray[np.bool_]) -> Aggregate:
    """Add the cost of a further transmission, in which each device in `sender_mask` also reports one number."""
    energy_j = radio.device_energy_j.copy()
    energy_j[sender_mask] += cost.device_energy_j
    sums = {name: getattr(radio, name) + getattr(cost, name) for name in ("symbols", "side_symbols", "airtime_s")}
    side_information = radio.side_information + int(sender_mask.sum())
    return replace(radio, **sums, device_energy_j=energy_j, side_information=side_information)
