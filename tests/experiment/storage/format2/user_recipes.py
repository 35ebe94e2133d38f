"""The user's recipes that the runs in this directory name."""

from floa_flower import schemes


def build_coarse_a_dsgd(**link):
    return schemes.a_dsgd(ratio=4, iterations=5, cutoff=0.8, **link)
