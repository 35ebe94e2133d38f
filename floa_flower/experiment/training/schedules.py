"""Schedules, which return the factor on the local learning rate in a round. The first round is 1."""

import math

from floa_flower.validation import require_count, require_number


def constant(round: int) -> float:
    """Return 1."""
    return 1.0


def cosine(round: int, rounds: int, final: float) -> float:
    """Decay along half a cosine period, which would reach `final` in round `rounds` + 1."""
    require_count("rounds", rounds)
    require_number("final", final, at_least=0, at_most=1)
    return final + (1 - final) * (1 + math.cos(math.pi * min(round - 1, rounds) / rounds)) / 2


def step(round: int, every: int, factor: float) -> float:
    """Multiply by `factor` after each `every` rounds."""
    require_count("every", every)
    require_number("factor", factor, above=0, at_most=1)
    return factor ** ((round - 1) // every)


def inverse(round: int, half_life: float) -> float:
    """Decay as 1 / t, as convergence proofs assume. The factor is 0.5 after `half_life` rounds."""
    require_number("half_life", half_life, above=0)
    return half_life / (half_life + round - 1)
