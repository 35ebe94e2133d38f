"""Aggregation of rounds into a row for each run, and of runs into a row for each config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from floa_flower.experiment.analysis.runs import get_varied_keys, sort_by_keys
from floa_flower.experiment.storage.results import UNFINISHED, NamedRuns
from floa_flower.experiment.targets import find_held_index
from floa_flower.results.files import DIVERGED, FAILED, FINISHED
from floa_flower.validation import require_count, require_number

COSTS = ("symbols", "airtime_s", "energy_j")
# The costs of a whole round, each with the columns that it sums. The last is the uplink's. Older runs lack them.
ROUND_COSTS = {
    "latency_s": ("downlink_s", "computing_s", "pilot_s", "airtime_s"),
    "total_energy_j": ("downlink_j", "computing_j", "pilot_j", "energy_j"),
}
# The columns that an x axis accumulates over the rounds.
ADDITIVE_COLUMNS = (
    *("symbols", "side_symbols", "side_information", "seconds", *ROUND_COSTS),
    *(column for columns in ROUND_COSTS.values() for column in columns),
)
POWER_COLUMN = "max_device_power_mw"
# Each score that can have a target, with the secondary metrics that a table shows beside it.
_SCORES = {"accuracy": ("train_loss", "f1", "roc_auc"), "r2": ("train_loss", "rmse", "mae")}


@dataclass(frozen=True)
class SummaryOptions:
    """How final scores and costs are computed.

    Attributes:
        target: The accuracy or R² whose cost is reported.
        last: The number of rounds that a final score averages.
        hold: The number of consecutive evaluations that must reach `target`. Costs count up to the first of them.
        stop_holds: For the directory of each run that ended by `stop_at_accuracy`, the number of final evaluations
            that replace its `last` rounds.
    """

    target: float = 0.9
    last: int = 10
    hold: int = 1
    stop_holds: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_number("target", self.target, above=0, at_most=1)
        require_count("last", self.last)
        require_count("hold", self.hold)

    def add_stopped_runs(self, runs: NamedRuns) -> SummaryOptions:
        """Return a copy with the `stop_holds` of `runs`."""
        return replace(self, stop_holds={str(run.path): run.stop_hold for _, run in runs if run.stop_hold})


def get_primary_metric(rows: pd.DataFrame) -> str:
    """Return the name of the metric by which the runs in `rows` are ranked."""
    names = (*_SCORES, "loss", "train_loss")
    return next((name for name in names if name in rows and rows[name].notna().any()), "nmse")


def list_metrics(table: pd.DataFrame) -> list[str]:
    """Return the columns of `table` that follow those which identify a run or a point."""
    columns = list(table.columns)
    return columns[columns.index("folder" if "folder" in columns else "seed") + 1 :]


def list_costs(rows: pd.DataFrame) -> list[str]:
    """Return the uplink's costs, and each cost of the whole round that differs from the uplink's in some row."""
    costs = list(COSTS)
    for total, (*_, uplink) in ROUND_COSTS.items():
        if total in rows and ((rows[total] - rows[uplink]).abs() > 1e-9 * rows[uplink]).any():
            costs.append(total)
    return costs


def compute_ci95_half_width(values: pd.Series | pd.api.typing.SeriesGroupBy) -> Any:
    """Return the half-width of Student's 95% interval of the mean, or of each group's mean. It is NaN for one value."""
    return stdtrit(values.count() - 1, 0.975) * values.sem()


def drop_repeated_runs(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep only the longest run of each config and seed."""
    lengths = rows.groupby(["config", "seed", "folder"], sort=False).size().rename("rounds").reset_index()
    kept = lengths.loc[lengths.groupby(["config", "seed"])["rounds"].idxmax(), "folder"]
    return rows[rows["folder"].isin(kept)]


def select_comparable_runs(table: pd.DataFrame) -> pd.DataFrame:
    """Select each config's finished runs; if it has none, its unfinished runs; and otherwise all of its runs."""
    rank = table["status"].map({FINISHED: 0, UNFINISHED: 1, DIVERGED: 2, FAILED: 2})
    return table[rank == rank.groupby(table["config"]).transform("min")]


