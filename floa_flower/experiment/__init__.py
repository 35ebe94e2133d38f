"""Experiments that are configured with Hydra. This package requires the `simulation` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from floa_flower.experiment.analysis.plotting import plot_results
    from floa_flower.experiment.analysis.report import report
    from floa_flower.experiment.analysis.runs import read_runs
    from floa_flower.experiment.api import run, sweep
    from floa_flower.experiment.curves import error_curves
    from floa_flower.experiment.errors import RunError
    from floa_flower.experiment.training.algorithms import ClientAlgorithm, LocalRound, ServerRound
    from floa_flower.experiment.tuning import tune

__all__ = [
    "ClientAlgorithm",
    "LocalRound",
    "RunError",
    "ServerRound",
    "error_curves",
    "plot_results",
    "read_runs",
    "report",
    "run",
    "sweep",
    "tune",
]

_MODULES = {
    **dict.fromkeys(("ClientAlgorithm", "LocalRound", "ServerRound"), "training.algorithms"),
    "RunError": "errors",
    "error_curves": "curves",
    "plot_results": "analysis.plotting",
    "read_runs": "analysis.runs",
    "report": "analysis.report",
    "run": "api",
    "sweep": "api",
    "tune": "tuning",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `floa --help` imports neither torch nor pandas.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
