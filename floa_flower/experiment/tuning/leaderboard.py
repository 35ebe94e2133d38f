"""Ranks the runs of the best trials, and writes the ranking as tables, a figure and text."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from floa_flower.experiment.analysis import figures, outcomes, plots, tables
from floa_flower.experiment.analysis.comparability import format_run_notes
from floa_flower.experiment.analysis.labels import Labels
from floa_flower.experiment.analysis.outcomes import COSTS, POWER_COLUMN, ROUND_COSTS, SummaryOptions, compute_outcomes
from floa_flower.experiment.analysis.runs import build_rows
from floa_flower.experiment.errors import wrap_errors
from floa_flower.experiment.storage.results import read_results
from floa_flower.experiment.tuning.best_trial import BestTrial
from floa_flower.experiment.tuning.search import Objective
from floa_flower.results.files import require_no_results

_FAILURE_COUNTS = ("failed", "diverged")
_FILE_NAMES = (*tables.list_files("leaderboard", "trials"), *figures.list_files("leaderboard"), "leaderboard.txt")


def validate_output_directory(directory: Path) -> None:
    """Raise RunError if the leaderboard would overwrite a file in `directory` that no earlier search wrote."""
    # A leaderboard is written only after the runs of its searches' best trials.
    if not any(any(directory.glob(f"winners/{path.stem}-trial-*")) for path in directory.glob("searches/*")):
        with wrap_errors("options"):
            require_no_results(directory, _FILE_NAMES)


def write_leaderboard(
    best_trials: Sequence[BestTrial],
    objective: Objective,
    options: SummaryOptions,
    directory: Path,
    labels: Labels,
    style: str,
) -> pd.DataFrame:
    """Write the leaderboard and the table of all trials to `directory`, and return the leaderboard."""
    named_runs, rows, trials = [], {}, []
    for best in best_trials:
        name, runs = best.search.name, [read_results(Path(job.config["output_dir"])) for job in best.jobs]
        named_runs += [(name, run) for run in runs]
        rows[name] = build_rows(runs).assign(config=name)
        trials += [{"config": name, **trial["values"], **trial} for trial in best.trials]
    all_rows, options = pd.concat(rows.values(), ignore_index=True), options.add_stopped_runs(named_runs)
    score = outcomes.get_primary_metric(all_rows)
    costs = list(dict.fromkeys([*outcomes.list_costs(all_rows), *filter(None, [objective.cost])]))
    entries = pd.DataFrame([_build_entry(best, rows[best.search.name], options, costs) for best in best_trials])
    names = _format_names(all_rows, labels)
    table = _rank_entries(outcomes.add_power_column(entries, named_runs), objective, score)
    tables.save_table(table, directory, "leaderboard", labels, names)
    tables.save_table(
        pd.DataFrame(trials).drop(columns=["values", "looks", "loss"]), directory, "trials", labels, names
    )
    ranked_runs = pd.concat([compute_outcomes(rows[name], options) for name in table["config"]], ignore_index=True)
    _draw_ranking(
        ranked_runs.assign(config=ranked_runs["config"].map(names)), objective, score, directory, labels, style
    )

    lines = [
        tables.format_markdown(table.drop(columns=["command", "at_edge"])),
        f"On the test set, with new seeds. The target {options.target:g} must hold for {options.hold} evaluations.",
        *(note for best in best_trials for note in _format_search_notes(best, objective)),
        *format_run_notes(named_runs, named_runs),
        "",
        *(f"  {command}" for command in table["command"]),
    ]
    table.attrs["text"] = "\n".join([*lines, f"\nResults: {directory}\n"])
    (directory / "leaderboard.txt").write_text(table.attrs["text"], encoding="utf-8")
    return table


def _format_names(rows: pd.DataFrame, labels: Labels) -> dict[str, str]:
    """Return the text of each search, whose name starts with that of its scheme."""
    schemes = labels.format_schemes(rows["scheme"].unique())
    names: dict[str, str] = {}
    for name, scheme in rows[["config", "scheme"]].drop_duplicates("config").itertuples(index=False):
        text = schemes[scheme] + name.removeprefix(scheme) if name.startswith(scheme) else name
        text = text if name == scheme else labels.texts.get(name, text)
        names[name] = f"{text} ({name})" if text in names.values() else text
    return names


def _build_entry(best: BestTrial, rows: pd.DataFrame, options: SummaryOptions, costs: Sequence[str]) -> dict[str, Any]:
    entry = outcomes.summarize(rows, options, costs).iloc[0].to_dict()
    if cost := best.search.objective.cost:
        values = compute_outcomes(rows, options)[f"{cost}_to_target"]
        entry[f"{cost}_to_target_ci95"] = outcomes.compute_ci95_half_width(values)
    return entry | {"runs": len(best.jobs), "at_edge": " ".join(best.boundary_keys), "command": best.command}


def _rank_entries(entries: pd.DataFrame, objective: Objective, score: str) -> pd.DataFrame:
    """Select the leaderboard's columns, and sort by runs at the target, cost, failures and then score."""
    costs = [f"{name}_to_target{suffix}" for name in ("rounds", *COSTS, *ROUND_COSTS) for suffix in ("", "_ci95")]
    counts, scores = (*_FAILURE_COUNTS, "silent_rounds"), (score, f"{score}_ci95", "runs_at_target")
    columns = ["config", "runs", *counts, *scores, *costs, POWER_COLUMN, "at_edge", "command"]
    table = entries.filter(columns).fillna(dict.fromkeys(counts, 0))
    ascending = {"runs_at_target": False, f"{objective.cost}_to_target": True} if objective.cost else {}
    ascending |= {name: True for name in _FAILURE_COUNTS if name in table} | {score: False}
    return table.sort_values(list(ascending), ascending=list(ascending.values()), ignore_index=True)


def _format_search_notes(best: BestTrial, objective: Objective) -> Iterator[str]:
    name = best.search.name
    if objective.cost and best.result["outcome"] != "reached":
        best_score = max(trial["score"] for trial in best.trials)
        yield f"{name}: no trial held {objective.target:g}; the best ended at {best_score:.4g}. Try more rounds."
    for key in best.boundary_keys:
        yield f"{name}: the best {key} is at the edge of its range; widen it with --search {key}=LOW:HIGH."


def _draw_ranking(
    runs: pd.DataFrame, objective: Objective, score: str, directory: Path, labels: Labels, style: str
) -> None:
    """Draw the minimized cost, if there is one, beside the final score."""
    panels = {"At the end": partial(plots.plot_ranking, runs=outcomes.select_comparable_runs(runs), metric=score)}
    if objective.cost:
        to_target = partial(plots.plot_ranking, runs=runs, metric=f"{objective.cost}_to_target")
        panels = {f"Until {objective.target:g} holds": to_target} | panels
    figures.draw_figure(
        directory / "leaderboard",
        list(panels.values()),
        columns=len(panels),
        titles=list(panels),
        style=style,
        labels=labels,
        bar_count=runs["config"].nunique(),
    )
