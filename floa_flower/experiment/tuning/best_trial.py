"""A search's best trial, and the runs that evaluate it on the test set."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from floa_flower.experiment.config.compose import Job
from floa_flower.experiment.config.object_registry import GROUPS, OPTION_PREFIX
from floa_flower.experiment.config.overrides import get_key
from floa_flower.experiment.config.pinned import format_pinned_overrides
from floa_flower.experiment.tuning.search import Search
from floa_flower.experiment.tuning.space import find_boundary_keys, format_overrides


class BestTrial:
    """The trial of `search` with the lowest loss.

    Attributes:
        trials: The results of all trials of the search.
        result: The result of the best trial.
        boundary_keys: The keys whose best value is near an end of its range.
        jobs: A run on the test set for each new seed.
        command: The command that repeats those runs.
    """

    def __init__(self, search: Search, job: Job, seed_count: int, directory: Path) -> None:
        self.search, self.trials = search, search.load_trials()
        self.result = min(self.trials, key=lambda trial: trial["loss"])
        self.boundary_keys = find_boundary_keys(search.space, self.result["values"])
        overrides = [text for text in search.overrides if get_key(text) not in ("validation", "seed", "workers")]
        overrides += format_overrides(self.result["values"])
        seeds, keys = range(job.config["seed"] + 1, job.config["seed"] + 1 + seed_count), set(map(get_key, overrides))
        pinned = [text for text in format_pinned_overrides(search.stored_config) if get_key(text) not in keys]
        self.command = _format_command([*overrides, *pinned, f"seed={','.join(map(str, seeds))}"])
        # The name includes the trial number, since a resumed search may find a better trial.
        trial_directory = directory / "winners" / f"{search.path.stem}-trial-{self.result['trial']}"
        self.jobs = []
        for seed in seeds:
            run_overrides = [*overrides, f"seed={seed}"]
            runtime = {"output_dir": str(trial_directory / f"seed-{seed}"), "workers": job.config["workers"]}
            self.jobs.append(Job(search.compose(run_overrides) | runtime, run_overrides, {"winner": search.name}))


def _format_command(overrides: Sequence[str]) -> str:
    """Format a shell command, or a call of `sweep` if an override refers to a Python object."""
    objects = [override for override in overrides if f"={OPTION_PREFIX}" in override and get_key(override) in GROUPS]
    if not objects:
        return shlex.join(["floa", "-m", *overrides])
    literals = [repr(override) for override in overrides if override not in objects]
    return f"sweep({', '.join(literals + [override.replace(OPTION_PREFIX, '', 1) for override in objects])})"
