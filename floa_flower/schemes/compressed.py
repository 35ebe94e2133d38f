"""Schemes that send fewer symbols than the model has entries."""

from typing import Unpack

from floa_flower.radio import (
    AlignedUplink,
    Encoder,
    Linear,
    Link,
    LinkSettings,
    LowRank,
    Scheme,
    Sketch,
    SparseProjection,
)
from floa_flower.radio.aligned.alignment import PerfectAlignment, TrackedAlignment
from floa_flower.radio.aligned.power import PowerRule, TruncatedInversion
from floa_flower.schemes.components import resolve_component, wrap_recipe

# A short payload amplifies the error from truncated devices and has SNR to spare, so its cutoff is low.
_LOW_CUTOFF_INVERSION = TruncatedInversion(cutoff=0.1)


@wrap_recipe
def a_dsgd(
    *,
    ratio: float = SparseProjection.ratio,
    density: float = SparseProjection.density,
    iterations: int = SparseProjection.iterations,
    threshold: float | None = SparseProjection.threshold,
    resend: bool = SparseProjection.resend,
    cutoff: float = TruncatedInversion.cutoff,
    entries_per_symbol: int = 2,
    power_rule: PowerRule | None = None,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build A-DSGD for fading channels: projected top-k with error feedback, recovered by AMP.

    Args:
        ratio: The compression ratio. A device sends m = entries / ratio values.
        density: The number of entries that a device keeps, as a fraction of m.
        iterations: The number of iterations of approximate message passing (AMP).
        threshold: AMP's soft threshold, in standard deviations. None selects the minimax threshold.
        resend: Whether a payload that was silenced returns to the residual.
        cutoff: A device does not transmit where its power gain is below this times its mean gain.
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
    uplink = AlignedUplink(PerfectAlignment(), rule, Linear(), "transmitters", entries_per_symbol, link=Link.of(**link))
    settings = {"ratio": ratio, "density": density, "iterations": iterations, "threshold": threshold, "resend": resend}
    return Scheme(resolve_component(encoder, SparseProjection(), **settings), uplink)


@wrap_recipe
def low_rank(
    *,
    rank: int = LowRank.rank,
    cutoff: float = _LOW_CUTOFF_INVERSION.cutoff,
    entries_per_symbol: int = AlignedUplink.entries_per_symbol,
    power_rule: PowerRule | None = None,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build PowerSGD over the air: one low-rank factor of each matrix per round, with error feedback.

    Args:
        rank: The number of vectors in each matrix's basis.
        cutoff: A device does not transmit where its power gain is below this times its mean gain.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        power_rule: Replaces the default `TruncatedInversion(cutoff)`.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    rule = resolve_component(power_rule, _LOW_CUTOFF_INVERSION, cutoff=cutoff)
    uplink = AlignedUplink(PerfectAlignment(), rule, Linear(), "transmitters", entries_per_symbol, link=Link.of(**link))
    return Scheme(resolve_component(encoder, LowRank(), rank=rank), uplink)


@wrap_recipe
def sketched(
    *,
    ratio: float | None = Sketch.ratio,
    signs: bool = Sketch.signs,
    guard: bool = Sketch.guard,
    headroom: float = TrackedAlignment.headroom,
    cutoff: float = _LOW_CUTOFF_INVERSION.cutoff,
    entries_per_symbol: int = AlignedUplink.entries_per_symbol,
    power_rule: PowerRule | None = None,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build a scheme that sends a random subset of the rotated update, with side information only at the start.

    Args:
        ratio: The first round's compression ratio. None means 100, or less if that would keep fewer than 2,000 entries.
        signs: Whether to send scaled signs instead of floats.
        guard: Whether the server lowers the ratio to keep the error within a budget. If False, the ratio is fixed.
        headroom: The clipping level, as a multiple of the devices' mean magnitude.
        cutoff: A device does not transmit where its power gain is below this times its mean gain.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        power_rule: Replaces the default `TruncatedInversion(cutoff)`.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    alignment, rule = TrackedAlignment(headroom), resolve_component(power_rule, _LOW_CUTOFF_INVERSION, cutoff=cutoff)
    uplink = AlignedUplink(alignment, rule, Linear(), "transmitters", entries_per_symbol, link=Link.of(**link))
    return Scheme(resolve_component(encoder, Sketch(), ratio=ratio, signs=signs, guard=guard), uplink)
