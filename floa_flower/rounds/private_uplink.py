"""The aligned uplink under privacy: clipping, power that depends on no device's data, and the account."""

import math
from dataclasses import dataclass, replace
from typing import override

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio import (
    AlignedUplink,
    Alignment,
    Allocation,
    Demand,
    PowerRule,
    Round,
    Signals,
    Transmission,
    Waveforms,
)
from floa_flower.radio.memory import copy_component
from floa_flower.rounds.device_table import read_values, write_values
from floa_flower.rounds.gaussian_account import compute_mu
from floa_flower.rounds.privacy import LOSS_KEY, PLAN_KEY, ChannelNoise
from floa_flower.rounds.wrapped_uplink import WrappedUplink

_MARGIN = 1e-9  # Rounding must not take an epsilon past its target.


@dataclass(frozen=True)
class PrivateUplink(WrappedUplink):
    """Runs `inner` on clipped payloads. The account relies on `noise_mw`, since a jammer knows its own signal."""

    inner: AlignedUplink
    privacy: ChannelNoise
    noise_mw: float

    @override
    def transmit(self, signals: Signals, weights: NDArray, round: Round) -> Transmission:
        symbols = signals.entries / self.inner.entries_per_symbol
        rule = _AccountedRule(self.inner.power_rule, self.privacy, 2 * symbols / self.noise_mw)
        uplink = copy_component(self.inner, alignment=_ClippedAlignment(self.privacy.clip_norm), power_rule=rule)
        return uplink.transmit(signals, weights, round)


@dataclass(frozen=True)
class _ClippedAlignment(Alignment):
    clip_norm: float

    @override
    def waveforms(self, signals: Signals, weights: NDArray, round: Round) -> Waveforms:
        norms = np.abs(signals.scales) * np.sqrt(signals.entries * signals.mean_squares)
        bounds = len(signals) * weights * self.clip_norm
        factors = bounds * signals.scales / np.maximum(norms, self.clip_norm)
        # A device with a zero payload is served like any other, or its absence would reveal that.
        known_powers, sender_mask = bounds**2 / signals.entries, np.ones(len(signals), bool)
        return Waveforms(factors, factors**2 * signals.mean_squares, 0, None, known_powers, sender_mask=sender_mask)


@dataclass(frozen=True)
class _AccountedRule(PowerRule):
    """Lowers the amplitude of `inner` to meet the target. A received power times `loss_per_mw` is mu squared."""

    inner: PowerRule
    privacy: ChannelNoise
    loss_per_mw: float

    @property
    @override
    def receive_antennas(self) -> int:
        return self.inner.receive_antennas

    @override
    def allocate(self, demand: Demand) -> Allocation:
        allocation, privacy = self.inner.allocate(demand), self.privacy
        # The server sees every antenna, and a payload may have all of its norm on the strongest subcarrier.
        gains = demand.channel.draw(demand.round, range(demand.gains.shape[1]), self.receive_antennas).gains
        power_gains = np.max(np.sum(np.abs(gains) ** 2, axis=2) * np.abs(allocation.precoders) ** 2, axis=1)
        losses = self.loss_per_mw * demand.signal_powers * power_gains
        memory = demand.round.select_namespace("privacy").memory
        spent, power_factor = read_values(memory, LOSS_KEY, demand.device_ids, 0.0), 1.0
        if privacy.epsilon:
            assert privacy.rounds  # `plan_rounds` sets it.
            memory[PLAN_KEY] = privacy.rounds
            budget = compute_mu(privacy.epsilon, privacy.delta) ** 2
            if (remainders := (1 - _MARGIN) * budget - spent).min() < _MARGIN * budget:
                raise ValueError(
                    f"epsilon={privacy.epsilon} cannot be met: device {demand.device_ids[spent.argmax()]} has already "
                    "spent it in the rounds that the memory comes from; raise epsilon"
                )
            power_factor = 1 / max(1, np.max(losses / remainders) * (privacy.rounds - demand.round.number + 1))
        write_values(memory, LOSS_KEY, demand.device_ids, spent + power_factor * losses)
        factor = math.sqrt(power_factor)
        return replace(allocation, precoders=factor * allocation.precoders, amplitude=factor * allocation.amplitude)
