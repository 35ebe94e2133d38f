"""The sketch's guard: it chooses the number of sums that keeps the error of each estimate within a budget.

With m sums of d entries, the squared error of an update u is (d / m - 1) |u|^2. That error enlarges later updates, and
so their errors. A budget that does not follow |u| breaks this feedback, and more sums meet it without a bias.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.encoders.server_momentum import measure_momentum, scale_initial_velocity
from floa_flower.radio.randomness import Round
from floa_flower.radio.signals import compute_squared_norm

_BUDGET = 3.0  # The largest squared error, as a multiple of that of a typical update with the base count.
_GROWTH_ROUNDS = 100  # The base count grows by its initial value in this many rounds.
_MIN_CORRELATION, _OVERSHOOT_RATE = -0.75, 0.1
# Counts lie on a geometric grid, because a count that rounding changed by one would select other rows.
_COUNTS_PER_OCTAVE = 8


def has_history(round: Round) -> bool:
    """Return True if an earlier estimate has set a budget, so that the gain may be below 1."""
    return "estimate_count" in round.memory


def apply_error_budget(estimate: NDArray, sum_count: int, initial_count: int, round: Round) -> tuple[float, int]:
    """Change an estimate in place to meet the budget, and update the state in `round.memory`.

    Args:
        estimate: (entries,) unbiased estimate of the mean update.
        sum_count: The number of sums that it was decoded from.
        initial_count: The number of sums in the first round.
        round: The round.

    Returns:
        The gain that was applied, and the number of sums for the next round.
    """
    entries, memory = round.entries, round.memory
    if not 0 < (power := compute_squared_norm(estimate) * sum_count / entries) < math.inf:
        return 1.0, sum_count
    relative_power = _update_typical_power(power, memory)
    overshoot = _update_overshoot(estimate / math.sqrt(power), math.log(entries / initial_count), memory)
    momentum, initial_fraction = measure_momentum(round), initial_count / entries
    base_count = initial_count * (1 + memory["estimate_count"] / _GROWTH_ROUNDS) * math.exp(overshoot)
    base_count /= max(1 - momentum, initial_fraction)
    # `sum_count` was chosen before this update was known, so a sudden increase can exceed the budget.
    budget_fraction = relative_power * (1 / sum_count - 1 / entries) * base_count / _BUDGET
    estimate *= (gain := max(budget_fraction, 1) ** -0.5)
    # The factor is about 1 - momentum, and rises to 1 as the first estimates approach all entries.
    velocity_factor = (1 - momentum) / (1 - initial_fraction) if momentum > initial_fraction else 1.0
    gain *= scale_initial_velocity(estimate, momentum, velocity_factor, round)
    octaves = math.log2(base_count * max(relative_power / _BUDGET, 1) / initial_count)
    grid_index = math.floor(_COUNTS_PER_OCTAVE * octaves + 0.5)
    return gain, min(math.ceil(initial_count * 2 ** (grid_index / _COUNTS_PER_OCTAVE)), entries)


def _update_typical_power(power: float, memory: dict[str, Any]) -> float:
    """Add a squared norm to the geometric mean of all so far, and return its ratio to that mean."""
    memory["estimate_count"] = count = int(memory.get("estimate_count", 0)) + 1
    log_power, mean = math.log(power), float(memory.get("mean_log_power", 0))
    memory["mean_log_power"] = mean = mean + (log_power - mean) / count
    return math.exp(log_power - mean)


def _update_overshoot(normalized: NDArray, limit: float, memory: dict[str, Any]) -> float:
    """Add up how far the correlation of consecutive estimates, each over its update's norm, is below its minimum."""
    # On a quadratic, the loss has risen if it is below -1. Exact updates cannot be, so the cause is the sketch's error.
    previous, memory["previous_estimate"] = memory.get("previous_estimate"), normalized
    correlation = 0.0 if previous is None else float(np.einsum("i,i", normalized, previous))
    overshoot = float(memory.get("overshoot", 0)) + _OVERSHOOT_RATE * (_MIN_CORRELATION - correlation)
    memory["overshoot"] = overshoot = min(max(overshoot, 0.0), limit)
    return overshoot
