"""Power rules for the aligned uplink: which devices transmit, and with which precoders."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.aligned.alignment import Alignment, ImperfectAlignment
from floa_flower.radio.channel import Channel, Fades
from floa_flower.radio.channel.fading import exceeds_cutoff
from floa_flower.radio.randomness import Round
from floa_flower.validation import require_flag, require_number


@dataclass(frozen=True, eq=False)
class Demand:
    """The input of `PowerRule.allocate`. It covers the devices that have a nonzero payload.

    Attributes:
        antenna_gains: (devices, subcarriers, antennas) estimated complex amplitude gains.
        mean_gains: (devices,) mean power gains.
        signal_powers: (devices,) a device with the precoder p transmits `signal_powers * |p|^2` mW.
        power_mw: Each device's power limit, in mW. The rule must enforce it.
        noise_mw: The noise power in the real dimensions that carry data, in mW.
        seconds: The duration of the transmission.
        channel: The channel model.
        alignment: The uplink's alignment.
        round: The round, restricted to these devices. Its `memory` is the power rule's.
        weights: (devices,) positive weights of the mean, which `signal_powers` already includes. None means equal.
    """

    antenna_gains: NDArray[np.complex128]
    mean_gains: NDArray[np.float64]
    signal_powers: NDArray[np.float64]
    power_mw: float
    noise_mw: float
    seconds: float
    channel: Channel
    alignment: Alignment
    round: Round
    weights: NDArray[np.float64] | None = None

    def __post_init__(self) -> None:
        # Selected here so that a custom uplink's power rule is isolated too.
        object.__setattr__(self, "round", self.round.select_namespace("power_rule"))

    @property
    def gains(self) -> NDArray[np.complex128]:
        """The (devices, subcarriers) estimated gains on the first antenna."""
        return self.antenna_gains[..., 0]

    @property
    def device_ids(self) -> NDArray[np.int64]:
        """The (devices,) ids."""
        return self.round.device_ids

    @property
    def memory(self) -> dict[str, Any]:
        """The power rule's own namespace on the server. Arrays stored here persist to the next round."""
        return self.round.memory

    @property
    def metrics(self) -> dict[str, float]:
        """Numbers that are reported with this round."""
        return self.round.metrics


@dataclass(frozen=True, eq=False)
class Allocation:
    """The result of `PowerRule.allocate`.

    Attributes:
        precoders: (devices, subcarriers) complex precoders p. A device does not transmit where p is 0.
        amplitude: The positive amplitude that the server divides by: a scalar, or (subcarriers,).
        combiners: (subcarriers, antennas) unit combiners f, with which the server receives `f^H h p`. None selects the
            first antenna.
    """

    precoders: NDArray[np.complex128]
    amplitude: NDArray[np.float64] | float
    combiners: NDArray[np.complex128] | None = None


class PowerRule(ABC):
    """The role that chooses the precoders on the aligned uplink. A subclass must implement `allocate`."""

    @abstractmethod
    def allocate(self, demand: Demand) -> Allocation:
        """Choose the precoders of one round, within the power limit.

        Args:
            demand: The channel estimates, the signal powers and the power limit.

        Returns:
            Precoders and an amplitude such that `demand.gains * precoders` approximates the amplitude.
        """

    def draw_fades(self, channel: Channel, round: Round, subcarriers: range) -> Fades:
        """Draw the gains that the rule controls. By default, they are the channel's on `receive_antennas`.

        Args:
            channel: The link's channel.
            round: The round.
            subcarriers: The indices of the subcarriers in use.

        Returns:
            Gains whose last axis is that of `Demand.antenna_gains` and `Allocation.combiners`.
        """
        return channel.draw(round, subcarriers, self.receive_antennas)

    @property
    def pilots_per_subcarrier(self) -> int:
        """The number of pilots that a device sends on each subcarrier."""
        return 1

    @property
    def has_joint_pilots(self) -> bool:
        """Whether the rule needs only the sum of the fades, so that all pilots share one time slot."""
        return False

    @property
    def receive_antennas(self) -> int:
        """The number of antennas at the server."""
        return 1

    def require_fit(self, channel: Channel, alignment: Alignment) -> None:  # noqa: B027
        """Check compatibility when the uplink is built. By default, every combination is accepted.

        Args:
            channel: The link's channel.
            alignment: The uplink's alignment.

        Raises:
            ValueError: If the rule is incompatible with either.
        """


