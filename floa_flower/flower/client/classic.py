"""The client class that encodes a training reply on the device, for runtimes that take no mods."""

from dataclasses import replace

from flwr import common
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.common import Code, FitIns, FitRes, Parameters, Status

from floa_flower.flower.client.encoding import encode_reply
from floa_flower.flower.protocol import wire
from floa_flower.flower.protocol.instruction import CONFIG_KEY, ID_KEY, Instruction, parse_device_id
from floa_flower.flower.protocol.records import get_bytes


class OverTheAirClient(Client):
    """Wraps a classic client, and encodes its training replies on the device.

    Args:
        client: The client to wrap.
        partition_id: The device's stable id. By default it is read from the metrics of `fit`.
        context: The node's context, whose state keeps the encoder's memory. Without it, the server encodes for an
            encoder that has memory.

    Raises:
        ValueError: If `partition_id` is not a nonnegative integer.
    """

    def __init__(
        self, client: NumPyClient | Client, partition_id: int | None = None, context: Context | None = None
    ) -> None:
        self.client = client.to_client()
        self.partition_id = parse_device_id(partition_id)
        self._state = context.state if context else None

    def fit(self, ins: FitIns) -> FitRes:
        """Train with the wrapped client, and encode the result if `OverTheAir` sent the instructions.

        Args:
            ins: The model and the config.

        Returns:
            The client's result, with the encoded update instead of its parameters wherever the device can encode it.
        """
        config = dict(ins.config)
        if CONFIG_KEY not in config:
            return self.client.fit(ins)
        instruction, device_id = Instruction.parse(config.pop(CONFIG_KEY)), self.partition_id
        if instruction.is_id_query and device_id is not None:
            header = bytes(wire.Header(instruction.round, device_id))
            return FitRes(Status(Code.OK, ""), Parameters([header], wire.STYPE), 0, {})

        sent = get_bytes(ins.parameters)
        result = self.client.fit(FitIns(ins.parameters, config))
        if result.status.code != Code.OK or instruction.is_id_query:
            return result
        if device_id is None:
            device_id = parse_device_id(result.metrics.get(ID_KEY))
        if encoded := encode_reply(instruction, sent, get_bytes(result.parameters), device_id, self._state):
            return replace(result, parameters=Parameters([encoded], wire.STYPE))
        tensors = [*result.parameters.tensors, bytes(wire.Header(instruction.round, device_id))]
        return replace(result, parameters=replace(result.parameters, tensors=tensors))

    def evaluate(self, ins: common.EvaluateIns) -> common.EvaluateRes:
        """Return the wrapped client's result for the instructions `ins`."""
        return self.client.evaluate(ins)

    def get_parameters(self, ins: common.GetParametersIns) -> common.GetParametersRes:
        """Return the wrapped client's result for the instructions `ins`."""
        return self.client.get_parameters(ins)

    def get_properties(self, ins: common.GetPropertiesIns) -> common.GetPropertiesRes:
        """Return the wrapped client's result for the instructions `ins`."""
        return self.client.get_properties(ins)
