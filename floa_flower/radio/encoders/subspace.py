"""A linear map that multiplies each matrix of an update by an orthonormal basis, on one side."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import Array, get_namespace, join_columns

type Shapes = tuple[tuple[int, ...], ...]


class Block(NamedTuple):
    """One tensor, as a matrix of its first axis by all others, and its slices of the three flat arrays."""

    shape: tuple[int, int]
    update_span: slice
    payload_span: slice
    basis_span: slice

    @property
    def is_compressed(self) -> bool:
        """Whether the tensor has a basis. If not, it is sent whole."""
        return self.basis_span.stop > self.basis_span.start


class Subspace:
    """Maps each matrix M to `(M Q)^T`, or to `U^T M` if `is_left`. The flat array `basis` contains each Q^T or U^T."""

    def __init__(self, shapes: Shapes, rank: int, is_left: bool, basis: Array) -> None:
        self.blocks, self.is_left = list_blocks(shapes, rank, is_left), is_left
        self._rank, self._basis = rank, basis

    def project(self, updates: Array) -> Array:
        """Return the (devices, payload entries) factors of (devices, entries) `updates`."""
        xp, row_count, factors = get_namespace(updates), updates.shape[0], []
        for block in self.blocks:
            factor = updates[:, block.update_span]
            if block.is_compressed:
                matrices = xp.reshape(factor, (row_count, *block.shape))
                factor = self._get_basis(block) @ (matrices if self.is_left else matrices.mT)
            factors.append(xp.reshape(factor, (row_count, block.payload_span.stop - block.payload_span.start)))
        return xp.concat(factors, axis=1)

    def iter_tensors(self, payloads: Array) -> Iterator[tuple[slice, Array]]:
        """Apply the transpose of `project`, and yield each tensor's slice of the update and its rows."""
        xp, row_count = get_namespace(payloads), payloads.shape[0]
        for block in self.blocks:
            rows = payloads[:, block.payload_span]
            if block.is_compressed:
                factors, basis = xp.reshape(rows, (row_count, self._rank, -1)), self._get_basis(block)
                left, right = (basis.mT, factors) if self.is_left else (factors.mT, basis)
                rows = xp.reshape(left * right if self._rank == 1 else left @ right, (row_count, -1))
            yield block.update_span, rows

    def reconstruct(self, payload: Array) -> Array:
        """Return the (entries,) update in this subspace whose factors are the vector `payload`."""
        return join_columns([rows for _, rows in self.iter_tensors(payload[None, :])])[0, :]

    def _get_basis(self, block: Block) -> Array:
        return get_namespace(self._basis).reshape(self._basis[block.basis_span], (self._rank, -1))


@lru_cache(maxsize=2)
def list_blocks(shapes: Shapes, rank: int, is_left: bool) -> tuple[Block, ...]:
    """Lay out the tensors. One is sent whole, as every vector is, unless its two factors together are smaller."""
    blocks, starts = [], [0, 0, 0]
    for shape in shapes:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        factor_sizes = (rank * columns, rank * rows) if is_left else (rank * rows, rank * columns)
        sizes = (rows * columns, *(factor_sizes if sum(factor_sizes) < rows * columns else (rows * columns, 0)))
        stops = [start + size for start, size in zip(starts, sizes, strict=True)]
        blocks.append(Block((rows, columns), *map(slice, starts, stops, strict=True)))
        starts = stops
    return tuple(blocks)


def compute_basis(payload: NDArray, blocks: Sequence[Block], rank: int, rng: np.random.Generator) -> NDArray:
    """Orthonormalize each factor in `payload`, which gives the flat basis for the other side."""
    bases = [np.zeros(0)]
    for block in blocks:
        if block.is_compressed:
            factor = payload[block.payload_span].reshape(rank, -1).astype(float)
            # Noise at the rounding error completes a factor of lower rank at random. QR alone would choose the first
            # coordinates, where the update may always be zero.
            factor /= np.abs(factor).max() or 1
            factor += np.finfo(payload.dtype).eps * rng.standard_normal(factor.shape)
            bases.append(np.linalg.qr(factor.T).Q.T.ravel())
    return np.concatenate(bases, dtype=payload.dtype)
