"""Verifies that replies are models and not deltas, where `differences` is not declared.

The radio carries the sent model minus the reply. For a delta that is as large as the model, and so is its error.
"""

from collections.abc import Callable

import numpy as np
from numpy.linalg import norm
from numpy.typing import NDArray

from floa_flower.flower.protocol.records import SerializedModel, parse_model
from floa_flower.parameters import Model
from floa_flower.rounds.reconstruction import DecodedAggregate

type Trial = Callable[[Model], Model]  # Runs the aggregation on a snapshot, with one model in every reply.


class DeltaCheck:
    """Replies are models if the strategy steps towards their mean, or if unchanged replies give it no step."""

    def __init__(self) -> None:
        self._is_verified = self._started_at_zero = False
        self._previous: tuple[DecodedAggregate, Model] | None = None

    def check_aggregation(self, decoded: DecodedAggregate, returned: Model, run_trial: Trial | None) -> None:
        """Raise ValueError unless a strategy that `returned` this model treats replies as models."""
        names = _list_shared_names(decoded.starts, returned)
        if self._is_verified or not names:
            return
        start, mean, result = (_flatten(model, names) for model in (decoded.starts, decoded.mean, returned))
        self._started_at_zero |= not start.any()
        tolerance = 1e-2 * norm(start - mean) + 1e-5 * norm(mean)
        if not start.any() or norm(result - mean) <= tolerance:
            self._is_verified = bool(norm(start) > 2 * tolerance)  # A sum with `start` would have been detected.
            return
        if _is_parallel(result - start, mean - start) and not _is_parallel(result - start, mean):
            self._is_verified = True
        elif run_trial is None or self._started_at_zero:  # A trial cannot tell a sum of steps from momentum.
            _require_models(not decoded.is_near_zero() and not _is_parallel(result - start, mean))
        else:
            zeros = {name: np.zeros_like(tensor) for name, tensor in decoded.starts.items()}
            # The real mean runs last, so that a file that the strategy saves contains the real result.
            with np.errstate(all="ignore"):
                outputs = [run_trial(decoded.mean | tensors) for tensors in (zeros, decoded.starts, {})]
            zero_step, unchanged_step, _ = (norm(_flatten(decoded.mean | output, names) - start) for output in outputs)
            _require_models(not zero_step < unchanged_step)
            self._is_verified = True

    def record_round(self, decoded: DecodedAggregate, next_model: Model) -> None:
        """Keep what `check_outgoing` compares with."""
        self._previous = decoded, next_model

    def check_outgoing(self, tensors: SerializedModel) -> None:
        """Raise ValueError if code outside the aggregation has added the mean reply to the last round's model."""
        previous, self._previous = self._previous, None
        if previous is None:
            return
        (decoded, returned), outgoing = previous, parse_model(tensors)
        names = _list_shared_names(decoded.starts, returned, outgoing)
        if all(
            returned[name].base is tensors[name] or np.array_equal(returned[name], outgoing[name]) for name in names
        ):
            return
        start, result, sent = (_flatten(model, names) for model in (decoded.starts, returned, outgoing))
        if start.any() and norm(sent - result) > 1e-2 * norm(start):  # A smaller change is rounding, not a sum.
            _require_models(not (_is_parallel(sent - start, result) or decoded.is_near_zero()))


def _require_models(is_verified: bool) -> None:
    if not is_verified:
        raise ValueError(
            "the strategy uses the replies as if they were differences to add to the model, and differences=None. "
            "Pass differences=True to OverTheAir if clients return differences, or differences=False for models"
        )


def _is_parallel(vector: NDArray, direction: NDArray) -> bool:
    residual = vector - direction * (vector @ direction) / (direction @ direction or 1)
    return bool(norm(residual) < 1e-3 * norm(vector))


def _list_shared_names(first: Model, *others: Model) -> list[str]:
    return [name for name in first if all(name in model and model[name].shape == first[name].shape for model in others)]


def _flatten(model: Model, names: list[str]) -> NDArray:
    return np.concatenate([model[name].real for name in names], axis=None, dtype=float)
