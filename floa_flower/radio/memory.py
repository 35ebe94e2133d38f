"""State that persists between rounds. Components are immutable, so that any runtime can checkpoint and move it."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from types import ModuleType
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import Array, is_device_array, to_numpy

type Arrays = dict[str, Array]
NAMESPACES = ("encoder", "alignment", "power_rule", "fading", "uplink")
ROLE_NAMESPACES = ("selection", "downlink", "attack", "interference", "privacy")  # Of the round's roles.
BROADCAST = "broadcast"  # The namespace that all components share, and that the devices receive.
_CONTAINERS = (list, tuple, set, frozenset, deque)


@dataclass(frozen=True, eq=False)
class Memory:
    """The state that one round passes to the next.

    Attributes:
        server: The arrays of the server's components, under the keys "<namespace>/<key>". The namespaces are "encoder",
            "alignment", "power_rule", "fading", "uplink" and "broadcast", and the name of each role of the round.
        devices: The encoder's arrays for each device id. A built-in encoder leaves them on the device of the updates.
    """

    server: Arrays = field(default_factory=dict)
    devices: dict[int, Arrays] = field(default_factory=dict)

    def flatten(self) -> Arrays:
        """Return one mapping for `numpy.savez`, with the keys "server/<key>" and "<device id>/<key>"."""
        return {key: to_numpy(array) for key, array in flatten_memory(self).items()}

    @classmethod
    def from_flat(cls, flat: Mapping[str, NDArray]) -> Memory:
        """Invert `flatten`.

        Args:
            flat: The result of `flatten`, or an archive of it from `numpy.load`.

        Returns:
            A memory that shares its arrays with `flat`.
        """
        memory = cls()
        for key, array in flat.items():
            owner, _, name = key.partition("/")
            (memory.server if owner == "server" else memory.devices.setdefault(int(owner), {}))[name] = array
        return memory


def flatten_memory(memory: Memory) -> Arrays:
    """Return the result of `Memory.flatten`, with each array still on its device."""
    owners = {"server": memory.server} | {str(device): arrays for device, arrays in memory.devices.items()}
    return {f"{owner}/{name}": array for owner, arrays in owners.items() for name, array in arrays.items()}


def copy_arrays(memory: Mapping[str, Any]) -> Arrays:
    """Copy every value to a NumPy array, except device arrays. Raise ValueError for an invalid key or value."""
    arrays = {}
    for name, value in memory.items():
        is_shared = is_device_array(value)  # Only built-in encoders receive it, and they never modify it.
        with suppress(ValueError):  # A ragged sequence.
            arrays[name] = value if is_shared else np.array(value)
        if not (isinstance(name, str) and name in arrays and (is_shared or arrays[name].dtype.kind in "biufc")):
            raise ValueError(f"memory must map strings to numbers or numeric arrays, got {name!r}: {value!r:.60}")
    return arrays


def move_to_host(memory: dict[str, Any]) -> dict[str, Any]:
    """Replace each array of another library in `memory` with a NumPy copy, and return `memory`."""
    memory.update({name: np.array(to_numpy(value)) for name, value in memory.items() if is_device_array(value)})
    return memory


def split_namespaces(server_memory: Mapping[str, NDArray]) -> tuple[dict[str, Arrays], Arrays]:
    """Split `Memory.server` into a dict for each namespace and a dict of the other keys. No array is copied."""
    namespaces: dict[str, Arrays] = {namespace: {} for namespace in (*NAMESPACES, *ROLE_NAMESPACES, BROADCAST)}
    other_arrays = {}
    for flat_key, array in server_memory.items():
        namespace, separator, key = flat_key.partition("/")
        if separator and namespace in namespaces:
            namespaces[namespace][key] = array
        else:
            other_arrays[flat_key] = array
    return namespaces, other_arrays


def join_namespaces(namespaces: Mapping[str, Mapping[str, Any]]) -> Arrays:
    """Copy each namespace's arrays into one dict, under the keys "<namespace>/<key>"."""
    flat = {f"{name}/{key}": array for name, memory in namespaces.items() for key, array in copy_arrays(memory).items()}
    return move_to_host(flat)


def replace_namespace(server_memory: Arrays, namespace: str, memory: Mapping[str, Any]) -> Arrays:
    """Return `server_memory` with a copy of `memory` as one of its namespaces."""
    others = {key: array for key, array in server_memory.items() if not key.startswith(f"{namespace}/")}
    return others | join_namespaces({namespace: memory})


def copy_component[Component](component: Component, **changes: Any) -> Component:
    """Return a changed shallow copy. `dataclasses.replace` would reset a subclass's own `__init__` arguments."""
    duplicate = copy(component)
    for name in vars(component):
        if isinstance(getattr(type(component), name, None), cached_property):
            del vars(duplicate)[name]
    vars(duplicate).update(changes)
    return duplicate


@contextmanager
def forbid_mutation(component: object) -> Iterator[None]:
    """Raise ValueError if the block mutates a user-defined component that is `component` or is nested in it."""
    snapshots = [(custom, _capture_attributes(custom, set())) for custom in iter_custom_components(component)]
    yield
    for custom, old_state in snapshots:
        new_state = _capture_attributes(custom, set())
        if changed_names := [name for name in old_state | new_state if old_state.get(name) != new_state.get(name)]:
            raise ValueError(
                f"{type(custom).__name__} keeps state in itself ({changed_names[0]}), which is lost between processes "
                "and on resume; use sender.memory on a device, or round.memory or demand.memory on the server"
            )


def iter_custom_components(component: object) -> Iterator[object]:
    """Yield `component` if it is user-defined, or else the user-defined components nested in it."""
    if type(component).__module__.startswith("floa_flower."):
        for spec in fields(component) if is_dataclass(component) else ():
            yield from iter_custom_components(getattr(component, spec.name)) if spec.compare else ()
    elif hasattr(component, "__dict__"):
        yield component


def _capture_attributes(owner: object, visited_ids: set[int]) -> dict[str, Any]:
    """Return a fingerprint of each instance and class attribute, except cached properties."""
    attributes = {name: value for base in type(owner).__mro__[::-1] for name, value in vars(base).items()}
    cached_names = {name for name, value in attributes.items() if isinstance(value, cached_property)}
    attributes |= vars(owner)
    state_names = [name for name in attributes if name[:2] != "__" and name not in cached_names]
    return {name: _compute_fingerprint(attributes[name], visited_ids) for name in state_names}


def _compute_fingerprint(value: Any, visited_ids: set[int]) -> Any:
    if isinstance(value, int | float | complex | str | np.generic | None):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, crc32(value.tobytes())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if id(value) in visited_ids or isinstance(value, type | ModuleType):
        return None
    visited_ids = visited_ids | {id(value)}
    if isinstance(value, Mapping):
        return [(repr(key), _compute_fingerprint(item, visited_ids)) for key, item in value.items()]
    if isinstance(value, _CONTAINERS):
        return [_compute_fingerprint(item, visited_ids) for item in value]
    components = [] if callable(value) else iter_custom_components(value)
    return id(value), [_capture_attributes(component, visited_ids) for component in components]
