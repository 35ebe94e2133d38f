"""Schemes for a server with several antennas."""

from typing import Unpack

from floa_flower.radio import Analog, Beamforming, BlindCombining, Encoder, Linear, Link, LinkSettings, Scheme
from floa_flower.radio.aligned.alignment import PerfectAlignment, StandardizedAlignment
from floa_flower.radio.aligned.uplink import AlignedUplink
from floa_flower.schemes.components import wrap_recipe


@wrap_recipe
def beamforming(
    *,
    antennas: int = Beamforming.antennas,
    cutoff: float = Beamforming.cutoff,
    entries_per_symbol: int = AlignedUplink.entries_per_symbol,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build receive beamforming, with as many devices as one combiner can keep above `cutoff`.

    Args:
        antennas: The number of receive antennas.
        cutoff: The minimum power gain after combining, as a multiple of a device's mean gain.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    alignment, rule = StandardizedAlignment(), Beamforming(antennas, cutoff)
    uplink = AlignedUplink(alignment, rule, Linear(), "transmitters", entries_per_symbol, link=Link.of(**link))
    return Scheme(encoder or Analog(), uplink)


@wrap_recipe
def blind(
    *, antennas: int = BlindCombining.antennas, encoder: Encoder | None = None, **link: Unpack[LinkSettings]
) -> Scheme:
    """Build blind combining: devices know no fades, and the server knows only their sum on each antenna.

    Args:
        antennas: The number of receive antennas.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    uplink = AlignedUplink(PerfectAlignment(), BlindCombining(antennas), entries_per_symbol=2, link=Link.of(**link))
    return Scheme(encoder or Analog(), uplink)
