"""`Surface`: the position and the elements of a reconfigurable surface, and the paths that it adds to a channel."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.channel import Channel, Fades
from floa_flower.radio.channel.path_loss import LIGHT_M_PER_S
from floa_flower.radio.randomness import Round
from floa_flower.validation import require_count, require_number

MAX_ELEMENTS, _MAX_PHASE_BITS, _MAX_GAINS = 4096, 16, 2**24


@dataclass(frozen=True)
class Surface:
    """A square of passive elements, half a wavelength apart, with a free-space path to the server at (0, 0).

    Args:
        elements: The number of elements, from 0 to 4,096.
        phase_bits: The bits of each element's phase, from 1 to 16. None allows any phase.
        x_m: The surface's first coordinate, in metres.
        y_m: Its second coordinate, in metres.
        carrier_hz: The carrier frequency, which sets the area of an element.

    Raises:
        ValueError: If an argument is invalid or has no effect, or the surface is nearer to the server than its width.
    """

    elements: int = 128
    phase_bits: int | None = None
    x_m: float = 5.0
    y_m: float = 0.0
    carrier_hz: float = 2e9

    def __post_init__(self) -> None:
        require_count("elements", self.elements, at_least=0, at_most=MAX_ELEMENTS)
        if self.phase_bits is not None:
            require_count("phase_bits", self.phase_bits, at_most=_MAX_PHASE_BITS)
        for name in ("x_m", "y_m"):
            require_number(name, getattr(self, name), at_least=-1e6, at_most=1e6)
        require_number("carrier_hz", self.carrier_hz, at_least=3e7, at_most=1e15)
        for name in ("phase_bits", "x_m", "y_m"):
            if not self.elements and (value := getattr(self, name)) != getattr(Surface, name):
                raise ValueError(f"{name}={value} has no effect: elements=0 is no surface; remove {name}")
        # Any nearer, the far-field gain overstates the power that the surface can collect.
        if abs(self.position) < (width_m := math.sqrt(self.elements) * self._spacing_m):
            raise ValueError(
                f"a surface with elements={self.elements} at carrier_hz={self.carrier_hz:g} is {width_m:.3g} m wide "
                f"and must be at least that far from the server, got x_m={self.x_m} and y_m={self.y_m}; move it away"
            )

    @property
    def position(self) -> complex:
        """The position `x_m + 1j * y_m`."""
        return complex(self.x_m, self.y_m)

    @property
    def _spacing_m(self) -> float:
        return LIGHT_M_PER_S / self.carrier_hz / 2

    def require_fit(self, channel: Channel) -> None:
        """Check that a channel can draw the surface's paths.

        Args:
            channel: The link's channel.

        Raises:
            ValueError: If its fading model cannot.
        """
        if self.elements:
            channel.require_other_paths(f"elements={self.elements}")
            try:
                channel.fading.require_size(antennas=self.elements)
            except ValueError as error:
                raise ValueError(f"each of elements={self.elements} is an antenna to the fading: {error}") from None

    def draw_paths(self, channel: Channel, round: Round, subcarriers: range, antennas: int) -> Fades:
        """Draw the direct path and the path over each element.

        Args:
            channel: The link's channel, which gives the direct path.
            round: The round.
            subcarriers: The indices of the subcarriers.
            antennas: The number of receive antennas.

        Returns:
            (devices, subcarriers, antennas, 1 + elements) gains and estimates, with the direct path first, and the
            direct path's mean gains.

        Raises:
            ValueError: If that is more than 2**24 gains.
        """
        shape = (len(round.device_ids), len(subcarriers), antennas, self.elements)
        if math.prod(shape[:3]) * (1 + self.elements) > _MAX_GAINS:
            raise ValueError(
                f"a design has at most {_MAX_GAINS} direct and reflected paths, got (devices, subcarriers, antennas, "
                f"elements) = {shape}; reduce one of them"
            )
        direct = channel.draw(round, subcarriers, antennas)
        estimates = fades = np.zeros(shape, complex)
        if self.elements:
            elements = Round(round.seed, round.number, np.arange(self.elements))
            incident = channel.draw_path(round, "device to surface", subcarriers, self.elements)
            outgoing = channel.draw_path(elements, "surface to server", subcarriers, antennas)
            amplitudes = np.sqrt(direct.mean_gains * self._compute_relative_gains(channel, round))[:, None, None, None]
            estimates = fades = amplitudes * incident[:, :, None] * outgoing.transpose(1, 2, 0)
            if channel.estimation_error:
                errors = round.complex_normal("surface estimation", range(math.prod(shape[1:]))).reshape(shape)
                estimates = fades + amplitudes * math.sqrt(channel.estimation_error) * errors
            fades = channel.apply_phase_errors(fades.reshape(*shape[:2], -1), round, subcarriers).reshape(shape)
        return Fades(
            np.concatenate([direct.gains[..., None], fades], axis=3),
            np.concatenate([direct.estimates[..., None], estimates], axis=3),
            direct.mean_gains,
        )

    def _compute_relative_gains(self, channel: Channel, round: Round) -> NDArray[np.float64] | float:
        """Return each device's mean power gain over one element, divided by that of its direct path."""
        # An element of area A has the gain 4 pi A / wavelength^2 = pi on each hop. The second hop is in free space.
        element_gain = (self._spacing_m / (2 * abs(self.position))) ** 2
        if not (path_loss := channel.path_loss):
            return element_gain
        positions = path_loss.draw_positions(round)
        return element_gain * path_loss.compute_gain_ratios(np.abs(positions - self.position), np.abs(positions))
