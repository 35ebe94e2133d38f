"""All use of Flower below its public API. `make test-flower` runs it on the oldest and the newest release.

Every patch is a context manager, and is undone when its block ends.
"""

import math
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code
from flwr.server import client_manager
from flwr.serverapp import Grid
from flwr.serverapp.strategy import strategy, strategy_utils

try:
    from flwr.supercore.run import Run
except ImportError:
    from flwr.common.typing import Run  # type: ignore[attr-defined, no-redef]

__all__ = ["Run"]

type Sampler = Callable[[Sequence[Any], int], list[Any]]
CLIENT_RAISED = 2  # Flower's error code.
_AVERAGING_FUNCTIONS = (
    "aggregate_arrayrecords",
    *(f"{name}.aggregate_fit" for name in ("FedAvg", "FedAvgM", "FaultTolerantFedAvg")),
)
_sampler: ContextVar[Sampler] = ContextVar("sampler", default=random.sample)
_lock = threading.Lock()
_patched_values: dict[tuple[Any, str], dict[object, Any]] = {}  # The original, and then each open block's value.


@contextmanager
def _patch(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a module or class. Blocks on different threads may overlap in any order."""
    with _lock:
        values = _patched_values.setdefault((owner, name), {None: vars(owner)[name]})
        values[block := object()] = value
        setattr(owner, name, value)
    try:
        yield
    finally:
        with _lock:
            del values[block]
            setattr(owner, name, next(reversed(values.values())))
            if len(values) == 1:
                del _patched_values[owner, name]


class _RandomModule:
    """Replaces the `random` module in Flower's samplers. Other threads still get `random.sample`."""

    def sample(self, nodes: Sequence[Any], size: int) -> list[Any]:
        return _sampler.get()(nodes, size)

    def __getattr__(self, name: str) -> Any:
        return getattr(random, name)


@contextmanager
def override_sampling(sampler: Sampler) -> Iterator[None]:
    """Make Flower sample nodes by `sampler`. It has no hook for that, and a strategy must see the final choice."""
    token = _sampler.set(sampler)
    try:
        with _patch(strategy_utils, "random", _RandomModule()), _patch(client_manager, "random", _RandomModule()):
            yield
    finally:
        _sampler.reset(token)


@contextmanager
def set_task_identity(run_id: int, node_id: int) -> Iterator[None]:
    """Set the process-wide identity that newer releases need to create a Message."""
    with ExitStack() as stack:
        with suppress(ImportError):
            from flwr.supercore.task_identity import TaskIdentity

            for name, value in {"_run_id": run_id, "_node_id": node_id, "_task_id": 1}.items():
                stack.enter_context(_patch(TaskIdentity, name, value))
        yield


def disable_polling() -> AbstractContextManager:
    """Let in-process grids wait by themselves: in newer releases `Strategy.start` polls once a second."""
    return (
        _patch(strategy, "send_and_receive", send_and_receive)
        if "send_and_receive" in vars(strategy)
        else nullcontext()
    )


def send_and_receive(grid: Grid, messages: Iterable[Message], timeout: float | None) -> Iterable[Message]:
    """Wait for replies as `Strategy.start` does. Since Flower 1.43 only its polling notices a dead node."""
    if (poll := vars(strategy_utils).get("send_and_receive")) is None or getattr(grid, "is_in_process", False):
        return grid.send_and_receive(messages, timeout=timeout)
    return poll(grid=grid, messages=messages, timeout=math.inf if timeout is None else timeout)


def iter_flower_frames() -> Iterator[FrameType]:
    """Yield Flower's frames on the call stack, innermost first. It tells a strategy nothing about its caller."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("flwr."):
            yield frame


def find_averaging_frame() -> FrameType | None:
    """Return the innermost call of one of Flower's weighted means, if there is one."""
    return next((frame for frame in iter_flower_frames() if frame.f_code.co_qualname in _AVERAGING_FUNCTIONS), None)


def get_averaging_inputs(frame: FrameType) -> list[tuple[list[Any], float]]:
    """Return the Arrays or Parameters, and the weight, of each reply that `frame` averages."""
    arguments = frame.f_locals
    if "results" in arguments:
        return [([result.parameters], result.num_examples) for _, result in arguments["results"]]
    return [
        (
            [array for record in content.array_records.values() for array in record.values()],
            next(iter(content.metric_records.values()))[arguments["weighting_metric_name"]],
        )
        for content in arguments.get("records", ())
    ]


def find_classic_round_count() -> int | None:
    """Return the number of rounds that the calling classic server runs, or None under the user's own loop."""
    for frame in iter_flower_frames():
        if frame.f_code.co_qualname in ("Server.fit", "DefaultWorkflow.__call__"):
            return frame.f_locals.get("num_rounds") or frame.f_locals["context"].config.num_rounds
    return None


def set_message_id(message: Message, message_id: str) -> None:
    """Set the id by which strategies match replies, as a grid does when it sends."""
    vars(message.metadata)["_message_id"] = message_id


def copy_message(message: Message, content: RecordDict) -> Message:
    """Return a message with this `content` that shares the metadata."""
    copy = Message.__new__(Message)
    vars(copy).update(vars(message))
    copy.content = content
    return copy


def create_array(data: bytes, dtype: str, shape: tuple[int, ...], stype: str) -> Array:
    """Create an Array without its constructor, whose overload resolution takes longer than copying a layer."""
    array = Array.__new__(Array)
    vars(array).update(dtype=dtype, shape=shape, stype=stype, data=data)
    return array


def build_fit_result(arrays: ArrayRecord) -> RecordDict:
    """Return the content of a classic reply with these `arrays`, which the Message API can read too."""
    records: dict[str, Any] = {
        "fitres.parameters": arrays,
        "fitres.num_examples": MetricRecord({"num_examples": 0}),
        "fitres.metrics": ConfigRecord(),
        "fitres.status": ConfigRecord({"code": Code.OK.value, "message": ""}),
    }
    return RecordDict(records)
