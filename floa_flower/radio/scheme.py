"""`Scheme` composes an encoder and an uplink, and measures the error of their estimate."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from floa_flower.radio.aligned.detectors import MajorityVote
from floa_flower.radio.aligned.uplink import AlignedUplink
from floa_flower.radio.arrays import (
    Array,
    get_namespace,
    get_numpy_dtype,
    promote_to_float,
    to_working_array,
)
from floa_flower.radio.encoders import Analog, Encoder, encode_updates, is_batch_encoder, iter_batches
from floa_flower.radio.error_measurement import ReferenceMean, compute_weighted_sum
from floa_flower.radio.feedback import Feedback, record_delivery, require_small_broadcast
from floa_flower.radio.link import Link
from floa_flower.radio.memory import (
    BROADCAST,
    Memory,
    copy_arrays,
    copy_component,
    forbid_mutation,
    join_namespaces,
    split_namespaces,
)
from floa_flower.radio.noncoherent import FskUplink
from floa_flower.radio.outcome import RESERVED_NAMES, Aggregate, Transmission
from floa_flower.radio.payload import MAX_ENTRY_MAGNITUDE, NotFiniteError, Payload, compute_row_max_abs
from floa_flower.radio.randomness import Round, Sender
from floa_flower.radio.signals import Signals, compute_squared_norm
from floa_flower.radio.uplink import IdealUplink, Uplink
from floa_flower.validation import require_count, require_instance, require_number


@dataclass(frozen=True)
class Scheme:
    """An encoder, which runs on each device, and an uplink, which the server simulates.

    Args:
        encoder: Converts updates to payloads, and the mean of the payloads back to an update.
        uplink: Estimates the weighted mean of the payloads.
        name: The label in results. A recipe sets it to its own name.

    Raises:
        ValueError: If a component has the wrong type, or the components are incompatible.
    """

    encoder: Encoder
    uplink: Uplink
    name: str = field(default="scheme", compare=False)

    def __post_init__(self) -> None:
        require_instance("encoder", self.encoder, Encoder)
        require_instance("uplink", self.uplink, Uplink)
        if self.uplink.needs_signs and isinstance(self.encoder, Analog):
            raise _build_encoder_error(self.encoder)
        self.link.channel.fading.require_size(antennas=self.uplink.receive_antennas)

    @property
    def link(self) -> Link:
        """The uplink's link."""
        return self.uplink.link

    @property
    def is_exact(self) -> bool:
        """Whether the estimate is the exact weighted mean of the updates."""
        return self == Scheme(Analog(), IdealUplink())

    def conditions(self) -> dict[str, Any]:
        """Return the settings that two schemes must share to be comparable. An ideal uplink has no link settings."""
        limit = {"power_limit": self.uplink.power_limit}
        if isinstance(self.uplink, IdealUplink):
            return limit
        link = vars(self.link) | {"channel": repr(self.link.channel), "antennas": self.uplink.receive_antennas}
        if not self.link.pilot_symbols:
            del link["pilot_symbols"]
        if self.link.channel.timing_offset > 0:
            link["carrier_index"] = self.link.channel.resolved_carrier_index
        return limit | link | ({} if self.link.esn0_db is None else {"noise_mw": None})

    def scale_vote_step(self, factor: float) -> Scheme:
        """Multiply the step of the scheme's majority vote, which a learning rate does not affect.

        Args:
            factor: a finite number above 0.

        Returns:
            A copy with the scaled step, or this scheme if its uplink does not need signs.

        Raises:
            ValueError: if `factor` is invalid, or the uplink needs signs but has no MajorityVote.
        """
        require_number("factor", factor, above=0)
        if not self.uplink.needs_signs:
            return self
        attribute = "detector" if isinstance(self.uplink, AlignedUplink) else "vote"
        vote = getattr(self.uplink, attribute) if isinstance(self.uplink, AlignedUplink | FskUplink) else self.uplink
        if not isinstance(vote, MajorityVote):
            raise ValueError(
                f"cannot scale the vote step by factor={factor}: {type(vote).__name__} needs signs, but only the step "
                "of a MajorityVote in AlignedUplink.detector or FskUplink.vote can be scaled"
            )
        require_number(f"step={vote.step} times factor={factor}", step := vote.step * factor, above=0)
        uplink = copy_component(self.uplink, **{attribute: copy_component(vote, step=step)})
        return copy_component(self, uplink=uplink)

    def require_size(self, *, rounds: int, devices: int | None = None) -> None:
        """Check that the channel has gains for a run of this size.

        Args:
            rounds: The number of rounds.
            devices: The number of devices, or None if it is unknown.

        Raises:
            ValueError: If the channel does not match the size.
        """
        self.link.channel.fading.require_size(rounds=rounds, devices=devices)

    def aggregate(
        self,
        updates: ArrayLike | Array,
        weights: ArrayLike | None = None,
        seed: int = 0,
        round: int = 1,
        memory: Memory | None = None,
        shapes: Sequence[tuple[int, ...]] | None = None,
    ) -> Aggregate:
        """Encode, transmit and decode one round of updates. No argument is modified.

        Args:
            updates: (devices, entries) real values. Row k belongs to the device with id k. An array on an
                accelerator is encoded and summed there.
            weights: (devices,) nonnegative weights of the mean. None means equal weights.
            seed: The seed of all random draws.
            round: The round number, from 1.
            memory: The `memory` of the previous round's result. None means empty.
            shapes: The shapes of the tensors in each row, in order. None means one vector.

        Returns:
            The estimate, the costs, the errors and the next memory.

        Raises:
            ValueError: If an argument is invalid, or a component returns an invalid result or mutates itself.
        """
        require_count("seed", seed, at_least=0)
        require_count("round", round)
        require_instance("memory", memory := memory or Memory(), Memory)
        updates = _validate_updates(updates)
        (devices, entries), dtype = updates.shape, get_numpy_dtype(updates)
        self.require_size(rounds=round, devices=devices)
        weights = np.ones(devices) if weights is None else weights
        normalized_weights = _normalize_weights(weights, devices)

        feedback, shapes = Feedback.from_memory(memory.server), _validate_shapes(shapes, entries)
        senders = [
            Sender(seed, round, k, entries, shapes=shapes, **feedback.get_sender_fields(k)) for k in range(devices)
        ]
        # A built-in encoder replaces the arrays in its memory instead of modifying them, so they need no copy.
        copy_memory = dict if is_batch_encoder(self.encoder) else copy_arrays
        for device in memory.devices.keys() & range(devices):
            senders[device].memory.update(copy_memory(memory.devices[device]))
        payloads = []
        for span, rows in iter_batches(self.encoder, updates):
            _require_finite_updates(rows, span.start)
            payloads += encode_updates(self.encoder, rows, senders[span])
        metrics = average_metrics(sender.metrics for sender in senders)
        server_round = Round(
            seed, round, np.arange(devices), entries, copy_arrays(memory.server), metrics, shapes=shapes
        )
        reference = ReferenceMean(compute_weighted_sum(normalized_weights, updates))
        result = self.transmit(payloads, weights, server_round, reference, dtype)
        memories = memory.devices | {sender.device_id: sender.memory for sender in senders}
        device_memories = {device: copy_memory(arrays) for device, arrays in memories.items() if arrays}
        stateful_ids = device_memories.keys() & range(devices)
        delivered_ids = np.flatnonzero(result.active).tolist()
        server_memory = record_delivery(result.memory.server, round, stateful_ids, delivered_ids)
        return replace(result, memory=Memory(server_memory, device_memories))

    def transmit(
        self,
        payloads: Sequence[Payload],
        weights: ArrayLike,
        round: Round,
        reference: ReferenceMean,
        dtype: DTypeLike,
        *,
        exact_number_count: int = 0,
        unchanged_slices: Sequence[slice] = (),
    ) -> Aggregate:
        """Transmit and decode updates that are already encoded. This is the server's part of `aggregate`.

        Args:
            payloads: One payload per device, in the order of `round.device_ids`. Their values may be in any array
                library.
            weights: (devices,) nonnegative weights of the mean.
            round: The round, whose `memory` is the flat `Memory.server`.
            reference: The true weighted mean, against which the error is measured.
            dtype: The floating-point type of the estimate.
            exact_number_count: The number of additional values that each device sends as side information.
            unchanged_slices: The entries that no device changed. Their estimate is set to zero.

        Returns:
            The estimate, the costs, the errors and the server's next memory.

        Raises:
            ValueError: If an argument is invalid, or a component returns an invalid result or mutates itself.
        """
        weights = _normalize_weights(weights, len(payloads))
        namespaces, other_arrays = split_namespaces(round.memory)
        round = replace(round, memory=namespaces["uplink"], namespaces=namespaces)
        with forbid_mutation(self):
            blocked = self.uplink.blocked(round)
            participants = ~blocked & (weights > 0)
            if participants.any():
                signals = Signals(list(compress(payloads, participants)), dtype)
                if not participants.all():
                    weights = weights[participants] / weights[participants].sum()
                baseline = None if unchanged_slices else reference
                result = self._run_uplink(signals, weights, round.only(participants), exact_number_count, baseline)
            else:
                empty = np.zeros(0)
                result = Aggregate(np.zeros(round.entries, dtype), empty > 0, empty > 0, empty, empty)
        require_small_broadcast(round.broadcast)
        for span in unchanged_slices:
            result.estimate[span] = 0
        error, squared_norm = reference.compute_squared_error(result.estimate), reference.squared_norm
        return replace(
            result,
            active=_scatter_by_mask(result.active, participants),
            blocked=blocked,
            is_silenced=not result.active.any() and bool(Signals(payloads, dtype).nonzero.any()),
            device_energy_j=_scatter_by_mask(result.device_energy_j, participants),
            device_power_mw=_scatter_by_mask(result.device_power_mw, participants),
            mse=error / round.entries,
            nmse=error / squared_norm if squared_norm else math.inf if error else 0.0,
            metrics=validate_metrics(round.metrics),
            memory=Memory(other_arrays | join_namespaces(namespaces)),
        )

    def _run_uplink(
        self, signals: Signals, weights: NDArray, round: Round, exact_number_count: int, reference: ReferenceMean | None
    ) -> Aggregate:
        if self.uplink.needs_signs and not signals.one_bit:
            raise _build_encoder_error(self.encoder)
        transmission = self.uplink.transmit(signals, weights, round)
        require_instance(f"the result of {type(self.uplink).__name__}.transmit", transmission, Transmission)
        if (channel_error := transmission.channel_error) is None:
            channel_error = compute_squared_norm(np.asarray(transmission.estimate), about=signals.weighted_sum(weights))
        if self.encoder.resends_payloads and (share := float(transmission.active_share)) != 1:
            # The silenced payloads arrive later, so making up for them now would count them twice.
            expected = None if transmission.expected is None else share * transmission.expected
            estimate, noise_error = share * transmission.estimate, share**2 * transmission.noise_error
            transmission = replace(transmission, estimate=estimate, expected=expected, noise_error=noise_error)
        encoder_round = round.select_namespace("encoder")
        predicted_error = self._predict_error(transmission, encoder_round, reference) if reference else math.nan
        return Aggregate(
            estimate=self._decode(transmission.estimate, encoder_round).astype(signals.dtype, copy=False),
            active=transmission.active,
            blocked=np.zeros(len(signals), bool),
            side_information=(transmission.reports + exact_number_count) * len(signals),
            predicted_mse=predicted_error / round.entries,
            channel_mse=channel_error / signals.entries,
            received_snr_db=-math.inf if transmission.snr == 0 else 10 * math.log10(transmission.snr),
            **vars(self.link.cost(transmission, transmission.reports + exact_number_count, round)),
        )

    def _predict_error(self, transmission: Transmission, round: Round, reference: ReferenceMean) -> float:
        gain = self.encoder.noise_gain(round)
        if transmission.expected is None or math.isnan(gain):
            return math.nan
        namespaces = round.namespaces | {BROADCAST: copy_arrays(round.broadcast)}
        round_copy = replace(round, memory=copy_arrays(round.memory), metrics={}, namespaces=namespaces)
        noiseless_error = reference.compute_squared_error(self._decode(transmission.expected, round_copy))
        return noiseless_error + gain * transmission.noise_error

    def _decode(self, received: NDArray, round: Round) -> NDArray:
        decoded = np.asarray(self.encoder.decode(received, round))
        if decoded.shape != (round.entries,) or decoded.dtype.kind == "c":
            raise ValueError(
                f"{type(self.encoder).__name__}.decode must return the update's {round.entries} real entries, "
                f"got {decoded.dtype} {decoded.shape}"
            )
        return decoded


