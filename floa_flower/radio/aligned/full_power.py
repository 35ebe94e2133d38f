"""The power rule of BEV-SGD (Fan et al., 2022)."""

from dataclasses import dataclass

import numpy as np

from floa_flower.radio.aligned.power import Allocation, Demand, PowerRule


@dataclass(frozen=True)
class FullPower(PowerRule):
    """Devices cancel only the phase of their fades, so that an attacker has no power in reserve.

    All scale their signals by the factor that takes the mean signal to the power limit. A device whose signal is
    stronger scales it to the limit instead, unless the alignment pools power. The server divides by the mean received
    amplitude, so each device's weight in the estimate is proportional to its amplitude.
    """

    def allocate(self, demand: Demand) -> Allocation:
        """Cancel the phases, and return the mean received amplitude of each subcarrier."""
        powers = np.maximum(demand.signal_powers.mean(), demand.signal_powers * (not demand.alignment.pools_power))
        phases = np.exp(-1j * np.angle(demand.gains)) * (demand.gains != 0)
        precoders = np.sqrt(demand.power_mw / powers)[:, None] * phases
        return Allocation(precoders, np.abs(demand.gains * precoders).mean(axis=0))
