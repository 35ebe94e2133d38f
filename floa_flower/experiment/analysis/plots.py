"""Panels from the rows of `read_runs`. A line is the mean over seeds, and its band or bar the 95% interval."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from floa_flower.experiment.analysis import outcomes
from floa_flower.experiment.analysis.figures import Canvas, escape_math
from floa_flower.experiment.analysis.line_styles import LineStyle, get_scheme_styles
from floa_flower.experiment.analysis.runs import get_varied_keys, list_values
from floa_flower.experiment.analysis.tables import format_numbers
from floa_flower.experiment.storage.results import read_table

_MARKERS_PER_LINE, _MAX_BAND_COUNT, _MAX_TICK_COUNT = 7, 7, 8
_MAX_TICK_CHARACTERS = 32
_MIN_INTERVAL_SAMPLES = 3  # The interval of two seeds is 13 times their range, and would cover the plot.


def plot_by_round(canvas: Canvas, rows: pd.DataFrame, metric: str) -> None:
    """Plot `metric` against the round number."""
    _plot_curves(canvas, rows, "round", metric)
    canvas.axes.set(xlabel=canvas.format_title("round"), ylabel=canvas.format_title(metric))
    if metric in outcomes.ADDITIVE_COLUMNS:
        canvas.axes.set_ylabel(escape_math(canvas.labels.format_qualified_title(metric, "per round")))
    canvas.axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))


def plot_by_cost(canvas: Canvas, rows: pd.DataFrame, metric: str, cost: str) -> None:
    """Plot `metric` against the cumulative `cost`. Runs that did not record `cost` are omitted.

    A config at zero cost, such as `ideal`, is a horizontal line at the last point of its curve.
    """
    rows = rows.assign(cumulative_cost=rows.groupby("folder")[cost].cumsum())
    rows = rows[rows.groupby("folder")["cumulative_cost"].transform("count") > 0]
    _plot_curves(canvas, rows, "cumulative_cost", metric, is_cost=True)
    canvas.axes.set(xlabel=canvas.format_title(cost), ylabel=canvas.format_title(metric))
    totals = rows.groupby("folder")["cumulative_cost"].max()
    _set_cost_scale(canvas.axes, totals[totals > 0])


def plot_by_column(canvas: Canvas, rows: pd.DataFrame, metric: str, column: str) -> None:
    """Plot each round's `metric` against its `column`. The points are joined only if `column` is monotonic."""
    _plot_curves(canvas, rows, column, metric)
    canvas.axes.set(xlabel=canvas.format_title(column), ylabel=canvas.format_title(metric))
    _set_wide_range_scale(canvas.axes, rows[column], column)


def plot_final_values(
    canvas: Canvas, table: pd.DataFrame, column: str, metric: str, status_labels: Mapping[str, str]
) -> None:
    """Plot the mean of `metric` against that of `column`, with a point for each config and a line for each scheme.

    If `column` is a cost, a scheme at zero cost is a horizontal line.
    """
    is_cost = column.removesuffix("_to_target").removeprefix("total_") in outcomes.ADDITIVE_COLUMNS
    keys = get_varied_keys(table)
    if "folder" not in table:  # Error curves join the points of their first swept key.
        keys = keys[:1] + keys[2:]
    for group, style in canvas.iter_series(table, keys, status_labels):
        if is_cost and (group[column] == 0).all():
            _draw_reference_line(canvas.axes, group[metric].mean(), style)
            continue
        points = _compute_final_points(group, group["config"], metric)
        points = points.set_index(group.groupby("config")[column].mean()).sort_index()
        style |= _to_point_style(style) if len(points) == 1 else {}
        canvas.axes.errorbar(points.index, points["mean"], points["half_width"], capsize=2, elinewidth=0.6, **style)
    canvas.axes.set(xlabel=canvas.format_title(column), ylabel=canvas.format_title(metric))
    _set_wide_range_scale(canvas.axes, table[column][table[column] > 0] if is_cost else table[column], column)
    _set_y_range(canvas.axes, table[metric], metric)