@dataclass(frozen=True)
class TruncatedInversion(PowerRule):
    """Truncated channel inversion, (10) of the MOAA paper. It meets the power limit on average over the fading.

    Args:
        cutoff: A device does not transmit where its power gain is below this times its mean gain.

    Raises:
        ValueError: If an argument is invalid.
    """

    cutoff: float = 0.5

    def __post_init__(self) -> None:
        require_number("cutoff", self.cutoff, at_least=0)

    def require_fit(self, channel: Channel, alignment: Alignment) -> None:
        """Raise ValueError if `cutoff` is 0 and inverting every fade requires infinite power."""
        if self.cutoff == 0 and np.isinf(channel.inversion_cost(0, np.array([0]))).any():
            raise ValueError(f"cutoff=0 requires infinite power on {channel}; set a cutoff above 0")

    def allocate(self, demand: Demand) -> Allocation:
        """Invert the gains above the cutoff, at the amplitudes for which the mean power meets the limit."""
        inversion_cost = demand.channel.inversion_cost(self.cutoff, demand.device_ids)
        costs = demand.signal_powers * inversion_cost / demand.mean_gains
        if not costs.any():
            return Allocation(np.zeros_like(demand.gains), 1.0)
        return _invert_gains(demand, math.sqrt(demand.power_mw) * demand.alignment.amplitudes(costs), self.cutoff)


@dataclass(frozen=True)
class PeakInversion(PowerRule):
    """COTAF (Sery et al., 2021): truncated inversion that meets the power limit in every round.

    Args:
        cutoff: A device does not transmit where its power gain is below this times its mean gain. 80% of Rayleigh fades
            exceed the default.
        adaptive: If True, the amplitude grows as the updates shrink. If False, it never exceeds that of the first
            round, which is the paper's baseline, noisy FedAvg.

    Raises:
        ValueError: If an argument is invalid.
    """

    cutoff: float = 0.223
    adaptive: bool = True

    def __post_init__(self) -> None:
        require_number("cutoff", self.cutoff, above=0)
        require_flag("adaptive", self.adaptive)

    def allocate(self, demand: Demand) -> Allocation:
        """Invert the gains above the cutoff, at the amplitudes for which a gain at the cutoff meets the limit."""
        costs = demand.signal_powers / (self.cutoff * demand.mean_gains)
        amplitudes = math.sqrt(demand.power_mw) * demand.alignment.amplitudes(costs)
        if not self.adaptive:
            amplitudes = np.minimum(amplitudes, demand.memory.setdefault("amplitude", amplitudes.max()))
        return _invert_gains(demand, amplitudes, self.cutoff)


def _invert_gains(demand: Demand, amplitudes: NDArray, cutoff: float) -> Allocation:
    inverted = exceeds_cutoff(np.abs(demand.gains) ** 2 / demand.mean_gains[:, None], cutoff)
    precoders = np.divide(amplitudes[:, None], demand.gains, out=np.zeros(inverted.shape, complex), where=inverted)
    return Allocation(precoders, float(amplitudes.mean()))


@dataclass(frozen=True)
class ThresholdRule(PowerRule):
    """Power control under a per-round power limit: weak devices use full power, and strong ones invert their gains.

    It minimizes the mean squared error for uncorrelated signals.
    """

    def require_fit(self, channel: Channel, alignment: Alignment) -> None:
        """Raise ValueError for `ImperfectAlignment`, which has no common amplitude."""
        if isinstance(alignment, ImperfectAlignment):
            raise ValueError("ThresholdRule cannot combine with IAA, which has no common amplitude; use PAA instead")

    def allocate(self, demand: Demand) -> Allocation:
        """Return the precoders and the amplitude that minimize the error on each subcarrier."""
        signal_powers, magnitudes = demand.signal_powers[:, None], np.abs(demand.gains)
        with np.errstate(divide="ignore", invalid="ignore"):
            max_amplitudes = magnitudes * np.sqrt(demand.power_mw / signal_powers)
            order = np.argsort(max_amplitudes, axis=0)
            # Row i is the best amplitude if the i + 1 weakest devices use full power. The minimum is optimal.
            received_mw = np.take_along_axis(demand.power_mw * magnitudes**2, order, axis=0)
            correlations = np.take_along_axis(magnitudes * np.sqrt(demand.power_mw * signal_powers), order, axis=0)
            candidates = (received_mw.cumsum(axis=0) + demand.noise_mw) / correlations.cumsum(axis=0)
            amplitude = np.fmin.reduce(candidates, axis=0)
            amplitude[~np.isfinite(amplitude)] = 1.0  # Every gain on the subcarrier is zero.
            precoders = np.where(magnitudes > 0, np.fmin(max_amplitudes, amplitude) / demand.gains, 0)
        return Allocation(precoders, amplitude)
