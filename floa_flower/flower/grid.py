"""A Flower grid in one process: it runs ordinary ServerApps and ClientApps of both APIs, with no Ray."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from itertools import count
from logging import ERROR
from typing import Any, Self, override

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import log
from flwr.serverapp import Grid

from floa_flower.flower import patches
from floa_flower.flower.protocol.instruction import ID_KEY
from floa_flower.validation import require_count

_RUN_ID, _SERVER_NODE, _FIRST_NODE = 1, 1, 2


class InProcessGrid(Grid):
    """A grid whose clients run in this process. Use it in a `with` block, and pass `context` to a ServerApp.

    Args:
        client_app: The app that every node runs.
        nodes: The number of nodes, up to a million. Each has a `partition-id` and `num-partitions` in its config.
        workers: The number of threads. More than one requires a thread-safe ClientApp.
        run_config: What the server and every client find in `context.run_config`.

    Raises:
        ValueError: If `nodes` or `workers` is not a positive integer.
    """

    is_in_process = True

    def __init__(
        self, client_app: ClientApp, nodes: int, *, workers: int = 1, run_config: Mapping[str, Any] | None = None
    ) -> None:
        require_count("nodes", nodes, at_most=1_000_000)
        require_count("workers", workers)
        self.context = Context(_RUN_ID, _SERVER_NODE, {}, RecordDict(), dict(run_config or {}))
        node_ids = range(_FIRST_NODE, _FIRST_NODE + nodes)
        self.contexts = {node: create_node_context(node, nodes, run_config) for node in node_ids}
        self._run, self._app = patches.Run.create_empty(_RUN_ID), client_app
        self._run.override_config = dict(run_config or {})
        self._pool, self._patches = ThreadPoolExecutor(workers), ExitStack()
        self._message_ids = map(str, count())
        self._pending: dict[str, Future[Message]] = {}

    def __enter__(self) -> Self:
        self._patches.enter_context(patches.set_task_identity(_RUN_ID, _SERVER_NODE))
        self._patches.enter_context(patches.disable_polling())
        return self

    def __exit__(self, *_: object) -> None:
        with self._patches:
            self._pool.shutdown(cancel_futures=True)

    @override
    def set_run(self, run: patches.Run) -> None:
        self._run = run

    @property
    @override
    def run(self) -> patches.Run:
        return self._run

    @override
    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    @override
    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    @override
    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = {}
        for message in messages:
            context = self.contexts[message.metadata.dst_node_id]
            patches.set_message_id(message, key := next(self._message_ids))
            pushed[key] = self._pool.submit(deliver, self._app, message, context)
        self._pending.update(pushed)
        return list(pushed)

    @override
    def pull_messages(
        self, reply_to_message_ids: Iterable[str] | None = None, *, message_ids: Iterable[str] | None = None
    ) -> list[Message]:
        requested = next(keys for keys in (reply_to_message_ids, message_ids, self._pending) if keys is not None)
        done = [key for key in requested if key in self._pending and self._pending[key].done()]
        return [self._pending.pop(key).result() for key in done]

    @override
    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        futures = [self._pending.pop(key) for key in self.push_messages(messages)]
        wait(futures, timeout)
        return [future.result() for future in futures if not future.cancel() and future.done()]


def create_node_context(node: int, node_count: int, run_config: Mapping[str, Any] | None = None) -> Context:
    """Create the context of one node of an in-process grid."""
    node_config: dict[str, Any] = {ID_KEY: node - _FIRST_NODE, "num-partitions": node_count}
    return Context(_RUN_ID, node, node_config, RecordDict(), dict(run_config or {}))


def deliver(app: ClientApp, sent: Message, context: Context) -> Message:
    """Return the app's reply, or an error reply if it raises."""
    # Strategies share one RecordDict among all messages, and a client may modify what it receives.
    message = patches.copy_message(sent, RecordDict({key: record.copy() for key, record in sent.content.items()}))
    try:
        return app(message, context)
    except Exception as error:
        log(ERROR, "The ClientApp of node %d raised", context.node_id, exc_info=error)
        return Message(Error(patches.CLIENT_RAISED, f"{type(error).__name__}: {error}"), reply_to=sent)
