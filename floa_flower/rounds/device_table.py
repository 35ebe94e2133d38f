"""A number for each device, stored in a component's memory under two keys."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def read_values(memory: dict[str, Any], name: str, device_ids: NDArray, default: float) -> NDArray[np.float64]:
    """Return the (devices,) values stored under `name`, and `default` for a device that has none."""
    if name not in memory:
        return np.full(len(device_ids), default, float)
    known_ids = memory[f"{name} ids"]
    indices = np.minimum(known_ids.searchsorted(device_ids), len(known_ids) - 1)
    return np.where(known_ids[indices] == device_ids, memory[name][indices], default)


def write_values(memory: dict[str, Any], name: str, device_ids: NDArray, values: ArrayLike) -> None:
    """Store the devices' `values` under `name`, and keep those of all other devices."""
    if len(device_ids):
        all_ids = np.concatenate([device_ids, memory.get(f"{name} ids", device_ids[:0])])
        all_values = np.concatenate([np.broadcast_to(values, len(device_ids)), memory.get(name, ())], dtype=float)
        memory[f"{name} ids"], indices = np.unique(all_ids, return_index=True)
        memory[name] = all_values[indices]
