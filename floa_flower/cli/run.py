"""The `floa` command."""

import argparse
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from floa_flower.cli.options import add_config_dir, append_config_dir
from floa_flower.experiment.config.compose import Job, get_config_directory, register_imports, resolve_config
from floa_flower.experiment.config.overrides import find_override_value, format_text_override, get_key, quote_overrides
from floa_flower.experiment.errors import exit_on_run_error

_DIVERGED_EXIT_STATUS = 3


def main() -> None:
    """Run the experiment or the sweep that the command line describes, and print the result."""
    parser = argparse.ArgumentParser("floa", add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    add_config_dir(parser)
    arguments, rest = parser.parse_known_args()
    flags = [argument for argument in rest if argument.startswith("-") or not ("=" in argument or argument[0] == "~")]
    overrides = append_config_dir([argument for argument in rest if argument not in flags], arguments)
    is_multirun = arguments.multirun or find_override_value(overrides, "hydra.mode") == "MULTIRUN"
    if flags or any(key.startswith("hydra") and key != "hydra.searchpath" for key in map(get_key, overrides)):
        _run_hydra(quote_overrides(overrides, is_sweep=is_multirun), flags, is_multirun)
        return

    from floa_flower.experiment import api  # Imported here, so that --help starts quickly.

    with api.open_study(overrides, None, {}):
        if api.is_sweep(overrides, default=is_multirun):
            jobs = api.execute_sweep(overrides, reuse=False, progress=True)
            print(f"Results: {Path(jobs[0].config['output_dir']).parent}")
        else:
            _print_summary(api.execute_run(overrides, reuse=False, progress=True), exit_on_divergence=True)


def _print_summary(directory: Any, exit_on_divergence: bool) -> None:
    from floa_flower.experiment.analysis.summary import format_run_summary

    print(format_run_summary(directory), flush=True)
    if directory.state.diverged and exit_on_divergence:
        sys.exit(_DIVERGED_EXIT_STATUS)


def _run_hydra(overrides: list[str], flags: list[str], is_sweep: bool) -> None:
    """Delegate to Hydra, for its flags such as --help and --cfg, and for its launchers and sweepers."""
    register_imports(overrides)
    if not flags:
        from floa_flower.experiment.runtime.jobs import build_validated_jobs, create_sweep_directory

        task_overrides = [text for text in overrides if "hydra" not in get_key(text) or "searchpath" in text]
        has_sweeper = find_override_value(overrides, "hydra/sweeper") is not None  # Then only Hydra knows the jobs.
        jobs = [] if has_sweeper else build_validated_jobs(task_overrides)
        if is_sweep and "${" not in (name := find_override_value(overrides, "hydra.sweep.dir") or ""):
            location = [format_text_override("output_dir", name)] if name else overrides
            directory = create_sweep_directory(location, jobs, reuse=False)
            overrides.append(format_text_override("hydra.sweep.dir", directory))
    sys.argv[1:] = [*overrides, *flags, *["--multirun"] * is_sweep]  # Hydra reads only this. The command ends with it.
    hydra.main(str(get_config_directory()), "config")(_run_hydra_job)()


def _run_hydra_job(composed: DictConfig) -> None:
    from floa_flower.experiment.runtime.runner import run_job

    details = HydraConfig.get()
    is_sweep, overrides = details.mode == RunMode.MULTIRUN, list(details.overrides.task)
    with exit_on_run_error():
        config = resolve_config(composed, overrides) | ({"output_dir": details.runtime.output_dir} if is_sweep else {})
        _print_summary(run_job(Job(config, overrides, {}), show_progress=True), exit_on_divergence=not is_sweep)
