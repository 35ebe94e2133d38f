"""A directory of tables and figures that compare runs."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

import pandas as pd

from floa_flower.experiment.analysis import charts, figures, outcomes, tables
from floa_flower.experiment.analysis.charts import Chart
from floa_flower.experiment.analysis.comparability import format_data_notes, format_run_notes, join_names
from floa_flower.experiment.analysis.comparison import Comparison, read_comparison
from floa_flower.experiment.analysis.naming import Assignments
from floa_flower.experiment.analysis.outcomes import SummaryOptions
from floa_flower.experiment.analysis.pivot import build_pivot_table
from floa_flower.experiment.analysis.runs import get_varied_keys, list_swept_keys
from floa_flower.experiment.analysis.selection import Conditions
from floa_flower.experiment.errors import wrap_errors
from floa_flower.results.files import require_no_results
from floa_flower.validation import require_choice

NOTES_FILE, PIVOT_STEM = "notes.txt", "pivot"
_AXIS_STEMS = {"airtime_s": "airtime", "energy_j": "energy", "latency_s": "latency", "total_energy_j": "total_energy"}


def report(
    *folders: str | Path,
    output: str | Path | None = None,
    x: str | None = None,
    y: str | None = None,
    target: float = SummaryOptions.target,
    last: int = SummaryOptions.last,
    hold: int = SummaryOptions.hold,
    style: str = "screen",
    metric: Assignments = (),
    label: Assignments = (),
    where: Conditions = (),
    panels: str | None = None,
) -> Path:
    """Write tables, figures and notes that compare stored runs, as `floa-report` does.

    Args:
        *folders: Directories that are searched for runs at any depth.
        output: The report's directory. By default a new one in the first of `folders`.
        x: The swept key or recorded column to plot against. By default each swept key.
        y: The final metric to plot. By default the accuracy, or R².
        target: The accuracy, or R², whose cost is reported, in (0, 1].
        last: The number of rounds that final scores average.
        hold: The number of consecutive evaluations that must reach `target`.
        style: "screen" or "ieee".
        metric: The columns that contain an app's scores, as "accuracy=top1_acc" or "accuracy=acc/100", a list of
            such strings, or a dict.
        label: The text for schemes, apps' labels, configs, keys, their values and columns, as "paa=Proposed", a list
            of such strings, or a dict. By default, figures and LaTeX tables show the schemes' published names.
        where: The runs to include, as "scheme=paa,baa", a list of such strings that must all hold, or a dict of
            values or lists of values.
        panels: The swept key that gets a panel and a column of the pivoted table for each value, or "none". By
            default one key of a sweep of two.

    Returns:
        The absolute path of the report's directory.

    Raises:
        RunError: If an argument is invalid, a run cannot be read, or a file in `output` would be overwritten.
    """
    with wrap_errors("options"):
        options = SummaryOptions(target, last, hold)
        require_choice("style", style, figures.STYLES)
    comparison = read_comparison(folders, options, metric, label, where)
    rows, labels, options = comparison.rows, comparison.labels, comparison.options
    first_rows = rows.drop_duplicates("folder")
    by_scheme, by_config = (list(zip(first_rows[key], comparison.runs, strict=True)) for key in ("scheme", "config"))
    charts_by_stem, pivot_key = _list_charts(comparison, x, y), charts.resolve_panel_key(comparison, panels)
    series = labels.format_series(first_rows, get_varied_keys(rows))
    names = dict(zip(first_rows["config"], series["name"], strict=True))
    table = outcomes.add_power_column(outcomes.summarize(rows, options), by_config)
    notes = [*_format_table_notes(rows, table, options), *format_run_notes(by_config, by_scheme)]
    notes += [*format_data_notes(by_scheme), *_format_omission_notes(comparison)]
    if pivot_key:
        pivot_metric = charts.resolve_y(comparison, y)
        pivot = build_pivot_table(comparison.finals, pivot_key, pivot_metric, labels, comparison.status_labels)
        notes.insert(
            0, f"{PIVOT_STEM}.md shows {pivot_metric} by {pivot_key}; table.md has every config and its costs."
        )

    candidates = (Path(folders[0], "report" if number == 1 else f"report-{number}").expanduser() for number in count(1))
    directory = Path(output).expanduser() if output else next(path for path in candidates if not path.exists())
    with wrap_errors(f"cannot write to {directory}"):
        file_names = [*tables.list_files("table"), NOTES_FILE, *figures.list_files(*charts_by_stem)]
        file_names += tables.list_files(PIVOT_STEM) if pivot_key else []
        require_no_results(directory, file_names, "choose another directory with --output")
        directory.mkdir(parents=True, exist_ok=True)
        tables.save_table(table, directory, "table", labels, names)
        if pivot_key:
            tables.save_table(pivot, directory, PIVOT_STEM, labels, is_pivoted=True)
        (directory / NOTES_FILE).write_text("".join(f"{note}\n" for note in notes), encoding="utf-8")
    for stem, chart in charts_by_stem.items():
        figures.save_figure(charts.build_chart(comparison, chart, panels, style), directory / stem)
    return directory.resolve()


def _list_charts(comparison: Comparison, x: str | None, y: str | None) -> dict[str, Chart]:
    """Return each figure's content by its file stem."""
    rows, metric = comparison.rows, charts.resolve_y(comparison, y)
    score, costs = outcomes.get_primary_metric(rows), outcomes.list_costs(rows)
    names: dict[Chart, str] = {}
    for name in (score, "loss", "train_loss", "energy_j", metric):
        if name in rows and rows[name].notna().any():
            names[Chart(name, "round")] = f"{name.removesuffix('_j')}_by_round"
    for cost in costs:
        if cost in rows and (rows[cost] > 0).any():
            names[Chart(score, cost)] = f"{score}_by_{_AXIS_STEMS.get(cost, cost)}"
    if set(costs) & set(outcomes.ROUND_COSTS) and set(outcomes.ROUND_COSTS) <= set(rows):
        names[Chart(charts.BREAKDOWN)] = charts.BREAKDOWN
    if charts.has_roc(comparison):
        names[Chart(charts.ROC)] = charts.ROC
    for axis in [charts.resolve_x(comparison, x, metric)] if x else list_swept_keys(rows) or ["scheme"] * bool(y):
        names.setdefault(Chart(metric, axis), f"{metric}_by_{_AXIS_STEMS.get(axis, axis)}")
    return dict(zip(figures.build_file_stems(names.values()), names, strict=True))


