"""The results of one round: an uplink's `Transmission`, and the `Aggregate` that a scheme derives from it."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.memory import Memory


@dataclass(frozen=True, eq=False)
class Transmission:
    """The result of `Uplink.transmit`.

    Attributes:
        estimate: (payload entries,) estimate of the weighted mean of the payloads.
        active: (devices,) mask of the devices that transmitted.
        symbols: The number of complex channel uses, without side information.
        power_mw: (devices,) mean transmit power over the symbols that each device uses, in mW.
        device_symbols: (devices,) symbols that each device uses. None means that all use every symbol.
        reports: The number of real values that each device sends as side information.
        channel_error: The squared distance of `estimate` from the result of an ideal channel. If None, the scheme
            computes it against the weighted mean.
        expected: (payload entries,) expectation of `estimate` over the noise. If None, `predicted_mse` is NaN.
        noise_error: The variance of `estimate` over the noise, summed over its entries.
        snr: The mean received power of a transmitting device over the noise power, as a linear ratio.
        silent_entries: A mask, repeated over the payload, of the entries that no device sent. None means no entry.
        active_share: The fraction of the weight that transmitted, if `estimate` makes up for the rest; or else 1.
    """

    estimate: NDArray
    active: NDArray[np.bool_]
    symbols: float
    power_mw: NDArray[np.float64]
    device_symbols: NDArray[np.float64] | None = None
    reports: int = 0
    channel_error: float | None = None
    expected: NDArray | None = None
    noise_error: float = 0.0
    snr: float = math.nan
    silent_entries: NDArray[np.bool_] | None = None
    active_share: float = 1.0


@dataclass(frozen=True, eq=False)
class Aggregate:
    """The estimate, costs and errors of one round.

    Attributes:
        estimate: (entries,) estimate of the weighted mean of the updates. It is zero if no device transmitted.
        active: (devices,) mask of the devices that transmitted.
        blocked: (devices,) mask of the devices that were excluded because their gain is too low.
        device_energy_j: (devices,) transmit and circuit energy, in joules.
        device_power_mw: (devices,) mean transmit power over each device's time slots, in mW.
        airtime_s: `symbols` over the bandwidth, in seconds.
        symbols: The number of complex channel uses, with block padding and side information.
        side_symbols: The part of `symbols` that carries side information.
        side_information: The number of real values that all devices sent outside the analog link.
        mse: The squared error per entry against the true weighted mean.
        nmse: `mse` over the mean square of the true weighted mean.
        predicted_mse: The expectation of `mse` over the noise, or NaN if it has no closed form.
        channel_mse: The squared error per payload entry against the result of an ideal channel.
        received_snr_db: The mean received power of a transmitting device over the noise power, in dB.
        metrics: The metrics that components added.
        memory: The state to pass to the next round.
        is_silenced: Whether a device had a nonzero payload and no device transmitted.
    """

    estimate: NDArray
    active: NDArray[np.bool_]
    blocked: NDArray[np.bool_]
    device_energy_j: NDArray[np.float64]
    device_power_mw: NDArray[np.float64]
    airtime_s: float = 0.0
    symbols: float = 0.0
    side_symbols: float = 0.0
    side_information: int = 0
    mse: float = math.nan
    nmse: float = math.nan
    predicted_mse: float = math.nan
    channel_mse: float = math.nan
    received_snr_db: float = math.nan
    metrics: dict[str, float] = field(default_factory=dict)
    memory: Memory = field(default_factory=Memory)
    is_silenced: bool = False

    @property
    def energy_j(self) -> float:
        """The energy of all devices, in joules."""
        return float(self.device_energy_j.sum())

    @property
    def max_power_mw(self) -> float:
        """The highest `device_power_mw` of the round, or 0 if there are no devices."""
        return float(self.device_power_mw.max(initial=0.0))

    def to_row(self) -> dict[str, float]:
        """Return the scalar results and the components' metrics, by column name."""
        columns = {name: getattr(self, name) for name in COLUMN_NAMES}
        return columns | {name: value for name, value in self.metrics.items() if name not in columns}

    @property
    def active_devices(self) -> int:
        """The number of devices that transmitted."""
        return int(self.active.sum())

    @property
    def blocked_devices(self) -> int:
        """The number of blocked devices."""
        return int(self.blocked.sum())


COLUMN_NAMES = (
    *("energy_j", "airtime_s", "symbols", "side_symbols", "side_information", "active_devices", "blocked_devices"),
    *("mse", "nmse", "predicted_mse", "channel_mse", "received_snr_db", "max_power_mw"),
)
RESERVED_NAMES = (
    *(*COLUMN_NAMES, "latency_s", "total_energy_j", "late_devices"),
    *(f"{phase}_{unit}" for phase in ("downlink", "computing", "pilot") for unit in "sj"),
)
