"""The misaligned uplink, simulated sample by sample."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import Array, get_namespace, get_tile_size, to_device, to_numpy
from floa_flower.radio.channel import Replay
from floa_flower.radio.memory import copy_component
from floa_flower.radio.misaligned.lmmse import Lmmse
from floa_flower.radio.misaligned.packets import Span, subtract_means
from floa_flower.radio.misaligned.receivers import AlignedSample, MaximumLikelihood, Packets, Receiver, Reception
from floa_flower.radio.misaligned.timing import Timing, compute_samples
from floa_flower.radio.misaligned.transceivers import MmseDesign, Transceiver
from floa_flower.radio.outcome import Transmission
from floa_flower.radio.randomness import Round
from floa_flower.radio.signals import Signals, compute_squared_norm
from floa_flower.radio.uplink import EACH_DEVICE, NO_LIMIT, Uplink
from floa_flower.validation import require_count, require_number

_DESIGN_SAMPLES = 2**17  # The channel is drawn and the transceiver designed for this many samples at once.
_TEMPORARIES_PER_SAMPLE = 16  # A batch keeps several arrays of 16-byte samples, so it is a fraction of a tile.
_BUILT_IN_RECEIVE_METHODS = (AlignedSample.receive, Lmmse.receive, MaximumLikelihood.receive)
_REPORTS_PER_PACKET = 3  # A complex mean and a variance.


@dataclass(frozen=True, eq=False)
class _Batch:
    """The result of a batch of packets: (packets, L) symbols, and powers and errors summed over the symbols."""

    estimate: NDArray[np.complex128]
    noiseless: NDArray[np.complex128]
    target: NDArray[np.complex128]
    noise_error: float
    sent_mw: NDArray  # (devices,)
    received_mw: float
    noise_mw: float


@dataclass(frozen=True)
class MisalignedUplink(Uplink):
    """An uplink that sends pairs of entries as complex symbols, in packets with separate fading, delays and design.

    Under the link's `esn0_db`, each packet's noise follows (28) of the misaligned paper.

    Args:
        transceiver: Designs each packet's pre-equalizers and receive combiner.
        receiver: Estimates the sum from each packet's samples.
        antennas: The number of receive antennas.
        packet_length: The number of complex symbols in a packet. The last packet may be shorter.
        max_delay: The delay of the last device, in symbol periods, in [0, 1). The first device has the delay 0, and the
            others are uniform between the two.
        link: The power limit, the noise and the channel.

    Raises:
        ValueError: If an argument is invalid, or the channel has subcarriers that are not from a `Replay`.
    """

    transceiver: Transceiver
    receiver: Receiver
    antennas: int = 1
    packet_length: int = 260
    max_delay: float = 0.9
    applies_boosts = True

    def __post_init__(self) -> None:
        require_count("antennas", self.antennas, at_most=4096)
        require_count("packet_length", self.packet_length)
        require_number("max_delay", self.max_delay, at_least=0, below=1)
        channel = self.link.channel
        if channel.subcarriers > 1 and not isinstance(channel.fading, Replay):
            raise ValueError(
                f"the misaligned link cannot combine with subcarriers={channel.subcarriers}: "
                "it has one carrier, with a gain for each packet and antenna; set subcarriers=1"
            )

    @property
    def receive_antennas(self) -> int:
        """The value of `antennas`."""
        return self.antennas

    @property
    def power_limit(self) -> str:
        """The scope of the power limit, which is "none" if the transceiver has no `power_mw`."""
        return NO_LIMIT if getattr(self.transceiver, "power_mw", None) is None else EACH_DEVICE

    def blocked(self, round: Round) -> NDArray[np.bool_]:
        """Test the smaller of each device's mean gain and its gain in `round`, since this uplink has no cutoff."""
        fades = self.link.channel.draw(round, range(self.link.channel.subcarriers), self.antennas)
        return self.link.blocked(np.minimum(fades.mean_gains, np.mean(np.abs(fades.gains) ** 2, axis=(1, 2))))

    def count_pilots(self, entries: int) -> tuple[int, bool]:
        """Return the number of packets, each of which has its own fade."""
        return math.ceil(math.ceil(entries / 2) / self.packet_length), False

    def add_noise(self, noise_mw: float) -> Self:
        """Raise the noise of the link, and that for which an `MmseDesign` is made."""
        design = self.transceiver
        if isinstance(design, MmseDesign):
            design = copy_component(design, noise_mw=design.noise_mw + noise_mw)
        return copy_component(super().add_noise(noise_mw), transceiver=design)

    def transmit(self, signals: Signals, weights: NDArray, round: Round) -> Transmission:
        """Simulate the packets in batches, as `Uplink.transmit` specifies."""
        symbols = math.ceil(signals.entries / 2)
        length = min(self.packet_length, symbols)
        packets = math.ceil(symbols / length)
        packet_samples = max(length, self.antennas) * len(signals)
        design_size = max(1, _DESIGN_SAMPLES // packet_samples)
        max_samples = get_tile_size(signals.stack.like) // _TEMPORARIES_PER_SAMPLE
        batch_size = design_size * max(1, max_samples // (design_size * packet_samples))
        noise = round.generator("noise")
        estimate, expected, target = (np.empty(signals.entries, signals.dtype) for _ in range(3))
        totals, sent_mw = np.zeros(3), np.zeros(len(signals))
        for first in range(0, packets, batch_size):
            span = Span(range(first, min(first + batch_size, packets)), length, signals.entries)
            batch = self._send_batch(signals, weights, round, span, design_size, noise)
            for vector, values in ((estimate, batch.estimate), (expected, batch.noiseless), (target, batch.target)):
                span.write(values, vector)
            totals += batch.noise_error, batch.received_mw, batch.noise_mw
            sent_mw += batch.sent_mw
        noise_error, received_mw, noise_mw = totals
        with np.errstate(divide="ignore", invalid="ignore"):
            snr = received_mw / signals.nonzero.sum() / noise_mw
        return Transmission(
            estimate=estimate,
            active=signals.nonzero,
            symbols=symbols,
            power_mw=sent_mw / symbols,
            reports=_REPORTS_PER_PACKET * packets,
            channel_error=compute_squared_norm(estimate, about=target),
            expected=expected,
            noise_error=float(noise_error),
            snr=float(snr),
        )

    def _send_batch(
        self, signals: Signals, weights: NDArray, round: Round, span: Span, design_size: int, noise: np.random.Generator
    ) -> _Batch:
        symbols, lengths = span.read(signals), span.lengths
        xp = get_namespace(symbols)
        symbols *= to_device((weights * signals.scales)[:, None, None], symbols)
        target = to_numpy(xp.sum(symbols, axis=0))

        # From here on, the devices of each packet are sorted by delay.
        delays = self._draw_delays(round, span.packets)
        order, rows = np.argsort(delays, axis=1, kind="stable"), np.arange(len(lengths))[:, None]
        indices = to_device((order * len(lengths) + rows).ravel(), symbols)
        symbols = xp.take(xp.reshape(symbols, (-1, span.length)), indices, axis=0)
        symbols, delays = xp.reshape(symbols, (*order.shape, span.length)), delays[rows, order]

        means, variances = subtract_means(symbols, lengths)
        parts = (slice(first, first + design_size) for first in range(0, len(lengths), design_size))
        designs = [self._design(round, span.packets[i], order[i], delays[i], variances[i], lengths[i]) for i in parts]
        equalizers, true_gains, gains = map(np.concatenate, zip(*designs, strict=True))
        powers_mw = variances * np.abs(equalizers) ** 2
        # If every variance in a packet is zero, the reported means are exact and no noise is added.
        noise_mw = self.link.noise_at(powers_mw.mean(axis=1)) * powers_mw.any(axis=1)
        boosts = round.compute_boosts(powers_mw[rows, order.argsort(axis=1)], self.link.power_mw)[rows, order]
        true_gains, powers_mw = true_gains * boosts, powers_mw * boosts**2
        symbols *= to_device(true_gains[..., None], symbols)

        estimate, noiseless = np.zeros((2, *target.shape), complex) + means.sum(axis=1, keepdims=True)
        noise_errors = np.empty(len(lengths))
        for length in np.unique(lengths)[::-1].tolist():
            first, last = np.flatnonzero(lengths == length)[[0, -1]].tolist()
            part = slice(first, last + 1)
            # A receiver may modify its arguments.
            packets = Packets(Timing.of(delays[part]), *(array[part].copy() for array in (gains, variances, noise_mw)))
            reception = self._receive(symbols[part, :, :length].mT, packets, noise)
            estimate[part, :length] += reception.estimate
            noiseless[part, :length] += reception.noiseless
            noise_errors[part] = reception.noise_error
        noise_errors[-1] *= 1 - span.is_padded / (2 * lengths[-1])  # The padded entry is discarded.
        return _Batch(
            estimate=estimate,
            noiseless=noiseless,
            target=target,
            noise_error=float(noise_errors.sum()),
            sent_mw=np.bincount(order.ravel(), (powers_mw * lengths[:, None]).ravel()),
            received_mw=float(lengths @ np.sum(variances * np.abs(true_gains) ** 2, axis=1)),
            noise_mw=float(lengths @ noise_mw),
        )

    def _design(
        self, round: Round, packets: range, order: NDArray, delays: NDArray, variances: NDArray, lengths: NDArray
    ) -> tuple[NDArray, NDArray, NDArray]:
        """Return the (packets, devices) pre-equalizers, and the true and the estimated end-to-end gains."""
        fades, rows = self.link.channel.draw(round, packets, self.antennas), np.arange(len(packets))[:, None]
        true_channels, estimated_channels = fades.gains[order, rows].mT, fades.estimates[order, rows].mT
        design = self.transceiver.design(estimated_channels, delays, variances, lengths)
        equalizers = np.broadcast_to(design.equalizers, variances.shape)
        return equalizers, design.gains(true_channels), design.gains(estimated_channels)

    def _receive(self, symbols: Array, packets: Packets, noise: np.random.Generator) -> Reception:
        noiseless = compute_samples(symbols)
        samples = to_device(noise.standard_normal((*noiseless.shape, 2)).view(complex)[..., 0], symbols)
        samples *= to_device(np.sqrt(packets.noise_mw[:, None] / 2 * packets.timing.inverse_widths)[:, None], symbols)
        samples += noiseless
        if getattr(self.receiver.receive, "__func__", None) not in _BUILT_IN_RECEIVE_METHODS:
            samples, noiseless = to_numpy(samples), to_numpy(noiseless)
        return self.receiver.receive(samples, noiseless, packets)

    def _draw_delays(self, round: Round, packets: range) -> NDArray[np.float64]:
        """Return (packets, devices) delays. The first and the last device of each packet are random."""
        delays = self.max_delay * round.uniform("delay", packets).T
        arrival_keys, rows = round.uniform("arrival", packets).T, np.arange(len(packets))
        delays[rows, arrival_keys.argmax(axis=1)] = self.max_delay
        delays[rows, arrival_keys.argmin(axis=1)] = 0
        return delays
