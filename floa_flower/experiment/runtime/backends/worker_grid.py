"""The Flower grid of a local experiment, whose clients run in a process pool."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import override

from flwr.app import Message, RecordDict

from floa_flower.experiment.runtime.backends.client_app import client_app
from floa_flower.flower.grid import InProcessGrid, create_node_context, deliver
from floa_flower.flower.protocol.instruction import ID_KEY

_get_node_context = cache(create_node_context)


class WorkerGrid(InProcessGrid):
    """Runs the experiment's ClientApp through `map_function`. A node's state is sent with its message and its reply."""

    def __init__(self, node_count: int, map_function: Callable) -> None:
        super().__init__(client_app, node_count)
        self._deliver_all = partial(map_function, partial(_deliver, node_count))
        self.device_ids = {node: int(context.node_config[ID_KEY]) for node, context in self.contexts.items()}

    @override
    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        ordered = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        contexts = [self.contexts[message.metadata.dst_node_id] for message in ordered]
        tasks = [(message, context.state or None) for message, context in zip(ordered, contexts, strict=True)]
        replies = []
        for context, (reply, state) in zip(contexts, self._deliver_all(tasks), strict=True):
            replies.append(reply)
            if state is not None:
                context.state = state
        return replies


def _deliver(node_count: int, task: tuple[Message, RecordDict | None]) -> tuple[Message, RecordDict | None]:
    message, state = task
    context = _get_node_context(message.metadata.dst_node_id, node_count)
    if state or context.state:
        context.state = RecordDict(dict(state or {}))
    return deliver(client_app, message, context), context.state or None