def _format_omission_notes(comparison: Comparison) -> Iterator[str]:
    """Yield notes on the settings that legends omit, and on the runs that lack a cost."""
    rows, swept_keys = comparison.rows, list_swept_keys(comparison.rows)
    if omitted_keys := [key for key in get_varied_keys(rows)[1:] if key not in swept_keys]:
        yield f"The runs also differ in settings that legends may omit; see table.md: {join_names(omitted_keys)}."
    for cost in outcomes.list_costs(rows):
        if cost in outcomes.ROUND_COSTS and len(configs := rows.loc[rows[cost].isna(), "config"].unique()):
            yield f"Runs that did not record {cost} are excluded from its figures and means: {'; '.join(configs)}."


def _format_table_notes(rows: pd.DataFrame, table: pd.DataFrame, options: SummaryOptions) -> Iterator[str]:
    yield f"Scores are means over the last {options.last} rounds and the seeds, with 95% intervals over the seeds."
    target = f"{options.target:g}" + (f", held for {options.hold} evaluations" if options.hold > 1 else "")
    if "runs_at_target" in table and table["runs_at_target"].any():
        yield f"Costs are means over the runs that reached {target}."
    elif "runs_at_target" in table:
        best = rows[outcomes.get_primary_metric(rows)].max()
        yield f"No run reached the target {target}; the best round had {best:.4g}."
    if statuses := [f"{config} ({status})" for config, status in outcomes.format_status_labels(rows).items()]:
        yield f"Where a config has finished runs, its scores exclude the others: {'; '.join(statuses)}."
    if repeats := sorted(set(rows["folder"]) - set(outcomes.drop_repeated_runs(rows)["folder"])):
        yield f"Excluded, since they repeat another run's config and seed: {', '.join(repeats)}."
