"""Reference implementations that follow the papers' equations directly."""

import cvxpy as cp
import numpy as np
from numpy.typing import NDArray
from scipy.special import exp1

POWER_MW, NOISE_MW, CUTOFF = 10.0, 1e-4, 0.5


def aggregate_paa(updates: NDArray, rng: np.random.Generator) -> NDArray:
    """Aggregate by equations (5) to (16) of the MOAA paper, vectorized. No energy or error is computed."""
    magnitudes = np.abs(updates).mean(axis=1)
    is_active = rng.exponential(size=len(updates)) >= CUTOFF
    total = magnitudes[is_active] @ np.where(updates[is_active] >= 0, np.float32(1), np.float32(-1))
    deviation = magnitudes.max() * np.sqrt(NOISE_MW * exp1(CUTOFF) / (2 * POWER_MW))
    return (total + np.float32(deviation) * rng.standard_normal(len(total), np.float32)) / len(updates)


def aggregate_sca_packet(symbols: NDArray, rng: np.random.Generator, antennas: int = 5) -> NDArray:
    """Aggregate one (length, devices) packet with dense matrices, and a cvxpy problem for each step of Algorithm 1."""
    length, devices = symbols.shape
    edges = np.concatenate([[0], np.sort(rng.uniform(0, 0.9, devices - 2)), [0.9, 1]])
    lag = np.subtract.outer(np.arange(devices * (length + 1) - 1), np.arange(devices * length))
    pulses, widths = ((lag >= 0) & (lag < devices)).astype(float), np.resize(np.diff(edges), len(lag))
    covariance = np.linalg.inv(pulses.T * widths @ pulses).reshape(length, devices, length, devices)
    channels = _draw_complex_normal(rng, antennas, devices)
    x = _solve_algorithm1(np.trace(covariance, axis1=0, axis2=2), channels, symbols.var(axis=0), rng)
    mixing = pulses / np.resize(x, devices * length)
    samples = mixing @ symbols.ravel() + _draw_complex_normal(rng, len(widths)) / np.sqrt(widths)
    weighted = mixing.conj().T * widths
    return np.linalg.solve(weighted @ mixing, weighted @ samples).reshape(length, devices).sum(axis=1)


def _solve_algorithm1(error: NDArray, channels: NDArray, variances: NDArray, rng: np.random.Generator) -> NDArray:
    root = np.linalg.cholesky((error + error.T) / error.sum()).T
    combiner = _draw_complex_normal(rng, len(channels))
    current_gains = combiner @ channels / np.linalg.norm(combiner)
    current_x = np.sqrt(variances / POWER_MW) / np.abs(current_gains) + 0j
    for _ in range(100):
        x, f = cp.Variable(len(current_x), complex=True), cp.Variable(len(channels), complex=True)
        relative = 2 * cp.real(cp.multiply(x, 1 / current_x) + cp.multiply(channels.T @ f, 1 / current_gains)) - 3
        tangent = cp.multiply(np.abs(current_x * current_gains) ** 2, relative)
        limits = [tangent >= variances / POWER_MW, tangent <= variances.max(), cp.norm(f) <= 1]
        cp.Problem(cp.Minimize(cp.sum_squares(root @ x)), limits).solve()
        if x.value is None or f.value is None:
            break
        gains = np.asarray(f.value) @ channels
        change = np.abs(x.value - current_x).sum() + np.abs(gains - current_gains).sum()
        current_x, current_gains = x.value, gains
        if change <= 0.01:
            break
    return current_x


def _draw_complex_normal(rng: np.random.Generator, *shape: int) -> NDArray:
    return rng.normal(scale=0.5**0.5, size=(*shape, 2)) @ np.array([1, 1j])
