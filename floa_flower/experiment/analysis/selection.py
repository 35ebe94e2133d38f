"""Selection of runs by their settings: the `where` option of a report."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from floa_flower.experiment.config.values import get_short_name
from floa_flower.experiment.errors import RunError
from floa_flower.validation import format_suggestion

type Conditions = str | Sequence[str] | Mapping[str, Any]  # "KEY=A,B", several of those, or {KEY: A or [A, B]}.


def select_indices(all_settings: Sequence[Mapping[str, Any]], where: Conditions | None) -> list[int]:
    """Return the indices of the runs that meet every condition.

    Args:
        all_settings: each run's settings by dotted key. A tuple lists alternative names of one value.
        where: the accepted values of each key. A run that lacks a key has the value `none`.

    Returns:
        The indices, in ascending order.

    Raises:
        RunError: if a key is unknown or ambiguous, no run has one of the values, or no run meets all conditions.
    """
    indices, conditions = set(range(len(all_settings))), _parse_conditions(where)
    keys = list(dict.fromkeys(key for settings in all_settings for key in settings))
    for name, values in conditions:
        key, matching = _resolve_key(name, keys), set()
        stored = [value if isinstance(value := settings.get(key), tuple) else (value,) for settings in all_settings]
        for value in values:
            matches = {index for index, names in enumerate(stored) if value in names and isinstance(value, str)}
            matches = matches or {i for i, names in enumerate(stored) if _normalize(value) in map(_normalize, names)}
            if not matches:
                known = dict.fromkeys("none" if pd.isna(item) else str(item) for names in stored for item in names)
                raise RunError(f"where {name}={value}: no run has that value; use one of {', '.join(known)}")
            matching |= matches
        indices &= matching
    if not indices:
        text = " and ".join(f"{name}={','.join(map(str, values))}" for name, values in conditions)
        raise RunError(f"where {text}: no run meets all of these conditions; remove one, or add values to it")
    return sorted(indices)


def _parse_conditions(where: Conditions | None) -> list[tuple[str, list]]:
    if isinstance(where, Mapping):
        pairs = list(where.items())
    else:
        texts = where if isinstance(where, list | tuple) else [] if where is None else [where]
        pairs = [str(text).partition("=")[::2] for text in texts]
        pairs = [(name.strip(), [value.strip() for value in values.split(",")]) for name, values in pairs]
    conditions = []
    for name, value in pairs:
        values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if not name or not values or "" in values:
            raise RunError(f"where expects KEY=VALUE or KEY=A,B, got the key {name!r} and the values {values!r}")
        conditions.append((str(name), values))
    return conditions


def _resolve_key(name: str, keys: Sequence[str]) -> str:
    matches = [name] if name in keys else [key for key in keys if get_short_name(key) == name]
    if len(matches) > 1:
        raise RunError(f"where {name}: the key is ambiguous; use one of {', '.join(matches)}")
    if not matches:
        remedy = format_suggestion(name, keys) or "; use a key of the runs' configs, such as scheme or seed"
        raise RunError(f"where {name}: no run has that setting{remedy}")
    return matches[0]


def _normalize(value: Any) -> float | str:
    """Return a value that is equal for "10" and 10.0, and for an option such as no_fading and its class NoFading."""
    if not pd.api.types.is_scalar(value) or not pd.isna(value):
        with suppress(ValueError):
            return float(str(value))
        return "none" if value == "null" else str(value).replace("_", "").casefold()
    return "none"
