"""Rebuilds the mean of the devices' models from the decoded update and the tensors that bypass the radio."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from floa_flower.parameters import Model
from floa_flower.parameters.layout import Layout
from floa_flower.radio.memory import Arrays

type ReplyNames = Mapping[str, tuple[str, tuple[int, ...]]]  # For each tensor, its name and shape in the replies.


@dataclass(frozen=True, eq=False)
class DecodedAggregate:
    """The mean reply as the server decoded it.

    Attributes:
        mean: The mean reply, in floats of at least 32 bits.
        starts: For each tensor that changed, the mean of what was sent.
        updates: For the same tensors, `starts` minus `mean`.
        exact: The mean of each bypassing tensor, in its own dtype where that can represent it.
        counters: For each device, its own values of the integer tensors, which the server receives exactly. A blocked
            device sends none, and has the mean.
        dtypes: The dtype of each tensor in the next model.
        is_near_zero: Tells whether the true mean reply is nearer to zero than to what was sent.
    """

    mean: Model
    starts: Model
    updates: Model
    exact: Model
    counters: list[Model]
    dtypes: dict[str, np.dtype]
    is_near_zero: Callable[[], bool]

    def rename(self, names: ReplyNames) -> DecodedAggregate:
        """Return the same values under the names and shapes that the replies use."""
        mean, starts, updates, exact, *counters = (
            {new: model[name].reshape(shape) for name, (new, shape) in names.items() if name in model}
            for model in (self.mean, self.starts, self.updates, self.exact, *self.counters)
        )
        dtypes = {new: self.dtypes[name] for name, (new, _) in names.items()}
        return DecodedAggregate(mean, starts, updates, exact, counters, dtypes, self.is_near_zero)

    def restore_dtypes(self, model: Model) -> Model:
        """Undo the widening of dtypes that Flower's averaging causes in the `model` that a strategy returns."""
        restored = dict(model)
        for name in model.keys() & self.mean.keys():
            tensor, mean = model[name], self.mean[name]
            if tensor.shape != mean.shape or tensor.dtype.kind not in "fc":
                continue
            # Averaging rounds a large integer, and an optimizer turns the infinities of a mask into NaN.
            is_fragile = name in self.exact and (self.exact[name].dtype.kind in "biu" or not np.isfinite(mean).all())
            if is_fragile and is_close(tensor[is_finite := np.isfinite(mean)], mean[is_finite]):
                restored[name] = self.exact[name]
            elif tensor.itemsize >= mean.itemsize:
                restored[name] = _cast_if_lossless(tensor, self.dtypes[name])
        return restored


def reconstruct_mean(
    layout: Layout,
    starts: Sequence[Model],
    estimates: Model,
    bypassing: Sequence[Sequence[NDArray]],
    weights: NDArray,
    server_memory: Arrays | None,
    is_near_zero: Callable[[Model], bool],
) -> DecodedAggregate:
    """Subtract the decoded update from the mean starting point, and average the bypassing tensors.

    Args:
        layout: The round's layout.
        starts: The model that each device started from.
        estimates: The decoded update of each carried tensor that changed.
        bypassing: Each device's bypassing tensors.
        weights: (devices,) weights that add up to 1.
        server_memory: Receives what rounding to float16 drops. None leaves float16 tensors unrounded.
        is_near_zero: `DecodedAggregate.is_near_zero` as a function of the mean starting point.

    Returns:
        The mean, under the model's names.
    """
    exact = {
        name: _cast_if_lossless(
            _average_tensors([tensors[index] for tensors in bypassing], weights), layout.model[name].dtype
        )
        for index, name in enumerate(layout.roles.bypassing)
    }
    start = {name: _convert_to_float(tensor) for name, tensor in _average_starts(layout, starts, weights).items()}
    mean, updates = start | {name: _convert_to_float(tensor) for name, tensor in exact.items()}, dict(estimates)
    for name, estimate in estimates.items():
        mean[name] = np.asarray(start[name] - estimate)
        if layout.model[name].itemsize == 2 and server_memory is not None:
            mean[name] = _round_to_half(mean[name], server_memory, f"float16 remainder/{name}")
    for name in exact.keys() - set(layout.roles.counters):
        if mean[name].dtype.kind == "f" and np.isfinite(mean[name]).all() and (mean[name] != start[name]).any():
            updates[name] = np.asarray(start[name] - mean[name])
    dtypes = {name: tensor.dtype for name, tensor in layout.model.items()}
    changed_starts = {name: start[name] for name in updates}
    indexes = {name: index for index, name in enumerate(layout.roles.bypassing) if name in layout.roles.counters}
    counters = [
        {name: tensors[index].astype(mean[name].dtype) if weight else mean[name] for name, index in indexes.items()}
        for tensors, weight in zip(bypassing, weights, strict=True)
        if indexes
    ]
    return DecodedAggregate(mean, changed_starts, updates, exact, counters, dtypes, partial(is_near_zero, start))


def is_close(tensor: NDArray, other: NDArray) -> bool:
    """Return whether two tensors are equal within the rounding of a mean."""
    return bool(np.allclose(tensor, other, rtol=16 * np.finfo(np.result_type(tensor, np.float16)).eps, atol=0))


def _average_starts(layout: Layout, starts: Sequence[Model], weights: NDArray) -> Model:
    if layout.roles.differences:
        return {name: np.zeros_like(tensor) for name, tensor in layout.model.items()}
    distinct = {id(start): start for start in starts}
    if len(distinct) == 1:
        return {name: starts[0][name].astype(tensor.dtype, copy=False) for name, tensor in layout.model.items()}
    totals: dict[int, float] = defaultdict(float)
    for start, weight in zip(starts, weights, strict=True):
        totals[id(start)] += weight
    return {
        name: _average_tensors([start[name] for start in distinct.values()], np.array([*totals.values()])).astype(
            np.result_type(tensor, np.float32)
        )
        for name, tensor in layout.model.items()
    }


def _average_tensors(tensors: Sequence[NDArray], weights: NDArray) -> NDArray:
    """Average in float64. An entry on which all tensors agree keeps its exact value."""
    first, differs = tensors[0], np.zeros(tensors[0].shape, bool)
    for tensor in tensors[1:]:
        differs |= tensor != first
    if not differs.any():
        return first
    with np.errstate(invalid="ignore"):
        mean = sum(np.float64(weight) * tensor for weight, tensor in zip(weights, tensors, strict=True))
    return np.where(differs, mean, first)


def _round_to_half(tensor: NDArray, memory: Arrays, key: str) -> NDArray:
    """Round with error feedback, since a radio can shrink a step of one ulp to less than half of one."""
    corrected = tensor + memory.get(key, 0)
    with np.errstate(over="ignore"):
        rounded = corrected.astype(np.float16).astype(tensor.dtype)
    memory[key] = np.nan_to_num(corrected - rounded, posinf=0, neginf=0)
    return np.asarray(rounded)


def _convert_to_float(tensor: NDArray) -> NDArray:
    return tensor.astype(np.result_type(tensor, np.float32), copy=False)


def _cast_if_lossless(tensor: NDArray, dtype: np.dtype) -> NDArray:
    """Cast to `dtype`, unless it is an integer type and the tensor has fractions, as a mean of counts may."""
    with np.errstate(all="ignore"):
        if dtype.kind in "fc" or tensor.dtype.kind in "biu":
            cast = tensor.astype(dtype, copy=False)
            return cast if dtype.kind in "fc" or (cast == tensor).all() else tensor
        cast = np.asarray(np.rint(tensor)).astype(dtype)
    return cast if is_close(tensor, cast) else tensor
