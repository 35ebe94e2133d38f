"""The `DeviceSelector` role, which chooses the devices of a round, and what it receives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from floa_flower.radio import Link, Round, Uplink


class Candidates:
    """The devices that a selector may choose from. Arrays are (devices,), in ascending order of id.

    Args:
        round: The round, with all candidates. Its `memory` is the selector's.
        count: The number of devices that the strategy asked for.
        uplink: The scheme's uplink.

    Attributes:
        device_ids: The ids.
        link: The power limit, the noise and the channel.
    """

    def __init__(self, round: Round, count: int, uplink: Uplink) -> None:
        self.round, self.count, self.device_ids = round, count, round.device_ids
        self.link: Link = uplink.link
        self._antenna_count = uplink.receive_antennas

    @cached_property
    def mean_gains(self) -> NDArray[np.float64]:
        """The mean power gains, which the server knows at no cost."""
        return self.link.channel.mean_gains(self.round)

    @cached_property
    def gains(self) -> NDArray[np.float64]:
        """The round's estimated power gains, averaged over subcarriers and antennas. Every candidate sends a pilot."""
        channel = self.link.channel
        estimates = channel.draw(self.round, range(channel.subcarriers), self._antenna_count).estimates
        return np.mean(np.abs(estimates) ** 2, axis=(1, 2))


class TrainedDevices(Candidates):
    """The selected devices that have trained in time.

    Args:
        round: The round, with these devices. Its `memory` is the selector's.
        count: The number of devices that the strategy asked for.
        uplink: The scheme's uplink.
        weights: Their weights in the mean, which add up to 1.
        get_norms: Returns `norms`.
    """

    def __init__(
        self, round: Round, count: int, uplink: Uplink, weights: NDArray, get_norms: Callable[[], NDArray]
    ) -> None:
        super().__init__(round, count, uplink)
        self.weights, self._get_norms = weights, get_norms

    @cached_property
    def norms(self) -> NDArray[np.float64]:
        """The norms of the updates, to about 5%. Every device sends its norm as side information."""
        return self._get_norms()


class DeviceSelector(ABC):
    """The role that chooses a round's devices before they train. Its state belongs in `round.memory`."""

    @abstractmethod
    def select(self, candidates: Candidates) -> ArrayLike:
        """Choose the devices that train.

        Args:
            candidates: The available devices, their channels, and the number that the strategy asked for.

        Returns:
            One or more distinct ids from `candidates.device_ids`.
        """

    def weigh(self, trained: TrainedDevices) -> ArrayLike | None:
        """Choose the devices that transmit, after they have trained.

        Args:
            trained: The devices, their channels and the norms of their updates.

        Returns:
            A (devices,) nonnegative factor on each weight. The products are not normalized, and a device with 0 does
            not transmit. The default, None, changes nothing.
        """
        return None

    def observe(self, candidates: Candidates, energy_j: NDArray) -> None:  # noqa: B027
        """Learn from a finished round. The default does nothing.

        Args:
            candidates: The same devices as in `select`.
            energy_j: (devices,) the uplink energy of each, in joules. It is 0 for a device that sent nothing.
        """


@dataclass(frozen=True, eq=False)
class Schedule:
    """The outcome of `DeviceSelector.select`.

    Attributes:
        candidates: Its argument, which records whether the channel was read, and has the selector's memory.
        device_ids: The selected devices.
    """

    candidates: Candidates
    device_ids: list[int]
