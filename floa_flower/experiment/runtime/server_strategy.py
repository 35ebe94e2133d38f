"""The Flower strategy that an experiment wraps, and the state of its optimizer."""

from collections.abc import Mapping
from functools import partial
from inspect import isroutine
from pathlib import PurePath
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords
from numpy.typing import NDArray

from floa_flower.experiment.config.values import Config, build_target
from floa_flower.experiment.errors import RunError
from floa_flower.flower.protocol import records

_UNSAVED = "unsaved"
# The strategy must use the ClientApp's record keys, and must not wait for nodes that have disconnected.
_RECORD_KEYS = {"weighted_by_key": "num-examples", "arrayrecord_key": "arrays", "configrecord_key": "config"}
_FIXED_ATTRIBUTES = {"min_train_nodes": 1, "min_available_nodes": 1, **_RECORD_KEYS}


def build_strategy(config: Config) -> FedAvg:
    """Build the config's strategy, and configure it to sample `devices_per_round` devices."""
    strategy = build_target("strategy", config["strategy"])
    if not isinstance(strategy, FedAvg):
        raise RunError(f"strategy must be flwr.serverapp.strategy.FedAvg or a subclass, got {strategy!r}")
    devices, per_round = config["devices"], config["devices_per_round"]
    for key in config["strategy"].keys() & {*_FIXED_ATTRIBUTES, "fraction_evaluate", "min_evaluate_nodes", "eta_l"}:
        raise RunError(f"strategy.{key} has no effect: the experiment configures sampling, training and evaluation")
    if per_round:
        if per_round > devices:
            raise RunError(f"devices_per_round={per_round} must be at most devices={devices}")
        if strategy.fraction_train != 1:
            raise RunError(f"set devices_per_round={per_round} or fraction_train={strategy.fraction_train}, not both")
        strategy.fraction_train = min(1, (per_round + 0.5) / devices)  # FedAvg rounds its sample size down.
    vars(strategy).update(_FIXED_ATTRIBUTES)
    if strategy.train_metrics_aggr_fn is aggregate_metricrecords:
        # Flower's own aggregation would only repeat the column train_loss, at the cost of a message for each device.
        is_stock = type(strategy).__module__.startswith("flwr.") and "aggregate_train" not in vars(strategy)
        strategy.train_metrics_aggr_fn = None if is_stock else _average_train_loss  # type: ignore[assignment]
    return strategy


def has_default_metrics_function(strategy: FedAvg) -> bool:
    """Return True if `strategy.train_metrics_aggr_fn` is the one that `build_strategy` sets."""
    return strategy.train_metrics_aggr_fn is _average_train_loss


def get_optimizer_state(strategy: FedAvg, initial_attributes: Mapping[str, Any]) -> dict[str, NDArray]:
    """Copy the strategy's arrays and its changed numbers, under keys of the form ATTRIBUTE/KIND/KEY."""
    state: dict[str, NDArray] = {}
    for name, value in vars(strategy).items():
        is_setting = isinstance(value, int | float | str | tuple | PurePath) and value == initial_attributes.get(name)
        if not (value is None or is_setting or isroutine(value) or isinstance(value, partial)):
            kind, members = _decompose_attribute(value)
            state |= {f"{name}/{kind}/{key}": np.array(member) for key, member in members.items()}
    return state


def _decompose_attribute(value: Any) -> tuple[str, Mapping[Any, Any]]:
    if isinstance(value, ArrayRecord):
        return "record", records.parse_model(value)
    if isinstance(value, np.ndarray | np.generic | int | float):
        return "array" if isinstance(value, np.ndarray) else "number", {"": value}
    if type(value) is list or (type(value) is dict and all(isinstance(key, str) for key in value)):
        members = value if isinstance(value, dict) else dict(enumerate(value))
        if all(isinstance(member, np.ndarray | np.generic | int | float) for member in members.values()):
            return type(value).__name__, members
    return _UNSAVED, {"": 0}


def restore_optimizer(strategy: FedAvg, state: Mapping[str, NDArray]) -> None:
    """Set the attributes that `get_optimizer_state` returned. Raise RunError if one could not be saved."""
    attributes: dict[tuple[str, str], dict[str, NDArray]] = {}
    for path, array in state.items():
        name, kind, key = path.split("/", 2)
        if kind == _UNSAVED:
            raise RunError(
                f"cannot resume: the strategy's attribute {name} could not be saved. A checkpoint supports numbers, "
                "NumPy arrays, lists and dicts of those, and ArrayRecords"
            )
        attributes.setdefault((name, kind), {})[key] = array.copy()
    rebuild: dict[str, Any] = {
        "record": records.build_record,
        "dict": dict,
        "list": lambda members: list(members.values()),
        "array": lambda members: members[""],
        "number": lambda members: members[""].item(),
    }
    for (name, kind), members in attributes.items():
        setattr(strategy, name, rebuild[kind](members))


def _average_train_loss(replies: list[RecordDict], weight_key: str) -> MetricRecord:
    metrics: list[Any] = [reply["metrics"] for reply in replies]
    loss = np.average([row["train-loss"] for row in metrics], weights=[row[weight_key] for row in metrics])
    return MetricRecord({"train-loss": float(loss)})
