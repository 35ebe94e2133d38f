"""The `Interference` role, which adds noise at the server, and the jammer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import override

from floa_flower.radio import IdealUplink, Link, Round, Uplink
from floa_flower.radio.memory import forbid_mutation
from floa_flower.validation import require_flag, require_number


class Interference(ABC):
    """The role that adds white Gaussian noise to every uplink. A subclass must implement `draw_power_mw`."""

    @abstractmethod
    def draw_power_mw(self, link: Link, round: Round) -> float:
        """Draw the interference of one round.

        Args:
            link: The link without interference.
            round: The round, which provides the random generators. Its `memory` is this role's.

        Returns:
            The power that each receive antenna gets over the whole band, in mW.
        """


@dataclass(frozen=True)
class Jammer(Interference):
    """A transmitter of white noise, which adds `P |h|^2` to the receiver's noise.

    Args:
        power_dbm: Its transmit power over the whole band.
        distance_m: Its distance from the server, under the link's path loss. None is the cell edge.
        has_fading: Whether its gain has a Rayleigh fade in each round.

    Raises:
        ValueError: If an argument is invalid.
    """

    power_dbm: float = 10.0
    distance_m: float | None = None
    has_fading: bool = True

    def __post_init__(self) -> None:
        require_number("power_dbm", self.power_dbm, at_least=-1000, at_most=200)
        if self.distance_m is not None:
            require_number("distance_m", self.distance_m, at_least=1e-3)
        require_flag("has_fading", self.has_fading)

    @override
    def draw_power_mw(self, link: Link, round: Round) -> float:
        if self.distance_m is None:
            gain = link.channel.edge_gain
        elif link.channel.path_loss:
            gain = link.channel.path_loss.compute_gain(self.distance_m)
        else:
            raise ValueError(f"the jammer's distance_m={self.distance_m} has no effect without a path_loss; remove it")
        fade = round.generator("jammer").exponential() if self.has_fading else 1.0
        return 10 ** (self.power_dbm / 10) * gain * fade


def add_interference(interference: Interference, uplink: Uplink, round: Round) -> Uplink:
    """Return `uplink` with the round's interference in its noise. An ideal uplink has no receiver, and is unchanged."""
    if isinstance(uplink, IdealUplink):
        return uplink
    link = uplink.link
    if link.esn0_db is not None:
        raise ValueError(
            f"interference cannot combine with esn0_db={link.esn0_db}, under which the noise has no absolute power; "
            "set snr_db or noise_mw instead"
        )
    with forbid_mutation(interference):
        power_mw = interference.draw_power_mw(link, round)
    require_number(f"the result of {type(interference).__name__}.draw_power_mw", power_mw, at_least=0)
    return uplink.add_noise(float(power_mw))
