"""Separates the user's code from libraries, and lists the variables that a function refers to."""

import abc
import dis
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

# Identified by name alone, so that a checkpoint resumes after an upgrade.
STABLE_PACKAGES = sys.stdlib_module_names | {"floa_flower", "flwr", "numpy", "scipy", "torch", "torchvision"}
_SITE_DIRECTORIES = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_MUTATING_METHODS = {"append", "extend", "add", "update", "setdefault"}

type Reference = tuple[dict[str, Any], str]  # A module's namespace, and a name in it.


def get_package(module_name: str | None) -> str:
    """Return the top-level package of a dotted module name."""
    return (module_name or "").partition(".")[0]


def is_user_module(module_name: str | None) -> bool:
    """Return False for the standard library, this package and installed packages."""
    path = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    return get_package(module_name) not in STABLE_PACKAGES and not path.startswith(_SITE_DIRECTORIES)


def is_user_class(kind: type) -> bool:
    """Return whether the user's code defines `kind`. A subclass of an ABC that `type()` builds claims to be in abc."""
    return is_user_module(kind.__module__) or (kind.__module__ == "abc" and kind.__name__ not in vars(abc))


def is_user_function(function: FunctionType) -> bool:
    """Return whether the user's code defines `function`. A decorator's `__module__` is that of what it wraps."""
    return is_user_module(function.__globals__.get("__name__"))


def iter_references(function: FunctionType) -> Iterator[Reference]:
    """Yield the globals that `function` names, and the attributes of the user's modules that it can read."""
    names, namespace = scan_code(function.__code__), function.__globals__
    if {"globals", "eval"} & names.globals:
        yield from ((namespace, name) for name in sorted(namespace) if not name.startswith("_"))
    yield from ((namespace, name) for name in sorted(names.globals))
    modules = [(name, namespace.get(name)) for name in sorted(names.globals)]
    for name, from_list, level in names.imports:
        with suppress(ImportError):
            if level or _is_user_package(get_package(name)):
                imported = __import__(name, namespace, None, from_list, level)
                modules.append(("" if from_list else get_package(name), imported))
    visited = set()
    for alias, module in modules:
        if isinstance(module, ModuleType) and is_user_module(module.__name__) and module not in visited:
            visited.add(module)
            for name, value in sorted(vars(module).items()):
                if name in names.all or (alias in names.values and not name.startswith("__")):
                    modules.append((name, value))
                    yield vars(module), name


@dataclass
class CodeNames:
    """The names in a code object and in the code nested in it.

    Attributes:
        all: Global and attribute names.
        globals: Global names.
        values: Names that are loaded for another purpose than reading an attribute, such as being passed on.
        imports: The module name, the imported names and the level of each import.
        mutates_containers: Whether it assigns an item, or calls a method such as `append`.
    """

    all: set[str]
    globals: set[str]
    values: set[Any]
    imports: list[tuple[str, Any, int]]
    mutates_containers: bool


@lru_cache(maxsize=4096)
def scan_code(code: CodeType) -> CodeNames:
    """Return the names that `code` uses."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    loads = [
        step.argval
        for step, following in pairwise(steps)
        if "LOAD_" in step.opname != "LOAD_CONST" and following.opname != "LOAD_ATTR"
    ]
    names = CodeNames(
        set(code.co_names),
        {step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))},
        {name for loaded in loads for name in (loaded if isinstance(loaded, tuple) else [loaded])},
        [
            (step.argval, steps[i - 1].argval, steps[i - 2].argval)
            for i, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        ],
        any(step.opname == "STORE_SUBSCR" for step in steps) or bool(_MUTATING_METHODS & set(code.co_names)),
    )
    for nested in (scan_code(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        for attribute in ("all", "globals", "values"):
            getattr(names, attribute).update(getattr(nested, attribute))
        names.imports += nested.imports
        names.mutates_containers |= nested.mutates_containers
    return names


def _is_user_package(name: str) -> bool:
    spec = None if name in STABLE_PACKAGES else find_spec(name)
    return spec is not None and not (spec.origin or "").startswith(_SITE_DIRECTORIES)
