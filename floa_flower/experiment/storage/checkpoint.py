"""The state that resumes a run, in an .npz file without pickle. docs/formats.md specifies the format."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.experiment.config.pinned import inherit_pinned
from floa_flower.experiment.config.values import Config, format_differences
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.storage import format1, format2
from floa_flower.experiment.targets import find_held_index
from floa_flower.radio.arrays import to_numpy
from floa_flower.results.files import DIVERGED, FAILED, FINISHED, RUNNING, open_atomic

FILE_NAME = "checkpoint.npz"
FORMAT_VERSION = 3
DATA, INITIAL_WEIGHTS = "data", "initial_model_state"  # Keys of `Checkpoint.fingerprints`.
_ARRAY_FIELDS = ("model", "memory", "optimizer", "algorithm")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The state after `len(rows)` rounds. Random streams are derived from the seed and the round.

    Attributes:
        device_totals: by device id, the rounds sampled, the rounds active, the energy in joules, and the sum and
            the count of its transmit powers in mW.
        was_silenced: whether in some round devices had a payload, and none transmitted.
        fingerprints: those of the data, the gains and the user's code.
        stranded: the ids of the devices whose state is on remote nodes, and therefore not in the checkpoint.
        memory: the radio's state, as `Memory.flatten` returns it.
        optimizer: the wrapped strategy's arrays.
        algorithm: the client algorithm's streams and each device's state, as `Memory.flatten` returns them.
        notes: why devices were not trained in full cohorts.
    """

    config: Config
    overrides: list[str]
    rows: list[dict[str, float]] = field(default_factory=list)
    device_totals: dict[str, list[float]] = field(default_factory=dict)
    diverged: bool = False
    was_silenced: bool = False
    fingerprints: dict[str, Any] = field(default_factory=dict)
    stranded: list[int] = field(default_factory=list)
    model: dict[str, NDArray] = field(default_factory=dict)
    memory: dict[str, NDArray] = field(default_factory=dict)
    optimizer: dict[str, NDArray] = field(default_factory=dict)
    algorithm: dict[str, NDArray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        """One of running, finished, diverged and failed (the server never received a device)."""
        if self.diverged or not is_finished(self.config, self.rows):
            return DIVERGED if self.diverged else RUNNING
        return FAILED if self.was_silenced and not any(row["active_devices"] for row in self.rows) else FINISHED

    def save(self, directory: Path) -> None:
        """Write the checkpoint to `directory` atomically."""
        state: dict[str, Any] = {"format": FORMAT_VERSION} | vars(self)
        arrays: Any = {
            f"{kind}/{name}": to_numpy(array) for kind in _ARRAY_FIELDS for name, array in state.pop(kind).items()
        }
        text = json.dumps(state)
        with open_atomic(directory / FILE_NAME, "wb") as file:
            np.savez(file, state=np.frombuffer(text.encode(), np.uint8), **arrays)

    @classmethod
    def load(cls, path: Path, *, with_arrays: bool = True) -> Checkpoint:
        """Read a checkpoint of any format from a file or a run's directory. Raise RunError if it is invalid."""
        path = path / FILE_NAME if path.is_dir() else path
        if not path.is_file():
            raise RunError(f"there is no checkpoint at {path}; expected a run's directory or its {FILE_NAME}")
        with wrap_errors(f"{path} is damaged or is not a checkpoint"), np.load(path) as file:
            state = json.loads(file["state"].tobytes())
            if (version := state.pop("format")) == 1:
                state["config"] = format1.migrate_config(state["config"])
                state["rows"] = list(map(format1.migrate_row, state["rows"]))
            elif version not in (2, FORMAT_VERSION):
                raise RunError(f"{path} has the checkpoint format {version}: upgrade floa-flower to read it")
            for key in file if with_arrays else ():
                kind, _, name = key.partition("/")
                if kind in _ARRAY_FIELDS:
                    state.setdefault(kind, {})[name] = file[key]
            return cls(**(format2.migrate_checkpoint(state) if version < FORMAT_VERSION else state))

    def require_same_run(self, config: Config, overrides: Sequence[str]) -> Config:
        """Return `config` with this run's pinned settings. Raise RunError if it describes another run."""
        stored = format2.pin_recipe_defaults(self.config, self.fingerprints)
        config = inherit_pinned(config, stored, overrides)
        if changes := format_differences(stored, json.loads(json.dumps(config)), ignored=("rounds",)):
            raise RunError(f"cannot resume with another config: {changes}. Undo that, or start a new run")
        if config["rounds"] < len(self.rows):
            raise RunError(f"cannot resume with rounds={config['rounds']}: the run has completed {len(self.rows)}")
        return config


def is_finished(config: Config, rows: list[dict[str, float]]) -> bool:
    """Return True if `rows` reach `rounds`, or if the last `hold` evaluations reach `stop_at_accuracy`."""
    if len(rows) >= config["rounds"]:
        return True
    if (goal := config["stop_at_accuracy"]) is None:
        return False
    latest = [row["accuracy"] for row in rows[-config["hold"] * config["evaluate_every"] :] if "accuracy" in row]
    return find_held_index(latest[-config["hold"] :], goal, config["hold"]) is not None
