"""The bytes that a device appends to its reply, or sends instead of it. Every field is validated before use."""

import json
import math
import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.parameters.layout import Layout
from floa_flower.parameters.matching import ArrayMismatchError
from floa_flower.radio.arrays import pack_bits, unpack_bits
from floa_flower.radio.error_measurement import PROBE_LENGTH
from floa_flower.radio.payload import MAX_ENTRY_MAGNITUDE, NotFiniteError, Payload, PayloadKind
from floa_flower.radio.scheme import validate_metrics
from floa_flower.rounds.encoding import EncodedUpdate

STYPE = "floa"
VERSION = 3
MAGIC = b"FLOA"
HAS_MEMORY, HAD_MEMORY = 1, 2  # Flags: the device has encoder memory after this round, and had it before.
# Magic, version, kind, bits, memory flags, round, device id or -1, the update's entries, the payload's length, scale.
_HEADER = struct.Struct("<4sHBBBxxxIqQQd")
_ID_ONLY = 0  # The kind of a header with no payload.
_VALID_BITS = {PayloadKind.VALUES: [32], PayloadKind.SIGNS: [1], PayloadKind.INTEGERS: range(2, 17)}
_MAX_METRIC_BYTES = 2**16


@dataclass(frozen=True)
class Header:
    """The start of an encoded update. Alone, it adds the device's id to a plain reply, or answers an id query."""

    round: int
    device_id: int | None
    kind: int = _ID_ONLY
    bits: int = 0
    memory_flags: int = 0
    entry_count: int = 0
    length: int = 0
    scale: float = 0.0

    def __bytes__(self) -> bytes:
        device_id = -1 if self.device_id is None else self.device_id
        sizes = self.entry_count, self.length, self.scale
        return _HEADER.pack(MAGIC, VERSION, self.kind, self.bits, self.memory_flags, self.round, device_id, *sizes)

    @property
    def has_payload(self) -> bool:
        """Whether an encoded update follows."""
        return self.kind != _ID_ONLY


def serialize(update: EncodedUpdate, layout: Layout, round: int, device_id: int | None, flags: int = 0) -> bytes:
    """Return the header, followed by the encoded update."""
    payload = update.payload
    values = _split_bit_planes(payload) if payload.kind == PayloadKind.INTEGERS else payload.values
    header = Header(
        round, device_id, payload.kind, payload.bits, flags, layout.entry_count, payload.length, payload.scale
    )
    sections: tuple = (update.probe, values, pack_bits(update.changed), *update.bypassing)
    metrics = json.dumps(update.metrics).encode() if update.metrics else b""
    return b"".join((bytes(header), *(np.ravel(section).view(np.uint8).data for section in sections), metrics))


def parse_header(data: bytes) -> Header:
    """Parse the start of `data`. Raise ValueError if it is truncated or has another version."""
    if len(data) >= 6 and (version := int.from_bytes(data[4:6], "little")) != VERSION:
        raise ArrayMismatchError(
            f"its wire format version is {version}, expected {VERSION}: install one release on both"
        )
    if len(data) < _HEADER.size or not data.startswith(MAGIC):
        raise ValueError(
            f"its payload is truncated or foreign: expected a {_HEADER.size}-byte header starting {MAGIC!r}"
        )
    _, _, kind, bits, flags, round, device_id, *sizes = _HEADER.unpack_from(data)
    return Header(round, None if device_id < 0 else device_id, kind, bits, flags, *sizes)


def deserialize(header: Header, data: bytes, layout: Layout) -> EncodedUpdate:
    """Return views into `data`, or raise ValueError. Every size but the payload's length comes from `layout`."""
    if header.entry_count != layout.entry_count or not header.length:
        raise ArrayMismatchError(f"its update must have {layout.entry_count} entries, got {header.entry_count}")
    kind, byte = PayloadKind(header.kind), np.dtype(np.uint8)
    if header.bits not in _VALID_BITS[kind]:
        raise ValueError(f"{kind.name.lower()} must have a bit width in {list(_VALID_BITS[kind])}, got {header.bits}")
    specifications: list[tuple[np.dtype, tuple[int, ...]]] = [
        (layout.dtype, (min(PROBE_LENGTH, layout.entry_count),)),
        (layout.dtype, (header.length,))
        if kind == PayloadKind.VALUES
        else (byte, (header.bits, -(-header.length // 8))),
        (byte, (-(-len(layout.slices) // 8),)),
        *((layout.model[name].dtype, layout.model[name].shape) for name in layout.roles.bypassing),
    ]
    size = _HEADER.size + sum(dtype.itemsize * math.prod(shape) for dtype, shape in specifications)
    if not size <= len(data) <= size + _MAX_METRIC_BYTES:
        raise ValueError(f"its payload must have {size} bytes before its metrics, got {len(data)} in all")
    sections, offset = [], _HEADER.size
    for dtype, shape in specifications:
        sections.append(np.ndarray(shape, dtype, data, offset))
        offset += sections[-1].nbytes
    probe, values, changed, *bypassing = sections

    if kind != PayloadKind.VALUES:
        values = values[0] if kind == PayloadKind.SIGNS else _join_bit_planes(values, header.length)
    payload = Payload(values, header.scale, kind, header.length, header.bits)
    payload.require_finite()
    if not float(np.abs(probe).max()) <= MAX_ENTRY_MAGNITUDE * layout.entry_count:
        raise NotFiniteError
    layout.validate_bypassing(bypassing)
    return EncodedUpdate(
        payload, unpack_bits(changed, len(layout.slices)), bypassing, probe, _parse_metrics(data[size:])
    )


def _split_bit_planes(payload: Payload) -> NDArray[np.uint8]:
    """Return the planes of the two's complement, lowest first."""
    return np.array([pack_bits(payload.values >> plane & 1 != 0) for plane in range(payload.bits)])


def _join_bit_planes(planes: NDArray[np.uint8], length: int) -> NDArray:
    levels: NDArray = unpack_bits(planes[-1], length).astype(np.int8 if len(planes) <= 8 else np.int16)
    levels *= -1
    for plane in planes[-2::-1]:
        levels += levels
        levels += unpack_bits(plane, length)
    return levels


def _parse_metrics(text: bytes) -> dict[str, float]:
    try:
        return validate_metrics(json.loads(text)) if text else {}
    except (ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"invalid metrics section in payload: expected a JSON object of numbers, got {len(text)} other bytes"
        ) from error
