"""The aligned uplink, (8) of the MOAA paper: y = sum of h_k p_k x_k, plus noise from CN(0, noise_mw)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.aligned.alignment import Alignment, Waveforms
from floa_flower.radio.aligned.detectors import Detector, Linear
from floa_flower.radio.aligned.power import Demand, PowerRule
from floa_flower.radio.channel import Fades
from floa_flower.radio.outcome import Transmission
from floa_flower.radio.randomness import Round, draw_normals_concurrently
from floa_flower.radio.signals import Signals, compute_squared_norm
from floa_flower.radio.uplink import EACH_DEVICE, MEAN_OVER_DEVICES, Uplink
from floa_flower.validation import require_choice, require_instance


class Precoding(NamedTuple):
    """The result of power control. The server obtains `(sum of gains * precoders * x + noise) / amplitudes`.

    Attributes:
        precoders: (devices, subcarriers) complex precoders.
        gains: (devices, subcarriers) true amplitude gains after combining.
        amplitudes: (subcarriers,) positive amplitudes.
        power_gains: (devices, subcarriers) power gains to each device's receiver, for the reported SNR.
    """

    precoders: NDArray[np.complex128]
    gains: NDArray[np.complex128]
    amplitudes: NDArray[np.float64]
    power_gains: NDArray[np.float64]


@dataclass(frozen=True)
class AlignedUplink(Uplink):
    """A coherent uplink on which all devices' symbols arrive simultaneously.

    Args:
        alignment: Scales the devices' signals relative to each other.
        power_rule: Chooses the precoders.
        detector: Converts the received mean to the estimate.
        divide_by: "all" divides by all devices, as (16) of the MOAA paper does, so truncation shrinks the mean.
            "transmitters" averages over the devices that transmitted.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        link: The power limit, the noise and the channel.

    Raises:
        ValueError: If an argument is invalid, or the components are incompatible.
    """

    alignment: Alignment
    power_rule: PowerRule
    detector: Detector = field(default_factory=Linear)
    divide_by: str = "all"
    entries_per_symbol: int = 1
    applies_boosts = True

    def __post_init__(self) -> None:
        require_choice("divide_by", self.divide_by, ("all", "transmitters"))
        require_choice("entries_per_symbol", self.entries_per_symbol, (1, 2))
        require_instance("power_rule", self.power_rule, PowerRule)
        self.power_rule.require_fit(self.link.channel, self.alignment)

    @property
    def receive_antennas(self) -> int:
        """The number of antennas that the power rule uses."""
        return self.power_rule.receive_antennas

    @property
    def power_limit(self) -> str:
        """The scope of the power limit, which the alignment determines."""
        return MEAN_OVER_DEVICES if self.alignment.pools_power else EACH_DEVICE

    @property
    def needs_signs(self) -> bool:
        """Whether the detector requires one-bit payloads."""
        return self.detector.needs_signs

    def count_pilots(self, entries: int) -> tuple[int, bool]:
        """Return the power rule's pilots for each subcarrier, and whether they are joint."""
        rule = self.power_rule
        return self.link.channel.subcarriers * rule.pilots_per_subcarrier, rule.has_joint_pilots

    def transmit(self, signals: Signals, weights: NDArray, round: Round) -> Transmission:
        """Align, precode, superpose and detect the signals, as `Uplink.transmit` specifies."""
        symbols = math.ceil(signals.entries / self.entries_per_symbol)
        alignment_round = round.select_namespace("alignment")
        waveforms = self.alignment.waveforms(signals, weights, alignment_round)
        nonzero = signals.nonzero if waveforms.sender_mask is None else waveforms.sender_mask
        precoders, gains, amplitudes, power_gains = self._precode(waveforms, weights, nonzero, symbols, round)
        sent = precoders != 0
        occupancy = np.ceil((symbols - np.arange(sent.shape[1])) / sent.shape[1]) / symbols
        sent_mw = self.entries_per_symbol * waveforms.powers[:, None] * np.abs(precoders) ** 2
        noise_mw = float(self.link.noise_at(np.mean(sent_mw @ occupancy)))
        boosts = round.compute_boosts(sent_mw @ occupancy, self.link.power_mw)[:, None]
        precoders, sent_mw = precoders * boosts, sent_mw * boosts**2

        shares, active_share = sent.any(axis=0).astype(float), 1.0
        if self.divide_by == "transmitters" and sent.any():  # A device with a zero payload does not count as truncated.
            total = self.alignment.share_heard(weights, nonzero[:, None])
            shares = self.alignment.share_heard(weights, sent) / total
            active_share = (self.alignment.share_heard(weights, sent.any(axis=1, keepdims=True)) / total).item()
        # The estimate is zero on a subcarrier that no device uses.
        averaging = np.divide(1, len(signals) * shares, out=np.zeros(len(shares)), where=shares > 0)
        amplitude = amplitudes if waveforms.assumed_powers.any() else np.inf  # Only offsets remain.
        received_gains = gains * precoders / amplitude
        deviations = math.sqrt(noise_mw / 2) / amplitude * averaging

        estimate, expected = (np.empty(signals.entries, signals.dtype) for _ in range(2))
        rng, noise_error, channel_error = round.generator("noise"), 0.0, 0.0
        with draw_normals_concurrently(estimate, rng) as wait_for_noise:
            for span, noiseless, ideal in self._superpose(signals, waveforms, received_gains, sent):
                noiseless = np.multiply(noiseless, self._expand_to_entries(averaging, noiseless), out=expected[span])
                received, deviation = wait_for_noise(span), self._expand_to_entries(deviations, noiseless)
                received *= deviation
                received += noiseless
                estimate[span] = self.detector.detect(received)
                expected[span], variance = self.detector.moments(noiseless, deviation)
                noise_error += variance
                channel_error += compute_squared_norm(estimate[span], about=self.detector.detect(ideal / len(signals)))

        pilot_count = 0 if waveforms.pilots is None else waveforms.pilots.shape[1]
        if waveforms.pilots is not None and averaging.any():
            subcarrier = int(sent.sum(axis=0).argmax())  # Pilots use the subcarrier with the most transmitters.
            means = averaging[subcarrier] * received_gains[:, subcarrier].real @ waveforms.pilots
            noisy_means = means + deviations[subcarrier] * rng.standard_normal(pilot_count)
            self.alignment.hear_pilots(noisy_means, deviations[subcarrier], alignment_round)
        with np.errstate(divide="ignore", invalid="ignore"):
            snr = np.sum(sent_mw * power_gains) / sent.sum() / noise_mw
        return Transmission(
            estimate=estimate,
            active=sent.any(axis=1),
            symbols=symbols + math.ceil(pilot_count / self.entries_per_symbol),
            power_mw=sent_mw @ occupancy,
            reports=waveforms.reports,
            channel_error=channel_error,
            expected=expected,
            noise_error=noise_error,
            snr=float(snr),
            silent_entries=np.repeat(~sent.any(axis=0), self.entries_per_symbol),
            active_share=active_share,
        )

    def _precode(
        self, waveforms: Waveforms, weights: NDArray, senders: NDArray, symbols: int, round: Round
    ) -> Precoding:
        """Draw the fades, and let the power rule serve the devices in the mask `senders`."""
        channel = self.link.channel
        fades = self.power_rule.draw_fades(channel, round, range(min(channel.subcarriers, symbols)))
        return self._allocate_power(fades, waveforms, weights, senders, symbols, round)

    def _allocate_power(
        self, fades: Fades, waveforms: Waveforms, weights: NDArray, senders: NDArray, symbols: int, round: Round
    ) -> Precoding:
        link, gains = self.link, fades.gains[..., 0]
        precoders, amplitude = np.zeros(gains.shape, complex), np.ones(gains.shape[1])
        if senders.any():
            powers = waveforms.assumed_powers[senders]
            demand = Demand(
                antenna_gains=fades.estimates[senders],
                mean_gains=fades.mean_gains[senders],
                signal_powers=self.entries_per_symbol * powers if powers.any() else np.ones(len(powers)),
                power_mw=link.power_mw,
                noise_mw=link.noise_mw * self.entries_per_symbol / 2,
                seconds=symbols / link.bandwidth_hz,
                channel=link.channel,
                alignment=self.alignment,
                round=round.only(senders),
                weights=weights[senders],
            )
            allocation = self.power_rule.allocate(demand)
            precoders[senders], amplitude[:] = allocation.precoders, allocation.amplitude
            amplitude[~precoders.any(axis=0)] = 1
            if not (np.isfinite(precoders).all() and (amplitude > 0).all()):
                raise ValueError(f"{self.power_rule} must return finite precoders and an amplitude above 0")
            if allocation.combiners is not None:
                gains = np.einsum("sn,ksn->ks", allocation.combiners.conj(), fades.gains)
        return Precoding(precoders, gains, amplitude, np.abs(gains) ** 2)

    def _superpose(
        self, signals: Signals, waveforms: Waveforms, received_gains: NDArray, sent: NDArray
    ) -> Iterator[tuple[slice, NDArray, NDArray]]:
        """Yield each slice of entries with its noiseless received sum and its sum over an ideal channel."""
        factors, offsets = waveforms.factors[:, None], waveforms.offsets
        # Inversion is exact without estimation error, and floating-point error must not break a tied vote.
        received_gains = np.round(received_gains, 14)
        crosstalk = self.entries_per_symbol == 2 and received_gains.imag.any()
        gains = [received_gains.real * factors, np.broadcast_to(factors, received_gains.shape)]
        if crosstalk:
            gains.append(received_gains.imag * factors)
        width = self.entries_per_symbol if received_gains.shape[1] > 1 else 1
        for span, (noiseless, target, *leaked) in signals.superpose(np.repeat(gains, width, axis=2)):
            if offsets is not None:
                noiseless += self._expand_to_entries(offsets @ (sent - received_gains.real), noiseless)
            if crosstalk:
                leak = leaked[0]
                if offsets is not None:
                    leak = leak - self._expand_to_entries(offsets @ received_gains.imag, noiseless)
                noiseless[:-1:2] -= leak[1::2]
                noiseless[1::2] += leak[:-1:2]
            yield span, noiseless, target

    def _expand_to_entries(self, values: NDArray, template: NDArray) -> NDArray:
        """Repeat per-subcarrier values for each entry of `template`. A single value is left to broadcast."""
        pattern = values.astype(template.dtype)
        return pattern if len(pattern) == 1 else np.resize(np.repeat(pattern, self.entries_per_symbol), len(template))
