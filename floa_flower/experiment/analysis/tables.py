"""Tables in Markdown, CSV and LaTeX. Strings are escaped, so that no format interprets them as markup or formulas."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from floa_flower.experiment.analysis.labels import Labels
from floa_flower.results.files import escape_spreadsheet_cell

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"\u2212": "$-$", "≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$", "∞": r"$\infty$", '"': r"\texttt{\char34}"},
}
_HEADINGS = {
    "config": "Scheme",
    "accuracy": "Accuracy",
    "r2": "$R^2$",
    "nmse": "NMSE",
    "rounds_to_target": "Rounds",
    "symbols_to_target": "Symbols",
    "airtime_s_to_target": "Airtime (s)",
    "energy_j_to_target": "Uplink energy (J)",
    "latency_s_to_target": "Latency (s)",
    "total_energy_j_to_target": "Total energy (J)",
    "runs_at_target": "At target",
}
_STATISTIC_SUFFIX = re.compile(r"_(ci95|min|max)$")
_LATEX_CAPITALS = ("Gamma", "Delta", "Theta", "Lambda", "Xi", "Pi", "Sigma", "Upsilon", "Phi", "Psi", "Omega")
_NOT_IN_LATEX = ("rounds", "train_loss", "f1", "roc_auc", "command", "at_edge", "max_device_power_mw")
# Text such as "-10 dB": a signed number followed by no function call, quote or external reference.
_SIGNED_LABEL = re.compile(r"(?!.*\w\()[+-]\d[\w .,=%/+()-]*")


@dataclass(frozen=True)
class _NumberFormat:
    """The notation and the number of decimals that all numbers of a column share."""

    decimals: int
    is_scientific: bool = False

    def format_text(self, value: float) -> str:
        return f"{value:.{self.decimals}{'e' if self.is_scientific else 'f'}}"

    def format_latex(self, value: float, half_width: float | None) -> str:
        if not math.isfinite(value):
            return r"$\infty$" if value > 0 else r"$-\infty$"
        exponent = int(self.format_text(value).partition("e")[2] or 0)
        numbers = [value, *([half_width] if half_width is not None and math.isfinite(half_width) else [])]
        text = r" \pm ".join(f"{number / 10.0**exponent:.{self.decimals}f}" for number in numbers)
        if not (self.is_scientific and value):
            return f"${text}$"
        return rf"${f'({text})' if len(numbers) > 1 else text} \times 10^{{{exponent}}}$"


def list_files(*stems: str) -> list[str]:
    """Return the names of the files that `save_table` writes for `stems`."""
    return [f"{stem}.{suffix}" for stem in stems for suffix in ("csv", "md", "tex")]


def save_table(
    table: pd.DataFrame,
    directory: Path,
    stem: str,
    labels: Labels | None = None,
    names: Mapping[str, str] | None = None,
    is_pivoted: bool = False,
) -> None:
    """Write `table` to STEM.md, STEM.tex and STEM.csv in `directory`.

    Args:
        table: the rows. A column NAME_ci95 is the interval of the column NAME.
        directory: an existing directory.
        stem: the files' name without a suffix.
        labels: the text of the LaTeX table's headings and settings.
        names: the text of each config in the LaTeX table.
        is_pivoted: whether all numeric columns hold one metric, under headings that are already text.
    """
    (directory / f"{stem}.md").write_text(format_markdown(table, is_pivoted), encoding="utf-8")
    latex_table = table.assign(config=table["config"].map(names)) if names else table
    (directory / f"{stem}.tex").write_text(format_latex(latex_table, labels, is_pivoted), encoding="utf-8")
    table.map(_format_csv_cell).rename(columns=escape_spreadsheet_cell).to_csv(directory / f"{stem}.csv", index=False)


def format_markdown(table: pd.DataFrame, is_pivoted: bool = False) -> str:
    """Format `table` as a Markdown table with aligned columns. In a pivoted table, an interval follows its mean."""
    formats = _select_formats(table, 4, is_pivoted)
    columns: list[list[str]] = []
    for name in table:
        texts = [_format_markdown_cell(value, formats[name]) for value in table[name]]
        if is_pivoted and name.endswith("_ci95"):
            intervals = ["" if text == "-" else f" ± {text}" for text in texts]
            columns[-1][1:] = [mean + interval for mean, interval in zip(columns[-1][1:], intervals, strict=True)]
        else:
            columns.append([_format_markdown_cell(str(name), formats[name]), *texts])
    cells, widths = list(zip(*columns, strict=True)), [max(map(len, column)) for column in columns]
    cells.insert(1, tuple("-" * width for width in widths))
    return "".join(f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |\n" for row in cells)


def format_latex(table: pd.DataFrame, labels: Labels | None = None, is_pivoted: bool = False) -> str:
    """Format the main columns of `table` as a tabular that needs no package. An interval follows its mean."""
    labels, formats = labels or Labels(), _select_formats(table, 3, is_pivoted)
    shown = [name for name in table if name not in _NOT_IN_LATEX and not _is_statistic(name, table)]
    if "scheme" in table:
        table = table.assign(scheme=table["scheme"].map(labels.format_schemes(table["scheme"].unique())))
    rows = [[_format_latex_heading(name, labels, is_pivoted) for name in shown]]
    for _, row in table.iterrows():
        values = {name: row[name] for name in shown}
        for name in values.keys() - {"config", "scheme"}:
            values[name] = labels.format_value(row[name]) if isinstance(row[name], str) else row[name]
        rows.append([_format_latex_cell(values[name], row.get(f"{name}_ci95"), formats[name]) for name in shown])
    alignments = "".join("r" if pd.api.types.is_numeric_dtype(table[name]) else "l" for name in shown)
    header, *body = (" & ".join(row) + " \\\\\n" for row in rows)
    return f"\\begin{{tabular}}{{{alignments}}}\n\\hline\n{header}\\hline\n{''.join(body)}\\hline\n\\end{{tabular}}\n"


def format_numbers(values: Iterable[float]) -> list[str]:
    """Format `values` with one notation and one number of decimals."""
    values = list(values)
    return list(map(_select_format(values, 3).format_text, values))


def _is_statistic(name: str, table: pd.DataFrame) -> bool:
    """Return True if the column `name` is the interval, minimum or maximum of another column."""
    return (base := _STATISTIC_SUFFIX.sub("", str(name))) != str(name) and base in table


def _select_formats(table: pd.DataFrame, digits: int, is_pivoted: bool) -> dict[str, _NumberFormat]:
    """Return each column's format. A statistic has that of its column, and a pivoted table has one format."""
    bases = {name: _STATISTIC_SUFFIX.sub("", name) if _is_statistic(name, table) else name for name in table}
    formats = {}
    for name, base in bases.items():
        values = table[list(dict.fromkeys(bases.values())) if is_pivoted else [base]].to_numpy(object).ravel()
        formats[name] = _select_format(values, digits, may_shorten=f"{base}_ci95" not in table)
    return formats


