"""The device's half of a round. It runs on the device under the mod, and otherwise on the server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from floa_flower.parameters.layout import Layout, Update
from floa_flower.radio.arrays import Array, get_namespace, to_device, to_numpy
from floa_flower.radio.encoders import Analog, Encoder, encode_updates, is_batch_encoder
from floa_flower.radio.error_measurement import compute_probe
from floa_flower.radio.feedback import Feedback
from floa_flower.radio.memory import Arrays, copy_arrays
from floa_flower.radio.payload import MAX_ENTRY_MAGNITUDE, NotFiniteError, Payload, compute_row_max_abs
from floa_flower.radio.randomness import Sender
from floa_flower.radio.scheme import validate_metrics


@dataclass(frozen=True, eq=False)
class EncodedUpdate:
    """What one device sends. `changed` and `bypassing` are those of its Update.

    Attributes:
        payload: The signal for the radio.
        probe: (at most 256,) a random projection of the update, from which the simulator measures the error.
        metrics: What the encoder reported.
        memory: The encoder's next memory. It is not on the wire.
    """

    payload: Payload
    changed: NDArray[np.bool_]
    bypassing: list[NDArray]
    probe: NDArray
    metrics: dict[str, float]
    memory: Arrays = field(default_factory=dict)


class _Device(NamedTuple):
    id: int
    changed: NDArray[np.bool_]
    bypassing: list[NDArray]
    memory: Arrays


@dataclass(frozen=True, eq=False)
class RoundEncoder:
    """Encodes the updates of one round. No method modifies an argument."""

    encoder: Encoder
    layout: Layout
    seed: int
    round_number: int
    feedback: Feedback = field(default_factory=Feedback)

    def encode_update(self, update: Update, device_id: int, memory: Arrays) -> EncodedUpdate:
        """Encode one device's update. Raise NotFiniteError if its payload is not finite."""
        return self._encode(update.vector[None], [_Device(device_id, update.changed, update.bypassing, memory)])[0]

    def encode_cohort(
        self,
        vectors: Array,
        device_ids: Sequence[int],
        memories: Mapping[int, Arrays],
        bypassing: Sequence[list[NDArray]] | None = None,
    ) -> list[EncodedUpdate | ValueError]:
        """Encode several devices' updates at once, on the processor that holds them.

        Args:
            vectors: (devices, entries) updates, in any array API library.
            device_ids: (devices,) their ids.
            memories: The encoder's memory by device id, for the devices that have one.
            bypassing: Each device's bypassing tensors. By default they are unchanged.

        Returns:
            For each device, its encoded update, or the reason why it is not valid.
        """
        layout, errors = self.layout, dict[int, ValueError]()
        bypassing = bypassing or [[layout.model[name] for name in layout.roles.bypassing]] * len(device_ids)
        max_abs = np.column_stack([compute_row_max_abs(vectors[:, span]) for span in layout.slices.values()])
        is_finite = max_abs.max(axis=1) <= MAX_ENTRY_MAGNITUDE
        errors.update((row, NotFiniteError()) for row in np.flatnonzero(~is_finite).tolist())
        for row, tensors in enumerate(bypassing) if layout.roles.bypassing else ():
            try:
                layout.validate_bypassing(tensors)
            except ValueError as error:
                errors.setdefault(row, error)
        rows = [row for row in range(len(device_ids)) if row not in errors]
        if errors and rows:
            vectors = get_namespace(vectors).take(vectors, to_device(np.array(rows), vectors), axis=0)
        devices = [
            _Device(device_ids[row], max_abs[row] > 0, bypassing[row], memories.get(device_ids[row], {}))
            for row in rows
        ]
        results = dict(zip(rows, self._encode_or_reject(vectors, devices) if rows else (), strict=True)) | errors
        return [results[row] for row in range(len(device_ids))]

    def split_cohort(
        self, vectors: Array, device_ids: Sequence[int], bypassing: Sequence[list[NDArray]] | None = None
    ) -> list[Update | ValueError]:
        """Validate several devices' updates as `encode_cohort` does, and return them on the host, not encoded."""
        results = replace(self, encoder=Analog()).encode_cohort(vectors, device_ids, {}, bypassing)
        return [
            result
            if isinstance(result, ValueError)
            else Update(to_numpy(result.payload.values), result.changed, result.bypassing)
            for result in results
        ]

    def _encode_or_reject(self, vectors: Array, devices: Sequence[_Device]) -> list[EncodedUpdate | ValueError]:
        try:
            return [*self._encode(vectors, devices)]
        except NotFiniteError as error:  # A payload can overflow although its update does not.
            if len(devices) == 1:
                return [error]
        return [self._encode_or_reject(vectors[row : row + 1, :], [device])[0] for row, device in enumerate(devices)]

    def _encode(self, vectors: Array, devices: Sequence[_Device]) -> list[EncodedUpdate]:
        sizes = [span.stop - span.start for span in self.layout.slices.values()]
        copy: Callable = dict if is_batch_encoder(self.encoder) else copy_arrays  # A built-in one modifies no array.
        senders = [
            Sender(
                self.seed,
                self.round_number,
                device.id,
                sum(compress(sizes, device.changed)),
                copy(device.memory),
                shapes=self.layout.shapes,
                **self.feedback.get_sender_fields(device.id),
            )
            for device in devices
        ]
        payloads = encode_updates(self.encoder, vectors, senders)
        probes = compute_probe(vectors, self.seed, self.round_number)
        return [
            EncodedUpdate(
                payload, device.changed, device.bypassing, probe, validate_metrics(sender.metrics), copy(sender.memory)
            )
            for payload, device, probe, sender in zip(payloads, devices, probes, senders, strict=True)
        ]
