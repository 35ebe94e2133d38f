"""The standard models against closed forms, and against Sionna's own coefficients."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import j0
from scipy.stats import kstest

from floa_flower.channels import Cdl, Tdl, UrbanMacro, UrbanMicro
from floa_flower.channels.base import compute_response
from floa_flower.channels.sionna_runtime import MODEL_SETTINGS, seed_sionna
from floa_flower.radio import Channel, Link, Round

WAVELENGTH_M = 299_792_458 / 3.5e9


def build_round(device_count, number=1, seed=0):
    return Round(seed, number, np.arange(device_count))


def compute_sionna_response(coefficients, delays, subcarriers, spacing_hz):
    """Return Sionna's (devices, times, subcarriers, antennas) frequency response."""
    from sionna.phy.channel import cir_to_ofdm_channel, subcarrier_frequencies

    frequencies = subcarrier_frequencies(subcarriers, spacing_hz, precision="double", device="cpu")
    return cir_to_ofdm_channel(frequencies, coefficients, delays).numpy()[:, 0, :, 0, 0].transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    "fading",
    [Cdl(profile="B"), Cdl(profile="D"), UrbanMacro(indoor_probability=0.3), UrbanMicro(carrier_hz=28e9)],
    ids=["cdl-b", "cdl-d", "uma", "umi"],
)
def test_the_extracted_rays_give_the_gains_of_an_unmodified_sionna_model(fading, monkeypatch):
    fading, round, antenna_count = replace(fading, speed_m_per_s=8.0), build_round(32, number=0), 3
    with seed_sionna(5) as tr38901:
        rays = fading._generate_rays(tr38901, round)
    with seed_sionna(5) as tr38901:
        array = tr38901.AntennaArray(
            1, antenna_count, "single", "V", "omni", fading.carrier_hz, precision="double", device="cpu"
        )
        array.ant_pos.sub_(array.ant_pos[0].clone())  # Sionna's origin is the array's centre, not its first element.

        def build_settings(tr38901, carrier_hz):
            antenna = tr38901.Antenna("single", "V", "omni", carrier_hz, precision="double", device="cpu")
            return {"carrier_frequency": carrier_hz, "ut_array": antenna, "bs_array": array, "direction": "uplink"}

        monkeypatch.setattr(f"{type(fading).__module__}.build_uplink_settings", build_settings)
        if isinstance(fading, Cdl):
            impulse_response = fading._build_model(tr38901)(32, 3, 10.0)
        else:
            impulse_response = fading._build_model(tr38901, round)(3, 10.0)
        expected = compute_sionna_response(*impulse_response, 16, 240e3)
    if not isinstance(fading, Cdl):
        assert 0 < np.count_nonzero(rays.amplitudes[:, -1, 0]) < 32  # Both LOS and NLOS devices are compared.
    for time_index in range(3):
        paths = rays.compute_paths(round.device_ids, time_index / 10, antenna_count)
        actual = compute_response(*paths, (np.arange(16) - 8) * 240e3)
        np.testing.assert_allclose(actual, expected[:, time_index] / np.sqrt(rays.mean_gains)[:, None, None], atol=1e-8)


@pytest.mark.parametrize(("profile", "antennas"), [("A", 2), ("D", 1)])
def test_tdl_has_the_covariance_of_sionnas_tdl_over_time_subcarriers_and_antennas(profile, antennas):
    fading = Tdl(profile=profile, speed_m_per_s=3, round_interval_s=0.01, subcarrier_spacing_hz=1e6)
    channel, count = Channel(fading, subcarriers=4), 2000
    actual = np.stack([channel.draw(build_round(count, n), range(4), antennas).gains for n in (1, 2)], axis=1)
    with seed_sionna(0) as tr38901:
        model = tr38901.TDL(profile, 100e-9, 3.5e9, min_speed=3.0, num_rx_ant=antennas, **MODEL_SETTINGS)
        expected = compute_sionna_response(*model(count, 2, 100.0), 4, 1e6)
    actual, expected = actual.reshape(count, -1), expected.reshape(count, -1)
    np.testing.assert_allclose(actual.T @ actual.conj() / count, expected.T @ expected.conj() / count, atol=0.1)


@pytest.mark.parametrize("interval_s", [0.005, 0.015, 0.05])
def test_tdl_has_jakes_correlation_in_time(interval_s):
    fading = Tdl(round_interval_s=interval_s)
    first, second = (fading.draw(build_round(3000, number), range(1)) for number in (7, 8))
    assert np.mean(second * first.conj()) == pytest.approx(j0(2 * np.pi * interval_s / WAVELENGTH_M), abs=0.05)


