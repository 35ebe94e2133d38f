"""Unit combiners f that maximize the minimum `|f^H h|`. Rows are combiners or devices; leading axes are batches."""

import numpy as np
from numpy.typing import NDArray


def normalize_vectors(vectors: NDArray) -> NDArray:
    """Scale vectors to unit norm along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def draw_combiners(count: int, antennas: int, seed: np.random.Generator | int = 0) -> NDArray:
    """Draw (count, antennas) unit combiners. The default `seed` is fixed, so that a design is reproducible."""
    return normalize_vectors(np.random.default_rng(seed).standard_normal((count, 2 * antennas)).view(complex))


def compute_magnitudes(combiners: NDArray, gains: NDArray) -> NDArray[np.float64]:
    """Return the (combiners, devices) magnitudes `|f^H h|`."""
    return np.abs(combiners.conj() @ gains.mT)


def maximize_min_gain(gains: NDArray, combiners: NDArray, mask: NDArray | bool, step_count: int) -> NDArray:
    """Run gradient ascent on the soft minimum of the gains in `mask`, with decreasing step size and temperature."""
    directions, mask_penalty = normalize_vectors(gains), np.where(mask, 0, np.inf)
    for step_size in np.geomspace(0.01 * step_count, 0.002, step_count):
        combined = combiners @ gains.conj().mT
        magnitudes = np.abs(combined) + 1e-300
        minimum = np.min(magnitudes + mask_penalty, axis=-1, keepdims=True)
        with np.errstate(invalid="ignore"):
            weights = np.nan_to_num(np.exp((1 - (magnitudes + mask_penalty) / minimum) / (2 * step_size**0.75)))
        gradient = (weights / magnitudes * combined) @ directions
        gradient -= combiners * np.sum(combiners.conj() * gradient, axis=-1, keepdims=True)
        combiners = normalize_vectors(combiners + step_size * normalize_vectors(gradient))
    return combiners
