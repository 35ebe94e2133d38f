"""The Python API: `run` and `sweep`, and the functions that they share with the `floa` command."""

from __future__ import annotations  # So that `inspect.signature` works although pandas is not imported here.

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from floa_flower.experiment.config import object_registry
from floa_flower.experiment.config.overrides import format_text_override, quote_overrides
from floa_flower.experiment.runtime.jobs import execute_run, execute_sweep, is_sweep, read_directories, read_jobs

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["execute_run", "execute_sweep", "is_sweep", "open_study", "run", "sweep"]


def run(*overrides: str, output_dir: str | Path | None = None, progress: bool = True, **objects: Any) -> DataFrame:
    """Run one experiment.

    Args:
        *overrides: Hydra overrides as for the `floa` command, such as "scheme=baa" and "rounds=20".
        output_dir: The result directory; by default a new one in outputs/. If it contains the same run, that run is
            resumed or read, and not repeated.
        progress: Whether to show a progress bar.
        **objects: Python objects that replace a group's option. `scheme` is a Scheme or a recipe. `model` is an
            nn.Module, or a callable that returns one. `dataset` is a (train, test) pair of torch data sets or of
            (inputs, labels). `strategy` is a Flower FedAvg or a subclass. `transform` is a function of one input.
            `encoder`, `power_rule` and `fading` are radio components. `algorithm` is a ClientAlgorithm. `loss` is a
            function of a batch's outputs and labels, `metrics` of the model and the test set, and `partition` of the
            labels, the number of devices and a generator. The roles in `floa_flower.rounds` have the keywords that
            `OverTheAir` gives them.

    Returns:
        A table with a row for each round. Its first columns identify the run, and the others are those of metrics.csv.

    Raises:
        RunError: If a setting is invalid, `output_dir` contains another run, the user's code raises an exception, or
            the server never receives a device.
    """
    with open_study(overrides, output_dir, objects) as completed:
        return read_directories([execute_run(completed, reuse=True, progress=progress).path])


def sweep(*overrides: str, output_dir: str | Path | None = None, progress: bool = True, **objects: Any) -> DataFrame:
    """Run every combination of the values, in parallel.

    Args:
        *overrides: Hydra overrides. Commas separate the values to sweep, as in "scheme=paa,baa".
        output_dir: The directory that gets a subdirectory for each run; by default a new one in multirun/. If it
            contains an earlier sweep, matching runs are resumed or read, and new ones are added.
        progress: Whether to show a progress bar, and a line for each finished run.
        **objects: As for `run`. An object is added to the options that `overrides` give for its group. A dict gives
            several objects by label.

    Returns:
        A table with a row for each round of each run, and a column for each swept key.

    Raises:
        RunError: If a setting is invalid, or if a run fails. The other runs finish first.
    """
    with open_study(overrides, output_dir, objects) as completed:
        return read_jobs(execute_sweep(completed, reuse=True, progress=progress))


@contextmanager
def open_study(overrides: Sequence[str], output_dir: str | Path | None, objects: Mapping) -> Iterator[list[str]]:
    """Yield `overrides` extended by `output_dir` and `objects`. Data sets are cached until the block ends."""
    quote_overrides(overrides)  # It rejects a malformed override.
    output_override = [] if output_dir is None else [format_text_override("output_dir", output_dir)]
    try:
        with object_registry.register_objects([*overrides, *output_override], objects) as completed:
            yield completed
    finally:
        if datasets := sys.modules.get("floa_flower.experiment.data.datasets"):
            datasets.clear_cache()
