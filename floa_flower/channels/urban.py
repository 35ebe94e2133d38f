"""The urban macrocell (UMa) and microcell (UMi) models of TR 38.901, which include path loss and shadowing."""

import math
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from floa_flower.channels.base import GROUP_SIZE, StandardFading
from floa_flower.channels.ray_cache import get_group_rays
from floa_flower.channels.rays import Rays, build_uplink_settings, extract_rays
from floa_flower.channels.sionna_runtime import MODEL_SETTINGS
from floa_flower.radio.channel import PathLoss, Rayleigh, Rician
from floa_flower.radio.randomness import Round
from floa_flower.validation import require_number

_DEVICE_HEIGHT_M, _FLOOR_HEIGHT_M = 1.5, 3.0


@dataclass(frozen=True, kw_only=True)
class UrbanFading(StandardFading):
    """A system-level model with one base station, and devices that are uniform on a ring around it."""

    _MODEL_NAME: ClassVar[str]
    _STATION_HEIGHT_M: ClassVar[float]
    # TR 38.901, table 7.4.1-1: the NLOS loss at 1 m and 1 GHz, and its slopes per decade of distance and of frequency.
    _NLOS_LOSS_DB: ClassVar[tuple[float, float, float]]

    nearest_m: float
    farthest_m: float
    indoor_probability: float = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("nearest_m", self.nearest_m, at_least=10, at_most=5000)
        require_number("farthest_m", self.farthest_m, at_least=self.nearest_m, at_most=5000)
        require_number("indoor_probability", self.indoor_probability, at_least=0, at_most=1)

    @property
    def edge_gain(self) -> float:
        """The power gain of an outdoor device at `farthest_m`, with no line of sight and no shadowing."""
        distance_m = math.hypot(self.farthest_m, self._STATION_HEIGHT_M - _DEVICE_HEIGHT_M)
        loss_db = np.dot(self._NLOS_LOSS_DB, (1, math.log10(distance_m), math.log10(self.carrier_hz / 1e9)))
        return float(10 ** (-loss_db / 10))

    def draw_distances(self, round: Round) -> NDArray[np.float64]:
        """Draw each device's horizontal distance from the base station, which does not depend on the round number.

        Args:
            round: The round, which provides the seed and the device ids.

        Returns:
            (devices,) distances, in metres.
        """
        return PathLoss(nearest_m=self.nearest_m, farthest_m=self.farthest_m).draw_distances(round)

    def draw_path_gains(self, round: Round) -> NDArray[np.float64]:
        """Return the (devices,) linear power gains from path loss, building penetration and shadowing."""
        gains = np.empty(len(round.device_ids))
        for indices in self._split_groups(round.device_ids):
            group = round.only(indices)
            gains[indices] = get_group_rays(self, group).mean_gains[group.device_ids % GROUP_SIZE]
        return gains

    def inversion_cost(self, cutoff: float, estimation_error: float, device_ids: NDArray) -> float:
        """Return the highest inversion cost over all K-factors, since a device's K-factor depends on the seed."""
        return _compute_max_inversion_cost(cutoff, estimation_error)

    def ergodic_rate(self, snr: NDArray, device_ids: NDArray) -> NDArray[np.float64]:
        """Return the ergodic rates of Rayleigh fading, which are the lowest over all K-factors."""
        return Rayleigh().ergodic_rate(snr, device_ids)

    def _draw_paths(self, round: Round, time_s: float, antennas: int) -> tuple[NDArray, NDArray]:
        return get_group_rays(self, round).compute_paths(round.device_ids % GROUP_SIZE, time_s, antennas)

    def _build_model(self, tr38901: ModuleType, round: Round) -> Any:
        """Return Sionna's model with one device on each batch index, so that the devices are independent."""
        import torch

        azimuth, heading, indoor, building, floor = round.uniform("urban topology", range(5)).T
        is_indoor, zeros = indoor < self.indoor_probability, np.zeros(len(round.device_ids))
        floor_indices = is_indoor * np.floor(floor * np.floor(4 + 5 * building))  # A building has 4 to 8 floors.
        positions = self.draw_distances(round) * np.exp(2j * np.pi * azimuth)
        velocities = self.speed_m_per_s * np.exp(2j * np.pi * heading)

        def stack_vectors(*coordinates: NDArray) -> Any:
            return torch.from_numpy(np.stack(coordinates, axis=-1)[:, None])

        settings = build_uplink_settings(tr38901, self.carrier_hz) | MODEL_SETTINGS
        model = getattr(tr38901, self._MODEL_NAME)(o2i_model="low", **settings)
        model.set_topology(
            ut_loc=stack_vectors(positions.real, positions.imag, _DEVICE_HEIGHT_M + _FLOOR_HEIGHT_M * floor_indices),
            bs_loc=stack_vectors(zeros, zeros, zeros + self._STATION_HEIGHT_M),
            ut_orientations=stack_vectors(zeros, zeros, zeros),
            bs_orientations=stack_vectors(zeros, zeros, zeros),
            ut_velocities=stack_vectors(velocities.real, velocities.imag, zeros),
            in_state=torch.from_numpy(is_indoor[:, None]),
        )
        return model

    def _generate_rays(self, tr38901: ModuleType, round: Round) -> Rays:
        return extract_rays(self._build_model(tr38901, round), "_cir_sampler", self.carrier_hz, num_time_samples=1)


