"""A custom scheme: unbiased one-bit quantization over PAA's uplink."""

from dataclasses import dataclass

import numpy as np

from floa_flower import schemes
from floa_flower.radio import Encoder, Payload, Scheme, Sender


@dataclass(frozen=True)
class DitheredSigns(Encoder):
    """Rounds each entry at random to plus or minus the largest magnitude, so that its expectation is unchanged."""

    def encode(self, update: np.ndarray, sender: Sender) -> Payload:
        largest = np.abs(update).max()
        return Payload.signs(update > sender.generator("dither").uniform(-largest, largest, len(update)), largest)


def dithered(cutoff: float = 0.1) -> Scheme:
    return schemes.paa(encoder=DitheredSigns(), cutoff=cutoff, divide_by="transmitters")
