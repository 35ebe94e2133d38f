"""Transceivers design the devices' pre-equalizers and the server's combiner for each packet."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.misaligned.design import Design, design_transceiver, floor_variances, require_solver
from floa_flower.validation import require_number

_ITERATION_COUNT, _MIN_NOISE = 20, 1e-12


class Transceiver(Protocol):
    """The role that designs each packet's pre-equalizers and receive combiner on the misaligned uplink.

    Attributes:
        power_mw: The power limit that `design` meets in every packet, in mW. None means no limit.
    """

    power_mw: float | None

    def design(self, channels: NDArray, delays: NDArray, variances: NDArray, lengths: NDArray) -> Design:
        """Design a batch of packets. Devices are sorted by delay.

        Args:
            channels: (packets, antennas, devices) estimated complex gains h.
            delays: (packets, devices) delays, in symbol periods.
            variances: (packets, devices) symbol variances v^2.
            lengths: (packets,) number of symbols in each packet.

        Returns:
            The combiners f and the pre-equalizers b.
        """


@dataclass(frozen=True)
class JointDesign(Transceiver):
    """A transceiver that minimizes the ML error within the power limit, by `design_transceiver`.

    Args:
        power_mw: Each device's power limit in every packet, in mW.
        solver: "multistart" or "algorithm1".

    Raises:
        ValueError: If an argument is invalid.
    """

    power_mw: float
    solver: str = "multistart"

    def __post_init__(self) -> None:
        require_solver(self.solver, "power_mw", self.power_mw)

    def design(self, channels: NDArray, delays: NDArray, variances: NDArray, lengths: NDArray) -> Design:
        """Return the result of `design_transceiver`."""
        return design_transceiver(channels, delays, variances, self.power_mw, lengths, self.solver)


@dataclass(frozen=True)
class MmseDesign(Transceiver):
    """A transceiver that attenuates weak devices where that removes more noise than it adds bias.

    It starts from the joint design, and alternately optimizes the combiner and the amplitudes for the error of an
    aligned link, sum of v^2 (K - 1)^2 + N0 |f|^2. At a low SNR every device transmits at the limit.

    Args:
        power_mw: Each device's power limit in every packet, in mW.
        noise_mw: The noise power N0, in mW.

    Raises:
        ValueError: If an argument is invalid.
    """

    power_mw: float
    noise_mw: float

    def __post_init__(self) -> None:
        require_number("power_mw", self.power_mw, above=0)
        require_number("noise_mw", self.noise_mw, at_least=0)

    def design(self, channels: NDArray, delays: NDArray, variances: NDArray, lengths: NDArray) -> Design:
        """Refine the joint design by alternating optimization."""
        joint = design_transceiver(channels, delays, variances, self.power_mw, lengths)
        # In the QR basis, the cost does not grow with antennas beyond the number of devices.
        basis, reduced = np.linalg.qr(channels * math.sqrt(self.power_mw))
        variances = floor_variances(variances)
        targets = np.sqrt(variances / variances.max(axis=1, keepdims=True))
        combiner = joint.combiner[:, None] @ basis.conj()
        combiner *= np.max(targets / np.abs(combiner.conj() @ reduced)[:, 0], axis=1)[:, None, None]
        for _ in range(_ITERATION_COUNT):
            received = reduced * _compute_amplitudes(combiner, reduced, targets)[:, None]
            covariance = received @ received.conj().mT
            floor = _MIN_NOISE * np.trace(covariance, axis1=1, axis2=2).real[:, None, None]
            covariance += (self.noise_mw + floor) * np.eye(reduced.shape[1])
            combiner = np.linalg.solve(covariance, received @ targets[..., None]).mT
        amplitudes = _compute_amplitudes(combiner, reduced, targets)
        equalizers = amplitudes / np.abs(amplitudes).max(axis=1, keepdims=True) * np.sqrt(self.power_mw / variances)
        return Design((combiner @ basis.mT)[:, 0] / np.linalg.norm(combiner, axis=2), equalizers)


def _compute_amplitudes(combiner: NDArray, reduced: NDArray, targets: NDArray) -> NDArray:
    """Return complex amplitudes, relative to the limit, that arrive in phase and as close to `targets` as possible."""
    gains = (combiner.conj() @ reduced)[:, 0]
    return np.sign(gains.conj()) * np.minimum(1, targets / np.abs(gains))


@dataclass(frozen=True)
class Unequalized(Transceiver):
    """A single-antenna transceiver with the same pre-equalizer b for all devices.

    Args:
        power_mw: The power of each packet's highest-power device, in mW. None means b = 1.
    """

    power_mw: float | None = None

    def design(self, channels: NDArray, delays: NDArray, variances: NDArray, lengths: NDArray) -> Design:
        """Return equal pre-equalizers, and a combiner that selects the first antenna."""
        return _build_design(channels, np.ones(variances.shape, complex), variances, self.power_mw)


@dataclass(frozen=True)
class FullInversion(Transceiver):
    """A single-antenna transceiver with pre-equalizers b proportional to 1 / h.

    Args:
        power_mw: The power of each packet's highest-power device, in mW. None means b = 1 / h.
    """

    power_mw: float | None = None

    def design(self, channels: NDArray, delays: NDArray, variances: NDArray, lengths: NDArray) -> Design:
        """Return inverting pre-equalizers, and a combiner that selects the first antenna."""
        return _build_design(channels, 1 / channels[:, 0], variances, self.power_mw)


def _build_design(channels: NDArray, equalizers: NDArray, variances: NDArray, power_mw: float | None) -> Design:
    if power_mw is not None:
        max_power = np.max(variances * np.abs(equalizers) ** 2, axis=1, keepdims=True)
        equalizers *= np.sqrt(power_mw / np.where(max_power > 0, max_power, 1))
    combiner = np.zeros(channels.shape[:2], complex)
    combiner[:, 0] = 1
    return Design(combiner, equalizers)
