"""The `batched` backend: it groups the devices into cohorts, and gives their encoded updates to the server."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from floa_flower.experiment.config.values import Config
from floa_flower.experiment.runtime.backends.base import DeviceStates
from floa_flower.experiment.runtime.backends.cohort_task import CohortTask, get_training_set, run_cohort
from floa_flower.experiment.runtime.backends.worker_grid import WorkerGrid
from floa_flower.experiment.runtime.pool import WorkerPool
from floa_flower.experiment.training.batches import list_batch_sizes
from floa_flower.experiment.training.label_attack import confirm_labels
from floa_flower.experiment.training.loop import Cohort
from floa_flower.experiment.training.operations import describe_work
from floa_flower.experiment.training.stacking import StackingPlan, plan_stacking
from floa_flower.experiment.training.trainer import get_trainer
from floa_flower.flower.protocol.instruction import CONFIG_KEY, ID_KEY
from floa_flower.flower.protocol.records import get_bytes
from floa_flower.flower.server.replies import Reply
from floa_flower.flower.server.server import Server
from floa_flower.radio.feedback import Feedback
from floa_flower.radio.memory import Arrays

_CPU_COHORT_MB = 32  # A cohort of this size stays in the processor's cache.
_GPU_COHORT_FRACTION = 0.25  # Of the GPU's memory.
_MAX_WAVE_BYTES = 2**26  # The updates that are in transit between processes at one time.


class BatchedBackend:
    """Implements `Backend`. The cohorts depend only on the config and the selected devices, not on the workers."""

    def __init__(self, config: Config, job: str, config_json: str, grid: WorkerGrid, pool: WorkerPool) -> None:
        self.grid, self.map_function, self.node_device_ids = grid, pool.map, grid.device_ids
        self.notes: list[str] = []
        self._job, self._config_json, self._process_count = job, config_json, pool.process_count
        self._trainer, self._states = get_trainer(job), dict[int, Arrays]()
        self._result_bytes = 0  # The size of one device's result, once it is known.
        self._sample_counts = list(map(len, get_training_set(job)[1]))
        self._describe_work = cache(partial(describe_work, self._trainer, get_training_set(job)[0]))
        self._budget_bytes: float = 2**20 * (config["cohort_memory_mb"] or _CPU_COHORT_MB)
        if self._trainer.device.type == "cuda" and not config["cohort_memory_mb"]:
            total_bytes = torch.cuda.get_device_properties(self._trainer.device).total_memory
            self._budget_bytes = _GPU_COHORT_FRACTION * total_bytes

    def train(self, messages: Sequence[Message], server: Server) -> tuple[list[Reply], dict[int, tuple[float, float]]]:
        """Implement `Backend.train`."""
        by_device = {self.node_device_ids[message.metadata.dst_node_id]: message for message in messages}
        memory = {} if self._trainer.has_attack else server.memory.devices
        tasks = [
            CohortTask(cohort, {k: memory[k] for k in cohort.device_ids if k in memory})
            for cohort in self._iter_cohorts(by_device, server.round_number)
        ]
        function = partial(
            run_cohort, self._job, self._config_json, server.layout.roles, Feedback.from_memory(server.memory.server)
        )
        replies, losses = [], {}
        for results, notes in self._map_in_waves(function, tasks, 4 * server.layout.entry_count):
            self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]
            for device_id, loss, update, state in results:
                message, count = by_device[device_id], self._sample_counts[device_id]
                metrics = {"num-examples": count, "train-loss": loss} | self._describe_work(count)
                metrics |= confirm_labels(message.content["config"])
                get_original = partial(_build_reply_message, message, metrics, device_id)
                node = message.metadata.dst_node_id
                replies.append(Reply(node, {}, False, count, metrics, device_id, get_original, update=update))
                losses[device_id] = loss, float(count)
                if state:
                    self._states[device_id] = state
        return replies, losses

    def restore_states(self, algorithm: Mapping[int, Arrays]) -> None:
        """Implement `Backend.restore_states`."""
        self._states = dict(algorithm)

    def collect_states(self, server: Server) -> DeviceStates:
        """Implement `Backend.collect_states`."""
        return DeviceStates(algorithm=dict(self._states))

    def _map_in_waves(self, function: Callable, tasks: list[CohortTask], update_bytes: int) -> Iterator[tuple]:
        """Run the tasks a few at a time, since results and memory are copied between the processes."""
        device_count = max((len(task.cohort.device_ids) for task in tasks), default=1)
        while tasks:
            task_bytes = device_count * (self._result_bytes or update_bytes)
            size = self._process_count * math.ceil(_MAX_WAVE_BYTES / (task_bytes * self._process_count))
            size = size if self._process_count > 1 else len(tasks)
            wave, tasks = tasks[:size], tasks[size:]
            for results, notes in self.map_function(function, wave):
                self._result_bytes = max(self._result_bytes, results[0].count_bytes())
                yield results, notes

    @cached_property
    def _plan(self) -> StackingPlan:
        """It is lazy because a backward pass initializes CUDA, after which no worker could be forked."""
        plan = plan_stacking(self._trainer, get_training_set(self._job)[0])
        if plan.obstacle:
            self.notes.append(f"Devices train in cohorts of one, because {plan.obstacle}")
        return plan

    def _iter_cohorts(self, messages: Mapping[int, Message], round_number: int) -> Iterator[Cohort]:
        """Group the devices by what they receive and by their batch sizes, and split each group evenly."""
        keys: dict[int, tuple] = {}
        starts: dict[tuple, tuple[Any, Any]] = {}
        groups = defaultdict(list)
        for device_id in sorted(messages):
            content: Any = messages[device_id].content
            if id(content) not in keys:
                arrays = get_bytes(content["arrays"])
                config = {name: value for name, value in content["config"].items() if name != CONFIG_KEY}
                keys[id(content)] = (*map(id, arrays.values()), repr(config))
                starts[keys[id(content)]] = arrays, config
            sizes = list_batch_sizes(self._sample_counts[device_id], self._trainer.settings)
            # A full batch is not shuffled, so it does not share a cohort with a batch of that size from more samples.
            groups[keys[id(content)], sizes, sizes[0] == self._sample_counts[device_id]].append(device_id)
        # On a CPU, a second cohort keeps a second core busy.
        min_count = 2 if len(groups) == 1 and self._trainer.device.type == "cpu" else 1
        for (key, sizes, _), device_ids in groups.items():
            size = math.ceil(len(device_ids) / min_count)
            size = min(size, self._plan.compute_cohort_size(sizes[0], self._budget_bytes)) if size > 1 else 1
            edges = np.linspace(0, len(device_ids), math.ceil(len(device_ids) / size) + 1).round().astype(int)
            for ids in (device_ids[start:stop] for start, stop in pairwise(edges)):
                yield Cohort(round_number, *starts[key], ids, [self._states.get(k, {}) for k in ids])


def _build_reply_message(message: Message, metrics: Mapping[str, Any], device_id: int) -> Message:
    """Return the message that the ClientApp would send. The adapter fills in the arrays."""
    records = {
        "arrays": ArrayRecord(),
        "metrics": MetricRecord(dict(metrics)),
        "device": ConfigRecord({ID_KEY: device_id}),
    }
    return Message(RecordDict(records), reply_to=message)  # type: ignore[arg-type]
