"""Receive beamforming with device selection: the problem of Yang et al. (2020), solved by a multistart search."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.aligned.power import Allocation, Demand, PowerRule
from floa_flower.radio.channel.fading import exceeds_cutoff
from floa_flower.radio.combiners import compute_magnitudes, draw_combiners, maximize_min_gain, normalize_vectors
from floa_flower.radio.misaligned import multistart
from floa_flower.radio.misaligned.timing import TIE_TOLERANCE, Timing
from floa_flower.validation import require_count, require_number

_CANDIDATE_COUNT, _START_COUNT, _FINALIST_COUNT, _MAX_ADDED_DEVICES = 512, 64, 8, 4
_MAX_BINDING_DEVICES = 48  # Only the weakest devices constrain the last refinement.


@dataclass(frozen=True)
class Beamforming(PowerRule):
    """A power rule that selects the most devices for which one unit combiner f keeps `|f^H h|^2` above a cutoff.

    The server then uses the f with the minimum error for those devices. They invert `f^H h`, within the power limit in
    every round.

    Args:
        antennas: The number of receive antennas.
        cutoff: The minimum `|f^H h|^2` as a multiple of a device's mean gain. The paper's gamma is 1 / cutoff.

    Raises:
        ValueError: If an argument is invalid.
    """

    antennas: int = 8
    cutoff: float = 0.2

    def __post_init__(self) -> None:
        require_count("antennas", self.antennas, at_most=4096)
        require_number("cutoff", self.cutoff, at_least=0)

    @property
    def receive_antennas(self) -> int:
        """The value of `antennas`."""
        return self.antennas

    def allocate(self, demand: Demand) -> Allocation:
        """Select devices and design a combiner for each subcarrier."""
        devices, subcarriers, antennas = demand.antenna_gains.shape
        precoders, amplitudes = np.zeros((devices, subcarriers), complex), np.ones(subcarriers)
        combiners = np.zeros((subcarriers, antennas), complex)
        min_gains = compute_min_gains(demand)
        for index, gains in enumerate(demand.antenna_gains.swapaxes(0, 1)):
            selected, starts = select_devices(gains / np.sqrt(demand.mean_gains)[:, None], self.cutoff)
            if selected.any():
                scaled_gains = gains[selected] / min_gains[selected, None]
                combiners[index] = combiner = optimize_combiner(scaled_gains, starts)
                amplitudes[index] = compute_magnitudes(combiner, scaled_gains).min()
                precoders[selected, index] = amplitudes[index] / (gains[selected] @ combiner.conj())
        return Allocation(precoders, amplitudes, combiners)


def compute_min_gains(demand: Demand) -> NDArray[np.float64]:
    """Return the (devices,) magnitudes `|f^H h|` at which the power limit gives a received amplitude of 1."""
    return np.sqrt(np.maximum(demand.signal_powers, 1e-16 * demand.signal_powers.max()) / demand.power_mw)


def select_devices(fades: NDArray, cutoff: float) -> tuple[NDArray[np.bool_], NDArray]:
    """Find the largest set of devices for which one combiner f gives `|f^H h|^2 >= cutoff`.

    Each start maximizes its minimum gain, and drops its weakest devices until the rest meet the cutoff. Then the
    combiners that are closest to admitting one more device are optimized for it.

    Args:
        fades: (devices, antennas) gains, normalized by each device's mean gain.
        cutoff: The minimum power gain after combining.

    Returns:
        The (devices,) mask of the selected devices, and the best (combiners, antennas) combiners, best first.
    """
    eligible = exceeds_cutoff(np.sum(np.abs(fades) ** 2, axis=1), cutoff)
    candidates = draw_combiners(_CANDIDATE_COUNT, fades.shape[1])
    if not eligible.any():
        return eligible, candidates
    best = np.arange(len(fades)) == np.argmax(np.linalg.norm(fades, axis=1))
    finalists = normalize_vectors(fades[best])

    def run_ascent(combiners: NDArray, mask: NDArray, step_count: int) -> tuple[NDArray, NDArray]:
        nonlocal best, finalists
        combiners = maximize_min_gain(fades, combiners, mask, step_count)
        admitted = exceeds_cutoff(compute_magnitudes(combiners, fades) ** 2, cutoff)
        if (counts := admitted.sum(axis=1)).max() > best.sum():
            best, finalists = admitted[counts.argmax()], combiners[np.argsort(-counts, kind="stable")[:_FINALIST_COUNT]]
        return combiners, admitted

    combiners, mask, step_count = candidates[:_START_COUNT], np.tile(eligible, (_START_COUNT, 1)), 40
    while (mask.sum(axis=1) > best.sum()).any():
        combiners, admitted = run_ascent(combiners, mask, step_count)
        ranks = np.where(mask, compute_magnitudes(combiners, fades), np.inf).argsort(axis=1).argsort(axis=1)
        mask, step_count = mask & (ranks >= np.ceil(np.sum(mask & ~admitted, axis=1, keepdims=True) / 4)), 12
    for _ in range(_MAX_ADDED_DEVICES):
        if (count := best.sum()) == eligible.sum():
            break
        pool = np.concatenate([combiners, candidates])
        magnitudes = compute_magnitudes(pool, fades)
        thresholds = np.sort(magnitudes, axis=1)[:, [-count - 1]]
        nearest = np.argsort(-thresholds[:, 0])[:_START_COUNT]
        run_ascent(pool[nearest], (magnitudes >= thresholds)[nearest], 20)
        if best.sum() == count:
            break
    return best, finalists


def optimize_combiner(scaled_gains: NDArray, starts: NDArray) -> NDArray:
    """Return the unit f that maximizes the minimum `|f^H h|`, which is the transceiver problem without delays."""
    combiners = maximize_min_gain(scaled_gains, starts, True, 30)
    combiners = np.concatenate([starts, combiners])
    initial = combiners[compute_magnitudes(combiners, scaled_gains).min(axis=1).argmax()]
    binding = scaled_gains[np.argsort(compute_magnitudes(initial, scaled_gains))[:_MAX_BINDING_DEVICES]]
    errors = Timing(np.maximum(Timing.of(np.zeros((1, len(binding)))).widths, TIE_TOLERANCE)).error_matrix(1)
    (refined,), _ = multistart.solve(errors, binding.T[None], start=initial[None])
    finalists = initial, normalize_vectors(refined)
    return max(finalists, key=lambda combiner: np.nan_to_num(compute_magnitudes(combiner, scaled_gains).min()))
