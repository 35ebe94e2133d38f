"""A run's progress text, final summary and overview figure. Importing this loads neither pandas nor matplotlib."""

from collections.abc import Mapping
from functools import partial
from importlib import import_module

from floa_flower.experiment.config.values import get_label
from floa_flower.experiment.storage.run_directory import PLOT_FILE, RunDirectory
from floa_flower.rounds.privacy import PRIVACY_NOTICE


def format_scores(row: Mapping[str, float]) -> str:
    """Format a round's scores, or return "" if it was not evaluated."""
    return ", ".join(f"{name} {row[name]:.4g}" for name in ("accuracy", "r2", "loss") if name in row)


def format_run_summary(directory: RunDirectory) -> str:
    """Format the final scores, the total costs, and the directory."""
    state = directory.state
    last, name = state.rows[-1], get_label(state.config["scheme"])
    totals = (sum(row[key] for row in state.rows) for key in ("symbols", "airtime_s", "energy_j", "seconds"))
    if state.diverged:
        outcome = (
            f"{name} diverged in round {last['round']}; its rows are kept. "
            "Either training.learning_rate or the radio's error is too large."
        )
    else:
        outcome = f"{name}: {format_scores(last)} after {last['round']} rounds"
    costs = "{:.4g} symbols, {:.4g} s on the air and {:.4g} J, simulated in {:.1f} s".format(*totals)
    if silent_rounds := sum(row.get("active_devices") == 0 for row in state.rows):
        costs += f"; {silent_rounds} of {len(state.rows)} rounds were silent"
    if state.config["privacy"]:
        costs += f"\nThe highest epsilon is {last['epsilon']:.4g}. This {PRIVACY_NOTICE}."
    return f"{outcome}\n{costs}\nResults: {directory.path}"


def load_plotting() -> None:
    """Import pandas and matplotlib, so that forked workers inherit them."""
    import_module("floa_flower.experiment.analysis.plots")


def draw_overview(directory: RunDirectory) -> None:
    """Draw the run's primary metric and loss by round into its directory."""
    from floa_flower.experiment.analysis import figures, outcomes, plots, runs
    from floa_flower.experiment.storage.results import read_results

    rows = runs.build_rows([read_results(directory.path)])
    score = outcomes.get_primary_metric(rows)
    panels: list[figures.Panel] = [partial(plots.plot_by_round, rows=rows, metric=name) for name in (score, "loss")]
    figures.draw_figure((directory.path / PLOT_FILE).with_suffix(""), panels, columns=2, formats=["png"])
