"""Execution of one run or of a sweep, from overrides to result directories. A finished run is never repeated."""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from floa_flower.experiment.analysis.summary import format_run_summary
from floa_flower.experiment.config import object_registry
from floa_flower.experiment.config.compose import Job, compose_config, compose_jobs
from floa_flower.experiment.config.overrides import drop_overrides, quote_overrides, resolve_output_directory
from floa_flower.experiment.config.pinned import inherit_pinned
from floa_flower.experiment.config.scheme import build_scheme
from floa_flower.experiment.config.values import LABEL_KEY, PINNED, RUNTIME_ONLY_KEYS, flatten, format_differences
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.runtime.device_count import resolve_devices
from floa_flower.experiment.runtime.runner import create_progress_bar, run_job
from floa_flower.experiment.storage import resume, run_directory
from floa_flower.experiment.storage.checkpoint import FILE_NAME, Checkpoint
from floa_flower.results.files import METRICS_FILE, require_no_results

if TYPE_CHECKING:
    from pandas import DataFrame


def is_sweep(overrides: Sequence[str], default: bool) -> bool:
    """Return whether `resume` names a sweep, or `default` if `overrides` do not set `resume`."""
    path = resume.get_resume_path(overrides)
    return resume.is_sweep(path) if path else default


def execute_run(overrides: Sequence[str], *, reuse: bool, progress: bool) -> run_directory.RunDirectory:
    """Run one experiment. With `reuse`, the same run in `output_dir` is resumed instead of refused."""
    if path := resume.get_resume_path(overrides):
        job = resume.load_job(path, overrides)
        directory = resolve_output_directory(overrides, [job.config])
        return run_job(job.with_settings(output_dir=str(directory)) if directory else job, progress)
    job = Job(compose_config(overrides), quote_overrides(overrides), {})
    return run_job(_resume_if_checkpointed(job) if reuse else job, progress)


def execute_sweep(overrides: Sequence[str], *, reuse: bool, progress: bool) -> list[Job]:
    """Run a sweep, and return its jobs. With `reuse`, a sweep in `output_dir` is extended instead of refused."""
    if resume_path := resume.get_resume_path(overrides):
        _validate_sweep_file(directory := resume_path)
        if not (resume.is_sweep(directory) and (jobs := resume.load_sweep(directory, overrides))):
            raise RunError(f"cannot resume: resume={directory} contains no sweep with a run that has started")
    else:
        jobs = build_validated_jobs(drop_overrides(overrides, ["output_dir"]))
        directory = create_sweep_directory(overrides, jobs, reuse)
    with run_directory.lock_directory(directory):
        earlier = resume.load_sweep(directory, []) if (directory / resume.SWEEP_FILE).exists() else []
        if not resume_path:
            jobs = _assign_directories(jobs, earlier, directory)
        for job in map(_resume_if_checkpointed, jobs):
            if job.config["resume"]:
                stored = Checkpoint.load(Path(job.config["resume"]), with_arrays=False)
                stored.require_same_run(resolve_devices(job.config), job.overrides)
        if earlier or not resume_path:  # Otherwise Hydra ran the sweep, and multirun.yaml describes it.
            resume.save_sweep(directory, list({job.config["output_dir"]: job for job in [*earlier, *jobs]}.values()))
        try:
            run_jobs(jobs, progress)
        except KeyboardInterrupt:
            print(f"\nInterrupted. {run_directory.format_resume_hint(directory)}", file=sys.stderr)
            raise
        except RunError:
            if not any(directory.glob(f"*/{FILE_NAME}")):
                (directory / resume.SWEEP_FILE).unlink(missing_ok=True)
            raise
    return jobs


def run_jobs(jobs: Sequence[Job], progress: bool) -> None:
    """Start or resume `jobs` in parallel, each in its `output_dir`. Raise RunError at the end if any has failed."""
    from floa_flower.experiment.runtime.pool import map_in_processes

    failures = []
    with create_progress_bar(len(jobs), "run", progress) as bar:
        for job, outcome in map_in_processes(_try_job, jobs, [job.config for job in jobs]):
            swept = object_registry.label_swept_values(job.swept, job.config)
            name = " ".join([Path(job.config["output_dir"]).name, *(f"{key}={value}" for key, value in swept.items())])
            if isinstance(outcome, RunError):
                failures.append(f"run {name}: {outcome}")
            elif progress:
                bar.write(f"{name}: {outcome}")
            bar.update()
    if failures:
        raise RunError(f"{len(failures)} of {len(jobs)} runs failed; {failures[0]}")


def read_jobs(jobs: Sequence[Job]) -> DataFrame:
    """Return a row for each round of `jobs`, with a column for each swept key."""
    rows = read_directories([Path(job.config["output_dir"]) for job in jobs])
    swept = {job.config["output_dir"]: object_registry.label_swept_values(job.swept, job.config) for job in jobs}
    for key in {key: None for job in jobs for key in job.swept}:
        labels = {directory: values.get(key) for directory, values in swept.items()}
        if key != "loss" and (key not in rows or all(isinstance(value, str) for value in labels.values())):
            rows[key] = rows["folder"].map(labels)
    return rows


