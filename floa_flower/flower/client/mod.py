"""The mod that encodes a training reply on the device, under either Flower API."""

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from floa_flower.flower.client.encoding import STATE_KEY, encode_reply
from floa_flower.flower.patches import build_fit_result, create_array
from floa_flower.flower.protocol import wire
from floa_flower.flower.protocol.instruction import CONFIG_KEY, ID_KEY, Instruction, parse_device_id
from floa_flower.flower.protocol.records import filter_records, find_value, get_bytes


def over_the_air_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Encode training replies on the device. Use it as `ClientApp(mods=[over_the_air_mod])`.

    Args:
        message: The incoming message. One that `OverTheAir` did not send passes through unchanged.
        context: The node's context. Its `partition-id` is the device id, and its state keeps the encoder's memory.
        call_next: The next mod, or the app.

    Returns:
        The app's reply, with the encoded update instead of its arrays wherever the device can encode it.

    Raises:
        ValueError: If the server uses another wire format, or `partition-id` is not a nonnegative integer.
    """
    configs = filter_records(message.content, ConfigRecord) if message.has_content() else {}
    config_key = next((key for key, config in configs.items() if CONFIG_KEY in config), None)
    if config_key is None:
        return call_next(message, context)
    config = configs[config_key].copy()
    instruction = Instruction.parse(str(config.pop(CONFIG_KEY)))
    device_id = parse_device_id(context.node_config.get(ID_KEY))
    if instruction.is_id_query and device_id is not None:
        header = bytes(wire.Header(instruction.round, device_id))
        return Message(build_fit_result(_append_bytes(ArrayRecord(), header)), reply_to=message)

    message.content = RecordDict({**message.content, config_key: config})
    models = filter_records(message.content, ArrayRecord)
    sent = get_bytes(models.get(instruction.record_name) or next(iter(models.values()), ArrayRecord()))
    # An app may clear or iterate over its state, so it never sees the encoder's memory.
    memory = context.state.pop(STATE_KEY, None)
    try:
        reply = call_next(message, context)
    finally:
        if memory is not None:
            context.state[STATE_KEY] = memory
    trained = filter_records(reply.content, ArrayRecord) if reply.has_content() else {}
    if len(trained) != 1:
        return reply  # The server reports the fault.
    if device_id is None:
        device_id = parse_device_id(find_value(reply.content, ID_KEY))
    ((key, record),) = trained.items()
    if encoded := encode_reply(instruction, sent, get_bytes(record), device_id, context.state):
        reply.content[key] = _append_bytes(ArrayRecord(), encoded)
    else:
        reply.content[key] = _append_bytes(record.copy(), bytes(wire.Header(instruction.round, device_id)))
    return reply


def _append_bytes(record: ArrayRecord, data: bytes) -> ArrayRecord:
    record[CONFIG_KEY] = create_array(data, "uint8", (len(data),), wire.STYPE)
    return record
