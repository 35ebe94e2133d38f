"""Keeps Flower and Ray off the network, the property tests repeatable, and the suite fast."""

import gc
import os
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from floa_flower.cli import scripts

# Flower and Ray read these as they load. Without them they contact outside addresses.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
)
# Idle OpenMP and OpenBLAS threads otherwise spin on cores that other tests need. The thread counts do not change.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")
gc.set_threshold(50_000)  # Each full collection traverses all of torch.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SLOWEST_PATHS = ("tests/runtimes/", "tests/test_studies.py", "tests/experiment/", "tests/test_every_scheme.py")


def pytest_collection_modifyitems(items):
    """Run the slowest files first, so that no worker is idle while another finishes a long test."""
    items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in SLOWEST_PATHS])


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Ray then asks no cloud for its metadata.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.delenv("FLOA_DATA_DIR", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def cache_overview_images():
    """Build every run's overview figure, but render only the first of each kind, which takes longer than a run."""
    with pytest.MonkeyPatch.context() as patch:
        if find_spec("matplotlib"):  # `make test-flower` runs without it.
            from matplotlib.figure import Figure

            render, images = Figure.savefig, {}

            def save_figure(figure, path, **options):
                if not (isinstance(path, Path) and path.name == "run.png"):
                    render(figure, path, **options)
                elif (key := describe_figure(figure)) in images:
                    path.write_bytes(images[key])
                else:
                    render(figure, path, **options)
                    images[key] = path.read_bytes()

            patch.setattr(Figure, "savefig", save_figure)
        yield


def describe_figure(figure):
    """Return what can make rendering fail: the texts, the scales, the range of the limits, and non-finite values."""
    import numpy as np  # OpenBLAS reads the environment as it loads.

    description = [text.get_text() for legend in figure.legends for text in legend.get_texts()]
    for axes in figure.axes:
        description += axes.get_title("left"), axes.get_xlabel(), axes.get_ylabel(), axes.get_yscale()
        description.append(int(np.log10(np.abs(axes.get_ylim()).max()) / 3))
        description += [(line.get_marker(), np.isfinite(line.get_xydata()).all()) for line in axes.lines]
    return tuple(description)


@pytest.fixture
def floa(tmp_path, monkeypatch):
    """Return a function that runs a console script in an empty directory, and returns its exit status or message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(arguments, command=scripts.run_floa):
        monkeypatch.setattr(sys, "argv", ["floa", *shlex.split(arguments)])
        try:
            command()
        except SystemExit as error:
            return error.code
        return 0

    return run
