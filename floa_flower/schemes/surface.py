"""Schemes for a link with a reconfigurable surface."""

from typing import Unpack

from floa_flower.radio import (
    AlignedUplink,
    Analog,
    Encoder,
    Linear,
    Link,
    LinkSettings,
    Scheme,
    Surface,
    SurfaceBeamforming,
)
from floa_flower.radio.aligned.alignment import StandardizedAlignment
from floa_flower.schemes.components import wrap_recipe


@wrap_recipe
def ris(
    *,
    elements: int = Surface.elements,
    antennas: int = SurfaceBeamforming.antennas,
    phase_bits: int | None = Surface.phase_bits,
    x_m: float = Surface.x_m,
    y_m: float = Surface.y_m,
    carrier_hz: float = Surface.carrier_hz,
    entries_per_symbol: int = AlignedUplink.entries_per_symbol,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build beamforming through a reconfigurable surface, designed jointly with the combiner and the selection.

    Args:
        elements: The number of elements, up to 4,096. 0 is beamforming without a surface, under the same objective.
        antennas: The number of receive antennas.
        phase_bits: The bits of each element's phase, from 1 to 16. None allows any phase.
        x_m: The surface's first coordinate, in metres. The server is at (0, 0).
        y_m: Its second coordinate, in metres.
        carrier_hz: The carrier frequency, which sets the area of an element.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    rule = SurfaceBeamforming(Surface(elements, phase_bits, x_m, y_m, carrier_hz), antennas)
    uplink = AlignedUplink(
        StandardizedAlignment(), rule, Linear(), "transmitters", entries_per_symbol, link=Link.of(**link)
    )
    return Scheme(encoder or Analog(), uplink)
