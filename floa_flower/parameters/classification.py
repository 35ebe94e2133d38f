"""Decides which tensors the radio carries, which bypass it, which are frozen, and which are tied."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.parameters import Model
from floa_flower.parameters.normalization import find_named_statistics, find_positional_statistics

MIN_TIED_SIZE = 4  # Smaller tensors are too often equal by coincidence.


@dataclass(frozen=True)
class TensorClassification:
    """The role of each tensor, by the model's names.

    Attributes:
        bypassing: Tensors that are averaged exactly.
        counters: Those that bypass because they contain integers.
        statistics: Those that are normalization statistics, or that the user's `bypass` names.
        variances: Those that must not be negative.
        ambiguous: Positive vectors in a list that may or may not be variances.
        tensor_count: The number of tensors in the model.
        equal_groups: Groups of tensors that are equal when sent. Only training shows whether they are tied.
        ties: For each tied tensor, the first of its names.
        differences: Whether replies contain deltas, and not models.
        frozen: Tensors that no device changes, and that are therefore not sent at all.
    """

    bypassing: list[str] = field(default_factory=list)
    counters: list[str] = field(default_factory=list)
    statistics: list[str] = field(default_factory=list)
    variances: list[str] = field(default_factory=list)
    ambiguous: list[str] = field(default_factory=list)
    tensor_count: int = 0
    equal_groups: list[list[str]] = field(default_factory=list)
    ties: dict[str, str] = field(default_factory=dict)
    differences: bool = False
    frozen: list[str] = field(default_factory=list)

    def rename(self, names: Mapping[str, str]) -> TensorClassification:
        """Return what the next round inherits, under the new `names`."""
        roles = ("bypassing", "counters", "statistics", "variances", "frozen")
        lists: dict[str, Any] = {role: [names[n] for n in getattr(self, role) if n in names] for role in roles}
        ties = {names[name]: names[first] for name, first in self.ties.items() if name in names and first in names}
        return TensorClassification(**lists, tensor_count=len(names), ties=ties)


def classify_tensors(
    models: Sequence[Model],
    bypass: Collection[str | int] = (),
    differences: bool = False,
    previous: TensorClassification | None = None,
    *,
    frozen: Collection[str | int] = (),
    ties: Mapping[str, str] | None = None,
) -> TensorClassification:
    """Classify the tensors of the models that a round sends.

    Args:
        models: The distinct models, which have the same tensors.
        bypass: Further tensors to average exactly, by name with wildcards or by index.
        differences: Whether replies contain deltas.
        previous: The last round's classification, since a trained statistic is no longer recognizable.
        frozen: Tensors that no device changes, named as in `bypass`. They have no other role.
        ties: For each tied tensor, the first of its names, where that is known. None leaves it to the replies.

    Returns:
        The classification.

    Raises:
        ValueError: If an entry of `bypass` or `frozen` matches no tensor.
    """
    model, previous = models[0], previous or TensorClassification()
    frozen_names = {*previous.frozen, *_resolve_patterns("frozen", model, frozen)}
    counters = [name for name, tensor in model.items() if tensor.dtype.kind in "biu" or name in previous.counters]
    statistics, variances = find_named_statistics(model)
    ambiguous: list[str] = []
    if len(model) != previous.tensor_count:  # Training changes the signs that the layouts are recognized by.
        by_index, variances_by_index, ambiguous = find_positional_statistics(model, counters)
        statistics, variances = statistics | by_index, variances | variances_by_index
    statistics.update(previous.statistics, _resolve_patterns("bypass", model, bypass))
    model = {name: tensor for name, tensor in model.items() if name not in frozen_names}
    bypassing = statistics.union(counters, previous.bypassing)
    bypassing.update(
        name for name, tensor in model.items() if tensor.dtype.kind == "c" or not np.isfinite(tensor).all()
    )
    candidates: dict[object, list[str]] = {}
    for name, tensor in model.items():
        if name not in bypassing and tensor.size >= MIN_TIED_SIZE:
            key = (tensor.shape, tensor.flat[:MIN_TIED_SIZE].tobytes()) if ties is None else ties.get(name, name)
            candidates.setdefault(key, []).append(name)
    groups, known_ties = _find_equal_groups(list(candidates.values()), models), ties or previous.ties
    return TensorClassification(
        bypassing=[name for name in model if name in bypassing],
        counters=[name for name in counters if name in model],
        statistics=[name for name in model if name in statistics],
        variances=[] if differences else [name for name in model if name in variances or name in previous.variances],
        ambiguous=[name for name in ambiguous if name in model],
        tensor_count=len(models[0]),
        equal_groups=groups,
        ties={name: first for name, first in known_ties.items() if any({name, first} <= set(g) for g in groups)},
        differences=differences,
        frozen=[name for name in models[0] if name in frozen_names],
    )


def reclassify_tensors(roles: TensorClassification, model: Model, replies: Sequence[Model]) -> TensorClassification:
    """Correct the counters and ties in `roles` by the `replies` to `model`, for the arrays that they contain."""
    names = [name for name in replies[0] if name not in roles.frozen]
    integral = [name for name in roles.counters if name in names and _is_integral(model[name])]
    fractional = {name for name in integral if not all(_is_integral(reply[name]) for reply in replies)}
    counters = [
        name
        for name in names
        if (name in roles.counters and name not in fractional)
        or (model[name].dtype.kind == "f" and all(reply[name].dtype.kind in "biu" for reply in replies))
    ]
    groups = [[name for name in group if name in names and name not in counters] for group in roles.equal_groups]
    ties = {}
    for first, *others in _find_equal_groups(groups, replies):
        start = 0 if roles.differences else model[first]
        if any(name in roles.ties for name in others) or any((reply[first] != start).any() for reply in replies):
            ties.update(dict.fromkeys(others, first))
    bypassing = [name for name in names if name in counters or (name in roles.bypassing and name not in fractional)]
    return replace(roles, bypassing=bypassing, counters=counters, ties=ties)


def _resolve_patterns(parameter: str, model: Model, patterns: Collection[str | int]) -> list[str]:
    names, resolved = list(model), []
    for pattern in patterns:
        if isinstance(pattern, str):
            matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        else:
            matches = [names[pattern]] if -len(names) <= pattern < len(names) else []
        if not matches:
            raise ValueError(f"{parameter} names {pattern!r}, which matches no array; expected one of {names}")
        resolved += matches
    return resolved


def _find_equal_groups(groups: list[list[str]], models: Sequence[Model]) -> list[list[str]]:
    """Split each group into the subgroups that are equal in every model."""
    equal_groups = []
    for group in groups:
        while len(group) > 1:
            first = group[0]
            equal = [first, *(name for name in group[1:] if all(_is_equal(model, name, first) for model in models))]
            equal_groups += [equal] if len(equal) > 1 else []
            group = [name for name in group if name not in equal]
    return equal_groups


def _is_equal(model: Model, name: str, other: str) -> bool:
    has_both = name in model and other in model
    return has_both and model[name].flat[0] == model[other].flat[0] and np.array_equal(model[name], model[other])


def _is_integral(tensor: NDArray) -> bool:
    return tensor.dtype.kind != "f" or not (np.abs(tensor - np.rint(tensor)) > 0).any()
