"""Helpers that the recipes share."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from inspect import signature
from typing import Any

from floa_flower.radio import Encoder, LinkSettings, PowerRule, Scheme
from floa_flower.validation import format_suggestion


def wrap_recipe[**Settings](build: Callable[Settings, Scheme]) -> Callable[Settings, Scheme]:
    """Decorate a recipe so that it names its scheme and raises ValueError for an unknown setting."""
    known_names = [*signature(build).parameters.keys() - {"link"}, *LinkSettings.__annotations__]

    @wraps(build)
    def build_scheme(*args: Settings.args, **settings: Settings.kwargs) -> Scheme:
        for name in settings.keys() - known_names:
            raise ValueError(f"{build.__name__} has no setting {name}{format_suggestion(name, known_names)}")
        return replace(build(*args, **settings), name=build.__name__)

    return build_scheme


def resolve_component[Role: (Encoder, PowerRule)](custom: Role | None, default: Any, **settings: Any) -> Role:
    """Return `custom`, or else `default` with `settings`. Raise ValueError if `custom` would ignore a setting."""
    configured = replace(default, **settings)
    if custom is None:
        return configured
    for name, value in settings.items():
        if value != getattr(default, name):
            raise ValueError(f"{name}={value} has no effect: {custom} replaces {type(default).__name__}; remove {name}")
    return custom
