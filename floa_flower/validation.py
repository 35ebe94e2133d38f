"""Validation of settings. Each error names the parameter, the expected value and the received value."""

import math
from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any


def require_number(
    name: str,
    value: Any,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    below: float = math.inf,
    at_most: float = math.inf,
) -> None:
    """Raise ValueError unless `value` is a finite number within the given bounds."""
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (above < number < below and at_least <= number <= at_most):
        bounds = {"above": above, "at least": at_least, "below": below, "at most": at_most}
        interval = " and".join(f" {word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))
        preposition = " of" if interval.startswith(" at ") else ""
        raise ValueError(f"{name} must be a finite number{preposition}{interval}, got {value!r}")


def require_count(name: str, value: Any, *, at_least: int = 1, at_most: int = 2**63 - 1) -> None:
    """Raise ValueError unless `value` is an integer within the given bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
        raise ValueError(f"{name} must be an integer of at least {at_least}, got {value!r}")
    if int(value) > at_most:
        raise ValueError(f"{name} must be at most {at_most}, got {value!r}")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raise ValueError unless `value` is one of `choices`."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")


def require_flag(name: str, value: Any) -> None:
    """Raise ValueError unless `value` is a bool."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, got {value!r}")


def format_suggestion(name: str, known_names: Collection[str]) -> str:
    """Return an error-message suffix that suggests the closest of `known_names`, or "" if none is close to `name`."""
    matches = get_close_matches(name, list(known_names), 1, cutoff=0.4)
    return f"; did you mean {matches[0]}?" if matches else ""


def require_instance(name: str, value: Any, expected_type: type) -> None:
    """Raise ValueError unless `value` is an instance of `expected_type`."""
    if not isinstance(value, expected_type):
        raise ValueError(f"{name} must be an instance of {expected_type.__name__}, got {value!r}")
