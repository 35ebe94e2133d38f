"""Permutes the entries so that every segment of the signal contains all layers in equal proportion."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import Array, get_namespace, to_device
from floa_flower.radio.encoders.base import BatchEncoder
from floa_flower.radio.payload import Payload, build_payloads
from floa_flower.radio.randomness import Round, Sender

_GOLDEN_FRACTION = (3 - math.sqrt(5)) / 2


@dataclass(frozen=True)
class Interleaved(BatchEncoder):
    """An encoder that sends the update's values in a fixed permutation.

    On the misaligned uplink, a packet's noise is proportional to its variance. Without interleaving, the layers with
    the largest updates receive the most noise; with it, all layers receive the same.
    """

    def _encode_batch(self, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
        permutation = to_device(_get_permutation(updates.shape[1]), updates)
        return build_payloads(get_namespace(updates).take(updates, permutation, axis=1))

    def decode(self, received: NDArray, round: Round) -> NDArray:
        """Invert the permutation."""
        update = np.empty_like(received)
        update[_get_permutation(len(received))] = received
        return update

    def noise_gain(self, round: Round) -> float:
        """Return 1, since a permutation preserves norms."""
        return 1.0


@lru_cache(maxsize=1)
def _get_permutation(entries: int) -> NDArray[np.int64]:
    """Return a permutation with a golden-ratio stride, which spreads any run of adjacent entries evenly."""
    stride = next(step for step in count(round(entries * _GOLDEN_FRACTION)) if math.gcd(step, entries) == 1)
    return np.arange(entries) * stride % entries
