"""Verifies that a strategy's own aggregation needs only the weighted mean, which is all that the radio delivers.

The strategy always receives the decoded mean in every reply. If only Flower's weighted mean reads those arrays, there
is nothing more to verify. Otherwise the method runs twice more on a snapshot: with perturbations that cancel in the
weighted mean, and with a rounding error as the control. Whatever it returns or retains must not respond to the
perturbations more than to the rounding error.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.flower.adapters.read_monitor import ReadMonitor
from floa_flower.flower.adapters.snapshot import Leaves, StrategySnapshot, TrialError
from floa_flower.flower.protocol.records import SerializedModel
from floa_flower.parameters import Model
from floa_flower.rounds.reconstruction import DecodedAggregate

type StrategyOutput = tuple[SerializedModel | None, dict[str, Any]]  # The serialized arrays, and the metrics.
type Aggregation = Callable[[Sequence[Model], ReadMonitor | None], StrategyOutput]  # It takes a model for each reply.

# In units of the update. An outlier comes first, for a strategy that looks for one.
PERTURBATION_FACTORS = (30, -2, 1.3, -0.7, 3.1, -4.3)
_EPSILON = float(np.finfo(np.float32).eps)  # A strategy may compute in float32 whatever the model's dtype.
_MIN_UPDATE_TO_ROUNDING = 16  # Smaller updates are not perturbed: an adaptive optimizer amplifies their rounding.
_MAX_RESPONSE_TO_CONTROL = 4
_MAX_CONFIRMATIONS = 8


class LinearityCheck:
    """Calls the aggregation of one strategy, round after round."""

    def __init__(self, strategy: object, method_name: str) -> None:
        self._strategy, self._method_name = strategy, method_name
        self._monitors: list[ReadMonitor] = []

    def take_snapshot(self) -> StrategySnapshot | None:
        """Copy the strategy's state before a call, unless its earlier calls needed no trial."""
        is_needed = not self._monitors or any(monitor.has_direct_reads for monitor in self._monitors)
        return StrategySnapshot(self._strategy) if is_needed else None

    def aggregate(
        self, aggregation: Aggregation, snapshot: StrategySnapshot | None, decoded: DecodedAggregate, weights: NDArray
    ) -> StrategyOutput:
        """Call `aggregation` with the decoded mean in every reply. Raise ValueError if it needs more than the mean."""
        models = [decoded.mean] * len(weights)
        if np.count_nonzero(weights) < 2 or not decoded.updates:
            return aggregation(models, None)
        self._monitors.append(monitor := ReadMonitor(weights, type(self._strategy).__name__))
        try:
            arrays, metrics = aggregation(models, monitor)
        finally:
            monitor.close()
        if monitor.has_direct_reads:
            actual = snapshot and snapshot.collect_leaves(arrays=arrays, metrics=metrics)
            snapshot = snapshot or StrategySnapshot(self._strategy)  # Then all calls start from the present state.
            self._verify(aggregation, snapshot, decoded, weights, actual or run_trial(aggregation, snapshot, models))
        return arrays, metrics

    def require_no_late_reads(self) -> None:
        """Raise ValueError if the arrays of a reply from an earlier call were read."""
        for monitor in self._monitors:
            monitor.require_no_late_reads()

    def _verify(
        self,
        aggregation: Aggregation,
        snapshot: StrategySnapshot,
        decoded: DecodedAggregate,
        weights: NDArray,
        actual: Leaves,
    ) -> None:
        perturbed_models, control_models = _build_perturbed_models(decoded, weights)

        def run_trials() -> tuple[Leaves, Leaves]:
            perturbed: Leaves = {}
            with suppress(TrialError):  # If only this trial raises, its missing output is a mismatch.
                perturbed = run_trial(aggregation, snapshot, perturbed_models)
            # The control runs last, so that a file that the strategy saves contains no perturbed array.
            return perturbed, run_trial(aggregation, snapshot, control_models)

        perturbed, control = run_trials()
        paths = [p for p in actual | perturbed if _is_dependent(actual.get(p), perturbed.get(p), control.get(p))]
        for _ in range(_MAX_CONFIRMATIONS):  # A scalar that does not repeat, such as a duration, is no evidence.
            if paths and all(np.size(actual.get(path, 0)) == 1 for path in paths):
                pairs = list(zip((perturbed, control), run_trials(), strict=True))
                paths = [p for p in paths if all(_is_equal(first.get(p), again.get(p)) for first, again in pairs)]
        paths += [name for name in decoded.updates if not _is_repeatable(name, actual, control, decoded)]
        if paths:
            raise ValueError(
                f"{type(self._strategy).__name__}.{self._method_name} needs more than the mean of the replies, "
                f"weighted by their examples: {min(paths, key=len)} depends on single replies, or differs between "
                "identical calls. Over the air the server receives only their sum. For the plain mean, pass "
                'weighting="equal" to OverTheAir'
            )


