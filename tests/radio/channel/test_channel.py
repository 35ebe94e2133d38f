from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from scipy import io, stats

from floa_flower import schemes
from floa_flower.radio import Channel, Fading, NoFading, PathLoss, Rayleigh, Replay, Rician, Round

LARGE_ROUND = Round(seed=1, number=5, device_ids=np.arange(200_000))


@pytest.mark.parametrize("k_factor", [0, 4])
def test_fades_follow_the_rice_distribution(k_factor):
    magnitudes = np.abs(Rician(k_factor).draw(LARGE_ROUND, range(1))[:, 0])
    rice = stats.rice(np.sqrt(2 * k_factor), scale=np.sqrt(0.5 / (k_factor + 1)))
    assert stats.kstest(magnitudes, rice.cdf).statistic < 0.004


def test_a_devices_fades_do_not_depend_on_the_other_devices():
    subset = Rayleigh().draw(Round(1, 5, np.array([70, 3])), range(2, 4))
    np.testing.assert_array_equal(subset, Rayleigh().draw(LARGE_ROUND, range(4))[[70, 3], 2:])


@pytest.mark.parametrize(("correlation", "lag"), [(0, 1), (0.9, 1), (0.9, 7), (0.999, 300), (1, 9)])
def test_correlation_falls_geometrically(correlation, lag):
    round = Round(0, 6, np.arange(40_000))
    now, later = (
        Rayleigh(correlation=correlation).draw(sample_round, range(1)) for sample_round in (round, round.at(6 + lag))
    )
    assert np.mean(now * later.conj()) == pytest.approx(correlation**lag, abs=0.02)
    assert np.mean(np.abs(later) ** 2) == pytest.approx(1, abs=0.02)


def test_path_loss_is_uniform_over_the_ring_and_shadowing_is_log_normal():
    distances = 50 * PathLoss(shadowing_db=0).mean_gains(LARGE_ROUND) ** (-1 / 3)
    assert stats.kstest(distances**2, stats.uniform(100, 9900).cdf).statistic < 0.004
    shadowed = PathLoss(exponent=0, shadowing_db=6)
    assert stats.kstest(10 * np.log10(shadowed.mean_gains(LARGE_ROUND)), stats.norm(0, 6).cdf).statistic < 0.004
    np.testing.assert_array_equal(shadowed.mean_gains(LARGE_ROUND), shadowed.mean_gains(LARGE_ROUND.at(9)))


@dataclass(frozen=True)
class Uniform(Fading):
    def draw(self, round, blocks):
        return np.sqrt(2 * round.uniform("fading", blocks)) + 0j


@pytest.mark.parametrize("cutoff", [0.05, 0.5, 1.2])
@pytest.mark.parametrize("error", [0, 0.2])
@pytest.mark.parametrize("fading", [Rayleigh(), Rician(0.5), Rician(300), NoFading(), Uniform()], ids=repr)
def test_inversion_cost_matches_monte_carlo(fading, error, cutoff):
    channel = Channel(fading, estimation_error=error)
    powers = np.abs(channel.draw(LARGE_ROUND, range(1)).estimates) ** 2
    expected = np.mean((powers >= cutoff) / powers)
    assert channel.inversion_cost(cutoff, LARGE_ROUND.device_ids[:2]) == pytest.approx(expected, rel=0.02, abs=1e-3)


def test_replay_gives_the_files_gains_and_refuses_other_sizes(tmp_path):
    gains = np.arange(1, 7).reshape(3, 2) * (1 + 1j)
    np.save(tmp_path / "gains.npy", gains)
    channel = Channel(Replay(tmp_path / "gains.npy"))
    np.testing.assert_allclose(channel.draw(Round(0, 2, np.array([1, 0])), range(1)).gains[:, 0, 0], gains[1, ::-1])
    with pytest.raises(ValueError, match=r"gains\.npy has gains for 2 devices.*5 devices"):
        channel.fading.require_size(rounds=3, devices=5)
    with pytest.raises(ValueError, match="rounds 1 to 3, but round 4"):
        channel.fading.require_size(rounds=4, devices=2)
    with pytest.raises(ValueError, match="none for device 2"):
        channel.draw(Round(0, 1, np.array([2])), range(1))
    with pytest.raises(ValueError, match="cannot combine"):
        Channel(channel.fading, subcarriers=2)


