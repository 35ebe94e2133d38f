"""The console scripts. They require the `simulation` extra, which the plugin does not."""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

_EXTRA_MODULES = "hydra torch torchvision sklearn matplotlib pandas optuna tqdm filelock threadpoolctl"


def _run_command(module_name: str) -> None:
    if missing := [name for name in _EXTRA_MODULES.split() if find_spec(name) is None]:
        sys.exit(f'floa: {", ".join(missing)} not found. In the floa-flower checkout, run: pip install ".[simulation]"')
    sys.path.append(str(Path.cwd()))  # A `_target_` may name a module here. The process ends with the command.
    from floa_flower.experiment.errors import exit_on_run_error

    with exit_on_run_error():
        import_module(f"floa_flower.cli.{module_name}").main()


run_floa = partial(_run_command, "run")
run_report = partial(_run_command, "report")
run_split = partial(_run_command, "split")
run_tune = partial(_run_command, "tune")
run_error = partial(_run_command, "error")
