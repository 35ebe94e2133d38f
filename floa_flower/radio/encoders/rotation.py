"""A seeded orthogonal transform that spreads every entry over many, in linear time and without padding."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import (
    Array,
    compute_unitary_fft,
    get_namespace,
    get_tile_size,
    sum_products,
    swap_columns,
    to_complex,
    to_operand,
    to_pairs,
)
from floa_flower.radio.randomness import create_generator

_MAX_BLOCK_LENGTH = 2**15  # In complex points, so that a transform stays in the CPU cache.
_RUN_LENGTH = 16  # Adjacent points in the same block, so that gathering it uses whole cache lines.
_MAX_ARBITRARY_LENGTH = 256
_FAST_LENGTHS = np.sort([odd << shift for odd in (1, 3, 5, 9, 15, 25, 27, 45, 75) for shift in range(16)])


@dataclass(frozen=True)
class _Stage:
    """Interleaved FFT blocks from `start` on. Block j contains every `blocks`-th run of points, so it spans all layers.

    The remaining points go to the next stage. Most are first swapped with points from all over the blocks, so that they
    also span all layers.
    """

    start: int
    blocks: int
    length: int
    swap_indices: NDArray[np.int64]  # (2, pairs) indices.

    def permute(self, points: Array) -> None:
        if self.swap_indices.size:
            swap_columns(points, self.swap_indices)

    def transform(self, points: Array, inverse: bool) -> None:
        xp, row_count = get_namespace(points), points.shape[0]
        body = points[:, self.start : self.start + self.blocks * self.length]
        runs = xp.reshape(body, (row_count, -1, self.blocks, math.gcd(self.length, _RUN_LENGTH)))
        blocks = xp.permute_dims(runs, (0, 2, 1, 3))
        batch_size = max(1, get_tile_size(points) // _MAX_BLOCK_LENGTH)
        for first in range(0, self.blocks, batch_size):
            batch = blocks[:, first : min(first + batch_size, self.blocks), ...]
            spectra = compute_unitary_fft(xp.reshape(batch, (row_count, -1, self.length)), inverse)
            batch[...] = xp.reshape(spectra, batch.shape)


class Rotation:
    """Random signs, followed by unitary FFTs over pairs of entries. All devices use the same rotation."""

    def __init__(self, entries: int, rng: np.random.Generator) -> None:
        bits = np.unpackbits(np.frombuffer(rng.bytes(-(-entries // 8)), np.uint8), count=entries)
        self._signs = bits.view(np.int8) * np.int8(2) - np.int8(1)
        self._stages: list[_Stage] = []
        start, points = 0, entries // 2
        while start < points:
            blocks, length = _choose_block_shape(points - start)
            end = start + blocks * length
            pairs = (points - end) * (end - start) // (points - start)
            swap_indices = np.stack([_draw_stratified(lo, hi, pairs, rng) for lo, hi in ((start, end), (end, points))])
            self._stages.append(_Stage(start, blocks, length, swap_indices))
            start = end

    def apply(self, vectors: Array) -> Array:
        """Return the rotation of each of the (..., entries) vectors, on their device."""
        xp, signs = get_namespace(vectors), to_operand(self._signs, vectors)
        rows = self._run_stages(xp.reshape(vectors * signs, (-1, len(self._signs))), inverse=False)
        self._apply_reflection(rows, signs)
        return xp.reshape(rows, vectors.shape)

    def invert(self, rotated: NDArray) -> NDArray:
        """Return the inverse rotation of an (entries,) vector."""
        rows = rotated[None].copy()
        self._apply_reflection(rows, self._signs)
        rows = self._run_stages(rows, inverse=True)
        rows *= self._signs
        return rows[0]

    def _run_stages(self, rows: Array, inverse: bool) -> Array:
        """Transform the pairs of entries of `rows`, which are overwritten, and return the result."""
        if not self._stages:
            return rows
        paired_length = rows.shape[1] // 2 * 2
        points = to_complex(rows[:, :paired_length])
        for stage in reversed(self._stages) if inverse else self._stages:
            if not inverse:
                stage.permute(points)
            stage.transform(points, inverse)
            if inverse:
                stage.permute(points)
        rows[:, :paired_length] = to_pairs(points)  # NumPy skips the assignment of a view to itself.
        return rows

    def _apply_reflection(self, rows: Array, signs: Array) -> None:
        """Spread the last entry of an odd length, which the FFTs omit, by a reflection that is its own inverse."""
        if (entries := rows.shape[1]) % 2:
            uniform = get_namespace(rows).astype(signs, rows.dtype)
            uniform *= int(self._signs[-1]) / math.sqrt(entries)
            coefficients = (sum_products(rows, uniform) + rows[:, -1]) / (1 + uniform[-1])
            rows -= coefficients[:, None] * uniform
            rows[:, -1] -= coefficients


@lru_cache(maxsize=1)
def get_shared_rotation(seed: int, round_number: int, entries: int) -> Rotation:
    """Return the rotation that all devices and the server use in a round."""
    return Rotation(entries, create_generator(seed, "rotation", round_number))


def _draw_stratified(start: int, stop: int, sample_count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Draw one random index from each of `sample_count` equal intervals of a range."""
    edges = start + np.arange(sample_count + 1) * (stop - start) // max(sample_count, 1)
    return rng.integers(edges[:-1], edges[1:])


def compute_padded_length(entries: int) -> int:
    """Return the smallest length of at least `entries` whose rotation has equal blocks and no remainder."""
    blocks, length = _choose_block_shape(points := -(-entries // 2))
    return 2 * blocks * (length if blocks * length == points else int(_FAST_LENGTHS[length < _FAST_LENGTHS][0]))


def _choose_block_shape(points: int) -> tuple[int, int]:
    if points <= _MAX_ARBITRARY_LENGTH:
        return 1, points
    # A prime stride does not alias with the columns of a weight matrix.
    min_blocks = -(-points // _MAX_BLOCK_LENGTH)
    blocks = next(n for n in count(min_blocks) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return blocks, int(_FAST_LENGTHS[points // blocks >= _FAST_LENGTHS][-1])
