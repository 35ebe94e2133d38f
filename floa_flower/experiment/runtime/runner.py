"""Runs one experiment on this machine."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from floa_flower.experiment.analysis.summary import draw_overview, format_scores
from floa_flower.experiment.config.compose import Job
from floa_flower.experiment.config.values import Config
from floa_flower.experiment.errors import RunError
from floa_flower.experiment.runtime.device_count import resolve_devices
from floa_flower.experiment.storage.run_directory import RunDirectory, open_run
from floa_flower.results.files import DIVERGED, FAILED, FINISHED, write_table

if TYPE_CHECKING:
    from floa_flower.experiment.runtime.backends.base import Backend
    from floa_flower.experiment.runtime.federation import Federation


def run_job(job: Job, show_progress: bool) -> RunDirectory:
    """Start or resume `job`, and return its directory. A finished run is only verified."""
    config = resolve_devices(job.config)
    # Importing torch takes seconds, so the directory is validated and made resumable first.
    with (
        open_run(config, job.overrides) as directory,
        open_local_federation(directory.state.config) as (federation, backend),
    ):
        state = federation.prepare(directory.state)
        if state.status in (FINISHED, DIVERGED) and directory.has_intact_outputs():
            return directory
        directory.begin(state, federation.scheme.conditions())
        with create_progress_bar(config["rounds"], "round", show_progress, initial=len(state.rows)) as progress:
            for latest in federation.train(state, backend):
                for note in latest.notes[len(directory.state.notes) :] if show_progress else ():
                    progress.write(note, sys.stderr)
                directory.advance(latest)
                if scores := format_scores(latest.rows[-1]):
                    progress.set_postfix_str(scores, refresh=False)
                progress.update()
        write_final_outputs(directory, federation, backend.map_function)
    return directory


@contextmanager
def open_local_federation(config: Config) -> Iterator[tuple[Federation, Backend]]:
    """Yield the federation, and the config's backend on this machine's workers."""
    from floa_flower.experiment.runtime.backends.batched import BatchedBackend
    from floa_flower.experiment.runtime.backends.messages import MessageBackend
    from floa_flower.experiment.runtime.backends.worker_grid import WorkerGrid
    from floa_flower.experiment.runtime.federation import open_federation
    from floa_flower.experiment.runtime.pool import count_usable_cores, open_pool

    with open_federation(config) as federation:
        federation.require_training_set()
        # CUDA does not survive a fork, and the cohorts of one process fill a GPU.
        core_count = count_usable_cores(config["workers"]) if federation.trainer.device.type == "cpu" else 1
        process_count = min(core_count, config["devices_per_round"] or config["devices"])
        with open_pool(process_count - 1) as pool, WorkerGrid(config["devices"], pool.map) as grid:
            if config["backend"] == "batched":
                yield federation, BatchedBackend(config, federation.job, federation.config_json, grid, pool)
            else:
                yield federation, MessageBackend(grid, pool.map, None, bool(federation.trainer.algorithm.state_names))


def write_final_outputs(directory: RunDirectory, federation: Federation, map_function: Callable) -> None:
    """Write the files of a finished run. Raise RunError if the server never received a device."""
    from floa_flower.flower.protocol.records import serialize_array
    from floa_flower.flower.server.server import NO_DEVICE_RECEIVED

    arrays = {name: serialize_array(array) for name, array in directory.state.model.items()}
    directory.finish(federation.describe_devices(arrays, map_function))
    if federation.evaluator.has_roc_curve:
        rates = federation.evaluator.compute_roc_curve(arrays, map_function)
        write_table(directory.path / "roc.csv", ("false_positive_rate", "true_positive_rate"), rates)
    draw_overview(directory)
    if directory.state.status == FAILED:
        raise RunError(f"{NO_DEVICE_RECEIVED}. All {len(directory.state.rows)} silent rounds are in {directory.path}")


def create_progress_bar(total: int, unit: str, is_visible: bool, **options: Any) -> tqdm:
    """Create a progress bar. If stderr is neither a terminal nor a notebook, it updates every 10 s."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(total=total, unit=unit, disable=not is_visible, mininterval=0.1 if is_interactive else 10, **options)
