"""The files that every run leaves for `floa-report`: results format 3. docs/formats.md describes them."""

import csv
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import IO, Any

FORMAT_VERSION = 3
METRICS_FILE, METADATA_FILE = "metrics.csv", "run.json"
RUNNING, FINISHED, DIVERGED, FAILED, OPEN = "running", "finished", "diverged", "failed", "open"


@contextmanager
def open_atomic(path: Path, mode: str = "w") -> Iterator[IO]:
    """Open a file that replaces `path` when the block ends, so that a crash never leaves it half written."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open(mode, **({} if "b" in mode else {"encoding": "utf-8", "newline": ""})) as file:  # type: ignore[call-overload]
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_no_results(directory: Path, names: Iterable[str], remedy: str = "choose another output_dir") -> None:
    """Raise ValueError if `directory` contains a file of these `names`, which may be glob patterns."""
    for name in names:
        for path in directory.glob(name):
            raise ValueError(f"{directory} contains earlier results ({path.relative_to(directory)}): {remedy}")


def escape_spreadsheet_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def write_table(path: Path, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a CSV file atomically."""
    with open_atomic(path) as file:
        csv.writer(file, lineterminator="\n").writerows([map(escape_spreadsheet_cell, header), *rows])


def write_metadata(directory: Path, status: str, conditions: Mapping[str, Any], **fields: Any) -> None:
    """Write run.json atomically."""
    content = {"format": FORMAT_VERSION, "status": status, "conditions": conditions, **fields}
    with open_atomic(directory / METADATA_FILE) as file:
        json.dump(content, file, indent=2, default=str)


def expand_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Return the numeric metrics under column names. A list becomes NAME_0, NAME_1 and so on."""
    columns: dict[str, float] = {}
    for name, value in (metrics or {}).items():
        items = (
            {f"{name}_{index}": item for index, item in enumerate(value)} if isinstance(value, list) else {name: value}
        )
        columns |= {key.replace("-", "_"): float(item) for key, item in items.items() if isinstance(item, Real)}
    return columns


class MetricsFile:
    """A row for each round. A column may first appear in any round, and is NaN where a round lacks it."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / METRICS_FILE
        self._columns: dict[str, None] = {}
        self._row_count = self._last_row_offset = 0

    def update(self, rows: Sequence[Mapping[str, float]]) -> None:
        """Write `rows`, of which only the last may be new or have more columns since the previous call."""
        if not self._row_count or not rows[-1].keys() <= self._columns.keys():
            self._columns = dict.fromkeys(["round", *(name for row in rows for name in row)])
            write_table(self._path, self._columns, map(self._format_cells, rows))
            self._last_row_offset = self._path.stat().st_size - len(self._format_line(rows[-1]) if rows else b"")
        else:
            with self._path.open("r+b") as file:
                self._last_row_offset = (
                    file.seek(self._last_row_offset) if len(rows) == self._row_count else file.seek(0, os.SEEK_END)
                )
                file.write(self._format_line(rows[-1]))
                file.truncate()
        self._row_count = len(rows)

    def _format_cells(self, row: Mapping[str, float]) -> list[str]:
        return [str(row.get(name, math.nan)) for name in self._columns]

    def _format_line(self, row: Mapping[str, float]) -> bytes:
        return f"{','.join(self._format_cells(row))}\n".encode()
