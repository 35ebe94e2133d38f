from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floa_flower import schemes
from floa_flower.radio import Channel, MagnitudeScaledSigns, PathLoss, Rayleigh, Rician
from tests.radio.misaligned import dense

MISALIGNED = ("sca", "aligned_ml", "aligned_sample", "synchronous", "unequalized_ml")
AS_PRINTED, PAPER = {"keep_limit": False}, {"free_side_information": True, "block_symbols": 14}


def draw_updates(devices, entries):
    return np.random.default_rng(entries).standard_normal((devices, entries)) + 0.3


@given(
    st.sampled_from(MISALIGNED),
    st.integers(1, 6),
    st.integers(1, 90),
    st.integers(1, 20),
    st.sampled_from([1e-12, 1, 1e6]),
)
def test_without_noise_the_estimate_is_the_weighted_mean(name, devices, entries, length, size):
    rows, weights = size * draw_updates(devices, entries), np.arange(1, devices + 1)
    result = getattr(schemes, name)(noise_mw=0, packet_length=length).aggregate(rows, weights)
    np.testing.assert_allclose(result.estimate, weights @ rows / weights.sum(), atol=1e-7 * size)


@pytest.mark.parametrize("receiver", ["ml", "lmmse", "lmmse_unit_gain"])
@pytest.mark.parametrize("max_delay", [0, 1e-7, 1e-5, 0.9])
def test_ties_and_zero_variance_packets_are_recovered(max_delay, receiver):
    rows = draw_updates(4, 101)
    rows[:, np.r_[:10, 51:61]], rows[1], rows[2, np.r_[20:30, 71:81]] = 0.1, 0, 7
    result = schemes.sca(noise_mw=0, max_delay=max_delay, packet_length=10, receiver=receiver).aggregate(rows)
    np.testing.assert_allclose(result.estimate, rows.mean(axis=0), atol=1e-4)
    assert list(result.active) == [True, False, True, True]


def test_the_simulated_error_is_equation_37():
    """Two devices have known delays, so the dense A applies to every packet."""
    result = schemes.aligned_ml(keep_limit=False, noise_mw=0.5, packet_length=6, max_delay=0.7).aggregate(
        draw_updates(2, 240_000)
    )
    expected = 0.5 * dense.compute_error_matrix([0, 0.7], 6).sum() / 12
    assert result.predicted_mse == pytest.approx(expected)
    assert result.mse == pytest.approx(expected, rel=0.015)


@pytest.mark.parametrize(
    "scheme",
    [
        *(
            getattr(schemes, name)(packet_length=20, esn0_db=-20, **printed)
            for name, printed in [("sca", {}), ("aligned_ml", AS_PRINTED), ("aligned_sample", AS_PRINTED)]
        ),
        schemes.aligned_ml(packet_length=20),
        schemes.sca(packet_length=20, receiver="lmmse", esn0_db=5),
        schemes.sca(packet_length=20, receiver="lmmse_unit_gain", esn0_db=-20),
        schemes.sca(packet_length=20, max_delay=0, esn0_db=-20),
        schemes.sca(packet_length=20, esn0_db=20, channel=Channel(estimation_error=0.1)),
        schemes.synchronous(packet_length=20, noise_mw=2),
    ],
)
def test_predicted_error_matches_monte_carlo(scheme):
    result = scheme.aggregate(draw_updates(4, 40_001))
    assert result.mse == pytest.approx(result.predicted_mse, rel=0.04)


def test_noise_follows_equation_28_and_energy_the_packet_variances():
    rows = draw_updates(2, 1040)
    result = schemes.aligned_sample(esn0_db=-10, max_delay=0.75, **AS_PRINTED, **PAPER).aggregate(rows)
    variances = ((rows[:, :520] + 1j * rows[:, 520:]) / 2).reshape(2, 2, 260).var(axis=2)
    assert result.predicted_mse == pytest.approx(10 * variances.mean() / 0.25 / 2)
    assert result.airtime_s == pytest.approx(0.038)
    np.testing.assert_allclose(result.device_energy_j, 1e-3 * variances.mean(axis=1) * 0.038)


def test_unit_gain_lmmse_has_under_a_third_of_mls_error_at_minus_20_db():
    ml, lmmse = (
        schemes.sca(receiver=name, esn0_db=-20).aggregate(draw_updates(4, 21_840)) for name in ("ml", "lmmse_unit_gain")
    )
    assert lmmse.energy_j == ml.energy_j and lmmse.mse < ml.mse / 3


@pytest.mark.parametrize(
    "channel",
    [Channel(), Channel(Rician(5)), Channel(Rayleigh(correlation=0.9), PathLoss()), Channel(estimation_error=0.2)],
)
@pytest.mark.parametrize("name", MISALIGNED)
def test_the_highest_device_power_equals_the_limit(name, channel):
    for seed in range(5):
        result = getattr(schemes, name)(power_mw=3, channel=channel, **PAPER).aggregate(draw_updates(4, 100), seed=seed)
        assert 1e3 * result.device_energy_j.max() / result.airtime_s == pytest.approx(3, rel=1e-9)


def test_one_bit_payloads_are_supported():
    rows, encoder = draw_updates(3, 1001), MagnitudeScaledSigns()
    result = replace(schemes.sca(noise_mw=0, packet_length=7), encoder=encoder).aggregate(rows)
    np.testing.assert_allclose(result.estimate, np.abs(rows).mean(axis=1) @ np.sign(rows) / 3, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"max_delay": 1}, "max_delay"),
        ({"esn0_db": 0, "noise_mw": 1}, "not both"),
        ({"antennas": 0}, "antennas"),
        ({"receiver": "zf"}, "receiver.*'zf'"),
        ({"channel": Channel(subcarriers=4)}, "cannot combine"),
    ],
)
def test_invalid_settings_raise_descriptive_errors(options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        schemes.sca(**options)
