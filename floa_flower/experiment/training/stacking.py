"""Decides whether devices can train stacked, and how many fit in memory. No timing is used, so a run is repeatable."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.nn import functional
from torch.nn.modules import module as module_globals
from torch.optim import optimizer as optimizer_globals
from torch.overrides import TorchFunctionMode

from floa_flower.experiment.data.samples import Samples
from floa_flower.experiment.hardware import seed_everything, use_exact_cudnn
from floa_flower.experiment.training.replicas import Replicas, SingleReplica, StackedReplicas, StackingError
from floa_flower.experiment.training.trainer import Forward, LocalTrainer

# Each entry's step depends on that entry alone. A subclass may differ, so only these exact types count.
_ELEMENTWISE_OPTIMIZERS = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_DROPOUTS = {getattr(functional, name) for name in vars(functional) if "dropout" in name}
_CONVOLUTIONS = {getattr(functional, f"{name}{n}d") for name in ("conv", "conv_transpose") for n in (1, 2, 3)}
_TRIAL_BATCH_SIZE = 8


@dataclass(frozen=True)
class StackingPlan:
    """The outcome of the trial.

    Attributes:
        obstacle: Why devices must train one at a time, or "" if they need not.
        device_bytes: The memory of one device's weights, gradients, optimizer state and update.
        sample_bytes: The memory of the activations of one sample.
    """

    obstacle: str
    device_bytes: int = 0
    sample_bytes: int = 0

    def compute_cohort_size(self, batch_size: int, budget_bytes: float) -> int:
        """Return the number of devices that fit in `budget_bytes`, and at least 1."""
        return 1 if self.obstacle else max(1, int(budget_bytes // (self.device_bytes + batch_size * self.sample_bytes)))


def plan_stacking(trainer: LocalTrainer, samples: Samples) -> StackingPlan:
    """Inspect the model and the optimizer, and compare two stacked devices with the same two alone."""
    try:
        optimizer = trainer.build_optimizer(list(trainer.model.parameters()), 1.0)
        if obstacle := next(_iter_obstacles(trainer.model, optimizer), ""):
            return StackingPlan(obstacle)
        with use_exact_cudnn():
            sample_bytes = _run_trial(trainer, samples)
    except Exception as error:  # An error that stacking did not cause is raised again by training.
        return StackingPlan(format_obstacle(error))
    finally:
        trainer.reset()
        trainer.model.to(trainer.device)
    is_stateless = type(optimizer) is optim.SGD and not optimizer.defaults["momentum"]
    vector_count = (3 if is_stateless else 5) + 3 * len(
        (*trainer.algorithm.state_names, *trainer.algorithm.stream_names)
    )
    buffer_bytes = sum(buffer.nbytes for buffer in trainer.model.buffers())
    return StackingPlan("", 4 * trainer.trainable_count * vector_count + buffer_bytes, sample_bytes)


def format_obstacle(error: Exception) -> str:
    """Explain an exception that stacked training raised."""
    text = next(iter(str(error).splitlines()), "").split(". ")[0]
    return (
        text if isinstance(error, StackingError) else f"under torch.func.vmap it raises {type(error).__name__}: {text}"
    )


def _iter_obstacles(model: nn.Module, optimizer: optim.Optimizer) -> Iterator[str]:
    if type(optimizer) not in _ELEMENTWISE_OPTIMIZERS:
        yield f"the optimizer {type(optimizer).__name__} is not known to treat each entry separately"
    # Torch has no public way to list hooks.
    for owner in (*model.modules(), optimizer, module_globals, optimizer_globals):
        if any(name.endswith("_hooks") and isinstance(hooks, dict) and hooks for name, hooks in vars(owner).items()):
            yield "the model or the optimizer has a hook"
    if any(tensor._backward_hooks or tensor._post_accumulate_grad_hooks for tensor in model.parameters()):
        yield "a parameter has a hook"
    if any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
        yield "torch cannot stack recurrent layers"


def _run_trial(trainer: LocalTrainer, samples: Samples) -> int:
    """Return the activations' bytes per sample. Raise an exception unless stacking gives the same gradients."""
    seed_everything(0, trainer.device)
    start = dict(trainer.parse_arrays(trainer.initial_arrays)[0])
    for name in trainer.trainable_names:  # The module keeps other values, which exposes any use of its own tensors.
        start[name] = start[name] + 0.01 * torch.randn_like(start[name])
    start |= {name: start[first] for name, first in trainer.ties.items() if first in start}
    rows = torch.arange(2 * _TRIAL_BATCH_SIZE, device=samples.inputs.device).reshape(2, -1) % len(samples)
    inputs, labels = trainer.load_batch(samples, rows)
    observer, saved_bytes = _TrialMode(), {}

    def record_size(tensor: Tensor) -> Tensor:
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.nbytes
        return tensor.detach()

    def compute_objective(model: Forward, _: Any, inputs: Tensor, labels: Tensor, __: Any) -> tuple[Tensor, Tensor]:
        with observer:
            loss = trainer.compute_loss(model, inputs, labels)
        return loss, loss

    def run_step(replicas: Replicas, parameters: Sequence[Tensor], span: slice) -> list[Tensor | None]:
        replicas.evaluate(compute_objective, inputs[span].clone(), labels[span].clone(), {})[0].sum().backward()
        results = [*(parameter.grad for parameter in parameters), *replicas.export().values()]
        return [None if result is None else result.clone().reshape(len(inputs[span]), -1) for result in results]

    alone, trainable = [], list(map(trainer.model.get_parameter, trainer.trainable_names))
    for row in range(2):
        saved_bytes.clear()
        trainer.model.zero_grad()
        single, before = SingleReplica(trainer, start, trainer.model), _capture_python_state(trainer)
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            alone.append(run_step(single, trainable, slice(row, row + 1)))
        for name, value in _capture_python_state(trainer).items():
            if before.get(name, ())[:1] != value[:1]:
                raise StackingError(f"a training step changes {name}")
    if observer.has_convolution and trainer.device.type == "cpu":
        raise StackingError("stacked convolutions are slower on a CPU")
    trainer.load_state(trainer.parse_arrays(trainer.initial_arrays)[0], training=True)
    replicas = StackedReplicas(trainer, start, device_count=2, step_count=2)
    _require_close(run_step(replicas, replicas.parameters, slice(2)), alone, 0.2 if trainer.uses_bfloat16 else 1e-2)
    weights = {parameter.untyped_storage().data_ptr() for parameter in trainer.model.parameters()}
    # The backward pass needs about as much again.
    return 2 * sum(size for address, size in saved_bytes.items() if address not in weights) // _TRIAL_BATCH_SIZE


