"""The tapped delay line (TDL) models of TR 38.901."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from floa_flower.channels.base import ProfileFading
from floa_flower.channels.sionna_runtime import MODEL_SETTINGS, seed_sionna
from floa_flower.radio.channel.path_loss import LIGHT_M_PER_S
from floa_flower.radio.randomness import Round

_SINUSOID_COUNT = 20  # For each tap, as in Sionna.
_LOS_DOPPLER_RATIO = 0.7  # The line-of-sight Doppler shift over the maximum, from TR 38.901, section 7.7.2.


@dataclass(frozen=True, kw_only=True)
class Tdl(ProfileFading):
    """A tapped delay line of TR 38.901, with Jakes' Doppler spectrum and a mean gain of 1.

    Antennas fade independently, and each has its own line-of-sight phase, as in `Rician`.

    Args:
        carrier_hz: The carrier frequency, in Hz.
        speed_m_per_s: Each device's speed, in m/s.
        round_interval_s: The time between the channel samples of consecutive rounds, in seconds.
        subcarrier_spacing_hz: The distance between adjacent subcarriers, in Hz.
        profile: "A", "B" or "C" with no line of sight, or "D" or "E" with one.
        delay_spread_s: The RMS delay spread, in seconds.

    Raises:
        ValueError: If an argument is invalid.
        ModuleNotFoundError: If the `sionna` extra is not installed.
    """

    def _get_los_power(self) -> float:
        return _load_profile(self.profile)[2]

    def _draw_paths(self, round: Round, time_s: float, antennas: int) -> tuple[NDArray, NDArray]:
        # This is Sionna's sum of sinusoids with counter-based draws, which do not depend on the other devices.
        delays, powers, los_power = _load_profile(self.profile)
        fixed_round, count = round.at(0), len(powers) * _SINUSOID_COUNT
        shape = (len(round.device_ids), len(powers), _SINUSOID_COUNT)
        max_cycles = self.speed_m_per_s * self.carrier_hz / LIGHT_M_PER_S * time_s
        sectors = np.arange(_SINUSOID_COUNT) + 0.5 + fixed_round.uniform("tdl angle", range(count)).reshape(shape)
        doppler_cycles = max_cycles * np.cos(2 * np.pi / _SINUSOID_COUNT * sectors)
        gains = np.empty((*shape[:2], antennas), complex)
        for antenna in range(antennas):
            phase_cycles = fixed_round.uniform("tdl phase", range(antenna * count, (antenna + 1) * count))
            gains[..., antenna] = np.exp(2j * np.pi * (doppler_cycles + phase_cycles.reshape(shape))).sum(axis=-1)
        gains *= np.sqrt(powers / _SINUSOID_COUNT)[:, None]
        # Sionna's antennas share this phase, which would bias blind combining for a whole run.
        los_cycles = _LOS_DOPPLER_RATIO * max_cycles + fixed_round.uniform("fixed path", range(antennas))
        gains[:, 0] += np.sqrt(los_power) * np.exp(2j * np.pi * los_cycles)
        return gains, self.delay_spread_s * delays[None]


@cache
def _load_profile(profile: str) -> tuple[NDArray, NDArray, float]:
    """Return the taps' delays in delay spreads, their scattered powers, and the first tap's line-of-sight power."""
    with seed_sionna(0) as tr38901:
        model = tr38901.TDL(profile, delay_spread=1.0, carrier_frequency=1e9, **MODEL_SETTINGS)
        powers, los_power = model.mean_powers.numpy().copy(), float(model.mean_power_los) if model.los else 0.0
        powers[0] -= los_power
        return model.delays.numpy(), powers, los_power
