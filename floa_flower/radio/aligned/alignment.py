"""Alignments: how devices scale their signals relative to each other, and what they report for it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.randomness import Round
from floa_flower.radio.signals import Signals
from floa_flower.validation import require_flag, require_number

_PILOT_PAIRS, _PILOT_RANGE = 4, 4
_PRIOR_CHANGE_STD = 0.3  # The prior standard deviation of the relative change in update magnitude between rounds.


@dataclass(frozen=True, eq=False)
class Waveforms:
    """The baseband signals of one round: device k modulates `factors[k] * values[k] - offsets[k]`.

    The server adds the offsets back and averages over the devices. For the weighted mean, `factors` is `len(signals) *
    weights * signals.scales`.

    Attributes:
        factors: (devices,) multipliers of the unscaled payload values.
        powers: (devices,) mean squares of the modulated signals.
        reports: The number of real values that each device sends as side information.
        offsets: (devices,) values that are subtracted before modulation. None means 0.
        known_powers: (devices,) powers that the power rule assumes. None means `powers`.
        pilots: (devices, pilots) values sent after the payload. `Alignment.hear_pilots` receives their means.
        sender_mask: (devices,) mask of the devices that the power rule serves. None means those with a nonzero payload.
    """

    factors: NDArray[np.float64]
    powers: NDArray[np.float64]
    reports: int
    offsets: NDArray[np.float64] | None = None
    known_powers: NDArray[np.float64] | None = None
    pilots: NDArray[np.float64] | None = None
    sender_mask: NDArray[np.bool_] | None = None

    @property
    def assumed_powers(self) -> NDArray[np.float64]:
        """`known_powers`, or else `powers`."""
        return self.powers if self.known_powers is None else self.known_powers


class Alignment(ABC):
    """The role that scales the devices' signals relative to each other. A subclass must implement `waveforms`."""

    @abstractmethod
    def waveforms(self, signals: Signals, weights: NDArray, round: Round) -> Waveforms:
        """Choose the signal that each device modulates.

        Args:
            signals: The devices' payloads.
            weights: (devices,) positive weights that sum to 1.
            round: The round. Its `memory` is the alignment's.

        Returns:
            Waveforms whose unweighted mean over the devices is the quantity to estimate.
        """

    def amplitudes(self, costs: NDArray) -> NDArray:
        """Choose each device's received amplitude. By default, all use the highest that every device can reach.

        Args:
            costs: (devices,) transmit power per unit of squared amplitude.

        Returns:
            (devices,) amplitudes b for a power limit of 1, under which device k uses the power `b[k]**2 * costs[k]`.
        """
        return np.full_like(costs, costs.max() ** -0.5)

    def share_heard(self, weights: NDArray, sent: NDArray) -> NDArray:
        """Compute the transmitting devices' share of the sum, which `divide_by="transmitters"` divides by.

        Args:
            weights: (devices,) positive weights that sum to 1.
            sent: (devices, subcarriers) mask of the transmissions.

        Returns:
            (subcarriers,) fractions from 0 to 1.
        """
        return weights @ sent

    def hear_pilots(self, means: NDArray, deviation: float, round: Round) -> None:  # noqa: B027
        """Process the received pilots. It is called only if `Waveforms.pilots` is set and a device transmitted.

        Args:
            means: (pilots,) noisy mean of each pilot over the devices.
            deviation: The standard deviation of the noise in each mean.
            round: The round. Its `memory` is the alignment's.
        """

    @property
    def pools_power(self) -> bool:
        """Whether the power limit applies only to the mean over the devices."""
        return False


@dataclass(frozen=True)
class PerfectAlignment(Alignment):
    """PAA, (14) of the MOAA paper: devices report their magnitudes, and are received at one amplitude."""

    def waveforms(self, signals: Signals, weights: NDArray, round: Round) -> Waveforms:
        """Scale each payload by its weight."""
        return _build_weighted_waveforms(signals, weights)


@dataclass(frozen=True)
class ImperfectAlignment(Alignment):
    """IAA, (17) of the MOAA paper: every device uses its full power, and the server divides by the mean amplitude."""

    def waveforms(self, signals: Signals, weights: NDArray, round: Round) -> Waveforms:
        """Scale each payload by its weight."""
        return _build_weighted_waveforms(signals, weights)

    def amplitudes(self, costs: NDArray) -> NDArray:
        """Return each device's amplitude at the power limit."""
        return np.divide(1, np.sqrt(costs), out=np.zeros_like(costs), where=costs > 0)

    def share_heard(self, weights: NDArray, sent: NDArray) -> NDArray:
        """Return the fraction of the devices that transmit on each subcarrier."""
        return sent.mean(axis=0)  # At full power the weights have no effect.