def plot_by_setting(
    canvas: Canvas, table: pd.DataFrame, key: str, metric: str, status_labels: Mapping[str, str] | None = None
) -> None:
    """Plot `metric` against `key`, from a row for each run or trial. A config without `key` is a horizontal line."""
    axes, values = canvas.axes, list_values(table, key)
    is_numeric = not any(isinstance(value, str | bool | np.bool_) for value in values)
    positions = {value: value if is_numeric else index for index, value in enumerate(values)}
    other_keys = [name for name in get_varied_keys(table) if name != key]
    series = list(canvas.iter_series(table, other_keys, status_labels or {}))
    for group, style in series:
        if group[key].isna().all():
            _draw_reference_line(axes, group[metric].mean(), style)
            continue
        points = _compute_final_points(group, group[key].map(positions), metric)
        if key == "scheme":
            _draw_scheme_points(canvas, points, values, style, is_joined=len(series) > 1)
        else:
            style |= {"marker": "x"} if style["marker"] == "none" and len(points) == 1 else {}
            axes.errorbar(points.index, points["mean"], points["half_width"], capsize=2, elinewidth=0.6, **style)
    if not is_numeric:
        schemes = canvas.labels.format_schemes(values) if key == "scheme" else {}
        texts = [escape_math(schemes.get(value) or canvas.labels.format_value(value)) for value in values]
        is_crowded = max(map(len, texts)) * len(texts) > _MAX_TICK_CHARACTERS
        rotation: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        axes.set_xticks(range(len(values)), texts, **rotation)
        axes.set_xlim(-0.5, len(values) - 0.5)
    elif values and min(values) > 0 and max(values) >= 30 * min(values) and not key.endswith(("_db", "_dbm")):
        axes.set_xscale("log")
    elif 1 < len(values) <= _MAX_TICK_COUNT and min(np.diff(values)) >= np.ptp(values) / 10:
        axes.set_xticks(values)
    axes.set(xlabel=canvas.format_title(key), ylabel=canvas.format_title(metric))
    _set_y_range(axes, table[metric], metric)


