"""Receivers estimate the sum of the devices' symbols from a packet's samples."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import Array, get_namespace, to_device, to_numpy
from floa_flower.radio.misaligned.timing import Timing


@dataclass(frozen=True, eq=False)
class Packets:
    """The server's knowledge of a batch of packets of equal length. Devices are sorted by delay.

    Attributes:
        timing: The slices into which the arrivals divide a symbol period.
        gains: (packets, devices) estimated end-to-end gains K = f^H h b.
        variances: (packets, devices) reported symbol variances v^2.
        noise_mw: (packets,) noise power N0, in mW. A sample's noise variance is N0 over the width of its slice.
    """

    timing: Timing
    gains: NDArray[np.complex128]
    variances: NDArray[np.float64]
    noise_mw: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Reception:
    """The result of `Receiver.receive`, for packets of L symbols.

    Attributes:
        estimate: (packets, L) estimates of the sum of the devices' zero-mean symbols.
        noiseless: (packets, L) estimates from the noiseless samples.
        noise_error: (packets,) expected squared error that the noise adds, summed over the symbols.
    """

    estimate: NDArray[np.complex128]
    noiseless: NDArray[np.complex128]
    noise_error: NDArray[np.float64]


class Receiver(Protocol):
    """The role that estimates the sum of the devices' symbols on the misaligned uplink."""

    def receive(self, samples: NDArray, noiseless: NDArray, packets: Packets) -> Reception:
        """Estimate the sums for a batch of packets of L symbols.

        Args:
            samples: (packets, L + 1, devices) matched-filter outputs. `samples[p, i, m]` sums, with the gains K, symbol
                i of devices 0 to m and symbol i - 1 of the later devices. `samples[:, -1, -1]` is unused.
            noiseless: The same samples without noise, from which `predicted_mse` is computed.
            packets: The timing, gains, variances and noise power.

        Returns:
            The estimates from both sets of samples, and the expected noise error.
        """


@dataclass(frozen=True)
class MaximumLikelihood(Receiver):
    """A receiver that estimates every device's symbols by weighted least squares, in O(devices * L) time."""

    def receive(self, samples: Array, noiseless: Array, packets: Packets) -> Reception:
        """Separate the devices' symbols, divide them by their gains, and sum them."""
        timing, length = packets.timing, samples.shape[1] - 1
        # 1 / K. Devices with equal delays cannot be separated, so they share one least-squares factor.
        fit_weights = packets.variances + np.finfo(float).eps * packets.variances.max(axis=1, keepdims=True)
        fit_weights[~fit_weights.any(axis=1)] = 1
        fit_power = timing.over_ties(np.add, fit_weights * np.abs(packets.gains) ** 2)
        inverse_gains = timing.over_ties(np.add, fit_weights * packets.gains.conj()) / fit_power
        factors = to_device(inverse_gains[..., None], samples, np.complex128)
        estimate, clean = [to_numpy(_estimate_symbols(y, timing) @ factors)[..., 0] for y in (samples, noiseless)]
        return Reception(estimate, clean, packets.noise_mw * timing.ml_error(inverse_gains, length))


def _estimate_symbols(samples: Array, timing: Timing) -> Array:
    """Return the (packets, L, devices) least-squares estimates of the received symbols u."""
    # Without noise, the only constraint is that every slice's samples have the same total. After the totals are
    # equalized, u[k] = u[k - M] + y[k] - y[k - 1].
    xp, (packets, rows, devices) = get_namespace(samples), samples.shape
    counts = timing.sample_counts(rows - 1)
    precision = timing.widths / counts
    counts, shares = (to_device(values, samples) for values in (counts, precision / precision.sum(axis=1)[:, None]))
    totals = xp.ones(rows, dtype=samples.dtype, device=samples.device) @ samples  # NumPy's sum is slower on this axis.
    totals[:, -1] -= samples[:, -1, -1]
    common_total = xp.sum(shares * totals, axis=1, keepdims=True)
    corrected = xp.reshape(samples[:, :-1, :] + ((common_total - totals) / counts)[:, None, :], (packets, -1))
    steps = xp.concat([corrected[:, :1], xp.diff(corrected, axis=1)], axis=1)
    return xp.cumulative_sum(xp.reshape(steps, (packets, -1, devices)), axis=1)


@dataclass(frozen=True)
class AlignedSample(Receiver):
    """A receiver that uses only the last slice of each period, in which all devices send the same symbol index."""

    def receive(self, samples: Array, noiseless: Array, packets: Packets) -> Reception:
        """Divide the last slice's samples by the mean gain."""
        gain, length = packets.gains.mean(axis=1), samples.shape[1] - 1
        noise_error = length * packets.noise_mw * packets.timing.inverse_widths[:, -1] / np.abs(gain) ** 2
        estimate, clean = (to_numpy(y[:, :-1, -1]) / gain[:, None] for y in (samples, noiseless))
        return Reception(estimate, clean, noise_error)
