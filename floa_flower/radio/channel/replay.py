"""Fading that replays measured or ray-traced gains."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.channel.fading import Fading, compute_inversion_cost, compute_mean_rate, compute_quantile_means
from floa_flower.radio.channel.gain_file import expand_layout, parse_axis_names, parse_column_names, read_gains
from floa_flower.radio.randomness import Round
from floa_flower.validation import require_flag


@dataclass(frozen=True)
class Replay(Fading):
    """Amplitude gains from a .npy, .npz, .mat or CSV file.

    Without an axis of rounds, or of devices, all share the gains. A receiver with fewer antennas takes the first ones.

    Args:
        path: the file.
        axes: the array's axes in order, from rounds, devices, antennas, subcarriers and `_` for an unused one; or
            the layout "sionna" or "deepmimo".
        key: the name of the array, in a file that has several.
        add_path_loss: whether the channel may apply a path loss to these gains.
        columns: the header names of a table's device columns, in device order. None selects all but label columns.
        total_subcarriers: DeepMIMO's total number of subcarriers, for `axes="deepmimo"` only. None means 512.
        allow_ambiguous: if True, drop any axes of length 1 and read columns that could be labels as devices. Runs
            stored in formats 1 and 2 resume with it.

    Raises:
        ValueError: If the file is unreadable or ambiguous, or does not match the arguments.
    """

    path: str | Path
    axes: str | Sequence[str] = "rounds,devices"
    key: str | None = None
    add_path_loss: bool = False
    columns: str | Sequence[str] | None = None
    total_subcarriers: int | None = None
    allow_ambiguous: bool = field(default=False, repr=False)
    checksum: int = field(init=False, repr=False, compare=False)  # The CRC-32 of the gains before normalization.
    # (rounds, devices, subcarriers, antennas), each device at a mean power of 1.
    _fades: NDArray[np.complex128] = field(init=False, repr=False, compare=False)
    _mean_gains: NDArray[np.float64] = field(init=False, repr=False, compare=False)
    _powers: NDArray[np.float64] = field(init=False, repr=False, compare=False)
    _costs: dict[tuple[float, float], NDArray] = field(init=False, repr=False, compare=False, default_factory=dict)

    def __post_init__(self) -> None:
        require_flag("add_path_loss", self.add_path_loss)
        object.__setattr__(self, "axes", parse_axis_names(self.axes))
        require_flag("allow_ambiguous", self.allow_ambiguous)
        if self.columns is not None:
            object.__setattr__(self, "columns", parse_column_names(self.columns))
        path = Path(str(self.path)).expanduser()
        gains = read_gains(path, self.axes, self.key, self.columns, self.total_subcarriers, self.allow_ambiguous)
        object.__setattr__(self, "checksum", crc32(gains.data))
        mean_gains = np.mean(np.abs(gains) ** 2, axis=(0, 2, 3))
        gains /= np.sqrt(np.where(mean_gains > 0, mean_gains, 1))[:, None, None]
        object.__setattr__(self, "_mean_gains", mean_gains)
        object.__setattr__(self, "_fades", gains)
        object.__setattr__(self, "_powers", compute_quantile_means(self._compute_magnitudes() ** 2))

    def __repr__(self) -> str:
        # Reports compare channels by repr, so unset optional fields are omitted to match stored results.
        unset_names = {name for name in ("columns", "total_subcarriers") if getattr(self, name) is None}
        names = [spec.name for spec in fields(self) if spec.repr and spec.name not in unset_names]
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def subcarriers(self) -> int:
        """The number of subcarriers in the file."""
        return self._fades.shape[2]

    @property
    def mean_gain_range(self) -> tuple[float, float]:
        """The lowest and highest nonzero mean power gain of a device. Both are 0 if every gain is 0."""
        nonzero_gains = self._mean_gains[self._mean_gains > 0]
        return (float(nonzero_gains.min()), float(nonzero_gains.max())) if nonzero_gains.size else (0.0, 0.0)

    def require_size(self, *, rounds: int = 1, devices: int | None = None, antennas: int = 1) -> None:
        """Raise ValueError if the file has a different number of devices, or too few rounds or antennas."""
        round_count, device_count, _, antenna_count = self._fades.shape
        if "devices" in expand_layout(self.axes) and devices not in (None, device_count):
            raise ValueError(f"{self.path} has gains for {device_count} devices, but there are {devices} devices")
        if "rounds" in expand_layout(self.axes) and not 1 <= rounds <= round_count:
            raise ValueError(f"{self.path} has gains for rounds 1 to {round_count}, but round {rounds} is needed")
        if antennas > antenna_count:
            raise ValueError(f"{self.path} has gains for {antenna_count} antennas, but the receiver has {antennas}")

    def draw(self, round: Round, blocks: range) -> NDArray[np.complex128]:
        """Return the file's normalized (devices, blocks) gains on the first antenna."""
        return self.draw_antennas(round, blocks, 1)[..., 0]

    def draw_antennas(self, round: Round, blocks: range, antennas: int) -> NDArray[np.complex128]:
        """Return the file's normalized gains. Block b uses subcarrier `b % subcarriers`."""
        self.require_size(rounds=round.number, antennas=antennas)
        round_index = round.number - 1 if "rounds" in expand_layout(self.axes) else 0
        gains = self._fades[round_index, self._get_device_indices(round.device_ids)]
        return gains[:, np.array(blocks) % self.subcarriers, :antennas]

    def mean_gains(self, device_ids: NDArray) -> NDArray[np.float64]:
        """Return each device's mean power gain over the whole file."""
        return self._mean_gains[self._get_device_indices(device_ids)]

    def inversion_cost(self, cutoff: float, estimation_error: float, device_ids: NDArray) -> NDArray:
        """Return each device's mean inversion cost over the whole file, on the first antenna."""
        key = (cutoff, estimation_error)
        if key not in self._costs:
            # With an estimation error the cost is smooth in the gain, so quantile means are sufficient.
            magnitudes = np.sqrt(self._powers) if estimation_error else self._compute_magnitudes()
            costs = [compute_inversion_cost(cutoff, row, estimation_error).mean() for row in magnitudes]
            self._costs[key] = np.array(costs)
        return self._costs[key][self._get_device_indices(device_ids)]

    def ergodic_rate(self, snr: NDArray, device_ids: NDArray) -> NDArray[np.float64]:
        """Return each device's mean rate over the whole file, on the first antenna."""
        powers = self._powers[self._get_device_indices(device_ids)]
        return compute_mean_rate(snr, np.where(powers.any(axis=1, keepdims=True), powers, 1))

    def _compute_magnitudes(self) -> NDArray[np.float64]:
        """Return the (devices, rounds * subcarriers) magnitudes on the first antenna."""
        return np.abs(self._fades[..., 0]).swapaxes(0, 1).reshape(len(self._mean_gains), -1)

    def _get_device_indices(self, device_ids: NDArray) -> NDArray:
        if "devices" not in expand_layout(self.axes):
            return np.zeros_like(device_ids)
        if (max_id := device_ids.max()) >= (device_count := len(self._mean_gains)):
            raise ValueError(f"{self.path} has gains for {device_count} devices, and none for device {max_id}")
        return device_ids
