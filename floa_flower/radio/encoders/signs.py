"""One-bit encoders: one sign per entry, and one scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import (
    Array,
    get_namespace,
    get_numpy_dtype,
    iter_column_tiles,
    join_columns,
    pack_bits,
    pad_columns,
    to_device,
    to_numpy,
)
from floa_flower.radio.encoders.base import BatchEncoder
from floa_flower.radio.encoders.rotation import get_shared_rotation
from floa_flower.radio.payload import CHUNK_SIZE, Payload, PayloadKind, build_payloads
from floa_flower.radio.randomness import Round, Sender, draw_random_bytes
from floa_flower.validation import require_choice


@dataclass(frozen=True)
class MagnitudeScaledSigns(BatchEncoder):
    """MO quantization, (5) to (7) of the MOAA paper: the signs of the update, scaled by its mean magnitude.

    Args:
        zeros: The sign of an exact zero. "coin" draws a seeded random sign. "positive" is (6) as printed, which moves
            every unused weight in the same direction in every round.

    Raises:
        ValueError: If an argument is invalid.
    """

    zeros: str = "coin"

    def __post_init__(self) -> None:
        require_choice("zeros", self.zeros, ("coin", "positive"))

    def _encode_batch(self, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
        signs, l1_norms = _pack_signs(updates, senders, self.zeros == "coin")
        scales = [l1 / max(sender.trained_entries, 1) for l1, sender in zip(l1_norms.tolist(), senders, strict=True)]
        return build_payloads(signs, scales, PayloadKind.SIGNS, updates.shape[1], bits=1)


@dataclass(frozen=True)
class RotatedSigns(BatchEncoder):
    """An unbiased one-bit encoder: the signs of a random rotation that all devices share."""

    def _encode_batch(self, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
        rotation = get_shared_rotation(senders[0].seed, senders[0].round, updates.shape[1])
        return quantize_unbiased(rotation.apply(updates), senders)

    def decode(self, received: NDArray, round: Round) -> NDArray:
        """Invert the rotation."""
        return get_shared_rotation(round.seed, round.number, len(received)).invert(received)

    def noise_gain(self, round: Round) -> float:
        """Return 1, since a rotation preserves norms."""
        return 1.0


def quantize_unbiased(rotated: Array, senders: Sequence[Sender]) -> list[Payload]:
    """Return the signs of each row z, scaled by |z|_2^2 / |z|_1: the quantizer of DRIVE (Vargaftik et al., 2021)."""
    signs, l1_norms = _pack_signs(rotated, senders, random_zeros=True)
    divisors = to_device(np.where(l1_norms > 0, l1_norms, 1)[:, None], rotated, get_numpy_dtype(rotated))
    xp, scales = get_namespace(rotated), np.zeros(len(senders))
    for tile in iter_column_tiles(rotated):
        squares = tile / divisors  # Dividing first keeps the squares of tiny updates from underflowing.
        squares *= tile
        scales += to_numpy(xp.sum(squares, axis=1))
    return build_payloads(signs, scales.tolist(), PayloadKind.SIGNS, rotated.shape[1], bits=1)


def _pack_signs(rows: Array, senders: Sequence[Sender], random_zeros: bool) -> tuple[Array, NDArray[np.float64]]:
    """Return each row's packed signs and L1 norm. A zero gets a random sign if `random_zeros`, or else +1."""
    xp, tiles, l1_norms = get_namespace(rows), [], np.zeros(len(senders))
    generators: dict[int, np.random.Generator] = {}
    for tile in iter_column_tiles(rows):
        l1_norms += to_numpy(xp.sum(xp.abs(tile), axis=1))
        signs = pack_bits(tile > 0 if random_zeros else tile >= 0)
        if random_zeros and to_numpy(xp.any(zeros := tile == 0)):
            signs |= _draw_zero_signs(pack_bits(zeros), senders, generators)
        tiles.append(signs)
    return join_columns(tiles), l1_norms


def _draw_zero_signs(zeros: Array, senders: Sequence[Sender], generators: dict[int, np.random.Generator]) -> Array:
    """Clear each bit of the packed mask `zeros` at random. A row draws only for its chunks that contain a zero."""
    xp, (row_count, width) = get_namespace(zeros), zeros.shape
    chunk_bytes = min(CHUNK_SIZE // 8, width)
    chunks = xp.reshape(pad_columns(zeros, width + -width % chunk_bytes), (row_count, -1, chunk_bytes))
    random_bytes = np.zeros(chunks.shape, np.uint8)
    for row, chunk in np.argwhere(to_numpy(xp.max(chunks, axis=2))).tolist():
        generators[row] = generators.get(row) or senders[row].generator("zeros")
        random_bytes[row, chunk] = draw_random_bytes(generators[row], chunk_bytes)
    return zeros & to_device(random_bytes.reshape(row_count, -1), zeros)[:, :width]
