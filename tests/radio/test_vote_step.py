from functools import cached_property

import numpy as np
import pytest

from floa_flower import schemes
from floa_flower.radio import (
    AlignedUplink,
    EqualVotes,
    IdealUplink,
    Linear,
    MagnitudeScaledSigns,
    MajorityVote,
    Scheme,
    TruncatedInversion,
)

UPDATES = np.random.default_rng(0).standard_normal((9, 100))


def build_vote_scheme(detector):
    return Scheme(MagnitudeScaledSigns(), AlignedUplink(EqualVotes(), TruncatedInversion(), detector))


@pytest.mark.parametrize("recipe", [schemes.obda, schemes.fsk_vote])
def test_scaling_multiplies_the_estimate_and_changes_nothing_else(recipe):
    scheme = recipe(step=0.5, snr_db=10)
    scaled = scheme.scale_vote_step(0.25)
    assert scaled == recipe(step=0.125, snr_db=10) and scaled.name == scheme.name
    estimate = scheme.aggregate(UPDATES).estimate
    assert (np.abs(estimate) == 0.5).all()
    np.testing.assert_array_equal(scaled.aggregate(UPDATES).estimate, estimate / 4)


def test_scaling_keeps_the_settings_of_a_vote_subclass():
    class AmplifiedVote(MajorityVote):
        def __init__(self, step, gain=1):
            super().__init__(step)
            self.gain = gain

        @cached_property
        def magnitude(self):
            return self.gain * self.step

        def detect(self, received):
            return self.magnitude * np.sign(received)

    scheme = build_vote_scheme(AmplifiedVote(0.5, gain=6))
    assert scheme.aggregate(UPDATES).estimate.max() == 3
    assert scheme.scale_vote_step(0.5).aggregate(UPDATES).estimate.max() == 1.5


@pytest.mark.parametrize("name", sorted(set(schemes.__all__) - {"obda", "fsk_vote"}))
def test_a_scheme_without_a_vote_is_returned_unchanged(name):
    scheme = getattr(schemes, name)()
    assert scheme.scale_vote_step(0.5) is scheme


def test_a_sign_based_component_without_a_majority_vote_is_refused():
    class SignDetector(Linear):
        needs_signs = True

    class SignUplink(IdealUplink):
        needs_signs = True

    with pytest.raises(ValueError, match="SignDetector needs signs"):
        build_vote_scheme(SignDetector()).scale_vote_step(0.5)
    with pytest.raises(ValueError, match="SignUplink needs signs"):
        Scheme(MagnitudeScaledSigns(), SignUplink()).scale_vote_step(0.5)


@pytest.mark.parametrize("factor", [0, -1, np.nan, np.inf, 5e-324])
def test_an_invalid_factor_is_refused(factor):
    with pytest.raises(ValueError, match="factor"):
        schemes.obda().scale_vote_step(factor)
