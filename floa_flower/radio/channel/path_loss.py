"""Path loss and shadowing, which determine each device's mean gain."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.randomness import Round
from floa_flower.validation import require_number

LIGHT_M_PER_S = 299_792_458


@dataclass(frozen=True)
class PathLoss:
    """Path loss for devices placed uniformly on a ring around the server. Positions and shadowing are fixed for a run.

    The loss in dB is `reference_loss_db + 10 * exponent * log10(distance / reference_m)`, plus the shadowing.

    Args:
        exponent: The path loss exponent.
        nearest_m: The inner radius of the ring, in metres.
        farthest_m: The outer radius of the ring, in metres.
        reference_m: The reference distance, in metres.
        shadowing_db: The standard deviation of the log-normal shadowing, in dB.
        reference_loss_db: The loss at `reference_m`, in dB.

    Raises:
        ValueError: If an argument is invalid.
    """

    exponent: float = 3.0
    nearest_m: float = 10.0
    farthest_m: float = 100.0
    reference_m: float = 50.0
    shadowing_db: float = 4.0
    reference_loss_db: float = 0.0

    def __post_init__(self) -> None:
        require_number("exponent", self.exponent, at_least=0, at_most=10)
        require_number("nearest_m", self.nearest_m, above=0)
        require_number("farthest_m", self.farthest_m, at_least=self.nearest_m)
        require_number("reference_m", self.reference_m, above=0)
        require_number("shadowing_db", self.shadowing_db, at_least=0, at_most=50)
        require_number("reference_loss_db", self.reference_loss_db, at_least=0, at_most=500)

    @classmethod
    def urban(
        cls,
        intercept_db: float = 128.1,
        slope_db: float = 37.6,
        nearest_m: float = 35.0,
        farthest_m: float = 250.0,
        shadowing_db: float = 8.0,
    ) -> PathLoss:
        """Build the loss `intercept_db + slope_db * log10(distance in km)`. The defaults are 3GPP's 2 GHz macro cell.

        Args:
            intercept_db: The loss at 1 km, in dB.
            slope_db: The additional loss per decade of distance, in dB.
            nearest_m: The inner radius of the ring, in metres.
            farthest_m: The outer radius of the ring, in metres.
            shadowing_db: The standard deviation of the shadowing, in dB.

        Returns:
            The path loss model.

        Raises:
            ValueError: If an argument is invalid.
        """
        require_number("intercept_db", intercept_db, at_least=0, at_most=500)
        require_number("slope_db", slope_db, at_least=0, at_most=100)
        return cls(slope_db / 10, nearest_m, farthest_m, 1000.0, shadowing_db, intercept_db)

    @classmethod
    def carrier(
        cls,
        carrier_hz: float = 2.4e9,
        exponent: float = 3.0,
        nearest_m: float = 10.0,
        farthest_m: float = 100.0,
        shadowing_db: float = 0.0,
    ) -> PathLoss:
        """Build a model with free-space loss over the first metre, and `exponent` beyond it.

        Args:
            carrier_hz: The carrier frequency, in Hz.
            exponent: The path loss exponent.
            nearest_m: The inner radius of the ring, in metres.
            farthest_m: The outer radius of the ring, in metres.
            shadowing_db: The standard deviation of the shadowing, in dB.

        Returns:
            The path loss model.

        Raises:
            ValueError: If an argument is invalid.
        """
        require_number("carrier_hz", carrier_hz, at_least=3e7, at_most=1e15)
        first_metre_db = 20 * math.log10(4 * math.pi * carrier_hz / LIGHT_M_PER_S)
        return cls(exponent, nearest_m, farthest_m, 1.0, shadowing_db, first_metre_db)

    def compute_gain(self, distance_m: float) -> float:
        """Compute the gain at a distance, without shadowing.

        Args:
            distance_m: The distance from the server, in metres.

        Returns:
            The linear power gain.
        """
        return (distance_m / self.reference_m) ** -self.exponent * 10 ** (-self.reference_loss_db / 10)

    def compute_gain_ratios(self, distances_m: NDArray, reference_distances_m: NDArray) -> NDArray[np.float64]:
        """Compare the gains of a device's paths to two sites. A distance below `nearest_m` counts as `nearest_m`.

        Args:
            distances_m: The distances to the first site, in metres, of any shape.
            reference_distances_m: The distances to the second site, of a shape that broadcasts to it.

        Returns:
            The linear power gains to the first site over those to the second, for equal shadowing.
        """
        ratios = np.maximum(distances_m, self.nearest_m) / np.maximum(reference_distances_m, self.nearest_m)
        return ratios**-self.exponent

    def draw_distances(self, round: Round) -> NDArray[np.float64]:
        """Draw each device's position, which is uniform over the ring and does not depend on the round number.

        Args:
            round: The round, which provides the seed and the device ids.

        Returns:
            (devices,) distances from the server, in metres.
        """
        uniform = round.at(0).uniform("distance")[:, 0]
        return np.sqrt(self.nearest_m**2 + uniform * (self.farthest_m**2 - self.nearest_m**2))

    def draw_positions(self, round: Round) -> NDArray[np.complex128]:
        """Draw each device's position, in a uniform direction that does not depend on the round number.

        Args:
            round: The round, which provides the seed and the device ids.

        Returns:
            (devices,) positions `x + 1j * y` in metres, with the server at 0.
        """
        return self.draw_distances(round) * np.exp(2j * np.pi * round.at(0).uniform("azimuth")[:, 0])

    def mean_gains(self, round: Round) -> NDArray[np.float64]:
        """Draw each device's position and shadowing, which do not depend on the round number.

        Args:
            round: The round, which provides the seed and the device ids.

        Returns:
            (devices,) linear power gains.
        """
        shadowing_db = self.shadowing_db * math.sqrt(2) * round.at(0).complex_normal("shadowing")[:, 0].real
        reference_gains = 10 ** ((shadowing_db - self.reference_loss_db) / 10)
        return (self.draw_distances(round) / self.reference_m) ** -self.exponent * reference_gains
