"""The papers' error and convergence bounds. docs/schemes.md quantifies how loose they are."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from floa_flower.validation import require_count, require_number


@dataclass(frozen=True)
class MoaaBounds:
    """The bounds of section IV of the MOAA paper. Errors are squared norms over all entries.

    Args:
        devices: The number of devices.
        entries: S, the number of entries in a gradient.
        gradient_bound: G, an upper bound on the norm of every local gradient.
        magnitude_share: xi of (28), in (0, 1].
        power_mw: Each device's power limit, in mW.
        noise_mw: The receiver's noise power, in mW.
        cutoff: The power gain below which a device does not transmit.

    Raises:
        ValueError: If an argument is invalid.
    """

    devices: int
    entries: int
    gradient_bound: float
    magnitude_share: float = 1.0
    power_mw: float = 10.0
    noise_mw: float = 1e-4
    cutoff: float = 0.5

    def __post_init__(self) -> None:
        require_count("devices", self.devices)
        require_count("entries", self.entries)
        require_number("magnitude_share", self.magnitude_share, above=0, at_most=1)
        require_number("noise_mw", self.noise_mw, at_least=0)
        for name in ("gradient_bound", "power_mw", "cutoff"):
            require_number(name, getattr(self, name), above=0)

    def paa_compression_error(self) -> float:
        """Return the bound of lemma 2 on PAA's compression error."""
        return (1 - math.exp(-self.cutoff) / self.entries) * self.gradient_bound**2

    def iaa_compression_error(self) -> float:
        """Return the bound of lemma 3 on IAA's combined compression and misalignment error."""
        return (1 + self.magnitude_share * math.exp(-self.cutoff)) * self.gradient_bound**2

    def paa_noise_error(self) -> float:
        """Return the bound of lemma 4 on PAA's noise error."""
        from scipy.special import exp1

        return float(self.noise_mw * self.gradient_bound**2 * exp1(self.cutoff) / (2 * self.power_mw * self.devices**2))

    def iaa_noise_error(self) -> float:
        """Return the bound of lemma 5 on IAA's noise error."""
        return self.magnitude_share * self.paa_noise_error()

    def paa_convergence(self, loss_gap: float, learning_rate: float, rounds: int) -> float:
        """Evaluate theorem 1, for PAA.

        Args:
            loss_gap: F(w^1) - F(w*), the initial loss minus the optimal loss.
            learning_rate: The step size.
            rounds: The number of rounds.

        Returns:
            An upper bound on the mean squared gradient norm.
        """
        return 2 * loss_gap / (learning_rate * rounds) + self.paa_noise_error() + self.paa_compression_error()

    def iaa_convergence(self, loss_gap: float, learning_rate: float, rounds: int) -> float:
        """Evaluate theorem 2, for IAA.

        Args:
            loss_gap: F(w^1) - F(w*), the initial loss minus the optimal loss.
            learning_rate: The step size.
            rounds: The number of rounds.

        Returns:
            An upper bound on the mean squared gradient norm.
        """
        return 2 * loss_gap / (learning_rate * rounds) + self.iaa_noise_error() + self.iaa_compression_error()


@dataclass(frozen=True)
class MisalignedBounds:
    """The bounds of section III of the misaligned paper, at the step size 1 / `smoothness`.

    Args:
        convexity: mu, the strong convexity constant of the loss.
        smoothness: omega, the smoothness constant of the loss.
        gradient_floor: alpha_1. A sample's squared gradient norm is at most alpha_1 plus alpha_2 times the full one.
        gradient_growth: alpha_2.
        data_share: The fraction of all data that a round uses, in (0, 1].
        noise_mw: The receiver's noise power, in mW.

    Raises:
        ValueError: If an argument is invalid.
    """

    convexity: float
    smoothness: float
    gradient_floor: float
    gradient_growth: float
    data_share: float
    noise_mw: float

    def __post_init__(self) -> None:
        require_number("convexity", self.convexity, above=0)
        require_number("smoothness", self.smoothness, at_least=self.convexity)
        require_number("gradient_floor", self.gradient_floor, at_least=0)
        require_number("gradient_growth", self.gradient_growth, above=0)
        require_number("data_share", self.data_share, above=0, at_most=1)
        require_number("noise_mw", self.noise_mw, at_least=0)

    def error_factor(self, error_matrix: ArrayLike, combined_gains: ArrayLike, length: int) -> float:
        """Evaluate (21) for one packet.

        Args:
            error_matrix: (devices, devices) matrix A, from `Timing.error_matrix`.
            combined_gains: (devices,) gains f^H h after receive combining.
            length: The packet length, in symbols.

        Returns:
            The error factor Phi.
        """
        eigenvalues, min_gain = np.linalg.eigvalsh(np.asarray(error_matrix)), np.abs(np.asarray(combined_gains)).min()
        noise = self.noise_mw * eigenvalues[-1] * len(eigenvalues) / (length * min_gain**2)
        return float(noise + 4 * (1 - self.data_share) ** 2)

    def loss_gap(self, error_factor: float, initial_gap: float, rounds: int) -> float:
        """Evaluate theorem 1. The bound decreases with `rounds` only if Phi < 1 / (2 alpha_2).

        Args:
            error_factor: Phi of (21).
            initial_gap: The initial loss minus the optimal loss.
            rounds: The number of rounds.

        Returns:
            An upper bound on E[F(w) - F(w*)].
        """
        rate = 1 - self.convexity / self.smoothness * (1 - 2 * self.gradient_growth * error_factor)
        with np.errstate(over="ignore"):
            decay = float(np.float64(rate) ** rounds)
        geometric_sum = rounds if rate == 1 else (1 - decay) / (1 - rate)
        return decay * initial_gap + self.gradient_floor / self.smoothness * error_factor * geometric_sum

    def largest_packet_error(self, gradient_norm: float) -> float:
        """Evaluate condition (23).

        Args:
            gradient_norm: The norm of the full gradient.

        Returns:
            The value of x^H A x below which convergence is guaranteed. If it is negative, no design meets the
            condition.
        """
        margin = 0.5 - 4 * self.gradient_growth * (1 - self.data_share) ** 2
        error_budget = (self.gradient_floor / self.gradient_growth + gradient_norm**2) * margin
        return error_budget / self.noise_mw if self.noise_mw else math.copysign(math.inf, error_budget)
