"""A model as the radio sees it: one vector that it carries, and tensors that bypass it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from floa_flower.parameters import Model
from floa_flower.parameters.classification import TensorClassification
from floa_flower.parameters.matching import ArrayMismatchError
from floa_flower.radio.payload import NotFiniteError, compute_max_abs


@dataclass(frozen=True, eq=False)
class Update:
    """One device's change to the model, before it is encoded.

    Attributes:
        vector: (entries,) the sent model minus the trained one. Finite and read-only.
        changed: (carried tensors,) whether each is nonzero.
        bypassing: The trained value of each bypassing tensor.
    """

    vector: NDArray
    changed: NDArray[np.bool_]
    bypassing: list[NDArray]


class Layout:
    """The position of each carried tensor in the update vector.

    Args:
        model: The model that the round sends.
        roles: The classification of its tensors.
    """

    def __init__(self, model: Model, roles: TensorClassification) -> None:
        self.model, self.roles = model, roles
        excluded = {*roles.bypassing, *roles.ties, *roles.frozen}
        carried = [name for name in model if name not in excluded]
        stops = list(accumulate(model[name].size for name in carried))
        self.slices = {name: slice(stop - model[name].size, stop) for name, stop in zip(carried, stops, strict=True)}
        self.shapes = tuple(model[name].shape for name in carried)
        self.entry_count = stops[-1] if stops else 0
        self.bypassing_count = sum(model[name].size for name in roles.bypassing)
        self.dtype = np.dtype("<f8" if any(model[name].itemsize > 4 for name in carried) else "<f4")

    def compute_update(self, sent: Model, trained: Model) -> Update:
        """Subtract a trained model from the one that was sent.

        Args:
            sent: The device's starting point.
            trained: Its reply, under the model's names and shapes.

        Returns:
            The update.

        Raises:
            ValueError: If it is not finite, or has a negative variance.
            ArrayMismatchError: If it contradicts the classification.
        """
        vector, changed = np.empty(self.entry_count, self.dtype), []
        with np.errstate(all="ignore"):  # An overflow is rejected as not finite.
            for name, span in self.slices.items():
                start = 0 if self.roles.differences else sent[name]
                np.subtract(start, trained[name], out=vector[span].reshape(trained[name].shape), dtype=self.dtype)
                changed.append(compute_max_abs(vector[span]) > 0)
            for name, first in self.roles.ties.items():
                if not np.array_equal(trained[name], trained[first]):
                    raise ArrayMismatchError(
                        f"{name} and {first} are tied in the other replies, but differ in this one"
                    )
            for name in trained.keys() & self.roles.frozen:
                sent_value = np.zeros_like(trained[name]) if self.roles.differences else sent[name]
                if not np.array_equal(
                    trained[name], sent_value.astype(trained[name].dtype, copy=False), equal_nan=True
                ):
                    raise ArrayMismatchError(f"it changed the array {name}, which frozen= names")
            bypassing = [self._cast_losslessly(name, trained[name]) for name in self.roles.bypassing]
        self.validate_bypassing([trained[name] for name in self.roles.bypassing])
        self.validate_bypassing(bypassing)
        vector.flags.writeable = False
        return Update(vector, np.array(changed, bool), bypassing)

    def validate_bypassing(self, tensors: Sequence[NDArray]) -> None:
        """Raise ValueError for an infinity, a NaN or a negative variance, except where the model has one too."""
        for name, tensor in zip(self.roles.bypassing, tensors, strict=True):
            sent = self.model[name]
            if not (np.isfinite(tensor) | (tensor == sent) | np.isnan(sent)).all():
                raise NotFiniteError
            if name in self.roles.variances and ((tensor < 0) & (sent >= 0)).any():
                raise ValueError(
                    f"the variance {name} must not be negative, got {tensor.min():g}; for deltas, set differences=True"
                )

    def unflatten(self, vector: NDArray) -> Model:
        """Return views of the carried tensors in `vector`, with a tied tensor under each of its names."""
        carried = {name: vector[span].reshape(self.model[name].shape) for name, span in self.slices.items()}
        return carried | {name: carried[first] for name, first in self.roles.ties.items()}

    def flatten(self, model: Mapping[str, NDArray]) -> NDArray:
        """Return the (entries,) vector of the carried tensors."""
        return np.concatenate([model[name] for name in self.slices], axis=None, dtype=self.dtype)

    def _cast_losslessly(self, name: str, tensor: NDArray) -> NDArray:
        cast = tensor.astype(self.model[name].dtype, copy=False)
        if cast.dtype.kind in "biu" and np.isfinite(tensor).all() and (cast != tensor).any():
            raise ArrayMismatchError(f"array {name} must fit {cast.dtype} as in the other replies, got {tensor.dtype}")
        return cast
