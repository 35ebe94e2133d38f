"""The work on one cohort, in any process: train, subtract and encode, with the updates on the training device."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from floa_flower.experiment.config.scheme import get_scheme
from floa_flower.experiment.data import datasets, partitions
from floa_flower.experiment.data.samples import Samples
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.hardware import export_tensor, is_out_of_memory
from floa_flower.experiment.training.loop import Cohort, TrainedCohort, train_cohort
from floa_flower.experiment.training.stacking import format_obstacle
from floa_flower.experiment.training.trainer import get_trainer
from floa_flower.flower.protocol.records import parse_model
from floa_flower.parameters.classification import TensorClassification
from floa_flower.parameters.layout import Layout, Update
from floa_flower.radio.feedback import Feedback
from floa_flower.radio.memory import Arrays
from floa_flower.rounds.encoding import EncodedUpdate, RoundEncoder


@dataclass(frozen=True, eq=False)
class CohortTask:
    """A cohort, and the encoder's memory for those of its devices that have one."""

    cohort: Cohort
    memories: dict[int, Arrays]


class DeviceResult(NamedTuple):
    """One device's training loss, its update or the reason to reject it, and its algorithm's next state."""

    device_id: int
    loss: float
    update: EncodedUpdate | Update | ValueError
    state: Arrays

    def count_bytes(self) -> int:
        """Return the size of its large arrays."""
        update = self.update
        arrays = [update.payload.values, *update.memory.values()] if isinstance(update, EncodedUpdate) else []
        arrays += [update.vector] if isinstance(update, Update) else []
        return sum(getattr(array, "nbytes", 0) for array in (*arrays, *self.state.values()))


@lru_cache(maxsize=1)
def get_training_set(job: str) -> tuple[Samples, list[NDArray]]:
    """Return the training set of a `job` in JSON, on the training device if it fits, and each device's indices."""
    config = json.loads(job)
    samples = datasets.load_dataset(config).train
    assert samples
    return get_trainer(job).move_samples(samples), partitions.partition_samples(config, samples)


def run_cohort(
    job: str, config_json: str, roles: TensorClassification, feedback: Feedback, task: CohortTask
) -> tuple[list[DeviceResult], list[str]]:
    """Train and encode a cohort. If that fails, split it: in half for lack of memory, or else into single devices.

    Args:
        job: The trainer's job in JSON.
        config_json: The run's config, which gives the scheme.
        roles: The round's classification of the tensors.
        feedback: What the server tells the encoders.
        task: The devices.

    Returns:
        Each device's result, and the reason for each split.

    Raises:
        RunError: If a single device fails.
    """
    cohort, device_count = task.cohort, len(task.cohort.device_ids)
    try:
        return _train_and_encode(job, config_json, roles, feedback, task), []
    except Exception as error:
        if device_count == 1:
            if is_out_of_memory(error):
                remedy = "Free memory and resume, or start a run with a lower training.batch_size or devices_per_round"
                raise RunError(f"round {cohort.round}: there is not enough memory for one device. {remedy}") from None
            with wrap_errors(f"round {cohort.round}: device {cohort.device_ids[0]} could not train"):
                raise
        size, note = 1, f"Some devices train in cohorts of one, because {format_obstacle(error)}"
        if is_out_of_memory(error):
            size, note = -(-device_count // 2), "Cohorts did not fit in memory, and were split; lower cohort_memory_mb"
    # Outside the handler, whose traceback keeps the failed attempt's tensors alive.
    parts = (replace(task, cohort=cohort.select(slice(start, start + size))) for start in range(0, device_count, size))
    outcomes = [run_cohort(job, config_json, roles, feedback, part) for part in parts]
    return [result for results, _ in outcomes for result in results], [
        note,
        *(n for _, notes in outcomes for n in notes),
    ]


def train_updates(job: str, cohort: Cohort, layout: Layout) -> tuple[TrainedCohort, Tensor]:
    """Train a cohort, and return the result with its (devices, entries) updates."""
    trainer, (samples, indices) = get_trainer(job), get_training_set(job)
    trained = train_cohort(trainer, cohort, samples, [indices[device_id] for device_id in cohort.device_ids])
    start = trainer.get_sent_tensors(cohort.arrays)
    shape, dtype = (len(cohort.device_ids), layout.entry_count), getattr(torch, layout.dtype.name)
    vectors = torch.empty(shape, dtype=dtype, device=trainer.device)
    for name, span in layout.slices.items():
        tensor = trained.tensors[name]
        torch.sub(start[name].to(dtype), tensor.to(dtype), out=vectors[:, span].view(tensor.shape))
    return trained, vectors


def _train_and_encode(
    job: str, config_json: str, roles: TensorClassification, feedback: Feedback, task: CohortTask
) -> list[DeviceResult]:
    cohort = task.cohort
    layout = Layout(parse_model(cohort.arrays), roles)
    trained, vectors = train_updates(job, cohort, layout)
    encoder = RoundEncoder(get_scheme(config_json).encoder, layout, get_trainer(job).seed, cohort.round, feedback)
    bypassing = _list_bypassing(trained.tensors, roles, len(cohort.device_ids))
    with wrap_errors(f"round {cohort.round}"):
        updates: list
        if get_trainer(job).has_attack:  # The server applies it, and then encodes.
            updates = encoder.split_cohort(export_tensor(vectors), cohort.device_ids, bypassing)
        else:
            updates = encoder.encode_cohort(export_tensor(vectors), cohort.device_ids, task.memories, bypassing)
    return list(map(DeviceResult, cohort.device_ids, trained.losses.tolist(), updates, trained.states, strict=True))


def _list_bypassing(
    tensors: Mapping[str, Tensor], roles: TensorClassification, device_count: int
) -> list[list[NDArray]]:
    """Copy each device's bypassing tensors to the host."""
    stacked = [tensors[name].to("cpu", copy=True).numpy() for name in roles.bypassing]
    return [[array[row, ...] for array in stacked] for row in range(device_count)]
