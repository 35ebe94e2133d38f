"""The ways to call an optimizer for one step, and the trial that selects one."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from floa_flower.experiment.errors import format_error
from floa_flower.experiment.hardware import seed_everything

type Closure = Callable[[], Tensor]  # Zeroes the gradients, computes the loss, calls backward() and returns the loss.
type StepFunction = Callable[[Any, Closure], None]


def select_step_function(build_optimizer: Callable[[list[Tensor]], Any], parameters: Iterable[Tensor]) -> StepFunction:
    """Find how an optimizer must be called, by one step on a quadratic loss. This reseeds the global generators.

    Args:
        build_optimizer: returns a new optimizer for a list of parameters.
        parameters: the model's parameters. The trial uses new tensors of their shapes.

    Returns:
        A function of the optimizer and the closure. It makes the first of these calls that works: `step()` after a
        backward pass; `step(closure)`, as for LBFGS; `step(closure)` after a backward pass, as for SAM.
    """
    run_trial = partial(_run_trial, build_optimizer, list(parameters))
    if not isinstance(plain := run_trial(_step_after_backward), Exception):
        return _step_after_backward
    closure_only, after_backward = run_trial(_step_with_closure), run_trial(_step_with_closure_after_backward)
    if isinstance(after_backward, Exception):
        if not isinstance(closure_only, Exception):
            return _step_with_closure
        # The trial may be at fault, as with SparseAdam, which rejects its dense gradients. Training decides.
        return _step_after_backward if str(plain) == str(after_backward) else partial(_step_or_report, after_backward)
    # An optimizer that skips missing gradients does not raise without the first backward pass, but its step differs.
    if isinstance(closure_only, Exception) or not all(map(torch.equal, closure_only, after_backward, strict=True)):
        return _step_with_closure_after_backward
    return _step_with_closure


def _step_after_backward(optimizer: Any, closure: Closure) -> None:
    closure()
    optimizer.step()


def _step_with_closure(optimizer: Any, closure: Closure) -> None:
    optimizer.step(closure)


def _step_with_closure_after_backward(optimizer: Any, closure: Closure) -> None:
    closure()
    optimizer.step(closure)


def _step_or_report(closure_error: Exception, optimizer: Any, closure: Closure) -> None:
    closure()
    try:
        optimizer.step()
    except Exception as error:
        message = f"optimizer: step(closure) fails: {format_error(closure_error)}\nstep() fails: {error}"
        raise ValueError(message) from error


def _run_trial(
    build_optimizer: Callable[[list[Tensor]], Any], parameters: list[Tensor], step: StepFunction
) -> list[Tensor] | Exception:
    """Return the parameters after one step, or the exception."""
    seed_everything(0, parameters[0].device)
    clones: list[Tensor] = [nn.Parameter(tensor.detach().clone(), tensor.requires_grad) for tensor in parameters]
    trainable = [clone for clone in clones if clone.requires_grad]
    for clone in trainable:
        nn.init.normal_(clone)  # The result must not depend on the round in which a process first trains.

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = torch.stack([clone.abs().square().mean() for clone in trainable]).sum()
        loss.backward()
        return loss

    try:
        optimizer = build_optimizer(clones)
        step(optimizer, compute_loss)
    except Exception as error:
        return error
    return clones
