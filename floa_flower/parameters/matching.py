"""Matches each array of a reply to a tensor of the model."""

from numpy.typing import NDArray

from floa_flower.parameters import Model


class ArrayMismatchError(ValueError):
    """A reply is well formed, but cannot be added to the others."""


def match_arrays(reply: Model, model: Model) -> dict[str, str]:
    """Match the arrays of a reply, which may be a subset of the model's or have other names.

    Args:
        reply: The arrays that a client returned.
        model: The tensors that it was sent.

    Returns:
        The model's name for each of the reply's names.

    Raises:
        ArrayMismatchError: If the names and shapes allow no match, or more than one.
    """
    if not reply:
        raise ArrayMismatchError(f"its arrays differ from the model's: expected {len(model)}, got none")
    is_list = all(name.isdigit() for name in reply)
    if reply.keys() == model.keys() or (reply.keys() < model.keys() and not is_list):
        names = {name: name for name in reply}
    elif is_list or not reply.keys() & model.keys():
        names = _match_by_index(reply, model)
    else:
        raise ArrayMismatchError(f"its arrays differ from the model's in {sorted(reply.keys() - model.keys())[:5]}")
    for reply_name, model_name in names.items():
        if not _is_compatible(actual := reply[reply_name], expected := model[model_name]):
            raise ArrayMismatchError(
                f"array {reply_name} must be {expected.dtype} {expected.shape}, got {actual.dtype} {actual.shape}"
            )
    return names


def list_shapes(model: Model) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Return the name and shape of each tensor, in a hashable form."""
    return tuple((name, tensor.shape) for name, tensor in model.items())


def _match_by_index(reply: Model, model: Model) -> dict[str, str]:
    if len(reply) == len(model):
        return dict(zip(reply, model, strict=True))
    # The match is unique only if matching from the start and from the end agree.
    earliest, latest = (_match_greedily(reply, model, direction) for direction in (1, -1))
    if len(earliest) < len(reply) or earliest != latest:
        raise ArrayMismatchError(
            f"its arrays differ from the model's: expected {len(model)}, got {len(reply)} whose shapes do not identify "
            "them. Return them under the model's names"
        )
    return earliest


def _match_greedily(reply: Model, model: Model, direction: int) -> dict[str, str]:
    remaining, names = iter(list(model)[::direction]), {}
    for reply_name in list(reply)[::direction]:
        candidates = (name for name in remaining if _is_compatible(reply[reply_name], model[name]))
        if (model_name := next(candidates, None)) is not None:
            names[reply_name] = model_name
    return names


def _is_compatible(actual: NDArray, expected: NDArray) -> bool:
    has_shape = actual.shape == expected.shape or actual.squeeze().shape == expected.squeeze().shape
    return has_shape and (actual.dtype.kind != "c" or expected.dtype.kind == "c")
