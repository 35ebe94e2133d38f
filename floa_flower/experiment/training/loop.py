"""The training loop of both backends, for a cohort of one device or of several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from floa_flower.experiment.data.samples import Samples
from floa_flower.experiment.errors import RunError
from floa_flower.experiment.hardware import export_tensor, seed_everything
from floa_flower.experiment.training.algorithms import STREAM_PREFIX, ClientAlgorithm, LocalRound
from floa_flower.experiment.training.batches import draw_sample_order, list_batch_sizes
from floa_flower.experiment.training.replicas import Replicas, SingleReplica, StackedReplicas
from floa_flower.experiment.training.trainer import Forward, LocalTrainer
from floa_flower.flower.protocol.records import SerializedModel
from floa_flower.radio.memory import Arrays
from floa_flower.radio.randomness import create_generator
from floa_flower.rounds.attackers import LABELS_CONFIG_KEY


@dataclass(frozen=True, eq=False)
class Cohort:
    """Devices that start from the same arrays, and whose batches have the same sizes.

    Attributes:
        arrays: The model, and the algorithm's streams under `STREAM_PREFIX`.
        config: The config that the strategy sent.
        states: The algorithm's state of each device. An absent vector is zero.
    """

    round: int
    arrays: SerializedModel
    config: Mapping[str, Any]
    device_ids: list[int]
    states: list[Arrays]

    def select(self, span: slice) -> Cohort:
        """Return the cohort of some of the devices."""
        return replace(self, device_ids=self.device_ids[span], states=self.states[span])


@dataclass(frozen=True, eq=False)
class TrainedCohort:
    """The result of local training.

    Attributes:
        tensors: The (devices, ...) next value of each of the cohort's arrays. They are valid until the next training.
        losses: (devices,) the mean loss over all steps, without the penalty.
        states: The algorithm's next state of each device.
    """

    tensors: dict[str, Tensor]
    losses: NDArray
    states: list[Arrays]


def train_cohort(trainer: LocalTrainer, cohort: Cohort, samples: Samples, indices: Sequence[NDArray]) -> TrainedCohort:
    """Train each device on its `indices` of `samples`, with a new optimizer. Several devices are stacked."""
    return trainer.run_with_layout_fallback(partial(_train, trainer, cohort, samples, indices))


def _train(
    trainer: LocalTrainer, cohort: Cohort, samples: Samples, indices: Sequence[NDArray], forward: Forward
) -> TrainedCohort:
    step = trainer.step_function  # Its trial changes the global generators, so it precedes the seeding.
    device_count, sizes = len(indices), list_batch_sizes(len(indices[0]), trainer.settings)
    torch_seed, order = _draw_batches(trainer.seed, cohort, indices, sizes)
    start, streams = trainer.parse_arrays(cohort.arrays)
    states = _stack_states(trainer, cohort.states)
    start_parameters = [start[name] for name in trainer.trainable_names]
    rate = trainer.get_learning_rate(cohort.round)
    local = LocalRound({}, streams, cohort.config, rate, len(sizes), trainer.mean_step_count, (), start_parameters)

    def compute_objective(
        model: Forward, parameters: Sequence[Tensor], inputs: Tensor, labels: Tensor, state: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        loss = trainer.compute_loss(model, inputs, labels)
        penalty = trainer.algorithm.compute_penalty(replace(local, state=state, parameters=parameters))
        return loss, loss + penalty if isinstance(penalty, Tensor) else loss

    def run_closure(inputs: Tensor, labels: Tensor, losses: list[Tensor]) -> Tensor:
        optimizer.zero_grad()
        loss, objective = replicas.evaluate(compute_objective, inputs, labels, states)
        losses.append(loss.detach())  # item() would synchronize with the GPU.
        (total := objective.sum() if device_count > 1 else objective).backward()
        return total

    replicas: Replicas
    replicas = (
        StackedReplicas(trainer, start, device_count, len(sizes))
        if device_count > 1
        else SingleReplica(trainer, start, forward)
    )
    seed_everything(torch_seed, trainer.device)
    optimizer, step_losses = trainer.build_optimizer(replicas.parameters, rate), []
    for rows in torch.from_numpy(order).to(samples.inputs.device).split(list(sizes), dim=1):
        losses: list[Tensor] = []  # An optimizer such as LBFGS calls the closure several times.
        inputs, labels = trainer.load_batch(samples, rows)
        if trainer.label_attack and cohort.config[LABELS_CONFIG_KEY]:
            labels = trainer.label_attack.change_labels(labels)
        step(optimizer, partial(run_closure, inputs, labels, losses))
        step_losses.append(losses[0])
    tensors = replicas.export()
    for name in trainer.unsent_names:
        if not torch.equal(tensors[name][0], start[name]) and not start[name].isnan().any():
            raise RunError(f"training changes {name}, although it has requires_grad=False; set send_frozen=true")
    mean_losses = _average_losses(torch.stack(step_losses).reshape(len(sizes), -1).double().cpu().numpy(), sizes)
    next_streams, next_states = _finish_devices(trainer, local, tensors, states)
    return TrainedCohort(tensors | next_streams, mean_losses, next_states)


def _draw_batches(seed: int, cohort: Cohort, indices: Sequence[NDArray], sizes: tuple[int, ...]) -> tuple[int, NDArray]:
    """Return the seed of the cohort's random layers, and the (devices, sum of sizes) order of its samples."""
    seeds, orders = list[int](), []
    for device_id, rows in zip(cohort.device_ids, indices, strict=True):
        rng = None
        if not seeds or sizes[0] < len(rows):  # Creating a generator takes longer than a GPU needs for a device.
            rng = create_generator(seed, "training", cohort.round, device_id)
            seeds.append(int(rng.integers(2**63)))
        orders.append(draw_sample_order(rows, sizes, rng))
    return seeds[0], np.stack(orders)


