"""A linear-time random projection that all devices share: a random subset of the rows of the round's rotation."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import Array, get_namespace, pad_columns, to_device
from floa_flower.radio.encoders.rotation import compute_padded_length, get_shared_rotation
from floa_flower.radio.randomness import create_generator


class Projection:
    """P has m = `rows` rows of an n x n orthogonal matrix, so `(n / m) P^T P` is the identity on average.

    n is `entries`. With `padded`, it is the next length whose blocks are equal, because AMP diverges in a small block.
    """

    def __init__(self, seed: int, round_number: int, entries: int, rows: int, padded: bool = False) -> None:
        self.entries, self.rows = entries, rows
        self._length = compute_padded_length(entries) if padded and self.rows < entries else entries
        self._rotation = get_shared_rotation(seed, round_number, self._length)
        rng = create_generator(seed, "projection", round_number)
        self._row_indices = np.sort(rng.choice(self._length, self.rows, replace=False, shuffle=False))
        self.gain = self._length / self.rows

    def apply(self, vectors: Array) -> Array:
        """Return P times each of the (..., entries) vectors, on their device."""
        rotated = self._rotation.apply(pad_columns(vectors, self._length))
        return get_namespace(rotated).take(rotated, to_device(self._row_indices, rotated), axis=rotated.ndim - 1)

    def reconstruct(self, projected: NDArray) -> NDArray:
        """Return `(n / m) P^T` times a (rows,) vector, which is an unbiased estimate of the original."""
        rotated = np.zeros(self._length, projected.dtype)
        rotated[self._row_indices] = projected * self.gain
        return self._rotation.invert(rotated)[: self.entries]


get_shared_projection = lru_cache(maxsize=1)(Projection)
