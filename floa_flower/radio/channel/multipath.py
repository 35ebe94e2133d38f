"""The interface of fading models whose gains are a frequency response."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.channel.fading import Fading
from floa_flower.radio.randomness import Round


class MultipathFading(Fading):
    """Fading that depends on each subcarrier's offset from the carrier, and that may include a path loss.

    `Channel` supplies the offsets. Without a channel, block b is b subcarriers above the carrier.
    """

    @property
    def edge_gain(self) -> float | None:
        """The mean power gain at the cell edge, or None if the model includes no path loss."""
        return None

    @abstractmethod
    def draw_response(self, round: Round, offsets: NDArray, antennas: int) -> NDArray[np.complex128]:
        """Draw the frequency response of one round.

        Args:
            round: The round.
            offsets: (blocks,) integer offsets from the carrier, in subcarriers.
            antennas: The number of receive antennas.

        Returns:
            (devices, blocks, antennas) complex amplitude gains with a mean power of 1.
        """

    @abstractmethod
    def require_subcarriers(self, subcarriers: int) -> None:
        """Check that the model is valid over a band.

        Args:
            subcarriers: The number of subcarriers in the band.

        Raises:
            ValueError: If the band is too wide.
        """

    def draw_path_gains(self, round: Round) -> NDArray[np.float64] | float:
        """Draw the path loss and shadowing that the model includes, which do not depend on the round number.

        Args:
            round: The round, which provides the seed and the device ids.

        Returns:
            (devices,) linear power gains, or one for all devices. The default is 1.
        """
        return 1.0

    def draw(self, round: Round, blocks: range) -> NDArray[np.complex128]:
        """Return the (devices, blocks) gains on the first antenna."""
        return self.draw_antennas(round, blocks, 1)[..., 0]

    def draw_antennas(self, round: Round, blocks: range, antennas: int) -> NDArray[np.complex128]:
        """Return the (devices, blocks, antennas) gains, with block 0 at the carrier."""
        return self.draw_response(round, np.array(blocks), antennas)
