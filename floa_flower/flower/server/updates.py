"""Turns a round's replies, encoded or plain, into updates under one layout."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from floa_flower.flower.protocol import wire
from floa_flower.flower.protocol.records import parse_model
from floa_flower.flower.server.replies import Reply
from floa_flower.parameters import Model
from floa_flower.parameters.classification import TensorClassification, classify_tensors, reclassify_tensors
from floa_flower.parameters.layout import Layout, Update
from floa_flower.parameters.matching import ArrayMismatchError, list_shapes, match_arrays
from floa_flower.rounds.encoding import EncodedUpdate
from floa_flower.rounds.reconstruction import ReplyNames


@dataclass(frozen=True, eq=False)
class ParsedReplies:
    """The inputs of `run_round` by device id, the replies' names for the tensors, and why any reply is rejected."""

    layout: Layout
    updates: dict[int, Update | EncodedUpdate]
    starts: dict[int, Model]
    reply_names: ReplyNames
    rejected: dict[int, ValueError]


@dataclass(frozen=True, eq=False)
class _PlainReply:
    sent: Model
    trained: Model  # Under the model's names and shapes.
    names: ReplyNames


def parse_replies(
    replies: Mapping[int, Reply],
    validate: Callable[[Reply], None],
    sent: Mapping[int, Model],
    layout: Layout,
    previous_roles: TensorClassification,
) -> ParsedReplies:
    """Read the replies of one round.

    Args:
        replies: By device id.
        validate: Raises ValueError for a reply that must be rejected.
        sent: The model that each device received.
        layout: The one that the server announced. Plain replies may correct it, unless another reply is encoded.
        previous_roles: The last round's classification.

    Returns:
        The updates in ascending order of device id.
    """
    rejected: dict[int, ValueError] = {}
    updates: dict[int, Update | EncodedUpdate] = {}
    plain: dict[int, _PlainReply] = {}
    for device, reply in replies.items():
        try:
            validate(reply)
            if isinstance(reply.update, ValueError):
                raise reply.update
            if reply.update:
                updates[device] = reply.update
            elif not (reply.header and reply.header.has_payload):
                plain[device] = _match_reply(reply, sent[device], layout.roles.differences)
            else:
                _require_shapes(sent[device], layout)
                updates[device] = wire.deserialize(reply.header, reply.last_tensor, layout)
        except ValueError as error:
            rejected[device] = error
    names: ReplyNames = {name: (name, tensor.shape) for name, tensor in layout.model.items()}
    if plain and not updates:
        layout, names = _correct_layout(layout, list(plain.values()), previous_roles)
    for device, matched in plain.items():
        try:
            _require_shapes(matched.trained, layout)
            updates[device] = layout.compute_update(matched.sent, matched.trained)
        except ValueError as error:
            rejected[device] = error
    starts = {device: plain[device].sent if device in plain else sent[device] for device in updates}
    return ParsedReplies(layout, dict(sorted(updates.items())), starts, names, rejected)


def _require_shapes(model: Model, layout: Layout) -> None:
    if model is not layout.model and (actual := list_shapes(model)) != (expected := list_shapes(layout.model)):
        raise ArrayMismatchError(
            f"its arrays differ from the other replies' in {sorted(set(actual) ^ set(expected))[:5]}"
        )
    if not layout.entry_count:
        raise ArrayMismatchError("it has no floating-point entries for the radio to carry")


def _match_reply(reply: Reply, sent: Model, differences: bool) -> _PlainReply:
    trained = parse_model(dict(list(reply.tensors.items())[: -1 if reply.header else None]))
    try:
        model_names = match_arrays(trained, sent)
    except ArrayMismatchError:
        if not (differences and trained):
            raise
        # Deltas need no starting point, so a reply may contain more arrays than the model, as SCAFFOLD's do.
        sent = {name: np.broadcast_to(tensor.dtype.type(), tensor.shape) for name, tensor in trained.items()}
        model_names = match_arrays(trained, sent)
    names = {model_name: (name, trained[name].shape) for name, model_name in model_names.items()}
    return _PlainReply(sent, {n: trained[names[n][0]].reshape(t.shape) for n, t in sent.items() if n in names}, names)


def _correct_layout(
    layout: Layout, replies: Sequence[_PlainReply], previous_roles: TensorClassification
) -> tuple[Layout, ReplyNames]:
    """Follow the most common shapes among the replies, or the most complete of equally common ones."""
    counts = Counter(list_shapes(reply.trained) for reply in replies)
    majority_shapes = max(counts, key=lambda shapes: (counts[shapes], len(shapes)))
    majority = [reply for reply in replies if list_shapes(reply.trained) == majority_shapes]
    sent, trained, roles = majority[0].sent, [reply.trained for reply in majority], layout.roles
    if list_shapes(sent) != list_shapes(layout.model):
        roles = classify_tensors([sent], (), roles.differences, previous_roles)
    roles = reclassify_tensors(roles, sent, trained)
    model = {name: sent[name] for name in trained[0]}
    for name, tensor in model.items():
        if name not in (*roles.counters, *roles.frozen) and (tensor.dtype.kind in "biu" or tensor.itemsize == 2):
            model[name] = tensor.astype(
                np.result_type(np.float16, *{reply[name].dtype for reply in trained}), copy=False
            )
    return Layout(model, roles), majority[0].names
