"""Splits updates into packets of complex symbols, and reassembles the received symbols.

Entry i pairs with entry i + S / 2, as in the authors' simulations. The pairing affects the result, because a packet's
noise is proportional to its variance.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import Array, get_namespace, to_complex, to_device, to_numpy
from floa_flower.radio.signals import Signals


@dataclass(frozen=True)
class Span:
    """Consecutive `packets` of `length` symbols, in a signal of `entries` values. The last packet may be shorter."""

    packets: range
    length: int
    entries: int

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The (packets,) number of symbols in each packet."""
        return np.minimum(self.length, math.ceil(self.entries / 2) - self.length * np.array(self.packets))

    @property
    def slices(self) -> tuple[slice, slice]:
        """The entries in the real parts, and the entries in the imaginary parts."""
        half = math.ceil(self.entries / 2)
        start, stop = self.packets.start * self.length, min(self.packets.stop * self.length, half)
        return slice(start, stop), slice(half + start, min(half + stop, self.entries))

    @property
    def is_padded(self) -> bool:
        """Whether the last symbol has no entry in its imaginary part."""
        real, imaginary = self.slices
        return real.stop - real.start > imaginary.stop - imaginary.start

    def read(self, signals: Signals) -> Array:
        """Return (devices, packets, length) symbols on their device. Those after a short packet's end are arbitrary."""
        stack, width = signals.stack, len(self.packets) * self.length
        xp = get_namespace(stack.like)
        parts = [stack.read_tile(0, len(signals), span.start, width, np.float64) for span in self.slices]
        return to_complex(xp.reshape(xp.stack(parts, axis=-1), (len(signals), -1, 2 * self.length)))

    def write(self, symbols: NDArray, vector: NDArray) -> None:
        """Copy (packets, length) symbols to their entries of `vector`."""
        for values, span in zip((symbols.ravel().real, symbols.ravel().imag), self.slices, strict=True):
            vector[span] = values[: span.stop - span.start]


def subtract_means(symbols: Array, lengths: NDArray) -> tuple[NDArray, NDArray]:
    """Subtract each packet's mean from (packets, devices, L) symbols in place. Return the NumPy means and variances."""
    xp, last_length = get_namespace(symbols), int(lengths[-1])
    padding = (-1, slice(None), slice(last_length, None) if last_length < symbols.shape[2] else slice(0, 0))
    # Measuring from the first symbol makes the variance of a constant packet exactly zero.
    first = xp.asarray(symbols[..., 0], copy=True)
    symbols -= first[..., None]
    symbols[padding] = 0
    shift = xp.sum(symbols, axis=2) / to_device(lengths[:, None], symbols, np.float64)
    symbols -= shift[..., None]
    symbols[padding] = 0
    return to_numpy(first + shift), to_numpy(xp.real(xp.vecdot(symbols, symbols))) / lengths[:, None]
