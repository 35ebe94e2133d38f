"""The `ClientAlgorithm` role: what a device adds to local SGD, what it stores, and what else it sends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, override

import torch
from numpy.typing import NDArray
from torch import Tensor

STREAM_PREFIX = "algorithm/"  # Of a stream's array in a message. A module's tensor names are joined by dots.


@dataclass(frozen=True)
class ServerRound:
    """One round, as `ClientAlgorithm.update_stream` receives it.

    Attributes:
        learning_rate: The devices' learning rate in this round.
        mean_step_count: The number of local steps of an average device. It is constant, and all devices know it.
        sample_fraction: The fraction of all training samples that belong to this round's devices.
    """

    learning_rate: float
    mean_step_count: float
    sample_fraction: float


@dataclass(frozen=True, eq=False)
class LocalRound:
    """One device in one round. Each vector is (entries,), with an entry for each trainable weight of the model.

    Attributes:
        state: The device's vector for each of `state_names`, initially zero.
        streams: The server's vector for each of `stream_names`, initially zero.
        config: The config that the strategy sent, which contains `server-round`.
        learning_rate: The learning rate in this round.
        step_count: The number of local steps of this device.
        mean_step_count: That of an average device. It is constant, and the server knows it.
        parameters: The device's trainable tensors, which `weights` joins in this order.
        start_parameters: The same tensors as the device received them. They must not be modified.
    """

    state: dict[str, Tensor]
    streams: Mapping[str, Tensor]
    config: Mapping[str, Any]
    learning_rate: float
    step_count: int
    mean_step_count: float
    parameters: Sequence[Tensor]
    start_parameters: Sequence[Tensor]

    @cached_property
    def start(self) -> Tensor:
        """The weights that the device received."""
        return _flatten_tensors(self.start_parameters)

    @cached_property
    def weights(self) -> Tensor:
        """The device's present weights."""
        return _flatten_tensors(self.parameters)


class ClientAlgorithm:
    """Local SGD, with FedProx's penalty if the strategy sends `proximal-mu`. A subclass overrides any of the methods.

    An instance must not change. All state is in the vectors that it declares.

    Attributes:
        state_names: The vectors that each device stores between rounds.
        stream_names: The vectors that the server stores and broadcasts. Devices update each one over the air, in the
            same payload as the model, so a stream's updates should be about as large as the model's.
    """

    state_names: ClassVar[tuple[str, ...]] = ()
    stream_names: ClassVar[tuple[str, ...]] = ()

    def require_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Check the devices' optimizer before training. The default accepts any.

        Args:
            optimizer: An optimizer as the devices build it.

        Raises:
            ValueError: If the algorithm cannot use it.
        """

    def compute_penalty(self, local: LocalRound) -> Tensor | float:
        """Compute the term that is added to the loss of each step.

        Args:
            local: The device. The method must not modify it.

        Returns:
            A scalar that is differentiable in `local.weights`. The default is `mu / 2 * |weights - start|^2`, or 0.
        """
        mu = local.config.get("proximal-mu", 0.0)
        return mu and mu / 2 * (local.weights - local.start).square().sum()

    def finish_training(self, local: LocalRound) -> dict[str, Tensor]:
        """Finish a device's round, after its last step.

        Args:
            local: The device. Assign its next state to the entries of `local.state`.

        Returns:
            The (entries,) update to send for each of `stream_names`.
        """
        return {}

    def update_stream(self, name: str, vector: NDArray, mean_update: NDArray, round: ServerRound) -> NDArray:
        """Update one of the server's vectors, in a round in which a device was received.

        Args:
            name: One of `stream_names`.
            vector: (entries,) its read-only value.
            mean_update: (entries,) the decoded mean of the devices' updates, weighted by their sample counts.
            round: The round.

        Returns:
            The (entries,) next value. The default is `vector + mean_update`.
        """
        return vector + mean_update


class Scaffold(ClientAlgorithm):
    """SCAFFOLD (Karimireddy et al., 2020), with option II for a device's control variate."""

    state_names = stream_names = ("control",)

    @override
    def require_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if type(optimizer) is not torch.optim.SGD or optimizer.defaults["momentum"]:
            raise ValueError(
                "scaffold infers gradients from steps, so it requires optimizer=sgd and training.momentum=0, "
                f"got {type(optimizer).__name__} with momentum={optimizer.defaults.get('momentum')}"
            )

    @override
    def compute_penalty(self, local: LocalRound) -> Tensor | float:
        return (
            super().compute_penalty(local) + (local.weights * (local.streams["control"] - local.state["control"])).sum()
        )

    @override
    def finish_training(self, local: LocalRound) -> dict[str, Tensor]:
        if not local.learning_rate:
            return {"control": torch.zeros_like(local.start)}
        change = (local.start - local.weights) / (local.step_count * local.learning_rate) - local.streams["control"]
        local.state["control"] = local.state["control"] + change
        return {"control": change * (local.mean_step_count * local.learning_rate)}  # The scale of the model's update.

    @override
    def update_stream(self, name: str, vector: NDArray, mean_update: NDArray, round: ServerRound) -> NDArray:
        return vector + mean_update * (round.sample_fraction / (round.mean_step_count * round.learning_rate or 1))


def _flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Return the entries of all `tensors` as one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
