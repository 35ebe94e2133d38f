"""The colour, marker and dashes of each series. Those of a scheme depend on its name, and not on the figure."""

from collections.abc import Iterable
from typing import Any
from zlib import crc32

type LineStyle = dict[str, Any]
IDEAL = "ideal"
# Okabe and Ito's palette, extended from Tol's. Both are designed for colour-blind readers.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    *("#882255", "#332288", "#999933", "#777777", "#8C510A", "#44AA99"),
)
_MARKERS = "os^vD<>p*hdx+"
_FILLED_MARKERS = "os^vD<>pPX*"
_DASH_LENGTHS = ((5, 2), (1, 1.3), (5, 1.5, 1, 1.5), (2.5, 2.5), (6, 1.5, 1, 1.5, 1, 1.5), (9, 3))
DASHES = ("-", *((0, lengths) for lengths in _DASH_LENGTHS))
# Append new schemes, since a scheme's index determines its style.
_BUILT_IN_SCHEMES = (
    *("paa", "baa", "obda", "cotaf", "rotated", "iaa", "sketched", "a_dsgd", "digital", "beamforming", "blind"),
    *("fsk_vote", "sca", "joint_lmmse", "aligned_ml", "aligned_sample", "unequalized_ml", "synchronous"),
    *("bev", "low_rank", "ris", "hierarchical"),
)


def get_scheme_styles(names: Iterable[str]) -> dict[str, LineStyle]:
    """Return the style of each scheme or app's label.

    A name that is not built in gets a filled marker and a colour from its checksum. If two of `names` would share
    both, the later in alphabetical order gets the next unused style.
    """
    styles: dict[str, LineStyle] = {}
    used_indices: set[int] = set()
    style_count = len(COLOURS) * len(_FILLED_MARKERS)  # The lengths are coprime, so each index is a distinct pair.
    for name in sorted(set(names)):
        if name == IDEAL:
            styles[name] = {"color": "#000000", "marker": "none", "linestyle": DASHES[1]}
        elif name in _BUILT_IN_SCHEMES:
            styles[name] = _build_style(_BUILT_IN_SCHEMES.index(name), _MARKERS)
        else:
            index = crc32(name.encode()) % style_count
            while index in used_indices and len(used_indices) < style_count:
                index = (index + 1) % style_count
            used_indices.add(index)
            style = _build_style(index, _FILLED_MARKERS)
            styles[name] = style | {"markerfacecolor": style["color"]}
    return styles


def vary_style(style: LineStyle, index: int, varies_colour: bool) -> LineStyle:
    """Return the style of a scheme's series number `index`. The colour also changes once the dashes repeat."""
    style = style | {"linestyle": DASHES[index % len(DASHES)]}
    if (offset := index if varies_colour else index // len(DASHES)) and style["color"] in COLOURS:
        style["color"] = COLOURS[(COLOURS.index(style["color"]) + offset) % len(COLOURS)]
    return style | ({"markerfacecolor": style["color"]} if "markerfacecolor" in style else {})


def _build_style(index: int, markers: str) -> LineStyle:
    colour, marker = COLOURS[index % len(COLOURS)], markers[index % len(markers)]
    return {"color": colour, "marker": marker, "linestyle": DASHES[index % len(DASHES)]}
