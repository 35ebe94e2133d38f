"""The baseline schemes, tested against closed forms and brute-force searches."""

from collections import Counter

import numpy as np
import pytest
from scipy.special import betainc, exp1

from floa_flower import schemes
from floa_flower.radio import Channel, NoFading, PathLoss, Round, Sketch, SparseProjection
from floa_flower.radio.antennas.beamforming import select_devices
from floa_flower.radio.encoders.sparse import select_largest

UNFADED = Channel(NoFading())


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def draw_rayleigh(*shape, seed=0):
    return draw_normal(*shape, 2, seed=seed) @ [1, 1j] / np.sqrt(2)


def draw_gains(devices, antennas=1, seed=0):
    return Channel().draw(Round(seed, 1, np.arange(devices)), range(1), antennas).gains[:, 0]


def test_cotafs_error_against_the_senders_mean_is_its_closed_form():
    updates = draw_normal(20, 100_000) * np.linspace(0.5, 2, 20)[:, None]
    result = schemes.cotaf(noise_mw=3, cutoff=0.3).aggregate(updates)
    np.testing.assert_array_equal(result.active, np.abs(draw_gains(20)[:, 0]) ** 2 >= 0.3)
    alpha = 10 / np.mean(updates**2, axis=1).max()
    error = np.mean((result.estimate - updates[result.active].mean(axis=0)) ** 2)
    assert error == pytest.approx(3 / (2 * result.active.sum() ** 2 * alpha * 0.3), rel=0.015)
    assert result.device_power_mw.max() <= 10


@pytest.mark.parametrize(("adaptive", "factor"), [(True, 0.01), (False, 1)])
def test_cotafs_noise_shrinks_with_the_updates_only_if_adaptive(adaptive, factor):
    scheme = schemes.cotaf(adaptive=adaptive, channel=UNFADED, snr_db=0)
    first = scheme.aggregate(draw_normal(5, 1000))
    later = scheme.aggregate(0.1 * draw_normal(5, 1000), round=2, memory=first.memory)
    assert later.predicted_mse == pytest.approx(factor * first.predicted_mse)


def test_beamformings_error_is_its_closed_form_at_the_best_combiner():
    updates, weights = draw_normal(4, 100_000) * [[1], [2], [0.5], [1]] + [[3], [0], [-1], [0]], np.array([1, 2, 3, 4])
    result = schemes.beamforming(antennas=2, cutoff=0, noise_mw=2).aggregate(updates, weights)
    combiners = draw_rayleigh(400_000, 2)
    combined = np.abs(combiners.conj() @ draw_gains(4, 2).T) ** 2 / np.sum(
        np.abs(combiners) ** 2, axis=1, keepdims=True
    )
    min_error = 2 * np.max(weights**2 * updates.var(axis=1) / combined, axis=1).min() / (2 * 10 * weights.sum() ** 2)
    assert 0.99 * min_error < result.predicted_mse <= min_error * 1.0001
    assert result.mse == pytest.approx(min_error, rel=0.02) and result.device_power_mw.max() == pytest.approx(10)


def test_beamforming_on_one_antenna_or_for_one_device():
    np.testing.assert_array_equal(
        schemes.beamforming(antennas=1, cutoff=0.4).aggregate(draw_normal(50, 4)).active,
        np.abs(draw_gains(50)[:, 0]) ** 2 >= 0.4,
    )
    update = draw_normal(1, 50)
    result = schemes.beamforming(noise_mw=1).aggregate(update)
    assert result.predicted_mse == pytest.approx(update.var() / (20 * np.sum(np.abs(draw_gains(1, 8)) ** 2)))