@dataclass(frozen=True, kw_only=True)
class UrbanMacro(UrbanFading):
    """The urban macrocell (UMa) of TR 38.901, with a base station at a height of 25 m.

    The model includes line of sight, path loss and shadowing, which are drawn for each device and fixed for a run. The
    receiver has a linear array with half-wavelength spacing.

    Args:
        carrier_hz: The carrier frequency, in Hz.
        speed_m_per_s: Each device's speed, in m/s, in a random horizontal direction. It affects only the fading.
        round_interval_s: The time between the channel samples of consecutive rounds, in seconds.
        subcarrier_spacing_hz: The distance between adjacent subcarriers, in Hz.
        nearest_m: The inner radius of the ring of devices, in metres.
        farthest_m: The outer radius of the ring, in metres.
        indoor_probability: The probability that a device is indoors.

    Raises:
        ValueError: If an argument is invalid.
        ModuleNotFoundError: If the `sionna` extra is not installed.
    """

    _MODEL_NAME = "UMa"
    _STATION_HEIGHT_M = 25.0
    _NLOS_LOSS_DB = (13.54, 39.08, 20.0)

    nearest_m: float = 35.0
    farthest_m: float = 250.0


@dataclass(frozen=True, kw_only=True)
class UrbanMicro(UrbanFading):
    """The urban microcell (UMi street canyon) of TR 38.901, with a base station at a height of 10 m.

    The model includes line of sight, path loss and shadowing, which are drawn for each device and fixed for a run. The
    receiver has a linear array with half-wavelength spacing.

    Args:
        carrier_hz: The carrier frequency, in Hz.
        speed_m_per_s: Each device's speed, in m/s, in a random horizontal direction. It affects only the fading.
        round_interval_s: The time between the channel samples of consecutive rounds, in seconds.
        subcarrier_spacing_hz: The distance between adjacent subcarriers, in Hz.
        nearest_m: The inner radius of the ring of devices, in metres.
        farthest_m: The outer radius of the ring, in metres.
        indoor_probability: The probability that a device is indoors.

    Raises:
        ValueError: If an argument is invalid.
        ModuleNotFoundError: If the `sionna` extra is not installed.
    """

    _MODEL_NAME = "UMi"
    _STATION_HEIGHT_M = 10.0
    _NLOS_LOSS_DB = (22.4, 35.3, 21.3)

    nearest_m: float = 10.0
    farthest_m: float = 100.0


@lru_cache(maxsize=256)
def _compute_max_inversion_cost(cutoff: float, estimation_error: float) -> float:
    k_factors = (0.0, *np.logspace(-1, 4, 101))
    return max(Rician(k_factor).inversion_cost(cutoff, estimation_error, np.zeros(1)) for k_factor in k_factors)
