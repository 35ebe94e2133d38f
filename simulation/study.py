"""Shared code of the studies: resumable runs, a quick mode, and the output of figures and tables."""

import argparse
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

import pandas as pd

from floa_flower.experiment.analysis import figures, plots, tables
from floa_flower.experiment.analysis.outcomes import SummaryOptions, compute_outcomes, select_comparable_runs, summarize
from floa_flower.experiment.config.compose import Job, compose_config
from floa_flower.experiment.config.values import RUNTIME_ONLY_KEYS, flatten
from floa_flower.experiment.errors import exit_on_run_error
from floa_flower.experiment.runtime.jobs import read_jobs, run_jobs

type Settings = Mapping[str, object]
_QUICK_SETTINGS = {"dataset": "digits", "rounds": 2, "devices": 8, "training.epochs": 1}


class Study:
    """Runs experiments in `directory`/runs, and writes tables and figures to `directory`."""

    def __init__(self, directory: Path, quick: bool, overrides: Sequence[str], max_seeds: int | None = None) -> None:
        self.directory, self.quick, self._max_seeds = directory, quick, max_seeds
        self._fixed = (_QUICK_SETTINGS if quick else {}) | dict(override.split("=", 1) for override in overrides)

    def select[Value](self, *values: Value) -> Sequence[Value]:
        """Return all `values`, or only the first in quick mode."""
        return values[:1] if self.quick else values

    def select_seeds(self, seeds: Sequence[int]) -> Sequence[int]:
        return self.select(*seeds)[: self._max_seeds]

    def run(self, variants: Sequence[Settings], seeds: Sequence[int] = (0,)) -> pd.DataFrame:
        """Return the rounds of every variant and seed. A finished run is read, and an interrupted one is resumed."""
        return self.run_cases({"": variants}, seeds)[""]

    def run_cases(self, cases: Mapping[str, Sequence[Settings]], seeds: Sequence[int]) -> dict[str, pd.DataFrame]:
        """Return the result of `run` for each case. All cases share one process pool, which keeps the cores busy."""
        seeds = self.select_seeds(seeds)
        jobs = {
            name: [self._build_job({"seed": seed, **settings}) for settings in variants for seed in seeds]
            for name, variants in cases.items()
        }
        by_directory = {job.config["output_dir"]: job for case_jobs in jobs.values() for job in case_jobs}
        run_jobs(list(by_directory.values()), progress=True)
        return {name: read_jobs(case_jobs) for name, case_jobs in jobs.items()}

    def save_summary(self, name: str, rows: pd.DataFrame, target: float, last: int) -> None:
        self.save_table(name, summarize(rows, SummaryOptions(target, last)))

    def save_table(self, name: str, rows: Any) -> None:
        tables.save_table(table := pd.DataFrame(rows), self.directory, name)
        print(f"\n{name}\n{tables.format_markdown(table)}", flush=True)

    def save_figure(self, name: str, panels: Mapping[str, figures.Panel], columns: int) -> None:
        figures.draw_figure(self.directory / name, list(panels.values()), columns=columns, titles=list(panels))

    def _build_job(self, settings: Settings) -> Job:
        """Name the job's directory by a checksum of its config, so that a run with other defaults is not reused."""
        overrides = [f"{key}={value}" for key, value in {**settings, **self._fixed}.items()]
        config = compose_config(overrides)
        ignored_keys = set(RUNTIME_ONLY_KEYS) - {"dataset.root"}  # Another root may contain other images.
        config_text = json.dumps({key: value for key, value in flatten(config).items() if key not in ignored_keys})
        name = re.sub(r"[^\w.=,-]", "_", ",".join(sorted(text for text in overrides if "workers=" not in text)))[:200]
        runs, checksum = self.directory.resolve() / "runs", f"{crc32(config_text.encode()):08x}"
        # Different overrides can give the same config, and then share one run.
        directory = next(runs.glob(f"*-{checksum}"), runs / f"{name}-{checksum}")
        return Job(config | {"output_dir": str(directory)}, overrides, {})


def build_accuracy_panel(rows: pd.DataFrame, key: str, last: int) -> figures.Panel:
    """Return a panel of the mean accuracy over the `last` rounds against the setting `key`."""
    table = select_comparable_runs(compute_outcomes(rows, SummaryOptions(last=last)))
    return partial(plots.plot_by_setting, table=table, key=key, metric="accuracy")


def main(name: str, functions: Sequence[Callable[[Study], None]]) -> None:
    """Run the command line of the study `name`. The function `run_PART` implements `--only PART`."""
    parts = {function.__name__.removeprefix("run_"): function for function in functions}
    parser = argparse.ArgumentParser(f"python -m simulation.{name}")
    parser.add_argument("--quick", action="store_true", help="a smoke test: two rounds on the embedded digits")
    parser.add_argument("--only", action="append", choices=parts, help="run only this part; may be repeated")
    parser.add_argument("--seeds", type=int, choices=(1, 2, 3), help="the maximum number of seeds")
    parser.add_argument("--output", type=Path, help=f"default: studies/{name}")
    parser.add_argument("overrides", nargs="*", help="key=value for every run")
    arguments = parser.parse_args()
    if malformed := [override for override in arguments.overrides if "=" not in override]:
        parser.error(f"overrides: expected key=value, got {malformed[0]}")
    directory = arguments.output or Path("studies", name + "-quick" * arguments.quick)
    directory.mkdir(parents=True, exist_ok=True)
    with exit_on_run_error():
        for part in arguments.only or parts:
            parts[part](Study(directory, arguments.quick, arguments.overrides, arguments.seeds))
    print(f"Figures and tables: {directory.resolve()}")
