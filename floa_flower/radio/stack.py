"""The values of a round's payloads as one (devices, length) matrix, which stays on its device and is read in tiles."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike, NDArray

from floa_flower.radio.arrays import (
    Array,
    get_dtype,
    get_namespace,
    get_tile_size,
    pad_columns,
    to_device,
    to_numpy,
    unpack_bits,
)
from floa_flower.radio.payload import Payload, PayloadKind


@dataclass(slots=True)
class _Run:
    """Consecutive payloads from index `first` on, whose values are the ascending rows `indices` of `array`."""

    first: int
    array: Array
    indices: list[int]

    def read(self, first: int, last: int, columns: slice) -> Array:
        """Return `columns` of the run's payloads `first` to `last`, exclusive. Adjacent rows are not copied."""
        indices = self.indices[first:last]
        rows = self.array[indices[0] : indices[-1] + 1, columns]
        if rows.shape[0] == len(indices):
            return rows
        return get_namespace(rows).take(rows, to_device(np.array(indices) - indices[0], rows), axis=0)


class PayloadStack:
    """The stored values of payloads of one kind and length. Rows of one batch are read in one operation.

    Attributes:
        payloads: The payloads, with their values on their device.
        like: An array on the device of every result.
        width: The number of stored values in a row, which for signs is the number of bytes.
    """

    def __init__(self, payloads: Sequence[Payload]) -> None:
        self.payloads = payloads
        self._runs: list[_Run] = []
        for position, payload in enumerate(payloads):
            array, index = payload.locate_row()
            if self._runs and (run := self._runs[-1]).array is array and index > run.indices[-1]:
                run.indices.append(index)
            else:
                self._runs.append(_Run(position, array, [index]))
        device_arrays = [run.array for run in self._runs if not isinstance(run.array, np.ndarray)]
        self.like: Array = device_arrays[0] if device_arrays else self._runs[0].array
        if device_arrays:
            for run in self._runs:
                run.array = to_device(run.array, self.like)
        self.width: int = self.like.shape[1]
        self._run_starts = [run.first for run in self._runs]

    def read(self, first: int, count: int, start: int, width: int) -> Array:
        """Return up to `width` values from `start` on, of up to `count` payloads from `first` on. It may be a view."""
        last, columns = first + count, slice(start, min(start + width, self.width))
        runs = self._runs[bisect_right(self._run_starts, first) - 1 : bisect_right(self._run_starts, last - 1)]
        blocks = [run.read(max(first - run.first, 0), last - run.first, columns) for run in runs]
        return blocks[0] if len(blocks) == 1 else get_namespace(self.like).concat(blocks)

    def read_values(self, first: int, count: int, start: int, width: int) -> Array:
        """As `read`, but `start` and `width` count entries, and signs are unpacked to int8."""
        xp, (kind, entries) = get_namespace(self.like), self.payloads[0].kind_and_length
        if (width := min(width, entries - start)) <= 0:
            return self.read(first, count, 0, 0)
        if kind != PayloadKind.SIGNS:
            return self.read(first, count, start, width)
        offset = start % 8
        packed = self.read(first, count, start // 8, math.ceil((offset + width) / 8))
        signs = xp.astype(unpack_bits(packed, offset + width)[:, offset:], xp.int8)
        signs *= 2
        signs -= 1
        return signs

    def read_tile(self, first: int, count: int, start: int, width: int, dtype: DTypeLike) -> Array:
        """As `read_values`, but converted to the NumPy `dtype`, and padded with zeros to `width`."""
        xp, values = get_namespace(self.like), self.read_values(first, count, start, width)
        return pad_columns(xp.astype(values, get_dtype(xp, dtype), copy=False), width)

    def iter_batches(self) -> Iterator[Array]:
        """Iterate over consecutive batches of whole rows. Each has one row or fits in a tile, and may be a view."""
        row_count = max(1, get_tile_size(self.like) // self.width)
        for run in self._runs:
            for first in range(0, len(run.indices), row_count):
                yield run.read(first, first + row_count, slice(None))

    def reduce_rows(self, reduce: Callable[[Array], Array]) -> NDArray:
        """Apply `reduce` to each batch, and transfer its (..., rows) results to the host at once."""
        return to_numpy(get_namespace(self.like).concat([reduce(rows) for rows in self.iter_batches()], axis=-1))
