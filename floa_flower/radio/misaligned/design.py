"""Joint design of the receive combiner f and the pre-equalizers b: problem (24)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from floa_flower.radio.misaligned import algorithm1, multistart
from floa_flower.radio.misaligned.timing import TIE_TOLERANCE, Timing, require_device_limit
from floa_flower.validation import require_choice, require_number

_MIN_RELATIVE_VARIANCE = 1e-16  # The floor on a variance, relative to the packet's largest.


@dataclass(frozen=True, eq=False)
class Design:
    """The result of `Transceiver.design`.

    Attributes:
        combiner: (packets, antennas) unit receive combiners f.
        equalizers: (packets, devices) complex pre-equalizers b. A device transmits `variance * |b|^2` mW.
    """

    combiner: NDArray[np.complex128]
    equalizers: NDArray[np.complex128]

    def gains(self, channels: NDArray) -> NDArray[np.complex128]:
        """Compute the end-to-end gains K = f^H h b.

        Args:
            channels: (packets, antennas, devices) complex gains h.

        Returns:
            (packets, devices) complex gains.
        """
        return (self.combiner.conj()[:, None] @ channels)[:, 0] * self.equalizers


def design_transceiver(
    channels: ArrayLike,
    delays: ArrayLike,
    variances: ArrayLike,
    power: float = 10.0,
    length: ArrayLike = 260,
    solver: str = "multistart",
) -> Design:
    """Minimize the ML error x^H A x, with x = 1 / (f^H h b), subject to |f| = 1 and v^2 |b|^2 <= power.

    Args:
        channels: (packets, antennas, devices) complex gains h.
        delays: (packets, devices) delays in symbol periods, in [0, 1) and in any order.
        variances: (packets, devices) symbol variances v^2.
        power: Each device's power limit, in mW.
        length: The number of symbols in a packet: one integer, or (packets,).
        solver: "multistart", or "algorithm1" for the paper's solver, which requires cvxpy and `power` >= 1.

    Returns:
        A design in which each packet's highest device power is at the limit.

    Raises:
        ValueError: If an argument is invalid, or there are more than 1,000 devices.
    """
    require_solver(solver, "power", power)
    channels, lengths = np.asarray(channels, complex), np.asarray(length)
    delays, variances = np.asarray(delays, float), np.asarray(variances, float)
    _validate_problem(channels, delays, variances, lengths)
    require_device_limit("the joint design", delays.shape[1])

    order = np.argsort(delays, axis=1, kind="stable")
    timing = Timing.of(np.take_along_axis(delays, order, axis=1))
    floored = floor_variances(variances)
    # With these vectors a, the power limit is |x_m f^H a_m| >= 1.
    scaled_channels = np.take_along_axis(channels * np.sqrt(power / floored)[:, None], order[:, None], axis=2)
    # The solvers treat a tie as a very small gap, which forces nearly equal x.
    errors = Timing(np.maximum(timing.widths, TIE_TOLERANCE)).error_matrix(lengths)
    if solver == "multistart":
        combiner, inverse_gains = multistart.solve(errors, scaled_channels)
    else:
        ceilings = np.take_along_axis(power * floored.max(axis=1, keepdims=True) / floored, order, axis=1)
        combiner, inverse_gains = algorithm1.solve(errors, scaled_channels, ceilings)

    combiner /= np.linalg.norm(combiner, axis=1, keepdims=True)
    inverse_gains = timing.over_ties(np.add, inverse_gains) / timing.over_ties(np.add, np.ones(delays.shape))
    # Rescale the solution so that the device with the highest power is exactly at the limit.
    slack = np.abs(inverse_gains * (combiner.conj()[:, None] @ scaled_channels)[:, 0]).min(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        inverse_gains = np.take_along_axis(inverse_gains / slack * (1 + 1e-12), order.argsort(axis=1), axis=1)
        equalizers = 1 / (inverse_gains * (combiner.conj()[:, None] @ channels)[:, 0])
    for packet, device in np.argwhere(~np.isfinite(equalizers) | (equalizers == 0))[:1]:
        raise ValueError(f"packet {packet}, device {device}: the channel or variance is outside float64's range")
    return Design(combiner, equalizers)


def floor_variances(variances: NDArray) -> NDArray:
    """Return (packets, devices) variances with a positive floor, so that the design is finite."""
    max_variance = variances.max(axis=1, keepdims=True)
    return np.where(max_variance > 0, np.maximum(variances, _MIN_RELATIVE_VARIANCE * max_variance), 1)


def require_solver(solver: str, power_name: str, power: float) -> None:
    """Raise ValueError unless `solver` is known and supports this power limit."""
    require_choice("solver", solver, ("multistart", "algorithm1"))
    require_number(power_name, power, above=0)
    if solver == "algorithm1" and power < 1:
        raise ValueError(f"solver=algorithm1 requires {power_name} >= 1 to satisfy (24c), got {power_name}={power}")


def _validate_problem(channels: NDArray, delays: NDArray, variances: NDArray, lengths: NDArray) -> None:
    if channels.ndim != 3 or channels.size == 0:
        raise ValueError(f"channels must be (packets, antennas, devices), got {channels.shape}")
    for name, values in (("delays", delays), ("variances", variances)):
        if values.shape != channels.shape[::2]:
            raise ValueError(f"{name} must be (packets, devices) = {channels.shape[::2]}, got {values.shape}")
    if lengths.dtype.kind not in "iu" or lengths.shape not in ((), channels.shape[:1]) or lengths.min() < 1:
        raise ValueError(f"length must be an integer of at least 1, or one for each packet, got {lengths}")
    checks = (
        ("delay", delays, (delays >= 0) & (delays < 1), "must lie in [0, 1)"),
        ("variance", variances, (variances >= 0) & (variances < np.inf), "must be finite and nonnegative"),
        ("channel", channels.mT, np.isfinite(channels).all(axis=1), "must be finite"),
        ("channel", channels.mT, channels.any(axis=1), "must not be zero on every antenna"),
    )
    for name, values, valid, rule in checks:
        for packet, device in np.argwhere(~valid)[:1]:
            raise ValueError(f"packet {packet}, device {device}: the {name} {values[packet, device]} {rule}")
