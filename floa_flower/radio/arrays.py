"""Access to the arrays of any array API library, and the primitives that the standard lacks.

Work of size devices x entries is written once over these functions, and runs on the device that holds the updates. The
library's arrays must be mutable, and its slices must be views. On NumPy, the result for a row is independent of the
other rows, bit for bit, so that a device and the server encode an update identically.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import array_api_compat
import numpy as np
from numpy.typing import DTypeLike, NDArray

type Array = Any  # An array of any library. The standard defines no static type.

CACHE_TILE_SIZE = 2**18  # This many elements stay in the CPU cache between passes.
DEVICE_TILE_SIZE = 2**26  # This many elements hide the time to launch a kernel, and bound the temporary memory.
_BIT_MASKS = ((1, 0x55), (2, 0x33), (4, 0x0F))


def is_device_array(value: object) -> bool:
    """Return True for an array of a library other than NumPy."""
    return not isinstance(value, (np.ndarray, np.generic)) and array_api_compat.is_array_api_obj(value)


def get_namespace(array: Array) -> Any:
    """Return the array API namespace of `array`, which is `numpy` itself for a NumPy array."""
    return np if isinstance(array, (np.ndarray, np.generic)) else array_api_compat.array_namespace(array)


def get_tile_size(array: Array) -> int:
    """Return the number of elements to process in one operation on the device of `array`."""
    return CACHE_TILE_SIZE if isinstance(array, np.ndarray) else DEVICE_TILE_SIZE


def get_numpy_dtype(array: Array) -> np.dtype:
    """Return the NumPy dtype that has the name of `array.dtype`. Raise TypeError if there is none."""
    return array.dtype if isinstance(array, np.ndarray) else np.dtype(str(array.dtype).rpartition(".")[2])


def get_dtype(xp: Any, dtype: DTypeLike) -> Any:
    """Return the dtype of the namespace `xp` that has the name of a NumPy `dtype`."""
    return dtype if xp is np else getattr(xp, np.dtype(dtype).name)


def to_numpy(array: Array) -> NDArray:
    """Return `array` on the host. The result may share its memory. No other function transfers data to the host."""
    return _transfer_to_host(array) if is_device_array(array) else np.asarray(array)


def _transfer_to_host(array: Array) -> NDArray:
    if array_api_compat.is_torch_array(array):  # DLPack refuses a tensor that requires a gradient.
        return array.numpy(force=True)
    return np.from_dlpack(array, device="cpu")


def to_device(values: Array, like: Array, dtype: DTypeLike | None = None) -> Array:
    """Return `values` in the library and on the device of `like`, as the NumPy `dtype` if given. It may be a view."""
    if isinstance(like, np.ndarray):
        return np.asarray(to_numpy(values), dtype)
    xp = get_namespace(like)
    if is_device_array(values) and get_namespace(values) is xp:
        return xp.asarray(values, dtype=None if dtype is None else get_dtype(xp, dtype), device=like.device)
    # torch accepts neither read-only memory nor negative strides.
    return xp.asarray(np.require(to_numpy(values), dtype, ["C", "W"]), device=like.device)


def to_operand(values: Array, like: Array) -> Array:
    """Return `values` on the device of `like`, in a dtype that can multiply it. NumPy converts within the operation."""
    if isinstance(like, np.ndarray):
        return values
    return get_namespace(like).astype(to_device(values, like), like.dtype, copy=False)


def to_working_array(values: Any) -> Array:
    """Return a user's array on its device, or as NumPy if it is a CPU tensor, immutable, lazy or not an array."""
    if not is_device_array(values):
        return np.asarray(values)
    if array_api_compat.is_torch_array(values):
        return to_numpy(values) if values.is_cpu else values.detach()
    is_supported = array_api_compat.is_writeable_array(values) and not _is_lazy(values)
    return values if is_supported else np.asarray(values)


def _is_lazy(array: Array) -> bool:
    return array_api_compat.is_dask_array(array) or array_api_compat.is_ndonnx_array(array)


def promote_to_float(array: Array) -> Array:
    """Convert a real array to the dtype that NumPy promotes it to with float32. A NumPy result is contiguous."""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array, np.result_type(array, np.float32))
    xp = get_namespace(array)
    is_wide = xp.iinfo(array.dtype).bits > 16 if xp.isdtype(array.dtype, "integral") else array.dtype == xp.float64
    return xp.astype(array, xp.float64 if is_wide else xp.float32, copy=False)


def to_read_only(array: Array) -> NDArray:
    """Return `array` on the host, as a view that cannot be written."""
    view = to_numpy(array).view()
    view.flags.writeable = False
    return view


def split_rows(rows: Array) -> Sequence[Array]:
    """Return a view of each row."""
    return list(rows) if isinstance(rows, np.ndarray) else get_namespace(rows).unstack(rows)


