"""Recipes: functions that build named schemes from the components in `floa_flower.radio`.

Every recipe accepts the same `LinkSettings`, and an `encoder` that replaces its default. See docs/schemes.md.
"""

from floa_flower.schemes.aligned import baa, bev, cotaf, iaa, obda, paa, rotated
from floa_flower.schemes.antennas import beamforming, blind
from floa_flower.schemes.baselines import digital, fsk_vote, ideal
from floa_flower.schemes.cells import hierarchical
from floa_flower.schemes.compressed import a_dsgd, low_rank, sketched
from floa_flower.schemes.misaligned import aligned_ml, aligned_sample, joint_lmmse, sca, synchronous, unequalized_ml
from floa_flower.schemes.surface import ris

__all__ = [
    "a_dsgd",
    "aligned_ml",
    "aligned_sample",
    "baa",
    "beamforming",
    "bev",
    "blind",
    "cotaf",
    "digital",
    "fsk_vote",
    "hierarchical",
    "iaa",
    "ideal",
    "joint_lmmse",
    "low_rank",
    "obda",
    "paa",
    "ris",
    "rotated",
    "sca",
    "sketched",
    "synchronous",
    "unequalized_ml",
]