def test_the_line_of_sight_phase_is_independent_per_device_and_antenna_and_fixed_for_a_run():
    channel, round = Channel(Rician(1e6)), Round(0, 1, np.arange(2000))
    now, later = (channel.draw(sample_round, range(1), antennas=2).gains[:, 0] for sample_round in (round, round.at(9)))
    assert abs(now.mean()) < 0.05 and abs(np.mean(now[:, 0] * now[:, 1].conj())) < 0.05
    np.testing.assert_allclose(now, later, atol=0.01)
    assert Channel(Rician(1e6, in_phase=True)).draw(round, range(1)).gains.mean() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("path_loss", "loss_db"),
    [
        (PathLoss.urban(nearest_m=200, farthest_m=200, shadowing_db=0), 128.1 + 37.6 * np.log10(0.2)),
        (PathLoss.carrier(2.4e9, 2, nearest_m=100, farthest_m=100), 80.05),  # Friis.
        (PathLoss.carrier(915e6, 3.76, nearest_m=10, farthest_m=10), 31.68 + 37.6),
    ],
)
def test_path_loss_matches_published_values(path_loss, loss_db):
    assert -10 * np.log10(path_loss.mean_gains(Round(0, 1, np.arange(1)))) == pytest.approx(loss_db, abs=0.01)


@pytest.mark.parametrize("fading", [Rayleigh(), Rician(4), NoFading(), Uniform()], ids=repr)
def test_the_ergodic_rate_matches_monte_carlo(fading):
    snr = np.array([1e-3, 10, 1e5])
    expected = np.log2(1 + snr * np.abs(fading.draw(LARGE_ROUND, range(1))) ** 2).mean(axis=0)
    np.testing.assert_allclose(fading.ergodic_rate(snr, np.arange(3)), expected, rtol=0.01)


@dataclass(frozen=True)
class Surveyed(Fading):
    """Has gains for three devices and two rounds only, and one gain for all blocks."""

    def draw(self, round, blocks):
        return np.array([[1.5, 0.8, 1.0], [0.72, 1.2, 0.9]])[round.number - 1, round.device_ids, None] + 0j


def test_a_custom_fading_is_sampled_only_within_its_size_and_meets_the_power_limit():
    updates = np.random.default_rng(0).standard_normal((3, 50))
    results = [schemes.paa(channel=Channel(Surveyed())).aggregate(updates, round=number) for number in (1, 2)]
    assert all(result.active.all() and result.device_power_mw.max() <= 10 for result in results)


def test_a_phase_error_scales_the_mean_by_its_closed_form():
    fades = Channel(NoFading(), phase_error_rad=0.7).draw(LARGE_ROUND, range(1))
    assert (fades.estimates == 1).all() and fades.gains.mean() == pytest.approx(np.exp(-0.49 / 2), abs=0.005)
    expected = 1.5 + np.exp(-2 * 0.49) / 2 - 2 * np.exp(-0.49 / 2)
    assert np.mean((fades.gains.real - 1) ** 2) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("subcarrier_count", "carrier_index", "expected_index"), [(16, None, 8), (15, None, 7), (16, 0, 0), (16, 15, 15)]
)
def test_timing_offsets_leave_a_sinc_across_the_subcarriers(subcarrier_count, carrier_index, expected_index):
    channel = Channel(NoFading(), subcarriers=subcarrier_count, timing_offset=3, carrier_index=carrier_index)
    gains = channel.draw(LARGE_ROUND, range(subcarrier_count)).gains[..., 0]
    expected = np.sinc(2 * (np.arange(subcarrier_count) - expected_index) * 3 / subcarrier_count)
    np.testing.assert_allclose(gains.mean(axis=0), expected, atol=0.01)
    assert (gains[:, expected_index] == 1).all()
    assert schemes.baa(channel=channel).conditions()["carrier_index"] == expected_index


