"""`help()` on a public name gives its arguments and its result. ruff checks the form of those sections."""

import functools
import inspect
import re
from annotationlib import Format
from dataclasses import fields, is_dataclass
from importlib import import_module

import pytest

PUBLIC_MODULES = ("", ".schemes", ".radio", ".radio.misaligned", ".rounds", ".channels", ".experiment")


def list_public_callables():
    objects = [getattr(import_module("floa_flower.radio.bounds"), name) for name in ("MoaaBounds", "MisalignedBounds")]
    for module in (import_module(f"floa_flower{suffix}") for suffix in PUBLIC_MODULES):
        objects += filter(callable, (getattr(module, name) for name in module.__all__))
    for kind in list(filter(inspect.isclass, objects)):
        inherited = {name for base in kind.__mro__[1:] for name in vars(base)}
        names = [name for name in vars(kind) if not name.startswith("_") and name not in inherited]
        objects += [member for name in names if inspect.isroutine(member := getattr(kind, name))]
    return [item for item in objects if not isinstance(item, functools.cached_property)]


def list_parameters(item):
    if is_dataclass(item):
        return [field.name for field in fields(item) if field.init]
    if inspect.isclass(item) and not inspect.isfunction(item.__init__):
        return []
    parameters = inspect.signature(item.__init__ if inspect.isclass(item) else item, annotation_format=Format.STRING)
    return [name for name in parameters.parameters if name not in ("self", "args", "kwargs")]


@pytest.mark.parametrize("item", list_public_callables(), ids=lambda item: item.__qualname__)
def test_a_public_callable_documents_its_arguments_and_result(item):
    docstring, parameters = inspect.getdoc(item) or "", list_parameters(item)
    assert docstring
    assert [name for name in parameters if not re.search(rf"^\s+\**{name}:", docstring, re.MULTILINE)] == []
    if not inspect.isclass(item) and parameters:
        returns_nothing = inspect.signature(item, annotation_format=Format.STRING).return_annotation == "None"
        assert returns_nothing or re.search("^(Returns|Yields):", docstring, re.MULTILINE)
