"""Measures the momentum of the server's optimizer, which multiplies each estimate's error by 1 / (1 - momentum)."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.randomness import Round

_SAMPLE_SIZE = 1024  # The number of entries in the fit. It is exact for any number if the optimizer is linear.


def measure_momentum(round: Round) -> float:
    """Fit `step = momentum * previous step + rate * estimate` to the model's last two steps. Return 0 without them."""
    if not round.model:
        return 0.0
    samples = np.vstack([*round.memory.get("model_samples", ())[-2:], _sample_entries(round.model)])
    round.memory["model_samples"] = samples
    if len(samples) < 3:
        return 0.0
    previous_step, step = np.diff(samples, axis=0)
    regressors = np.column_stack([previous_step, round.memory["estimate_sample"]])
    return float(np.clip(np.linalg.lstsq(regressors, step)[0][0], 0, 1))


def scale_initial_velocity(estimate: NDArray, momentum: float, factor: float, round: Round) -> float:
    """Change the third estimate in place, so that the optimizer's velocity is multiplied by `factor`.

    That velocity consists of the estimates from before the momentum was known.

    Args:
        estimate: (entries,) the estimate that the optimizer will receive. Every round's must be passed.
        momentum: This round's result of `measure_momentum`.
        factor: A number from 0 to 1.
        round: The round.

    Returns:
        The factor that was applied, which is 1 in any other round.
    """
    if not round.model:
        return 1.0
    memory, applied_factor = round.memory, 1.0
    if len(memory["model_samples"]) < 3:
        memory["initial_estimates"] = np.vstack([*memory.get("initial_estimates", ()), estimate])
    elif "initial_estimates" in memory:
        first, second = memory.pop("initial_estimates")
        estimate *= (applied_factor := factor)
        estimate -= (1 - factor) * momentum * (second + momentum * first)
    memory["estimate_sample"] = _sample_entries([estimate])
    return applied_factor


def _sample_entries(tensors: Sequence[NDArray]) -> NDArray[np.float64]:
    vector = np.concatenate(tensors, axis=None)
    return vector[:: math.ceil(len(vector) / _SAMPLE_SIZE)].astype(float)
