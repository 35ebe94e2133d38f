"""The MOAA paper's schemes and related ones, on the single-antenna aligned uplink."""

from typing import Unpack

from floa_flower.radio import AlignedUplink, Analog, Encoder, Linear, Link, LinkSettings, MajorityVote, Scheme
from floa_flower.radio.aligned.alignment import CentredAlignment, EqualVotes, ImperfectAlignment, PerfectAlignment
from floa_flower.radio.aligned.full_power import FullPower
from floa_flower.radio.aligned.power import PeakInversion, PowerRule, TruncatedInversion
from floa_flower.radio.encoders.signs import MagnitudeScaledSigns, RotatedSigns
from floa_flower.schemes.components import resolve_component, wrap_recipe


@wrap_recipe
def paa(
    *,
    cutoff: float = TruncatedInversion.cutoff,
    zeros: str = MagnitudeScaledSigns.zeros,
    divide_by: str = AlignedUplink.divide_by,
    entries_per_symbol: int = AlignedUplink.entries_per_symbol,
    power_rule: PowerRule | None = None,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build MO quantization with perfect amplitude alignment (PAA): scaled signs, received at one amplitude.

    Args:
        cutoff: A device does not transmit where its power gain is below this times its mean gain.
        zeros: The sign of an exact zero: "coin" for a seeded random sign, or "positive".
        divide_by: "all" divides the sum by all devices. "transmitters" averages over those that transmitted.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        power_rule: Replaces the default `TruncatedInversion(cutoff)`.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    rule = resolve_component(power_rule, TruncatedInversion(), cutoff=cutoff)
    uplink = AlignedUplink(PerfectAlignment(), rule, Linear(), divide_by, entries_per_symbol, link=Link.of(**link))
    return Scheme(resolve_component(encoder, MagnitudeScaledSigns(), zeros=zeros), uplink)


@wrap_recipe
def iaa(
    *,
    cutoff: float = TruncatedInversion.cutoff,
    zeros: str = MagnitudeScaledSigns.zeros,
    divide_by: str = AlignedUplink.divide_by,
    entries_per_symbol: int = AlignedUplink.entries_per_symbol,
    power_rule: PowerRule | None = None,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build MO quantization with imperfect amplitude alignment (IAA): every device uses its full power.

    Args:
        cutoff: A device does not transmit where its power gain is below this times its mean gain.
        zeros: The sign of an exact zero: "coin" for a seeded random sign, or "positive".
        divide_by: "all" divides the sum by all devices. "transmitters" averages over those that transmitted.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        power_rule: Replaces the default `TruncatedInversion(cutoff)`.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    rule = resolve_component(power_rule, TruncatedInversion(), cutoff=cutoff)
    uplink = AlignedUplink(ImperfectAlignment(), rule, Linear(), divide_by, entries_per_symbol, link=Link.of(**link))
    return Scheme(resolve_component(encoder, MagnitudeScaledSigns(), zeros=zeros), uplink)


@wrap_recipe
def baa(
    *,
    cutoff: float = TruncatedInversion.cutoff,
    keep_limit: bool = CentredAlignment.keep_limit,
    divide_by: str = "transmitters",
    entries_per_symbol: int = AlignedUplink.entries_per_symbol,
    power_rule: PowerRule | None = None,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build broadband analog aggregation (BAA): normalized updates at full precision.

    Args:
        cutoff: A device does not transmit where its power gain is below this times its mean gain.
        keep_limit: If False, the power limit applies only to the mean over the devices.
        divide_by: "all" divides the sum by all devices. "transmitters" averages over those that transmitted.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        power_rule: Replaces the default `TruncatedInversion(cutoff)`.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    alignment, rule = CentredAlignment(keep_limit), resolve_component(power_rule, TruncatedInversion(), cutoff=cutoff)
    uplink = AlignedUplink(alignment, rule, Linear(), divide_by, entries_per_symbol, link=Link.of(**link))
    return Scheme(encoder or Analog(), uplink)


@wrap_recipe
def obda(
    *,
    cutoff: float = TruncatedInversion.cutoff,
    step: float = MajorityVote.step,
    zeros: str = MagnitudeScaledSigns.zeros,
    entries_per_symbol: int = AlignedUplink.entries_per_symbol,
    power_rule: PowerRule | None = None,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build one-bit broadband digital aggregation (OBDA): a coherent majority vote on each entry's sign.

    Args:
        cutoff: A device does not transmit where its power gain is below this times its mean gain.
        step: The magnitude of every entry of the estimate.
        zeros: The sign of an exact zero: "coin" for a seeded random sign, or "positive".
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        power_rule: Replaces the default `TruncatedInversion(cutoff)`.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    rule = resolve_component(power_rule, TruncatedInversion(), cutoff=cutoff)
    uplink = AlignedUplink(EqualVotes(), rule, MajorityVote(step), "all", entries_per_symbol, link=Link.of(**link))
    return Scheme(resolve_component(encoder, MagnitudeScaledSigns(), zeros=zeros), uplink)


@wrap_recipe
def rotated(
    *,
    cutoff: float = TruncatedInversion.cutoff,
    divide_by: str = "transmitters",
    entries_per_symbol: int = AlignedUplink.entries_per_symbol,
    power_rule: PowerRule | None = None,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build PAA on the unbiased signs of a random rotation of the update.

    Args:
        cutoff: A device does not transmit where its power gain is below this times its mean gain.
        divide_by: "all" divides the sum by all devices. "transmitters" averages over those that transmitted.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        power_rule: Replaces the default `TruncatedInversion(cutoff)`.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    rule = resolve_component(power_rule, TruncatedInversion(), cutoff=cutoff)
    uplink = AlignedUplink(PerfectAlignment(), rule, Linear(), divide_by, entries_per_symbol, link=Link.of(**link))
    return Scheme(encoder or RotatedSigns(), uplink)


@wrap_recipe
def cotaf(
    *,
    cutoff: float = PeakInversion.cutoff,
    adaptive: bool = PeakInversion.adaptive,
    entries_per_symbol: int = AlignedUplink.entries_per_symbol,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build COTAF: analog updates at a common gain that meets the power limit in every round.

    Args:
        cutoff: A device does not transmit where its power gain is below this times its mean gain.
        adaptive: If True, the gain grows as the updates shrink. If False, it never exceeds that of the first round.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    rule = PeakInversion(cutoff, adaptive)
    uplink = AlignedUplink(PerfectAlignment(), rule, Linear(), "transmitters", entries_per_symbol, link=Link.of(**link))
    return Scheme(encoder or Analog(), uplink)


@wrap_recipe
def bev(
    *,
    keep_limit: bool = CentredAlignment.keep_limit,
    entries_per_symbol: int = AlignedUplink.entries_per_symbol,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build best-effort voting (BEV-SGD): standardized updates at full power, with only the phase of a fade cancelled.

    Args:
        keep_limit: If False, the power limit applies only to the mean over the devices, as in the paper.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    alignment = CentredAlignment(keep_limit)
    uplink = AlignedUplink(alignment, FullPower(), Linear(), "transmitters", entries_per_symbol, link=Link.of(**link))
    return Scheme(encoder or Analog(), uplink)
