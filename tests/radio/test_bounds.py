import numpy as np
import pytest

from floa_flower import schemes
from floa_flower.radio.bounds import MisalignedBounds, MoaaBounds


def test_moaa_bounds_match_manual_calculations():
    """With exp(-1) = 0.3678794 and E1(1) = 0.2193839, from Abramowitz and Stegun's table 5.1."""
    bounds = MoaaBounds(devices=2, entries=4, gradient_bound=3, magnitude_share=0.5, power_mw=5, noise_mw=8, cutoff=1)
    assert bounds.paa_compression_error() == pytest.approx(8.172271)
    assert bounds.iaa_compression_error() == pytest.approx(10.655457)
    assert bounds.paa_noise_error() == pytest.approx(0.394891)
    assert bounds.iaa_noise_error() == pytest.approx(0.1974455)
    assert bounds.paa_convergence(loss_gap=2, learning_rate=0.5, rounds=10) == pytest.approx(9.367162)
    assert bounds.iaa_convergence(loss_gap=2, learning_rate=0.5, rounds=10) == pytest.approx(11.652903)


def test_lemma_4_is_tight_for_gradients_of_one_magnitude():
    rows = np.sign(np.random.default_rng(0).standard_normal((6, 100_000)))
    noisy, clean = (schemes.paa(noise_mw=noise).aggregate(rows).estimate for noise in (1e-4, 0))
    bound = MoaaBounds(devices=6, entries=100_000, gradient_bound=100_000**0.5).paa_noise_error()
    assert np.sum((noisy - clean) ** 2) == pytest.approx(bound, rel=0.02)


def test_misaligned_bounds_match_manual_calculations():
    bounds = MisalignedBounds(
        convexity=1, smoothness=4, gradient_floor=2, gradient_growth=1, data_share=0.9, noise_mw=0.01
    )
    factor = bounds.error_factor([[2, 1], [1, 2]], [0.5j, 1], length=4)
    assert factor == pytest.approx(0.01 * 3 * 2 / 4 / 0.25 + 0.04)
    gap = 5.0
    for _ in range(7):  # The recursion (45), with Psi = 0.8.
        gap = 0.8 * gap + 0.05
    assert bounds.loss_gap(factor, initial_gap=5, rounds=7) == pytest.approx(gap)
    assert bounds.loss_gap(factor, initial_gap=5, rounds=10_000) == pytest.approx(0.25)  # Corollary 1.
    assert bounds.largest_packet_error(gradient_norm=3) == pytest.approx(506)
