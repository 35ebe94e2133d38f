"""The linear minimum mean-square error receiver, from the packet variances that devices report."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import Array, get_namespace, to_complex, to_device, to_numpy, to_pairs
from floa_flower.radio.misaligned.receivers import Packets, Receiver, Reception
from floa_flower.radio.misaligned.timing import require_device_limit

_MIN_NOISE = 1e-12  # Relative to the strongest device. It keeps ties and zero variances nonsingular.


@dataclass(frozen=True)
class Lmmse(Receiver):
    """The linear minimum mean-square error receiver, which uses the reported packet variances.

    It solves B z = S P^T diag(d) y for B = N0 I + S W S, and sums z over the devices. W contains the overlaps of the
    pulses, and S the received standard deviations |K| v.

    Args:
        unit_gain: Whether to rescale each packet so that the true sum has a mean gain of 1. Otherwise the estimate
            shrinks towards zero at a low SNR.
    """

    unit_gain: bool = True

    def receive(self, samples: Array, noiseless: Array, packets: Packets) -> Reception:
        """Return the LMMSE estimates. Raise ValueError for more than 1,000 devices."""
        length, devices = samples.shape[1] - 1, samples.shape[2]
        require_device_limit("the LMMSE receiver", devices)
        widths = packets.timing.widths
        deviations = np.abs(packets.gains) * np.sqrt(packets.variances)
        max_deviation = deviations.max(axis=1, keepdims=True)
        max_deviation[max_deviation == 0] = 1
        deviations /= max_deviation
        noise = packets.noise_mw / max_deviation[:, 0] ** 2
        assumed_noise = np.maximum(noise, _MIN_NOISE)

        readout = np.sqrt(packets.variances) * np.exp(1j * np.angle(packets.gains))
        filters = _Filters(widths, deviations, assumed_noise, readout, length, like=samples)
        scales = to_device((deviations / max_deviation)[:, None], samples)
        estimate, clean = (filters.apply(_apply_matched_filter(y, widths) * scales) for y in (samples, noiseless))
        noise_error = np.maximum(noise * (filters.response - assumed_noise * filters.squared_norm), 0)
        gain = np.ones(len(noise))
        if self.unit_gain:
            energy = length * packets.variances.sum(axis=1)
            gain -= np.divide(assumed_noise * filters.response, energy, out=np.zeros(len(noise)), where=energy > 0)
            gain = np.maximum(gain, np.finfo(float).eps)
        return Reception(estimate / gain[:, None], clean / gain[:, None], noise_error / gain**2)


def _apply_matched_filter(samples: Array, widths: NDArray) -> Array:
    """Return P^T diag(d) y. Each symbol's pulse covers the rest of its period and the start of the next."""
    xp = get_namespace(samples)
    cumulative = xp.cumulative_sum(samples * to_device(widths[:, None], samples), axis=2)
    period_totals = cumulative[:, :-1, -1:]
    return xp.concat([period_totals, period_totals + xp.diff(cumulative[..., :-1], axis=1)], axis=2)