def plot_ranking(canvas: Canvas, runs: pd.DataFrame, metric: str) -> None:
    """Plot the configs of `runs` from top to bottom, each with a marker for every run and its mean as text."""
    axes, by_config = canvas.axes, runs.groupby("config", sort=False)
    styles, means = get_scheme_styles(runs["scheme"]), format_numbers(by_config[metric].mean())
    for index, (_, group) in enumerate(by_config):
        values = group[metric]
        axes.plot(values, [index] * len(values), **_to_point_style(styles[group["scheme"].iloc[0]]))
        text = means[index] if values.count() else "never"
        text += f" ({values.count()} of {len(values)})" if 0 < values.count() < len(values) else ""
        axes.text(1.02, index, text, transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(range(len(by_config)), [escape_math(str(name)) for name, _ in by_config])
    title = canvas.format_title(metric if metric in canvas.labels.texts else metric.removesuffix("_to_target"))
    axes.set(xlabel=title, ylim=(len(by_config) - 0.5, -0.5))
    if metric.endswith("_to_target"):
        _set_cost_scale(axes, runs.loc[runs[metric] > 0, metric])  # The costs of `ideal` are zero.


def plot_roc(canvas: Canvas, rows: pd.DataFrame) -> None:
    """Plot each config's mean ROC curve, from the roc.csv files of its runs."""
    runs = outcomes.select_comparable_runs(outcomes.drop_repeated_runs(rows)).drop_duplicates("folder")
    axes, series = canvas.axes, canvas.iter_series(runs, get_varied_keys(rows), outcomes.format_status_labels(rows))
    for index, (group, style) in enumerate(series):
        if paths := [path for directory in group["folder"] if (path := Path(directory, "roc.csv")).exists()]:
            rates = pd.concat(map(read_table, paths)).groupby("false_positive_rate")["true_positive_rate"]
            _draw_line(axes, _compute_points(rates), style, index)
    axes.set(xlabel="False positive rate", ylabel="True positive rate", xscale="log", xlim=(1e-3, 1), ylim=(0, 1.02))


def _plot_curves(canvas: Canvas, rows: pd.DataFrame, x_column: str, metric: str, is_cost: bool = False) -> None:
    """Plot each config's mean over the rounds that all of its runs have."""
    shown = outcomes.select_comparable_runs(outcomes.drop_repeated_runs(rows))
    shown = shown[shown.groupby("config")[metric].transform("count") > 0]
    if shown.empty:
        return
    series = list(canvas.iter_series(shown, get_varied_keys(rows), outcomes.format_status_labels(rows)))
    for index, (group, style) in enumerate(series):
        shared = group[group["round"] <= group.groupby("folder")["round"].max().min()].dropna(subset=[metric, x_column])
        rounds = shared.groupby(shared["round"].to_numpy())
        points = _compute_points(rounds[metric], len(series) <= _MAX_BAND_COUNT).set_index(rounds[x_column].mean())
        if is_cost and len(points) and not group[x_column].any():
            _draw_reference_line(canvas.axes, points["mean"].iloc[-1], style)
        elif points.index.is_monotonic_increasing or points.index.is_monotonic_decreasing:
            _draw_line(canvas.axes, points[points.index > 0] if is_cost else points, style, index)
        else:
            style |= _to_point_style(style)
            canvas.axes.plot(points.index, points["mean"], **style)
    _set_y_range(canvas.axes, shown[metric], metric)


def _to_point_style(style: LineStyle) -> LineStyle:
    return style | {"linestyle": "none", "marker": "x" if style["marker"] == "none" else style["marker"]}


def _draw_reference_line(axes: Axes, value: float, style: LineStyle) -> None:
    """Draw a horizontal line, and remove the marker from `style`, which the legend shows."""
    style["marker"] = "none"
    axes.axhline(value, **style)


def _draw_scheme_points(
    canvas: Canvas, points: pd.DataFrame, schemes: list[str], style: LineStyle, is_joined: bool
) -> None:
    """Draw each point in the style of the scheme that its index selects. A grey line shows the series' dashes."""
    styles = get_scheme_styles(map(canvas.labels.get_original_name, schemes))
    if is_joined:
        style |= {"color": "#777777", "marker": "none"}
        canvas.axes.plot(points.index, points["mean"], **style)
    for index, mean, half_width in points.itertuples():
        point_style = _to_point_style(styles[canvas.labels.get_original_name(schemes[int(index)])])
        canvas.axes.errorbar([index], [mean], [half_width], capsize=2, elinewidth=0.6, **point_style)


def _compute_final_points(table: pd.DataFrame, groups: pd.Series, metric: str) -> pd.DataFrame:
    """Return the points of `metric`, with the table's own intervals if its rows are already means."""
    points = _compute_points(table.groupby(groups)[metric])
    if f"{metric}_ci95" in table and "folder" not in table:
        points["half_width"] = table.groupby(groups)[f"{metric}_ci95"].mean()
    return points


def _set_wide_range_scale(axes: Axes, values: pd.Series, column: str) -> None:
    """Make the x axis logarithmic if `values` are positive, are not in decibels, and span a factor of 30."""
    positive = values[values > 1e-10 * values.max()]  # Smaller values are the rounding error of an exact mean.
    if values.min() > 0 and positive.max() >= 30 * positive.min() and not column.endswith(("_db", "_dbm")):
        axes.set(xscale="log", xlim=(positive.min() / 1.5, positive.max() * 1.5))


def _draw_line(axes: Axes, points: pd.DataFrame, style: LineStyle, index: int) -> None:
    """Draw a line and its band. The markers are offset by `index`, so that overlapping lines stay visible."""
    step = 1 / _MARKERS_PER_LINE
    marker_spacing = (step * (index * 0.382 % 1), step) if len(points) > 2 * _MARKERS_PER_LINE else None
    axes.plot(points.index, points["mean"], markevery=marker_spacing, **style)
    low, high = points["mean"] - points["half_width"], points["mean"] + points["half_width"]
    if low.notna().any():
        axes.fill_between(points.index, low, high, color=style["color"], alpha=0.12, lw=0)


def _compute_points(grouped: pd.api.typing.SeriesGroupBy, has_intervals: bool = True) -> pd.DataFrame:
    """Return each group's `mean`, and the `half_width` of its interval or NaN where none is drawn."""
    is_drawn = (grouped.count() >= _MIN_INTERVAL_SAMPLES) & has_intervals
    half_widths = outcomes.compute_ci95_half_width(grouped).where(is_drawn)
    return pd.DataFrame({"mean": grouped.mean(), "half_width": half_widths})


def _set_cost_scale(axes: Axes, costs: pd.Series) -> None:
    """Make the x axis logarithmic if the positive `costs` span more than a factor of 5."""
    if costs.max() > 5 * costs.min():
        axes.set_xscale("log", nonpositive="mask")


def _set_y_range(axes: Axes, values: pd.Series, metric: str) -> None:
    """Fit the y axis to `values` and not to the intervals, since one wide interval would flatten every line."""
    values = values[np.isfinite(values.astype(float))]
    if values.empty or values.min() == values.max():
        return
    positive = values[values > 1e-10 * values.max()]  # Smaller values are the rounding error of an exact mean.
    if metric not in ("accuracy", "r2", "f1") and values.min() >= 0 and positive.max() > 15 * positive.min():
        axes.set(yscale="log", ylim=(positive.min() / 1.5, positive.max() * 1.5))
    else:
        low = max(values.min(), -1) if metric == "r2" and values.max() > -1 else values.min()
        margin = 0.06 * (values.max() - low)
        axes.set_ylim(low - margin, values.max() + margin)
