"""Reads channel gains from a file, and transposes them to (rounds, devices, subcarriers, antennas)."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.channel.gain_table import DECIBELS, read_table
from floa_flower.validation import format_suggestion, require_count

AXES = ("rounds", "devices", "subcarriers", "antennas")
_UNUSED = "_"
_OFDM_SYMBOLS = "OFDM symbols"
LAYOUTS = {
    "sionna": ("rounds", _UNUSED, "antennas", "devices", _UNUSED, _OFDM_SYMBOLS, "subcarriers"),
    "deepmimo": ("devices", _UNUSED, "antennas", "subcarriers"),
}
_LAYOUT_SHAPES = {name: f"({', '.join(axes).replace(_UNUSED, '1')})" for name, axes in LAYOUTS.items()}
_DEEPMIMO_TOTAL_SUBCARRIERS = 512
_MAX_GAIN_COUNT = 2**27
_MAX_FILE_BYTES = 2**31


def parse_axis_names(axes: str | Sequence[str]) -> tuple[str, ...]:
    """Return valid axis names from a list or from a string separated by commas or spaces, or raise ValueError."""
    names = tuple(axes.replace(",", " ").split() if isinstance(axes, str) else map(str, axes))
    if len(names) == 1 and names[0] in LAYOUTS:
        return names
    for name in names:
        if name != _UNUSED and (name not in AXES or names.count(name) > 1):
            hint = "" if name in AXES else format_suggestion(name.lower(), {*AXES, *LAYOUTS} - {name})
            raise ValueError(
                f"axes takes {' or '.join(LAYOUTS)} alone, or each of {', '.join(AXES)} at most once, "
                f"got {name!r} in {list(names)}{hint}"
            )
    return names


def expand_layout(axes: Sequence[str]) -> Sequence[str]:
    """Return the axes of the layout that `axes` names, or `axes` itself if it names none."""
    return LAYOUTS.get(axes[0], axes) if axes else axes


def parse_column_names(columns: str | Sequence[str | int]) -> tuple[str, ...]:
    """Return distinct header names from a list or a comma-separated string, or raise ValueError."""
    items = columns.split(",") if isinstance(columns, str) else columns
    is_list = isinstance(items, Iterable) and not isinstance(items, Set | Mapping)
    names = tuple(str(item).strip() for item in items) if is_list else ()
    if not names or len(set(names)) < len(names):
        raise ValueError(f"columns must be a non-empty list of distinct header names, got {columns!r}")
    return names


def read_gains(
    path: Path,
    axes: Sequence[str] = AXES[:2],
    key: str | None = None,
    columns: Sequence[str] | None = None,
    total_subcarriers: int | None = None,
    allow_ambiguous: bool = False,
) -> NDArray[np.complex128]:
    """Read a gain file. The arguments are those of `Replay`.

    Returns:
        (rounds, devices, subcarriers, antennas) linear amplitude gains. An axis that the file lacks has length 1.

    Raises:
        ValueError: if the file is unreadable or ambiguous, or does not match the arguments.
    """
    layout = axes[0] if axes and axes[0] in LAYOUTS else None
    if total_subcarriers is not None:
        require_count("total_subcarriers", total_subcarriers)
        if layout != "deepmimo":
            raise ValueError(f"total_subcarriers={total_subcarriers} requires axes=deepmimo, got axes={list(axes)}")
    try:
        if (size := path.stat().st_size) > _MAX_FILE_BYTES:
            raise ValueError(f"the file has {size} bytes, which exceeds the limit of 2 GiB")
        array = _read_array(path, key, columns, allow_ambiguous)
        if array.dtype.kind not in "iufc" or array.size == 0:
            raise ValueError(f"expected numbers, got {array.dtype} {array.shape}")
        if layout:
            array, axes = _apply_layout(array, layout)
        elif not allow_ambiguous:
            _validate_squeeze(array.shape, axes)
        gains = _transpose_gains(array, axes)
        if layout == "deepmimo":
            gains *= _compute_deepmimo_scale(gains.shape[2], total_subcarriers or _DEEPMIMO_TOTAL_SUBCARRIERS)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 text; save it as CSV UTF-8, or as .npy") from error
    except (OSError, ValueError, EOFError, BadZipFile, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error
    if not gains.imag.any() and _is_in_decibels(gains.real):
        raise ValueError(f"{path}: mostly negative gains indicate dB; provide amplitudes, 10 ** (dB / 20)")
    return gains


def _is_in_decibels(gains: NDArray) -> bool:
    """Return True if the values are mostly negative. Real amplitudes are positive or have random signs."""
    return bool(gains.min() < -1 and (gains.max() < 0 or gains.mean() < -4 * gains.std() / math.sqrt(gains.size)))


def _matches_axes(shape: tuple[int, ...], axes: Sequence[str]) -> bool:
    return len(shape) == len(axes) and all(size <= 1 for name, size in zip(axes, shape, strict=True) if name == _UNUSED)


def _apply_layout(array: NDArray, layout: str) -> tuple[NDArray, list[str]]:
    """Check the shape against the layout, and return the array with one OFDM symbol and a name for every axis."""
    axes = LAYOUTS[layout]
    if not _matches_axes(array.shape, axes):
        raise ValueError(
            f"axes={layout} requires the shape {_LAYOUT_SHAPES[layout]}, got {array.shape}; "
            "select one receiver and one transmit antenna, and keep the axes of length 1"
        )
    if layout == "sionna":
        first_symbol = array[..., :1, :]
        for index in range(1, symbol_count := array.shape[-2]):
            if not np.allclose(array[..., index : index + 1, :], first_symbol, rtol=1e-5, atol=0, equal_nan=True):
                raise ValueError(
                    f"the gains of the {symbol_count} OFDM symbols differ, but a round has one gain for each "
                    "subcarrier; save one symbol, as h[..., :1, :]"
                )
        array = first_symbol
    return array, [_UNUSED if name == _OFDM_SYMBOLS else name for name in axes]


def _validate_squeeze(shape: tuple[int, ...], axes: Sequence[str]) -> None:
    """Raise ValueError if `axes` has fewer names than `shape` has axes, and the names could denote other axes."""
    if len(shape) <= len(axes):
        return
    long_axes = [index for index, size in enumerate(shape) if size > 1]
    if len(shape) < 4:  # A vector is unambiguous, and trailing axes of length 1 do not move the named ones.
        is_unambiguous = len(long_axes) <= 1 or long_axes == list(range(len(axes)))
    else:
        sionna_axes = LAYOUTS["sionna"]
        is_unambiguous = len(shape) == len(sionna_axes) and [sionna_axes[index] for index in long_axes] == list(axes)
    if not is_unambiguous:
        layouts = ", or ".join(f"axes={name} for {description}" for name, description in _LAYOUT_SHAPES.items())
        raise ValueError(
            f"axes={list(axes)} is ambiguous for the shape {shape}. Name all {len(shape)} axes, with {_UNUSED} for an "
            f"unused one of length 1, or set {layouts}"
        )


def _compute_deepmimo_scale(subcarrier_count: int, total_subcarriers: int) -> float:
    """DeepMIMO divides each gain by the square root of its total subcarriers, of which a file may contain a subset."""
    if subcarrier_count > total_subcarriers:
        raise ValueError(
            f"the file has {subcarrier_count} subcarriers, more than total_subcarriers={total_subcarriers}; "
            "set total_subcarriers to the value that DeepMIMO was run with"
        )
    return math.sqrt(total_subcarriers)


def _read_array(path: Path, key: str | None, columns: Sequence[str] | None, allow_ambiguous: bool) -> NDArray:
    suffix = path.suffix.lower()
    if columns and suffix in (".npy", ".npz", ".mat"):
        raise ValueError(f"columns={list(columns)} requires a text table, got a {suffix} file")
    if suffix == ".npz":
        with np.load(path) as archive:
            return archive[_select_array_name(list(archive), key)]
    if suffix == ".mat":
        from scipy.io import loadmat, matlab, whosmat

        try:
            name = _select_array_name([name for name, _, _ in whosmat(path)], key)
        except (NotImplementedError, matlab.MatReadError) as error:
            raise ValueError("not a MATLAB file of version 7 or earlier; save it with -v7") from error
        return loadmat(path, variable_names=[name])[name]
    if key is not None:
        raise ValueError(f"key={key} requires an .npz or .mat file, got a file with one array; remove key")
    return np.lib.format.open_memmap(path, mode="r") if suffix == ".npy" else read_table(path, columns, allow_ambiguous)


def _select_array_name(names: list[str], key: str | None) -> str:
    name = names[0] if key is None and len(names) == 1 else key
    if name is None or name not in names:
        raise ValueError(f"key must be one of the file's arrays {names}, got {key}")
    if DECIBELS.search(name):
        raise ValueError(f"the array name {name} indicates dB; provide amplitudes, 10 ** (dB / 20)")
    return name


def _transpose_gains(array: NDArray, axes: Sequence[str]) -> NDArray[np.complex128]:
    if math.prod(array.shape) > _MAX_GAIN_COUNT:
        raise ValueError(f"the shape {array.shape} exceeds the limit of {_MAX_GAIN_COUNT} gains")
    shape = array.shape if array.ndim == len(axes) else array.squeeze().shape
    if not _matches_axes(shape, axes):
        raise ValueError(
            f"axes={list(axes)} does not match the shape {array.shape}. Name every axis that is longer than 1, "
            f"or all of them with {_UNUSED} for an unused one"
        )
    names = [name for name in axes if name != _UNUSED]
    array = array.reshape([size for name, size in zip(axes, shape, strict=True) if name != _UNUSED])
    for index in np.argwhere(~np.isfinite(array))[:1]:
        labels = [f"{name[:-1]} {i + (name == 'rounds')}" for name, i in zip(names, index, strict=True)]
        raise ValueError(f"{', '.join(labels)}: {array[tuple(index)]} is not a finite number")
    names += [name for name in AXES if name not in names]
    expanded = array.reshape(array.shape + (1,) * (len(AXES) - array.ndim))
    return np.array(expanded.transpose([names.index(name) for name in AXES]), complex, order="C")
