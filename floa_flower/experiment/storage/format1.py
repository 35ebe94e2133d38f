"""Migration of format 1 checkpoints and results, which report and resume under their original conventions."""

import json
from collections.abc import Mapping
from typing import Any

from floa_flower.experiment.config.options import COMPONENT_GROUPS, LINK_KEYS
from floa_flower.experiment.config.values import Config

_MOVED_MODULES = {"datasets": "data.datasets", "partitions": "data.partitions", "models": "training.models"}
_SYMBOLS_PER_SECOND = 14_000
_ADDED_KEYS = {
    "evaluate_every": 1,
    "hold": 1,
    "validation": 0.0,
    "transform": None,
    "optimizer": {"_target_": "torch.optim.SGD"},
    "schedule": {"_target_": "floa_flower.experiment.training.schedules.constant"},
    "loss": {"_target_": "floa_flower.experiment.training.losses.CrossEntropy"},
    "strategy": {"_target_": "flwr.serverapp.strategy.FedAvg"},
    "conventions": {"keep_limit": False, "free_side_information": True, "block_symbols": 14},
    "link": {"name": "paper", **dict.fromkeys(LINK_KEYS), "free_side_information": True, "block_symbols": 14},
}
RENAMED = {"mse": "channel_mse", "predicted_mse": "predicted_channel_mse"}


def migrate_row(old: Mapping[str, Any]) -> dict[str, Any]:
    """Migrate a row, or a table by column. Format 1 recorded only airtime, so `symbols` are whole resource blocks."""
    renamed = {RENAMED.get(name, name): old[name] for name in old}
    return renamed | ({"symbols": old["airtime_s"] * _SYMBOLS_PER_SECOND} if "airtime_s" in old else {})


def migrate_config(old: Config) -> Config:
    """Convert a format 1 config to format 2."""
    text = json.dumps(_ADDED_KEYS | old)
    for module, new_module in _MOVED_MODULES.items():
        text = text.replace(f'"floa_flower.experiment.{module}.', f'"floa_flower.experiment.{new_module}.')
    new = json.loads(text)
    if "scheme" not in new:
        return new
    new["training"]["weight_decay"], new["esn0_db"] = 0.0, None
    scheme, name = new["scheme"], new["scheme"]["_target_"].removeprefix("floa_flower.schemes.")
    new |= {group: scheme.pop(group) for group in COMPONENT_GROUPS if group in scheme}
    new["channel"] |= {"phase_error_rad": 0.0, "timing_offset": 0.0}

    if name in ("aligned_ml", "aligned_sample", "unequalized_ml"):
        scheme["keep_limit"] = scheme["power_mw"] is not None
        if name != "unequalized_ml":
            new["channel"]["fading"] = {"_target_": "floa_flower.radio.NoFading"}
    elif name in ("baa", "synchronous"):
        scheme["keep_limit"] = False
    if "." not in name:  # The built-in recipes now refuse settings that they ignored then.
        if scheme.get("esn0_db") is None and scheme.get("noise_mw") is None and "packet_length" in scheme:
            scheme["esn0_db"] = -20.0
        for key, group, default in (("cutoff", "power_rule", 0.5), ("zeros", "encoder", "coin")):
            scheme |= {key: default} if new[group] and key in scheme else {}

    fading = new["fading"] = new["channel"]["fading"]
    if fading["_target_"] == "floa_flower.radio.Rician":
        fading["in_phase"] = True
    elif fading["_target_"] == "floa_flower.radio.Replay":
        fading["add_path_loss"] = new["channel"]["path_loss"] is not None
    return new
