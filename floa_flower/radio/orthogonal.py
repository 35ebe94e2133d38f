"""The digital baseline: each device has a separate time slot or subband, and is decoded exactly or not at all."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.channel.fading import exceeds_cutoff
from floa_flower.radio.coding import count_bits
from floa_flower.radio.outcome import Transmission
from floa_flower.radio.randomness import Round
from floa_flower.radio.signals import Signals
from floa_flower.radio.uplink import Uplink
from floa_flower.validation import require_choice, require_flag, require_number

_SCALE_BITS = 32


@dataclass(frozen=True)
class OrthogonalUplink(Uplink):
    """A digital uplink at the rate log2(1 + SNR / gap). The server averages the devices that it decodes.

    Args:
        access: "tdma" gives each device a time slot at full power. "ofdma" (Zhu et al., 2020) gives each an equal
            fraction of the band, on which it inverts its fades; the slowest device sets the airtime.
        cutoff: A device uses the subcarriers whose power gain is at least this times its mean gain. With none, it is in
            outage.
        bit_error_rate: If set, the gap is that of QAM at this bit error rate. Otherwise it is 1.
        entropy_code: Whether payloads are compressed with an adaptive arithmetic code.
        link: The power limit, the noise and the channel.

    Raises:
        ValueError: If an argument is invalid.
    """

    access: str = "tdma"
    cutoff: float = 0.1
    bit_error_rate: float | None = None
    entropy_code: bool = True

    def __post_init__(self) -> None:
        require_choice("access", self.access, ("tdma", "ofdma"))
        require_flag("entropy_code", self.entropy_code)
        require_number("cutoff", self.cutoff, above=0)  # At 0, the expected airtime is infinite.
        if self.bit_error_rate is not None:
            require_number("bit_error_rate", self.bit_error_rate, above=0, at_most=0.04)

    def transmit(self, signals: Signals, weights: NDArray, round: Round) -> Transmission:
        """Average the payloads of the devices that are not in outage, as `Uplink.transmit` specifies."""
        link = self.link
        fades = link.channel.draw(round, range(link.channel.subcarriers))
        true_gains, estimated_gains = np.abs(fades.gains[..., 0]) ** 2, np.abs(fades.estimates[..., 0]) ** 2
        usable = exceeds_cutoff(estimated_gains / fades.mean_gains[:, None], self.cutoff) & (true_gains > 0)
        active = usable.sum(axis=1) > 0
        power_ratio, band_fraction = usable.astype(float), 1.0
        if self.access == "ofdma":
            costs = link.channel.inversion_cost(self.cutoff, round.device_ids) / fades.mean_gains
            np.divide(1, estimated_gains * costs[:, None], out=power_ratio, where=usable)
            band_fraction = 1 / len(signals)
        snr = link.snr(power_ratio * true_gains / band_fraction)
        gap = 1 if self.bit_error_rate is None else -math.log(5 * self.bit_error_rate) / 1.5
        rates = band_fraction * np.log1p(snr / gap).mean(axis=1) / math.log(2)
        bits = _SCALE_BITS + count_bits(signals.stack, self.entropy_code)
        symbols = np.divide(bits, rates, out=np.zeros(len(signals)), where=active)

        estimate = signals.weighted_sum(weights * active / (weights @ active or 1))
        return Transmission(
            estimate=estimate,
            active=active,
            symbols=float(symbols.max() if self.access == "ofdma" else symbols.sum()),
            power_mw=link.power_mw * power_ratio.mean(axis=1),
            device_symbols=symbols,
            expected=estimate,
            snr=float(snr[usable].mean()) if active.any() else math.nan,
            active_share=float(weights @ active),
        )
