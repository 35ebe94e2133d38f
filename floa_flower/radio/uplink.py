"""The `Uplink` role, and the ideal uplink."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.channel import Channel, NoFading
from floa_flower.radio.link import Link
from floa_flower.radio.memory import copy_component
from floa_flower.radio.outcome import Transmission
from floa_flower.radio.randomness import Round
from floa_flower.radio.signals import Signals

EACH_DEVICE, MEAN_OVER_DEVICES, NO_LIMIT = "each device", "mean over devices", "none"


@dataclass(frozen=True, kw_only=True)
class Uplink(ABC):
    """The role that carries payloads from the devices to the server. A subclass must implement `transmit`.

    Args:
        link: The power limit, the noise and the channel.
    """

    link: Link = Link()

    @abstractmethod
    def transmit(self, signals: Signals, weights: NDArray, round: Round) -> Transmission:
        """Simulate one round of transmission.

        Args:
            signals: The devices' payloads.
            weights: (devices,) positive weights that sum to 1.
            round: The round, without blocked devices. Its `memory` is the uplink's.

        Returns:
            The estimate of the weighted mean of the scaled payloads, with the symbols and the power that were used.
        """

    def blocked(self, round: Round) -> NDArray[np.bool_]:
        """Select the devices to exclude from a round. By default, `Link.blocked` is applied to their mean gains.

        Args:
            round: The round, with all of its devices.

        Returns:
            A (devices,) mask of the excluded devices.
        """
        return self.link.blocked(self.link.channel.mean_gains(round))

    def count_pilots(self, entries: int) -> tuple[int, bool]:
        """Count the coherence blocks for which a device sends a pilot. The default is one for each subcarrier.

        Args:
            entries: The length of a payload.

        Returns:
            The count, and whether all devices send their pilots in the same time slot.
        """
        return self.link.channel.subcarriers, False

    def add_noise(self, noise_mw: float) -> Self:
        """Raise the receiver's noise, as interference does. Override it if a component stores the noise too.

        Args:
            noise_mw: The additional noise over the whole band, in mW.

        Returns:
            A copy with the noisier link.
        """
        return copy_component(self, link=replace(self.link, noise_mw=self.link.noise_mw + noise_mw))

    @property
    def receive_antennas(self) -> int:
        """The number of antennas at the server."""
        return 1

    @property
    def power_limit(self) -> str:
        """The scope of the link's power limit: "each device", "mean over devices" or "none"."""
        return EACH_DEVICE

    @property
    def needs_signs(self) -> bool:
        """Whether the uplink requires one-bit payloads."""
        return False

    @property
    def applies_boosts(self) -> bool:
        """Whether `transmit` applies `Round.compute_boosts`. If not, an attacker's boost multiplies its update."""
        return False


@dataclass(frozen=True, kw_only=True)
class IdealUplink(Uplink):
    """An uplink that returns the exact weighted mean and uses no symbols and no energy.

    Args:
        link: By default, a link with no noise and no fading.
    """

    link: Link = Link(noise_mw=0.0, channel=Channel(NoFading()))
    power_limit = NO_LIMIT

    def transmit(self, signals: Signals, weights: NDArray, round: Round) -> Transmission:
        """Return the exact weighted mean, as `Uplink.transmit` specifies."""
        mean = signals.weighted_sum(weights)
        return Transmission(mean, weights > 0, 0, np.zeros(len(signals)), channel_error=0.0, expected=mean)
