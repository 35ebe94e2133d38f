"""The test of whether a run's scores hold a target."""

from collections.abc import Sequence


def find_held_index(scores: Sequence[float], target: float, hold: int) -> int | None:
    """Return the index of the first of `hold` consecutive `scores` at or above `target`, or None. NaN is below it."""
    consecutive_count = 0
    for index, score in enumerate(scores):
        consecutive_count = consecutive_count + 1 if score >= target else 0
        if consecutive_count == hold:
            return index - hold + 1
    return None
