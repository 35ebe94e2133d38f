"""The process pool that runs the clients of a round, the batches of an evaluation, and the jobs of a sweep.

Whole clients on separate cores are faster than threads inside each matrix product. The workers are processes because
threads would contend for the GIL and share torch's global generator.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from floa_flower.experiment.analysis.summary import load_plotting
from floa_flower.experiment.config import object_registry
from floa_flower.experiment.config.values import Config
from floa_flower.experiment.data import datasets
from floa_flower.experiment.errors import RunError

# Forked workers share the data that is already loaded, but forking is safe only on Linux.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_MAX_BATCH_SIZE = 4096  # The number of items that `WorkerPool.map` distributes at once.


def count_usable_cores(requested: int | None, gpu_count: int = 0) -> int:
    """Return how many processes may train: `requested` or the core count, or 1 if workers are not possible."""
    if multiprocessing.current_process().daemon:  # A worker of the user's pool may not have child processes.
        return 1
    core_count = requested or os.process_cpu_count() or 1
    if _CONTEXT.get_start_method() != "fork":
        return 1 if object_registry.is_in_use() else core_count
    return core_count if core_count > 1 and _can_train_after_fork(gpu_count) else 1


def map_in_processes[Item](
    function: Callable[[Item, int], Any], items: Sequence[Item], configs: Sequence[Config]
) -> Iterator[tuple[Item, Any]]:
    """Run whole jobs in parallel, which keeps all cores or GPUs busy even if the model is small.

    Args:
        function: Called once for each item, with the item and the number of cores that it may use.
        items: The jobs.
        configs: The jobs' configs, which give `device`, `workers` and the data set to preload.

    Yields:
        Each item and its result, in the order of completion.
    """
    # Unlike `is_available`, `device_count` does not initialize CUDA, which would prevent forks.
    gpu_count = torch.cuda.device_count() if any(config["device"] != "cpu" for config in configs) else 0
    core_count = count_usable_cores(configs[0]["workers"] or gpu_count, gpu_count)
    if (worker_count := min(core_count, len(items))) < 2:
        yield from ((item, function(item, core_count)) for item in items)
        return
    datasets.load_dataset(configs[0])  # Forked workers inherit the data and the imports.
    load_plotting()
    import_module("floa_flower.experiment.runtime.federation")
    import_module("floa_flower.experiment.runtime.backends.batched")
    with open_pool(worker_count, gpu_count) as pool:
        for index, result in pool.run_tasks([partial(function, item, core_count // worker_count) for item in items]):
            yield items[index], result


@contextmanager
def open_pool(worker_count: int, gpu_count: int = 0) -> Iterator[WorkerPool]:
    """Start `worker_count` processes, which take turns on `gpu_count` GPUs, and kill them when the block ends."""
    claims, workers = _CONTEXT.RawArray("b", _MAX_BATCH_SIZE), {}
    with ExitStack() as stack:
        for rank in range(1, worker_count + 1):
            pipe, worker_pipe = map(stack.enter_context, _CONTEXT.Pipe())
            arguments = worker_pipe, claims, rank, worker_count + 1, (rank - 1) % gpu_count if gpu_count else None
            process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            worker_pipe.close()  # `pipe` then reaches EOF if the worker dies.
            workers[pipe] = process
        yield WorkerPool(workers, claims)


class WorkerPool:
    """The processes of `open_pool`. A worker's exception is raised in the caller, and its death raises RunError."""

    def __init__(self, workers: dict[Connection, Any], claims: Any) -> None:
        self._workers, self._claims, self.process_count = workers, claims, len(workers) + 1

    def map(self, function: Callable, items: Sequence) -> Iterator:
        """Yield `function(item)` in order, computed by the workers and this process. It must have no side effects."""
        for start in range(0, len(items), _MAX_BATCH_SIZE):
            batch = items[start : start + _MAX_BATCH_SIZE]
            self._claims[: len(batch)] = [False] * len(batch)
            if pipes := list(self._workers)[: len(batch) - 1]:
                _send((function, batch), *pipes)
            results = _process_batch(function, batch, self._claims, 0, self.process_count)
            for pipe in pipes:
                results |= _receive(pipe)
            yield from (results[index] for index in range(len(batch)))

    def run_tasks(self, tasks: Sequence[Callable]) -> Iterator[tuple[int, Any]]:
        """Run each task exactly once in a worker, and yield its index and result. The workers exit afterwards."""
        pending, running = enumerate(tasks), {}

        def dispatch(pipe: Any) -> None:
            index, task = next(pending, (0, None))
            _send(task, pipe)
            if task:
                running[pipe] = index

        for pipe in self._workers:
            dispatch(pipe)
        while running:
            ready = wait(list(running))[0]
            completed = running.pop(ready), _receive(ready)
            dispatch(ready)
            yield completed
        for process in self._workers.values():
            process.join()  # Unlike a kill, this lets a worker flush its output.