def test_beamforming_nearly_always_selects_as_many_as_a_dense_search():
    combiners, shortfalls = draw_rayleigh(50_000, 2, seed=99), []
    combiners /= np.linalg.norm(combiners, axis=1, keepdims=True)
    for fades in draw_rayleigh(40, 10, 2):
        selected, (combiner, *_) = select_devices(fades, 0.8)
        assert (np.abs(fades[selected] @ combiner.conj()) ** 2 >= 0.8 - 1e-9).all()
        shortfalls.append((np.abs(combiners.conj() @ fades.T) ** 2 >= 0.8).sum(axis=1).max() - selected.sum())
    assert max(shortfalls) <= 1 and np.mean(shortfalls) <= 0.1


@pytest.mark.parametrize(
    ("gamma_db", "antennas", "published"), [(2, 5, 0.40), (3, 4, 0.39), (4, 4, 0.64), (2, 7, 0.92)]
)
def test_beamforming_admits_all_20_devices_at_least_as_often_as_published(gamma_db, antennas, published):
    """Figure 5 of Yang et al. (2020). `python -m simulation.baselines --only feasibility` runs all of it."""
    assert (
        np.mean([select_devices(fades, 10 ** (-gamma_db / 10))[0].all() for fades in draw_rayleigh(100, 20, antennas)])
        >= published
    )


@pytest.mark.parametrize("error", [0, 0.5])
def test_blind_combining_is_unbiased_with_the_error_of_its_closed_form(error):
    updates, channel = (
        draw_normal(6, 20_000) + draw_normal(20_000, seed=1),
        Channel(subcarriers=10_000, estimation_error=error),
    )
    result = schemes.blind(antennas=8, noise_mw=20, channel=channel).aggregate(updates)
    powers = 2 * np.mean(updates**2, axis=1)
    per_symbol = (6 + 6 * error) * (powers.sum() + 20 * powers.max() / 10) / (8 * 36)
    assert 2 * result.mse == pytest.approx(per_symbol, rel=0.04)
    assert result.estimate @ updates.mean(axis=0) / np.sum(updates.mean(axis=0) ** 2) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("antennas", "snr_db"), [(1, 0), (1, 60), (3, 0)])
def test_the_fsk_votes_error_rate_matches_its_closed_form(antennas, snr_db):
    votes = np.repeat([[1.0]] * 7 + [[-1.0]] * 3, 30_000, axis=1)
    scheme = schemes.fsk_vote(step=1, antennas=antennas, snr_db=snr_db, channel=Channel(subcarriers=30_000))
    result, noise = scheme.aggregate(votes), 10 ** (-snr_db / 10)
    assert np.mean(result.estimate == -1) == pytest.approx(
        betainc(antennas, antennas, (6 + noise) / (20 + 2 * noise)), abs=0.008
    )
    assert result.symbols == 60_000 and (result.device_power_mw == 10).all()


@pytest.mark.parametrize("impairment", [{"phase_error_rad": 3}, {"timing_offset": 20}])
def test_the_coherent_vote_loses_to_the_fsk_vote_once_phases_are_unknown(impairment):
    updates = draw_normal(40, 4096) + 2 * np.sign(gradient := draw_normal(4096, seed=1))

    def measure_error_rate(recipe, **impairments):
        scheme = recipe(snr_db=10, channel=Channel(subcarriers=64, **impairments))
        return np.mean(
            [np.sign(scheme.aggregate(updates, seed=seed).estimate) != np.sign(gradient) for seed in range(8)]
        )

    assert (
        measure_error_rate(schemes.obda)
        < measure_error_rate(schemes.fsk_vote)
        < measure_error_rate(schemes.obda, **impairment) / 3
    )
    assert measure_error_rate(schemes.fsk_vote, **impairment) == pytest.approx(
        measure_error_rate(schemes.fsk_vote), abs=0.005
    )


