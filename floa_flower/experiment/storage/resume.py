"""Loading of stored jobs. A run or a sweep resumes with its stored config, regardless of the current defaults."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from floa_flower.experiment.config.checks import require_feasible_run, validate_values
from floa_flower.experiment.config.compose import Job, compose_unchecked
from floa_flower.experiment.config.overrides import (
    drop_overrides,
    find_override_value,
    format_text_override,
    get_key,
    quote_overrides,
)
from floa_flower.experiment.config.pinned import inherit_pinned
from floa_flower.experiment.config.values import RUNTIME_ONLY_KEYS, format_differences, unescape_text
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.storage import format2
from floa_flower.experiment.storage.checkpoint import FILE_NAME, Checkpoint
from floa_flower.results.files import FORMAT_VERSION, open_atomic

SWEEP_FILE = "sweep.json"
SWEEP_MARKERS = (SWEEP_FILE, "multirun.yaml")  # Hydra's launchers write the second.
_MUTABLE_KEYS = (*RUNTIME_ONLY_KEYS, "rounds")


def get_resume_path(overrides: Sequence[str]) -> Path | None:
    """Return the absolute path that `resume` names, or None if it is not set."""
    resume = find_override_value(overrides, "resume")
    return None if resume is None else Path(resume).expanduser().resolve()


def is_sweep(path: Path) -> bool:
    """Return True if `path` is the directory of a sweep."""
    return any((path / name).exists() for name in SWEEP_MARKERS)


def load_job(path: Path, overrides: Sequence[str]) -> Job:
    """Return the job that resumes the checkpoint at `path`, with `overrides` applied."""
    saved = Checkpoint.load(path, with_arrays=False)
    job = Job(saved.config | {"output_dir": None, "resume": str(path)}, saved.overrides, {})
    return _apply_overrides(job, drop_overrides(quote_overrides(overrides), ["resume"]))


def save_sweep(directory: Path, jobs: Sequence[Job]) -> None:
    """Write `jobs` to the directory's sweep.json."""
    with open_atomic(directory / SWEEP_FILE) as file:
        json.dump({"format": FORMAT_VERSION, "jobs": list(map(asdict, jobs))}, file)


def load_sweep(directory: Path, overrides: Sequence[str]) -> list[Job]:
    """Return a sweep's jobs in order, with `overrides` applied. Under a launcher, only started jobs are known."""
    changes = drop_overrides(quote_overrides(overrides, is_sweep=True), ["resume"])
    if find_override_value(changes, "output_dir"):
        raise RunError(f"cannot resume a sweep in another directory than {directory}; remove output_dir")
    if not (path := directory / SWEEP_FILE).exists():
        started = sorted(directory.glob(f"*/{FILE_NAME}"), key=lambda file: (len(str(file)), file))
        return [load_job(file.parent, [*changes, format_text_override("output_dir", file.parent)]) for file in started]
    with wrap_errors(f"{path} is damaged"):
        sweep = json.loads(path.read_text(encoding="utf-8"))
        if sweep["format"] > FORMAT_VERSION:
            raise RunError(f"{path} has the format {sweep['format']}: upgrade floa-flower to read it")
        jobs = [Job(**job) for job in sweep["jobs"]]
        if sweep["format"] == 2:
            jobs = [replace(job, config=format2.migrate_config(job.config)) for job in jobs]
    for job in jobs:  # The directory may have been moved.
        job.config["output_dir"] = str(directory / Path(job.config["output_dir"]).name)
    for override in changes:  # The command that started the sweep may be repeated.
        values = {str(job.swept[get_key(override)]) for job in jobs if get_key(override) in job.swept}
        if values and values != set(override.partition("=")[2].split(",")):
            raise RunError(f"cannot resume with {override}: the sweep has {', '.join(sorted(values))}; remove it")
    changes = drop_overrides(changes, {key for job in jobs for key in job.swept})
    return [_apply_overrides(job, changes) for job in jobs]


def _apply_overrides(job: Job, overrides: Sequence[str]) -> Job:
    """Apply `overrides` to a stored job. Raise RunError if one changes a key that is not in _MUTABLE_KEYS."""
    stored = drop_overrides(job.overrides, ["output_dir", "resume"])
    if others := [text for text in drop_overrides(overrides, _MUTABLE_KEYS) if text not in quote_overrides(stored)]:
        merged = drop_overrides(stored, map(get_key, others)) + others
        before, after = (inherit_pinned(compose_unchecked(texts), job.config, texts) for texts in (stored, merged))
        if changes := format_differences(before, after):
            raise RunError(f"cannot resume with another config: {changes}. Undo that, or start a new run")
    config = job.config | {"dataset": dict(job.config["dataset"])}
    allowed = [override for override in overrides if get_key(override) in _MUTABLE_KEYS]
    with wrap_errors("config"):
        for override in OverridesParser.create().parse_overrides(allowed):
            group, _, key = override.key_or_group.rpartition(".")
            if key not in (section := config[group] if group else config):
                raise ValueError(f"the stored run has no setting {override.key_or_group}; remove it")
            section[key] = unescape_text(value) if isinstance(value := override.value(), str) else value
        validate_values(config)
        if (rounds := config["rounds"]) != job.config["rounds"]:
            if (schedule_rounds := config["schedule"].get("rounds")) == job.config["rounds"]:
                raise RunError(f"cannot resume with rounds={rounds}: schedule.rounds is fixed at {schedule_rounds}")
            require_feasible_run(config)
    return Job(config, drop_overrides(stored, map(get_key, allowed)) + allowed, job.swept)
