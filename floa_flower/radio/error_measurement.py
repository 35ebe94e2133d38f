"""The reference against which an estimate's error is measured: the true weighted mean, or a probe of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import (
    Array,
    get_namespace,
    get_numpy_dtype,
    get_tile_size,
    iter_column_tiles,
    join_columns,
    sum_products,
    sum_weighted_rows,
    to_device,
    to_numpy,
    to_operand,
)
from floa_flower.radio.payload import CHUNK_SIZE
from floa_flower.radio.randomness import create_generator, draw_random_bytes
from floa_flower.radio.signals import compute_squared_norm

PROBE_LENGTH = 256


@dataclass(frozen=True, eq=False)
class ReferenceMean:
    """`mean` is `view` of the true mean, for a linear `view` that preserves squared norms exactly or on average."""

    mean: NDArray
    view: Callable[[NDArray], NDArray] = np.asarray

    def compute_squared_error(self, estimate: NDArray) -> float:
        """Return the squared distance of an (entries,) estimate from the true mean."""
        return compute_squared_norm(self.view(estimate), about=self.mean)

    @property
    def squared_norm(self) -> float:
        """The squared norm of the true mean."""
        return compute_squared_norm(self.mean)


def compute_weighted_sum(weights: NDArray, rows: Array) -> NDArray:
    """Return `weights @ rows` on the host, for (devices,) weights and (devices, entries) rows on any device."""
    return to_numpy(sum_weighted_rows(to_device(weights[None, :, None], rows, get_numpy_dtype(rows)), rows))[0]


def compute_probe(vectors: Array, seed: int, round: int) -> NDArray:
    """Multiply each vector by the round's random signs, and reduce it to at most `PROBE_LENGTH` sums.

    Args:
        vectors: (entries,) or (devices, entries) values on any device.
        seed: The run's seed.
        round: The round number.

    Returns:
        (probe,) or (devices, probe) NumPy values. A probe's squared norm is that of its vector on average, with a
        standard deviation of about 9%.
    """
    if vectors.ndim == 1:
        return compute_probe(vectors[None, :], seed, round)[0]
    row_count, entries = vectors.shape
    signs = to_operand(_get_entry_signs(min(entries, CHUNK_SIZE), seed, round), vectors)
    probes = np.zeros((row_count, min(PROBE_LENGTH, entries)), get_numpy_dtype(vectors))
    step = max(1, get_tile_size(vectors) // max(signs.shape[0], 1))
    for first in range(0, row_count, step):
        span = slice(first, min(first + step, row_count))
        _add_probes(probes[span], vectors[span, :], signs, seed, round)
    return probes


def _add_probes(probes: NDArray, rows: Array, signs: Array, seed: int, round: int) -> None:
    xp, (row_count, entries) = get_namespace(rows), rows.shape
    tail_length = entries % PROBE_LENGTH
    # Chunks share their signs, which stay in the cache; a sign for each chunk and sum keeps them independent.
    chunk_sums = [
        sum_products(
            xp.reshape(chunk, (row_count, -1, PROBE_LENGTH)), xp.reshape(signs[: chunk.shape[1]], (-1, PROBE_LENGTH))
        )
        for chunk in iter_column_tiles(rows[:, : entries - tail_length], CHUNK_SIZE)
    ]
    terms = to_numpy(join_columns([*chunk_sums, rows[:, entries - tail_length : entries]]))
    for index in range(len(chunk_sums)):
        sums = terms[:, index * PROBE_LENGTH : (index + 1) * PROBE_LENGTH]
        probes += np.roll(sums, index, axis=1) * _get_chunk_signs(PROBE_LENGTH, seed, round, index) if index else sums
    tail = terms[:, len(chunk_sums) * PROBE_LENGTH :]
    probes[:, :tail_length] += tail * _get_chunk_signs(PROBE_LENGTH, seed, round, 0)[:tail_length]


def _draw_signs(count: int, seed: int, *keys: int) -> NDArray[np.float32]:
    random_bytes = draw_random_bytes(create_generator(seed, "probe", *keys), -(-count // 8))
    return np.unpackbits(random_bytes, count=count) * np.float32(2) - np.float32(1)


_get_entry_signs = lru_cache(maxsize=1)(_draw_signs)
_get_chunk_signs = lru_cache(maxsize=1024)(_draw_signs)
