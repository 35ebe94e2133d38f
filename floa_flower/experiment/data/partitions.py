"""Partitions of the training set. Each takes (samples,) labels, and returns each device's sample indices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.experiment.config.values import get_parameters, resolve_callable
from floa_flower.experiment.data.samples import Samples
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.radio.randomness import create_generator
from floa_flower.validation import require_count, require_number


def partition_samples(config: Mapping[str, Any], samples: Samples) -> list[NDArray]:
    """Return each device's sample indices under the config's `partition`."""
    labels, devices = samples.strata, config["devices"]
    if devices > len(labels):
        raise RunError(f"devices must be at most the {len(labels)} training samples, got devices={devices}")
    split = resolve_callable("partition", config["partition"])
    with wrap_errors("partition"):
        options = {"device_ids": samples.device_ids} if "device_ids" in get_parameters(split) else {}
        partitions = list(
            map(np.asarray, split(labels.copy(), devices, create_generator(config["seed"], "partition"), **options))
        )
        if len(partitions) != devices:
            hint = "; the validation split may have taken all of an owner's, so leave devices unset" * bool(
                options and config["validation"]
            )
            raise ValueError(f"it gives {len(partitions)} devices their samples, but devices={devices}{hint}")
        for device_id, indices in enumerate(partitions):
            is_vector = indices.ndim == 1 and indices.size and indices.dtype.kind in "iu"
            if not (is_vector and indices.min() >= 0 and indices.max() < len(labels)):
                expected = f"one or more sample indices from 0 to {len(labels) - 1}"
                raise ValueError(f"device {device_id} must get {expected}, got {indices!r:.60}")
    return [indices.astype(np.int64, copy=False) for indices in partitions]


def list_owners(samples: Samples | None) -> NDArray:
    """Return the distinct `device_ids` in ascending order. Under `natural`, device k has the samples of the k-th."""
    return np.unique(_require_device_ids(None if samples is None else samples.device_ids))


def _require_device_ids(device_ids: NDArray | None) -> NDArray:
    if device_ids is None:
        raise RunError(
            "partition=natural requires the owner of each training sample: an array device_ids in the .npz file, or "
            "a data set of (inputs, labels, device_ids)"
        )
    return device_ids


def natural(labels: NDArray, devices: int, rng: np.random.Generator, device_ids: NDArray | None) -> list[NDArray]:
    """Give each device the samples of one owner in the data's `device_ids`."""
    owners = np.unique(_require_device_ids(device_ids), return_inverse=True)[1]
    return np.split(np.argsort(owners, kind="stable"), np.bincount(owners).cumsum()[:-1])


def iid(labels: NDArray, devices: int, rng: np.random.Generator) -> list[NDArray]:
    """Shuffle the samples, and split them evenly."""
    return np.array_split(rng.permutation(len(labels)), devices)


def shards(labels: NDArray, devices: int, rng: np.random.Generator, shards_per_device: int) -> list[NDArray]:
    """Sort by label, split into equal shards, and assign the shards at random (McMahan et al., 2017)."""
    require_count("shards_per_device", shards_per_device)
    if (count := devices * shards_per_device) > len(labels):
        raise ValueError(f"devices * shards_per_device must be at most the {len(labels)} samples, got {count}")
    pieces = np.array_split(np.argsort(labels, kind="stable"), count)
    return [np.concatenate([pieces[i] for i in indices]) for indices in rng.permutation(count).reshape(devices, -1)]


def dirichlet(
    labels: NDArray, devices: int, rng: np.random.Generator, alpha: float, min_samples: int = 1
) -> list[NDArray]:
    """Split each class in Dirichlet(alpha) proportions, and reserve `min_samples` random samples for each device."""
    require_number("alpha", alpha, above=0)
    require_count("min_samples", min_samples)
    if (reserved_count := devices * min_samples) > len(labels):
        raise ValueError(
            f"min_samples={min_samples} with devices={devices} requires {reserved_count} samples, got {len(labels)}"
        )
    owners = np.empty(len(labels), int)
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        owners[indices] = rng.choice(devices, len(indices), p=rng.dirichlet(np.full(devices, alpha)))
    owners[rng.choice(len(labels), reserved_count, replace=False)] = np.arange(reserved_count) % devices
    return np.split(np.argsort(owners, kind="stable"), np.bincount(owners).cumsum()[:-1])
