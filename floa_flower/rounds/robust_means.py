"""Means of a few long vectors that a minority of them cannot move far."""

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import iter_column_tiles

_TILE_VALUES = 2**16
_MAX_ITERATIONS, _TOLERANCE = 2000, 1e-9


def fill_missing_entries(vectors: NDArray) -> NDArray:
    """Replace each NaN of (vectors, entries) values in place: by the median of its column's others, or else by 0."""
    for tile in _split_columns(vectors):
        if (is_missing := np.isnan(tile)).any():
            counts, ordered = np.sum(~is_missing, axis=0), np.sort(tile, axis=0)  # NaN is sorted last.
            middles = np.take_along_axis(ordered, np.array([(counts - 1) // 2, counts // 2]), axis=0)
            np.copyto(tile, np.nan_to_num(middles.mean(axis=0)), where=is_missing)
    return vectors


def compute_trimmed_mean(vectors: NDArray, trim_count: int) -> NDArray:
    """Average each entry of (vectors, entries) values, without its `trim_count` lowest and highest."""
    kept = slice(trim_count, len(vectors) - trim_count)
    return np.concatenate([np.sort(tile, axis=0)[kept].mean(axis=0) for tile in _split_columns(vectors)])


def compute_geometric_median(vectors: NDArray) -> NDArray:
    """Return the (entries,) point with the least total distance to (vectors, entries) values."""
    # The median is in the vectors' span, so it is found in their coordinates there, with two passes over the entries.
    # QR keeps each vector's relative precision, which a Gram matrix would lose beside a much longer vector.
    triangle = np.zeros((0, len(vectors)))
    for tile in (tiles := _split_columns(vectors)):
        triangle = np.linalg.qr(np.concatenate([triangle, tile.T]), mode="r")
    weights = _solve_weights(triangle.T)
    return np.concatenate([(weights @ tile).astype(vectors.dtype) for tile in tiles])


def _solve_weights(points: NDArray) -> NDArray:
    """Return the convex weights that give the geometric median, by Weiszfeld's iteration in Vardi and Zhang's form."""
    total_distances = [np.linalg.norm(points - point, axis=1).sum() for point in points]
    weights, majority = np.zeros(len(points)), np.argsort(total_distances)[: len(points) // 2 + 1]
    weights[majority] = 1 / len(majority)
    resolution = _TOLERANCE * np.linalg.norm(points[majority], axis=1).mean()
    for _ in range(_MAX_ITERATIONS):
        distances = np.linalg.norm(offsets := points - weights @ points, axis=1)
        inverses = np.divide(1, distances, out=np.zeros(len(points)), where=distances > resolution)
        # The points that coincide with the iterate cancel a unit of the gradient each.
        gradient_norm, coincident_count = np.linalg.norm(inverses @ offsets), np.sum(inverses == 0)
        if gradient_norm <= coincident_count + _TOLERANCE * len(points):
            break
        weights += (1 - coincident_count / gradient_norm) * (inverses / inverses.sum() - weights)
    return weights


def _split_columns(vectors: NDArray) -> list[NDArray]:
    return list(iter_column_tiles(vectors, max(_TILE_VALUES // len(vectors), 8 * len(vectors))))