@dataclass(frozen=True)
class CentredAlignment(Alignment):
    """BAA: devices report their mean and variance, and all subtract the mean of their means.

    Args:
        keep_limit: If False, the power limit applies only to the mean over the devices.

    Raises:
        ValueError: If an argument is invalid.
    """

    keep_limit: bool = True

    def __post_init__(self) -> None:
        require_flag("keep_limit", self.keep_limit)

    def waveforms(self, signals: Signals, weights: NDArray, round: Round) -> Waveforms:
        """Scale each payload by its weight, and subtract the common mean."""
        zero_mean = _build_zero_mean_waveforms(signals, weights)
        means = zero_mean.factors * signals.moments[0]
        offsets = np.full(len(signals), means.mean())
        # Each mean's deviation from the offset is transmitted too, so it adds to the power.
        return replace(zero_mean, powers=zero_mean.powers + (means - offsets) ** 2, offsets=offsets)

    def amplitudes(self, costs: NDArray) -> NDArray:
        """Return the common amplitude for the highest cost, or for the mean cost if `keep_limit` is False."""
        return super().amplitudes(costs if self.keep_limit else np.full_like(costs, costs.mean()))

    @property
    def pools_power(self) -> bool:
        """True if `keep_limit` is False."""
        return not self.keep_limit


@dataclass(frozen=True)
class StandardizedAlignment(Alignment):
    """Devices report their mean and variance, and each subtracts its own mean."""

    def waveforms(self, signals: Signals, weights: NDArray, round: Round) -> Waveforms:
        """Scale each payload by its weight, and subtract its mean."""
        return _build_zero_mean_waveforms(signals, weights)


@dataclass(frozen=True)
class EqualVotes(Alignment):
    """Devices send unscaled signs, regardless of their magnitudes and weights."""

    def waveforms(self, signals: Signals, weights: NDArray, round: Round) -> Waveforms:
        """Keep only the sign of each payload's scale."""
        signs = np.sign(signals.scales)
        return Waveforms(signs, signs**2, reports=0)


@dataclass(frozen=True)
class TrackedAlignment(Alignment):
    """PAA without side information: the server tracks the mean magnitude and broadcasts a ceiling.

    A device whose magnitude exceeds the ceiling is clipped to it. Pilots carry the magnitudes, up to four times the
    ceiling, and are summed over the air. Each is paired with a constant pilot, which measures the channel's gain on a
    sum. Devices report their magnitudes only until the first ceiling is set.

    Args:
        headroom: The ceiling as a multiple of the last estimated mean magnitude. It must be above 1.

    Raises:
        ValueError: If an argument is invalid.
    """

    headroom: float = 2.0

    def __post_init__(self) -> None:
        require_number("headroom", self.headroom, above=1)

    def waveforms(self, signals: Signals, weights: NDArray, round: Round) -> Waveforms:
        """Scale each payload by its weight, clip it to the ceiling, and append the pilots."""
        unclipped = _build_weighted_waveforms(signals, weights)
        if "ceiling" not in round.memory:
            if unclipped.powers.any():
                round.memory["ceiling"] = self.headroom * np.sqrt(unclipped.powers).mean()
            return unclipped
        # The server knows the weights, so each device's ceiling is proportional to its weight.
        ceilings, magnitudes = len(signals) * weights * round.memory["ceiling"], np.sqrt(unclipped.powers)
        clip_factors = ceilings / np.maximum(magnitudes, ceilings)
        round.metrics["clipped_devices"] = int(np.sum(clip_factors < 1))
        pilots = np.tile(np.stack([np.minimum(magnitudes / _PILOT_RANGE, ceilings), ceilings], axis=1), _PILOT_PAIRS)
        factors, powers = unclipped.factors * clip_factors, unclipped.powers * clip_factors**2
        return Waveforms(factors, powers, reports=0, known_powers=ceilings**2, pilots=pilots)

    def hear_pilots(self, means: NDArray, deviation: float, round: Round) -> None:
        """Update the ceiling. The update is smaller when the pilots are noisy."""
        magnitude, constant = means[::2].mean(), means[1::2].mean()
        if constant > 0:
            factor = self.headroom * _PILOT_RANGE / constant
            filter_gain = 1 / (1 + (factor * deviation / _PRIOR_CHANGE_STD) ** 2 / _PILOT_PAIRS)
            change = np.clip(1 + filter_gain * (factor * magnitude - 1), 1 / 4, 8)
            round.memory["ceiling"] = max(round.memory["ceiling"] * change, 1e-30)


def _build_weighted_waveforms(signals: Signals, weights: NDArray) -> Waveforms:
    factors = len(signals) * weights * signals.scales
    return Waveforms(factors, factors**2 * signals.mean_squares, reports=1)


def _build_zero_mean_waveforms(signals: Signals, weights: NDArray) -> Waveforms:
    factors = len(signals) * weights * signals.scales
    return Waveforms(factors, factors**2 * signals.moments[1], reports=2, offsets=factors * signals.moments[0])
