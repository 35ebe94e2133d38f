"""The division of a device's samples into the batches of one round."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray


def list_batch_sizes(sample_count: int, training: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the size of each step's batch. Those of an epoch differ by at most 1, and those of `steps` are equal."""
    return _list_batch_sizes(
        sample_count, training["batch_size"] or sample_count, training["epochs"], training["steps"]
    )


@lru_cache(maxsize=4096)
def _list_batch_sizes(sample_count: int, batch_size: int, epochs: int, steps: int | None) -> tuple[int, ...]:
    if steps:
        return (min(batch_size, sample_count),) * steps
    count = math.ceil(sample_count / batch_size)
    size, larger_count = divmod(sample_count, count)
    return ((size + 1,) * larger_count + (size,) * (count - larger_count)) * epochs


def draw_sample_order(indices: NDArray, sizes: tuple[int, ...], rng: np.random.Generator | None) -> NDArray:
    """Return the sample indices of all batches in order. The samples are shuffled whenever too few remain for a batch.

    Args:
        indices: The device's samples.
        sizes: The result of `list_batch_sizes`.
        rng: The device's generator. A full batch is not shuffled, and needs none.

    Returns:
        (sum of sizes,) elements of `indices`.
    """
    if sizes[0] == len(indices):
        return np.tile(indices, len(sizes)) if len(sizes) > 1 else indices
    assert rng
    batches, remaining = [], indices[:0]
    for size in sizes:
        if len(remaining) < size:
            remaining = indices[rng.permutation(len(indices))]
        batches.append(remaining[:size])
        remaining = remaining[size:]
    return np.concatenate(batches)
