"""The broadcast that starts a round: its cost, and the copy of the model that each device receives."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.parameters import Model
from floa_flower.parameters.layout import Layout
from floa_flower.radio import Link, Round
from floa_flower.radio.randomness import create_generator
from floa_flower.radio.signals import compute_squared_norm
from floa_flower.rounds.device_table import read_values, write_values
from floa_flower.validation import require_number

BITS_PER_NUMBER = 16


@dataclass(frozen=True)
class DigitalDownlink:
    """One exact broadcast, at the ergodic rate of the worst listener, on the uplink's band and channel.

    Every device has the initial model. It needs what the server has received since its last round, from which it
    repeats the server's steps, or else the whole model if that is shorter.

    Args:
        power_dbm: The server's transmit power.
        excess_noise_db: A device's noise over the server's.
        receive_mw: The power that a device draws while it listens.

    Raises:
        ValueError: If an argument is invalid.
    """

    power_dbm: float = 36.0
    excess_noise_db: float = 4.0
    receive_mw: float = 100.0

    def __post_init__(self) -> None:
        require_number("power_dbm", self.power_dbm, at_least=-1000, at_most=1000)
        require_number("excess_noise_db", self.excess_noise_db, at_least=-1000, at_most=1000)
        require_number("receive_mw", self.receive_mw, at_least=0)

    def count_symbols(self, link: Link, round: Round, model_size: int, exact_size: int, state_bits: int) -> float:
        """Compute the length of the broadcast.

        Args:
            link: The uplink's link.
            round: The round, with the listeners. Its `memory` is the downlink's, which this method updates.
            model_size: The number of the model's entries that the uplink carries.
            exact_size: The number of its entries that bypass the radio, and of the derived entries of the broadcast.
            state_bits: The size of the rest of `Round.broadcast`.

        Returns:
            The number of complex channel uses.
        """
        total = float(round.memory.get("received", 0))
        missed = total - read_values(round.memory, "heard", round.device_ids, 0.0).min()
        write_values(round.memory, "heard", round.device_ids, total)
        return self._convert_bits(link, round, BITS_PER_NUMBER * min(missed, model_size + exact_size) + state_bits)

    def _compute_snr(self, link: Link, gains: NDArray) -> NDArray:
        return link.snr(gains * 10 ** ((self.power_dbm - self.excess_noise_db) / 10) / link.power_mw)

    def _convert_bits(self, link: Link, round: Round, bit_count: float) -> float:
        if not (bit_count and link.noise_mw):
            return 0.0
        snr = self._compute_snr(link, link.channel.mean_gains(round))
        return bit_count / float(link.channel.fading.ergodic_rate(snr, round.device_ids).min())


@dataclass(frozen=True)
class AnalogDownlink(DigitalDownlink):
    """The model itself is the signal, with two entries per symbol (Amiri et al., 2022).

    Each device equalizes its own fade by the MMSE rule, and trains from the resulting noisy copy. Tensors that bypass
    the radio and `Round.broadcast` are sent digitally.

    Args:
        power_dbm: The server's transmit power.
        excess_noise_db: A device's noise over the server's.
        receive_mw: The power that a device draws while it listens.

    Raises:
        ValueError: If an argument is invalid.
    """

    def count_symbols(self, link: Link, round: Round, model_size: int, exact_size: int, state_bits: int) -> float:
        """Compute the length of the broadcast.

        Args:
            link: The uplink's link.
            round: The round, with the listeners.
            model_size: The number of the model's entries that the uplink carries.
            exact_size: The number of its entries that bypass the radio, and of the derived entries of the broadcast.
            state_bits: The size of the rest of `Round.broadcast`.

        Returns:
            The number of complex channel uses.
        """
        return math.ceil(model_size / 2) + self._convert_bits(link, round, BITS_PER_NUMBER * exact_size + state_bits)

    def receive(self, link: Link, round: Round, layout: Layout, model: Model) -> Model:
        """Draw the copy of a model that one device receives.

        Args:
            link: The uplink's link.
            round: The round, with that device alone.
            layout: The round's layout. Only the tensors that it carries get noise.
            model: What the server sends.

        Returns:
            The copy, with the same dtypes.
        """
        if not link.noise_mw:
            return model
        vector, channel = layout.flatten(model), link.channel
        snr = self._compute_snr(link, np.abs(channel.draw(round, range(channel.subcarriers)).gains[0, :, 0]) ** 2)
        snr = np.resize(np.repeat(snr, 2), len(vector)) if len(snr) > 1 else snr
        rng = create_generator(round.seed, "downlink noise", round.number, int(round.device_ids[0]))
        noise = math.sqrt(compute_squared_norm(vector) / len(vector)) * rng.standard_normal(len(vector), vector.dtype)
        copy = layout.unflatten((snr * vector + np.sqrt(snr) * noise) / (snr + 1))
        return model | {name: tensor.astype(model[name].dtype) for name, tensor in copy.items()}


def record_reception(memory: dict[str, Any], number_count: int) -> None:
    """Add what the server received in this round to what the devices must catch up on."""
    memory["received"] = float(memory.get("received", 0)) + number_count