def run_trial(aggregation: Aggregation, snapshot: StrategySnapshot, models: Sequence[Model]) -> Leaves:
    """Return what `aggregation` outputs and retains when it runs on `snapshot`. Raise TrialError if it cannot."""
    with snapshot.replay():
        try:
            arrays, metrics = aggregation(models, None)
        except Exception as error:
            raise TrialError(f"that call raised {error!r}") from error
        return snapshot.collect_leaves(arrays=arrays, metrics=metrics)


def _build_perturbed_models(decoded: DecodedAggregate, weights: NDArray) -> tuple[list[Model], list[Model]]:
    """Return a perturbed model for each reply, and the same for the control.

    The replies share at most eight models. The first has no update, and the last restores the weighted mean.
    """
    order = np.argsort(np.where(weights > 0, weights, np.inf), kind="stable")
    count = min(int(np.count_nonzero(weights)), len(PERTURBATION_FACTORS) + 2)
    groups = np.empty(len(weights), int)
    groups[order] = np.minimum(np.arange(len(weights)), count - 1)
    # Further replies join the groups with small factors at random.
    groups[order[count:]] = np.random.default_rng(0).integers(min(2, count - 1), count, len(weights) - count)
    group_weights, factors = np.bincount(groups, weights).tolist(), PERTURBATION_FACTORS[: count - 2]
    models, control = [dict(decoded.mean) for _ in range(count)], dict(decoded.mean)
    for name, update in decoded.updates.items():
        mean = decoded.mean[name]
        rounding = _EPSILON * math.sqrt(len(weights)) * (np.abs(mean) + PERTURBATION_FACTORS[0] * np.abs(update))
        is_perturbed = np.abs(update) > _MIN_UPDATE_TO_ROUNDING * rounding
        # Tensors of one shape get the same signs, so that tied tensors stay equal.
        signs = np.where(np.random.default_rng(0).random(update.shape, np.float32) < 0.5, 1, -1).astype(mean.dtype)
        offsets = [update * is_perturbed, *(factor * signs * update * is_perturbed for factor in factors)]
        if count == 2:  # There is no group for the outlier.
            offsets[0] = offsets[0] * (1 + PERTURBATION_FACTORS[0] * signs)
        offsets.append(-sum(weight * offset for weight, offset in zip(group_weights, offsets)) / group_weights[-1])  # noqa: B905
        for model, offset in zip((*models, control), (*offsets, signs * rounding * is_perturbed), strict=True):
            model[name] = np.asarray(mean + offset, mean.dtype)
    controls = [dict(control) for _ in range(count)]  # As many distinct models, so that both trials take as long.
    return [models[group] for group in groups], [controls[group] for group in groups]


def _is_dependent(actual: Any, perturbed: Any, control: Any) -> bool:
    """Return whether a value responds to the perturbations more than to the control's rounding error."""
    if _is_equal(actual, perturbed):
        return False
    arrays = [np.asarray(value) for value in (actual, perturbed, control)]
    if any(array.dtype.kind not in "biufc" or array.shape != arrays[0].shape for array in arrays):
        return _is_equal(actual, control)
    actual, perturbed, control = (
        np.nan_to_num(array.astype(np.result_type(array, float)), posinf=0, neginf=0) for array in arrays
    )
    noise = np.abs(control - actual)
    relative_tolerance = 1e-3 if actual.size == 1 else 8 * _EPSILON
    noise_rms = np.sqrt(np.mean(noise**2))
    tolerance = _MAX_RESPONSE_TO_CONTROL * (noise + noise_rms) + relative_tolerance * np.abs(actual)
    # Rounding alone moves a few entries across a threshold, such as a quantizer's. The control shows how many.
    allowed_count = min(actual.size // 100, 3 + np.count_nonzero(noise > 10 * noise_rms))
    return bool(np.count_nonzero(np.abs(perturbed - actual) > tolerance) > allowed_count)


def _is_repeatable(name: str, actual: Leaves, control: Leaves, decoded: DecodedAggregate) -> bool:
    """Return False if a returned tensor differs in the control by so much that the control bounds nothing."""
    tensor, repeated = actual.get(f"arrays.{name}"), control.get(f"arrays.{name}")
    if tensor is None or tensor.shape != decoded.mean[name].shape or tensor.dtype.kind != "f":
        return True
    if repeated is None or repeated.shape != tensor.shape:
        return False
    step = np.abs(decoded.updates[name]) + np.abs(tensor - decoded.mean[name]) + 8 * _EPSILON * np.abs(tensor)
    return bool(2 * np.count_nonzero(np.abs(repeated - tensor) > 0.25 * step) <= np.count_nonzero(step))


def _is_equal(first: Any, second: Any) -> bool:
    return bool(np.array_equal(first, second)) or (isinstance(first, float) and repr(first) == repr(second))