def test_tdma_takes_each_devices_bits_at_its_own_rate_and_averages_those_out_of_outage():
    updates, powers = draw_normal(12, 500), np.abs(draw_gains(12)[:, 0]) ** 2
    result = schemes.digital(levels=5, cutoff=0.4, entropy_code=False, snr_db=10, circuit_mw=5).aggregate(updates)
    symbols = (powers >= 0.4) * (32 + 500 * 4) / np.log2(1 + 10 * powers)
    assert 0 < result.active.sum() < 12 and result.symbols == pytest.approx(symbols.sum())
    np.testing.assert_allclose(result.device_energy_j, 0.015 * symbols / 14_000)
    analog = schemes.digital(cutoff=0.4, encoder=schemes.ideal().encoder).aggregate(updates)
    np.testing.assert_allclose(analog.estimate, updates[powers >= 0.4].mean(axis=0))


def count_code_bits(symbols, alphabet):
    counts, bits = Counter(), 0.0
    for position, symbol in enumerate(symbols):
        bits -= np.log2((counts[symbol] + 1) / (position + alphabet))
        counts[symbol] += 1
    return bits


def build_unit_rate_scheme(**settings):
    return schemes.digital(channel=UNFADED, snr_db=0, **settings)


@pytest.mark.parametrize("levels", [1, 7, 127, 1023])
def test_digital_symbols_equal_the_arithmetic_code_length(levels):
    update = draw_normal(1, 3000) ** 3
    result = build_unit_rate_scheme(levels=levels).aggregate(update)
    sent = np.round(result.estimate * levels / np.linalg.norm(update)).astype(int)
    assert result.symbols == pytest.approx(32 + count_code_bits(sent, 2 * levels + 1))
    assert result.symbols < build_unit_rate_scheme(levels=levels, entropy_code=False).aggregate(update).symbols


def test_digital_compresses_zero_floats_and_sends_one_bit_per_sign():
    update = draw_normal(1, 3000) * (np.arange(3000) % 100 == 0)
    sparse = build_unit_rate_scheme(encoder=schemes.ideal().encoder).aggregate(update)
    assert sparse.symbols == pytest.approx(32 + count_code_bits(update[0] != 0, 2) + 30 * 32)
    assert build_unit_rate_scheme(encoder=schemes.paa().encoder).aggregate(update).symbols == pytest.approx(32 + 3000)


def test_ofdma_takes_70_times_the_analog_airtime_in_the_textbook_cell():
    at_100_m, cutoff = PathLoss(3, 100, 100, 1, 0), -np.log(0.9)
    cell = {"power_mw": 100, "noise_mw": 1e-5, "channel": Channel(path_loss=at_100_m, subcarriers=2**16)}
    scheme = schemes.digital(
        access="ofdma", levels=2**15 - 1, cutoff=cutoff, bit_error_rate=1e-3, entropy_code=False, **cell
    )
    result = scheme.aggregate(draw_normal(20, 10_000))
    snr, gap = 20 * 10 / exp1(cutoff), -np.log(5e-3) / 1.5
    assert (
        result.symbols / 10_000
        == pytest.approx(20 * 16 / 0.9 / np.log2(1 + snr / gap), rel=0.005)
        == pytest.approx(70.6, rel=0.005)
    )
    assert result.device_power_mw.mean() == pytest.approx(100, rel=0.01)


def test_total_outage_gives_a_zero_estimate_and_no_cost():
    result = schemes.digital(cutoff=50).aggregate(draw_normal(3, 9))
    assert not result.estimate.any() and (result.symbols, result.energy_j, result.nmse) == (0, 0, 1)


def test_a_dsgd_keeps_exactly_what_it_does_not_send():
    scheme, updates, memory, total = (
        schemes.ideal(encoder=SparseProjection(1, density=0.1)),
        draw_normal(6, 1, 200),
        None,
        0,
    )
    for number, update in enumerate(updates, 1):
        result = scheme.aggregate(update, round=number, memory=memory)
        memory, total = result.memory, total + result.estimate
        assert np.sum(np.abs(result.estimate) > 1e-9) == 20
    unsent = memory.devices[0]["residual"] * (1 - np.unpackbits(memory.devices[0]["sent"], bitorder="little"))
    np.testing.assert_allclose(total + unsent, updates.sum(axis=0)[0], atol=1e-9)
    assert list(select_largest(np.array([1.0, -1, 3, 1]), 2)) == [1, 0, 3, 0]


