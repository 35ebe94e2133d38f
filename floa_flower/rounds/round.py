"""The round: encode, transmit, decode and cost."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from floa_flower.parameters import Model
from floa_flower.parameters.layout import Layout, Update
from floa_flower.parameters.matching import ArrayMismatchError
from floa_flower.radio import Aggregate, Memory, Round, Scheme
from floa_flower.radio.arrays import Array
from floa_flower.radio.feedback import Feedback
from floa_flower.radio.payload import NotFiniteError
from floa_flower.rounds.attackers import apply_attack, build_boost, find_attackers
from floa_flower.rounds.costs import RoundCost
from floa_flower.rounds.encoding import EncodedUpdate, RoundEncoder
from floa_flower.rounds.network import Network
from floa_flower.rounds.participation import Attendance, Participation
from floa_flower.rounds.privacy import compute_max_epsilon
from floa_flower.rounds.reconstruction import DecodedAggregate
from floa_flower.rounds.transmission import RoundTransmitter
from floa_flower.validation import require_count


@dataclass(frozen=True, eq=False)
class RoundResult:
    """The outcome of one round.

    Attributes:
        memory: The next round's state: the server's arrays, and those of the devices that were encoded here.
        rejected: The reason for each device whose payload was not usable.
        device_ids: The other devices, in the order of `weights` and of the arrays in `radio`.
        weights: (devices,) their weights as given.
        radio: The costs and the error. None if no usable device has a positive weight.
        decoded: The decoded mean of the devices' models. None if no device was received.
        cost: The phases of the round other than the uplink.
        attacker_ids: The attackers among `device_ids`.
        epsilon: Under privacy, the highest epsilon that any device has spent so far.
    """

    memory: Memory
    rejected: dict[int, ValueError]
    device_ids: list[int]
    weights: NDArray
    radio: Aggregate | None
    decoded: DecodedAggregate | None
    cost: RoundCost
    attacker_ids: list[int]
    epsilon: float | None


def run_round(
    scheme: Scheme,
    layout: Layout,
    device_ids: Sequence[int],
    updates: Sequence[Update | EncodedUpdate | ValueError] | Array,
    weights: ArrayLike,
    *,
    seed: int,
    round_number: int,
    memory: Memory,
    starts: Mapping[int, Model] | None = None,
    network: Network | None = None,
    attendance: Attendance | None = None,
) -> RoundResult:
    """Send one round's updates over the air. No argument is modified.

    Args:
        scheme: The encoder and the uplink.
        layout: The global model and the layout of its update vector.
        device_ids: (devices,) distinct ids, which select each device's random draws and memory.
        updates: For each device its update, encoded or not, or the reason to reject it. Or else a (devices, entries)
            array of update vectors, in any array API library.
        weights: (devices,) nonnegative weights of the mean.
        seed: The run's seed.
        round_number: Counts from 1.
        memory: The previous result's, or an empty one.
        starts: The model that each device's update is subtracted from. By default the global model.
        network: The roles that act on every scheme. An attack requires updates that are not encoded, and a memory from
            `choose_attackers`. A privacy must come from `plan_rounds`.
        attendance: The schedule and the devices' reports, which `network` needs.

    Returns:
        The decoded mean, the costs and the next state. A device whose update is not finite is listed as rejected.

    Raises:
        ValueError: If an argument is invalid, or a component returns an invalid result or mutates itself.
    """
    require_count("round_number", round_number)
    update_count = len(updates) if isinstance(updates, Sequence) else updates.shape[0]
    if not np.shape(weights) == (update_count,) == (len(set(device_ids)),) == (len(device_ids),):
        raise ValueError(
            f"each of the {update_count} updates requires one weight and one distinct device id, "
            f"got weights of shape {np.shape(weights)} and device_ids={device_ids!r:.80}"
        )
    network = network or Network()
    encoder = RoundEncoder(scheme.encoder, layout, seed, round_number, Feedback.from_memory(memory.server))
    if network.attack:
        updates = updates if isinstance(updates, Sequence) else encoder.split_cohort(updates, device_ids)
        updates, memory = apply_attack(network, scheme, encoder, device_ids, updates, memory)
    elif not isinstance(updates, Sequence):
        updates = encoder.encode_cohort(updates, device_ids, memory.devices)
    encoded, rejected = _encode_remaining(encoder, dict(zip(device_ids, updates, strict=True)), memory)
    memories = memory.devices | {device: update.memory for device, update in encoded.items()}
    memory = Memory(memory.server, {device: arrays for device, arrays in memories.items() if arrays})
    usable_weights = np.asarray(weights, float)[[device in encoded for device in device_ids]]
    round = Round(seed, round_number, np.array(list(encoded), np.int64), layout.entry_count, shapes=layout.shapes)
    attacker_ids = round.device_ids[find_attackers(list(encoded), memory) & bool(network.attack)]
    participation = Participation(network, scheme, round, encoded, usable_weights, attendance or Attendance(), memory)
    uplink, memory = network.apply_interference(scheme.uplink, round, memory)
    radio = decoded = None
    if participation.sent_weights.any():
        boost = build_boost(network.attack, attacker_ids) if network.attack else None
        senders = list(encoded.values()), participation.mean_weights, participation.sent_weights
        transmitter = RoundTransmitter(
            network, scheme, uplink, layout, replace(round, memory=memory.server, boost=boost), *senders
        )
        radio, decoded, server_memory = transmitter.transmit([starts[k] if starts else layout.model for k in encoded])
        memory = Memory(server_memory, memory.devices)
    elif usable_weights.any():  # All devices were late, or the selector drew none.
        zeros, estimate = np.zeros(len(encoded)), np.zeros(layout.entry_count, layout.dtype)
        radio = Aggregate(estimate, zeros > 0, zeros > 0, zeros, zeros, is_silenced=True)
    radio, cost, memory = participation.finish(layout, uplink.link, radio, memory)
    epsilon = compute_max_epsilon(network.privacy, memory) if network.privacy else None
    return RoundResult(
        memory, rejected, list(encoded), usable_weights, radio, decoded, cost, attacker_ids.tolist(), epsilon
    )


def _encode_remaining(
    encoder: RoundEncoder, updates: Mapping[int, Update | EncodedUpdate | ValueError], memory: Memory
) -> tuple[dict[int, EncodedUpdate], dict[int, ValueError]]:
    """Encode the updates that are not encoded yet, and return the usable ones and the reasons to reject the others."""
    encoded: dict[int, EncodedUpdate] = {}
    rejected: dict[int, ValueError] = {}
    for device, update in updates.items():
        try:
            if isinstance(update, Update):
                update = encoder.encode_update(update, device, memory.devices.get(device, {}))
        except NotFiniteError as error:
            update = error
        if isinstance(update, ValueError):
            rejected[device] = update
        else:
            encoded[device] = update
    rejected |= _find_mismatched_payloads(encoded)
    return {device: update for device, update in encoded.items() if device not in rejected}, rejected


def _find_mismatched_payloads(encoded: Mapping[int, EncodedUpdate]) -> dict[int, ValueError]:
    """Reject the payloads that differ from the majority in kind or length, which only the encoder knows."""
    counts = Counter(update.payload.kind_and_length for update in encoded.values())
    return {
        device: ArrayMismatchError(
            f"payloads must be of one kind and length, got {update.payload.length} {update.payload.kind.name.lower()}"
        )
        for device, update in encoded.items()
        if 2 * counts[update.payload.kind_and_length] <= len(encoded)
    }
