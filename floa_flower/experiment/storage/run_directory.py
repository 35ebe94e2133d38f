"""The directory that a run writes to. Earlier results are never overwritten."""

import math
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import yaml
from filelock import FileLock, Timeout

from floa_flower.experiment.config.values import Config
from floa_flower.experiment.errors import RunError, preserve_interrupt, wrap_errors
from floa_flower.experiment.storage.checkpoint import FILE_NAME, Checkpoint
from floa_flower.results import files
from floa_flower.results.files import METRICS_FILE, RUNNING, open_atomic

PLOT_FILE = "run.png"  # The last file that a run writes.
_REQUIRED_FILES = (FILE_NAME, "config.yaml", METRICS_FILE, "devices.csv", "model.npz", PLOT_FILE)
_RESULT_FILES = (*_REQUIRED_FILES, files.METADATA_FILE, "roc.csv")
_CHECKPOINT_INTERVAL_S = 5.0


def create_timestamped_directory(parent: str) -> Path:
    """Create a new directory in `parent` that is named after the current time, and return its absolute path."""
    with wrap_errors(f"cannot write to {Path(parent).resolve()}"):
        Path(parent).mkdir(exist_ok=True)
        directory = Path(parent, time.strftime("%Y-%m-%d_%H-%M-%S"))
        try:
            directory.mkdir()
        except FileExistsError:
            directory = Path(mkdtemp(prefix=f"{directory.name}_", dir=parent))
    return directory.resolve()


def format_resume_hint(path: Path) -> str:
    """Return a sentence with the command that resumes the run or sweep in `path`."""
    return f"To continue, run: floa {shlex.quote(f'resume={path}')}"


class RunDirectory:
    """A run's files and its latest `state`. metrics.csv is updated every round, and the checkpoint every 5 s."""

    def __init__(self, path: Path, state: Checkpoint) -> None:
        self.path, self.state = path, state
        self._metrics = files.MetricsFile(path)
        self._conditions: Mapping[str, Any] = {}
        self.has_unsaved_rounds = False
        self._save_at = time.monotonic() + _CHECKPOINT_INTERVAL_S

    def begin(self, state: Checkpoint, conditions: Mapping[str, Any]) -> None:
        """Write the config and the rows so far. Rows after the checkpoint are dropped and computed again."""
        self.state, self._conditions = state, conditions
        self.save()
        (self.path / PLOT_FILE).unlink(missing_ok=True)
        self._write_metadata(RUNNING)
        with open_atomic(self.path / "config.yaml") as file:
            yaml.safe_dump(state.config, file, sort_keys=False, allow_unicode=True)
        self._metrics.update(state.rows)

    def advance(self, state: Checkpoint) -> None:
        """Record the state after a round."""
        self.state, self.has_unsaved_rounds = state, True
        self._metrics.update(state.rows)
        if time.monotonic() > self._save_at:
            self.save()

    def save(self) -> None:
        """Write the checkpoint, and schedule the next write so that writing takes at most 5% of the time."""
        started = time.monotonic()
        self.state.save(self.path)
        self.has_unsaved_rounds = False
        self._save_at = started + _CHECKPOINT_INTERVAL_S * max(1, 4 * (time.monotonic() - started))

    def finish(self, device_columns: Mapping[str, Sequence[float]]) -> None:
        """Write the final checkpoint, model.npz, run.json, and devices.csv with these further columns by device id."""
        state = self.state
        self.save()
        ids = sorted({*range(state.config["devices"]), *map(int, state.device_totals)})
        powers, rows = self._compute_mean_powers(), []
        for k in ids:
            properties = (values[k] if k < len(values) else math.nan for values in device_columns.values())
            rows.append([k, *state.device_totals.get(str(k), (0, 0, 0.0))[:3], powers.get(k, math.nan), *properties])
        header = ("device", "rounds_sampled", "rounds_active", "energy_j", "mean_power_mw", *device_columns)
        files.write_table(self.path / "devices.csv", header, rows)
        model: dict[str, Any] = state.model
        with open_atomic(self.path / "model.npz", "wb") as file:
            np.savez(file, **model)
        self._write_metadata(state.status)

    def _write_metadata(self, status: str) -> None:
        power_mw = max(self._compute_mean_powers().values(), default=None)
        metadata = {
            "fingerprints": self.state.fingerprints,
            "round_count": len(self.state.rows),
            "notes": self.state.notes,
        }
        files.write_metadata(self.path, status, self._conditions, **metadata, max_device_power_mw=power_mw)

    def _compute_mean_powers(self) -> dict[int, float]:
        totals = self.state.device_totals.items()
        return {int(device): power_sum_mw / count for device, (*_, power_sum_mw, count) in totals if count}

    def has_intact_outputs(self) -> bool:
        """Return whether a finished run's files all exist, and metrics.csv has the checkpoint's rows."""
        if not all((self.path / name).exists() for name in _REQUIRED_FILES):
            return False
        text = (self.path / METRICS_FILE).read_bytes()
        return text.endswith(b"\n") and text.count(b"\n") > len(self.state.rows)


