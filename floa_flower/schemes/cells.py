"""Schemes for several stations."""

from typing import Unpack

from floa_flower.radio import Analog, Encoder, HierarchicalUplink, Linear, Link, LinkSettings, Scheme
from floa_flower.radio.aligned.alignment import CentredAlignment
from floa_flower.radio.aligned.power import PowerRule, TruncatedInversion
from floa_flower.schemes.components import resolve_component, wrap_recipe


@wrap_recipe
def hierarchical(
    *,
    cells: int = HierarchicalUplink.cells,
    band: str = HierarchicalUplink.band,
    cutoff: float = TruncatedInversion.cutoff,
    divide_by: str = "transmitters",
    entries_per_symbol: int = HierarchicalUplink.entries_per_symbol,
    power_rule: PowerRule | None = None,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build BAA in several cells: devices transmit to their nearest station, and the server adds the stations' sums.

    Args:
        cells: The number of stations, from 1 to 1,024.
        band: "shared" lets all cells transmit at once, and interfere. "separate" gives each its own symbols.
        cutoff: A device does not transmit where its power gain is below this times its mean gain.
        divide_by: "all" divides the sum by all devices. "transmitters" averages over those that transmitted.
        entries_per_symbol: 1, or 2 to use the imaginary part too, which halves the airtime.
        power_rule: Replaces the default `TruncatedInversion(cutoff)`, in each cell.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    rule = resolve_component(power_rule, TruncatedInversion(), cutoff=cutoff)
    uplink = HierarchicalUplink(
        CentredAlignment(), rule, Linear(), divide_by, entries_per_symbol, cells=cells, band=band, link=Link.of(**link)
    )
    return Scheme(encoder or Analog(), uplink)
