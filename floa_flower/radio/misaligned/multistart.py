"""The default transceiver solver, vectorized over starts and packets.

By homogeneity, (25) without (25b) is: minimize x^T A x + |f|^2 subject to |f^H a_m| >= 1 / x_m, with x real. The
optimal f is a linear combination of the a_m, weighted by the constraints' multipliers. With the phases of f^H a_m fixed
the problem is convex, so primal-dual Newton steps alternate with phase updates. The starts with the highest errors are
pruned after each stage.

With many devices the phases do not converge. Unequal x then cost so much that the optimal f nearly maximizes the
minimum gain. So f is found by gradient ascent, and the Newton steps keep its phases fixed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.combiners import compute_magnitudes, draw_combiners, maximize_min_gain
from floa_flower.radio.misaligned.newton import NewtonSystem

_MAX_GAIN_RATIO = 1e4  # A device this much stronger than the weakest never constrains the design.
_RIDGE = 1e-12  # With more devices than antennas the Gram matrix is singular.
_BATCH_ENTRIES = 2**20  # The number of Newton-system entries and candidate gains in memory at once.
_MAX_MULTISTART_DEVICES = 8
_CANDIDATE_COUNT, _ASCENT_COUNT = 512, 32
_ONE_START = [(1, 30)]


def _get_schedule(antennas: int, devices: int) -> list[tuple[int, int]]:
    """Return (start count, Newton step count) for each stage. More devices give more local optima."""
    if antennas == 1 or devices == 1:
        return _ONE_START
    if devices <= 4:
        return [(20, 7), (5, 7), (2, 14)]
    return [(8 * devices, 8), (2 * devices, 12), (3, 30)]


def solve(errors: NDArray, scaled_channels: NDArray, start: NDArray | None = None) -> tuple[NDArray, NDArray]:
    """Solve the transceiver problem for every packet.

    Args:
        errors: (packets, M, M) matrices A, for M devices.
        scaled_channels: (packets, N, M) vectors a, for N antennas.
        start: (packets, N) combiners to use as the only start.

    Returns:
        The (packets, N) combiners f and the (packets, M) inverse gains x, each up to scale.
    """
    packets, antennas, devices = scaled_channels.shape
    batch_size, designs = max(1, _BATCH_ENTRIES // (4 * devices * (devices + _CANDIDATE_COUNT))), []
    for batch in (slice(first, first + batch_size) for first in range(0, packets, batch_size)):
        with np.errstate(all="ignore"):  # A start that fails numerically scores infinity.
            problem = _Problem.from_channels(errors[batch], scaled_channels[batch])
            if start is not None:
                designs.append(_solve_from_starts(problem, problem.compute_phases(start[batch]), _ONE_START))
            elif devices <= _MAX_MULTISTART_DEVICES:
                schedule = _get_schedule(antennas, devices)
                designs.append(_solve_from_starts(problem, _draw_start_phases(problem, schedule[0][0]), schedule))
            else:
                designs.append(_solve_by_ascent(problem))
    return np.concatenate([design[0] for design in designs]), np.concatenate([design[1] for design in designs])


class _Problem(NamedTuple):
    """A sums to 1 and the directions have unit norm. The constraints are |f^H direction_m| >= min_gains_m / x_m."""

    errors: NDArray
    directions: NDArray
    gram: NDArray
    min_gains: NDArray

    @classmethod
    def from_channels(cls, errors: NDArray, scaled_channels: NDArray) -> _Problem:
        largest = np.abs(scaled_channels).max(axis=1, keepdims=True)
        norms = np.linalg.norm(scaled_channels / largest, axis=1, keepdims=True) * largest
        directions = scaled_channels / norms
        min_gains = np.maximum(norms.min(axis=2, keepdims=True) / norms, 1 / _MAX_GAIN_RATIO)
        gram = directions.conj().mT @ directions
        return cls(errors / errors.sum(axis=(1, 2), keepdims=True), directions, gram, min_gains)

    def compute_phases(self, combiners: NDArray) -> NDArray:
        """Return the (packets, 1, devices) start phases for (packets, antennas) combiners."""
        return np.sign(combiners[:, None] @ self.directions.conj())


@dataclass
class _Search:
    """(packets, starts, devices) iterates. f is the sum of `multipliers * phases * directions`."""

    x: NDArray[np.float64]
    multipliers: NDArray[np.float64]
    slacks: NDArray[np.float64]
    phases: NDArray[np.complex128]

    def select(self, indices: NDArray) -> _Search:
        packets = np.arange(len(indices))[:, None]
        return _Search(*(values[packets, indices] for values in vars(self).values()))


def _solve_from_starts(
    problem: _Problem, phases: NDArray, schedule: list[tuple[int, int]], phase_rate: float = 0.7
) -> tuple[NDArray, ...]:
    """Return f, x and the error of each packet's best start. With `phase_rate=0` the phases are fixed."""
    ones = np.ones(phases.shape)
    search = _Search(ones, problem.min_gains * ones / phases.shape[2], ones / 2, phases)
    for start_count, step_count in schedule:
        if start_count < search.x.shape[1]:
            search = search.select(np.argsort(_score_starts(search, problem), axis=1)[:, :start_count])
        for _ in range(step_count):
            _run_newton_step(search, problem, phase_rate)
    scores = _score_starts(search, problem)
    best = search.select(np.argmin(scores, axis=1)[:, None])
    return ((best.multipliers * best.phases) @ problem.directions.mT)[:, 0], best.x[:, 0], scores.min(axis=1)


