"""The `flower` backend: a ClientApp trains each device, on this machine or on remote nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from floa_flower.experiment.errors import RunError
from floa_flower.experiment.runtime.backends.base import DeviceStates
from floa_flower.experiment.runtime.backends.client_app import ALGORITHM_KEY
from floa_flower.experiment.runtime.backends.worker_grid import WorkerGrid
from floa_flower.flower.client.encoding import load_encoder_memory
from floa_flower.flower.patches import send_and_receive
from floa_flower.flower.protocol.instruction import ID_KEY
from floa_flower.flower.protocol.records import build_record, find_value, parse_model
from floa_flower.flower.server.server import Server
from floa_flower.radio.memory import Arrays


class MessageBackend:
    """Implements `Backend` on any grid. `is_stateful` tells whether the algorithm stores state on the nodes."""

    def __init__(self, grid: Grid, map_function: Callable, timeout_s: float | None, is_stateful: bool) -> None:
        self.grid, self.map_function, self._timeout_s, self._is_stateful = grid, map_function, timeout_s, is_stateful
        self.node_device_ids = grid.device_ids if isinstance(grid, WorkerGrid) else {}
        self.notes: list[str] = []
        contexts = grid.contexts if isinstance(grid, WorkerGrid) else {}
        self._contexts = {device_id: contexts[node] for node, device_id in self.node_device_ids.items()}
        self._trained_ids: set[int] = set()

    def train(
        self, messages: Sequence[Message], server: Server
    ) -> tuple[list[Message], dict[int, tuple[float, float]]]:
        """Implement `Backend.train`."""
        replies, losses = list(send_and_receive(self.grid, messages, self._timeout_s)), {}
        for reply in replies:
            if reply.has_content():
                keys = ID_KEY, "train-loss", "num-examples"
                device_id, loss, weight = (find_value(reply.content, key) for key in keys)
                if isinstance(device_id, int) and isinstance(loss, float) and isinstance(weight, int) and weight > 0:
                    losses[device_id] = loss, float(min(weight, 2**63))
            elif self._contexts:  # A local client's error is no transient failure, so the model or the data caused it.
                raise ValueError(f"a device could not train; {reply.error.reason}")
        self._trained_ids.update(losses)
        return replies, losses

    def restore_states(self, algorithm: Mapping[int, Arrays]) -> None:
        """Implement `Backend.restore_states`."""
        if algorithm and not self._contexts:
            raise RunError("cannot resume under flwr run: the algorithm's state cannot be put on its nodes; use floa")
        for device_id, state in algorithm.items():
            self._contexts[device_id].state[ALGORITHM_KEY] = build_record(state)
        self._trained_ids.update(algorithm)

    def collect_states(self, server: Server) -> DeviceStates:
        """Implement `Backend.collect_states`."""
        stateful_ids = self._trained_ids if self._is_stateful else set()
        if not self._contexts:
            return DeviceStates(stranded=sorted(server.stateful_device_ids | stateful_ids))
        states: dict[int, Any] = {k: self._contexts[k].state for k in sorted(server.stateful_device_ids | stateful_ids)}
        return DeviceStates(
            {k: load_encoder_memory(state) for k, state in states.items() if k in server.stateful_device_ids},
            {k: parse_model(state[ALGORITHM_KEY]) for k, state in states.items() if k in stateful_ids},
        )
