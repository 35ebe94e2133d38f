"""The encoded update that a device transmits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from floa_flower.radio.arrays import (
    Array,
    get_namespace,
    iter_column_tiles,
    iter_row_tiles,
    pack_bits,
    split_rows,
    to_numpy,
)
from floa_flower.validation import require_count

# Sums of squares of entries this large still fit in float32.
MAX_ENTRY_MAGNITUDE = 1e14
CHUNK_SIZE = 2**18  # Some random draws are made for this many entries at once, so it is part of a seed's results.


class NotFiniteError(ValueError):
    """An update contains NaN, infinity or a magnitude above `MAX_ENTRY_MAGNITUDE`."""

    def __init__(self, reason: str = f"the update is not finite, or exceeds {MAX_ENTRY_MAGNITUDE:g}") -> None:
        super().__init__(reason)


def compute_max_abs(vector: NDArray) -> float:
    """Return a NumPy vector's largest magnitude. Raise NotFiniteError if it is NaN or above `MAX_ENTRY_MAGNITUDE`."""
    max_abs = 0.0
    for start in range(0, len(vector), CHUNK_SIZE):
        chunk = vector[start : start + CHUNK_SIZE]
        max_abs = max(float(np.maximum.reduce(chunk)), -float(np.minimum.reduce(chunk)), max_abs)
        if not max_abs <= MAX_ENTRY_MAGNITUDE:
            raise NotFiniteError
    return max_abs


def compute_row_max_abs(rows: Array) -> NDArray[np.float64]:
    """Return the (devices,) largest magnitudes of (devices, entries) `rows`. NaN and infinity propagate."""
    if 0 in rows.shape:
        return np.zeros(rows.shape[0])
    xp = get_namespace(rows)
    extremes = [
        xp.concat(
            [reduce(tile, axis=1, keepdims=True) for tile in iter_column_tiles(batch) for reduce in (xp.max, xp.min)],
            axis=1,
        )
        for _, batch in iter_row_tiles(rows)
    ]
    return np.abs(to_numpy(xp.concat(extremes)), dtype=float).max(axis=1)


def require_finite_rows(rows: Array) -> None:
    """Raise NotFiniteError if (devices, entries) `rows` contain NaN or a magnitude above `MAX_ENTRY_MAGNITUDE`."""
    if not compute_row_max_abs(rows).max() <= MAX_ENTRY_MAGNITUDE:
        raise NotFiniteError


class PayloadKind(IntEnum):
    """The representation of a payload's values. The numbers are part of the wire format."""

    VALUES = 1
    SIGNS = 2
    INTEGERS = 3