def _solve_by_ascent(problem: _Problem) -> tuple[NDArray, NDArray]:
    gains = (problem.directions / problem.min_gains).mT
    packets, _, antennas = gains.shape
    candidates = draw_combiners(_CANDIDATE_COUNT, antennas)
    starts = candidates[np.argsort(-compute_magnitudes(candidates, gains).min(axis=2), axis=1)[:, :_ASCENT_COUNT]]
    combiners = maximize_min_gain(gains, starts, True, 60)
    min_magnitudes = compute_magnitudes(combiners, gains).min(axis=2)
    initial = combiners[np.arange(packets), min_magnitudes.argmax(axis=1)]
    combiner, x, error = _solve_from_starts(problem, problem.compute_phases(initial), [(1, 40)], phase_rate=0)
    is_improved = (error < min_magnitudes.max(axis=1) ** -2)[:, None]  # The right side is the error of equal x.
    return np.where(is_improved, combiner, initial), np.where(is_improved, x, 1)


def _draw_start_phases(problem: _Problem, count: int) -> NDArray:
    """Return start phases from a fixed seed: half are random, and half are those of the best random combiners."""
    packets, antennas, devices = problem.directions.shape
    rng = np.random.default_rng(0)
    phases = np.tile(np.exp(2j * np.pi * rng.random((count, devices))), (packets, 1, 1))
    gains = draw_combiners(4 * count * devices, antennas, rng) @ problem.directions.conj()
    screened_count = -(-count // 2)
    best = np.argsort(-np.min(np.abs(gains) / problem.min_gains, axis=2), axis=1)[:, :screened_count]
    phases[:, :screened_count] = np.sign(np.take_along_axis(gains, best[..., None], axis=1))
    return phases


def _score_starts(search: _Search, problem: _Problem) -> NDArray:
    """Return the error of each start after it is scaled to be feasible."""
    errors, _, gram, min_gains = problem
    weights = search.multipliers * search.phases
    gains = weights @ gram.mT
    norm = np.sum(weights.conj() * gains, axis=2).real
    error = np.sum((search.x @ errors) * search.x, axis=2)
    return np.nan_to_num(error * norm / np.min(search.x * np.abs(gains) / min_gains, axis=2) ** 2, nan=np.inf)


def _run_newton_step(search: _Search, problem: _Problem, phase_rate: float) -> None:
    """Take one Newton step on A x = min_gains * multipliers / x^2 and Q multipliers = min_gains / x + slacks."""
    errors, directions, gram, min_gains = problem
    x, multipliers, slacks, phases = search.x, search.multipliers, search.slacks, search.phases
    devices = x.shape[2]
    required = min_gains / x
    slope = required / x
    barrier_target = np.maximum(0.3 / devices * np.einsum("psm,psm->ps", multipliers, slacks), 1e-9)[..., None]

    achieved = (phases.conj() * ((multipliers * phases) @ gram.mT)).real
    newton = NewtonSystem(
        errors=errors,
        curvature=2 * multipliers * slope / x,
        slope=slope,
        barrier=slacks / multipliers + _RIDGE,
        x_residual=multipliers * slope - x @ errors,
        residual=required - achieved + barrier_target / multipliers,
    )
    if 2 * directions.shape[1] < devices:
        rotated = directions[:, None] * phases[..., None, :]
        x_change, multiplier_change = newton.solve_by_factor(np.concatenate([rotated.real, rotated.imag], axis=2))
    else:
        coupling = (phases.conj()[..., None] * gram[:, None] * phases[..., None, :]).real
        x_change, multiplier_change = newton.solve(coupling)
    slack_change = (barrier_target - slacks * multiplier_change) / multipliers - slacks

    relative_change = np.minimum(np.minimum(1.5 * x_change / x, multiplier_change / multipliers), slack_change / slacks)
    step_size = 1 / np.maximum(1, -relative_change.min(axis=2, keepdims=True) / 0.9)
    search.x = x + step_size * x_change
    search.multipliers = multipliers + step_size * multiplier_change
    search.slacks = slacks + step_size * slack_change
    if phase_rate:  # The phase update is damped, more after a short step, because it would oscillate.
        damping = phase_rate * step_size
        search.phases = np.sign(damping * np.sign((search.multipliers * phases) @ gram.mT) + (1 - damping) * phases)