def validate_metrics(metrics: Mapping[Any, Any]) -> dict[str, float]:
    """Return a component's metrics as floats. Raise ValueError for a non-scalar or a name in `RESERVED_NAMES`."""
    for name, value in metrics.items():
        is_number = isinstance(value, Real) or (np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf")
        if not isinstance(name, str) or name in RESERVED_NAMES or not is_number:
            raise ValueError(f"a metric must be one number with an unreserved name, got {name!r:.40}={value!r:.40}")
    return {name: float(value) for name, value in metrics.items()}


def average_metrics(device_metrics: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return each metric's mean over the devices that report it."""
    values = defaultdict(list)
    for metrics in filter(None, device_metrics):
        for name, value in validate_metrics(metrics).items():
            values[name].append(value)
    return {name: sum(samples) / len(samples) for name, samples in values.items()}


def _build_encoder_error(encoder: Encoder) -> ValueError:
    return ValueError(f"a majority vote cannot combine with {encoder}: use a one-bit encoder")


def _scatter_by_mask(values: NDArray, mask: NDArray[np.bool_]) -> NDArray:
    scattered = np.zeros(len(mask), values.dtype)
    scattered[mask] = values
    return scattered


def _validate_updates(updates: ArrayLike | Array) -> Array:
    """Return `updates` as a matrix of float32 or wider floats, on their device."""
    array = to_working_array(updates)
    xp = get_namespace(array)
    is_real = array.dtype.kind in "biuf" if xp is np else not xp.isdtype(array.dtype, "complex floating")
    if array.ndim != 2 or 0 in array.shape or not is_real:
        raise ValueError(f"updates must be a real (devices, entries) array, got {array.dtype} {tuple(array.shape)}")
    return promote_to_float(array)


def _validate_shapes(shapes: Sequence[tuple[int, ...]] | None, entries: int) -> tuple[tuple[int, ...], ...]:
    if shapes is None:
        return ((entries,),)
    are_shapes = all(np.ndim(shape) == 1 and all(isinstance(n, Integral) and n >= 0 for n in shape) for shape in shapes)
    if not are_shapes or sum(map(math.prod, shapes)) != entries:
        raise ValueError(f"shapes must be a list of shapes with {entries} entries in total, got {shapes!r:.80}")
    return tuple(map(tuple, shapes))


def _require_finite_updates(rows: Array, first_device: int) -> None:
    max_abs = compute_row_max_abs(rows)
    if not max_abs.max() <= MAX_ENTRY_MAGNITUDE:
        raise NotFiniteError(f"device {first_device + max_abs.argmax()}: {NotFiniteError()}")


def _normalize_weights(weights: ArrayLike, devices: int) -> NDArray[np.float64]:
    weights = np.asarray(weights, float)
    if weights.shape != (devices,):
        raise ValueError(f"weights must have the shape ({devices},), got {weights.shape}")
    if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise ValueError(f"weights must be finite and nonnegative with a positive sum, got {weights}")
    return weights / weights.sum()