@pytest.mark.parametrize("model", [Tdl, Cdl])
def test_the_frequency_correlation_gives_the_delay_spread(model):
    # For a small frequency difference f, 1 - |correlation|^2 is (2 pi f spread)^2.
    fading = model(profile="C", delay_spread_s=300e-9, subcarrier_spacing_hz=10e3)
    gains = np.vstack([fading.draw(build_round(256, number), range(2)) for number in range(1, 9)])
    spread_s = np.sqrt(1 - abs(np.corrcoef(gains.T)[0, 1]) ** 2) / (2 * np.pi * 10e3)
    assert spread_s == pytest.approx(300e-9, rel=0.06)


@pytest.mark.parametrize("model", [Tdl, Cdl, UrbanMacro])
@pytest.mark.parametrize(("subcarriers", "carrier_index", "expected_index"), [(8, None, 4), (7, None, 3), (8, 1, 1)])
def test_the_carrier_is_the_middle_subcarrier_by_default(model, subcarriers, carrier_index, expected_index):
    channel, round = Channel(model(), subcarriers=subcarriers, carrier_index=carrier_index), build_round(3)
    gains, carrier_gains = channel.draw(round, range(subcarriers)).gains, Channel(model()).draw(round, range(1)).gains
    is_equal = np.isclose(gains, carrier_gains, rtol=1e-12, atol=0).all(axis=(0, 2))
    assert np.flatnonzero(is_equal).tolist() == [expected_index]


@pytest.mark.parametrize(
    "fading", [Tdl(), Tdl(profile="E"), Cdl(), Cdl(profile="D"), UrbanMicro(indoor_probability=0.3)], ids=repr
)
def test_the_mean_gain_inversion_cost_and_ergodic_rate_match_monte_carlo(fading):
    channel, device_ids = Channel(fading), np.arange(32)
    fades = [channel.draw(build_round(32, number), range(1)) for number in range(1, 401)]
    powers = np.hstack([np.abs(item.gains[..., 0]) ** 2 / item.mean_gains[:, None] for item in fades])
    np.testing.assert_allclose(powers.mean(axis=1), 1, atol=0.25)
    assert powers.mean() == pytest.approx(1, abs=0.03)
    costs, rates = np.mean((powers >= 0.5) / powers, axis=1), np.log2(1 + 10 * powers).mean(axis=1)
    expected_cost, expected_rate = channel.inversion_cost(0.5, device_ids), fading.ergodic_rate(np.array([10]), [0])[0]
    if isinstance(fading, UrbanMicro):  # These are bounds, which LOS and NLOS devices approach, respectively.
        assert 0.85 < costs.max() / expected_cost < 1.05
        assert rates.min() == pytest.approx(expected_rate, rel=0.08)
    else:
        assert (costs.mean(), rates.mean()) == pytest.approx((expected_cost, expected_rate), rel=0.03)


@pytest.mark.parametrize("model", [Tdl, Cdl])
def test_line_of_sight_phases_do_not_add_coherently_across_devices(model):
    assert abs(model(profile="D").draw(build_round(256), range(1)).mean()) < 0.2


def test_tdl_antennas_are_uncorrelated_with_a_line_of_sight():
    gains = Tdl(profile="D").draw_antennas(build_round(256), range(1), 2)[:, 0]
    assert abs(np.mean(gains[:, 0] * gains[:, 1].conj())) < 0.2


@pytest.mark.parametrize(
    ("model", "loss_db", "shadowing_db"),
    [  # TR 38.901, table 7.4.1-1, with no line of sight at 3 km and 3.5 GHz.
        (UrbanMacro, 13.54 + 39.08 * np.log10(np.hypot(3000, 23.5)) + 20 * np.log10(3.5), 6),
        (UrbanMicro, 22.4 + 35.3 * np.log10(np.hypot(3000, 8.5)) + 21.3 * np.log10(3.5), 7.82),
    ],
)
def test_the_mean_gains_have_the_standard_path_loss_and_shadowing(model, loss_db, shadowing_db):
    channel = Channel(model(nearest_m=3000, farthest_m=3000, indoor_probability=0))
    losses_db = -10 * np.log10(channel.mean_gains(build_round(384)))
    assert kstest((losses_db - loss_db) / shadowing_db, "norm").pvalue > 0.01
    assert -10 * np.log10(channel.edge_gain) == pytest.approx(loss_db)
    assert Link.of(edge_snr_db=10, channel=channel).snr(np.array(10 ** (-loss_db / 10))) == pytest.approx(10)


def test_indoor_devices_have_the_penetration_loss():
    def compute_median_loss_db(indoor_probability):
        fading = UrbanMicro(nearest_m=3000, farthest_m=3000, indoor_probability=indoor_probability)
        return np.median(-10 * np.log10(Channel(fading).mean_gains(build_round(384))))

    # 20 dB for the wall, 0.5 dB/m over a mean of 12.5 m, and -0.3 dB/m over a mean height of 7.5 m.
    assert compute_median_loss_db(1) - compute_median_loss_db(0) == pytest.approx(20 + 6.25 - 2.25, abs=2)
