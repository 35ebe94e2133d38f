"""Small-scale fading models, with their mean inversion cost and ergodic rate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from floa_flower.radio.randomness import Round
from floa_flower.validation import require_flag, require_number

_LAST_CORRELATED_ROUND = 2**24
_SAMPLE_COUNT, _QUANTILE_COUNT = 2**17, 2**9


class Fading(ABC):
    """The role that draws small-scale fading. A subclass must implement `draw`.

    It must be hashable, as a frozen dataclass is. `inversion_cost` and `ergodic_rate` are estimated by sampling for
    each device, unless the subclass overrides them.
    """

    @abstractmethod
    def draw(self, round: Round, blocks: range) -> NDArray[np.complex128]:
        """Draw the gains of one round.

        Args:
            round: The round. Use its `uniform` and `complex_normal` for all random draws.
            blocks: The indices of the blocks, such as subcarriers or packets, which fade independently.

        Returns:
            (devices, blocks) complex amplitude gains with a mean power of 1.
        """

    def draw_antennas(self, round: Round, blocks: range, antennas: int) -> NDArray[np.complex128]:
        """Draw the gains on several antennas. By default, antennas fade independently.

        Args:
            round: The round.
            blocks: The indices of the blocks.
            antennas: The number of receive antennas.

        Returns:
            (devices, blocks, antennas) complex amplitude gains with a mean power of 1.
        """
        return draw_per_antenna(partial(self.draw, round), len(round.device_ids), blocks, antennas)

    def mean_gains(self, device_ids: NDArray) -> NDArray[np.float64] | float:
        """Get the mean power gain that scales each device's draws.

        Args:
            device_ids: (devices,) ids.

        Returns:
            (devices,) linear power gains, or one for all devices. The default is 1.
        """
        return 1.0

    def inversion_cost(self, cutoff: float, estimation_error: float, device_ids: NDArray) -> NDArray | float:
        """Compute the mean power of truncated inversion, E[1(|g|^2 >= cutoff) / |g|^2] for an estimated gain g.

        Args:
            cutoff: The power gain below which a device does not transmit.
            estimation_error: The variance of the complex normal error in g.
            device_ids: (devices,) ids.

        Returns:
            (devices,) costs, or one for all devices. It is E1(cutoff) for Rayleigh fading without estimation error.
        """
        if cutoff == 0:
            return math.inf
        return np.array([_estimate_inversion_cost(self, cutoff, estimation_error, int(k)) for k in device_ids])

    def ergodic_rate(self, snr: NDArray, device_ids: NDArray) -> NDArray[np.float64]:
        """Compute E[log2(1 + snr |g|^2)] over the gains g.

        Args:
            snr: (devices,) linear mean SNRs.
            device_ids: (devices,) ids.

        Returns:
            (devices,) rates, in bits per symbol.
        """
        return compute_mean_rate(snr, np.array([_sample_powers(self, int(k)) for k in device_ids]))

    def require_size(self, *, rounds: int = 1, devices: int | None = None, antennas: int = 1) -> None:  # noqa: B027
        """Check that the model has gains for a run of this size. By default, every size is accepted.

        Args:
            rounds: The number of rounds.
            devices: The number of devices, or None if it is unknown.
            antennas: The number of receive antennas.

        Raises:
            ValueError: If the model does not match the size.
        """


@dataclass(frozen=True)
class NoFading(Fading):
    """A fading model in which every gain is 1."""

    def draw(self, round: Round, blocks: range) -> NDArray[np.complex128]:
        """Return (devices, blocks) ones."""
        return np.ones((len(round.device_ids), len(blocks)), complex)

    def inversion_cost(self, cutoff: float, estimation_error: float, device_ids: NDArray) -> float:
        """Return the inversion cost of a unit gain plus the estimation error."""
        return float(compute_inversion_cost(cutoff, 1.0, estimation_error))

    def ergodic_rate(self, snr: NDArray, device_ids: NDArray) -> NDArray[np.float64]:
        """Return log2(1 + snr)."""
        return compute_mean_rate(snr, np.ones(1))


@dataclass(frozen=True)
class Rician(Fading):
    """Rician fading: a line-of-sight component plus a complex normal scattered component.

    Args:
        k_factor: The linear power ratio of the line-of-sight component to the scattered component.
        correlation: The scattered components of rounds n apart have the correlation `correlation ** n`.
        in_phase: If True, every line-of-sight phase is 0, so those components add coherently. If False, each device and
            antenna has a random phase that is fixed for the run.

    Raises:
        ValueError: If an argument is invalid.
    """

    k_factor: float = 3.0
    correlation: float = 0.0
    in_phase: bool = False

    def __post_init__(self) -> None:
        require_number("k_factor", self.k_factor, at_least=0)
        require_number("correlation", self.correlation, at_least=0, at_most=1)
        require_flag("in_phase", self.in_phase)

    def draw(self, round: Round, blocks: range) -> NDArray[np.complex128]:
        """Return (devices, blocks) Rician gains."""
        scattered = _draw_gauss_markov(round, blocks, self.correlation)
        gains = (math.sqrt(self.k_factor) + scattered) / math.sqrt(self.k_factor + 1)
        if self.k_factor and not self.in_phase:  # The scattered component is circularly symmetric.
            gains *= np.exp(2j * np.pi * round.at(0).uniform("fixed path", blocks))
        return gains

    def inversion_cost(self, cutoff: float, estimation_error: float, device_ids: NDArray) -> float:
        """Return the inversion cost, which is the same for all devices."""
        scattered = 1 / (self.k_factor + 1)
        return float(compute_inversion_cost(cutoff, math.sqrt(1 - scattered), scattered + estimation_error))

    def ergodic_rate(self, snr: NDArray, device_ids: NDArray) -> NDArray[np.float64]:
        """Return the ergodic rates, by quadrature."""
        scattered = 1 / (self.k_factor + 1)
        powers, probabilities = _compute_rice_quadrature(1e-10, np.array(math.sqrt(1 - scattered)), scattered)
        unique_snr, indices = np.unique(snr, return_inverse=True)
        return (np.log1p(unique_snr[:, None] * powers) @ probabilities / math.log(2))[indices]


@dataclass(frozen=True)
class Rayleigh(Rician):
    """Rayleigh fading: gains from CN(0, 1).

    Args:
        correlation: The gains of rounds n apart have the correlation `correlation ** n`.

    Raises:
        ValueError: If an argument is invalid.
    """

    k_factor: float = field(default=0.0, init=False, repr=False)
    in_phase: bool = field(default=False, init=False, repr=False)


def exceeds_cutoff(powers: NDArray, cutoff: float) -> NDArray[np.bool_]:
    """Return a mask of the nonzero powers that are at least `cutoff`, with a tolerance for floating-point error."""
    return (powers >= cutoff * (1 - 1e-14)) & (powers > 0)


def draw_per_antenna(draw: Callable[[range], NDArray], devices: int, blocks: range, antennas: int) -> NDArray:
    """Reshape the independent (devices, blocks * antennas) results of `draw` to (devices, blocks, antennas)."""
    indices = range(blocks.start * antennas, blocks.stop * antennas)
    return np.broadcast_to(draw(indices), (devices, len(indices))).reshape(devices, len(blocks), antennas)


def compute_mean_rate(snr: NDArray, powers: NDArray) -> NDArray[np.float64]:
    """Return the mean of log2(1 + snr * powers) over the last axis of `powers`."""
    return np.log1p(snr[:, None] * powers).mean(axis=-1) / math.log(2)


def compute_quantile_means(powers: NDArray) -> NDArray[np.float64]:
    """Compress the last axis to at most `_QUANTILE_COUNT` equally likely values: the means of its quantile bins."""
    if powers.shape[-1] <= _QUANTILE_COUNT:
        return powers
    edges = np.arange(_QUANTILE_COUNT + 1) * powers.shape[-1] // _QUANTILE_COUNT
    return np.add.reduceat(np.sort(powers), edges[:-1], axis=-1) / np.diff(edges)


def compute_inversion_cost(cutoff: float, magnitude: ArrayLike, variance: float) -> NDArray[np.float64]:
    """Return E[1(|g|^2 >= cutoff) / |g|^2] for g ~ CN(magnitude, variance)."""
    from scipy.special import exp1

    magnitude = np.asarray(magnitude, float)
    if variance == 0:
        return np.divide(1, magnitude**2, out=np.zeros_like(magnitude), where=exceeds_cutoff(magnitude**2, cutoff))
    if cutoff == 0:
        return np.full_like(magnitude, np.inf)
    if not magnitude.any():
        return np.full_like(magnitude, exp1(cutoff / variance) / variance)
    powers, probabilities = _compute_rice_quadrature(cutoff, magnitude, variance)
    return np.sum(probabilities / powers, axis=-1)


def _compute_rice_quadrature(min_power: float, magnitude: NDArray, variance: float) -> tuple[NDArray, NDArray]:
    """Return nodes |g|^2 >= min_power and their probabilities for g ~ CN(magnitude, variance), spaced in log |g|."""
    from scipy.special import i0e

    centre, max_offset = magnitude[..., None], 7 * math.sqrt(variance)
    low = np.maximum(math.sqrt(min_power), centre - max_offset)
    half_width = np.log((np.maximum(low, centre) + max_offset) / low) / 2
    nodes, weights = _get_legendre_nodes()
    radius = low * np.exp(half_width * (nodes + 1))
    density = 2 / variance * np.exp(-((radius - centre) ** 2) / variance) * i0e(2 * radius * centre / variance)
    return radius**2, radius**2 * density * weights * half_width


@cache
def _get_legendre_nodes() -> tuple[NDArray, NDArray]:
    return np.polynomial.legendre.leggauss(96)


def _draw_gauss_markov(round: Round, blocks: range, correlation: float) -> NDArray[np.complex128]:
    """Sample an AR(1) process at the round number by bisection, which needs no state between rounds."""

    def draw_innovation(number: int) -> NDArray[np.complex128]:
        return round.at(number).complex_normal("fading", blocks)

    if correlation == 0:
        return draw_innovation(round.number)
    require_number("the round number under correlated fading", round.number, below=_LAST_CORRELATED_ROUND)
    start, span = 0, _LAST_CORRELATED_ROUND
    left, span_correlation = draw_innovation(start), correlation**span
    right = span_correlation * left + math.sqrt(1 - span_correlation**2) * draw_innovation(span)
    while start != round.number:
        span //= 2
        span_correlation = correlation**span
        innovation_std = math.sqrt((1 - span_correlation**2) / (1 + span_correlation**2))
        innovation = innovation_std * draw_innovation(start + span)
        middle = span_correlation / (1 + span_correlation**2) * (left + right) + innovation
        if round.number >= start + span:
            start, left = start + span, middle
        else:
            right = middle
    return left


def _draw_samples(fading: Fading, device_id: int) -> tuple[Round, NDArray]:
    """Draw many blocks of round 1, the only round for which every model has gains."""
    round = Round(seed=0, number=1, device_ids=np.array([device_id]))
    return round, fading.draw_antennas(round, range(_SAMPLE_COUNT), 1).ravel()


@lru_cache(maxsize=2**16)
def _estimate_inversion_cost(fading: Fading, cutoff: float, estimation_error: float, device_id: int) -> float:
    """Return an upper confidence bound. If the blocks are constant, return the worst case, 1 / cutoff."""
    round, gains = _draw_samples(fading, device_id)
    if np.ptp(np.abs(gains)) < 1e-9:
        return 1 / cutoff
    if estimation_error:
        gains = gains + math.sqrt(estimation_error) * round.complex_normal("estimation", range(_SAMPLE_COUNT))[0]
    powers = np.abs(gains) ** 2
    costs = np.divide(1, powers, out=np.zeros_like(powers), where=powers >= cutoff)
    return float(costs.mean() + 3 * costs.std() / math.sqrt(costs.size)) or 1 / cutoff


@lru_cache(maxsize=2**14)
def _sample_powers(fading: Fading, device_id: int) -> NDArray[np.float64]:
    powers = np.abs(_draw_samples(fading, device_id)[1]) ** 2
    return compute_quantile_means(powers / powers.mean() if powers.any() else powers + 1)
