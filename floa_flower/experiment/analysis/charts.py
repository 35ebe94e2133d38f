"""Selects the plot and the panels for a pair of axes."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from floa_flower.experiment.analysis import figures, outcomes, plots
from floa_flower.experiment.analysis.breakdown import plot_breakdown
from floa_flower.experiment.analysis.comparison import Comparison
from floa_flower.experiment.analysis.pivot import find_pivot_key
from floa_flower.experiment.analysis.runs import find_key, get_varied_keys, list_values
from floa_flower.experiment.config.values import get_short_name
from floa_flower.experiment.errors import RunError
from floa_flower.validation import format_suggestion

ROC, BREAKDOWN, NO_PANELS = "roc", "cost_breakdown", "none"
_MAX_PANEL_COUNT = 36


@dataclass(frozen=True)
class Chart:
    """The content of one figure. `y` may be ROC or BREAKDOWN, which have no `x`."""

    y: str
    x: str | None = None


def resolve_y(comparison: Comparison, y: str | None) -> str:
    """Return the metric `y`, or the primary metric if it is None. Raise RunError if the runs do not have it."""
    metrics = outcomes.list_metrics(comparison.finals)
    if y is not None and y not in metrics:
        raise RunError(f"y={y} is not one of these runs' metrics ({', '.join(metrics)}){format_suggestion(y, metrics)}")
    return y or outcomes.get_primary_metric(comparison.rows)


def resolve_x(comparison: Comparison, x: str, y: str) -> str:
    """Return the swept key or the column that `x` names. Raise RunError if there is none, or `y` has no such axis."""
    keys = get_varied_keys(comparison.rows)
    columns = list(dict.fromkeys([*outcomes.list_metrics(comparison.rows), *outcomes.list_metrics(comparison.finals)]))
    if x == "round" and y not in comparison.rows:
        raise RunError(f"x=round needs a y with a value in each round, got y={y}; set x to a swept key")
    if x in columns:
        return x
    if x in keys or sum(get_short_name(key) == get_short_name(x) for key in keys) == 1:
        return find_key(comparison.rows, x)
    raise RunError(
        f"x={x} was not swept: these runs differ in {', '.join(keys)}. Use one of those keys, or one of the columns "
        f"{', '.join(columns)}{format_suggestion(x, [*keys, *columns])}"
    )


def resolve_panel_key(comparison: Comparison, panels: str | None, x: str | None = None) -> str | None:
    """Return the key that gets a panel for each value, or None. The key on the x axis is not a candidate."""
    if panels is None:
        keys = get_varied_keys(comparison.rows)
        # Against a metric, a line of error curves joins the points of the first swept key.
        is_parametric = x is not None and x not in keys and not comparison.has_rounds
        return find_pivot_key(comparison.rows, keys[1:2] if is_parametric else [x] if x else [])
    if panels == NO_PANELS:
        return None
    key = find_key(comparison.rows, panels, "panels")
    if (value_count := comparison.rows[key].nunique()) > _MAX_PANEL_COUNT:
        raise RunError(f"panels={panels} has {value_count} values; select at most {_MAX_PANEL_COUNT} with where")
    return None if key == x else key


def has_roc(comparison: Comparison) -> bool:
    """Return True if a run has stored its ROC curve."""
    return comparison.has_rounds and any(Path(path, "roc.csv").exists() for path in comparison.finals["folder"])


def build_chart(comparison: Comparison, chart: Chart, panels: str | None, style: str) -> figures.StyledFigure:
    """Return the figure of `chart`, whose axes have been resolved."""
    rows, labels = comparison.rows, comparison.labels
    if chart.y == BREAKDOWN:
        bars: list[figures.Panel] = [partial(plot_breakdown, rows=rows, total=total) for total in outcomes.ROUND_COSTS]
        bar_count = rows["config"].nunique()
        return figures.build_figure(bars, columns=2, style=style, labels=labels, shares_axes=True, bar_count=bar_count)
    panel = _select_panel(comparison, chart)
    if (key := resolve_panel_key(comparison, panels, chart.x)) is None:
        return figures.build_figure([panel], style=style, labels=labels)
    values = list_values(rows, key)
    schemes = labels.format_schemes(rows["scheme"].unique())
    return figures.build_figure(
        [partial(_plot_facet, panel=panel, facet=(key, value)) for value in values],
        columns=2 if len(values) == 4 else min(len(values), 3),
        titles=[schemes[value] if key == "scheme" else labels.format_setting(key, value) for value in values],
        style=style,
        labels=labels,
        shares_axes=True,
    )


def _plot_facet(canvas: figures.Canvas, panel: figures.Panel, facet: tuple[str, object]) -> None:
    canvas.facet = facet
    panel(canvas)


def _select_panel(comparison: Comparison, chart: Chart) -> figures.Panel:
    rows, finals, statuses, x, y = comparison.rows, comparison.finals, comparison.status_labels, chart.x, chart.y
    if x is None:
        return partial(plots.plot_roc, rows=rows)
    if x in get_varied_keys(rows):
        return partial(plots.plot_by_setting, table=finals, key=x, metric=y, status_labels=statuses)
    if not (comparison.has_rounds and x in rows and y in rows):
        return partial(plots.plot_final_values, table=finals, column=x, metric=y, status_labels=statuses)
    if x == "round":
        return partial(plots.plot_by_round, rows=rows, metric=y)
    if x in outcomes.ADDITIVE_COLUMNS:
        return partial(plots.plot_by_cost, rows=rows, metric=y, cost=x)
    return partial(plots.plot_by_column, rows=rows, metric=y, column=x)
