"""Extracts the rays of a Sionna model once, so that any round can be evaluated from them in NumPy.

The formulas are those of TR 38.901, section 7.5, step 11, for isotropic, vertically polarized antenna elements.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.channel.path_loss import LIGHT_M_PER_S

# TR 38.901, table 7.5-5: the sub-cluster of each ray, and each sub-cluster's delay in cluster delay spreads.
_SUBCLUSTER_INDICES = np.array([0] * 8 + [1] * 4 + [2] * 4 + [1] * 2 + [0] * 2)
_SUBCLUSTER_DELAYS = (0.0, 1.28, 2.56)


@dataclass(frozen=True, eq=False)
class Rays:
    """The rays of a group of devices. A path is the rays that share a delay, and the last path is the line of sight.

    Attributes:
        amplitudes: (devices, paths, rays) complex amplitudes at time 0, with a total power of 1 for each device.
        doppler_hz: (devices, paths, rays) Doppler shifts.
        direction_cosines: (devices, paths, rays) cosines of the angle between each ray and the receiver's array.
        delays_s: (devices, paths) delays.
        mean_gains: (devices,) linear power gains, from the path loss and the shadowing.
    """

    amplitudes: NDArray[np.complex128]
    doppler_hz: NDArray[np.float64]
    direction_cosines: NDArray[np.float64]
    delays_s: NDArray[np.float64]
    mean_gains: NDArray[np.float64]

    def compute_paths(self, indices: NDArray, time_s: float, antennas: int) -> tuple[NDArray, NDArray]:
        """Return (indices, paths, antennas) gains on a half-wavelength linear array, and (indices, paths) delays."""
        ray_gains = self.amplitudes[indices] * np.exp(2j * np.pi * time_s * self.doppler_hz[indices])
        path_gains = [ray_gains.sum(axis=-1)]
        if antennas > 1:
            phase_steps = np.exp(1j * np.pi * self.direction_cosines[indices])
            for _ in range(antennas - 1):
                ray_gains *= phase_steps
                path_gains.append(ray_gains.sum(axis=-1))
        return np.stack(path_gains, axis=-1), self.delays_s[indices]


def build_uplink_settings(tr38901: ModuleType, carrier_hz: float) -> dict[str, Any]:
    """Return the arguments of a Sionna model for an uplink between isotropic, vertically polarized antennas."""
    antenna = tr38901.Antenna("single", "V", "omni", carrier_hz, precision="double", device="cpu")
    return {"carrier_frequency": carrier_hz, "ut_array": antenna, "bs_array": antenna, "direction": "uplink"}


def extract_rays(model: Any, generator_name: str, carrier_hz: float, **arguments: Any) -> Rays:
    """Call a Sionna model that has one device on each batch index, and return its rays.

    Sionna has no public API that returns all of them, so the model's coefficient generator is replaced.

    Args:
        model: A CDL, UMa or UMi model, which cannot be used afterwards.
        generator_name: The attribute of `model` that holds its `ChannelCoefficientsGenerator`.
        carrier_hz: The carrier frequency, in Hz.
        **arguments: The model's arguments, except `sampling_frequency`.

    Returns:
        The rays.
    """
    import torch

    recorded: dict[str, Any] = {}

    def record_rays(
        num_time_samples: int, sampling_frequency: float, k_factor: Any, rays: Any, topology: Any, c_ds: Any = None
    ) -> tuple[Any, Any]:
        phases = rays.phases
        if phases is None:
            uniform = torch.rand((*rays.aoa.shape, 4), dtype=torch.float64, device="cpu", generator=model.torch_rng)
            phases = 2 * np.pi * uniform - np.pi
        recorded.update(k_factor=k_factor, rays=rays, topology=topology, phases=phases[..., 0], cluster_spread=c_ds)
        # The model multiplies these unit coefficients by its path loss and shadowing.
        return k_factor.new_ones((len(k_factor), 1, 1, 1, 1, 1, 1)), rays.delays

    delattr(model, generator_name)
    setattr(model, generator_name, record_rays)
    path_amplitudes = model(sampling_frequency=1.0, **arguments)[0].numpy().ravel()
    return _convert_rays(path_amplitudes**2, LIGHT_M_PER_S / carrier_hz, **recorded)


def _convert_rays(
    path_gains: NDArray, wavelength_m: float, k_factor: Any, rays: Any, topology: Any, phases: Any, cluster_spread: Any
) -> Rays:
    powers, delays_s = _to_numpy(rays.powers), _to_numpy(rays.delays)
    ray_count = len(_SUBCLUSTER_INDICES)
    los_powers = _to_numpy(topology.los) * _to_numpy(k_factor / (k_factor + 1))
    amplitudes = np.sqrt(powers * (1 - los_powers[:, None]) / ray_count)[..., None] * np.exp(1j * _to_numpy(phases))
    cluster_indices = np.broadcast_to(np.arange(powers.shape[1]), powers.shape)
    device_indices = np.arange(len(powers))[:, None]

    if cluster_spread is not None:  # Each of the two strongest clusters is split into three paths.
        strongest = rays.strongest_cluster_indices
        strongest = np.argsort(-powers)[:, :2] if strongest is None else _to_numpy(strongest)
        strong_amplitudes, strong_delays_s = amplitudes[device_indices, strongest], delays_s[device_indices, strongest]
        amplitudes[device_indices, strongest] *= _SUBCLUSTER_INDICES == 0
        for index in (1, 2):
            extra_delays_s = _SUBCLUSTER_DELAYS[index] * _to_numpy(cluster_spread)[:, None]
            amplitudes = np.hstack([amplitudes, strong_amplitudes * (index == _SUBCLUSTER_INDICES)])
            delays_s = np.hstack([delays_s, strong_delays_s + extra_delays_s])
            cluster_indices = np.hstack([cluster_indices, strongest])

    los_amplitudes = np.zeros((len(powers), 1, ray_count), complex)
    los_amplitudes[:, 0, 0] = np.sqrt(los_powers) * np.exp(-2j * np.pi * _to_numpy(topology.distance_3d) / wavelength_m)
    amplitudes = np.hstack([amplitudes, los_amplitudes])
    delays_s = np.hstack([delays_s, delays_s.min(axis=1, keepdims=True)])

    def gather_angles(name: str) -> NDArray:
        los_angles = _to_numpy(getattr(topology, f"los_{name}"))[:, None, None].repeat(ray_count, axis=2)
        return np.hstack([_to_numpy(getattr(rays, name))[device_indices, cluster_indices], los_angles])

    aod, zod, aoa, zoa = map(gather_angles, ("aod", "zod", "aoa", "zoa"))
    x, y, z = topology.velocities.numpy()[:, 0].T[..., None, None]
    doppler_hz = (np.sin(zod) * (x * np.cos(aod) + y * np.sin(aod)) + z * np.cos(zod)) / wavelength_m
    total_powers = np.sum(np.abs(amplitudes) ** 2, axis=(1, 2))  # Below 1 if the model discards weak clusters.
    amplitudes /= np.sqrt(total_powers)[:, None, None]
    return Rays(amplitudes, doppler_hz, np.sin(zoa) * np.sin(aoa), delays_s, path_gains * total_powers)


def _to_numpy(tensor: Any) -> NDArray:
    """Convert a (batch, 1, 1, ...) tensor to a (batch, ...) array."""
    return tensor.numpy()[:, 0, 0]
