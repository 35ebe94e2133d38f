"""The built-in device selectors."""

from dataclasses import dataclass
from typing import override

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio import Round
from floa_flower.rounds.device_table import read_values, write_values
from floa_flower.rounds.selection import Candidates, DeviceSelector, TrainedDevices
from floa_flower.validation import require_number

_MIN_GAIN = 1e-100
_MIN_QUEUE = 0.1  # In units of the budget. It keeps an expensive round unattractive to a device with an empty queue.


@dataclass(frozen=True)
class RandomSelection(DeviceSelector):
    """A uniform sample, which ignores the channel."""

    @override
    def select(self, candidates: Candidates) -> NDArray:
        return candidates.device_ids[draw_sample(candidates.round, candidates.count, "train")]


@dataclass(frozen=True)
class RoundRobin(DeviceSelector):
    """The devices in order of their ids."""

    @override
    def select(self, candidates: Candidates) -> NDArray:
        start = (candidates.round.number - 1) * candidates.count
        return candidates.device_ids.take(range(start, start + candidates.count), mode="wrap")


@dataclass(frozen=True)
class BestChannel(DeviceSelector):
    """The devices with the highest power gains in this round."""

    @override
    def select(self, candidates: Candidates) -> NDArray:
        return _select_highest(candidates, candidates.gains)


@dataclass(frozen=True)
class ProportionalFair(DeviceSelector):
    """The devices whose power gains are highest relative to their own mean gains."""

    @override
    def select(self, candidates: Candidates) -> NDArray:
        return _select_highest(candidates, candidates.gains / np.maximum(candidates.mean_gains, _MIN_GAIN))


@dataclass(frozen=True)
class ImportanceSampling(DeviceSelector):
    """All devices train, and each transmits with a probability that grows with its update and the noise it would meet.

    Device k has the score `w_k |u_k| sqrt(1 + noise / (P |h_k|^2))`, after Sun et al. (2023). Its weight is divided by
    its probability, so the mean is unbiased.

    Args:
        cutoff: A device whose power gain is below this times its mean gain does not transmit.

    Raises:
        ValueError: If an argument is invalid.
    """

    cutoff: float = 0.1

    def __post_init__(self) -> None:
        require_number("cutoff", self.cutoff, at_least=0)

    @override
    def select(self, candidates: Candidates) -> NDArray:
        return candidates.device_ids

    @override
    def weigh(self, trained: TrainedDevices) -> NDArray:
        is_usable = trained.gains > self.cutoff * trained.mean_gains
        snr = trained.link.snr(np.where(is_usable, trained.gains, 1))
        probabilities = compute_probabilities(
            is_usable * trained.weights * trained.norms * np.sqrt(1 + 1 / snr), trained.count
        )
        is_drawn = trained.round.uniform("importance")[:, 0] < probabilities
        return np.divide(1, probabilities, out=np.zeros(len(is_drawn)), where=is_drawn)


@dataclass(frozen=True)
class EnergyBudget(DeviceSelector):
    """Keeps each device's mean uplink energy near a budget by a virtual queue, after Sun et al. (2022).

    It selects the m devices that minimize `weight * (1 / m + 1 / m^2) + sum of queue * energy`, in units of the budget,
    where m is at most the strategy's count. A device's energy is predicted from its last one, by channel inversion.

    Args:
        budget_j: The energy of one device in one round, in joules. None takes the mean of the first round.
        weight: The value of more devices, against the budget.

    Raises:
        ValueError: If an argument is invalid.
    """

    budget_j: float | None = None
    weight: float = 100.0

    def __post_init__(self) -> None:
        if self.budget_j is not None:
            require_number("budget_j", self.budget_j, above=0)
        require_number("weight", self.weight, above=0)

    @override
    def select(self, candidates: Candidates) -> NDArray:
        memory, device_ids = candidates.round.memory, candidates.device_ids
        gains = np.maximum(candidates.gains, _MIN_GAIN)
        predicted = read_values(memory, "received energy", device_ids, 0.0) / gains
        costs = read_values(memory, "queue", device_ids, _MIN_QUEUE) * predicted
        order = np.lexsort((candidates.round.uniform("train")[:, 0], costs))[: candidates.count]
        sizes = np.arange(1, len(order) + 1)
        objectives = self.weight * (1 / sizes + 1 / sizes**2) + np.cumsum(costs[order])
        memory["selected"] = device_ids[order[: 1 + np.argmin(objectives)]]
        return memory["selected"]

    @override
    def observe(self, candidates: Candidates, energy_j: NDArray) -> None:
        memory, device_ids = candidates.round.memory, candidates.device_ids
        is_selected = np.isin(device_ids, memory.pop("selected"))
        if budget_j := self.budget_j or float(memory.get("budget_j", energy_j.mean())):
            memory["budget_j"], energy = budget_j, energy_j / budget_j
            # A late or blocked device spends nothing, and would be selected forever. It is charged a round's budget.
            energy[is_selected & (energy_j == 0)] = len(device_ids)
            queues = read_values(memory, "queue", device_ids, _MIN_QUEUE) + energy - 1
            write_values(memory, "queue", device_ids, np.maximum(queues, _MIN_QUEUE))
            write_values(
                memory,
                "received energy",
                device_ids[is_selected],
                (energy * np.maximum(candidates.gains, _MIN_GAIN))[is_selected],
            )


def draw_sample(round: Round, count: int, purpose: str) -> NDArray:
    """Return the indices of the `count` lowest draws, so that an absent device changes no other's selection."""
    return np.argsort(round.uniform(purpose)[:, 0], kind="stable")[:count]


def compute_probabilities(scores: NDArray, count: int) -> NDArray:
    """Return `min(1, c * scores)` for the c at which they add up to `count`, or 1 for all positive scores if fewer."""
    if np.count_nonzero(scores) <= count:
        return (scores > 0).astype(float)
    # If the j highest are certain, the others share count - j. Too few certain devices give too low a factor.
    remainders = np.cumsum(np.sort(scores))[::-1][:count]
    return np.minimum(1, scores * np.max((count - np.arange(count)) / remainders))


def _select_highest(candidates: Candidates, scores: NDArray) -> NDArray:
    return candidates.device_ids[np.argsort(-scores, kind="stable")[: candidates.count]]
