import numpy as np
import pytest
from scipy.optimize import minimize

from floa_flower import schemes
from floa_flower.radio import Interleaved
from floa_flower.radio.misaligned import MmseDesign
from tests.radio.misaligned import dense


def compute_aligned_error(gains, variances, noise_mw):
    """Return the error of an aligned link at the optimal scale of the combiner."""
    gains = np.abs(gains)
    return variances.sum() - (variances @ gains) ** 2 / (variances @ gains**2 + noise_mw)


@pytest.mark.parametrize("noise_mw", [3, 1000])
def test_the_design_keeps_the_limit_and_is_as_good_as_a_general_optimizers(noise_mw):
    rng = np.random.default_rng(0)
    channels, variances = dense.draw_complex_normal(rng, 8, 3, 4), rng.uniform(0.2, 3, (8, 4))
    design = MmseDesign(2, noise_mw).design(channels, dense.draw_delays(rng, 8, 4), variances, np.full(8, 260))
    assert np.max(variances * np.abs(design.equalizers) ** 2, axis=1) == pytest.approx(2)
    assert np.linalg.norm(design.combiner, axis=1) == pytest.approx(1)
    assert np.abs(np.angle(design.gains(channels))).max() < 1e-9

    def compute_log_error(point, channel, variance):
        combiner = point[:3] + 1j * point[3:6]
        gains = combiner @ channel / np.linalg.norm(combiner) * point[6:] * np.sqrt(2 / variance)
        return np.log(
            compute_aligned_error(gains, variance, noise_mw)
            / (variance.sum() - compute_aligned_error(gains, variance, noise_mw))
        )

    bounds = [(None, None)] * 6 + [(0.01, 1)] * 4
    shortfalls = []
    for channel, variance, gains in zip(channels, variances, design.gains(channels), strict=True):
        best = min(
            minimize(compute_log_error, rng.random(10), (channel, variance), bounds=bounds).fun for _ in range(4)
        )
        actual = compute_aligned_error(gains, variance, noise_mw)
        shortfalls.append(np.log(actual / (variance.sum() - actual)) - best)
    assert np.mean(shortfalls) < 0.02


def test_in_heavy_noise_the_design_lowers_the_error_of_unit_gain_lmmse():
    updates = np.random.default_rng(0).standard_normal((4, 21_840))
    designed, baseline = schemes.joint_lmmse(snr_db=-30), schemes.sca(receiver="lmmse_unit_gain", snr_db=-30)
    assert designed.aggregate(updates).mse < 0.85 * baseline.aggregate(updates).mse


@pytest.mark.parametrize("entries", [1, 2, 3, 5200, 21_840])
def test_interleaving_round_trips(entries):
    updates = np.random.default_rng(0).standard_normal((1, entries))
    np.testing.assert_array_equal(schemes.ideal(encoder=Interleaved()).aggregate(updates).estimate, updates[0])


def test_interleaving_equalizes_the_noise_across_layers():
    updates = np.random.default_rng(0).standard_normal((4, 20_800)) * np.where(np.arange(20_800) < 2080, 30, 1)

    def measure_error_ratio(encoder):
        errors = (schemes.sca(esn0_db=-20, encoder=encoder).aggregate(updates).estimate - updates.mean(axis=0)) ** 2
        return errors[:2080].mean() / errors[3000:10_000].mean()

    assert measure_error_ratio(None) > 100 and measure_error_ratio(Interleaved()) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("scheme", [schemes.sca(), schemes.joint_lmmse(), schemes.aligned_ml(receiver="lmmse")])
def test_cubic_time_components_reject_too_many_devices(scheme):
    with pytest.raises(ValueError, match="at most 1000 devices per round, got 1001"):
        scheme.aggregate(np.ones((1001, 4)))
