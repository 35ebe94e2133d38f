"""The `Attack` role, which changes some devices' labels, updates or power, and the built-in attacks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio import Round
from floa_flower.radio.randomness import create_generator
from floa_flower.radio.signals import compute_squared_norm
from floa_flower.validation import require_flag, require_number

_MAX_BOOST_DB = 100


class AttackRound:
    """What the attackers of one round know.

    Args:
        round: The round, with its attackers. Its `memory` is the attack's.
        get_honest_updates: Returns `honest_updates`.
    """

    def __init__(self, round: Round, get_honest_updates: Callable[[], Sequence[NDArray]]) -> None:
        self.round, self._get_honest_updates = round, get_honest_updates

    @cached_property
    def honest_updates(self) -> Sequence[NDArray]:
        """The read-only (entries,) update of each honest device, or of each attacker if the round has no other."""
        return self._get_honest_updates()

    @cached_property
    def honest_mean(self) -> NDArray[np.float64]:
        """The (entries,) unweighted mean of `honest_updates`."""
        return sum(self.honest_updates, np.zeros(self.round.entries)) / len(self.honest_updates)

    @cached_property
    def honest_std(self) -> NDArray[np.float64]:
        """Their (entries,) standard deviation."""
        squares = ((update - self.honest_mean) ** 2 for update in self.honest_updates)
        return np.sqrt(sum(squares, np.zeros(self.round.entries)) / len(self.honest_updates))

    def generator(self, purpose: str, device_id: int) -> np.random.Generator:
        """Create a random generator for one attacker in this round.

        Args:
            purpose: A name that selects the stream.
            device_id: The attacker's id.

        Returns:
            A new generator, which gives the same draws on every call.
        """
        return create_generator(self.round.seed, f"attack {purpose}", self.round.number, device_id)


@dataclass(frozen=True, kw_only=True)
class Attack:
    """The role of the dishonest devices. A subclass overrides either method; this class changes only their power.

    Args:
        fraction: The attackers' fraction of all devices, in [0, 1). Their number is rounded down.
        boost_db: An attacker's transmit power over the one that the scheme assigns it. It ignores the power limit.
        full_power: Whether an attacker first raises its assigned power to the limit.

    Raises:
        ValueError: If an argument is invalid.
    """

    fraction: float = 0.2
    boost_db: float = 0.0
    full_power: bool = False

    def __post_init__(self) -> None:
        require_number("fraction", self.fraction, at_least=0, below=1)
        require_number("boost_db", self.boost_db, at_least=-_MAX_BOOST_DB, at_most=_MAX_BOOST_DB)
        require_flag("full_power", self.full_power)

    def change_labels(self, labels: NDArray, class_count: int) -> NDArray:
        """Change the labels on which an attacker trains. The default changes nothing.

        Args:
            labels: (samples,) class indices.
            class_count: The number of classes.

        Returns:
            (samples,) class indices.
        """
        return labels

    def change_update(self, update: NDArray, device_id: int, attack_round: AttackRound) -> NDArray:
        """Change an attacker's update before it is encoded. The default changes nothing.

        Args:
            update: The read-only (entries,) result of its training.
            device_id: Its id.
            attack_round: The honest devices' updates, the random generators and the attack's memory.

        Returns:
            The (entries,) update to send.
        """
        return update

    @property
    def changes_labels(self) -> bool:
        """Whether `change_labels` is overridden."""
        return type(self).change_labels is not Attack.change_labels


@dataclass(frozen=True, kw_only=True)
class SignFlip(Attack):
    """An attacker sends its negated update.

    Args:
        fraction: As for `Attack`.
        boost_db: As for `Attack`.
        full_power: As for `Attack`.
    """

    @override
    def change_update(self, update: NDArray, device_id: int, attack_round: AttackRound) -> NDArray:
        return -update


@dataclass(frozen=True, kw_only=True)
class LabelFlip(Attack):
    """An attacker trains on the labels `class_count - 1 - y`.

    Args:
        fraction: As for `Attack`.
        boost_db: As for `Attack`.
        full_power: As for `Attack`.
    """

    @override
    def change_labels(self, labels: NDArray, class_count: int) -> NDArray:
        return class_count - 1 - labels


@dataclass(frozen=True, kw_only=True)
class GaussianNoise(Attack):
    """An attacker sends white noise with the mean square of its update, by default at full power.

    Args:
        fraction: As for `Attack`.
        boost_db: As for `Attack`.
        full_power: As for `Attack`.
    """

    full_power: bool = True

    @override
    def change_update(self, update: NDArray, device_id: int, attack_round: AttackRound) -> NDArray:
        noise = attack_round.generator("noise", device_id).standard_normal(len(update), update.dtype)
        return math.sqrt(compute_squared_norm(update) / len(update)) * noise


@dataclass(frozen=True, kw_only=True)
class Alie(Attack):
    """A little is enough (Baruch et al., 2019): all attackers send the honest mean, shifted within the honest spread.

    Args:
        fraction: As for `Attack`.
        boost_db: As for `Attack`.
        full_power: As for `Attack`.
        deviations: The number of standard deviations that is subtracted from each entry's mean.

    Raises:
        ValueError: If an argument is invalid.
    """

    deviations: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("deviations", self.deviations)

    @override
    def change_update(self, update: NDArray, device_id: int, attack_round: AttackRound) -> NDArray:
        return attack_round.honest_mean - self.deviations * attack_round.honest_std
