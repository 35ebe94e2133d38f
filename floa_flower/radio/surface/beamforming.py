"""The power rule that sets a surface's phases together with the combiners and the device selection."""

from dataclasses import dataclass, field, replace

import numpy as np

from floa_flower.radio.aligned.alignment import Alignment
from floa_flower.radio.aligned.power import Allocation, Demand, PowerRule
from floa_flower.radio.antennas.beamforming import Beamforming, compute_min_gains
from floa_flower.radio.channel import Channel, Fades
from floa_flower.radio.randomness import Round
from floa_flower.radio.surface.design import design_surface
from floa_flower.radio.surface.model import Surface
from floa_flower.validation import require_count, require_instance


@dataclass(frozen=True)
class SurfaceBeamforming(PowerRule):
    """Receive beamforming through a reconfigurable surface (Liu, Yuan and Zhang, 2021).

    The phases, the combiners and the selection minimize the cost of the excluded data plus that of the noise. The
    selected devices invert their combined gains, within the power limit in every round. The metric `ris_objective` is
    the cost on the estimated channel.

    Args:
        surface: The surface.
        antennas: The number of receive antennas.

    Raises:
        ValueError: If an argument is invalid.
    """

    surface: Surface = field(default_factory=Surface)
    antennas: int = Beamforming.antennas

    def __post_init__(self) -> None:
        require_instance("surface", self.surface, Surface)
        require_count("antennas", self.antennas, at_most=4096)

    @property
    def receive_antennas(self) -> int:
        """The value of `antennas`."""
        return self.antennas

    @property
    def pilots_per_subcarrier(self) -> int:
        """One for each unknown at an antenna: the direct path, and the path over each element."""
        return 1 + self.surface.elements

    def require_fit(self, channel: Channel, alignment: Alignment) -> None:
        """Raise ValueError if the channel cannot draw the surface's paths."""
        self.surface.require_fit(channel)

    def draw_fades(self, channel: Channel, round: Round, subcarriers: range) -> Fades:
        """Draw the gain of each path to each antenna, on one axis. A combiner over it includes the surface's phases."""
        fades = self.surface.draw_paths(channel, round, subcarriers, self.antennas)
        shape = (*fades.gains.shape[:2], -1)
        return replace(fades, gains=fades.gains.reshape(shape), estimates=fades.estimates.reshape(shape))

    def allocate(self, demand: Demand) -> Allocation:
        """Design the surface, and invert the selected devices' gains at the highest amplitude that all can reach."""
        devices, subcarriers, path_count = demand.antenna_gains.shape
        if path_count != (expected := self.antennas * (1 + self.surface.elements)):
            raise ValueError(
                f"{self} requires the {expected} paths that its draw_fades returns, got {path_count}; "
                "a component that wraps it must delegate draw_fades"
            )
        paths = demand.antenna_gains.reshape(devices, subcarriers, self.antennas, -1)
        weights = np.ones(devices) if demand.weights is None else demand.weights
        noise = 2 * demand.noise_mw / demand.power_mw  # J has the complex noise, of which `noise_mw` is half.
        design = design_surface(paths, weights / weights.sum(), noise, self.surface.phase_bits)
        demand.metrics["ris_objective"] = float(design.objective)

        combiners = (design.combiners[..., None] * design.reflections.conj()).reshape(subcarriers, -1)
        gains = np.vecdot(combiners, demand.antenna_gains)
        selected = design.selected.T & (gains != 0)
        amplitudes = np.min(np.abs(gains) / compute_min_gains(demand)[:, None], axis=0, where=selected, initial=np.inf)
        return Allocation(np.divide(amplitudes, gains, out=np.zeros_like(gains), where=selected), amplitudes, combiners)
