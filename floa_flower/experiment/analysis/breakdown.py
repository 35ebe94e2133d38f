"""Stacked bars of each phase's share of a round's time or energy."""

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from floa_flower.experiment.analysis import outcomes
from floa_flower.experiment.analysis.figures import Canvas, escape_math
from floa_flower.experiment.analysis.runs import get_varied_keys, sort_by_keys
from floa_flower.experiment.analysis.tables import format_numbers

# In the order of `outcomes.ROUND_COSTS`. Their lightness differs, so that they remain distinct in greyscale.
_PHASE_COLOURS = {"Downlink": "#004488", "Computing": "#DDAA33", "Pilots": "#BB5566", "Uplink": "#D5DDE5"}


def plot_breakdown(canvas: Canvas, rows: pd.DataFrame, total: str) -> None:
    """Plot a bar for each config that has costs, with the mean of `total` per round as text."""
    axes, keys, phases = canvas.axes, get_varied_keys(rows), list(outcomes.ROUND_COSTS[total])
    shown = outcomes.select_comparable_runs(outcomes.drop_repeated_runs(rows))
    shown = sort_by_keys(shown[shown[total].notna()], keys)
    shown = shown[(shown.filter(list(outcomes.ROUND_COSTS)) > 0).any(axis=1).groupby(shown["config"]).transform("any")]
    means = shown.reindex(columns=[total, *phases]).groupby(shown["config"], sort=False).mean().fillna(0)
    positions, starts = np.arange(len(means)), np.zeros(len(means))
    for column, (name, colour) in zip(phases, _PHASE_COLOURS.items(), strict=True):
        shares = (means[column] / means[total]).fillna(0).to_numpy()
        axes.barh(positions, shares, left=starts, height=0.7, color=colour)
        canvas.legend[name] = {"color": colour, "linewidth": 6, "solid_capstyle": "butt"}
        starts = starts + shares
    unit, quantity = ("s", "latency") if total == "latency_s" else ("J", "total energy")
    for position, text in enumerate(format_numbers(means[total])):
        axes.text(1.02, position, f"{text} {unit}", transform=axes.get_yaxis_transform(), va="center")
    names = canvas.labels.format_series(shown.drop_duplicates("config"), keys)["name"]
    axes.set_yticks(positions, list(map(escape_math, names)))
    title = canvas.labels.get_custom_title(total) or f"a round's {quantity}"
    axes.set(xlabel=escape_math(f"Share of {title}"), xlim=(0, 1), ylim=(max(len(means), 1) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(visible=False, axis="y")