class _Filters:
    """B^-1 R, where column i of R selects symbol i of every device. Arrays are (packets, devices, frequencies).

    One added symbol makes the packet cyclic, so that an FFT decouples the frequencies. At each frequency the system is
    C = N0 I + |1 - z|^2 S Gamma S + g g^H, where Gamma is the covariance of a Brownian bridge at the delays and
    g = S (1 - (1 - z) delays). In one eigenbasis, every C is therefore diagonal plus rank one. Lagrange multipliers
    constrain the added symbol to zero. The extension is negacyclic, because C is singular at z = 1.

    The eigenbasis is computed on the host, and all arrays with a frequency axis on the device of `like`.
    """

    def __init__(
        self, widths: NDArray, deviations: NDArray, noise: NDArray, readout: NDArray, length: int, like: Array
    ) -> None:
        xp, period = get_namespace(like), length + 1
        delays = widths.cumsum(axis=1) - widths + widths[:, -1:] / 2  # Centred, so that Gamma has full rank.
        bridge = np.minimum(delays[:, None], delays[..., None]) - delays[:, None] * delays[..., None]
        values, basis = np.linalg.eigh(bridge * deviations[:, None] * deviations[..., None])
        self._basis, self._twiddle = to_device(basis, like), np.exp(-1j * np.pi * np.arange(period) / period)
        step = to_device(1 - np.exp(1j * np.pi * (2 * np.arange(period) + 1) / period), like)

        vectors = (deviations, deviations * delays, readout)
        constant, slope, target = (to_device(basis.mT @ vector[..., None], like) for vector in vectors)
        eigenvalues = to_device(np.maximum(values, 0)[..., None], like)
        self._diagonal = 1 / (to_device(noise[:, None, None], like) + xp.abs(step) ** 2 * eigenvalues)
        rank_one = constant - step * slope
        self._rank_one = self._diagonal * rank_one
        self._rank_one *= (1 + xp.real(_compute_inner(rank_one, self._rank_one))) ** -0.5
        self._solution = self._solve(target)

        # The added symbol's block of C^-1, and of C^-2.
        corner = _average_matrices(self._diagonal, self._rank_one, self._rank_one)
        squared_norms = xp.real(_compute_inner(self._rank_one, self._rank_one))
        squared_rank_one = self._rank_one * (2 * self._diagonal - squared_norms)
        corner_squared = _average_matrices(self._diagonal**2, squared_rank_one, self._rank_one)
        self._multipliers = _multiply_real(xp.linalg.inv(corner) / period, self._solution)

        # The traces of R^H B^-1 R and of R^H B^-2 R.
        self.response = _sum_inner(target - self._multipliers, self._solution)
        correction = _multiply_real(period * corner_squared, self._multipliers) - 2 * self._solve(self._solution)
        self.squared_norm = _sum_inner(self._solution, self._solution) + _sum_inner(correction, self._multipliers)

    def apply(self, matched: Array) -> NDArray:
        """Apply R^H B^-1 to (packets, L, devices) matched-filter outputs, and return (packets, L) NumPy estimates."""
        xp = get_namespace(matched)
        extended = xp.zeros(self._solution.shape, dtype=xp.complex128, device=matched.device)
        # The added symbol comes first, so that every frequency sees it with the same phase.
        extended[..., 1:] = matched.mT * to_device(self._twiddle[1:], matched)
        spectrum = xp.fft.fft(_multiply_real(self._basis.mT, extended))
        projection = self._rank_one @ _compute_inner(self._rank_one, spectrum).mT
        excess = xp.vecdot(self._diagonal, spectrum)[..., None] - projection
        constrained = _compute_inner(self._solution, spectrum) - _compute_inner(self._multipliers, excess)
        return (np.fft.ifft(to_numpy(constrained)) / self._twiddle)[:, 0, 1:]

    def _solve(self, vectors: Array) -> Array:
        """Apply C^-1 at each frequency."""
        solved = self._diagonal * vectors
        solved -= self._rank_one * _compute_inner(self._rank_one, vectors)
        return solved


def _compute_inner(left: Array, right: Array) -> Array:
    """Return left^H right at each frequency."""
    xp = get_namespace(left)
    if right.shape[2] == 1:
        return xp.conj(xp.conj(right).mT @ left)
    return xp.vecdot(left.mT, right.mT)[:, None, :]


def _average_matrices(diagonals: Array, left: Array, right: Array) -> Array:
    """Return the mean of diag(diagonal) - left right^H over the frequencies, using their conjugate symmetry."""
    xp, (_, devices, frequencies) = get_namespace(diagonals), diagonals.shape
    half = -(-frequencies // 2)
    weighted = left[..., :half] * (-2 / frequencies)
    if frequencies % 2:
        weighted[..., -1] /= 2
    mean = to_pairs(weighted) @ to_pairs(right[..., :half]).mT
    mean += xp.eye(devices, dtype=mean.dtype, device=mean.device) * xp.mean(diagonals, axis=2, keepdims=True)
    return mean


def _multiply_real(matrices: Array, vectors: Array) -> Array:
    """Multiply real matrices by complex vectors. Casting the matrices to complex would double the cost."""
    return to_complex(matrices @ to_pairs(vectors))


def _sum_inner(left: Array, right: Array) -> NDArray:
    """Return the real part of left^H right, summed over the frequencies, on the host."""
    xp = get_namespace(left)
    return to_numpy(xp.sum(xp.vecdot(to_pairs(left), to_pairs(right)), axis=1))