@pytest.mark.parametrize(("ratio", "limit"), [(10, 0.189), (5, 0.243), (2, 0.386)])
def test_amp_recovers_up_to_the_phase_transition_of_gaussian_matrices(ratio, limit):
    def measure_nmse(density):
        update = draw_normal(1, 40_000) * (np.random.default_rng(1).random(40_000) < density / ratio)
        return schemes.ideal(encoder=SparseProjection(ratio, 1, iterations=150)).aggregate(update).nmse

    assert measure_nmse(0.8 * limit) < 1e-5 and measure_nmse(1.4 * limit) > 5e-3


@pytest.mark.parametrize(("signs", "quantization"), [(False, 0), (True, np.pi / 2 - 1)])
def test_a_sketch_is_unbiased_and_its_error_follows_the_mean_update(signs, quantization):
    updates = draw_normal(8, 20_000) + draw_normal(20_000, seed=1) / 2
    results = [schemes.ideal(encoder=Sketch(20, signs)).aggregate(updates, seed=seed) for seed in range(100)]
    mean = updates.mean(axis=0)
    expected = 19 * np.mean(mean**2) + 20 * quantization * np.mean(updates**2) / 8
    assert np.mean([result.mse for result in results]) == pytest.approx(expected, rel=0.03)
    assert np.mean((np.mean([result.estimate for result in results], axis=0) - mean) ** 2) < 1.1 * expected / 100


def test_sketched_needs_side_information_only_in_the_first_round():
    scheme, memory, results = schemes.sketched(ratio=10, snr_db=10, guard=False), None, []
    for number in range(1, 41):
        updates = (draw_normal(30, 2000, seed=number) + 1) * 0.8**number
        results.append(scheme.aggregate(updates, round=number, memory=memory))
        memory = results[-1].memory
    assert [result.side_information for result in results] == [30] + [0] * 39 and results[-1].symbols == 208
    mean_gains = [result.estimate.mean() / 0.8**number for number, result in enumerate(results, 1)]
    assert np.mean(mean_gains) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["sca", "beamforming", "blind"])
def test_the_sketch_works_on_other_uplinks(name):
    updates = draw_normal(3, 4000) + 3
    result = getattr(schemes, name)(encoder=Sketch(10), free_side_information=True, antennas=64).aggregate(updates)
    assert result.symbols <= 400 and result.estimate.mean() == pytest.approx(3, rel=0.35)


@pytest.mark.parametrize("name", ["cotaf", "beamforming", "sketched", "a_dsgd", "digital"])
def test_zero_updates_do_not_bias_the_mean(name):
    updates = np.array([[1.0], [0], [1], [0]]) * (np.arange(4000) % 50 == 0)
    estimate = getattr(schemes, name)(channel=UNFADED).aggregate(updates).estimate
    assert estimate[::50].mean() == pytest.approx(0.5, rel=0.2)


@pytest.mark.parametrize(
    ("sizes", "channel", "gain"),
    [([100] * 4 + [1] * 6, UNFADED, 0.8), ([1] * 10, Channel(phase_error_rad=1.3), np.exp(-(1.3**2) / 2))],
)
def test_the_sketchs_ceiling_is_stable_under_unequal_updates_and_phase_errors(sizes, channel, gain):
    scheme, updates = schemes.sketched(ratio=2, guard=False, channel=channel), np.outer(sizes, np.ones(500))
    memory, mean_gains = None, []
    for number in range(1, 151):
        result = scheme.aggregate(updates, round=number, memory=memory)
        memory, mean_gains = result.memory, [*mean_gains, result.estimate.mean() / updates.mean()]
    assert np.mean(mean_gains[50:]) == pytest.approx(gain, rel=0.2)


def test_blind_combining_rejects_fades_with_a_common_mean():
    with pytest.raises(ValueError, match="use zero-mean fading"):
        schemes.blind(channel=UNFADED)
