"""A copy of the state that a strategy can reach, on which a method can run again without lasting effect."""

import io
import logging
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import partial
from inspect import isroutine
from queue import Queue
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid

from floa_flower.flower.adapters.read_monitor import ReadMonitor
from floa_flower.flower.protocol import records
from floa_flower.identity.references import is_user_class, is_user_function, iter_references

type Leaves = dict[str, Any]  # Arrays and scalars, by their path.
_UNBOUND = object()
_NOT_STATE = (type, ModuleType, Grid, ClientManager, ClientProxy, logging.Logger, ReadMonitor)


class TrialError(ValueError):
    """A strategy's aggregation cannot be called again."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"OverTheAir verifies a strategy's aggregation by calling it again on a copy, but {reason}. If it "
            "needs only the weighted mean of the replies, pass check_linearity=False, with differences=False or True"
        )


@dataclass(frozen=True)
class _Variable:
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]


class StrategySnapshot:
    """Copies a strategy's attributes, and the class attributes, globals and closure variables of its code.

    What cannot be copied, such as a lock or an open file, is shared.
    """

    def __init__(self, strategy: object) -> None:
        self._shared: dict[int, Any] = {id(strategy): strategy, id(_UNBOUND): _UNBOUND}
        self._generators = _find_generators()
        self._variables = [*_find_variables(strategy), *self._generators]
        values = [variable.get() for variable in self._variables]
        self._values = self._copy(values)

    @contextmanager
    def replay(self) -> Iterator[None]:
        """Bind every variable to a new copy of its saved value, and silence prints and logs, until the block ends."""
        for value in self._shared.values():
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                raise TrialError(f"it uses a {type(value).__name__} iterator, which cannot be copied")
        current, log_level = [variable.get() for variable in self._variables], logging.root.manager.disable
        try:
            self._bind(deepcopy(self._values, dict(self._shared)))
            logging.disable()
            with redirect_stdout(io.StringIO()):
                yield
        finally:
            logging.disable(log_level)
            self._bind(current)

    def collect_leaves(self, **outputs: Any) -> Leaves:
        """Return every array and scalar in the variables' present values and in `outputs`."""
        roots = [(item.name, item.get()) for item in self._variables if item not in self._generators]
        stack, visited = [*roots, *outputs.items()], dict(self._shared)
        leaves: Leaves = {}
        while stack:
            path, value = stack.pop()
            if isinstance(value, bytes) and value.startswith(np.lib.format.MAGIC_PREFIX):
                leaves[path] = records.parse_array(value)
            elif isinstance(value, int | float | complex | str | bytes | set | frozenset | np.ndarray | np.generic):
                leaves[path] = value
            elif id(value) not in visited and not isinstance(value, _NOT_STATE) and not isroutine(value):
                visited[id(value)] = value
                if hasattr(type(value), "__array__"):
                    with suppress(Exception):  # A sparse or lazy tensor has no NumPy form.
                        leaves[path] = np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
                else:
                    stack += [(f"{path}.{key}", child) for key, child in _list_children(value)]
        return leaves

    def _bind(self, values: list[Any]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.set(value)

    def _copy(self, value: Any) -> Any:
        """Return a deep copy, after adding whatever cannot be copied to `_shared`."""
        with suppress(Exception):
            return deepcopy(value, dict(self._shared))
        self._shared[id(value)] = value
        is_container = isinstance(value, Mapping | list | tuple | deque | Queue | MethodType) or is_user_class(
            type(value)
        )
        if is_container and not isinstance(value, _NOT_STATE):
            for key, child in _list_children(value):
                self._copy(key)
                self._copy(child)
            with suppress(Exception):
                duplicate = deepcopy(value, {key: item for key, item in self._shared.items() if item is not value})
                del self._shared[id(value)]
                return duplicate
        return value


def _list_children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    if isinstance(value, MethodType):
        return [("__self__", value.__self__)]
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in slots)]


def _find_generators() -> list[_Variable]:
    generators = [
        _Variable("random", random.getstate, random.setstate),
        _Variable("numpy.random", np.random.get_state, np.random.set_state),
    ]
    torch = sys.modules.get("torch")
    return generators + ([_Variable("torch.random", torch.get_rng_state, torch.set_rng_state)] if torch else [])


def _find_variables(strategy: object) -> Iterator[_Variable]:
    """Follow containers, objects and functions from `strategy`, since any of them may lead to a callback."""
    yield _build_contents_variable("self", vars(strategy))
    pending: list[Any] = [strategy]
    visited: set[Any] = set()
    for item in pending:
        if id(item) in visited or isinstance(item, int | float | str | bytes | np.ndarray):
            continue
        visited.add(id(item))
        for key, variable in _list_code_variables(item):
            if key not in visited:
                visited.add(key)
                pending.append(value := variable.get())
                if not isinstance(value, (*_NOT_STATE, property)) and not isroutine(value):
                    yield variable
        if isinstance(item, BuiltinMethodType) and isinstance(item.__self__, list | dict | set | deque):
            yield _build_contents_variable(item.__qualname__, item.__self__)  # `deepcopy` shares a builtin method.
        elif isroutine(item) or isinstance(item, partial):
            pending += [getattr(item, name, None) for name in ("__func__", "__self__", "__wrapped__", "func", "args")]
        elif (
            isinstance(item, Mapping | list | tuple | deque | SimpleNamespace)
            or is_user_class(type(item))
            or item is strategy
        ):
            pending += [*type(item).__mro__, *(child for _, child in _list_children(item))]


def _build_contents_variable(name: str, container: Any) -> _Variable:
    def set_contents(contents: Any) -> None:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)

    return _Variable(name, partial(copy, container), set_contents)


def _list_code_variables(item: Any) -> Iterator[tuple[Any, _Variable]]:
    """Yield the variables of a user's class or function, each with a key that identifies it."""
    if isinstance(item, type) and is_user_class(item):
        for name, value in vars(item).items():
            if isroutine(value) or not name.startswith(("__", "_abc_")):
                get_value = partial(vars(item).__getitem__, name)
                yield (
                    (id(item), name),
                    _Variable(f"{item.__name__}.{name}", get_value, partial(type.__setattr__, item, name)),
                )
    elif isinstance(item, FunctionType) and is_user_function(item):
        for namespace, name in iter_references(item):
            get_value = partial(namespace.get, name, _UNBOUND)
            yield (id(namespace), name), _Variable(name, get_value, partial(_set_global, namespace, name))
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                (get_value := partial(getattr, cell, "cell_contents"))()
                yield (id(cell), name), _Variable(name, get_value, partial(setattr, cell, "cell_contents"))


def _set_global(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _UNBOUND:
        namespace.pop(name, None)
    else:
        namespace[name] = value
