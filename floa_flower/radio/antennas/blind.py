"""Blind combining (Amiri et al., 2021): devices have no channel state information, and many antennas average it."""

import math
from dataclasses import dataclass

import numpy as np

from floa_flower.radio.aligned.alignment import Alignment
from floa_flower.radio.aligned.power import Allocation, Demand, PowerRule
from floa_flower.radio.channel import Channel, NoFading, Rician
from floa_flower.validation import require_count


@dataclass(frozen=True)
class BlindCombining(PowerRule):
    """A power rule under which device k sends `a x_k / sqrt(mean gain)`, for the highest a within the power limit.

    One joint pilot gives the server g, the sum of the devices' fades on each antenna. It estimates the sum as `g^H y /
    (a antennas)`, which is unbiased if the fades have zero mean.

    Args:
        antennas: The number of receive antennas.

    Raises:
        ValueError: If an argument is invalid.
    """

    antennas: int = 64

    def __post_init__(self) -> None:
        require_count("antennas", self.antennas, at_most=2**16)

    @property
    def receive_antennas(self) -> int:
        """The value of `antennas`."""
        return self.antennas

    @property
    def has_joint_pilots(self) -> bool:
        """True, since the combiner is the sum of the fades."""
        return True

    def require_fit(self, channel: Channel, alignment: Alignment) -> None:
        """Raise ValueError if the devices' fades have a common nonzero mean."""
        fading = channel.fading
        if isinstance(fading, NoFading) or (isinstance(fading, Rician) and fading.in_phase and fading.k_factor):
            raise ValueError(f"BlindCombining cannot combine with {fading}, which biases it; use zero-mean fading")

    def allocate(self, demand: Demand) -> Allocation:
        """Invert only the mean gains, and combine with the sum of the fades."""
        amplitude = math.sqrt(demand.power_mw / np.max(demand.signal_powers / demand.mean_gains))
        inverse_gains = demand.mean_gains**-0.5
        fade_sums = np.einsum("k,ksn->sn", inverse_gains, demand.antenna_gains)
        norms = np.linalg.norm(fade_sums, axis=1)
        nonzero, norms = norms > 0, np.where(norms > 0, norms, 1)
        precoders = np.outer(amplitude * inverse_gains, nonzero).astype(complex)
        return Allocation(precoders, amplitude * self.antennas / norms, fade_sums / norms[:, None])
