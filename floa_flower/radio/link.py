"""The link that all schemes share. `Link.cost` converts symbols to airtime and energy."""

import math
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.channel import Channel
from floa_flower.radio.outcome import Transmission
from floa_flower.radio.randomness import Round
from floa_flower.validation import format_suggestion, require_count, require_flag, require_instance, require_number

POWER_KEYS = ("power_mw", "power_dbm")
NOISE_KEYS = ("noise_mw", "snr_db", "edge_snr_db", "noise_dbm_per_hz", "subcarrier_noise_dbm", "esn0_db")
_BITS_PER_REPORT = 16
_MIN_SNR, _MIN_GAIN_OVER_MEDIAN = 1e-12, 1e-6
_INDIRECT_NOISE_KEYS = ("snr_db", "edge_snr_db", "noise_dbm_per_hz", "noise_figure_db", "subcarrier_noise_dbm")


class LinkSettings(TypedDict, total=False):
    """The link settings that every recipe accepts. None selects the default.

    Set the power with at most one key, and the noise with at most one key.

    Attributes:
        power_mw: Each device's power limit over the whole band, in mW.
        power_dbm: The same limit, in dBm.
        noise_mw: The complex receiver noise over the whole band, in mW.
        snr_db: The power limit over the noise, at a gain of 1.
        edge_snr_db: The power limit times the mean gain at the cell edge, over the noise.
        noise_dbm_per_hz: The noise density.
        noise_figure_db: The receiver's noise figure. Requires `noise_dbm_per_hz`.
        subcarrier_noise_dbm: The noise on each subcarrier.
        esn0_db: The scheme's mean transmit power over the noise.
        bandwidth_hz: Complex symbols per second.
        block_symbols: The number of symbols in a resource block.
        circuit_mw: A device's circuit power while it transmits, in mW.
        free_side_information: If True, side information costs no airtime and no energy.
        pilot_symbols: The length of a device's pilot for each coherence block.
        channel: The channel model.
    """

    power_mw: float | None
    power_dbm: float | None
    noise_mw: float | None
    snr_db: float | None
    edge_snr_db: float | None
    noise_dbm_per_hz: float | None
    noise_figure_db: float | None
    subcarrier_noise_dbm: float | None
    esn0_db: float | None
    bandwidth_hz: float | None
    block_symbols: int | None
    circuit_mw: float | None
    free_side_information: bool | None
    pilot_symbols: float | None
    channel: Channel | None


@dataclass(frozen=True, eq=False)
class Cost:
    """The cost of one round. The fields are those of `Aggregate`, and arrays are (devices,)."""

    symbols: float
    side_symbols: float
    airtime_s: float
    device_energy_j: NDArray[np.float64]
    device_power_mw: NDArray[np.float64]


