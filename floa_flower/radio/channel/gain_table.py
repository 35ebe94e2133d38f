"""Reads a text table of gains. An ambiguous table is rejected, and the error states the remedy."""

import cmath
import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.channel.gain_columns import (
    COLUMNS_REMEDY,
    find_declared_columns,
    find_label_columns,
    has_common_stem,
    is_label_name,
    validate_device_columns,
    validate_label_column,
)

# Stored runs resume with allow_ambiguous=True, which depends on this exact pattern.
_LABEL = re.compile(r"(rounds?|index|step|time|timestamp|seconds?|date|notes?|comments?)([\W_].*)?|[t#]", re.IGNORECASE)
_COMMENT = re.compile(r"\s*[#%](?![A-Z/0]+[!?]|N/A|#|[,;\t])")  # A spreadsheet's #N/A or #DIV/0! is a cell.
_MISSING = re.compile(r"[-+]?(nan|inf)|#?n/?a|#[a-z/0]+[!?]", re.IGNORECASE)
DECIBELS = re.compile(r"(?<![a-z])db[mi]?(?![a-z])|(?-i:(?<=[a-z])dB)|decibel", re.IGNORECASE)
_COMPLEX_COMPONENT = re.compile(r"(?<![a-z])(im|imag|imaginary|phase|angle)(?![a-z])|(?-i:(?<=[a-z])Im)", re.IGNORECASE)
_NOT_GAINS = re.compile(r"(device|client|node|user|ue)([\W_]?id)?|id|distance([\W_].*)?", re.IGNORECASE)

type Row = tuple[int, list[str]]  # The line number and the cells.


def read_table(
    path: Path, columns: Sequence[str] | None = None, allow_ambiguous: bool = False
) -> NDArray[np.complex128]:
    """Read the device columns of a text table.

    Args:
        path: a UTF-8 file.
        columns: the header names of the device columns, in device order. None selects all but the label columns.
        allow_ambiguous: if True, skip only the headers that match `_LABEL`, and accept columns that could be labels.

    Returns:
        (rows, devices) gains.

    Raises:
        ValueError: if the table is malformed or ambiguous.
    """
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    header, rows = _parse_rows(lines, allow_ambiguous)
    if columns and len(rows) > 1 and not set(columns) <= set(header) and set(columns) <= set(rows[0][1]):
        header, rows = rows[0][1], rows[1:]  # A header of numbers.
    width, preamble = len(header or rows[0][1]), lines[: rows[0][0] - 1]
    if columns:
        indices = find_declared_columns(header, columns)
        # The units of the other columns are irrelevant.
        preamble = [*columns, *(line for line in preamble if not all(name in line for name in header))]
    else:
        labels = (
            [i for i in range(len(header)) if _is_label(header, i)] if allow_ambiguous else find_label_columns(header)
        )
        indices = [index for index in range(width) if index not in labels]
    if any(DECIBELS.search(line) for line in preamble):
        raise ValueError("the header indicates dB; provide amplitudes, 10 ** (dB / 20)")
    _validate_header_names(list(columns or header))
    if not indices:
        raise ValueError(f"no column of gains among {header}; {COLUMNS_REMEDY}")
    gains = _parse_gains(rows, indices, width)
    if columns:
        return gains
    if not allow_ambiguous:
        for index in labels:
            validate_label_column(header, index, [_parse_number(cells[index]) for _, cells in rows])
        if header and has_common_stem([header[index] for index in indices]):
            return gains
    if not header and _can_be_ids(gains[0]) and (gains != gains.round()).any():
        raise ValueError(f"line {rows[0][0]} may be device numbers or gains; {COLUMNS_REMEDY}")
    if indices[0] == 0 and _can_be_ids(gains[:, 0]) and (len(rows) > 2 or (gains != gains.round()).any()):
        column = f"column 1 ({header[0]!r})" if header else "column 1"
        raise ValueError(f"{column} may be round numbers or gains; give it the header 'round', {COLUMNS_REMEDY}")
    if not allow_ambiguous:
        validate_device_columns(header, indices, gains)
    return gains


def _parse_gains(rows: list[Row], indices: list[int], width: int) -> NDArray[np.complex128]:
    gains = np.empty((len(rows), len(indices)), complex)
    for index, (line, cells) in enumerate(rows):
        if len(cells) != width:
            raise ValueError(f"line {line} has {len(cells)} cells, but the table has {width} columns")
        for device, column in enumerate(indices):
            if (gain := _parse_number(cells[column])) is None:
                is_text_column = all(_parse_number(row[column]) is None for _, row in rows if row[column:])
                hint = "; if the column is not a device, omit it from columns=[...]" if is_text_column else ""
                raise ValueError(f"line {line}, column {column + 1}: {cells[column]!r} is not a finite number{hint}")
            gains[index, device] = gain
    return gains


