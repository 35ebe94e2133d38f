"""An encoder that reduces airtime at the cost of noise: it sends a shared random subset of the rotated update."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from floa_flower.radio.arrays import Array
from floa_flower.radio.encoders.base import BatchEncoder
from floa_flower.radio.encoders.error_budget import apply_error_budget, has_history
from floa_flower.radio.encoders.projection import get_shared_projection
from floa_flower.radio.encoders.signs import quantize_unbiased
from floa_flower.radio.payload import Payload, build_payloads, require_finite_rows
from floa_flower.radio.randomness import Round, Sender
from floa_flower.validation import require_flag, require_number

_DEFAULT_RATIO, _MIN_PAYLOAD_LENGTH = 100, 2000


def compute_default_ratio(entries: int) -> float:
    """Return the compression ratio that `Sketch(ratio=None)` uses for an update of this length."""
    return min(_DEFAULT_RATIO, max(entries / _MIN_PAYLOAD_LENGTH, 1))


@dataclass(frozen=True)
class Sketch(BatchEncoder):
    """An unbiased encoder that sends one in `ratio` entries of the round's rotation of the update.

    The squared error is about `ratio` times the squared norm of the mean update. That error increases the next update,
    so at a fixed ratio training diverges above some step size.

    Args:
        ratio: The first round's compression ratio, at least 1. None means 100, or less if that would keep fewer than
            2,000 entries.
        signs: Whether to send scaled signs instead of floats.
        guard: Whether the server lowers the ratio to keep that error within a budget. If False, the ratio is fixed.

    Raises:
        ValueError: If an argument is invalid.
    """

    ratio: float | None = None
    signs: bool = True
    guard: bool = True

    def __post_init__(self) -> None:
        if self.ratio is not None:
            require_number("ratio", self.ratio, at_least=1)
        require_flag("signs", self.signs)
        require_flag("guard", self.guard)

    def _encode_batch(self, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
        first, entries = senders[0], updates.shape[1]
        sum_count = self._get_sum_count(entries, first.broadcast)
        projected = get_shared_projection(first.seed, first.round, entries, sum_count).apply(updates)
        if self.signs:
            return quantize_unbiased(projected, senders)
        require_finite_rows(projected)
        return build_payloads(projected)

    def decode(self, received: NDArray, round: Round) -> NDArray:
        """Apply the scaled transpose of the projection. The guard also broadcasts the next number of sums."""
        projection = get_shared_projection(round.seed, round.number, round.entries, len(received))
        estimate = projection.reconstruct(received)
        if self.guard:
            gain, next_count = apply_error_budget(
                estimate, len(received), self._get_sum_count(round.entries, {}), round
            )
            round.metrics.update(sketch_ratio=projection.gain, sketch_gain=gain)
            round.broadcast["sum_count"] = next_count
        return estimate

    def noise_gain(self, round: Round) -> float:
        """Return the squared compression ratio, or NaN if the guard can make `decode` nonlinear."""
        if self.guard and has_history(round):
            return math.nan
        return (round.entries / self._get_sum_count(round.entries, round.broadcast)) ** 2

    def _get_sum_count(self, entries: int, broadcast: Mapping[str, Any]) -> int:
        if self.guard and "sum_count" in broadcast:
            return min(int(broadcast["sum_count"]), entries)  # The update may have become shorter.
        return math.ceil(entries / (self.ratio or compute_default_ratio(entries)))