@dataclass(eq=False, slots=True)
class Payload:
    """The signal `scale * values`, of any length.

    Build a float payload as `Payload(values, scale)`, and the other kinds with `Payload.signs` and `Payload.integers`,
    which set the remaining fields.

    Attributes:
        values: (length,) floats or integers, or the packed bits of signs. A built-in encoder leaves them on the
            device of the updates.
        scale: The factor that multiplies every value.
        kind: The representation of `values`.
        length: The number of entries in the signal. By default, the size of `values`.
        bits: The size of one entry on a digital link.
    """

    values: Array
    scale: float = 1.0
    kind: PayloadKind = PayloadKind.VALUES
    length: int = -1
    bits: int = 32
    # The batch, the index of the row, and the view of it that `values` was set to.
    _origin: tuple[Array, int, Array] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.length < 0:
            self.length = math.prod(np.shape(self.values))

    @classmethod
    def signs(cls, positive: NDArray[np.bool_], scale: float) -> Payload:
        """Build a payload of one bit per entry.

        Args:
            positive: (length,) booleans.
            scale: The value where `positive` is True. The other entries are `-scale`.

        Returns:
            The payload, with its bits packed.

        Raises:
            ValueError: If `positive` is not boolean.
        """
        if np.asarray(positive).dtype != bool:
            raise ValueError(f"Payload.signs requires booleans such as update > 0, got {np.asarray(positive).dtype}")
        return cls.packed_signs(pack_bits(positive), len(positive), scale)

    @classmethod
    def packed_signs(cls, packed: NDArray[np.uint8], length: int, scale: float) -> Payload:
        """Build a payload of one bit per entry from bits that are already packed.

        Args:
            packed: (ceil(length / 8),) bytes, least significant bit first.
            length: The number of entries.
            scale: The value of a set bit. A clear bit is `-scale`.

        Returns:
            A payload that shares `packed`.
        """
        return cls(packed, float(scale), PayloadKind.SIGNS, length, 1)

    @classmethod
    def integers(cls, levels: ArrayLike, scale: float, largest: int) -> Payload:
        """Build a payload of small integers, each sent as a sign and a magnitude.

        Args:
            levels: (length,) integers from `-largest` to `largest`.
            scale: The factor that multiplies every level.
            largest: The largest magnitude, at most 32767. It sets the bits per entry.

        Returns:
            The payload.

        Raises:
            ValueError: If `largest` is invalid, or a level is not an integer in the range.
        """
        require_count("largest", largest, at_most=2**15 - 1)
        levels = np.asarray(levels)
        with np.errstate(invalid="ignore"):
            integer_levels = levels.astype(np.int8 if largest < 2**7 else np.int16)
        if not -largest <= levels.min() <= levels.max() <= largest or (integer_levels != levels).any():
            raise ValueError(f"levels must be integers from -{largest} to {largest}, got {levels!r:.80}")
        return cls(integer_levels, float(scale), PayloadKind.INTEGERS, bits=1 + int(largest).bit_length())

    @property
    def kind_and_length(self) -> tuple[PayloadKind, int]:
        """The kind and the length, which must be equal for payloads to be summed."""
        return self.kind, self.length

    def __reduce__(self) -> tuple:
        # Pickle stores a batch once for all its payloads, but would store each row's view again.
        if self._origin is not None and self._origin[2] is self.values:
            return _build_row_payload, (*self._origin[:2], None, self.scale, self.kind, self.length, self.bits)
        return type(self), (self.values, self.scale, self.kind, self.length, self.bits)

    def locate_row(self) -> tuple[Array, int]:
        """Return a two-dimensional array and the index of its row that is `values`. Payloads may share the array."""
        if self._origin is not None and self._origin[2] is self.values:
            return self._origin[:2]
        return self.values[None, :], 0

    def require_finite(self) -> None:
        """Raise ValueError if the scaled signal contains NaN, infinity or a magnitude above 1e14."""
        max_value = float(compute_row_max_abs(self.values[None, :])[0]) if self.kind == PayloadKind.VALUES else 1
        if not (max_value <= MAX_ENTRY_MAGNITUDE and abs(self.scale) * max(max_value, 1) <= MAX_ENTRY_MAGNITUDE):
            raise NotFiniteError


def build_payloads(
    rows: Array,
    scales: Sequence[float] | None = None,
    kind: PayloadKind = PayloadKind.VALUES,
    length: int | None = None,
    bits: int = 32,
) -> list[Payload]:
    """Return a payload for each of `rows`, without a copy. Raise NotFiniteError if a scale is too large or NaN."""
    scales, length, payloads = scales or [1.0] * rows.shape[0], length or rows.shape[1], []
    for index, (values, scale) in enumerate(zip(split_rows(rows), scales, strict=True)):
        if not abs(scale) <= MAX_ENTRY_MAGNITUDE:
            raise NotFiniteError
        payloads.append(_build_row_payload(rows, index, values, scale, kind, length, bits))
    return payloads


def _build_row_payload(rows: Array, index: int, view: Array | None, *fields: Any) -> Payload:
    payload = Payload(rows[index, :] if view is None else view, *fields)
    payload._origin = rows, index, payload.values
    return payload