def test_timing_offset_error_matches_the_closed_form():
    scheme = schemes.baa(channel=Channel(NoFading(), subcarriers=64, timing_offset=0.5), noise_mw=0)
    result = scheme.aggregate(np.tile(np.repeat([1.0, -1.0], 64), (20_000, 1)))
    assert result.nmse == pytest.approx(np.mean((1 - np.sinc(np.arange(-32, 32) / 64)) ** 2), rel=0.05)


def test_carrier_index_is_no_condition_without_a_timing_offset():
    for recipe in (schemes.baa, partial(schemes.aligned_ml, keep_limit=False)):
        assert recipe(channel=Channel(carrier_index=0)).conditions() == recipe().conditions()
        assert "carrier_index" not in recipe().conditions()


def test_invalid_timing_settings_are_refused():
    for carrier_index in (-1, 16, 0.5):
        with pytest.raises(ValueError, match=f"carrier_index.*got {carrier_index}"):
            Channel(subcarriers=16, carrier_index=carrier_index)
    with pytest.raises(ValueError, match="timing_offset=3 requires subcarriers > 1"):
        Channel(timing_offset=3)


GAINS = np.random.default_rng(0).standard_normal((2, 3, 4, 10)).view(complex)  # Rounds, devices, antennas, subcarriers.


@pytest.mark.parametrize(
    ("name", "array", "axes"),
    [
        ("sionna.npy", GAINS.transpose(0, 2, 1, 3)[:, None, :, :, None, None], "rounds,antennas,devices,subcarriers"),
        ("spelled.npy", GAINS[:, :, None], ["rounds", "devices", "_", "antennas", "subcarriers"]),
        ("archive.npz", GAINS.T, "subcarriers antennas devices rounds"),
        ("matlab.mat", GAINS.swapaxes(0, 1), "devices,rounds,antennas,subcarriers"),
    ],
)
def test_gains_are_read_in_any_axis_order(tmp_path, name, array, axes):
    path = tmp_path / name
    {"npy": np.save, "npz": np.savez, "mat": lambda to, h: io.savemat(to, {"H": h})}[name[-3:]](path, array)
    channel = Channel(Replay(path, axes))
    drawn = channel.draw(Round(0, 2, np.array([2, 0])), range(5), antennas=4).gains
    np.testing.assert_allclose(drawn, GAINS[1, [2, 0]].swapaxes(1, 2))
    updates = np.random.default_rng(0).standard_normal((3, 200))
    for scheme in (
        schemes.sca(antennas=4, packet_length=7, noise_mw=0, channel=channel),
        schemes.beamforming(antennas=4, cutoff=0, noise_mw=0, channel=channel),
    ):
        np.testing.assert_allclose(scheme.aggregate(updates).estimate, updates.mean(axis=0), atol=1e-6)


def test_deepmimos_gains_have_no_rounds_and_serve_every_round(tmp_path):
    np.save(tmp_path / "h.npy", GAINS[0][:, None])
    channel = Channel(Replay(tmp_path / "h.npy", "devices,_,antennas,subcarriers"))
    np.testing.assert_allclose(channel.draw(Round(0, 500, np.arange(3)), range(5)).gains[..., 0], GAINS[0, :, 0])


def test_mismatched_gains_are_rejected_with_both_values(tmp_path):
    np.savez(tmp_path / "h.npz", h=GAINS, delays=np.ones(3))
    axes = "rounds,devices,antennas,subcarriers"
    replay = Replay(tmp_path / "h.npz", axes, key="h")
    for build, expected_message in (
        (lambda: Replay(tmp_path / "h.npz", key="h"), r"\['rounds', 'devices'\].*\(2, 3, 4, 5\)"),
        (lambda: Replay(tmp_path / "h.npz", axes), r"\['h', 'delays'\]"),
        (lambda: Replay(tmp_path / "h.npz", "rounds,device"), "did you mean devices"),
        (lambda: schemes.sca(channel=Channel(replay)), "4 antennas, but the receiver has 5"),
        (lambda: Channel(replay, PathLoss()), "add_path_loss=True"),
    ):
        with pytest.raises(ValueError, match=expected_message):
            build()
    assert Channel(Replay(tmp_path / "h.npz", axes, "h", add_path_loss=True), PathLoss()).subcarriers == 5
