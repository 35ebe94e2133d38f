"""Schemes without a coherent sum: the ideal benchmark, the digital uplink and the non-coherent vote."""

from typing import Unpack

from floa_flower.radio import Analog, Encoder, IdealUplink, Levels, Link, LinkSettings, MajorityVote, Scheme
from floa_flower.radio.encoders.signs import MagnitudeScaledSigns
from floa_flower.radio.noncoherent import FskUplink
from floa_flower.radio.orthogonal import OrthogonalUplink
from floa_flower.schemes.components import resolve_component, wrap_recipe


@wrap_recipe
def ideal(*, encoder: Encoder | None = None, **link: Unpack[LinkSettings]) -> Scheme:
    """Build the exact weighted mean. It validates the link settings and ignores them, so any sweep can include it.

    Args:
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    Link.of(**link)
    return Scheme(encoder or Analog(), IdealUplink())


@wrap_recipe
def digital(
    *,
    levels: int = Levels.levels,
    access: str = OrthogonalUplink.access,
    cutoff: float = OrthogonalUplink.cutoff,
    bit_error_rate: float | None = OrthogonalUplink.bit_error_rate,
    entropy_code: bool = OrthogonalUplink.entropy_code,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build QSGD on an orthogonal digital uplink.

    Args:
        levels: The number of positive quantization levels.
        access: "tdma" or "ofdma".
        cutoff: A device does not transmit where its power gain is below this times its mean gain.
        bit_error_rate: If set, the rate includes the SNR gap of QAM at this bit error rate.
        entropy_code: Whether payloads are compressed with an adaptive arithmetic code.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    uplink = OrthogonalUplink(access, cutoff, bit_error_rate, entropy_code, link=Link.of(**link))
    return Scheme(resolve_component(encoder, Levels(), levels=levels), uplink)


@wrap_recipe
def fsk_vote(
    *,
    step: float = 1e-3,
    antennas: int = FskUplink.antennas,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build a non-coherent majority vote, which compares the energy on two tones per entry.

    Args:
        step: The magnitude of every entry of the estimate.
        antennas: The number of receive antennas.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    return Scheme(encoder or MagnitudeScaledSigns(), FskUplink(MajorityVote(step), antennas, link=Link.of(**link)))
