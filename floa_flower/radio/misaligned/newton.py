"""The linear system of one primal-dual step.

For the changes dx in x and dm in the multipliers:

    (errors + curvature) dx - slope dm = x_residual
    slope dx + (Q + barrier) dm = residual
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class NewtonSystem:
    """`errors` is (packets, M, M). The other fields are (packets, starts, M) diagonals and right-hand sides."""

    errors: NDArray
    curvature: NDArray
    slope: NDArray
    barrier: NDArray
    x_residual: NDArray
    residual: NDArray

    def solve(self, coupling: NDArray) -> tuple[NDArray, NDArray]:
        """Return dx and dm for (packets, starts, M, M) matrices Q."""
        slope = self.slope[..., None] * np.eye(self.slope.shape[2])
        return self._solve_blocks(-slope, slope, coupling, self.curvature, self.barrier, self.x_residual, self.residual)

    def solve_by_factor(self, factor: NDArray) -> tuple[NDArray, NDArray]:
        """Return dx and dm for Q = factor^T factor, solving for `factor dm`, which is shorter with few antennas."""
        ratio, scaled = self.slope / self.barrier, factor / self.barrier[..., None, :]
        border = factor * ratio[..., None, :]
        x_change, reduced_change = self._solve_blocks(
            border.mT,
            border,
            scaled @ factor.mT,
            self.curvature + ratio * self.slope,
            np.ones(factor.shape[:3]),
            self.x_residual + ratio * self.residual,
            np.vecdot(scaled, self.residual[..., None, :]),
        )
        coupled_change = (reduced_change[..., None, :] @ factor)[..., 0, :]
        return x_change, (self.residual - self.slope * x_change - coupled_change) / self.barrier

    def _solve_blocks(
        self,
        upper: NDArray,
        lower: NDArray,
        corner: NDArray,
        first_diagonal: NDArray,
        second_diagonal: NDArray,
        *residuals: NDArray,
    ) -> tuple[NDArray, NDArray]:
        devices, diagonal = self.slope.shape[2], np.concatenate([first_diagonal, second_diagonal], axis=2)
        system = np.empty((*diagonal.shape, size := diagonal.shape[2]))
        system[..., :devices, :devices], system[..., :devices, devices:] = self.errors[:, None], upper
        system[..., devices:, :devices], system[..., devices:, devices:] = lower, corner
        system.reshape(*diagonal.shape[:2], -1)[..., :: size + 1] += diagonal
        change = np.linalg.solve(system, np.concatenate(residuals, axis=2)[..., None])[..., 0]
        return change[..., :devices], change[..., devices:]