def _average_losses(losses: NDArray, sizes: tuple[int, ...]) -> NDArray:
    """Average (steps, devices) losses. NaN is that of a batch with no label, or else the update is rejected too."""
    weights = np.array(sizes)[:, None] * ~np.isnan(losses)
    with np.errstate(invalid="ignore"):
        return np.nansum(weights * losses, axis=0) / weights.sum(axis=0)


def _stack_states(trainer: LocalTrainer, states: Sequence[Arrays]) -> dict[str, Tensor]:
    stacked = {}
    for name in trainer.algorithm.state_names:
        stacked[name] = torch.zeros(len(states), trainer.trainable_count, device=trainer.device)
        for row, state in zip(stacked[name], states, strict=True):
            if name in state:
                row.copy_(torch.from_dlpack(state[name]))
    return stacked


def _finish_devices(
    trainer: LocalTrainer, local: LocalRound, tensors: Mapping[str, Tensor], states: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[Arrays]]:
    """Return the value of each stream that differs from the server's by each device's update, and the next states."""
    algorithm, device_count = trainer.algorithm, len(tensors[trainer.trainable_names[0]])
    if type(algorithm).finish_training is ClientAlgorithm.finish_training and not algorithm.stream_names:
        return {}, [{}] * device_count
    updates, next_states = [], []
    for row in range(device_count):
        state = {name: vectors[row].clone() for name, vectors in states.items()}
        parameters = [tensors[name][row] for name in trainer.trainable_names]
        updates.append(algorithm.finish_training(replace(local, state=state, parameters=parameters)))
        for kind, vectors in (("stream_names", updates[-1]), ("state_names", state)):
            expected = dict.fromkeys(getattr(algorithm, kind), (trainer.trainable_count,))
            if (actual := {name: tuple(vector.shape) for name, vector in (vectors or {}).items()}) != expected:
                subject = f"{type(algorithm).__name__}.finish_training"
                raise ValueError(f"{subject} must give a vector for each of {kind}: expected {expected}, got {actual}")
        next_states.append({name: export_tensor(vector.detach().float()) for name, vector in state.items()})
    streams = {
        STREAM_PREFIX + name: vector - torch.stack([update[name].detach().float() for update in updates])
        for name, vector in local.streams.items()
    }
    return streams, next_states