def compute_outcomes(rows: pd.DataFrame, options: SummaryOptions) -> pd.DataFrame:
    """Return a row for each run: the final value of each metric, the total costs, and the costs to the target.

    A cost's sum over the run has the prefix `total_`, and that of `energy_j` is also `total_uplink_energy_j`. If the
    runs record `total_energy_j`, that column is the sum of their whole rounds' energy.
    """
    cost_columns = [*COSTS, *(name for name in ROUND_COSTS if name in rows)]
    score, metrics_start, outcomes = get_primary_metric(rows), list(rows.columns).index("folder") + 1, []
    metrics = rows.iloc[:, metrics_start:].select_dtypes("number").columns.drop("round")
    for directory, run in drop_repeated_runs(rows).groupby("folder", sort=False):
        costs, scores = run.reindex(columns=cost_columns).cumsum().assign(rounds=run["round"]), run[score].dropna()
        index = find_held_index(scores.tolist(), options.target, options.hold) if score in _SCORES else None
        to_target = costs.iloc[0] * np.nan if index is None else costs.loc[scores.index[index]]
        stop_hold = options.stop_holds.get(str(directory))
        window = run.loc[run["accuracy"].dropna().index[-stop_hold:][0] :] if stop_hold else run.tail(options.last)
        final = window[metrics].mean().fillna(run[metrics].ffill().iloc[-1])
        if "epsilon" in final:  # It is what the run has spent so far.
            final["epsilon"] = run["epsilon"].ffill().iloc[-1]
        totals = {"rounds_done": len(run), **costs.iloc[-1].drop("rounds").add_prefix("total_")}
        totals["total_uplink_energy_j"] = totals["total_energy_j"]
        totals["total_energy_j"] = totals.pop("total_total_energy_j", totals["total_energy_j"])
        totals["silent_rounds"] = (run["active_devices"] == 0).sum() if "active_devices" in run else 0
        outcomes.append({**run.iloc[0, :metrics_start], **final, **totals, **to_target.add_suffix("_to_target")})
    return sort_by_keys(pd.DataFrame(outcomes), get_varied_keys(rows))


def summarize(rows: pd.DataFrame, options: SummaryOptions, costs: Sequence[str] = ()) -> pd.DataFrame:
    """Return a row for each config. Scores average its comparable runs, and costs all runs that reached the target.

    By default, `costs` are those of `list_costs`.
    """
    runs, score = compute_outcomes(rows, options), get_primary_metric(rows)
    grouped, scored = runs.groupby("config", sort=False), select_comparable_runs(runs).groupby("config", sort=False)
    table = scored["rounds_done"].agg(runs="size", rounds="max").reindex(runs["config"].unique())
    for status in (UNFINISHED, DIVERGED, FAILED):
        if (has_status := runs["status"] == status).any():
            table[status] = has_status.groupby(runs["config"]).sum()
    if runs["silent_rounds"].any():
        table["silent_rounds"] = grouped["silent_rounds"].mean()
    statistics = {"": "mean", "_ci95": compute_ci95_half_width, "_min": "min", "_max": "max"}
    table = table.assign(**{score + suffix: scored[score].agg(function) for suffix, function in statistics.items()})
    table = table.assign(**{name: scored[name].mean() for name in _SCORES.get(score, ()) if name in runs})
    if "epsilon" in runs:
        table["epsilon"] = grouped["epsilon"].max()
    if score in _SCORES:
        table["runs_at_target"] = grouped["rounds_to_target"].count()
        columns = [f"{name}_to_target" for name in ("rounds", *(costs or list_costs(rows)))]
        table = table.join(grouped[[column for column in columns if column in runs]].mean())
    return table.rename_axis("config").reset_index()


def add_power_column(table: pd.DataFrame, runs: NamedRuns) -> pd.DataFrame:
    """Add the highest measured device power of each config's `runs` to `table`, if any run recorded one."""
    powers = pd.Series([run.max_device_power_mw for _, run in runs], [config for config, _ in runs], dtype=float)
    if powers.isna().all():
        return table
    return table.assign(**{POWER_COLUMN: table["config"].map(powers.groupby(level=0).max())})


def format_status_labels(rows: pd.DataFrame) -> dict[str, str]:
    """Return a label such as "1 of 3 diverged" for each config that has runs which did not finish."""
    labels = {}
    for config, statuses in drop_repeated_runs(rows).drop_duplicates("folder").groupby("config")["status"]:
        if len(counts := statuses[statuses != FINISHED].value_counts()):
            labels[str(config)] = ", ".join(f"{count} of {len(statuses)} {status}" for status, count in counts.items())
    return labels
