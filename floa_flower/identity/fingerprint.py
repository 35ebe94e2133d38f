"""A digest of an object, of everything that it contains, and of the user's code that it can reach."""

import ast
import copyreg
import inspect
import io
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import cached_property, lru_cache
from hashlib import sha256
from pathlib import Path, PurePath
from textwrap import dedent
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.identity.references import (
    STABLE_PACKAGES,
    get_package,
    is_user_class,
    is_user_function,
    is_user_module,
    iter_references,
    scan_code,
)

_SCALARS = (int, float, complex, str, bool, type(None), range, slice, type(...))
_LOCKS = (threading.Lock, type(threading.RLock()))
_CACHED_FUNCTION: Any = type(lru_cache(len))
# Global containers that were empty when first seen, and that the user's code fills: caches and logs, by id.
_scratch_containers: dict[int, Any] = {}
_METHODS = (FunctionType, staticmethod, classmethod, property)


@dataclass(frozen=True)
class Fingerprint:
    """The identity of an object.

    Attributes:
        python: The interpreter that compiled the code.
        bytecode: A digest of the values and of the code as loaded, which a later edit of its file cannot change.
        source: The same with source text in place of bytecode, to compare across interpreters. Empty if a function
            has no source.
        unreadable: The type of a value that could not be read, such as an open file. Empty if there is none.
    """

    python: str
    bytecode: str
    source: str
    unreadable: str = ""

    def matches(self, other: Fingerprint) -> bool:
        """Return True only if both objects were read in full and are the same."""
        if self.unreadable or other.unreadable:
            return False
        return self.bytecode == other.bytecode if self.python == other.python else "" != self.source == other.source


def compute_fingerprint(value: Any, tensors: list[NDArray] | None = None) -> Fingerprint:
    """Compute the identity of `value`.

    Args:
        value: Any object, class or function.
        tensors: If given, receives the values of real torch tensors, which are then not in the digests.

    Returns:
        The fingerprint. It does not cover files or environment variables that the code reads when it runs.
    """
    hasher = _Hasher(tensors)
    try:
        hasher.add(value)
    except RecursionError:
        hasher.unreadable = "deeply nested object"
    source = hasher.source.hexdigest()[:16] if hasher.has_source else ""
    return Fingerprint(sys.implementation.cache_tag, hasher.bytecode.hexdigest()[:16], source, hasher.unreadable)


