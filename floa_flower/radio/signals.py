"""Sums of all devices' payloads, computed in tiles so that no (devices, entries) array is allocated."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import DTypeLike, NDArray

from floa_flower.radio.arrays import (
    Array,
    count_set_bits,
    get_namespace,
    get_tile_size,
    is_device_array,
    iter_column_tiles,
    pad_columns,
    sum_lookups,
    sum_products,
    sum_weighted_rows,
    to_device,
    to_numpy,
    to_read_only,
    transpose_bits,
)
from floa_flower.radio.payload import Payload, PayloadKind
from floa_flower.radio.stack import PayloadStack

# The slices that `superpose` yields are the same on every device, since an uplink may draw noise for each.
_SLICE_ENTRIES, _SLICE_BYTES = 2**14, 2**14
_MIN_SIGN_TILE_GROUPS = 16
_MOMENT_CHUNK = 2**16
_SIGNS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little") * 2.0 - 1


def compute_squared_norm(vector: NDArray, about: NDArray | float = 0.0) -> float:
    """Return the sum of (vector - about)^2, accumulated in float64."""
    total = 0.0
    for start in range(0, len(vector), _MOMENT_CHUNK):
        span = slice(start, start + _MOMENT_CHUNK)
        if isinstance(about, np.ndarray):
            chunk = (vector[span] - about[span]).astype(float, copy=False)
        else:
            chunk = vector[span].astype(float)
            if about:
                chunk -= about
        total += float(np.einsum("i,i", chunk, chunk))
    return total


def compute_row_squared_norms(rows: Array, about: Array | None = None) -> Array:
    """Return the float64 sums of (row - about)^2 on the device of `rows`, where `about` is (devices,) float64."""
    xp, total = get_namespace(rows), 0.0
    for tile in iter_column_tiles(rows, get_tile_size(rows) // 4):
        deviations = xp.astype(tile, xp.float64)
        if about is not None:
            deviations -= about[:, None]
        total = total + sum_products(deviations, deviations)
    return total


class Signals:
    """The payloads of one round. Statistics and tiles are of their unscaled values.

    The payloads stay on their device, where the sums are computed. Every method returns NumPy arrays.

    Args:
        payloads: One payload per device, all of one kind and length.
        dtype: The floating-point type of the sums.

    Attributes:
        scales: (devices,) scale of each payload.
        one_bit: Whether the values are signs.
        entries: The length of each payload.
        stack: The payloads on their device, for the built-in uplinks.

    Raises:
        ValueError: If the payloads differ in kind or length.
    """

    def __init__(self, payloads: Sequence[Payload], dtype: DTypeLike) -> None:
        if len(forms := {payload.kind_and_length for payload in payloads}) > 1:
            description = " and ".join(f"{length} {kind.name.lower()}" for kind, length in sorted(forms)[:2])
            raise ValueError(f"payloads must be of one kind and length to be summed, got {description}")
        self.stack = PayloadStack(payloads)
        self.scales = np.array([payload.scale for payload in payloads])
        self.one_bit = payloads[0].kind == PayloadKind.SIGNS
        self.entries = payloads[0].length
        self.dtype: np.dtype = np.dtype(dtype)

    def __len__(self) -> int:
        return len(self.scales)

    @cached_property
    def payloads(self) -> Sequence[Payload]:
        """The payloads, with NumPy values. This transfers them all to the host."""
        if not is_device_array(self.stack.like):
            return self.stack.payloads
        rows = (row for batch in self.stack.iter_batches() for row in to_read_only(batch))
        return [replace(payload, values=row) for payload, row in zip(self.stack.payloads, rows, strict=True)]

    @cached_property
    def moments(self) -> NDArray[np.float64]:
        """The (2, devices) means and variances of the unscaled values."""
        if not self.one_bit:
            return self.stack.reduce_rows(_compute_moments)
        means = 2 * self.stack.reduce_rows(self._count_positive_signs) / self.entries - 1
        return np.array([means, 1 - means**2])

    def _count_positive_signs(self, packed: Array) -> Array:
        xp = get_namespace(packed)
        padding = packed[:, -1] & (0xFF ^ (0xFF >> (-self.entries % 8)))  # The padding bits are arbitrary.
        return xp.sum(count_set_bits(packed), axis=1, dtype=xp.int64) - count_set_bits(padding)

    @property
    def mean_squares(self) -> NDArray[np.float64]:
        """The (devices,) mean squares of the unscaled values."""
        return np.ones(len(self)) if self.one_bit else self.moments[0] ** 2 + self.moments[1]

    @property
    def nonzero(self) -> NDArray[np.bool_]:
        """The (devices,) mask of the devices whose scaled signal is not all zero."""
        return (self.scales != 0) & (self.one_bit or self._has_values)

    @cached_property
    def _has_values(self) -> NDArray[np.bool_]:
        xp = get_namespace(self.stack.like)
        # A few columns usually settle it, without a pass over all values.
        has_values = np.array(to_numpy(xp.any(self.stack.read(0, len(self), 0, 16), axis=1)))
        if not has_values.all():
            remaining = PayloadStack(list(compress(self.stack.payloads, ~has_values)))
            has_values[~has_values] = remaining.reduce_rows(lambda rows: get_namespace(rows).any(rows, axis=1))
        return has_values

    def tile(self, devices: slice, start: int, width: int, dtype: DTypeLike) -> NDArray:
        """Copy a block of unscaled values into a dense array.

        Args:
            devices: The devices to read.
            start: The index of the first entry.
            width: The number of entries.
            dtype: The type of the result.

        Returns:
            (selected devices, width) values, padded with zeros after the last entry.
        """
        indices = np.arange(len(self))[devices]
        if not len(indices):
            return np.zeros((0, width), dtype)
        first = int(indices.min())
        values = self.stack.read_values(first, int(indices.max()) + 1 - first, start, width)
        return pad_columns(to_numpy(values)[indices - first].astype(dtype, copy=False), width)

    def weighted_sum(self, weights: NDArray) -> NDArray:
        """Sum the scaled payloads, as an ideal channel does.

        Args:
            weights: (devices,) real weights.

        Returns:
            The (entries,) sum.
        """
        total = np.empty(self.entries, self.dtype)
        for span, (partial_sum,) in self.superpose((weights * self.scales)[None, :, None]):
            total[span] = partial_sum
        return total

    def superpose(self, gains: NDArray) -> Iterator[tuple[slice, NDArray]]:
        """Compute several weighted sums of the unscaled values in one pass.

        Args:
            gains: (sums, devices, period) real weights. Entry s uses column `s % period`.

        Yields:
            A slice of entries and its (sums, width) totals. Each slice starts at an even multiple of the period.
        """
        period = gains.shape[2]
        if self.one_bit and period == 1:
            width, blocks = 8 * _SLICE_BYTES, self._sum_signs(gains[:, :, 0])
        else:
            width = 2 * period * math.ceil(min(_SLICE_ENTRIES, self.entries) / (2 * period))
            blocks = self._sum_values(gains, width)
        start = 0
        for block in blocks:
            for totals in iter_column_tiles(to_numpy(block)[:, : self.entries - start], width):
                yield slice(start, start + width), totals
                start += width

    def _sum_values(self, gains: NDArray, slice_width: int) -> Iterator[Array]:
        """Yield the (sums, width) totals of consecutive blocks of whole slices, on the payloads' device."""
        (sum_count, _, period), tile_size = gains.shape, get_tile_size(self.stack.like)
        weights = to_device(np.ascontiguousarray(gains, self.dtype), self.stack.like)
        block_width = slice_width * max(1, tile_size // (max(len(self), sum_count) * slice_width))
        row_count = max(1, tile_size // block_width)
        for start in range(0, self.entries, block_width):
            width = min(block_width, period * math.ceil((self.entries - start) / period))
            yield _sum_in_place(
                sum_weighted_rows(
                    weights[:, first : min(first + row_count, len(self)), :],
                    self.stack.read_tile(first, row_count, start, width, self.dtype),
                )
                for first in range(0, len(self), row_count)
            )

    def _sum_signs(self, gains: NDArray) -> Iterator[Array]:
        """As `_sum_values`. It packs the signs of eight devices into one byte per entry, and looks its sum up."""
        stack, sum_count = self.stack, len(gains)
        xp, tile_size = get_namespace(stack.like), get_tile_size(stack.like)
        groups = pad_columns(gains, len(self) + -len(self) % 8).T.reshape(-1, 8, sum_count)
        tables = to_device(_SIGNS_OF_BYTE @ groups, stack.like, self.dtype)
        block_width = _SLICE_BYTES * max(1, tile_size // (8 * len(groups) * sum_count * _SLICE_BYTES))
        group_count = max(_MIN_SIGN_TILE_GROUPS, tile_size // (8 * block_width))

        def sum_groups(first: int, start: int) -> Array:
            codes = transpose_bits(stack.read(8 * first, 8 * group_count, start, block_width))
            return sum_lookups(tables[first : first + codes.shape[0], ...], xp.reshape(codes, (codes.shape[0], -1)))

        for start in range(0, stack.width, block_width):
            total = _sum_in_place(sum_groups(first, start) for first in range(0, len(groups), group_count))
            yield xp.reshape(xp.permute_dims(xp.reshape(total, (8, -1, sum_count)), (2, 1, 0)), (sum_count, -1))


def _sum_in_place(terms: Iterator[Array]) -> Array:
    total = next(terms)
    for term in terms:
        total += term
    return total


def _compute_moments(rows: Array) -> Array:
    """Return the (2, devices) means and variances of `rows`."""
    xp, entries = get_namespace(rows), rows.shape[1]
    means = xp.astype(xp.sum(rows, axis=1), xp.float64) / entries
    return xp.concat([means[None, :], compute_row_squared_norms(rows, means)[None, :] / entries])
