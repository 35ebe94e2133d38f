"""Fingerprints of the data and code that a config only names, so that a resume or a report detects a change."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.experiment.config import object_registry
from floa_flower.experiment.config.values import NETWORK_GROUPS, Config, bind_target, build_target, list_targets
from floa_flower.experiment.data.samples import Data
from floa_flower.experiment.errors import RunError
from floa_flower.experiment.runtime.format2_checksums import compute_checksums
from floa_flower.experiment.storage.checkpoint import DATA, INITIAL_WEIGHTS
from floa_flower.experiment.storage.format2 import CHECKSUMS, SCHEME
from floa_flower.experiment.training.trainer import LocalTrainer
from floa_flower.identity.fingerprint import Fingerprint, compute_fingerprint
from floa_flower.identity.references import STABLE_PACKAGES, get_package
from floa_flower.radio import Replay, Scheme

RESUME_REMEDY = "Undo the change, or choose a new output_dir"
_FORMAT2_SCHEME_REMEDY = (
    f'{RESUME_REMEDY}. Release 0.2.0 wrote this run, with divide_by="all" and carrier_index=0 as defaults'
)


def compute_fingerprints(config: Config, data: Data, trainer: LocalTrainer, scheme: Scheme, strategy: object) -> dict:
    """Return a JSON value for the data, the gain file, and each object that runs the user's code."""
    objects = {
        "loss": trainer.loss,
        "transform": trainer.transform,
        "strategy": strategy,
        "algorithm": trainer.algorithm,
    }
    objects |= {
        group: bind_target(group, config[group])
        for group in ("optimizer", "schedule", "partition", "metrics")
        if config[group]
    }
    objects |= {group: build_target(group, config[group]) for group in NETWORK_GROUPS if config[group]}
    objects = {group: value for group, value in objects.items() if _is_custom(config, group)}
    if _is_custom(config, "scheme", "encoder", "power_rule", "channel"):
        objects["scheme"] = scheme
    fingerprints: dict[str, Any] = {group: asdict(compute_fingerprint(value)) for group, value in objects.items()}
    if _is_custom(config, "model") or get_package(config["model"]["_target_"]) != "floa_flower":
        tensors: list[NDArray] = []
        fingerprints["model"] = asdict(compute_fingerprint(trainer.model, tensors))
        fingerprints[INITIAL_WEIGHTS] = list(map(_project_tensor, tensors))
    if _is_custom(config, "model") and "given" not in config["model"]:
        # A report cannot compare initial weights across seeds. The factory's globals may contain the seed.
        factory = bind_target("model", config["model"])
        fingerprints["model_arguments"] = asdict(compute_fingerprint((factory.args, factory.keywords)))
    if any(part.device_ids is not None for part in data.parts):
        fingerprints["device_ids"] = compute_fingerprint([part.device_ids for part in data.parts]).bytecode
    if isinstance(fading := scheme.link.channel.fading, Replay):
        fingerprints["gain_file"] = fading.checksum
    return {DATA: data.checksum} | fingerprints


def require_unchanged(saved: Mapping[str, Any], *arguments: Any) -> None:
    """Raise RunError unless each `saved` fingerprint is known to match that of `compute_fingerprints(*arguments)`."""
    if CHECKSUMS in saved:
        saved, actual = saved[CHECKSUMS], compute_checksums(*arguments)
    else:
        actual = compute_fingerprints(*arguments)
    for subject, expected in saved.items():
        value = actual.get(subject)
        if isinstance(expected, dict) and isinstance(value, dict):
            if unreadable := expected["unreadable"] or value["unreadable"]:
                reason = f"the {subject} refers to a {unreadable}, which cannot be compared with the earlier run's"
                raise RunError(f"cannot resume: {reason}. Choose a new output_dir")
            is_same = Fingerprint(**expected).matches(Fingerprint(**value))
        elif isinstance(expected, list) and isinstance(value, list) and len(expected) == len(value):
            pairs = zip(expected, value, strict=True)
            is_same = all(np.allclose(old, new, rtol=0, atol=1e-5 * old[0]) for old, new in pairs)
        else:
            is_same = expected == value
        if not is_same:
            name = subject.removeprefix("the ").replace("_", " ")
            remedy = _FORMAT2_SCHEME_REMEDY if subject == SCHEME else RESUME_REMEDY
            raise RunError(f"cannot resume: the {name} has changed since the run started. {remedy}")


def _is_custom(config: Config, *groups: str) -> bool:
    targets = list_targets(config, groups)
    return any(get_package(name) not in STABLE_PACKAGES or object_registry.__name__ in name for name in targets)


def _project_tensor(tensor: NDArray) -> list[float]:
    """Return the norm and two random projections. A digest would differ with the processor's rounding."""
    vector, rng = np.nan_to_num(tensor.ravel().astype(float), posinf=0, neginf=0), np.random.default_rng(0)
    return [float(np.linalg.norm(vector)), *(float(vector @ (rng.random(len(vector)) - 0.5)) for _ in range(2))]
