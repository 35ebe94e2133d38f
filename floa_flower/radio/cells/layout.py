"""The positions of several stations in a path loss model's ring, and the devices' gains to them."""

import math
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.channel import PathLoss
from floa_flower.radio.randomness import Round


@dataclass(frozen=True)
class CellularPathLoss(PathLoss):
    """The path loss from each device to the nearest of `cells` stations.

    A link with this model describes each device's own station to everything that reads the link: side information,
    blocking, device selection and the downlink. The positions and the shadowing are those of the plain `PathLoss`.
    """

    cells: int = 1

    def __repr__(self) -> str:
        # `Scheme.conditions` compares links by this text, and the stations belong to the scheme.
        return repr(PathLoss(**_get_plain_settings(self)))

    @classmethod
    def from_path_loss(cls, path_loss: PathLoss, cells: int) -> CellularPathLoss:
        """Divide the ring of `path_loss` into `cells`. Raise ValueError for a subclass, whose methods would be lost."""
        if type(path_loss) not in (PathLoss, cls):
            raise ValueError(f"cells={cells} requires a plain PathLoss, got path_loss={path_loss}")
        return cls(**_get_plain_settings(path_loss), cells=cells)

    def compute_station_positions(self) -> NDArray[np.complex128]:
        """Return the (cells,) centroids, in metres, of sectors of equal area in one or more concentric rings."""
        ring_count = max(1, round(math.sqrt(self.cells / math.pi)))  # The sectors are then about as deep as wide.
        totals = np.round(self.cells * np.linspace(0, 1, ring_count + 1) ** 2).astype(int)
        radii = np.sqrt(self.nearest_m**2 + totals / self.cells * (self.farthest_m**2 - self.nearest_m**2))
        positions = []
        for count, inner, outer in zip(np.diff(totals), radii[:-1], radii[1:], strict=True):
            radius = 2 / 3 * (inner + outer**2 / (inner + outer)) * np.sinc(1 / count)
            positions.append(radius * np.exp(2j * np.pi * (np.arange(count) + 0.5) / count))
        return np.concatenate(positions)

    def draw_station_distances(self, round: Round) -> NDArray[np.float64]:
        """Return the (devices, cells) distances to the stations, in metres."""
        positions = PathLoss(**_get_plain_settings(self)).draw_positions(round)
        return np.abs(positions[:, None] - self.compute_station_positions())

    def draw_distances(self, round: Round) -> NDArray[np.float64]:
        """Return the (devices,) distances to the nearest station in metres, raised to at least `nearest_m`."""
        return np.maximum(self.draw_station_distances(round).min(axis=1), self.nearest_m)


def _get_plain_settings(path_loss: PathLoss) -> dict[str, float]:
    return {spec.name: getattr(path_loss, spec.name) for spec in fields(PathLoss)}
