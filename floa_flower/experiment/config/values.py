"""Helpers for configs. A config is a plain nested dict, in which a node with a `_target_` names a callable."""

import re
import warnings
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from inspect import Parameter, isclass, signature
from typing import Any

from hydra.utils import instantiate

from floa_flower.experiment.errors import wrap_errors

type Config = dict[str, Any]
# These do not affect the results.
RUNTIME_ONLY_KEYS = ("output_dir", "resume", "workers", "round_timeout_s", "dataset.root", "cohort_memory_mb")
PINNED = "pinned"  # In a migrated config, the keys that keep the defaults of an earlier release.
NETWORK_GROUPS = ("selection", "computing", "downlink", "attack", "defense", "interference", "privacy")
NATURAL_PARTITION = "floa_flower.experiment.data.partitions.natural"
LABEL_KEY = "_label_"  # The display name of an object, where it differs from the name in its `_target_`.
_MISSING_PATTERN = re.compile(r"\\*\?\?\?")


def build_target(subject: str, node: Mapping[str, Any], **arguments: Any) -> Any:
    """Call the `_target_` of `node`. Any exception becomes a RunError whose message starts with `subject`."""
    with wrap_errors(subject), warnings.catch_warnings():
        # A config may name any of the user's code, so no whitelist fits. Hydra still refuses targets such as `exec`.
        warnings.filterwarnings("ignore", r"(?s).*with no\s+_execution_whitelist_", UserWarning)
        return instantiate(escape_values(_strip_labels(node)), _convert_="all", **arguments)


def bind_target(subject: str, node: Mapping[str, Any]) -> partial:
    """Bind the `_target_` of `node` to its settings. Hydra's partial would spend 0.5 ms validating each call."""
    bound = build_target(subject, node, _partial_=True)
    return partial(bound.func, *bound.args, **bound.keywords)


def resolve_callable(subject: str, node: Mapping[str, Any]) -> Callable:
    """Return the function that `node` names with its settings bound, or the instance if it names a class or object."""
    bound = bind_target(subject, node)
    return build_target(subject, node) if isclass(bound.func) or "given" in node else bound


def get_parameters(function: Callable) -> Mapping[str, Parameter]:
    """Return the parameters of `function`, even if its annotations name types that are not imported at run time."""
    return signature(function, annotation_format=Format.FORWARDREF).parameters


def get_short_name(target: str) -> str:
    """Return the last component of a dotted name."""
    return target.rsplit(".", 1)[-1]


def get_label(node: Mapping[str, Any]) -> str:
    """Return the display name of the config node of a group."""
    return node.get(LABEL_KEY) or get_short_name(node["_target_"])


def escape_text(text: str) -> str:
    """Return the string that OmegaConf resolves to `text`: neither an interpolation nor the missing value."""
    return f"\\{text}" if _MISSING_PATTERN.fullmatch(text) else re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def unescape_text(text: str) -> str:
    """Invert `escape_text`. Text that contains an interpolation is returned unchanged."""
    literal = text.removeprefix("\\") if _MISSING_PATTERN.fullmatch(text) else re.sub(r"(\\*)\1\\\$\{", r"\1${", text)
    return literal if escape_text(literal) == text else text


def escape_values(value: Any) -> Any:
    """Return a copy of a resolved config with every string escaped, so that OmegaConf does not resolve it again."""
    if isinstance(value, Mapping):
        return {key: escape_values(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(escape_values, value))
    return escape_text(value) if isinstance(value, str) else value


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert {"a": {"b": 1}} to {"a.b": 1}."""
    flat = {}
    for key, value in config.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


def list_targets(config: Config, groups: Iterable[str]) -> list[str]:
    """Return every `_target_` in or under the `groups` of `config`."""
    return [value for key, value in flatten({group: config[group] for group in groups}).items() if "._target_" in key]


def format_differences(before: Config, after: Config, ignored: tuple[str, ...] = ()) -> str:
    """List the settings that differ, for an error message. Return "" if only `ignored` or runtime-only keys do."""
    old, new = flatten(before), flatten(after)
    ignored = (*RUNTIME_ONLY_KEYS, PINNED, *ignored)
    keys = [key for key in old | new if key not in ignored and old.get(key) != new.get(key)]
    keys = [key for key in keys if key in old or get_short_name(key) != LABEL_KEY]  # Format 2 stored no labels.
    return "; ".join(f"{key} was {old.get(key)!r}, is {new.get(key)!r}" for key in keys)


def _strip_labels(node: Any) -> Any:
    if not isinstance(node, Mapping):
        return node
    return {key: _strip_labels(child) for key, child in node.items() if key != LABEL_KEY}
