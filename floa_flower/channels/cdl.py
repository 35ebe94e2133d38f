"""The clustered delay line (CDL) models of TR 38.901."""

from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.channels.base import GROUP_SIZE, ProfileFading
from floa_flower.channels.ray_cache import generate_group_rays, get_group_rays
from floa_flower.channels.rays import Rays, build_uplink_settings, extract_rays
from floa_flower.channels.sionna_runtime import MODEL_SETTINGS
from floa_flower.radio.randomness import Round


@dataclass(frozen=True, kw_only=True)
class Cdl(ProfileFading):
    """A clustered delay line of TR 38.901, with a mean gain of 1.

    The receiver has a linear array with half-wavelength spacing, so its antennas are correlated.

    Args:
        carrier_hz: The carrier frequency, in Hz.
        speed_m_per_s: Each device's speed, in m/s, in a random direction in three dimensions.
        round_interval_s: The time between the channel samples of consecutive rounds, in seconds.
        subcarrier_spacing_hz: The distance between adjacent subcarriers, in Hz.
        profile: "A", "B" or "C" with no line of sight, or "D" or "E" with one.
        delay_spread_s: The RMS delay spread, in seconds.

    Raises:
        ValueError: If an argument is invalid.
        ModuleNotFoundError: If the `sionna` extra is not installed.
    """

    def _get_los_power(self) -> float:
        return _load_los_power(self.profile)

    def _draw_paths(self, round: Round, time_s: float, antennas: int) -> tuple[NDArray, NDArray]:
        gains, delays_s = get_group_rays(self, round).compute_paths(round.device_ids % GROUP_SIZE, time_s, antennas)
        # Sionna gives every line of sight the phase 0, so the devices' signals would add coherently.
        return gains * np.exp(2j * np.pi * round.at(0).uniform("fixed path"))[..., None], delays_s

    def _build_model(self, tr38901: ModuleType) -> Any:
        settings = build_uplink_settings(tr38901, self.carrier_hz) | MODEL_SETTINGS
        speed = self.speed_m_per_s
        return tr38901.CDL(self.profile, self.delay_spread_s, min_speed=speed, max_speed=speed, **settings)

    def _generate_rays(self, tr38901: ModuleType, round: Round) -> Rays:
        model = self._build_model(tr38901)
        return extract_rays(model, "_cir_gen", self.carrier_hz, batch_size=len(round.device_ids), num_time_steps=1)


@cache
def _load_los_power(profile: str) -> float:
    return float(abs(generate_group_rays(Cdl(profile=profile), 0, 0).amplitudes[0, -1, 0]) ** 2)
