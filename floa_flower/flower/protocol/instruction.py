"""What the server asks of a device: one JSON string in the round's config."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from floa_flower.flower.protocol.records import parse_array, serialize_array
from floa_flower.flower.protocol.wire import VERSION
from floa_flower.identity.fingerprint import Fingerprint, compute_fingerprint
from floa_flower.parameters.classification import TensorClassification
from floa_flower.radio.encoders import Analog, Encoder
from floa_flower.radio.feedback import Feedback

CONFIG_KEY = "over-the-air"
ID_KEY = "partition-id"


@dataclass(frozen=True)
class Instruction:
    """One round's instruction.

    Attributes:
        encoder: The result of `describe_encoder`. If it is empty, the server encodes.
        roles: The classification of the model's tensors.
        run_id: Distinguishes a device's memory from that of an earlier run.
        record_name: The model's key, among several ArrayRecords.
        server_encoded_ids: The devices whose memory is on the server, which therefore encodes for them.
        is_id_query: Whether the server asks only for the device's id.
        broadcast: The .npy bytes of each array of `Round.broadcast`, in base64.
        undelivered_since: The items of `Feedback.undelivered_since`.
    """

    seed: int
    round: int
    encoder: dict[str, Any] = field(default_factory=dict)
    roles: TensorClassification = field(default_factory=TensorClassification)
    run_id: str = ""
    record_name: str = ""
    server_encoded_ids: list[int] = field(default_factory=list)
    is_id_query: bool = False
    broadcast: dict[str, str] = field(default_factory=dict)
    undelivered_since: list[tuple[int, int]] = field(default_factory=list)

    @staticmethod
    @lru_cache(maxsize=1)  # The clients of a simulation share a process.
    def parse(text: Any) -> Instruction:
        """Parse the value of `to_config`. Raise ValueError for another wire format."""
        content = json.loads(text)
        if (version := content.pop("version")) != VERSION:
            raise ValueError(
                f"the server uses wire format {version}, and this device {VERSION}: install one release on both"
            )
        return Instruction(**content | {"roles": TensorClassification(**content["roles"])})

    def to_config(self) -> dict[str, str]:
        """Return the entry to add to the config that a client receives."""
        return {CONFIG_KEY: json.dumps({"version": VERSION, **vars(self), "roles": vars(self.roles)})}

    def add_feedback(self, feedback: Feedback) -> Instruction:
        """Return a copy that carries `feedback`."""
        broadcast = {name: b64encode(serialize_array(array)).decode() for name, array in feedback.broadcast.items()}
        return replace(self, broadcast=broadcast, undelivered_since=sorted(feedback.undelivered_since.items()))

    @cached_property
    def feedback(self) -> Feedback:
        """The argument of `add_feedback`."""
        broadcast = {name: parse_array(b64decode(text)) for name, text in self.broadcast.items()}
        return Feedback(broadcast, dict(self.undelivered_since))

    @cached_property
    def rebuilt_encoders(self) -> list[Encoder]:
        """An instance of each class of that name in this process. A device never imports what a server names."""
        encoders = []
        for kind in _iter_subclasses(Encoder):
            if _format_class_name(kind) == self.encoder.get("name"):
                with suppress(Exception):  # A constructor need not take the fields.
                    encoders.append(kind(**self.encoder["settings"]))
        return encoders

    @cached_property
    def verified_encoder(self) -> Encoder | None:
        """The rebuilt encoder whose attributes and code are those of the server's, if there is one."""
        for encoder in self.rebuilt_encoders:
            if compute_fingerprint(encoder).matches(Fingerprint(**self.encoder["fingerprint"])):
                return encoder
        return None


def describe_encoder(encoder: Encoder) -> dict[str, Any]:
    """Return its name, settings and fingerprint; or nothing, if it is the identity or its fields are not plain."""
    if is_dataclass(encoder) and encoder != Analog():
        settings = {item.name: getattr(encoder, item.name) for item in fields(encoder) if item.init}
        if all(isinstance(value, int | float | str | None) for value in settings.values()):
            fingerprint = asdict(compute_fingerprint(encoder))
            return {"name": _format_class_name(type(encoder)), "settings": settings, "fingerprint": fingerprint}
    return {}


def parse_device_id(value: Any) -> int | None:
    """Convert a reported id, which metrics may contain as a float and a node's config as text."""
    if value is None:
        return None
    number = int(value) if isinstance(value, str) and value.isdecimal() else value
    if isinstance(number, int | float) and 0 <= number < 2**63 and number == int(number):
        return int(number)
    raise ValueError(f"{ID_KEY} must be a nonnegative integer, got {value!r:.40}")


def _format_class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _iter_subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)
