"""A majority vote by frequency-shift keying (Şahin et al., 2021), which needs no channel state information."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.aligned.detectors import MajorityVote
from floa_flower.radio.arrays import get_namespace, to_device
from floa_flower.radio.outcome import Transmission
from floa_flower.radio.payload import PayloadKind, build_payloads
from floa_flower.radio.randomness import Round, create_generator, draw_random_bytes
from floa_flower.radio.signals import Signals, compute_squared_norm
from floa_flower.radio.uplink import Uplink
from floa_flower.validation import require_count


@dataclass(frozen=True)
class FskUplink(Uplink):
    """A non-coherent majority vote with two tones per entry, which have the same fade.

    A device transmits on the tone for its sign, with a random QPSK phase. The server selects the tone with more energy
    over all antennas. Devices invert their mean gains, so the weakest transmits at the power limit.

    Args:
        vote: The vote, which sets the step.
        antennas: The number of receive antennas.
        link: The power limit, the noise and the channel.

    Raises:
        ValueError: If an argument is invalid.
    """

    vote: MajorityVote
    antennas: int = 1
    needs_signs = applies_boosts = True

    def __post_init__(self) -> None:
        require_count("antennas", self.antennas, at_most=4096)

    @property
    def receive_antennas(self) -> int:
        """The value of `antennas`."""
        return self.antennas

    def count_pilots(self, entries: int) -> tuple[int, bool]:
        """Return no blocks, since no one needs the fades."""
        return 0, False

    def transmit(self, signals: Signals, weights: NDArray, round: Round) -> Transmission:
        """Simulate the vote, as `Uplink.transmit` specifies. Votes are equal, so `weights` is ignored."""
        channel, voter_mask = self.link.channel, signals.nonzero
        fades = channel.draw(round, range(min(channel.subcarriers, signals.entries)), self.antennas)
        min_gain = fades.mean_gains.min(where=voter_mask, initial=1e300)
        power_mw = voter_mask * self.link.power_mw * min_gain / fades.mean_gains
        noise_mw = float(self.link.noise_at(power_mw.mean()))
        power_mw = power_mw * round.compute_boosts(power_mw, self.link.power_mw) ** 2
        # (antennas, devices, subcarriers), in units that keep float32 in range whatever the path loss.
        received_gains = (np.sqrt(power_mw)[:, None, None] * fades.gains).transpose(2, 0, 1)
        normalizer = math.sqrt(np.mean(np.abs(received_gains) ** 2) + noise_mw) or 1.0
        statistic = self._compare_tones(signals, received_gains / normalizer, math.sqrt(noise_mw) / normalizer, round)
        with np.errstate(divide="ignore", invalid="ignore"):
            snr = np.sum(np.abs(received_gains) ** 2) / (voter_mask.sum() * received_gains[:, 0].size * noise_mw)
        estimate = self.vote.detect(statistic * voter_mask.any())
        vote_sums = [totals[0] for _, totals in signals.superpose(np.sign(signals.scales)[None, :, None])]
        ideal_vote = self.vote.detect(np.concatenate(vote_sums))
        return Transmission(
            estimate=estimate,
            active=voter_mask,
            symbols=2 * signals.entries,
            power_mw=power_mw,
            channel_error=compute_squared_norm(estimate, about=ideal_vote),
            snr=float(snr),
        )

    def _compare_tones(self, signals: Signals, received_gains: NDArray, noise_std: float, round: Round) -> NDArray:
        """Return |y+|^2 - |y-|^2, as Re(T conj(D)) for the tones' sum T and their difference D."""
        # A phase is (a + jb) / sqrt(2) for random signs a and b. T sums them, and D sums them times the votes.
        length, byte_count = signals.entries, signals.stack.width
        generators = (create_generator(round.seed, "phases", round.number, int(device)) for device in round.device_ids)
        phase_bits = np.stack([draw_random_bytes(rng, 2 * byte_count).reshape(2, -1) for rng in generators], axis=1)
        votes = signals.stack.read(0, len(signals), 0, byte_count)
        negative_bits = votes ^ to_device(np.where(signals.scales > 0, 0xFF, 0)[:, None], votes, np.uint8)
        phases, xp = to_device(phase_bits, votes), get_namespace(votes)
        gains = np.concatenate([received_gains, 1j * received_gains], axis=1)
        gains = np.concatenate([gains.real, gains.imag])
        totals, differences = (
            Signals(
                build_payloads(xp.reshape(rows, (-1, byte_count)), None, PayloadKind.SIGNS, length, 1), signals.dtype
            )
            for rows in (phases, phases ^ negative_bits)
        )
        energy_difference, noise = np.empty(length, signals.dtype), round.generator("noise")
        for (span, total), (_, difference) in zip(totals.superpose(gains), differences.superpose(gains), strict=True):
            total_noise, difference_noise = noise_std * noise.standard_normal((2, *total.shape), signals.dtype)
            energy_difference[span] = np.einsum("ai,ai->i", total + total_noise, difference + difference_noise)
        return energy_difference