def build_validated_jobs(overrides: Sequence[str]) -> list[Job]:
    """Compose a sweep's jobs and build their schemes, so that an invalid value fails before any job trains."""
    jobs = compose_jobs(overrides)
    for job in jobs:
        build_scheme(resolve_devices(job.config))
    return jobs


def create_sweep_directory(overrides: Sequence[str], jobs: Sequence[Job], reuse: bool) -> Path:
    """Create a sweep's `output_dir`. Raise RunError if it contains results, unless `reuse` and they are a sweep's."""
    if (directory := resolve_output_directory(overrides, [job.config for job in jobs])) is None:
        return run_directory.create_timestamped_directory("multirun")
    with wrap_errors("cannot start the sweep"):
        _validate_sweep_file(directory)
        if not (reuse and (directory / resume.SWEEP_FILE).exists()):
            patterns = (*resume.SWEEP_MARKERS, METRICS_FILE, f"*/{METRICS_FILE}")
            require_no_results(directory, patterns, f"choose another output_dir, or pass resume={directory}")
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def _resume_if_checkpointed(job: Job) -> Job:
    directory = job.config["output_dir"]
    has_checkpoint = directory and (Path(directory).expanduser() / FILE_NAME).exists()
    return job.with_settings(resume=directory) if has_checkpoint else job


def read_directories(directories: Sequence[Path]) -> DataFrame:
    """Return a row for each round of the runs in `directories`."""
    from floa_flower.experiment.analysis.runs import build_rows
    from floa_flower.experiment.storage.results import read_results

    return build_rows([read_results(directory) for directory in directories])


def _validate_sweep_file(directory: Path) -> None:
    """Raise RunError if another program wrote the directory's sweep.json, which a sweep would overwrite."""
    path = directory / resume.SWEEP_FILE
    if path.exists(follow_symlinks=False):
        with wrap_errors(f"{path} is damaged or was not written by floa; restore it or choose another output_dir"):
            content = json.loads(path.read_text(encoding="utf-8"))
            if not (isinstance(content, dict) and "format" in content and content.get("jobs")):
                raise ValueError("expected the keys format and jobs")


def _try_job(job: Job, core_count: int) -> str | RunError:
    """Return the first line of the run's summary, or its error."""
    try:
        directory = run_job(_resume_if_checkpointed(job.with_settings(workers=core_count)), show_progress=False)
    except RunError as error:
        return error
    return format_run_summary(directory).splitlines()[0]


def _assign_directories(jobs: Sequence[Job], earlier: Sequence[Job], directory: Path) -> list[Job]:
    """Give each job the `output_dir` of the `earlier` job that it continues, or else a new one under `directory`."""
    pinned_keys = {key for job in earlier for key in job.config.get(PINNED, ())}
    ignored = {*RUNTIME_ONLY_KEYS, PINNED, "rounds", "seed", *pinned_keys}

    def compute_key(job: Job) -> frozenset:
        items = [(key, repr(value) if isinstance(value, list) else value) for key, value in flatten(job.config).items()]
        return frozenset(
            (k, v)
            for k, v in items
            if v is not None and ignored.isdisjoint((k, k.partition(".")[0])) and not k.endswith(LABEL_KEY)
        )

    candidates = defaultdict(list)  # Keyed by settings, seed and rounds. Under None are runs that may be extended.
    migrated = defaultdict(list)
    for job in earlier:
        candidates[key := compute_key(job), job.config["seed"], job.config["rounds"]].append(job)
        if "rounds" not in job.swept:
            candidates[key, job.config["seed"], None].append(job)
        if PINNED in job.config:
            migrated[key].append(job)
    assigned, new_paths = [], (str(directory / str(index)) for index in count(len(earlier)))
    for job in jobs:
        key, seed = compute_key(job), job.config["seed"]
        similar = candidates[key, seed, job.config["rounds"]] + candidates[key, seed, None]
        if previous := next((previous for previous in similar if _can_resume(previous, job)), None):
            job = replace(job, config=inherit_pinned(job.config, previous.config, job.overrides))
        else:
            job = _inherit_from_other_seed(job, migrated[key])
        assigned.append(job.with_settings(output_dir=previous.config["output_dir"] if previous else next(new_paths)))
    return assigned


def _inherit_from_other_seed(job: Job, migrated: Sequence[Job]) -> Job:
    """Give a new seed the pinned settings and labels of its `migrated` config, so that the seeds are comparable."""
    settings = {key: job.config[key] for key in (*RUNTIME_ONLY_KEYS, "seed", "rounds") if key in job.config}
    siblings = (previous.with_settings(**settings) for previous in migrated)
    return next((replace(job, config=sibling.config) for sibling in siblings if _can_resume(sibling, job)), job)


def _can_resume(earlier: Job, job: Job) -> bool:
    is_longer = "rounds" not in earlier.swept | job.swept and job.config["rounds"] > earlier.config["rounds"]
    config = inherit_pinned(job.config, earlier.config, job.overrides)
    return not format_differences(earlier.config, config, ignored=("rounds",) if is_longer else ())
