"""The uplink of several cells: each station receives its own devices' sum, and the server adds their results."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.aligned.alignment import Waveforms
from floa_flower.radio.aligned.uplink import AlignedUplink, Precoding
from floa_flower.radio.cells.layout import CellularPathLoss
from floa_flower.radio.channel import Fades, PathLoss
from floa_flower.radio.outcome import Transmission
from floa_flower.radio.randomness import Round
from floa_flower.radio.signals import Signals
from floa_flower.validation import require_choice, require_count

MAX_CELLS = 1024


@dataclass(frozen=True, kw_only=True)
class HierarchicalUplink(AlignedUplink):
    """An aligned uplink on which each device inverts its gain to the nearest of several single-antenna stations.

    The power rule serves each cell separately. The stations divide by their amplitudes, and forward the results to the
    server without error or cost. With more than one cell, the path loss of `link` is replaced by that to each device's
    own station.

    Args:
        alignment: Scales the signals of all devices relative to each other.
        power_rule: Chooses the precoders in each cell. It must use one antenna.
        detector: Converts the received mean to the estimate.
        divide_by: "all" divides by all devices. "transmitters" averages over those that transmitted.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        link: The power limit, each station's noise, and the channel.
        cells: The number of stations, from 1 to 1,024.
        band: "shared" lets all cells transmit at once, and interfere. "separate" gives each its own symbols.

    Raises:
        ValueError: If an argument is invalid, or the components are incompatible.
    """

    cells: int = 4
    band: str = "shared"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("cells", self.cells, at_most=MAX_CELLS)
        require_choice("band", self.band, ("shared", "separate"))
        channel, rule = self.link.channel, self.power_rule
        if self.cells > 1:
            channel.require_other_paths(f"cells={self.cells}")
        if channel.path_loss and (self.cells > 1 or isinstance(channel.path_loss, CellularPathLoss)):
            channel = replace(channel, path_loss=CellularPathLoss.from_path_loss(channel.path_loss, self.cells))
            object.__setattr__(self, "link", replace(self.link, channel=channel))
        if (rule.receive_antennas, rule.pilots_per_subcarrier, rule.has_joint_pilots) != (1, 1, False):
            raise ValueError(
                f"cells={self.cells} cannot combine with power_rule={rule}: a station has one antenna, no surface, and "
                "a pilot from each device; use a rule such as TruncatedInversion"
            )

    def transmit(self, signals: Signals, weights: NDArray, round: Round) -> Transmission:
        """Transmit as `AlignedUplink` does. On separate bands, each cell that has a device takes its own symbols."""
        transmission = super().transmit(signals, weights, round)
        if self.band == "shared":
            return transmission
        cell_count, symbols = len(np.unique(self._assign_devices(round)[0])), self.link.count_symbols(transmission)[0]
        return replace(transmission, symbols=cell_count * symbols, device_symbols=np.full(len(signals), symbols))

    def _assign_devices(self, round: Round) -> tuple[NDArray, NDArray]:
        """Return each device's cell, and its (devices, cells) mean power gains relative to that to its own station."""
        layout = CellularPathLoss.from_path_loss(self.link.channel.path_loss or PathLoss(), self.cells)
        distances = layout.draw_station_distances(round)
        return distances.argmin(axis=1), layout.compute_gain_ratios(distances, distances.min(axis=1, keepdims=True))

    def _allocate_power(
        self, fades: Fades, waveforms: Waveforms, weights: NDArray, senders: NDArray, symbols: int, round: Round
    ) -> Precoding:
        """Return the one precoding that is equivalent to the sum of the stations' results."""
        channel, subcarriers = self.link.channel, range(fades.gains.shape[1])
        device_cells, relative_gains = self._assign_devices(round)
        precoders, gains = np.zeros((2, *fades.gains.shape[:2]), complex)
        noise_gains = np.zeros(len(subcarriers))
        for cell in np.unique(device_cells[senders]):
            members = device_cells == cell
            with _select_cell_memory(round, cell) as cell_round:
                cell_precoding = super()._allocate_power(
                    fades, waveforms, weights, senders & members, symbols, cell_round
                )
            station_gains = cell_precoding.gains * members[:, None]
            if self.band == "shared" and not members.all():
                leakage = channel.draw_path(round, f"device to station {cell}", subcarriers)
                amplitudes = np.sqrt(fades.mean_gains * relative_gains[:, cell]) * ~members
                station_gains += amplitudes[:, None] * channel.apply_phase_errors(leakage, round, subcarriers)[..., 0]
            # A station forwards nothing on a subcarrier where its devices send no signal.
            scales = cell_precoding.precoders[waveforms.assumed_powers > 0].any(axis=0) / cell_precoding.amplitudes
            precoders += cell_precoding.precoders
            gains += station_gains * scales
            noise_gains += scales**2
        amplitudes = np.where(noise_gains > 0, noise_gains, 1) ** -0.5
        return Precoding(precoders, gains * amplitudes, amplitudes, np.abs(fades.gains[..., 0]) ** 2)


@contextmanager
def _select_cell_memory(round: Round, cell: int) -> Iterator[Round]:
    """Yield the round with the power rule's memory for one cell, and then store that memory under the cell's prefix."""
    stored, prefix = round.select_namespace("power_rule").memory, f"cell {cell}/"
    memory = {key.removeprefix(prefix): stored.pop(key) for key in list(stored) if key.startswith(prefix)}
    yield replace(round, namespaces=round.namespaces | {"power_rule": memory})
    stored.update({prefix + key: value for key, value in memory.items()})
