"""Runs a search for each scheme, then evaluates each best trial on the test set with new seeds."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

import pandas as pd

from floa_flower.experiment import api
from floa_flower.experiment.analysis.figures import STYLES
from floa_flower.experiment.analysis.labels import Labels
from floa_flower.experiment.analysis.naming import Assignments, parse_labels
from floa_flower.experiment.analysis.outcomes import SummaryOptions
from floa_flower.experiment.analysis.runs import format_label
from floa_flower.experiment.config import object_registry
from floa_flower.experiment.config.compose import Job
from floa_flower.experiment.config.overrides import get_key, resolve_output_directory
from floa_flower.experiment.config.values import flatten, format_differences, get_label, get_short_name
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.runtime.device_count import resolve_devices
from floa_flower.experiment.runtime.jobs import build_validated_jobs, run_jobs
from floa_flower.experiment.runtime.pool import map_in_processes
from floa_flower.experiment.runtime.runner import open_local_federation
from floa_flower.experiment.storage import format2
from floa_flower.experiment.storage.checkpoint import Checkpoint
from floa_flower.experiment.storage.run_directory import create_timestamped_directory, lock_directory
from floa_flower.experiment.tuning.best_trial import BestTrial
from floa_flower.experiment.tuning.leaderboard import validate_output_directory, write_leaderboard
from floa_flower.experiment.tuning.search import FINAL_ROUNDS, Objective, Search
from floa_flower.experiment.tuning.space import Space, build_space, format_overrides, get_default_ratios, parse_ranges
from floa_flower.results.files import FORMAT_VERSION, open_atomic
from floa_flower.validation import require_choice, require_count, require_instance

_COSTS = {
    "symbols": "symbols",
    "seconds": "airtime_s",
    "joules": "energy_j",
    "latency": "latency_s",
    "total_energy": "total_energy_j",
}
_VALIDATION_FRACTION = 0.2
_MAX_TRIAL_COUNT, _MAX_SEED_COUNT = 100_000, 10_000
_UNSUPPORTED_KEYS = ("resume", "stop_at_accuracy", "hold")


def tune(
    *overrides: str,
    minimize: str | None = None,
    target: float = SummaryOptions.target,
    hold: int = 5,
    trials: int = 20,
    seeds: int = 3,
    search: Sequence[str] = (),
    label: Assignments = (),
    style: str = "screen",
    output_dir: str | Path | None = None,
    progress: bool = True,
    **objects: Any,
) -> pd.DataFrame:
    """Tune every scheme with the same number of trials and rank the results, as `floa-tune` does.

    Args:
        *overrides: As for `sweep`. Each combination gets a separate search, and an overridden key is not searched.
        minimize: The cost to minimize until `target` is held: the uplink's "symbols", "seconds" or "joules", or the
            whole round's "latency" or "total_energy". With None, the search maximizes the mean score of the last ten
            rounds.
        target: The accuracy, or R², to reach, in (0, 1].
        hold: The number of consecutive evaluations that must reach `target`.
        trials: The number of trials in each search.
        seeds: The number of new seeds with which each best trial is evaluated on the test set.
        search: Additional or replacement ranges, as "KEY=LOW:HIGH" or "KEY=A,B".
        label: The text for schemes, searches and columns in the figure and the LaTeX table, as for `report`.
        style: The figure's style, "screen" or "ieee".
        output_dir: By default a new directory in tuning/. The same call with the same directory resumes the search,
            and may add trials or seeds.
        progress: Whether to print each trial's result and show a progress bar.
        **objects: As for `sweep`. A scheme's parameters are searched only if it is given as a recipe.

    Returns:
        The leaderboard, with a row for each search, best first. `attrs["text"]` is the text that `floa-tune` prints.

    Raises:
        RunError: If an argument is invalid, or `output_dir` contains a different search or would be overwritten.
    """
    with api.open_study(overrides, output_dir, objects) as all_overrides:
        with wrap_errors("options"):
            require_choice("minimize", minimize, (None, *_COSTS))
            require_choice("style", style, STYLES)
            require_count("trials", trials, at_most=_MAX_TRIAL_COUNT)
            require_count("seeds", seeds, at_most=_MAX_SEED_COUNT)
            options = SummaryOptions(target, FINAL_ROUNDS, hold)
        objective = Objective(_COSTS.get(minimize or ""), target, hold)
        jobs = build_validated_jobs([override for override in all_overrides if get_key(override) != "output_dir"])
        ranges = parse_ranges([search] if isinstance(search, str) else search)
        _require_tunable(jobs, ranges)
        plans = [_build_search(job, objective, ranges, trials) for job in jobs]
        names = [*(get_label(job.config["scheme"]) for job in jobs), *(plan.name for plan in plans), "accuracy", "r2"]
        names += [f"{cost}{suffix}" for cost in _COSTS.values() for suffix in ("", "_to_target")]
        labels = Labels(parse_labels(label, names))
        configs = [job.config for job in jobs]
        directory = resolve_output_directory(all_overrides, configs) or create_timestamped_directory("tuning")
        validate_output_directory(directory)
        with lock_directory(directory):
            searches = [_attach_storage(plan, job, directory) for plan, job in zip(plans, jobs, strict=True)]
            if progress:
                print(f"Tuning in {directory}. To resume, repeat the command with this output_dir.", flush=True)
            list(map_in_processes(partial(Search.run, show_progress=progress), searches, configs))
            best_trials = [BestTrial(done, job, seeds, directory) for done, job in zip(searches, jobs, strict=True)]
            run_jobs([job for best in best_trials for job in best.jobs], progress)
            return write_leaderboard(best_trials, objective, options, directory, labels, style)


def _require_tunable(jobs: Sequence[Job], ranges: Space) -> None:
    for override in jobs[0].overrides:
        if (key := get_key(override)) in _UNSUPPORTED_KEYS:
            raise RunError(f"{override} cannot be set during tuning; use --target, --hold or --output-dir instead")
        if key == "seed" and key in jobs[0].swept:
            raise RunError("seed cannot be swept during tuning; set --seeds instead")
        if key in ranges:
            raise RunError(f"{key} is both fixed ({override}) and searched (--search {key}); remove one")
    for key in ranges:
        if key in (*_UNSUPPORTED_KEYS, "seed", "validation"):
            raise RunError(f"--search {key}: it defines how runs are evaluated, so it cannot be tuned; remove it")
        if not any(key in flatten(job.config) for job in jobs):
            raise RunError(f"--search {key}: none of these schemes has such a setting; give its full key")


def _build_search(job: Job, objective: Objective, ranges: Space, trial_count: int) -> Search:
    space, initial_values, shared = build_space(job, objective.cost, ranges)
    name = _format_name(get_label(job.config["scheme"]), object_registry.label_swept_values(job.swept, job.config))
    overrides = [*shared, *([] if job.config["validation"] else [f"validation={_VALIDATION_FRACTION}"])]
    for end in ("low", "high"):  # Reject a range with an invalid bound before any trial runs.
        if bounds := {key: getattr(space[key], end) for key in space if key in ranges and hasattr(space[key], end)}:
            build_validated_jobs([*overrides, *format_overrides(bounds)])
    return Search(name, overrides, space, initial_values, objective, trial_count)


def _format_name(scheme_name: str, swept: Mapping[str, Any]) -> str:
    return format_label({"scheme": scheme_name} | {key: value for key, value in swept.items() if key != "scheme"})


def _attach_storage(search: Search, job: Job, directory: Path) -> Search:
    """Return `search` with its database in `directory`. Raise RunError if that belongs to a different search."""
    scheme_name = get_short_name(job.config["scheme"]["_target_"])  # Stored searches are named by options, not labels.
    stem = f"{scheme_name}-{crc32(_format_name(scheme_name, job.swept).encode()):08x}"
    path = directory / "searches" / f"{stem}.json"
    stored = _read_search_metadata(path) if path.exists() or path.with_suffix(".db").exists() else {}
    search = replace(search, stored_config=stored)
    config = resolve_devices(search.compose(search.overrides))
    ranges = {key: repr(distribution) for key, distribution in search.space.items()}
    metadata = {**config, "goal": vars(search.objective) if search.objective.cost else {}, "range": ranges}
    fingerprints = stored.pop("fingerprints", {})
    if stored and (changes := format_differences(stored, json.loads(json.dumps(metadata)))):
        raise RunError(f"{directory} contains another search for {search.name} ({changes}); choose a new output_dir")
    with open_local_federation(config | {"workers": 1}) as (federation, _):
        federation.require_unchanged(fingerprints)
        start = federation.prepare(Checkpoint(config, []))
    path.parent.mkdir(exist_ok=True)
    with open_atomic(path) as file:
        json.dump({"format": FORMAT_VERSION, **metadata, "fingerprints": start.fingerprints}, file)
    ratios = get_default_ratios(search.space, config, federation.entry_count)
    search = replace(search, initial_values=ratios | search.initial_values, path=path.with_suffix(".db"))
    search.validate_database()
    return search


def _read_search_metadata(path: Path) -> dict[str, Any]:
    with wrap_errors(f"{path} is damaged or missing; restore it from a backup, or tune in a new output_dir"):
        metadata = json.loads(path.read_text(encoding="utf-8"))
        require_instance("its content", metadata, dict)
        if (version := metadata.pop("format", 2)) > FORMAT_VERSION:
            raise RunError(f"{path} has the format {version}: upgrade floa-flower to read it")
        for key in ("scheme", "goal", "range", "checksum" if version == 2 else "fingerprints"):
            require_instance(key, metadata.get(key), dict)
        if version == 2:
            metadata["fingerprints"] = format2.migrate_checksums(metadata.pop("checksum"))
            metadata = format2.pin_recipe_defaults(format2.migrate_config(metadata), metadata["fingerprints"])
        return metadata
