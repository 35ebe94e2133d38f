"""The paper's Algorithm 1: successive convex approximation on cvxpy, one packet at a time."""

import threading
import warnings
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_MAX_STEPS, _TOLERANCE = 100, 0.01  # Table 1.
_MAX_CEILING = 1e8


def solve(errors: NDArray, scaled_channels: NDArray, ceilings: NDArray) -> tuple[NDArray, NDArray]:
    """Solve (25): return f and x that minimize x^H A x subject to 1 <= |x_m f^H a_m|^2 <= ceilings_m."""
    step = _get_compiled_step(*scaled_channels.shape[1:])
    with step.lock:
        designs = [_solve_packet(step, *packet) for packet in zip(errors, scaled_channels, ceilings, strict=True)]
    return np.array([f for f, _ in designs]), np.array([x for _, x in designs])


class _Step:
    """Problem (27), parameterized so that cvxpy compiles it once for each size."""

    def __init__(self, antennas: int, devices: int) -> None:
        try:
            import cvxpy as cp
        except ImportError as error:
            raise ValueError('solver="algorithm1" requires cvxpy; run pip install cvxpy') from error

        self.lock = threading.Lock()
        self._solver_error = cp.SolverError
        self._x, self._f = cp.Variable((devices, 2)), cp.Variable(2 * antennas)
        self._root = cp.Parameter((devices, devices))
        self._x_slope, self._f_slope = cp.Parameter((devices, 2)), cp.Parameter((devices, 2 * antennas))
        self._low, self._high = cp.Parameter(devices), cp.Parameter(devices)
        tangent = cp.sum(cp.multiply(self._x_slope, self._x), axis=1) + self._f_slope @ self._f
        constraints = [tangent >= self._low, tangent <= self._high, cp.norm(self._f) <= 1]
        self._problem = cp.Problem(cp.Minimize(cp.norm(self._root @ self._x, "fro")), constraints)

    def __call__(
        self, root: NDArray, scaled_channels: NDArray, ceilings: NDArray, f: NDArray, x: NDArray
    ) -> tuple[NDArray, NDArray] | None:
        """Return the next f and x, or None if the linearized problem has no solution."""
        gains = f.conj() @ scaled_channels
        products = np.abs(x * gains) ** 2
        # Each row of (27a) and (27b) is divided by its product, so that all rows have one scale.
        x_slope, f_slope = 2 / x.conj(), 2 * (scaled_channels / gains).T
        self._root.value = root
        self._x_slope.value = np.stack([x_slope.real, x_slope.imag], axis=1)
        self._f_slope.value = np.concatenate([f_slope.real, f_slope.imag], axis=1)
        self._low.value = 3 + 1 / products
        self._high.value = 3 + np.minimum(ceilings / products, _MAX_CEILING)
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # The caller checks the result.
                self._problem.solve(solver="CLARABEL")
        except self._solver_error:
            return None
        if self._x.value is None or self._f.value is None:
            return None
        return np.array([1, 1j]) @ np.reshape(self._f.value, (2, -1)), np.dot(self._x.value, [1, 1j])


_get_compiled_step = lru_cache(maxsize=8)(_Step)


def _solve_packet(step: _Step, error: NDArray, scaled_channels: NDArray, ceilings: NDArray) -> tuple[NDArray, NDArray]:
    f = np.random.default_rng(0).standard_normal(2 * len(scaled_channels)).view(complex)
    f /= np.linalg.norm(f)
    scaled_channels = scaled_channels / np.abs(f.conj() @ scaled_channels).min()
    x = 1 / np.abs(f.conj() @ scaled_channels) + 0j  # Every device at full power is feasible.
    root = np.linalg.cholesky(error / error.sum()).T

    def compute_feasible_error(f: NDArray, x: NDArray) -> float:
        """Return the error after x is scaled to meet the exact power limit, which a step may violate."""
        return float(np.linalg.norm(root @ x) * np.linalg.norm(f) / np.abs(x * (f.conj() @ scaled_channels)).min())

    best = f, x
    for _ in range(_MAX_STEPS):
        if (iterate := step(root, scaled_channels, ceilings, f, x)) is None:
            break
        gains, next_gains = f.conj() @ scaled_channels, iterate[0].conj() @ scaled_channels
        gain_change = np.abs((next_gains - gains) / np.linalg.norm(scaled_channels, axis=0)).sum()
        change = np.abs(iterate[1] - x).sum() + gain_change
        f, x = iterate
        best = min(best, iterate, key=lambda design: compute_feasible_error(*design))
        if change <= _TOLERANCE * np.abs(x).max():
            break
    return best
