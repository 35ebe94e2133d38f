"""What a federation needs from a backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from flwr.app import Message

from floa_flower.flower.server.replies import Reply
from floa_flower.flower.server.server import Server
from floa_flower.radio.memory import Arrays


@dataclass(frozen=True, eq=False)
class DeviceStates:
    """The state that is not on the server, by device id.

    Attributes:
        encoder: The encoder's memory.
        algorithm: The client algorithm's state.
        stranded: The devices whose state is on remote nodes, and therefore in neither.
    """

    encoder: dict[int, Arrays] = field(default_factory=dict)
    algorithm: dict[int, Arrays] = field(default_factory=dict)
    stranded: list[int] = field(default_factory=list)


class Backend(Protocol):
    """Trains the devices that a strategy selects.

    Attributes:
        grid: The nodes that the strategy sees.
        map_function: A `map` over this machine's workers, for the evaluation.
        node_device_ids: The device id of each node, where it is known without a query.
        notes: What the user should know about the way that devices are trained.
    """

    grid: Any
    map_function: Any
    node_device_ids: dict[int, int]
    notes: list[str]

    def train(
        self, messages: Sequence[Message], server: Server
    ) -> tuple[Sequence[Message | Reply], dict[int, tuple[float, float]]]:
        """Return the replies to the strategy's `messages`, and each device's training loss and sample count."""

    def restore_states(self, algorithm: Mapping[int, Arrays]) -> None:
        """Give the devices the algorithm's stored states. The server takes over the encoders' memory."""

    def collect_states(self, server: Server) -> DeviceStates:
        """Return the devices' states after a round."""