def _parse_rows(lines: list[str], allow_ambiguous: bool) -> tuple[list[str], list[Row]]:
    """Return the header and the data rows. The header is the line of equal width above the first numeric row."""
    lines = ["" if re.fullmatch(r"sep=.", line) else line for line in lines]
    comments = {number for number, line in enumerate(lines, 1) if _COMMENT.match(line)}
    body = [line for number, line in enumerate(lines, 1) if number not in comments and line.strip()]
    # Titles may contain any delimiter, so detect it from the numeric lines.
    sample = "".join([line for line in body if not re.search(r"[^\W\deEij]", line)] or body[len(body) // 2 :])
    delimiter = next((candidate for candidate in ";\t|," if candidate in sample), " ")
    texts = (_COMMENT.sub("", line, 1) if number in comments else line for number, line in enumerate(lines, 1))
    if delimiter == " ":
        texts = (re.sub(r" +([-+]) +", r"\1", text.strip()) for text in texts)
    split = (next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), []) for text in texts)
    rows = [(number, list(map(str.strip, cells))) for number, cells in enumerate(split, 1) if "".join(cells).strip()]
    filled = [column for number, cells in rows if number not in comments for column, cell in enumerate(cells) if cell]
    rows = [(number, cells[min(filled, default=0) : max(filled, default=0) + 1]) for number, cells in rows]
    for index, (number, cells) in enumerate(rows):
        if number not in comments and _is_data(cells, allow_ambiguous):
            header_rows = [row for line, row in rows[:index] if len(row) == len(cells) or line not in comments]
            is_title = not header_rows or (len(cells) > 1 and not any(header_rows[-1][1:]))
            return [] if is_title else header_rows[-1], [row for row in rows[index:] if row[0] not in comments]
    raise ValueError("no gains found; separate cells with commas, semicolons, tabs or spaces")


def _is_data(cells: list[str], allow_ambiguous: bool) -> bool:
    has_label = _is_label(cells, 0)
    if not allow_ambiguous:  # A number at the end, as in "frame 1", marks the label of a data row.
        has_label = not cells[0] or (is_label_name(cells[0]) and not re.fullmatch(r"[^:]*\d", cells[0]))
    is_numbered_header = has_label and all(cell.isdecimal() for cell in cells[1:])
    return not is_numbered_header and any(_parse_number(cell) is not None or _MISSING.fullmatch(cell) for cell in cells)


def _is_label(header: list[str], column: int) -> bool:
    return bool(_LABEL.fullmatch(header[column]) or (column == 0 and not header[0]))


def _validate_header_names(header: list[str]) -> None:
    initials = {re.sub(r"[\W\d_]", "", name).lower() for name in header}
    for name in header:
        if _COMPLEX_COMPONENT.search(name) or (initials >= {"i", "q"} and len(initials) <= 3):
            raise ValueError(f"the header {header[:6]} has separate components; write each gain as in 0.8-0.2j")
        if re.search(r"(?<![a-z])power(?![a-z])", name, re.IGNORECASE):
            raise ValueError(f"the column {name!r} contains powers; provide amplitudes, their square roots")
        if _NOT_GAINS.fullmatch(name):
            raise ValueError(
                f"the column {name!r} contains no gains; provide a row for each round and a column for each device, "
                "and omit any other column from columns=[...]"
            )


def _parse_number(cell: str) -> complex | None:
    """Parse 0.5, 0,5, 1+2j, 1+2i or (1+2j). Return None if the cell is not a finite number."""
    text = re.sub(r"\s*([-+])\s*", r"\1", cell.replace("\N{MINUS SIGN}", "-")).replace(",", ".")
    try:
        number = complex(re.sub(r"(?<=\d)i", "j", text))
    except ValueError:
        return None
    return number if cmath.isfinite(number) and re.search(r"\d", text) else None


def _can_be_ids(values: NDArray) -> bool:
    """Return True if the values are two or more distinct nonnegative integers."""
    is_integer = not values.imag.any() and (values.real == values.real.round()).all() and values.real.min() >= 0
    return bool(is_integer and 1 < len(np.unique(values)) == len(values))
