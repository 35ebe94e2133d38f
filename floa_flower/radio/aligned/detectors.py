"""Detectors convert the received mean to the server's estimate."""

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.signals import compute_squared_norm
from floa_flower.validation import require_number


class Detector(Protocol):
    """The role that converts the received mean to an estimate, entry by entry.

    Attributes:
        needs_signs: Whether the detector requires one-bit payloads. Every detector must set it.
    """

    needs_signs: ClassVar[bool]

    def detect(self, received: NDArray) -> NDArray:
        """Convert a chunk of the received mean.

        Args:
            received: (width,) noisy means.

        Returns:
            (width,) estimates.
        """

    def moments(self, noiseless: NDArray, deviations: NDArray) -> tuple[NDArray, float]:
        """Compute the moments of `detect(noiseless + noise)` for Gaussian noise, which `predicted_mse` needs.

        Args:
            noiseless: (width,) means without noise.
            deviations: (width,) standard deviations of the noise, or (1,) if they are all equal.

        Returns:
            The (width,) expectation, and the variance summed over the entries.
        """


@dataclass(frozen=True)
class Linear(Detector):
    """The identity detector: the estimate is the received mean."""

    needs_signs: ClassVar[bool] = False

    def detect(self, received: NDArray) -> NDArray:
        """Return `received` unchanged."""
        return received

    def moments(self, noiseless: NDArray, deviations: NDArray) -> tuple[NDArray, float]:
        """Return `noiseless` and the total noise variance."""
        return noiseless, compute_squared_norm(deviations) * len(noiseless) / len(deviations)


@dataclass(frozen=True)
class MajorityVote(Detector):
    """A detector that returns `step` times the sign of the received mean.

    Args:
        step: The magnitude of every entry of the estimate. It must be above 0.

    Raises:
        ValueError: If an argument is invalid.
    """

    step: float = 3e-4
    needs_signs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_number("step", self.step, above=0)

    def detect(self, received: NDArray) -> NDArray:
        """Return `step` times the signs of `received`."""
        return self.step * np.sign(received)

    def moments(self, noiseless: NDArray, deviations: NDArray) -> tuple[NDArray, float]:
        """Return the vote's expectation and total variance."""
        from scipy.special import erf

        mean_sign, deviations = np.sign(noiseless), np.broadcast_to(deviations, noiseless.shape)
        uncertain = np.flatnonzero(np.abs(noiseless) < 8 * deviations)
        mean_sign[uncertain] = erf(noiseless[uncertain] / (math.sqrt(2) * deviations[uncertain]))
        return self.step * mean_sign, self.step**2 * (len(uncertain) - compute_squared_norm(mean_sign[uncertain]))