class _Hasher:
    def __init__(self, tensors: list[NDArray] | None) -> None:
        self.bytecode, self.source = sha256(), sha256()
        self.has_source, self.unreadable = True, ""
        self._tensors = tensors
        self._visited: dict[int, tuple[int, Any]] = {}  # It keeps temporaries alive, so that no id is used twice.

    def add(self, value: Any) -> None:
        if id(value) in _scratch_containers or (isinstance(value, list | dict | set) and not value):
            self._write("empty")
        elif type(value) in _SCALARS or isinstance(value, np.generic | np.dtype | PurePath):
            self._write(repr(value))
        elif type(value) is bytes:
            self._write(sha256(value).hexdigest())
        elif type(value) is tuple:
            self._add_items("tuple", value)
        elif type(value) in (set, frozenset):
            self._add_items("set", sorted(value, key=lambda item: compute_fingerprint(item).bytecode))
        elif id(value) in self._visited:
            self._write(f"reference {self._visited[id(value)][0]}")
        else:
            self._visited[id(value)] = len(self._visited), value
            self._add_object(value)

    def _write(self, text: str) -> None:
        for digest in (self.bytecode, self.source):
            digest.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))

    def _add_items(self, tag: str, items: Iterable[Any]) -> None:
        self._write(tag)
        for item in items:
            self.add(item)
        self._write("end")

    def _add_object(self, value: Any) -> None:
        torch = sys.modules.get("torch")
        if type(value) in (list, dict):
            self._add_items(type(value).__name__, value.items() if isinstance(value, dict) else value)
        elif isinstance(value, np.ndarray):
            self._add_items(
                "array", (value.dtype, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes())
            )
        elif torch and isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif isinstance(value, ModuleType):
            variables = sorted(vars(value).items()) if is_user_module(value.__name__) else ()
            self._add_items(value.__name__, (item for item in variables if not item[0].startswith("__")))
        elif isinstance(value, weakref.ref):
            self.add(value())
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, MethodType):
            self._add_items("method", (value.__func__, value.__self__))
        elif isinstance(value, property | cached_property):
            self._add_items("property", (getattr(value, name, None) for name in ("fget", "fset", "func")))
        elif isinstance(value, (MemberDescriptorType, *_LOCKS)) or _is_output_stream(value):
            self._write(type(value).__name__)
        elif isinstance(value, Enum):
            self._add_items("member", (type(value), value.name, value.value))
        elif isinstance(value, staticmethod | classmethod | _CACHED_FUNCTION):
            self._add_items(type(value).__name__, [value.__wrapped__])
        elif is_dataclass(value) and get_package(type(value).__module__) == "floa_flower":
            self._add_instance(value, {item.name: getattr(value, item.name) for item in fields(value) if item.compare})
        elif torch and isinstance(value, torch.nn.Module):
            # Hooks are keyed by a process-wide counter.
            state = {k: list(v.values()) if "hooks" in k and isinstance(v, dict) else v for k, v in vars(value).items()}
            self._add_instance(value, state | {"training": None})
        else:
            self._add_reduced(value)

    def _add_tensor(self, tensor: Any) -> None:
        values = tensor.detach().to_dense().cpu()
        array = (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy(force=True)
        hooks = list((tensor._backward_hooks or {}).values())
        self._add_items("tensor", (str(tensor.dtype), array.shape, tensor.requires_grad, hooks))
        if self._tensors is not None and array.dtype.kind != "c":
            self._tensors.append(array)
        else:
            self.add(array)

    def _add_reduced(self, value: Any) -> None:
        try:
            reducer: Any = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            self.unreadable = self.unreadable or type(value).__name__
            return
        if isinstance(reduced, str):
            self._write(reduced)
            return
        constructor, arguments, state, *iterators = (*reduced, None, None, None)[:5]
        self._add_items("object", (constructor, arguments, *(list(items or ()) for items in iterators)))
        if isinstance(state, dict) and all(isinstance(name, str) for name in state):
            self._add_instance(value, state)
        else:
            self.add(state)

    def _add_instance(self, value: Any, state: Mapping[str, Any]) -> None:
        kind = type(value)
        # Libraries gain attributes between releases, and these are unset by default.
        is_extensible = any(get_package(base.__module__) in ("floa_flower", "flwr", "torch") for base in kind.__mro__)
        attributes = [
            (name, item)
            for name, item in sorted(state.items())
            if not (is_extensible and _is_unset(item)) and not isinstance(getattr(kind, name, None), cached_property)
        ]
        self._add_items("instance", (kind, *attributes))

    def _add_class(self, kind: type) -> None:
        if not is_user_class(kind):
            self._write(_format_library_name(kind.__module__, kind.__qualname__))
            return
        members = [
            (name, member)
            for name, member in sorted(vars(kind).items())
            if not name.startswith(("__annotate", "_abc_")) and (name[:2] != "__" or isinstance(member, _METHODS))
        ]
        self._add_items(kind.__name__, (*kind.__bases__, *members))

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        if code.co_qualname.startswith("__create_fn__"):  # Generated from a dataclass's fields.
            return
        if not is_user_function(function):
            self._write(_format_library_name(function.__globals__.get("__name__", ""), code.co_qualname))
        else:
            self.bytecode.update(_serialize_code(code).encode(errors="backslashreplace"))
            self.source.update((source := _read_source(code)).encode(errors="backslashreplace"))
            self.has_source &= bool(source)
            variables = [(name, namespace[name]) for namespace, name in iter_references(function) if name in namespace]
            if scan_code(code).mutates_containers:
                _scratch_containers.update(
                    {id(v): v for _, v in variables if isinstance(v, list | dict | set) and not v}
                )
            # Of a module, only the attributes that the function can read count.
            variables = [(name, v.__name__ if isinstance(v, ModuleType) else v) for name, v in variables]
            self._add_items("function", (function.__defaults__, function.__kwdefaults__, vars(function), *variables))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                self.add(cell.cell_contents)


def _is_output_stream(value: Any) -> bool:
    return isinstance(value, io.IOBase) and not value.closed and not value.readable()


def _is_unset(value: Any) -> bool:
    return value is None or value is False or (isinstance(value, list | dict | set) and not value)


@lru_cache(maxsize=4096)
def _format_library_name(module_name: str, name: str) -> str:
    """Name it by its package. Outside `STABLE_PACKAGES`, the release and the defining file count too."""
    package = get_package(module_name)
    if package in STABLE_PACKAGES:
        return f"{package}.{name}"
    contents = Path(str(sys.modules[module_name].__file__)).read_bytes()
    return f"{package}.{name} {getattr(sys.modules[package], '__version__', '')} {sha256(contents).hexdigest()}"


def _serialize_code(value: Any) -> str:
    """Serialize a code object or one of its constants, without line numbers or file names."""
    if isinstance(value, CodeType):
        constants = list(map(_serialize_code, value.co_consts))
        return repr((value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames, constants))
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


@lru_cache(maxsize=4096)
def _read_source(code: CodeType) -> str:
    try:
        source = dedent(inspect.getsource(code))
    except OSError, SyntaxError:
        return ""
    with suppress(SyntaxError):  # A lambda's lines need not be a statement.
        return ast.unparse(ast.parse(source))
    return source
