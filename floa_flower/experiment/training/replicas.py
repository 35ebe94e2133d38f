"""The models of a cohort of devices: the user's module for one device, or stacked tensors for several."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from floa_flower.experiment.training.trainer import Forward, LocalTrainer

# From one device's model, trainable parameters, inputs, labels and state, to its loss without and with the penalty.
type Objective = Callable[[Forward, Sequence[Tensor], Tensor, Tensor, dict[str, Tensor]], tuple[Tensor, Tensor]]

# Under vmap a tensor hides its autograd graph, so code that uses these would silently take another path.
_AUTOGRAD_FUNCTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad", "grad_fn", "is_leaf")),
    *(Tensor.register_hook, Tensor.retain_grad, Tensor.requires_grad_, Tensor.backward, torch.autograd.grad),
}
# Vmap joins the devices' tables into one, and applies these options to that.
_EMBEDDING_DEFAULTS = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False, "sparse": False}


class StackingError(RuntimeError):
    """Stacked devices might not get the result that each would get alone."""


class Replicas(Protocol):
    """A model for each device of a cohort.

    Attributes:
        parameters: The tensors to give to one optimizer.
    """

    parameters: list[Tensor]

    def evaluate(
        self, objective: Objective, inputs: Tensor, labels: Tensor, states: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Apply `objective` to each device. Every argument's first dimension is the device."""

    def export(self) -> dict[str, Tensor]:
        """Return the state dict, with a first dimension for the device. It is valid until the next cohort starts."""


class SingleReplica:
    """One device, which trains the user's module exactly as plain PyTorch does."""

    def __init__(self, trainer: LocalTrainer, start: Mapping[str, Tensor], forward: Forward) -> None:
        trainer.load_state(start, training=True)
        self._trainer, self._forward = trainer, forward
        self.parameters: list[Tensor] = list(trainer.model.parameters())
        self._trainable = list(map(trainer.model.get_parameter, trainer.trainable_names))

    def evaluate(
        self, objective: Objective, inputs: Tensor, labels: Tensor, states: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Implement `Replicas.evaluate`."""
        state = {name: vectors[0] for name, vectors in states.items()}
        return objective(self._forward, self._trainable, inputs[0], labels[0], state)

    def export(self) -> dict[str, Tensor]:
        """Implement `Replicas.export`."""
        return {name: tensor[None] for name, tensor in self._trainer.model.state_dict().items()}


class StackedReplicas:
    """Several devices, whose tensors are stacked. Anything that could make a result inexact raises an exception."""

    def __init__(self, trainer: LocalTrainer, start: Mapping[str, Tensor], device_count: int, step_count: int) -> None:
        self._trainer, self._device_count, self._start_names = trainer, device_count, list(start)
        trainer.model.train().zero_grad()
        trainer.loss_buffers.reset(trainer.device)
        # A stacked linear layer's gradient is column-major, and transposing it takes as long as computing it. For
        # several steps the weights are stored in that layout. For one step, the product is reordered instead.
        self._mode = _StackingMode(reorders_products=step_count == 1)
        self._stacked: dict[str, Tensor] = {}
        self._shared: dict[str, Tensor] = {}
        for name, tensor in {**start, **trainer.get_transient_buffers()}.items():
            if name in trainer.frozen_names and name not in trainer.ties:
                self._shared[name] = tensor.clone()
            elif name not in trainer.ties:
                owner, _, leaf = name.rpartition(".")
                is_transposed = (
                    step_count > 1 and leaf == "weight" and type(trainer.model.get_submodule(owner)) is nn.Linear
                )
                source = tensor.mT.contiguous() if is_transposed else tensor
                stacked = source.expand(device_count, *source.shape).clone(memory_format=torch.contiguous_format)
                self._stacked[name] = stacked.mT if is_transposed else stacked
        self.parameters = [self._stacked[name].requires_grad_() for name in trainer.trainable_names]

    def evaluate(
        self, objective: Objective, inputs: Tensor, labels: Tensor, states: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Implement `Replicas.evaluate`."""
        # Activation checkpointing hooks the saved tensors, and would recompute them outside vmap.
        with warnings.catch_warnings(), torch.autograd.graph.disable_saved_tensors_hooks("it hooks saved tensors"):
            warnings.filterwarnings("error", "There is a performance drop")  # Vmap would loop over the devices.
            evaluate_all = vmap(partial(self._evaluate_device, objective), randomness="different")
            return evaluate_all(self._stacked, inputs, labels, states)

    def _evaluate_device(
        self, objective: Objective, tensors: dict[str, Tensor], *arguments: Any
    ) -> tuple[Tensor, Tensor]:
        tensors = self._add_aliases(tensors | self._shared)

        def forward(inputs: Tensor) -> Tensor:
            used = {name: tensors[name] for name in self._trainer.attribute_names}  # The call writes back to it.
            outputs = functional_call(self._trainer.model, used, (inputs,), tie_weights=False)
            if replaced := [name for name in used if used[name] is not tensors[name]]:
                raise StackingError(f"forward() assigns {replaced[0]}")
            return outputs

        with self._mode:
            return objective(forward, [tensors[name] for name in self._trainer.trainable_names], *arguments)

    def export(self) -> dict[str, Tensor]:
        """Implement `Replicas.export`."""
        if any(parameter.grad is not None for parameter in self._trainer.model.parameters()):
            raise StackingError("it refers to a parameter other than as an attribute of its module")
        shared = {name: tensor.expand(self._device_count, *tensor.shape) for name, tensor in self._shared.items()}
        tensors = self._add_aliases(self._stacked | shared)
        return {name: tensors[name].detach() for name in self._start_names}

    def _add_aliases(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return tensors | {name: tensors[first] for name, first in self._trainer.ties.items()}


class _StackingMode(TorchFunctionMode):
    """Raises StackingError for the functions that vmap would silently get wrong."""

    def __init__(self, reorders_products: bool) -> None:
        super().__init__()
        self._reorders_products = reorders_products

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _AUTOGRAD_FUNCTIONS:
            raise StackingError("it registers a tensor hook or inspects the autograd graph")
        if func is functional.embedding:
            for name, default in _EMBEDDING_DEFAULTS.items():
                if kwargs[name] != default:
                    raise StackingError(f"it has an embedding with {name}={kwargs[name]}")
        if func is functional.linear and self._reorders_products and len(args) == 3 and args[2] is not None:
            inputs, weight, bias = args
            if inputs.ndim == weight.ndim == 2 and 3 * inputs.shape[0] < inputs.shape[1]:  # Its outputs are smaller.
                return torch.addmm(bias[:, None], weight, inputs.mT).mT.contiguous()
        return func(*args, **kwargs)
