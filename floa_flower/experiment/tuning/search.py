"""One scheme's search. Each trial is scored on the validation split, and is stored as soon as it ends."""

import math
import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.samplers import TPESampler
from optuna.trial import TrialState

from floa_flower.experiment.config.compose import compose_config
from floa_flower.experiment.config.pinned import inherit_pinned
from floa_flower.experiment.config.values import Config
from floa_flower.experiment.errors import wrap_errors
from floa_flower.experiment.runtime.device_count import resolve_devices
from floa_flower.experiment.runtime.runner import open_local_federation
from floa_flower.experiment.storage.checkpoint import Checkpoint
from floa_flower.experiment.targets import find_held_index
from floa_flower.experiment.tuning.space import Space, format_overrides

# A trial's `outcome`, `cost`, `rounds`, `score` and `looks`, its best score at each pruning check. Optuna stores these.
type TrialResult = dict[str, Any]
_RANDOM_TRIAL_COUNT = 5
_PRUNING_CHECK_COUNT = 8  # Approximate, for each trial.
FINAL_ROUNDS = 10


@dataclass(frozen=True)
class Objective:
    """Minimize the metric `cost` until `hold` evaluations reach `target`; with no `cost`, maximize the final score."""

    cost: str | None
    target: float
    hold: int


@dataclass(frozen=True, eq=False)
class Search:
    """The search for one scheme, stored in the SQLite database `path`. All trials share `overrides`."""

    name: str
    overrides: list[str]
    space: Space
    initial_values: dict[str, Any]
    objective: Objective
    trial_count: int
    path: Path = Path()
    stored_config: Config = field(default_factory=dict)

    def compose(self, overrides: list[str]) -> Config:
        """Compose the config of a trial or a final run, with the settings that a stored search has pinned."""
        return inherit_pinned(compose_config(overrides), self.stored_config, overrides)

    def run(self, cores: int, show_progress: bool) -> None:
        """Run the remaining trials. An interrupted trial is repeated with the same values."""
        with self._open_study() as study:
            while len(completed := _get_completed_trials(study)) < (self.trial_count if self.space else 1):
                number, values = self._start_trial(study, len(completed))
                result = self._run_trial(values, completed, cores)
                study.set_user_attr(str(number), result)
                study.tell(number, self._compute_loss(result))
                if show_progress:
                    outcome = f"{self._format_outcome(result)} with {' '.join(format_overrides(values))}"
                    print(f"{self.name} {len(completed) + 1}/{self.trial_count}: {outcome}", flush=True)

    def load_trials(self) -> list[TrialResult]:
        """Return the result of each completed trial, with its `trial` number, `values` and `loss`."""
        with self._open_study() as study:
            return _get_completed_trials(study)[: self.trial_count]  # An earlier call may have run more.

    def validate_database(self) -> None:
        """Raise RunError if the search's database exists and its trials cannot be read."""
        if self.path.exists():
            with wrap_errors(f"{self.path} is damaged; restore it from a backup, or tune in a new output_dir"):
                with closing(sqlite3.connect(self.path)) as connection:
                    (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
                if verdict != "ok":
                    raise ValueError(verdict)
                self.load_trials()

    def _start_trial(self, study: optuna.Study, completed_count: int) -> tuple[int, dict[str, Any]]:
        """Return the number and values of an interrupted trial, or else of a new one."""
        for running in study.get_trials(states=[TrialState.RUNNING]):
            if running.params.keys() == self.space.keys():
                return running.number, running.params
            study.tell(running.number, state=TrialState.FAIL)  # Interrupted while its values were being sampled.
        if not completed_count and not study.get_trials(states=[TrialState.WAITING]):
            study.enqueue_trial(self.initial_values)
        # With a seed for each trial, a resumed search equals an uninterrupted one.
        study.sampler = TPESampler(n_startup_trials=_RANDOM_TRIAL_COUNT, multivariate=True, seed=completed_count)
        trial = study.ask(self.space)
        return trial.number, trial.params

    def _run_trial(self, values: dict[str, Any], completed: list[TrialResult], cores: int) -> TrialResult:
        """Train until the last round, or until the trial holds the target, diverges or is pruned."""
        config = resolve_devices(self.compose([*self.overrides, *format_overrides(values)])) | {"workers": cores}
        cost, target, hold = astuple(self.objective)
        best_cost = min((trial["cost"] for trial in completed if trial["cost"] is not None), default=math.inf)
        scores: list[float] = []
        costs: list[float] = []
        result: TrialResult = {"outcome": "finished", "cost": None, "looks": []}
        total_cost, interval = 0.0, config["evaluate_every"]
        # A multiple of the evaluation interval, since each pruning check needs a new score.
        check_interval = interval * max(1, config["rounds"] // (interval * _PRUNING_CHECK_COUNT))
        with open_local_federation(config) as (federation, backend):
            for state in federation.train(federation.prepare(Checkpoint(config, [])), backend):
                row = state.rows[-1]
                total_cost += row[cost] if cost else 0
                if (score := row.get("accuracy", row.get("r2"))) is not None:
                    scores.append(score if math.isfinite(score) else -1.0)
                    costs.append(total_cost)
                if state.diverged:
                    result["outcome"] = "diverged"
                elif cost and find_held_index(scores[-hold:], target, hold) is not None:
                    result |= {"outcome": "reached", "cost": costs[-hold]}
                    break
                elif scores:
                    if is_due := row["round"] % check_interval == 0:
                        result["looks"].append(max(scores))
                    checks_left = (config["rounds"] - row["round"]) / check_interval
                    is_over_budget = total_cost > 1.5 * best_cost and scores[-1] < target
                    if is_over_budget or (is_due and self._should_prune(result["looks"], checks_left, completed)):
                        result["outcome"] = "pruned"
                        break
        final_scores = scores[-math.ceil(FINAL_ROUNDS / interval) :]
        return result | {"rounds": len(state.rows), "score": float(np.mean(final_scores))}

    def _compute_loss(self, result: TrialResult) -> float:
        """Return the value to minimize. Trials that miss the target rank by their score, behind all that hold it."""
        if result["outcome"] == "reached":
            return math.log(result["cost"] or 1e-300 * result["rounds"])  # At zero cost, fewer rounds rank higher.
        penalty = {"finished": 0, "pruned": 0 if self.objective.cost else 1, "diverged": 3}[result["outcome"]]
        return float((1000 if self.objective.cost else 0) + penalty - max(result["score"], -1))

    def _should_prune(self, best_scores: list[float], checks_left: float, completed: list[TrialResult]) -> bool:
        """Return True if the trial is behind an earlier one, and would not recover at twice its latest rate."""
        earlier_scores = [trial["looks"][: len(best_scores)][-1] for trial in completed if trial["looks"]]
        if len(best_scores) < 2 or not earlier_scores:
            return False
        previous, best = best_scores[-2:]
        # Many cheap rounds may minimize a cost, so such a trial only needs to reach the target.
        required = self.objective.target if self.objective.cost else max(earlier_scores) - 0.02
        return best < max(earlier_scores) and best + 2 * (best - previous) * checks_left < required

    def _format_outcome(self, result: TrialResult) -> str:
        if result["outcome"] == "reached":
            return f"{result['cost']:.4g} {self.objective.cost}"
        return f"{result['outcome']} at {result['score']:.4g} in round {result['rounds']}"

    @contextmanager
    def _open_study(self) -> Iterator[optuna.Study]:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        # The URL only selects the dialect, since a path in it would be parsed at "?" and "%".
        connect = partial(sqlite3.connect, self.path)
        storage = optuna.storages.RDBStorage("sqlite:///unused", engine_kwargs={"creator": connect})
        try:
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                yield optuna.create_study(storage=storage, study_name="search", load_if_exists=True)
        finally:
            storage.engine.dispose()
            optuna.logging.set_verbosity(verbosity)


def _get_completed_trials(study: optuna.Study) -> list[TrialResult]:
    results = study.user_attrs
    return [
        {"trial": number, "values": trial.params, "loss": trial.value, **results[str(trial.number)]}
        for number, trial in enumerate(study.get_trials(states=[TrialState.COMPLETE]), 1)
    ]
