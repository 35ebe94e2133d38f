"""A reply of either Flower API, and the identification of its device."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from logging import WARNING
from typing import Any

from flwr.common import log

from floa_flower.flower.protocol import wire
from floa_flower.flower.protocol.instruction import parse_device_id
from floa_flower.flower.protocol.records import SerializedModel
from floa_flower.flower.server.node_registry import NodeRegistry
from floa_flower.parameters.layout import Update
from floa_flower.parameters.matching import ArrayMismatchError
from floa_flower.rounds.encoding import EncodedUpdate


@dataclass(frozen=True, eq=False)
class Reply:
    """A client's answer, not yet validated.

    Attributes:
        tensors: Plain arrays, plain arrays followed by a header, or one encoded update.
        has_wire_type: Whether their serialization type says that they contain a header.
        weight: The number of examples.
        reported_id: The `partition-id` in its metrics, if any.
        get_original: Returns the Message, or the client proxy and FitRes, that it came in.
        format_error: Why its API's adapter cannot use it, if that is so.
        update: Instead of `tensors`, an update that was computed in this program, or the reason to reject it.
    """

    node: Hashable
    tensors: SerializedModel
    has_wire_type: bool
    weight: Any
    metrics: Mapping[str, Any]
    reported_id: Any
    get_original: Callable[[], Any]
    format_error: str = ""
    update: Update | EncodedUpdate | ValueError | None = None

    @cached_property
    def original(self) -> Any:
        """The result of `get_original`. Most strategies never need the message of a reply that had none."""
        return self.get_original()

    @cached_property
    def last_tensor(self) -> bytes:
        """The bytes that contain any header."""
        return next(reversed(self.tensors.values()), b"")

    @cached_property
    def header(self) -> wire.Header | None:
        """The header that the mod or the client class added."""
        has_header = self.has_wire_type or self.last_tensor.startswith(wire.MAGIC)
        return wire.parse_header(self.last_tensor) if has_header else None

    def get_device_id(self) -> int | None:
        """Return the id that the client reports."""
        return self.header.device_id if self.header else parse_device_id(self.reported_id)

    def validate(self, round_number: int) -> None:
        """Raise ValueError if the reply has the wrong records, is late, or has a metric that cannot be averaged."""
        if self.format_error:
            raise ArrayMismatchError(self.format_error)
        if self.header and self.header.round != round_number:
            raise ValueError(f"its reply is late: expected round {round_number}, got {self.header.round}")
        for name, value in self.metrics.items():
            numbers = value if isinstance(value, list) else [value]
            if any(isinstance(number, int) and abs(number) > sys.float_info.max / 2**64 for number in numbers):
                raise ValueError(f"its metric {name!r:.40} is too large to average")


def identify_replies(
    replies: Sequence[Reply], invited: Collection[Hashable], failed: Collection[Hashable], registry: NodeRegistry
) -> tuple[dict[int, Reply], dict[Hashable, ValueError]]:
    """Return the replies by device id in ascending order, and the reason for each node whose reply is rejected."""
    reply_counts = Counter(reply.node for reply in replies)
    claims: dict[Reply, int | None] = {}
    rejected: dict[Hashable, ValueError] = {}
    for reply in replies:
        try:
            if reply.node not in invited:
                raise ValueError("it was not asked to train")
            if reply_counts[reply.node] > 1 or reply.node in failed:
                raise ValueError("it answered more than once")
            claims[reply] = reply.get_device_id()
        except ValueError as error:
            rejected[reply.node] = error

    owners: dict[int | None, Reply] = {}
    # Of two nodes that claim one id, the one that is registered with it has priority.
    for reply in sorted(claims, key=lambda reply: registry.device_ids.get(reply.node) != claims[reply]):
        if claims[reply] is not None and owners.setdefault(claims[reply], reply) is not reply:
            rejected[reply.node] = ArrayMismatchError(f"another node has the partition-id {claims.pop(reply)}")
    registry.register_nodes({reply.node: device_id for reply, device_id in claims.items()})
    return dict(sorted({registry.device_ids[reply.node]: reply for reply in claims}.items())), rejected


def read_device_ids(replies: Sequence[Reply]) -> dict[Any, int | None]:
    """Return each node's answer to an id query. One that cannot be read counts as no answer."""
    answers = {}
    for reply in replies:
        try:
            answers[reply.node] = reply.get_device_id()
        except ValueError as error:
            log(WARNING, "Node %s failed the device-id query: %s", reply.node, error)
    return answers
