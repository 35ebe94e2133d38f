"""One figure for Python programs, which can draw on it before they save it."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from floa_flower.experiment.analysis import charts, figures, outcomes
from floa_flower.experiment.analysis.comparison import Comparison, build_comparison, read_comparison
from floa_flower.experiment.analysis.naming import Assignments
from floa_flower.experiment.analysis.outcomes import SummaryOptions
from floa_flower.experiment.analysis.runs import list_swept_keys
from floa_flower.experiment.analysis.selection import Conditions
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.validation import require_choice


def plot_results(
    *sources: str | Path | pd.DataFrame,
    x: str | None = None,
    y: str | None = None,
    where: Conditions = (),
    panels: str | None = None,
    label: Assignments = (),
    style: str = "screen",
    target: float = SummaryOptions.target,
    last: int = SummaryOptions.last,
    hold: int = SummaryOptions.hold,
    metric: Assignments = (),
) -> Figure:
    """Return one figure of a report or of error curves. No file is written.

    Args:
        *sources: Directories that are searched for runs at any depth, or one DataFrame from `run`, `sweep`,
            `read_runs` or `error_curves`.
        x: A swept key or any recorded column. Costs are cumulative. By default the round if `y` has a value in each
            round, and otherwise the first swept key.
        y: A metric, a cost such as "symbols_to_target", "roc" or "cost_breakdown". By default the accuracy or R², or
            "nmse" for error curves.
        where: The runs to show, as for `report`.
        panels: The swept key that gets a panel for each value, or "none". By default one key of a sweep of two.
        label: The text for schemes, settings and columns, as for `report`.
        style: "screen" or "ieee".
        target: The accuracy, or R², whose cost is reported, in (0, 1].
        last: The number of rounds that final scores average.
        hold: The number of consecutive evaluations that must reach `target`.
        metric: The columns that contain an app's scores, as for `report`. Only for directories.

    Returns:
        A matplotlib figure with one item in `axes` for each panel. Its `savefig` applies `style`, adds to the
        legend each line or area that was drawn with a `label`, and extends the y axis to new lines unless its limits
        were set.

    Raises:
        RunError: If an argument is invalid, or a run cannot be read.
    """
    with wrap_errors("options"):
        options = SummaryOptions(target, last, hold)
        require_choice("style", style, figures.STYLES)
    directories = [source for source in sources if isinstance(source, str | Path)]
    if sources and len(directories) == len(sources):
        comparison = read_comparison(directories, options, metric, label, where)
    elif len(sources) != 1 or not isinstance(sources[0], pd.DataFrame):
        types = [type(source).__name__ for source in sources]
        raise RunError(f"sources must be directories or one DataFrame, got {types}; read_runs joins several sweeps")
    elif metric:
        raise RunError(f"{metric=} applies only to directories, got a DataFrame; pass metric to read_runs instead")
    else:
        comparison = build_comparison(sources[0], options, label, where)
    return charts.build_chart(comparison, _resolve_chart(comparison, x, y), panels, style)


def _resolve_chart(comparison: Comparison, x: str | None, y: str | None) -> charts.Chart:
    if y in (charts.ROC, charts.BREAKDOWN):
        if x is not None:
            raise RunError(f"x={x} has no effect with y={y}, whose axes are fixed; omit x")
        if y == charts.ROC and not charts.has_roc(comparison):
            raise RunError("y=roc needs a roc.csv, and no run has one; use finished runs of a classification task")
        if y == charts.BREAKDOWN and not set(outcomes.ROUND_COSTS) <= set(comparison.rows):
            raise RunError(f"y={y} needs the columns latency_s and total_energy_j, which no run has; repeat the runs")
        return charts.Chart(y)
    y = charts.resolve_y(comparison, y)
    if x is None:
        is_by_round = comparison.has_rounds and y in comparison.rows
        x = "round" if is_by_round else [*list_swept_keys(comparison.rows), "scheme"][0]
    return charts.Chart(y, charts.resolve_x(comparison, x, y))