@dataclass(frozen=True)
class Link:
    """The power limit, noise, bandwidth and channel of an uplink. The defaults are the MOAA paper's.

    Args:
        power_mw: Each device's power limit over the whole band, in mW.
        noise_mw: The complex receiver noise over the whole band, in mW.
        esn0_db: If set, the noise is proportional to the mean transmit power, and `noise_mw` is replaced by the noise
            at the power limit.
        bandwidth_hz: Complex symbols per second.
        block_symbols: The number of symbols in a resource block. Data is padded to whole blocks.
        circuit_mw: A device's circuit power while it transmits, in mW.
        free_side_information: If True, side information costs no airtime and no energy.
        channel: The channel model.
        pilot_symbols: The length of a device's pilot for each coherence block. Pilots count in a round's latency and
            total energy, and not in the uplink's.

    Raises:
        ValueError: If an argument is invalid.
    """

    power_mw: float = 10.0
    noise_mw: float = 1e-4
    esn0_db: float | None = None
    bandwidth_hz: float = 14_000.0
    block_symbols: int = 1
    circuit_mw: float = 0.0
    free_side_information: bool = False
    channel: Channel = field(default_factory=Channel)
    pilot_symbols: float = 0.0

    def __post_init__(self) -> None:
        require_number("power_mw", self.power_mw, above=0)
        require_number("noise_mw", self.noise_mw, at_least=0)
        require_number("bandwidth_hz", self.bandwidth_hz, above=0)
        require_count("block_symbols", self.block_symbols)
        require_number("circuit_mw", self.circuit_mw, at_least=0)
        require_number("pilot_symbols", self.pilot_symbols, at_least=0)
        require_flag("free_side_information", self.free_side_information)
        require_instance("channel", self.channel, Channel)
        if self.esn0_db is not None:
            object.__setattr__(self, "noise_mw", self.power_mw / _convert_decibels("esn0_db", self.esn0_db))

    @classmethod
    def of(cls, **settings: Unpack[LinkSettings]) -> Link:
        """Build a link from any one power setting and any one noise setting.

        Args:
            **settings: See `LinkSettings`.

        Returns:
            The link, with the power and the noise converted to mW.

        Raises:
            ValueError: If a setting is unknown or invalid, or conflicts with another.
        """
        for name in settings.keys() - LinkSettings.__annotations__.keys():
            raise ValueError(f"the link has no setting {name}{format_suggestion(name, LinkSettings.__annotations__)}")
        arguments: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
        for quantity, keys in (("power", POWER_KEYS), ("noise", NOISE_KEYS)):
            if len(assignments := [f"{key}={arguments[key]}" for key in keys if key in arguments]) > 1:
                raise ValueError(f"set the {quantity} once, not both {assignments[0]} and {assignments[1]}")
        if "power_dbm" in arguments:
            arguments["power_mw"] = _convert_decibels("power_dbm", arguments.pop("power_dbm"))
        noise = {key: _convert_decibels(key, arguments.pop(key)) for key in _INDIRECT_NOISE_KEYS if key in arguments}
        link = cls(**arguments)
        if "noise_figure_db" in noise and "noise_dbm_per_hz" not in noise:
            raise ValueError(f"noise_figure_db={settings['noise_figure_db']} requires noise_dbm_per_hz")
        if link.channel.has_fading_path_loss and not any(settings.get(key) is not None for key in NOISE_KEYS):
            raise ValueError(
                f"{type(link.channel.fading).__name__} includes a physical path loss, which the default noise_mw="
                f"{link.noise_mw} does not suit; set link=cell, edge_snr_db or noise_dbm_per_hz"
            )
        if "snr_db" in noise:
            if link.channel.has_absolute_gain:
                raise ValueError(
                    f"snr_db={settings['snr_db']} is the SNR at a gain of 1, but the channel has an absolute gain "
                    f"({link.channel.edge_gain:.3g} at the cell edge); set edge_snr_db or noise_mw instead"
                )
            arguments["noise_mw"] = link.power_mw / noise["snr_db"]
        elif "edge_snr_db" in noise:
            if not link.channel.edge_gain:
                raise ValueError(f"edge_snr_db={settings['edge_snr_db']} requires a nonzero gain in {link.channel}")
            arguments["noise_mw"] = link.power_mw * link.channel.edge_gain / noise["edge_snr_db"]
        elif "noise_dbm_per_hz" in noise:
            arguments["noise_mw"] = noise["noise_dbm_per_hz"] * noise.get("noise_figure_db", 1) * link.bandwidth_hz
        elif "subcarrier_noise_dbm" in noise:
            arguments["noise_mw"] = noise["subcarrier_noise_dbm"] * link.channel.subcarriers
        return cls(**arguments)

    def noise_at(self, sent_mw: NDArray | float) -> NDArray[np.float64]:
        """Compute the receiver's noise, which depends on the transmit power only under `esn0_db`.

        Args:
            sent_mw: The devices' mean transmit power in mW, of any shape.

        Returns:
            The noise power in mW, of the same shape.
        """
        fraction = np.ones_like(sent_mw, float) if self.esn0_db is None else np.divide(sent_mw, self.power_mw)
        return self.noise_mw * fraction

    def snr(self, gains: NDArray) -> NDArray[np.float64]:
        """Compute the SNR at the power limit.

        Args:
            gains: Linear power gains, of any shape.

        Returns:
            Linear SNRs of the same shape.
        """
        return self.power_mw * gains / self.noise_mw if self.noise_mw else np.where(gains > 0, np.inf, 0.0)

    def blocked(self, gains: NDArray) -> NDArray[np.bool_]:
        """Find the devices that are so weak that aligning the others with them would amplify the noise without bound.

        Args:
            gains: (devices,) linear power gains.

        Returns:
            A (devices,) mask: the SNR is below -120 dB, or it is below 0 dB and the gain is 60 dB below the median.
        """
        snr = self.snr(gains)
        return (snr < _MIN_SNR) | ((snr < 1) & (gains < _MIN_GAIN_OVER_MEDIAN * np.median(gains)))

    def count_symbols(self, sent: Transmission) -> tuple[float, NDArray | float]:
        """Pad a transmission to whole resource blocks.

        Args:
            sent: What the uplink transmitted.

        Returns:
            The number of symbols in all, and the (devices,) numbers that each device uses, or one for all devices.
        """
        block_size = self.block_symbols
        symbols = sent.symbols if block_size == 1 else block_size * math.ceil(sent.symbols / block_size)
        return symbols, symbols * (1.0 if sent.device_symbols is None else sent.device_symbols / (sent.symbols or 1))

    def cost(self, sent: Transmission, reports: int, round: Round) -> Cost:
        """Convert a transmission to airtime and energy.

        Args:
            sent: What the uplink transmitted.
            reports: The number of side-information values per device. Each device sends them in a separate time slot,
                at the power limit and at its ergodic rate.
            round: The round, restricted to the devices in `sent`.

        Returns:
            An object with the fields `symbols`, `side_symbols`, `airtime_s`, `device_energy_j` and `device_power_mw` of
            `Aggregate`.
        """
        side_symbols = np.zeros(len(round.device_ids))
        if reports and self.noise_mw and not self.free_side_information:
            snr = self.snr(self.channel.mean_gains(round))
            side_symbols += _BITS_PER_REPORT * reports / self.channel.fading.ergodic_rate(snr, round.device_ids)
        symbols, device_symbols = self.count_symbols(sent)
        data_s, side_s = device_symbols / self.bandwidth_hz, side_symbols / self.bandwidth_hz
        radiated_mj, slot_s = sent.power_mw * data_s + self.power_mw * side_s, data_s + side_s
        total_symbols = symbols + float(side_symbols.sum())
        return Cost(
            symbols=total_symbols,
            side_symbols=float(side_symbols.sum()),
            airtime_s=total_symbols / self.bandwidth_hz,
            device_energy_j=1e-3 * (radiated_mj + self.circuit_mw * (sent.active * data_s + side_s)),
            device_power_mw=np.divide(radiated_mj, slot_s, out=np.zeros_like(slot_s), where=slot_s > 0),
        )


def _convert_decibels(name: str, decibels: Any) -> float:
    require_number(name, decibels, at_least=-1000, at_most=1000)
    return 10 ** (decibels / 10)