def _select_format(values: Iterable[Any], digits: int, may_shorten: bool = True) -> _NumberFormat:
    """Return a format with `digits` significant digits for the largest value, and at least two for the smallest.

    With `may_shorten`, decimals that are zero in every value are omitted.
    """
    numbers = [value for value in values if not isinstance(value, str) and pd.notna(value)]
    magnitudes = [abs(float(value)) for value in numbers if value and math.isfinite(value)] or [1.0]
    smallest, largest = min(magnitudes), max(magnitudes)
    if largest >= 1e6 or smallest < 1e-4 or largest < 1e-2 or (smallest < 1 and largest > 1e4 * smallest):
        return _NumberFormat(digits - 1, is_scientific=True)
    decimals = max(0, digits - math.ceil(math.log10(largest)), 1 - math.floor(math.log10(smallest)))
    exact = (count for count in range(decimals) if all(round(value, count) == value for value in magnitudes))
    return _NumberFormat(next(exact, decimals) if may_shorten else decimals)


def _format_latex_heading(name: str, labels: Labels, is_pivoted: bool) -> str:
    if is_pivoted and name != "config":
        return _escape_latex(name)
    if title := labels.get_custom_title("scheme" if name == "config" else name):
        return _escape_latex(title)
    return _HEADINGS.get(name) or _escape_latex(labels.format_title(name))


def _format_markdown_cell(value: Any, number_format: _NumberFormat) -> str:
    if isinstance(value, str):
        return re.sub(r"([\\|<>*`\[\]&])", r"\\\1", " ".join(value.split()))
    return "-" if pd.isna(value) else number_format.format_text(value)


def _format_csv_cell(value: Any) -> Any:
    return value if isinstance(value, str) and _SIGNED_LABEL.fullmatch(value) else escape_spreadsheet_cell(value)


def _format_latex_cell(value: Any, half_width: float | None, number_format: _NumberFormat) -> str:
    if isinstance(value, str):
        return _escape_latex(value)
    return "--" if pd.isna(value) else number_format.format_latex(value, half_width)


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character) or _escape_greek(character) for character in " ".join(text.split()))


def _escape_greek(character: str) -> str:
    """Return the math command of a Greek letter, which pdfLaTeX rejects in text. Other characters are unchanged."""
    if match := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (?!OMICRON)(\w+)", unicodedata.name(character, "")):
        name = match[2].replace("LAMDA", "LAMBDA")
        if match[1] == "SMALL" or name.capitalize() in _LATEX_CAPITALS:
            return f"$\\{name.lower() if match[1] == 'SMALL' else name.capitalize()}$"
    return character