def _send(request: object, *pipes: Connection) -> None:
    data = pickle.dumps(request)
    for pipe in pipes:
        with suppress(ConnectionError):  # `_receive` reports a dead worker.
            pipe.send_bytes(data)


def _receive(pipe: Any) -> Any:
    try:
        result, error = pipe.recv()
    except (EOFError, OSError) as cause:
        raise RunError("a worker process died, possibly for lack of memory; resume with workers=1") from cause
    if error is not None:
        raise error
    return result


def _process_batch(function: Callable, items: Sequence, claims: Any, rank: int, process_count: int) -> dict[int, Any]:
    """Process the same items first in every round, which keeps caches warm, and then any unclaimed ones."""
    results = {}
    for index in (*range(rank, len(items), process_count), *reversed(range(len(items)))):
        if not claims[index]:  # A dying worker could keep a lock. Without one, at worst an item is computed twice.
            claims[index] = True
            results[index] = function(items[index])
    return results


def _serve(pipe: Connection, claims: Any, rank: int, process_count: int, gpu_index: int | None) -> None:
    """Answer requests: a task, a (function, items) batch that is shared with the other processes, or None to exit."""
    _initialize_worker(gpu_index)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while request := pipe.recv():
            try:
                result = request() if callable(request) else _process_batch(*request, claims, rank, process_count)  # type: ignore[call-arg]
                reply = pickle.dumps((result, None))
            except (Exception, KeyboardInterrupt) as error:  # A forwarded SystemExit(0) would look like success.
                if not isinstance(error, RunError):
                    error.add_note(traceback.format_exc())  # Pickling drops the traceback.
                reply = pickle.dumps((None, error))
            pipe.send_bytes(reply)


def _initialize_worker(gpu_index: int | None) -> None:
    """Configure a worker process. These settings last until it exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    gc.freeze()  # A full collection would touch, and therefore copy, every page that torch has loaded.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, so a parallel region would deadlock.
    if gpu_index is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Autograd and optimizers would initialize CUDA, even for CPU tensors.
    elif torch.cuda.is_available():
        torch.cuda.set_device(gpu_index)
    multiprocessing.current_process().daemon = False  # A job may open a pool, whose workers exit with this process.


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _can_train_after_fork(gpu_count: int) -> bool:
    """Try a step in a child. It fails once this process has initialized CUDA, as any backward pass does with a GPU."""
    weight = torch.zeros(1, requires_grad=True, device="cpu")
    optimizer = torch.optim.SGD([weight])  # The first optimizer imports torch's compiler, which workers then inherit.

    def step() -> None:
        try:
            _initialize_worker(0 if gpu_count else None)
            if gpu_count and not torch.cuda.is_available():
                os._exit(1)
            with torch.enable_grad():
                weight.sum().backward()
            optimizer.step()
        except RuntimeError:
            os._exit(1)

    trial = _CONTEXT.Process(target=step)
    trial.start()
    trial.join()
    return trial.exitcode == 0
