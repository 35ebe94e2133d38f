"""What the server tells the devices: the components' broadcast, and whose last payload did not arrive."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import to_read_only
from floa_flower.radio.memory import BROADCAST, Arrays, split_namespaces

MAX_BROADCAST_BYTES = 2**26
_UNDELIVERED_KEY = "undelivered"  # In `Memory.server`: (devices, 2) items of `Feedback.undelivered_since`.


@dataclass(frozen=True, eq=False)
class Feedback:
    """The part of the server's memory that reaches the encoders.

    Attributes:
        broadcast: The arrays of `Round.broadcast`.
        undelivered_since: By device id, the round since which the server has received none of its payloads.
    """

    broadcast: Arrays = field(default_factory=dict)
    undelivered_since: Mapping[int, int] = field(default_factory=dict)

    @classmethod
    def from_memory(cls, server_memory: Mapping[str, NDArray]) -> Feedback:
        """Extract it from `Memory.server`."""
        return cls(split_namespaces(server_memory)[0][BROADCAST], _read_undelivered(server_memory))

    def restrict_to_round(self, last_round: int) -> Feedback:
        """Return it for a device that last encoded in `last_round`, and so has lost no payload in a later one."""
        return replace(self, undelivered_since={k: n for k, n in self.undelivered_since.items() if n <= last_round})

    def get_sender_fields(self, device_id: int) -> dict:
        """Return the keyword arguments of the device's `Sender`."""
        broadcast = {name: to_read_only(array) for name, array in self.broadcast.items()}
        return {"broadcast": broadcast, "was_delivered": device_id not in self.undelivered_since}


def record_delivery(
    server_memory: Arrays, round_number: int, sender_ids: Iterable[int], delivered_ids: Iterable[int]
) -> Arrays:
    """Return `server_memory` with the outcome for `sender_ids`: the devices with memory that may have encoded."""
    rounds = dict.fromkeys(sender_ids, round_number) | _read_undelivered(server_memory)
    items = [(device_id, rounds[device_id]) for device_id in sorted(rounds.keys() - delivered_ids)]
    others = {key: array for key, array in server_memory.items() if key != _UNDELIVERED_KEY}
    return others | ({_UNDELIVERED_KEY: np.array(items, np.int64)} if items else {})


def _read_undelivered(server_memory: Mapping[str, NDArray]) -> dict[int, int]:
    return dict(server_memory[_UNDELIVERED_KEY].tolist()) if _UNDELIVERED_KEY in server_memory else {}


def require_small_broadcast(broadcast: Mapping[str, object]) -> None:
    """Raise ValueError if the arrays exceed `MAX_BROADCAST_BYTES`."""
    if (size := sum(np.asarray(value).nbytes for value in broadcast.values())) > MAX_BROADCAST_BYTES:
        raise ValueError(
            f"round.broadcast may contain {MAX_BROADCAST_BYTES} bytes, got {size} in {list(broadcast)}. "
            "Keep what only the server needs in round.memory"
        )
