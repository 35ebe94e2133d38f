"""A-DSGD (Amiri and Gündüz, 2020): top-k with error feedback, a shared projection, and AMP on the server."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import (
    Array,
    count_row_nonzeros,
    find_kth_smallest,
    get_namespace,
    pack_bits,
    split_rows,
    to_device,
    to_numpy,
    to_operand,
    unpack_bits,
)
from floa_flower.radio.encoders.base import BatchEncoder
from floa_flower.radio.encoders.projection import Projection, get_shared_projection
from floa_flower.radio.encoders.residuals import add_residuals, load_residual, store_residuals
from floa_flower.radio.payload import Payload, build_payloads, require_finite_rows
from floa_flower.radio.randomness import Round, Sender
from floa_flower.radio.signals import compute_squared_norm
from floa_flower.validation import require_count, require_flag, require_number


@dataclass(frozen=True)
class SparseProjection(BatchEncoder):
    """An encoder that sends a random projection of the update's largest entries, with error feedback.

    The server recovers the sparse mean by approximate message passing (AMP).

    Args:
        ratio: The compression ratio. A device sends m = entries / ratio values.
        density: The number of entries that a device keeps, as a fraction of m.
        iterations: The number of AMP iterations.
        threshold: AMP's soft threshold, in standard deviations. None selects the minimax threshold for the ratio
            (Donoho, Maleki and Montanari, 2009).
        resend: Whether a payload that was not delivered returns to the residual.

    Raises:
        ValueError: If an argument is invalid.
    """

    ratio: float = 2.0
    density: float = 0.5
    iterations: int = 30
    threshold: float | None = None
    resend: bool = True

    def __post_init__(self) -> None:
        require_number("ratio", self.ratio, at_least=1)
        require_number("density", self.density, above=0, at_most=1)
        require_count("iterations", self.iterations, at_most=1000)
        require_flag("resend", self.resend)
        if self.threshold is not None:
            require_number("threshold", self.threshold, above=0)

    @property
    def resends_payloads(self) -> bool:
        """The value of `resend`."""
        return self.resend

    def _encode_batch(self, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
        """Add the stored residuals, project the largest entries, and store the rest as the next residuals."""
        projection = self._get_projection(senders[0].seed, senders[0].round, updates.shape[1])
        corrected = add_residuals(updates, [_load_undelivered(sender, updates, self.resend) for sender in senders])
        sparse = select_largest(corrected, math.ceil(self.density * projection.rows))
        projected = projection.apply(sparse)
        require_finite_rows(projected)
        store_residuals(corrected, senders)
        for sender, sent in zip(senders, split_rows(sparse), strict=True):
            # The sent entries leave the residual in the next round, once their delivery is known.
            sender.memory["sent"] = pack_bits(sent != 0)
        return build_payloads(projected)

    def decode(self, received: NDArray, round: Round) -> NDArray:
        """Recover the sparse mean by AMP."""
        projection = self._get_projection(round.seed, round.number, round.entries)
        if projection.rows == round.entries:
            return projection.reconstruct(received)
        threshold = self.threshold or _compute_minimax_threshold(round.entries / projection.rows)
        estimate, residual = np.zeros(round.entries, received.dtype), received
        best, min_error = estimate, compute_squared_norm(received)
        for _ in range(self.iterations):
            deviation = math.sqrt(projection.gain * compute_squared_norm(residual) / projection.rows)
            estimate = estimate + projection.reconstruct(residual)
            estimate -= estimate.clip(-threshold * deviation, threshold * deviation)
            fit_error = received - projection.apply(estimate)
            residual = fit_error + float(np.count_nonzero(estimate != 0) / projection.rows) * residual  # Onsager term.
            # AMP is exact only asymptotically and may diverge on a small model, so keep the best iterate.
            if (squared_error := compute_squared_norm(fit_error)) < min_error:
                best, min_error = estimate, squared_error
            elif squared_error > 100 * compute_squared_norm(received):
                break
        return best

    def _get_projection(self, seed: int, round_number: int, entries: int) -> Projection:
        return get_shared_projection(seed, round_number, entries, math.ceil(entries / self.ratio), padded=True)


def _load_undelivered(sender: Sender, updates: Array, resend: bool) -> Array | None:
    residual = load_residual(sender, updates)
    if residual is None or "sent" not in sender.memory or (resend and not sender.was_delivered):
        return residual
    return residual * to_operand(~unpack_bits(to_device(sender.memory["sent"], updates), updates.shape[1]), updates)


def select_largest(vectors: Array, count: int) -> Array:
    """Return a copy with all but each vector's `count` largest magnitudes set to zero. Ties keep the lowest indices."""
    xp, entries = get_namespace(vectors), vectors.shape[-1]
    magnitudes = xp.reshape(xp.abs(vectors), (-1, entries))
    thresholds = find_kth_smallest(magnitudes, entries - count)
    mask = magnitudes >= thresholds
    excess = count_row_nonzeros(mask)[:, None] - count
    if to_numpy(xp.any((excess > 0) & (thresholds > 0))):
        is_tied = magnitudes == thresholds
        ranks = xp.cumulative_sum(xp.astype(is_tied, xp.int32), axis=1, dtype=xp.int32)
        mask &= ~is_tied | (ranks <= xp.astype(ranks[:, -1:] - excess, xp.int32))
    return vectors * to_operand(xp.reshape(mask, vectors.shape), vectors)


def _compute_minimax_threshold(ratio: float) -> float:
    """Return the threshold that recovers the most nonzeros from entries / ratio projections."""
    from scipy.special import ndtr

    z = np.linspace(0.01, 6, 600)
    tail = (1 + z**2) * ndtr(-z) - z * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    return float(z[np.argmax((1 - 2 * ratio * tail) / (1 + z**2 - 2 * tail))])