def _capture_python_state(trainer: LocalTrainer) -> dict[str, tuple]:
    """Return the state that stacked devices would share: a value to compare, and its objects, to keep their ids."""
    numpy_state: Any = np.random.get_state()  # noqa: NPY002
    random_state = random.getstate(), numpy_state[1][0], numpy_state[2]
    state: dict[str, tuple] = {"the random state of Python or NumPy": (random_state,)}
    loss_owners: list[Any] = trainer.loss_buffers.layers or [getattr(trainer.loss, "function", trainer.loss)]
    owners = [*trainer.model.named_modules(), *((f"loss[{index}]", owner) for index, owner in enumerate(loss_owners))]
    for prefix, owner in owners:
        for name, value in getattr(owner, "__dict__", {}).items():
            items = [
                *(value.values() if isinstance(value, dict) else value if isinstance(value, list | set) else [value])
            ]
            version = value._version if isinstance(value, Tensor) else None
            state[f"the attribute {f'{prefix}.{name}'.lstrip('.')}"] = (list(map(id, items)), version), items
    return state


def _require_close(stacked: Sequence[Any], alone: Sequence[Sequence[Any]], tolerance: float) -> None:
    expected: list[Any] = [
        None if first is None else torch.cat([first, second]) for first, second in zip(*alone, strict=True)
    ]
    if [tensor is None for tensor in stacked] != [tensor is None for tensor in expected]:
        raise StackingError("a stacked trial uses other parameters")
    for actual, reference in zip(stacked, expected, strict=True):
        if actual is not None and not torch.equal(actual, reference):
            error, norm = (actual.double() - reference.double()).norm(), reference.double().norm()
            if not error <= tolerance * (norm + 1e-3):
                raise StackingError("a stacked trial gives other gradients or buffers, as it does for a random layer")


class _TrialMode(TorchFunctionMode):
    """Disables dropout, whose draws differ when stacked, and detects convolutions."""

    has_convolution = False

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_convolution |= func in _CONVOLUTIONS
        return args[0] if func in _DROPOUTS else func(*args, **kwargs or {})
