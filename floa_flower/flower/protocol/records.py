"""Flower's records and their .npy bytes, read without a copy and without trusting the header."""

import io
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, RecordDict
from flwr.common import Parameters
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from floa_flower.flower.patches import create_array
from floa_flower.parameters import Model

type SerializedModel = dict[str, bytes]
STYPE = "numpy.ndarray"
_LENGTH_FIELD = slice(8, 10)


def parse_array(data: bytes) -> NDArray:
    """Return a read-only view of the array in `data`. Raise ValueError if the bytes are anything else."""
    start = _LENGTH_FIELD.stop + int.from_bytes(data[_LENGTH_FIELD], "little")
    shape, fortran_order, dtype = _parse_header(bytes(data[:start]))
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(data) - start:
        raise ValueError(f"an array header claims {dtype} {shape}, but {len(data) - start} bytes follow")
    return np.ndarray(shape, dtype, data, start, order="F" if fortran_order else "C")


def serialize_array(array: NDArray) -> bytes:
    """Return the .npy bytes of `array`."""
    header, base = _build_header(array.shape, array.dtype), array.base
    if isinstance(base, bytes) and base.startswith(header) and array.flags.c_contiguous:
        return base  # It came from `parse_array`, and bytes are immutable.
    return b"".join((header, np.ravel(array).view(np.uint8).data))


def get_bytes(arrays: ArrayRecord | Parameters) -> SerializedModel:
    """Return each array's bytes by name. Classic tensors are named by index, as Flower does in a record."""
    if isinstance(arrays, Parameters):
        return {str(index): data for index, data in enumerate(arrays.tensors)}
    return {name: array.data for name, array in arrays.items()}


def parse_model(arrays: ArrayRecord | Parameters | Mapping[str, bytes]) -> Model:
    """Return a read-only view of each array."""
    tensors = get_bytes(arrays) if isinstance(arrays, ArrayRecord | Parameters) else arrays
    return {name: parse_array(data) for name, data in tensors.items()}


def build_record(model: Mapping[str, NDArray]) -> ArrayRecord:
    """Serialize a model for the Message API."""
    record = ArrayRecord()
    for name, array in model.items():
        record[name] = create_array(serialize_array(array), _get_dtype_name(array.dtype), array.shape, STYPE)
    return record


def build_parameters(model: Model) -> Parameters:
    """Serialize a model for the classic API."""
    return Parameters(list(map(serialize_array, model.values())), STYPE)


def filter_records[Record](content: RecordDict, kind: type[Record]) -> dict[str, Record]:
    """Return the records of one kind. Flower's own `array_records` rebuilds and rechecks them on every access."""
    return {key: record for key, record in content.items() if isinstance(record, kind)}


def find_value(content: RecordDict, key: str) -> Any:
    """Return the value under `key` in any metric or config record, or None."""
    return next((r[key] for r in content.values() if key in r and not isinstance(r, ArrayRecord)), None)


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(header)
    try:
        npy_format.read_magic(stream)
        shape, fortran_order, dtype = npy_format.read_array_header_1_0(stream)
    except Exception as error:  # NumPy's parser raises many types on a damaged header.
        raise ValueError(f"an array must be in NumPy's .npy format, got the header {header[:16]!r}") from error
    if dtype.kind not in "biufc" or any(isinstance(size, bool) for size in shape):
        raise ValueError(f"an array contains {dtype} {shape}, not numbers")
    return shape, fortran_order, dtype


@lru_cache
def _get_dtype_name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy computes this in Python on every access.


@lru_cache(maxsize=4096)
def _build_header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    stream = io.BytesIO()
    npy_format.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return stream.getvalue()
