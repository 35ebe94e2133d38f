"""The settings and limits that all TR 38.901 models share."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.channels.sionna_runtime import require_sionna
from floa_flower.radio.channel import Rician
from floa_flower.radio.channel.multipath import MultipathFading
from floa_flower.radio.randomness import Round
from floa_flower.validation import require_choice, require_number

MAX_DEVICES = 2**14
GROUP_SIZE = 64  # Device k is in group `k // GROUP_SIZE`. Changing it changes the gains of stored runs.
_MAX_ANTENNAS, _MAX_SUBCARRIERS, _MAX_GAINS = 2**10, 2**12, 2**27


@dataclass(frozen=True, kw_only=True)
class StandardFading(MultipathFading):
    """A TR 38.901 model. A device's paths are fixed for a run, and round n samples them at `(n - 1) * interval`."""

    carrier_hz: float = 3.5e9
    speed_m_per_s: float = 1.0
    round_interval_s: float = 1.0
    subcarrier_spacing_hz: float = 15e3

    def __post_init__(self) -> None:
        require_sionna(type(self).__name__)
        require_number("carrier_hz", self.carrier_hz, at_least=5e8, at_most=1e11)
        require_number("speed_m_per_s", self.speed_m_per_s, at_least=0, at_most=140)
        require_number("round_interval_s", self.round_interval_s, above=0, at_most=3600)
        require_number("subcarrier_spacing_hz", self.subcarrier_spacing_hz, above=0)

    def require_size(self, *, rounds: int = 1, devices: int | None = None, antennas: int = 1) -> None:
        """Raise ValueError if there are too many devices or antennas."""
        for name, count, limit in (("devices", devices or 0, MAX_DEVICES), ("antennas", antennas, _MAX_ANTENNAS)):
            if count > limit:
                raise ValueError(
                    f"{type(self).__name__} supports at most {limit} {name}, got {name}={count}; "
                    f"use fewer {name}, or Rayleigh or Rician fading"
                )

    def require_subcarriers(self, subcarriers: int) -> None:
        """Raise ValueError if there are too many subcarriers, or the band is wider than TR 38.901 covers."""
        if subcarriers > _MAX_SUBCARRIERS:
            raise ValueError(
                f"{type(self).__name__} supports at most {_MAX_SUBCARRIERS} subcarriers, got subcarriers={subcarriers}"
                "; use fewer subcarriers with a larger subcarrier_spacing_hz"
            )
        if (band_hz := subcarriers * self.subcarrier_spacing_hz) > (max_hz := min(self.carrier_hz / 10, 2e9)):
            raise ValueError(
                f"subcarriers={subcarriers} at subcarrier_spacing_hz={self.subcarrier_spacing_hz:g} span {band_hz:g} "
                f"Hz, but TR 38.901 covers at most {max_hz:g} Hz at carrier_hz={self.carrier_hz:g}; reduce either"
            )

    def draw_response(self, round: Round, offsets: NDArray, antennas: int) -> NDArray[np.complex128]:
        """Return the (devices, blocks, antennas) Fourier transform of each device's impulse response."""
        shape = (len(round.device_ids), len(offsets), antennas)
        self.require_size(antennas=antennas)
        if math.prod(shape) > _MAX_GAINS:
            raise ValueError(
                f"{type(self).__name__} draws at most {_MAX_GAINS} gains at once, got (devices, subcarriers, antennas)"
                f" = {shape}; reduce one of them"
            )
        unique_offsets, block_indices = np.unique(offsets, return_inverse=True)
        frequencies_hz = unique_offsets * self.subcarrier_spacing_hz
        time_s, gains = (round.number - 1) * self.round_interval_s, np.empty(shape, complex)
        for indices in self._split_groups(round.device_ids):
            path_gains, delays_s = self._draw_paths(round.only(indices), time_s, antennas)
            gains[indices] = compute_response(path_gains, delays_s, frequencies_hz)[:, block_indices]
        return gains

    @abstractmethod
    def _draw_paths(self, round: Round, time_s: float, antennas: int) -> tuple[NDArray, NDArray]:
        """Return (devices, paths, antennas) gains and (devices or 1, paths) delays in seconds, for one group."""

    def _split_groups(self, device_ids: NDArray) -> list[NDArray]:
        """Return the indices into `device_ids` of each group that has a device in it."""
        if not len(device_ids):
            return []
        if (max_id := device_ids.max()) >= MAX_DEVICES:
            raise ValueError(
                f"{type(self).__name__} supports device ids below {MAX_DEVICES}, got {max_id}; "
                "number the devices from 0, or use Rayleigh or Rician fading"
            )
        order = np.argsort(device_ids)
        return np.split(order, np.flatnonzero(np.diff(device_ids[order] // GROUP_SIZE)) + 1)


@dataclass(frozen=True, kw_only=True)
class ProfileFading(StandardFading):
    """A model in which all devices have the same delay profile, so that each gain is Rician with one K-factor."""

    profile: str = "A"
    delay_spread_s: float = 100e-9

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("profile", self.profile, tuple("ABCDE"))
        require_number("delay_spread_s", self.delay_spread_s, at_least=0, at_most=1e-5)

    def inversion_cost(self, cutoff: float, estimation_error: float, device_ids: NDArray) -> float:
        """Return the inversion cost of Rician fading with the profile's K-factor."""
        return self._build_rician().inversion_cost(cutoff, estimation_error, device_ids)

    def ergodic_rate(self, snr: NDArray, device_ids: NDArray) -> NDArray[np.float64]:
        """Return the ergodic rates of Rician fading with the profile's K-factor."""
        return self._build_rician().ergodic_rate(snr, device_ids)

    def _build_rician(self) -> Rician:
        los_power = self._get_los_power()
        return Rician(los_power / (1 - los_power))

    @abstractmethod
    def _get_los_power(self) -> float:
        """Return the fraction of the power that is in the line-of-sight ray."""


def compute_response(path_gains: NDArray, delays_s: NDArray, frequencies_hz: NDArray) -> NDArray[np.complex128]:
    """Convert (devices, paths, antennas) gains at (devices, paths) delays to (devices, frequencies, antennas)."""
    return np.exp(-2j * np.pi * frequencies_hz[:, None] * delays_s[:, None, :]) @ path_gains
