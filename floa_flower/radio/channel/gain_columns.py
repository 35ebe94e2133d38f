"""Separates a table's device columns from its label columns, and rejects a column that could be either."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

COLUMNS_REMEDY = "list the header names of the device columns in columns=[...], or save the gains as .npy"
_TIME_WORD = re.compile(
    r"((round|index|idx|step|time|stamp|date|day|hour|minute|second|sec|elapsed|epoch|slot|subframe|frame|iteration|iter"
    r"|sample|snapshot|tick|trial|reali[sz]ation|tti|sfn)s?)+(id|no|nr|num|number)?|notes?|comments?"
)
_PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|level_0")
# Independent gains are sorted over this many rows with a probability of 1 / 40,320.
_MIN_SORTED_ROW_COUNT = 8


def is_label_name(name: str) -> bool:
    """Return True if a header name denotes a time, a row index or a note, as `timeStep` and `Frame no.` do."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return (
        name == "#"
        or words[:1] in (["t"], ["ts"])
        or bool(_PANDAS_INDEX.fullmatch(name))
        or any(_TIME_WORD.fullmatch(word) for word in words)
    )


def find_label_columns(header: Sequence[str]) -> list[int]:
    """Return the indices of the columns whose header names denote labels. A numbered series is never one."""
    stem_counts = Counter(map(_get_numbered_stem, header))
    label_indices = []
    for index, name in enumerate(header):
        is_in_series = (stem := _get_numbered_stem(name)) is not None and stem_counts[stem] > 1
        if (index == 0 and not name) or (is_label_name(name) and not is_in_series):
            label_indices.append(index)
    return label_indices


def find_declared_columns(header: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Return the index in `header` of each name in `columns`, or raise ValueError if one is missing or repeated."""
    if not header:
        raise ValueError(f"columns={list(columns)} takes header names, but the table has no header; add one")
    for name in columns:
        if (count := header.count(name)) != 1:
            raise ValueError(f"columns= names {name!r}, which occurs {count} times in the header {list(header[:20])}")
    return [header.index(name) for name in columns]


def has_common_stem(names: Sequence[str]) -> bool:
    """Return True if the names differ only in their numbers, as `ue1` and `ue2` do."""
    stems = set(map(_get_numbered_stem, names))
    return len(stems) == 1 and None not in stems


def validate_label_column(header: Sequence[str], index: int, values: Sequence[complex | None]) -> None:
    """Raise ValueError if a column with a label's name contains what could be gains. None is a text cell."""
    if None in values:
        return
    numbers = np.array(values, complex)
    is_fractional = (numbers != numbers.round()).any()
    if numbers.imag.any() or (is_fractional and not _is_increasing(numbers.real)):
        raise _build_ambiguity_error(header, index, "has the name of a label, but complex or unordered values")


def validate_device_columns(header: Sequence[str], indices: Sequence[int], gains: NDArray[np.complex128]) -> None:
    """Raise ValueError if a device column could be a label. `gains` is (rows, indices)."""
    stems = {index: _get_numbered_stem(header[index]) for index in indices if header}
    for common_stem, count in Counter(stem for stem in stems.values() if stem).most_common(1):
        for index, stem in stems.items():
            if count > 1 and stem != common_stem:
                raise _build_ambiguity_error(header, index, f"does not match the numbered headers {common_stem!r}")
    has_complex_column = gains.imag.any()
    for index, values in zip(indices, gains.T, strict=True):
        if values.imag.any():
            continue
        if has_complex_column:
            raise _build_ambiguity_error(header, index, "is real among complex columns")
        if len(values) >= (2 if index == 0 else _MIN_SORTED_ROW_COUNT) and _is_increasing(values.real):
            raise _build_ambiguity_error(header, index, "is strictly increasing")
        steps = np.diff(values.real)
        if len(steps) > 1 and steps[0] and np.allclose(steps, steps[0], rtol=1e-5, atol=0):
            raise _build_ambiguity_error(header, index, "is evenly spaced")


def _get_numbered_stem(name: str) -> str | None:
    """Return the name with "<n>" for each number, or None if it has no number or is a pandas index."""
    stem, number_count = re.subn(r"\d+", "<n>", name.casefold())
    return stem if number_count and not _PANDAS_INDEX.fullmatch(name) else None


def _is_increasing(values: NDArray[np.float64]) -> bool:
    return bool((np.diff(values) > 0).all())


def _build_ambiguity_error(header: Sequence[str], index: int, reason: str) -> ValueError:
    column = f"column {index + 1} ({header[index]!r})" if header else f"column {index + 1}"
    remedy = COLUMNS_REMEDY if header else f"add a header and {COLUMNS_REMEDY}"
    return ValueError(f"{column} {reason}, so it may be a label or gains; {remedy}")
