"""The exact privacy of Gaussian mechanisms (Balle and Wang, 2018), in terms of mu: sensitivity over deviation.

The squares of mu add up over rounds.
"""

import math
from functools import lru_cache

_MAX_SCORE = 40.0  # The normal distribution is 0 or 1 beyond this, in float64.


def compute_epsilon(mu: float, delta: float) -> float:
    """Solve `delta = Phi(mu/2 - epsilon/mu) - exp(epsilon) Phi(-mu/2 - epsilon/mu)` for the least epsilon >= 0."""
    from scipy.optimize import brentq

    if math.isinf(mu):
        return math.inf
    if _compute_delta(max_score := min(mu / 2, _MAX_SCORE), mu) <= delta:
        return 0.0
    return mu * (mu / 2 - brentq(lambda score: _compute_delta(score, mu) - delta, -_MAX_SCORE, max_score, xtol=1e-14))


@lru_cache(maxsize=1)
def compute_mu(epsilon: float, delta: float) -> float:
    """Invert `compute_epsilon`."""
    from scipy.optimize import brentq

    upper = math.sqrt(2 * epsilon) + 2 * _MAX_SCORE
    return brentq(lambda mu: compute_epsilon(mu, delta) - epsilon, 0, upper, xtol=1e-300, maxiter=1000)


def _compute_delta(score: float, mu: float) -> float:
    """Return delta for `score = mu/2 - epsilon/mu`, in a form that does not overflow for a large epsilon."""
    from scipy.special import erfcx, ndtr

    return float(ndtr(score) - erfcx((mu - score) / math.sqrt(2)) * math.exp(-(score**2) / 2) / 2)
