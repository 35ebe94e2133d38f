"""QSGD (Alistarh et al., 2017): unbiased rounding to a few levels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from floa_flower.radio.arrays import (
    Array,
    get_namespace,
    get_numpy_dtype,
    iter_column_tiles,
    join_columns,
    to_device,
    to_numpy,
)
from floa_flower.radio.encoders.base import BatchEncoder
from floa_flower.radio.payload import Payload, PayloadKind, build_payloads
from floa_flower.radio.randomness import Sender
from floa_flower.radio.signals import compute_row_squared_norms
from floa_flower.validation import require_count


@dataclass(frozen=True)
class Levels(BatchEncoder):
    """A QSGD encoder: each entry is rounded stochastically, without bias, to a multiple of `norm(update) / levels`.

    Args:
        levels: The number of positive quantization levels, from 1 to 32767.

    Raises:
        ValueError: If an argument is invalid.
    """

    levels: int = 127

    def __post_init__(self) -> None:
        require_count("levels", self.levels, at_most=2**15 - 1)

    def _encode_batch(self, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
        xp, dtype, levels = get_namespace(updates), get_numpy_dtype(updates), int(self.levels)
        norms = np.sqrt(to_numpy(compute_row_squared_norms(updates)))
        divisors = to_device(np.where(norms > 0, norms, 1)[:, None], updates, dtype)
        generators, tiles = [sender.generator("rounding") for sender in senders], []
        for tile in iter_column_tiles(updates):
            dither = np.empty(tile.shape, dtype)
            for rng, row in zip(generators, dither, strict=True):
                rng.random(dtype=dtype, out=row)
            dithered = tile / divisors
            dithered *= levels
            dithered += to_device(dither, updates)
            del dither  # The next allocation reuses its memory, which is in the cache.
            dithered = xp.floor(dithered)
            tiles.append(xp.astype(xp.clip(dithered, -levels, levels), xp.int8 if levels < 2**7 else xp.int16))
        scales = (norms / levels).tolist()
        return build_payloads(join_columns(tiles), scales, PayloadKind.INTEGERS, bits=1 + levels.bit_length())
