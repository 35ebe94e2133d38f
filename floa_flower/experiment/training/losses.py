"""The training losses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from floa_flower.experiment.config.values import resolve_callable
from floa_flower.experiment.data.samples import Data
from floa_flower.experiment.errors import RunError
from floa_flower.validation import require_number


class Loss(Protocol):
    """The interface of the `loss` group."""

    def classes(self, data: Data) -> list[str]:
        """Determine whether the task is a classification.

        Args:
            data: The server's data set.

        Returns:
            The class names, or an empty list for a regression.

        Raises:
            ValueError: If the loss does not support the labels.
        """

    def __call__(self, outputs: Tensor, labels: Tensor, classify: bool) -> Tensor:
        """Compute the mean loss of a batch.

        Args:
            outputs: (samples, ..., outputs) the model's outputs.
            labels: (samples,) or (samples, tokens) class indices, or (samples, ...) regression targets.
            classify: Whether `classes` returned any names.

        Returns:
            A scalar tensor.
        """


@dataclass(frozen=True)
class CrossEntropy:
    """The cross-entropy of class scores, with optional label smoothing in [0, 1)."""

    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        require_number("label_smoothing", self.label_smoothing, at_least=0, below=1)

    def classes(self, data: Data) -> list[str]:
        """Return the class names. Raise ValueError if the labels are not class indices."""
        if classes := data.classes:
            return classes
        examples = np.round(data.test.labels[:3].double().numpy(), 4).tolist()
        raise ValueError(f"cross_entropy requires class indices from 0, got {examples!s:.60}; or set loss=mse")

    def __call__(self, outputs: Tensor, labels: Tensor, classify: bool) -> Tensor:
        """Return the mean loss of (samples, classes) `outputs`, or that over the tokens whose label is not -100."""
        if labels.ndim > 1:
            outputs, labels = outputs.flatten(0, -2), labels.flatten()
        elif not self.label_smoothing:  # Under vmap, torch's function expands to a dozen operations in Python.
            return -outputs.log_softmax(1, torch.float32).gather(1, labels[:, None]).mean()
        return functional.cross_entropy(outputs, labels, label_smoothing=self.label_smoothing)


@dataclass(frozen=True)
class SquaredError:
    """The mean squared error against the labels, or against one-hot codes if the data set has class names."""

    def classes(self, data: Data) -> list[str]:
        """Return the class names that the data set declares."""
        return list(data.class_names)

    def __call__(self, outputs: Tensor, labels: Tensor, classify: bool) -> Tensor:
        """Return the mean loss of (samples, outputs) `outputs`."""
        targets = functional.one_hot(labels, outputs.shape[-1]) if classify else labels
        return functional.mse_loss(outputs.reshape(len(labels), -1).float(), targets.reshape(len(labels), -1).float())


@dataclass(frozen=True)
class CustomLoss:
    """The user's `function(outputs, labels)`, which returns the mean loss of a batch."""

    function: Callable[[Tensor, Tensor], Tensor]

    def classes(self, data: Data) -> list[str]:
        """Return the class names, if the labels are class indices."""
        return data.classes

    def __call__(self, outputs: Tensor, labels: Tensor, classify: bool) -> Tensor:
        """Call the function. A regression's targets get the shape of `outputs`, so that they are not broadcast."""
        loss = self.function(outputs, labels if classify else labels.float().reshape(outputs.shape))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError(f"loss must return a tensor of one number, the mean over the batch, got {loss!r:.60}")
        return loss.reshape(())


class LossBuffers:
    """The state of a loss that is a module. The module is not copied, since it may refer to the model.

    Attributes:
        layers: Its modules that are not the model's.
    """

    def __init__(self, loss: Loss, model: nn.Module) -> None:
        function, model_layers, model_parameters = (
            getattr(loss, "function", loss),
            {*model.modules()},
            {*model.parameters()},
        )
        owner = getattr(function, "__self__", function)
        self.layers = [m for m in owner.modules() if m not in model_layers] if isinstance(owner, nn.Module) else []
        for layer in self.layers:
            for name, parameter in layer.named_parameters(recurse=False):
                if parameter.requires_grad and parameter not in model_parameters:
                    raise RunError(
                        f"loss: its parameter {name} would not be trained; move it to the model, or freeze it"
                    )
        self._buffers = [(m, name, buffer) for m in self.layers for name, buffer in m.named_buffers(recurse=False)]

    def reset(self, device: torch.device) -> None:
        """Give the loss a copy of its initial buffers, so that no device or test set affects another."""
        for layer, name, buffer in self._buffers:
            setattr(layer, name, buffer.to(device, copy=True))

    def restore(self) -> None:
        """Give the loss its own buffers back."""
        for layer, name, buffer in self._buffers:
            setattr(layer, name, buffer)


def build_loss(node: Mapping[str, Any]) -> Loss:
    """Build the config's `loss`."""
    loss: Any = resolve_callable("loss", node)
    return loss if callable(getattr(loss, "classes", None)) else CustomLoss(loss)
