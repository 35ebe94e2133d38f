"""Arrival times within a packet, the matched-filter samples that they give, and the error of ML estimation.

Devices are sorted by delay. Arrays are (packets, devices) or (packets, symbols, devices).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import Array, get_namespace

TIE_TOLERANCE = 1e-6  # A is ill-conditioned at smaller gaps, so such devices count as tied.
MAX_DEVICES = 1000  # For components that factorize a (devices, devices) matrix per packet.


def require_device_limit(component: str, devices: int) -> None:
    """Raise ValueError if there are too many devices for a component whose time is cubic in their number."""
    if devices > MAX_DEVICES:
        raise ValueError(f"{component} supports at most {MAX_DEVICES} devices per round, got {devices}; sample fewer")


@dataclass(frozen=True, eq=False)
class Timing:
    """The slices into which the devices' arrivals divide a symbol period.

    Attributes:
        widths: (packets, devices) time from each arrival to the next, in symbol periods. It is 0 between tied devices.
    """

    widths: NDArray[np.float64]

    @classmethod
    def of(cls, sorted_delays: NDArray) -> Timing:
        """Compute the slices from delays. Devices that are less than 1e-6 periods apart are tied.

        Args:
            sorted_delays: (packets, devices) delays in symbol periods, ascending in each packet.

        Returns:
            The timing of those packets.
        """
        gaps = np.diff(sorted_delays, axis=1)
        gaps[gaps < TIE_TOLERANCE] = 0
        last = np.maximum(1 - gaps.sum(axis=1, keepdims=True), np.finfo(float).epsneg)
        return cls(np.concatenate([gaps, last], axis=1))

    @property
    def inverse_widths(self) -> NDArray[np.float64]:
        """The (packets, devices) noise variance of each slice at N0 = 1. It is 0 for a slice of zero width."""
        return np.divide(1, self.widths, out=np.zeros_like(self.widths), where=self.widths > 0)

    def over_ties(self, operation: np.ufunc, values: NDArray) -> NDArray:
        """Reduce values over each group of tied devices.

        Args:
            operation: A binary ufunc, such as `numpy.add`.
            values: (packets, devices) values.

        Returns:
            (packets, devices) values, in which each device has the result of its group.
        """
        group_starts = np.roll(self.widths > 0, 1, axis=1).ravel()
        reduced = operation.reduceat(values.ravel(), np.flatnonzero(group_starts))
        return reduced[group_starts.cumsum() - 1].reshape(values.shape)

    def sample_counts(self, lengths: NDArray | int) -> NDArray:
        """Count the samples of each slice.

        Args:
            lengths: The number of symbols L in a packet: one integer, or (packets,).

        Returns:
            (packets, devices) counts: L + 1, or L for the last slice.
        """
        counts = np.ones_like(self.widths) + np.reshape(lengths, (-1, 1))
        counts[:, -1] -= 1
        return counts

    def ml_error(self, inverse_gains: NDArray, lengths: NDArray | int) -> NDArray[np.float64]:
        """Compute x^H A x of (37), the error of ML estimation at N0 = 1.

        Args:
            inverse_gains: (packets, devices) values x = 1 / K, which must be equal for tied devices.
            lengths: The number of symbols in a packet: one integer, or (packets,).

        Returns:
            (packets,) squared errors, summed over the symbols.
        """
        return np.sum(np.abs(self._compute_error_factors(inverse_gains[:, None], lengths)) ** 2, axis=(1, 2))

    def error_matrix(self, lengths: NDArray | int) -> NDArray[np.float64]:
        """Compute A of (37).

        Args:
            lengths: The number of symbols in a packet: one integer, or (packets,).

        Returns:
            (packets, devices, devices) real symmetric matrices.
        """
        factors = self._compute_error_factors(np.eye(self.widths.shape[1])[None], lengths)
        return factors @ factors.mT

    def _compute_error_factors(self, x: NDArray, lengths: NDArray | int) -> NDArray:
        """Apply a linear map to the last axis of x, such that the squared norm of the result is x^H A x."""
        # The ML error in each slice is a Brownian bridge. Summed over the packet, the bridges leave one term for each
        # pair of consecutive devices, and two for the pair that spans the symbol boundary.
        length, noise = np.reshape(lengths, (-1, 1)).astype(float), self.inverse_widths
        pooled = 1 / np.sum(self.widths / self.sample_counts(lengths), axis=1, keepdims=True)
        neighbours = noise[:, :-1] * length * (length + 2) / 6
        common = noise[:, -1:] * (length - 1) + pooled / length
        differential = (length - 1) / 12 * (noise[:, -1:] * (2 * length - 1) + pooled / (length * (length + 1)))
        first, last = x[..., :1], x[..., -1:]
        terms = np.concatenate([np.diff(x, axis=-1), (first + last) / 2, last - first], axis=-1)
        return terms * np.sqrt(np.concatenate([neighbours, common, differential], axis=1))[:, None]


def compute_samples(symbols: Array) -> Array:
    """Return the (packets, L + 1, M) noiseless samples y[k] = u[k] + ... + u[k - M + 1]. The last is unused."""
    xp, (packets, length, devices) = get_namespace(symbols), symbols.shape
    steps = xp.zeros((packets, length + 1, devices), dtype=symbols.dtype, device=symbols.device)
    steps[:, :-1, :] = symbols
    steps[:, 1:, :] -= symbols
    return xp.reshape(xp.cumulative_sum(xp.reshape(steps, (packets, -1)), axis=1), steps.shape)
