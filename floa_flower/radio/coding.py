"""The size of a payload on a digital link, in bits."""

import math

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import count_row_nonzeros, count_row_values
from floa_flower.radio.payload import PayloadKind
from floa_flower.radio.stack import PayloadStack


def count_bits(stack: PayloadStack, entropy_code: bool) -> NDArray:
    """Return the (devices,) sizes. The entropy code covers integers and the zero mask of floats, but not signs."""
    (kind, length), bits = stack.payloads[0].kind_and_length, [payload.bits for payload in stack.payloads]
    if not entropy_code or kind == PayloadKind.SIGNS:
        return length * np.array(bits)
    if kind == PayloadKind.INTEGERS:
        histograms = (counts for rows in stack.iter_batches() for counts in count_row_values(rows))
        return np.array(
            [_compute_code_length(counts, 2**size - 1) for counts, size in zip(histograms, bits, strict=True)]
        )
    nonzero_counts = stack.reduce_rows(count_row_nonzeros)
    mask_bits = [_compute_code_length(np.array([count, length - count]), alphabet_size=2) for count in nonzero_counts]
    return np.array(mask_bits) + nonzero_counts * np.array(bits)


def _compute_code_length(counts: NDArray, alphabet_size: int) -> float:
    """Return the bits of an adaptive arithmetic code. Counts start at 1, so it needs no table and ignores order."""
    log_factorials = sum(map(math.lgamma, counts[counts > 1] + 1))
    return (math.lgamma(counts.sum() + alphabet_size) - math.lgamma(alphabet_size) - log_factorials) / math.log(2)
