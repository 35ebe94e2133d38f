"""Encodes a reply on the device. Wherever the server could decide otherwise, the plain reply is sent instead."""

import secrets

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from floa_flower.flower.protocol import wire
from floa_flower.flower.protocol.instruction import Instruction
from floa_flower.flower.protocol.records import SerializedModel, build_record, parse_model
from floa_flower.parameters import Model
from floa_flower.parameters.classification import reclassify_tensors
from floa_flower.parameters.layout import Layout
from floa_flower.radio.memory import Arrays
from floa_flower.rounds.encoding import RoundEncoder

STATE_KEY = "over-the-air"
_ROUND_KEY = "encoded round"  # In the record of the encoder's memory.


def encode_reply(
    instruction: Instruction,
    sent: SerializedModel,
    trained: SerializedModel,
    device_id: int | None,
    state: RecordDict | None,
) -> bytes | None:
    """Return the encoded reply, or None if the plain one must be sent. The encoder's memory is kept in `state`."""
    is_server_encoded = not instruction.rebuilt_encoders or device_id in instruction.server_encoded_ids
    if instruction.is_id_query or is_server_encoded or list(trained) != list(sent):
        return None
    try:
        layout, reply = Layout(parse_model(sent), instruction.roles), parse_model(trained)
        prefix = f"{instruction.run_id}/{layout.entry_count}/"
        memory = load_encoder_memory(state, prefix)
        # A device with memory has verified its encoder, whose caches may have filled since.
        encoder = instruction.verified_encoder or (instruction.rebuilt_encoders[-1] if memory else None)
        if encoder is None or not layout.entry_count or not _matches_layout(layout, reply, has_memory=bool(memory)):
            return None
        update = layout.compute_update(layout.model, reply)
        may_be_server_encoded = device_id is None and instruction.server_encoded_ids
        if not memory and (may_be_server_encoded or not update.changed.any()):
            return None
        stream_id = secrets.randbits(63) if device_id is None else device_id  # Devices must not share random draws.
        last_round = int(_parse_state(state)[_ROUND_KEY]) if memory else 0
        feedback = instruction.feedback.restrict_to_round(last_round)
        round_encoder = RoundEncoder(encoder, layout, instruction.seed, instruction.round, feedback)
        encoded = round_encoder.encode_update(update, stream_id, memory)
    except ValueError:
        return None  # The server raises the same error, and reports it.
    next_memory = encoded.memory
    if state is None and next_memory:
        return None
    if state is not None and (next_memory or STATE_KEY in state):
        arrays = {prefix + name: array for name, array in next_memory.items()}
        state[STATE_KEY] = build_record(arrays | {_ROUND_KEY: np.array(instruction.round)})
    flags = wire.HAS_MEMORY * bool(next_memory) | wire.HAD_MEMORY * bool(memory)
    return wire.serialize(encoded, layout, instruction.round, device_id, flags)


def load_encoder_memory(state: RecordDict | None, prefix: str = "") -> Arrays:
    """Return the memory in a node's `state`. `prefix` selects that of one run and update length."""
    stored = _parse_state(state).items()
    return {key.split("/", 2)[2]: array for key, array in stored if key.startswith(prefix) and key != _ROUND_KEY}


def _parse_state(state: RecordDict | None) -> Arrays:
    record = None if state is None else state.get(STATE_KEY)
    return parse_model(record) if isinstance(record, ArrayRecord) else {}


def _matches_layout(layout: Layout, reply: Model, has_memory: bool) -> bool:
    """Return whether the server would keep its layout for this reply. A device with memory keeps its first ties."""
    for name, tensor in reply.items():
        sent = layout.model[name]
        is_wider = sent.dtype.kind == "f" and sent.itemsize == 2 < tensor.itemsize
        if tensor.shape != sent.shape or is_wider or (tensor.dtype.kind == "c") != (sent.dtype.kind == "c"):
            return False
    roles = reclassify_tensors(layout.roles, layout.model, [reply])
    return roles.bypassing == layout.roles.bypassing and (has_memory or roles.ties == layout.roles.ties)