@contextmanager
def open_run(config: Config, overrides: Sequence[str]) -> Iterator[RunDirectory]:
    """Lock the directory of a new or resumed run. A run that is refused before it starts leaves no files."""
    path, source = _resolve_paths(config)
    is_preexisting = config["output_dir"] is not None and path.is_dir()
    is_same_directory = source in (path, path / FILE_NAME)
    try:
        with lock_directory(path):
            if not is_same_directory:
                with wrap_errors("cannot start the run"):
                    files.require_no_results(path, _RESULT_FILES, f"choose another output_dir, or pass resume={path}")
            state = Checkpoint.load(source) if source else Checkpoint(config, [])
            config = state.require_same_run(config, overrides) | {"output_dir": str(path)}
            directory = RunDirectory(path, replace(state, config=config, overrides=list(overrides)))
            with _checkpoint_on_error(directory, is_new=not is_same_directory):
                yield directory
    finally:
        if not is_preexisting:
            with suppress(OSError):
                path.rmdir()  # Only if it is empty.


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create the directory, and lock it against other runs."""
    with wrap_errors(f"cannot write to output_dir={path}"):
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / ".lock")
        try:
            lock.acquire(timeout=10)  # The workers of a run that was just killed keep the lock briefly.
        except Timeout:
            raise RunError(f"another run is writing to output_dir={path}; wait for it or choose another") from None
    try:
        yield
    finally:
        (path / ".lock").unlink(missing_ok=True)
        lock.release()


@contextmanager
def _checkpoint_on_error(directory: RunDirectory, is_new: bool) -> Iterator[None]:
    """Keep a run resumable if the block is interrupted, killed, or fails to write."""
    path, checkpoint_path = directory.path, directory.path / FILE_NAME
    try:
        with preserve_interrupt():
            if is_new:
                directory.save()  # From here on, a killed run can be resumed.
            yield
    except OSError as error:
        hint = f". Fix that first. {format_resume_hint(path)}" if checkpoint_path.exists() else ""
        raise RunError(f"cannot write to output_dir={path}: {error.strerror or error}{hint}") from error
    except RunError:
        if is_new and not (path / METRICS_FILE).exists():
            checkpoint_path.unlink(missing_ok=True)
        elif directory.has_unsaved_rounds:
            with suppress(OSError, MemoryError):  # The cause of the failure matters more.
                directory.save()
        raise
    except KeyboardInterrupt:
        if (path / METRICS_FILE).exists() and not (path / PLOT_FILE).exists():
            directory.save()
        print(f"\nInterrupted. {format_resume_hint(path)}", file=sys.stderr)
        raise


def _resolve_paths(config: Config) -> tuple[Path, Path | None]:
    """Return the directory to write to, and the checkpoint file or directory to resume from."""
    values = config["output_dir"], config["resume"]
    path, source = (None if value is None else Path(str(value)).expanduser().resolve() for value in values)
    if path is None and source is not None:
        path = source.parent if source.is_file() else source
    return path or create_timestamped_directory("outputs"), source
