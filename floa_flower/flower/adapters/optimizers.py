"""Keeps tensors out of the momentum of Flower's server optimizers."""

from typing import Any

from flwr.app import ArrayRecord
from flwr.server import strategy as classic
from flwr.serverapp import strategy as message
from flwr.serverapp.strategy.fedopt import FedOpt

from floa_flower.flower.adapters.compatibility import iter_strategies
from floa_flower.flower.protocol import records
from floa_flower.parameters import Model

_OPTIMIZERS = (FedOpt, message.FedAvgM, classic.FedOpt, classic.FedAvgM)


def has_server_optimizer(strategy: Any) -> bool:
    """Return whether `strategy` is or contains one of Flower's optimizers, which take replies for models."""
    return any(isinstance(member, _OPTIMIZERS) for member in iter_strategies(strategy))


def rebase_optimizers(strategy: Any, tensors: Model) -> None:
    """Set these tensors in the model that each optimizer steps from, so that their pseudo-gradient is zero.

    A subclass that saves or evaluates the aggregated model then sees their exact mean too.
    """
    for member in iter_strategies(strategy) if tensors else ():
        if isinstance(member, FedOpt) and member.current_arrays:
            member.current_arrays = _replace(member.current_arrays, tensors)
        elif isinstance(member, message.FedAvgM) and isinstance(member.current_arrays, ArrayRecord):
            member.current_arrays = records.build_record(_replace(records.parse_model(member.current_arrays), tensors))
        elif isinstance(member, classic.FedOpt):
            model = {str(index): tensor for index, tensor in enumerate(member.current_weights)}
            member.current_weights = list(_replace(model, tensors).values())
        elif isinstance(member, classic.FedAvgM) and member.initial_parameters:
            model = _replace(records.parse_model(member.initial_parameters), tensors)
            member.initial_parameters = records.build_parameters(model)


def _replace(model: Model, tensors: Model) -> Model:
    return model | {name: new for name, new in tensors.items() if name in model and model[name].shape == new.shape}
