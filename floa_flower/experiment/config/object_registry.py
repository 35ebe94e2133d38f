"""Python objects as options of the Hydra groups. Forked workers inherit the registry."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from inspect import isclass, isroutine
from typing import Any
from zlib import crc32

from floa_flower.experiment.config.options import register_option
from floa_flower.experiment.config.overrides import drop_overrides, get_key
from floa_flower.experiment.config.values import (
    LABEL_KEY,
    NETWORK_GROUPS,
    Config,
    escape_text,
    get_label,
    unescape_text,
)
from floa_flower.experiment.errors import RunError
from floa_flower.radio import Scheme
from floa_flower.radio.description import describe

GROUPS = (
    *("scheme", "model", "dataset", "strategy", "transform", "encoder", "power_rule", "fading"),
    *("partition", "loss", "metrics", "algorithm", *NETWORK_GROUPS),
)
OPTION_PREFIX = "own_"
_objects: dict[str, Any] = {}


def __getattr__(name: str) -> Any:
    """Resolve the `_target_` path `floa_flower.experiment.config.object_registry.GROUP.NAME`."""
    if name not in GROUPS:
        raise AttributeError(name)
    return _Group(name)


class _Group:
    def __init__(self, group: str) -> None:
        self._group = group

    def __getattr__(self, name: str) -> Any:
        if f"{self._group}.{name}" not in _objects:
            raise RunError(f"this run requires the object {name}; pass it as {self._group}= to run() again")
        return _objects[f"{self._group}.{name}"]


def is_in_use() -> bool:
    """Return True if any object is registered."""
    return bool(_objects)


def label_swept_values(swept: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Return a job's `swept` values for display: an object's label replaces its option name."""
    values = {key: unescape_text(value) if isinstance(value, str) else value for key, value in swept.items()}
    nodes = {key: config[key] for key in swept if key in GROUPS and config[key]}
    return values | {key: get_label(node) for key, node in nodes.items() if node["_target_"].startswith(f"{__name__}.")}


@contextmanager
def register_objects(overrides: Sequence[str], objects: Mapping[str, Any]) -> Iterator[list[str]]:
    """Register `objects` for the block, and yield `overrides` with each object added to its group's options."""
    completed, previous_objects = list(overrides), dict(_objects)
    try:
        for group, value in objects.items():
            if group not in GROUPS:
                raise RunError(f"{group}= takes no object; use one of {', '.join(GROUPS)}, or pass '{group}=...'")
            instances = value if isinstance(value, list) and group != "dataset" else [value]
            items = value.items() if isinstance(value, dict) else [(None, instance) for instance in instances]
            texts = [override.partition("=")[2] for override in completed if get_key(override) == group]
            names = ",".join(texts).split(",")
            labels = {name.rpartition(".")[2] for name in names}
            options = [_register_object(group, key, instance, names, labels) for key, instance in items]
            completed = [*drop_overrides(completed, [group]), f"{group}={','.join(texts + options)}"]
        yield completed
    finally:
        _objects.clear()
        _objects.update(previous_objects)


def _register_object(group: str, key: object, instance: Any, reserved_names: list[str], labels: set[str]) -> str:
    """Register an object under its dict `key` or None, add its label to `labels`, and return its option name."""
    label = "" if key is None else str(key)
    name = re.sub(r"\W", "_", label or _get_default_name(instance), flags=re.ASCII).strip("_") or "own"
    while f"{group}.{name}" in _objects or name in reserved_names:
        name += "_2"
    label = label or name
    while label in labels:
        label += "_2"
    labels.add(label)
    node: dict[str, Any] = {} if label == name else {LABEL_KEY: escape_text(label)}
    is_model_factory = group == "model" and not hasattr(instance, "state_dict")
    is_factory = isclass(instance) or isroutine(instance) or hasattr(instance, "func") or is_model_factory
    if is_factory and group != "transform":
        _objects[f"{group}.{name}"] = instance
    else:
        # A run modifies its strategy, so it gets a copy. A copy of a module would lose its hooks, so a run resets it.
        _objects[f"{group}.{name}"] = lambda given=None: deepcopy(instance) if group == "strategy" else instance
        node = {"given": _neutralize_description(_describe_object(group, instance))} | node
    recipe = instance if is_factory and group == "scheme" else None
    register_option(group, OPTION_PREFIX + name, f"{__name__}.{group}.{name}", recipe, **node)
    return OPTION_PREFIX + name


def _get_default_name(instance: Any) -> str:
    if isinstance(instance, Scheme | tuple | list):
        return instance.name if isinstance(instance, Scheme) else ""
    return getattr(getattr(instance, "func", instance), "__name__", type(instance).__name__)


def _describe_object(group: str, instance: Any) -> Any:
    """Return the JSON value that identifies the object in a stored config."""
    if group == "model":
        from torch.nn.parameter import is_lazy

        tensors = [tensor.flatten() for tensor in instance.state_dict().values() if not is_lazy(tensor)]
        excerpt = str([tensor[:: 1 + len(tensor) // 16].tolist() for tensor in tensors])
        return {"weights": f"{crc32(excerpt.encode()):08x}"}
    if group == "transform":
        return re.sub(r" at 0x\w+|\s+", "", repr(instance))
    return None if group in ("dataset", "partition", "loss", "metrics") else describe(instance, with_link=True)


def _neutralize_description(node: Any) -> Any:
    """Keep Hydra from instantiating or interpolating a description."""
    if not isinstance(node, dict):
        return node.replace("${", "{") if isinstance(node, str) else node
    return {"kind" if key == "_target_" else key: _neutralize_description(value) for key, value in node.items()}
