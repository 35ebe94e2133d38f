"""Serializes a component's settings to plain values, for result files."""

from dataclasses import fields, is_dataclass
from enum import Enum
from inspect import isroutine
from typing import Any

import numpy as np

from floa_flower.radio.link import Link
from floa_flower.radio.scheme import Scheme


def describe(component: Any, with_link: bool = False) -> Any:
    """Return `component` in config form. A Link is omitted unless `with_link`, since `conditions` reports it."""
    if isinstance(component, Enum):
        return describe(component.value)
    if isinstance(component, np.integer | np.bool_ | np.str_):
        return component.item()
    if isinstance(component, np.floating):
        return float(component)
    if isinstance(component, int | float | str | None):
        return component
    if isroutine(component):
        return component.__name__
    if is_dataclass(component):
        values = {spec.name: getattr(component, spec.name) for spec in fields(component) if spec.compare}
    elif hasattr(component, "__dict__"):
        public = {name: value for name, value in vars(component).items() if name[0] != "_"}
        values = {name: value for name, value in public.items() if isinstance(value, int | float | str)}
    else:
        return repr(component)
    settings = {name: describe(v, with_link) for name, v in values.items() if with_link or not isinstance(v, Link)}
    return {"_target_": component.name if isinstance(component, Scheme) else type(component).__name__, **settings}
