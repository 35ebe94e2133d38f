"""The selected and labelled runs that a report or a figure compares."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from floa_flower.experiment.analysis import outcomes
from floa_flower.experiment.analysis.labels import Labels
from floa_flower.experiment.analysis.naming import Assignments, assign_metrics, parse_labels, validate_accuracy
from floa_flower.experiment.analysis.outcomes import SummaryOptions
from floa_flower.experiment.analysis.runs import build_rows, find_runs, get_run_name, get_varied_keys, select_runs
from floa_flower.experiment.analysis.selection import Conditions, select_indices
from floa_flower.experiment.config.values import get_short_name
from floa_flower.experiment.errors import RunError
from floa_flower.experiment.storage.results import Results


@dataclass(frozen=True, eq=False)
class Comparison:
    """Results, with the options that summarize and label them.

    Attributes:
        rows: A row for each round of each run, or for each point or trial of error curves.
        labels: The text of schemes, settings and columns.
        options: How final scores and costs are computed.
        runs: The stored runs, in the order of `rows`, if they were read from directories.
    """

    rows: pd.DataFrame
    labels: Labels
    options: SummaryOptions
    runs: Sequence[Results] = ()

    @property
    def has_rounds(self) -> bool:
        """Whether the rows are those of training runs."""
        return "folder" in self.rows

    @cached_property
    def finals(self) -> pd.DataFrame:
        """A row for each comparable run, with its final values and costs. Without rounds, `rows`."""
        if not self.has_rounds:
            return self.rows
        return outcomes.select_comparable_runs(outcomes.compute_outcomes(self.rows, self.options))

    @cached_property
    def status_labels(self) -> dict[str, str]:
        """A label for each config that has runs which did not finish."""
        return outcomes.format_status_labels(self.rows) if self.has_rounds else {}


def read_comparison(
    directories: Sequence[str | Path],
    options: SummaryOptions,
    metric: Assignments,
    label: Assignments,
    where: Conditions,
) -> Comparison:
    """Read the runs in `directories` that meet `where`. `label` may also name runs that `where` excludes."""
    all_runs = assign_metrics(find_runs(directories), metric)
    validate_accuracy(runs := select_runs(all_runs, where))
    rows, names = build_rows(runs), list(map(get_run_name, runs))
    all_rows = rows if len(runs) == len(all_runs) else build_rows(all_runs)
    texts = parse_labels(label, [*map(get_run_name, all_runs), *list_label_names(all_rows), *rows["config"].unique()])
    if renamed := {old: new for old, new in texts.items() if old in names}:
        original_configs, rows = rows["config"], build_rows(runs, renamed)
        configs = dict(zip(original_configs, rows["config"], strict=True))
        texts = {configs.get(old, old): new for old, new in texts.items() if old not in renamed}
    first_rows = rows.drop_duplicates("folder")
    by_config, schemes = list(zip(first_rows["config"], runs, strict=True)), list(first_rows["scheme"])
    for scheme, name, run in zip(schemes, names, runs, strict=True):
        if name in renamed or run.config.get("label"):  # The user's text is not replaced by a published name.
            texts.setdefault(scheme, scheme)
    app_configs = {config for config, run in by_config if run.is_app}
    labels = Labels(texts, dict(zip(schemes, names, strict=True)), app_configs)
    return Comparison(rows, labels, options.add_stopped_runs(by_config), runs)


def build_comparison(table: pd.DataFrame, options: SummaryOptions, label: Assignments, where: Conditions) -> Comparison:
    """Return the comparison of a table from `run`, `sweep`, `read_runs` or `error_curves`."""
    columns = list(table.columns)
    has_rounds = {"seed", "status", "folder", "round"} <= set(columns)
    is_error_table = {"nmse", "nmse_ci95"} <= set(columns) and "seed" not in columns
    if table.empty or columns[:2] != ["config", "scheme"] or not (has_rounds or is_error_table):
        raise RunError(
            f"sources: got a DataFrame of {len(table)} rows with the columns {', '.join(map(str, columns))}; "
            "pass rows from run, sweep, read_runs or error_curves with all of their columns, or a directory of runs"
        )
    rows = table.reset_index(drop=True)
    if is_error_table:
        rows.insert(columns.index("nmse"), "seed", 0)
    texts = parse_labels(label, list_label_names(rows))
    identifier = "folder" if has_rounds else "config"
    first_rows = rows.drop_duplicates(identifier)
    settings = first_rows.filter([*get_varied_keys(rows), *(("seed", "status") if has_rounds else ())])
    selected = first_rows[identifier].iloc[select_indices(settings.to_dict("records"), where)]
    return Comparison(rows[rows[identifier].isin(selected)], Labels(texts), options)


def list_label_names(rows: pd.DataFrame) -> list[str]:
    """Return all that a label can name in `rows`: schemes, settings' values, keys, columns and configs."""
    keys = get_varied_keys(rows)
    values = [value for key in keys for value in rows[key].unique() if isinstance(value, str)]
    metrics = outcomes.list_metrics(rows)
    costs = [f"{name}_to_target" for name in ("rounds", *outcomes.COSTS, *outcomes.ROUND_COSTS)]
    return [*values, *keys, *map(get_short_name, keys), *metrics, *costs, *rows["config"].unique()]
