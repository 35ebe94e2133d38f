"""`Channel` combines fading, path loss and imperfect channel state information."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.channel.fading import Fading, Rayleigh, draw_per_antenna
from floa_flower.radio.channel.multipath import MultipathFading
from floa_flower.radio.channel.path_loss import PathLoss
from floa_flower.radio.channel.replay import Replay
from floa_flower.radio.randomness import Round, create_generator
from floa_flower.validation import require_count, require_instance, require_number

_MIN_RELATIVE_GAIN = 0.01  # -20 dB


@dataclass(frozen=True, eq=False)
class Fades:
    """The result of `Channel.draw`.

    Attributes:
        gains: (devices, blocks, antennas) true complex amplitude gains h.
        estimates: The gains as the devices and the server know them, of the same shape.
        mean_gains: (devices,) mean power gains E|h|^2.
    """

    gains: NDArray[np.complex128]
    estimates: NDArray[np.complex128]
    mean_gains: NDArray[np.float64]


@dataclass(frozen=True)
class Channel:
    """A channel with the gains h = sqrt(mean gain) * fade.

    Args:
        fading: The small-scale fading model.
        path_loss: The model of each device's mean gain. None means a gain of 1.
        subcarriers: The number of subcarriers, which fade independently unless `fading` models their correlation.
            Symbol s uses subcarrier `s % subcarriers`. A `Replay` sets it from its file.
        estimation_error: The variance of the complex normal error in each estimated fade.
        phase_error_rad: The standard deviation, in radians, of an unknown normal phase error per device and round.
        timing_offset: The maximum magnitude, in samples, of an unknown uniform delay t per device and round. It rotates
            the phase of subcarrier l by `-2 pi (l - carrier_index) t / subcarriers`.
        carrier_index: The index of the subcarrier at the carrier frequency. None means `subcarriers // 2`.

    Raises:
        ValueError: If an argument is invalid, or the arguments are incompatible.
    """

    fading: Fading = field(default_factory=Rayleigh)
    path_loss: PathLoss | None = None
    subcarriers: int = 1
    estimation_error: float = 0.0
    phase_error_rad: float = 0.0
    timing_offset: float = 0.0
    carrier_index: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_instance("fading", self.fading, Fading)
        if self.path_loss is not None:
            require_instance("path_loss", self.path_loss, PathLoss)
        require_count("subcarriers", self.subcarriers, at_most=2**16)
        for name in ("estimation_error", "phase_error_rad", "timing_offset"):
            require_number(name, getattr(self, name), at_least=0)
        if isinstance(self.fading, Replay):
            self._configure_replay(self.fading)
        if isinstance(self.fading, MultipathFading):
            self.fading.require_subcarriers(self.subcarriers)
        if self.path_loss and self.has_fading_path_loss:
            raise ValueError(
                f"{type(self.fading).__name__} includes a path loss, so it cannot combine with "
                f"path_loss={self.path_loss}; set path_loss=none (None in Python)"
            )
        if self.timing_offset and self.subcarriers == 1:
            raise ValueError(f"timing_offset={self.timing_offset} requires subcarriers > 1, got subcarriers=1")
        if self.carrier_index is not None:
            require_count("carrier_index", self.carrier_index, at_least=0, at_most=self.subcarriers - 1)

    @property
    def resolved_carrier_index(self) -> int:
        """`carrier_index`, or the middle subcarrier if that is None."""
        return int(self.subcarriers // 2 if self.carrier_index is None else self.carrier_index)

    @property
    def edge_gain(self) -> float:
        """The mean power gain at the cell edge.

        It is the path gain at `farthest_m` with no shadowing, times the lowest nonzero device mean gain of a Replay.
        A factor that the channel lacks is 1. A fading model that includes a path loss provides the value itself.
        """
        if self._fading_edge_gain is not None:
            return self._fading_edge_gain
        path_gain = self.path_loss.compute_gain(self.path_loss.farthest_m) if self.path_loss else 1.0
        return path_gain * (self.fading.mean_gain_range[0] if isinstance(self.fading, Replay) else 1.0)

    @property
    def has_absolute_gain(self) -> bool:
        """Whether the gains include a physical attenuation, so that an SNR at a gain of 1 describes no device.

        True if the fading model includes a path loss, if `reference_loss_db` is above 0, or if the highest mean gain
        with no shadowing is below -20 dB.
        """
        if self.has_fading_path_loss or (self.path_loss and self.path_loss.reference_loss_db > 0):
            return True
        path_gain = self.path_loss.compute_gain(self.path_loss.nearest_m) if self.path_loss else 1.0
        replay_gain = self.fading.mean_gain_range[1] if isinstance(self.fading, Replay) else 1.0
        return bool(path_gain * replay_gain < _MIN_RELATIVE_GAIN)

    @property
    def has_fading_path_loss(self) -> bool:
        """Whether the fading model includes a path loss."""
        return self._fading_edge_gain is not None

    @property
    def _fading_edge_gain(self) -> float | None:
        return self.fading.edge_gain if isinstance(self.fading, MultipathFading) else None

    def _configure_replay(self, replay: Replay) -> None:
        if self.subcarriers not in (1, replay.subcarriers):
            raise ValueError(f"subcarriers={self.subcarriers} cannot combine with the {replay.subcarriers} of {replay}")
        object.__setattr__(self, "subcarriers", replay.subcarriers)
        if self.path_loss and not replay.add_path_loss:
            raise ValueError(
                f"the gains in {replay.path} may already include a path loss; "
                "set add_path_loss=True on the Replay to apply path_loss as well"
            )

    def mean_gains(self, round: Round) -> NDArray[np.float64]:
        """Compute the mean gains, which are fixed for a run.

        Args:
            round: The round, which provides the seed and the device ids.

        Returns:
            (devices,) linear power gains.
        """
        path_gains = self.path_loss.mean_gains(round) if self.path_loss else np.ones(len(round.device_ids))
        if isinstance(self.fading, MultipathFading):
            path_gains = path_gains * self.fading.draw_path_gains(round)
        return path_gains * self.fading.mean_gains(round.device_ids)

    def draw(self, round: Round, blocks: range, antennas: int = 1) -> Fades:
        """Draw the true and the estimated gains of one round.

        Args:
            round: The round.
            blocks: The indices of the subcarriers, or of the packets on the misaligned uplink.
            antennas: The number of receive antennas.

        Returns:
            The gains, their estimates and the mean gains.
        """
        estimates = fades = self._draw_fades(round.select_namespace("fading"), blocks, antennas)
        if self.estimation_error:
            draw_errors = partial(round.complex_normal, "estimation")
            errors = draw_per_antenna(draw_errors, len(round.device_ids), blocks, antennas)
            estimates = fades + math.sqrt(self.estimation_error) * errors
        fades = self.apply_phase_errors(fades, round, blocks)
        mean_gains = self.mean_gains(round)
        amplitudes = np.sqrt(mean_gains)[:, None, None]
        return Fades(amplitudes * fades, amplitudes * estimates, mean_gains)

    def draw_path(self, round: Round, name: str, blocks: range, antennas: int = 1) -> NDArray[np.complex128]:
        """Draw the fades of a path that does not end at the devices' receiver, such as one to another station.

        They follow `fading`, independently of `draw`. The path's length gives each device a phase, fixed for the run.

        Args:
            round: The round.
            name: Selects the path. Different names give independent fades.
            blocks: The indices of the subcarriers.
            antennas: The number of antennas at the end of the path.

        Returns:
            (devices, blocks, antennas) true gains with a mean power of 1, without phase errors.

        Raises:
            ValueError: If `fading` stores memory, which it has only for the path to the receiver.
        """
        path = Round(int(create_generator(round.seed, name).integers(2**63)), round.number, round.device_ids)
        fades = self._draw_fades(path, blocks, antennas)
        if path.memory:
            raise ValueError(
                f"fading={self.fading} stores {list(path.memory)} in round.memory, so it cannot also draw the path "
                f"{name!r}; use a fading model that depends only on the seed and the round number"
            )
        return fades * np.exp(2j * np.pi * path.at(0).uniform("path length"))[..., None]

    def require_other_paths(self, setting: str) -> None:
        """Check that `draw_path` and the devices' positions can describe paths to other sites than the server.

        Args:
            setting: The parameter and the value that need those paths, for the error message.

        Raises:
            ValueError: If `fading` is a gain file or includes a path loss.
        """
        if isinstance(self.fading, Replay) or self.has_fading_path_loss:
            raise ValueError(
                f"{setting} cannot combine with {type(self.fading).__name__}, which has gains only for the paths to "
                "one server; use a fading model without a path loss, such as Rayleigh, Rician or Tdl"
            )

    def apply_phase_errors(self, gains: NDArray, round: Round, blocks: range) -> NDArray[np.complex128]:
        """Rotate gains by each device's phase error and timing offset, which are the same on all of its paths.

        Args:
            gains: (devices, blocks, paths) complex gains.
            round: The round.
            blocks: The indices of the subcarriers.

        Returns:
            The rotated gains, of the same shape.
        """
        if not (self.phase_error_rad or self.timing_offset):
            return gains
        return gains * np.exp(1j * self._draw_phase_errors(round, blocks))[..., None]

    def inversion_cost(self, cutoff: float, device_ids: NDArray) -> NDArray | float:
        """Compute `Fading.inversion_cost` at this channel's estimation error.

        Args:
            cutoff: The power gain, relative to the mean gain, below which a device does not transmit.
            device_ids: (devices,) ids.

        Returns:
            (devices,) costs, or one for all devices.
        """
        return self.fading.inversion_cost(cutoff, self.estimation_error, device_ids)

    def _draw_fades(self, round: Round, blocks: range, antennas: int) -> NDArray[np.complex128]:
        if isinstance(self.fading, MultipathFading):
            return self.fading.draw_response(round, self._compute_carrier_offsets(blocks), antennas)
        return self.fading.draw_antennas(round, blocks, antennas)

    def _compute_carrier_offsets(self, blocks: range) -> NDArray[np.int64]:
        return np.array(blocks) % self.subcarriers - self.resolved_carrier_index

    def _draw_phase_errors(self, round: Round, blocks: range) -> NDArray[np.float64]:
        phases = self.phase_error_rad * math.sqrt(2) * round.complex_normal("phase error").real
        delays = self.timing_offset * (2 * round.uniform("timing offset") - 1)
        return phases - 2 * np.pi * delays * self._compute_carrier_offsets(blocks) / self.subcarriers
