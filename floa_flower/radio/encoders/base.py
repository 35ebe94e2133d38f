"""The `Encoder` role, and the identity encoder."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import Array, iter_row_tiles, to_read_only
from floa_flower.radio.memory import forbid_mutation, move_to_host
from floa_flower.radio.payload import Payload, PayloadKind, build_payloads
from floa_flower.radio.randomness import Round, Sender


class Encoder(ABC):
    """The role that converts an update to a payload, and the mean of the payloads back to an update.

    A subclass must implement `encode`.

    Attributes:
        derived_broadcast_keys: The keys of `Round.broadcast` that a device can compute from the received means. A
            digital downlink does not send them to devices that receive those means.
    """

    derived_broadcast_keys: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    def encode(self, update: NDArray, sender: Sender) -> Payload:
        """Encode one update, on the device.

        Args:
            update: (entries,) finite float32 or float64 values. The array is read-only.
            sender: The device's id, random generator, memory and metrics.

        Returns:
            A payload of the same kind and length as every other device's.
        """

    def encode_rows(self, updates: NDArray, senders: Sequence[Sender]) -> list[Payload]:
        """Encode several devices' updates. An override must match `encode`; its results are not validated.

        Args:
            updates: (devices, entries) finite values. The array is read-only.
            senders: One sender per row.

        Returns:
            One finite payload per row. Float values have the dtype of `updates`.

        Raises:
            ValueError: If `encode` returns an invalid payload.
        """
        return [_encode_and_validate(self, update, sender) for update, sender in zip(updates, senders, strict=True)]

    def decode(self, received: NDArray, round: Round) -> NDArray:
        """Convert the received mean to an update, on the server. The default is the identity.

        Args:
            received: (payload entries,) estimate of the weighted mean of the scaled payloads.
            round: The round. Its `memory` is the encoder's state on the server.

        Returns:
            (round.entries,) real values.
        """
        return received

    @property
    def resends_payloads(self) -> bool:
        """Whether a device sends an undelivered payload again. If so, a silenced device counts as zero in the mean."""
        return False

    def noise_gain(self, round: Round) -> float:
        """Get the factor by which a linear `decode` multiplies squared norms.

        Args:
            round: The round.

        Returns:
            The factor, or NaN, which makes `predicted_mse` NaN. The default is 1, or NaN if `decode` is overridden.
        """
        return 1.0 if type(self).decode is Encoder.decode else math.nan


class BatchEncoder(Encoder):
    """The base of the built-in encoders, which encode many rows at once on the device that holds them."""

    def encode(self, update: Array, sender: Sender) -> Payload:
        """Encode one update, as `Encoder.encode` specifies."""
        return self._encode_batch(update[None, :], [sender])[0]

    def encode_rows(self, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
        """Encode all rows at once, unless a subclass overrides `encode`."""
        is_overridden = type(self).encode is not BatchEncoder.encode
        return super().encode_rows(updates, senders) if is_overridden else self._encode_batch(updates, senders)

    @abstractmethod
    def _encode_batch(self, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
        """Encode one row or a tile of rows. It must modify neither `updates` nor an array in a sender's memory."""


@dataclass(frozen=True)
class Analog(BatchEncoder):
    """The identity encoder: a device sends its update at full precision."""

    def _encode_batch(self, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
        return build_payloads(updates)


def is_batch_encoder(encoder: Encoder) -> bool:
    """Return True if only built-in code encodes, so that the updates and the memory can stay on their device."""
    return type(encoder).encode is BatchEncoder.encode and type(encoder).encode_rows is BatchEncoder.encode_rows


def iter_batches(encoder: Encoder, updates: Array) -> Iterable[tuple[slice, Array]]:
    """Iterate over the slices of rows that `encoder` encodes at once, and their views."""
    if type(encoder) is Analog:  # It allocates nothing, and rows of one array are summed without a copy.
        return [(slice(0, updates.shape[0]), updates)]
    return iter_row_tiles(updates)


def encode_updates(encoder: Encoder, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
    """Encode finite updates. This is the only entry point, on devices and on the server.

    Args:
        encoder: A built-in encoder runs on the device of `updates`. Any other receives NumPy rows and NumPy memory.
        updates: (devices, entries) float32 or float64 values in any array library. They are not modified.
        senders: One sender per row, all of one seed and round. The encoder updates their memory and metrics.

    Returns:
        One payload per row. Its values may be a view of `updates`.

    Raises:
        ValueError: If `senders` does not match the rows, or the encoder returns an invalid payload or mutates itself.
    """
    if len(senders) != updates.shape[0]:
        raise ValueError(f"senders must have one item for each of {updates.shape[0]} updates, got {len(senders)}")
    if isinstance(updates, np.ndarray):
        updates = to_read_only(updates)
    encode = encoder.encode_rows if is_batch_encoder(encoder) else partial(_encode_on_host, encoder)
    with forbid_mutation(encoder):
        return [payload for span, rows in iter_batches(encoder, updates) for payload in encode(rows, senders[span])]


def _encode_on_host(encoder: Encoder, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
    for sender in senders:
        move_to_host(sender.memory)
    # An encoder that modified an update would corrupt the reference mean.
    payloads = encoder.encode_rows(to_read_only(updates), senders)
    for sender in senders:  # `copy_arrays` would share a tensor that the encoder stored.
        move_to_host(sender.memory)
    return payloads


def _encode_and_validate(encoder: Encoder, update: NDArray, sender: Sender) -> Payload:
    """Call `encoder.encode`, validate the payload, and convert its float values to the update's dtype."""
    payload = encoder.encode(update, sender)
    if not isinstance(payload, Payload) or np.ndim(payload.values) != 1 or not payload.length:
        raise ValueError(f"{type(encoder).__name__}.encode must return a Payload of one vector, got {payload!r:.80}")
    if payload.values is update and payload.scale == 1:
        return payload
    if payload.kind == PayloadKind.VALUES:
        if np.iscomplexobj(payload.values):
            raise ValueError(f"{type(encoder).__name__}.encode returned complex values; send real values instead")
        payload = Payload(np.ascontiguousarray(payload.values, update.dtype), float(payload.scale))
    payload.require_finite()
    return payload
