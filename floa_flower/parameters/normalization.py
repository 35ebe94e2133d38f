"""Finds a model's normalization statistics, which noise could make meaningless or negative."""

import re
from collections.abc import Collection
from itertools import groupby

from floa_flower.parameters import Model

_STATISTIC_NAME = re.compile(r"(running|moving)_(mean|var|variance)(:\d+)?$|num_batches_tracked$|batch_stats\W")
_VARIANCE_NAME = re.compile(r"(?<![a-z])var(iance)?(?=(:\d+|\W+value|_ema\W.*|\W*)$)")
# Consecutive vectors of one length, each written as p if all its entries are positive and as x otherwise.
_LAYER_NORMS = re.compile(r"x*|p*|.?(px)+|pp+x")
_KERAS_BATCH_NORMS = re.compile(r"(?P<first>.?px.p|x{2,4}p)(px.p)*")


def find_named_statistics(model: Model) -> tuple[set[str], set[str]]:
    """Return the names of all statistics, and of the variances among them."""
    statistics = {name for name in model if _STATISTIC_NAME.search(name)}
    for name in model:
        if (mean_name := _VARIANCE_NAME.sub("mean", name)) != name and mean_name in model and "log" not in name:
            statistics |= {name, mean_name}
    return statistics, set(filter(_VARIANCE_NAME.search, statistics))


def find_mean_name(model: Model, variance_name: str) -> str | None:
    """Return the name of the mean that belongs to a variance, or None if the model has none of the same shape."""
    names, name = list(model), _VARIANCE_NAME.sub("mean", variance_name)
    if name == variance_name:  # In a list, the mean precedes the variance.
        name = names[names.index(variance_name) - 1]
    return name if name in model and model[name].shape == model[variance_name].shape else None


def find_positional_statistics(model: Model, counters: Collection[str]) -> tuple[set[str], set[str], list[str]]:
    """Find the statistics in a model whose names are only indexes, by the layouts of torch and Keras.

    Args:
        model: The tensors, in order.
        counters: The names of the integer tensors.

    Returns:
        The names of all statistics, of the variances among them, and of the positive vectors that neither layout
        explains. All are empty if the names are more than indexes.
    """
    names, tensors = list(model), list(model.values())
    is_list = len({re.sub(r"\d+$", "#", name) for name in names}) == 1 and names[0][-1:].isdigit()
    if not is_list:
        return set(), set(), []
    variances, counter_indexes, ambiguous = [], [], []
    has_matrices = any(tensor.ndim > 1 for tensor in tensors)
    for shape, group in groupby(range(len(names)), key=lambda index: tensors[index].shape):
        run = [index for index in group if names[index] not in counters]
        if len(shape) != 1 or not shape[0] or len(run) < 2:
            continue
        signs, end = "".join("p" if (tensors[index] > 0).all() else "x" for index in run), run[-1] + 1
        if end < len(names) and names[end] in counters and tensors[end].size == 1:
            variances.append(run[-1])
            counter_indexes.append(end)
        elif has_matrices and "p" in signs[1:]:
            # In both layouts a bias follows its weight. Flax sorts it before, and lists the statistics apart.
            is_ordered = signs[0] == "p" or (run[0] > 0 and tensors[run[0] - 1].ndim > 1)
            if is_ordered and (match := _KERAS_BATCH_NORMS.fullmatch(signs)):
                variances += run[match.end("first") - 1 :: 4]
            elif not (is_ordered and _LAYER_NORMS.fullmatch(signs)):
                ambiguous += [names[index] for index, sign in zip(run[1:], signs[1:], strict=True) if sign == "p"]
    indexes = [*variances, *(index - 1 for index in variances), *counter_indexes]
    return {names[index] for index in indexes}, {names[index] for index in variances}, ambiguous
