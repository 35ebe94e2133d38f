"""The joint design of the surface's phases, the combiners and the device selection (Liu, Yuan and Zhang, 2021).

It minimizes the mean over the subcarriers of `J = 4 (1 - W)^2 + noise * max(w^2 / |f^H h|^2) / W^2`, where the maximum
and the total weight W are over the selected devices. For fixed phases and combiners, the best selection is the devices
whose `|f^H h|^2 / w^2` reaches some threshold. The search smooths that threshold with a sigmoid, and runs gradient
descent on all variables from a batch of starts while the sigmoid's temperature falls.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.antennas.beamforming import optimize_combiner
from floa_flower.radio.combiners import draw_combiners, normalize_vectors

_MIN_POWER_GAIN = 1e-60  # Relative to the median device. It keeps J finite for a device with no gain.
_MOMENTUM, _PHASE_STEP_RATIO = 0.7, 1.5
_MAX_LEVEL_CHANGES = 16
_QUANTIZATION_SPAN = 0.8  # The fraction of a stage after which all phases are quantized.


class _Stage(NamedTuple):
    """The best `start_count` candidates take steps whose size and temperature fall from the first value to the last."""

    start_count: int
    step_count: int
    step_sizes: tuple[float, float]
    temperatures: tuple[float, float]

    def compute_schedule(self) -> NDArray[np.float64]:
        """Return the (steps, 2) step sizes and temperatures."""
        return np.transpose([np.geomspace(*ends, self.step_count) for ends in (self.step_sizes, self.temperatures)])


_SEARCH = _Stage(16, 60, (0.5, 0.05), (1.0, 0.15))
_QUANTIZATION = _Stage(16, 60, (0.3, 0.05), (0.4, 0.1))
_REFINEMENT = _Stage(4, 40, (0.06, 0.004), (0.1, 0.01))


class Design(NamedTuple):
    """The result of `design_surface`. During the search, each field has a leading axis of candidates.

    Attributes:
        reflections: (1 + elements,) unit-modulus coefficients of the paths. The first is the direct path's, and is 1.
        combiners: (subcarriers, antennas) unit combiners.
        selected: (subcarriers, devices) mask.
        objective: J, averaged over the subcarriers.
    """

    reflections: NDArray[np.complex128]
    combiners: NDArray[np.complex128]
    selected: NDArray[np.bool_]
    objective: NDArray[np.float64]


def design_surface(paths: NDArray, weights: NDArray, noise: float, phase_bits: int | None = None) -> Design:
    """Minimize J. The starts come from a fixed seed, so the result depends only on the arguments.

    Args:
        paths: (devices, subcarriers, antennas, 1 + elements) amplitude gains: the direct path, then each element's.
        weights: (devices,) positive weights that sum to 1.
        noise: The noise power over the power limit.
        phase_bits: Each phase is a multiple of `2 pi / 2**phase_bits`. None allows any phase.

    Returns:
        The best design found. The problem is not convex, so it may be a local optimum.
    """
    problem = _Problem(paths, weights, noise)
    starts = problem.draw_starts(_SEARCH.start_count)
    designs = problem.run_descent(starts, _SEARCH)
    if phase_bits is not None:
        # The best continuous designs are often equal, so half of the candidates start again.
        starts = _select_best(_QUANTIZATION.start_count, _select_best(_QUANTIZATION.start_count // 2, designs), starts)
        designs = problem.run_descent(starts, _QUANTIZATION, phase_bits=phase_bits)
        designs = problem.search_levels(_select_best(_REFINEMENT.start_count, designs), phase_bits)
    refined = problem.run_descent(designs, _REFINEMENT, fixes_phases=phase_bits is not None)
    best = _select_best(1, designs, refined)
    return Design._make(values[0] for values in _select_best(1, best, problem.optimize_combiners(best)))


def _select_best(count: int, *batches: Design) -> Design:
    designs = Design(*map(np.concatenate, zip(*batches, strict=True)))
    indices = np.argsort(designs.objective, kind="stable")[:count]
    return Design._make(values[indices] for values in designs)


class _Problem:
    """One round's (subcarriers, devices, antennas, 1 + elements) paths, each divided by its device's weight."""

    def __init__(self, paths: NDArray, weights: NDArray, noise: float) -> None:
        self.paths, self.weights = np.divide(paths.swapaxes(0, 1), weights[:, None, None], order="C"), weights
        device_peaks = np.abs(self.paths).max(axis=(0, 2, 3))
        scale = np.median(device_peaks) or device_peaks.max() or 1.0
        self.paths /= scale
        self.matrix = self.paths.reshape(-1, paths.shape[-1])
        self.noise = max(noise / scale**2, _MIN_POWER_GAIN)  # Without noise, the design still maximizes the gains.

    def draw_starts(self, count: int) -> Design:
        subcarriers, _, antennas, path_count = self.paths.shape
        reflections = np.sign(draw_combiners(count, path_count, seed=1))
        reflections[:, 0] = 1
        return self.select_devices(reflections, draw_combiners(count, antennas)[:, None].repeat(subcarriers, axis=1))

    def compute_channels(self, reflections: NDArray) -> NDArray:
        """Return the (candidates, subcarriers, devices, antennas) gains h."""
        return (reflections @ self.matrix.T).reshape(len(reflections), *self.paths.shape[:3])

    def combine_paths(self, reflections: NDArray, combiners: NDArray) -> tuple[NDArray, NDArray]:
        """Return h, and the (candidates, subcarriers, devices) gains `f^H h`."""
        channels = self.compute_channels(reflections)
        return channels, np.matvec(channels, combiners.conj())

    def select_devices(self, reflections: NDArray, combiners: NDArray) -> Design:
        """Complete each candidate with its optimal selection."""
        powers = _compute_powers(self.combine_paths(reflections, combiners)[1])
        threshold, objective = self.optimize_threshold(powers)
        return Design(reflections, combiners, powers >= threshold, objective)

    def optimize_threshold(self, powers: NDArray) -> tuple[NDArray, NDArray]:
        """Return the (..., subcarriers, 1) best thresholds among the (..., subcarriers, devices) `powers`, and J."""
        order = np.argsort(powers, axis=-1)
        thresholds, weights = np.take_along_axis(powers, order, axis=-1), self.weights[order]
        excluded, included = weights.cumsum(axis=-1) - weights, weights[..., ::-1].cumsum(axis=-1)[..., ::-1]
        objectives = 4 * excluded**2 + self.noise / (thresholds * included**2)
        threshold = np.take_along_axis(thresholds, objectives.argmin(axis=-1, keepdims=True), axis=-1)
        return threshold, objectives.min(axis=-1).mean(axis=-1)

    def run_descent(
        self, starts: Design, stage: _Stage, *, phase_bits: int | None = None, fixes_phases: bool = False
    ) -> Design:
        """Descend on the smoothed J. With `phase_bits`, the phases are quantized a few at a time as the rest adapt."""
        reflections, combiners, _, _ = _select_best(stage.start_count, starts)
        threshold, _ = self.optimize_threshold(_compute_powers(self.combine_paths(reflections, combiners)[1]))
        is_free = np.full(reflections.shape, not fixes_phases)
        is_free[:, 0] = False
        combiner_velocity, phase_velocity = np.zeros_like(combiners), np.zeros(reflections.shape)
        for step, (step_size, temperature) in enumerate(stage.compute_schedule(), 1):
            channels, gains = self.combine_paths(reflections, combiners)
            slopes, threshold = self.differentiate_objective(_compute_powers(gains), threshold, temperature)
            slopes = slopes * gains
            if is_free.any():
                products = (slopes[..., None] * combiners[..., None, :]).reshape(len(slopes), -1)
                gradient = -(products.conj() @ self.matrix * reflections).imag * is_free
                phase_velocity += (1 - _MOMENTUM) * (normalize_vectors(gradient) - phase_velocity)
                phase_step = _PHASE_STEP_RATIO * step_size * np.sqrt(is_free.sum(axis=1, keepdims=True))
                reflections = np.sign(reflections * (1 + 1j * phase_step * phase_velocity * is_free))
            if phase_bits:
                fraction = step / (_QUANTIZATION_SPAN * stage.step_count)
                reflections, is_free = _quantize_nearest(reflections, is_free, phase_bits, fraction)
            gradient = np.vecmat(slopes, channels)
            gradient -= combiners * np.vecdot(combiners, gradient)[..., None]
            combiner_velocity += (1 - _MOMENTUM) * (normalize_vectors(gradient) - combiner_velocity)
            combiners = normalize_vectors(combiners + step_size * combiner_velocity)
        return self.select_devices(reflections, combiners)

    def differentiate_objective(self, powers: NDArray, threshold: NDArray, temperature: float) -> tuple[NDArray, ...]:
        """Return the smoothed J's rate of decrease in each of `powers`, and a threshold nearer to its optimum."""
        odds = np.exp(np.clip(np.log(powers / threshold) / temperature, -100, 100))
        exclusions = 1 / (1 + odds)
        inclusions = odds * exclusions
        excluded, included = (exclusions @ self.weights)[..., None], (inclusions @ self.weights)[..., None]
        noise_term = self.noise / (threshold * included**2)
        slopes = (8 * excluded + 2 * noise_term / included) * inclusions * exclusions * self.weights / temperature
        # J is stationary in the threshold where this ratio is 1.
        ratio = noise_term / slopes.sum(axis=-1, keepdims=True)
        return slopes / powers, threshold * np.clip(np.sqrt(ratio), 1 / math.e, math.e) ** temperature

    def search_levels(self, designs: Design, phase_bits: int) -> Design:
        """In each candidate, repeatedly move to an adjacent level the one phase whose move lowers J the most."""
        rotations = np.exp(2j * np.pi / 2**phase_bits * np.array([1, -1][:phase_bits]))
        all_reflections = designs.reflections.copy()
        for reflections, combiners, objective in zip(
            all_reflections, designs.combiners, designs.objective, strict=True
        ):
            path_gains = np.einsum("sn,sknl->lsk", combiners.conj(), self.paths)
            for _ in range(_MAX_LEVEL_CHANGES):
                terms = reflections[:, None, None] * path_gains
                gains = terms.sum(axis=0) + np.multiply.outer(rotations - 1, terms[1:])
                objectives = self.optimize_threshold(_compute_powers(gains))[1]
                if objectives.min(initial=np.inf) >= objective:
                    break
                direction, element = np.unravel_index(objectives.argmin(), objectives.shape)
                reflections[1 + element] *= rotations[direction]
                objective = objectives.min()
        return self.select_devices(all_reflections, designs.combiners)

    def optimize_combiners(self, design: Design) -> Design:
        """Solve for each subcarrier's combiner, with the phases and the selection of the one candidate in `design`."""
        (all_channels,) = self.compute_channels(design.reflections)
        subproblems = zip(all_channels, design.selected[0], design.combiners[0], strict=True)
        combiners = [
            optimize_combiner(channels[mask], start[None]) if channels[mask].any(axis=1).all() else start
            for channels, mask, start in subproblems
        ]
        return self.select_devices(design.reflections, np.array([combiners]))


def _compute_powers(gains: NDArray) -> NDArray[np.float64]:
    return gains.real**2 + gains.imag**2 + _MIN_POWER_GAIN


def _quantize_nearest(reflections: NDArray, is_free: NDArray, bits: int, fraction: float) -> tuple[NDArray, NDArray]:
    """Round and fix the `fraction` of the phases that are nearest to a level. Return them with the new `is_free`."""
    spacing = 2 * np.pi / 2**bits
    positions = np.angle(reflections) / spacing
    levels = np.round(positions)
    ranks = np.where(is_free, np.abs(positions - levels), -1).argsort(axis=1).argsort(axis=1)
    is_free = is_free & (ranks >= fraction * reflections.shape[1])
    return np.where(is_free, reflections, np.exp(1j * spacing * levels)), is_free
