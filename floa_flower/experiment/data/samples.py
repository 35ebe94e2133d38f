"""In-memory data sets, which are validated once on construction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np
import torch

IGNORED_LABEL = -100  # A token that has no label, as in torch's losses.
_MAX_CLASS_COUNT = 100_000
_MAX_VOCABULARY_SIZE = 1_000_000


@dataclass(frozen=True, eq=False)
class Samples:
    """A split of a data set.

    Attributes:
        inputs: (samples, ...) float32, int64 or uint8 values.
        labels: (samples,) or (samples, tokens) int64 class indices, or float32 regression targets of any shape.
        device_ids: (samples,) the number or name of each sample's owner, if the data has owners.
    """

    inputs: torch.Tensor
    labels: torch.Tensor
    device_ids: np.ndarray | None = None

    @classmethod
    def from_arrays(cls, inputs: Any, labels: Any, device_ids: Any = None) -> Samples:
        """Validate array-likes, and convert them to tensors."""
        inputs, labels = _to_tensor("inputs", inputs), _to_tensor("labels", labels)
        if inputs.ndim == 0 or labels.ndim == 0 or not 0 < len(labels) == len(inputs):
            raise ValueError(f"expected one label per input, got shapes {list(labels.shape)} and {list(inputs.shape)}")
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        are_classes = labels.ndim == 1 and (labels.long() == labels).all() and labels.long().min() >= 0
        if labels.ndim > 1 and not labels.is_floating_point():
            are_classes = ((labels.long() >= 0) | (labels.long() == IGNORED_LABEL)).all()
        labels = labels.long() if are_classes else labels.float()
        if device_ids is not None:
            device_ids = _to_ids(device_ids, len(labels))
        return cls(inputs[:, None] if inputs.ndim == 1 else inputs, labels, device_ids)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Any) -> Samples:
        device_ids = None if self.device_ids is None else self.device_ids[indices]
        return Samples(self.inputs[indices], self.labels[indices], device_ids)

    @property
    def strata(self) -> np.ndarray:
        """(samples,) the stratum for partitioning: the class, or else the decile of a sample's first label."""
        if self.labels.ndim == 1 and not self.labels.is_floating_point() and self.labels.max() < _MAX_CLASS_COUNT:
            return self.labels.numpy()
        return self.labels.reshape(len(self), -1)[:, 0].numpy().argsort(kind="stable").argsort() * 10 // len(self)

    def split(self, fraction: float) -> tuple[Samples, Samples]:
        """Return the remaining samples and a stratified `fraction` of them. The split does not depend on the seed."""
        if len(self) * fraction < 1:
            raise ValueError(f"{len(self)} samples are too few to hold out a fraction of {fraction:g}")
        shuffled = np.random.default_rng(0).permutation(len(self))
        indices = shuffled[np.argsort(self.strata[shuffled], kind="stable")]
        is_holdout = np.diff(np.floor(np.arange(-1, len(self)) * fraction + 1e-9)) > 0
        return self[indices[~is_holdout]], self[indices[is_holdout]]


@dataclass(frozen=True, eq=False)
class Data:
    """A data set. `train` is None if only the nodes have training data. `class_names` marks labels as classes."""

    train: Samples | None
    test: Samples
    class_names: Sequence[str] = ()
    validation: Samples | None = None

    def __post_init__(self) -> None:
        if self.train and self.train.inputs.shape[1:] != self.test.inputs.shape[1:]:
            shapes = (tuple(part.inputs.shape[1:]) for part in self.parts)
            raise ValueError("training and test inputs must have one shape, got {} and {}".format(*shapes))
        if self.train and self.train.inputs.dtype != self.test.inputs.dtype:
            raise ValueError(f"training inputs are {self.train.inputs.dtype}, but test inputs {self.test.inputs.dtype}")

    @property
    def parts(self) -> list[Samples]:
        """The training set, if there is one, and the test set."""
        return [part for part in (self.train, self.test) if part]

    @property
    def classes(self) -> list[str]:
        """The class names, or an empty list if the labels are not class indices."""
        if self.class_names or any(part.labels.is_floating_point() for part in self.parts):
            return list(self.class_names)
        count = 1 + max(int(part.labels.max()) for part in self.parts)
        max_count = _MAX_CLASS_COUNT if self.test.labels.ndim == 1 else _MAX_VOCABULARY_SIZE
        return [str(label) for label in range(count if count <= max_count else 0)]

    def select_validation_set(self, fraction: float) -> Data:
        """Return a copy whose test set is the validation set, or else a `fraction` of the training set."""
        if self.validation:
            return replace(self, test=self.validation)
        if self.train is None:
            raise ValueError("validation > 0 requires a training set, but the data set has none")
        return Data(*self.train.split(fraction), self.class_names)

    @cached_property
    def checksum(self) -> int:
        """The CRC-32 of the training and test samples."""
        total = 0
        for part in self.parts:
            # Stored checksums are of float labels wherever a sample has several.
            for tensor in (part.inputs, part.labels.float() if part.labels.ndim > 1 else part.labels):
                total = crc32(tensor.contiguous().numpy().data, total)
        return total


def _to_ids(values: Any, sample_count: int) -> np.ndarray:
    """Convert to an array of numbers or of strings."""
    ids = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    if ids.shape != (sample_count,) or any(item is None or item != item for item in ids.tolist()):
        expected = f"one number or name for each of the {sample_count} samples"
        raise ValueError(f"device_ids must have {expected}, and no NaN or None, got shape {list(ids.shape)}")
    ids = np.array(ids.tolist())
    return np.strings.decode(ids, "utf-8") if ids.dtype.kind == "S" else ids


def _to_tensor(name: str, values: Any) -> torch.Tensor:
    """Convert to a CPU tensor of float32 or int64. uint8 is kept, because it may be pixels."""
    if not isinstance(values, torch.Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must be real numbers, got dtype {array.dtype}")
        values = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    values = values.detach().cpu()
    if values.is_complex():
        raise ValueError(f"{name} must be real numbers, got {values.dtype}; stack the real and imaginary parts")
    if not values.is_floating_point():
        return values if values.dtype == torch.uint8 else values.long()
    if not values.float().sum().isfinite():
        raise ValueError(f"{name} must be finite, but contain NaN or infinity")
    return values.float()