def iter_row_tiles(rows: Array) -> Iterator[tuple[slice, Array]]:
    """Iterate over slices of consecutive rows and their views. Each has one row or fits in a tile."""
    row_count, width = rows.shape
    step = max(1, get_tile_size(rows) // max(width, 1))
    for first in range(0, row_count, step):
        span = slice(first, min(first + step, row_count))
        yield span, rows[span, :]


def iter_column_tiles(array: Array, width: int | None = None) -> Iterator[Array]:
    """Iterate over views of at most `width` elements along the last axis. The default is the tile size."""
    length, width = array.shape[-1], width or get_tile_size(array)
    return (array[..., start : min(start + width, length)] for start in range(0, length, width))


def join_columns(tiles: Sequence[Array]) -> Array:
    """Concatenate arrays along the last axis. A single array is not copied."""
    return tiles[0] if len(tiles) == 1 else get_namespace(tiles[0]).concat(tiles, axis=-1)


def pad_columns(array: Array, width: int) -> Array:
    """Extend the last axis to `width` with zeros. An array of that width is not copied."""
    if not (padding := width - array.shape[-1]):
        return array
    zeros = get_namespace(array).zeros((*array.shape[:-1], padding), dtype=array.dtype, device=array.device)
    return join_columns([array, zeros])


def pack_bits(bits: Array) -> Array:
    """Pack the last axis of a boolean array into bytes, least significant bit first."""
    if isinstance(bits, np.ndarray):
        return np.packbits(bits, axis=-1, bitorder="little")
    xp = get_namespace(bits)
    *leading, length = bits.shape
    octets = pad_columns(xp.astype(bits, xp.uint8), length + -length % 8)
    octets = xp.reshape(octets, (*leading, math.ceil(length / 8), 8))
    for shift in (1, 2, 4):
        octets = octets[..., ::2] | (octets[..., 1::2] << shift)
    return octets[..., 0]


def unpack_bits(packed: Array, length: int) -> Array:
    """Invert `pack_bits`, for `length` bits."""
    if isinstance(packed, np.ndarray):
        return np.unpackbits(packed, axis=-1, count=length, bitorder="little").view(bool)
    xp = get_namespace(packed)
    masks = 1 << xp.arange(8, dtype=xp.uint8, device=packed.device)
    bits = xp.astype(packed[..., None] & masks, xp.bool)
    return xp.reshape(bits, (*packed.shape[:-1], -1))[..., :length]


def count_set_bits(packed: Array) -> Array:
    """Return the number of set bits in each element of a uint8 array."""
    if isinstance(packed, np.ndarray):
        return np.bitwise_count(packed)
    for shift, mask in _BIT_MASKS:
        packed = (packed & mask) + ((packed >> shift) & mask)
    return packed


def transpose_bits(packed: Array) -> Array:
    """Transpose 8 x 8 bit blocks: bit k of result[group, j, i] is bit j of packed[8 group + k, i], or 0 outside it."""
    xp, (row_count, width) = get_namespace(packed), packed.shape
    padded = xp.zeros((row_count + -row_count % 8, width + -width % 8), dtype=xp.uint8, device=packed.device)
    padded[:row_count, :width] = packed
    # NumPy shifts eight bytes at once in a 64-bit word.
    words, byte_units = (padded.view(np.uint64), 0x0101010101010101) if xp is np else (padded, 1)
    for shift, mask in _BIT_MASKS:
        pairs = xp.reshape(words, (-1, 2, shift * words.shape[1]))
        upper, lower = pairs[:, 0, :], pairs[:, 1, :]
        swapped = upper >> shift
        swapped ^= lower
        swapped &= mask * byte_units
        lower ^= swapped
        swapped <<= shift
        upper ^= swapped
    return xp.reshape(padded, (-1, 8, padded.shape[1]))


def sum_lookups(tables: Array, codes: Array) -> Array:
    """Return the sum of `tables[g, codes[g]]` over g, for (groups, 256, sums) tables and (groups, n) bytes."""
    if isinstance(codes, np.ndarray):
        total = tables[0].take(codes[0], axis=0, mode="clip")
        term = np.empty_like(total)
        for table, indices in zip(tables[1:], codes[1:], strict=True):
            total += table.take(indices, axis=0, out=term, mode="clip")
        return total
    xp, (group_count, table_length, sum_count) = get_namespace(codes), tables.shape
    offsets = table_length * xp.arange(group_count, dtype=xp.int64, device=codes.device)[:, None]
    table = xp.reshape(tables, (-1, sum_count))
    totals = []
    for tile in iter_column_tiles(codes, max(1, get_tile_size(codes) // (group_count * sum_count))):
        terms = xp.take(table, xp.reshape(tile + offsets, (-1,)), axis=0)
        totals.append(xp.sum(xp.reshape(terms, (*tile.shape, sum_count)), axis=0))
    return totals[0] if len(totals) == 1 else xp.concat(totals)


def sum_weighted_rows(weights: Array, rows: Array) -> Array:
    """Return (sums, width) totals of (devices, width) rows, under (sums, devices, period) weights that repeat."""
    xp, (sum_count, row_count, period) = get_namespace(rows), weights.shape
    if xp is np and period == 1:
        return weights[:, :, 0] @ rows
    if xp is np:
        return np.einsum("skp,knp->snp", weights, rows.reshape(row_count, -1, period)).reshape(sum_count, -1)
    # A matrix product would round to 10 bits in a process that enables TF32 for training.
    totals = xp.zeros((sum_count, rows.shape[1] // period, period), dtype=rows.dtype, device=rows.device)
    for span, tile in iter_row_tiles(rows):
        periods = xp.reshape(tile, (tile.shape[0], -1, period))
        for index in range(sum_count):
            totals[index, ...] += xp.sum(weights[index, span, None, :] * periods, axis=0)
    return xp.reshape(totals, (sum_count, -1))


def sum_products(rows: Array, factors: Array) -> Array:
    """Return the sums over axis 1 of `rows * factors`. `factors` has the shape of `rows`, or of one row."""
    if not isinstance(rows, np.ndarray):
        return get_namespace(rows).sum(rows * factors, axis=1)
    is_shared = factors.ndim < rows.ndim
    return np.array([np.einsum("i...,i...", row, factors if is_shared else factors[i]) for i, row in enumerate(rows)])


def count_row_nonzeros(rows: Array) -> Array:
    """Return the number of nonzero elements in each row."""
    if isinstance(rows, np.ndarray):  # It is several times as fast without an axis.
        return np.array([np.count_nonzero(row) for row in rows])
    return get_namespace(rows).count_nonzero(rows, axis=1)


def count_row_values(rows: Array) -> list[NDArray[np.int64]]:
    """Return each row's histogram on the host, for integers of up to 16 bits. Its bins are in no particular order."""
    if isinstance(rows, np.ndarray):
        return [np.bincount(row.view(f"u{row.itemsize}")) for row in rows]
    xp = get_namespace(rows)
    offsets = 2**16 * xp.arange(rows.shape[0], dtype=xp.int64, device=rows.device)[:, None] + 2**15
    keys, counts = to_numpy(xp.stack(tuple(xp.unique_counts(rows + offsets))))
    order = np.argsort(keys)
    return np.split(counts[order], np.flatnonzero(np.diff(keys[order] >> 16)) + 1)


def find_kth_smallest(rows: Array, index: int) -> Array:
    """Return the (..., 1) elements that sorting the last axis would put at `index`."""
    if isinstance(rows, np.ndarray):
        return np.partition(rows, index)[..., index : index + 1]
    return get_namespace(rows).sort(rows, stable=False)[..., index : index + 1]


def swap_columns(rows: Array, indices: NDArray[np.int64]) -> None:
    """Exchange the columns `indices[0]` and `indices[1]` in place. The (2, pairs) indices must be distinct."""
    if isinstance(rows, np.ndarray):
        for row in rows:
            row[indices] = row[indices[::-1]]
    elif array_api_compat.is_torch_array(rows):
        rows[:, to_device(indices, rows)] = rows[:, to_device(indices[::-1], rows)]
    else:  # The standard has no assignment by integer indices.
        permutation = np.arange(rows.shape[1])
        permutation[indices] = indices[::-1]
        rows[...] = get_namespace(rows).take(rows, to_device(permutation, rows), axis=1)


def compute_unitary_fft(points: Array, inverse: bool) -> Array:
    """Return the unitary FFT of the last axis of (rows, blocks, length) `points`, which may be overwritten."""
    fft = get_namespace(points).fft
    transform = fft.ifft if inverse else fft.fft
    if not isinstance(points, np.ndarray):
        return transform(points, norm="ortho")
    for blocks in points:  # NumPy vectorizes across transforms, so their number could affect the rounding.
        transform(blocks, norm="ortho", out=blocks)
    return points


def to_complex(pairs: Array) -> Array:
    """Return the complex numbers whose real and imaginary parts alternate along the last axis. It may be a view."""
    if isinstance(pairs, np.ndarray):
        return pairs.view(np.result_type(pairs, np.complex64))
    xp = get_namespace(pairs)
    points = xp.astype(pairs[..., 1::2], xp.result_type(pairs.dtype, xp.complex64))
    points *= 1j
    points += pairs[..., ::2]
    return points


def to_pairs(points: Array) -> Array:
    """Invert `to_complex`. The result may be a view."""
    if isinstance(points, np.ndarray):
        return points.view(points.real.dtype)
    xp = get_namespace(points)
    return xp.reshape(xp.stack([xp.real(points), xp.imag(points)], axis=-1), (*points.shape[:-1], -1))
