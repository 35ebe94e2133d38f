import itertools

import numpy as np
import pytest
from scipy import stats
from scipy.special import exp1

from floa_flower import schemes
from floa_flower.radio import Channel, NoFading, PathLoss, Rayleigh, Replay, Rician, Round, ThresholdRule

ALIGNED = ("paa", "iaa", "baa", "obda", "rotated")
UNFADED = Channel(NoFading())
PAPER = {"free_side_information": True, "block_symbols": 14}


def draw_updates(devices=8, entries=20_000, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((devices, entries)) * rng.uniform(0.2, 2, (devices, 1))


def quantize_rows(rows):
    return np.abs(rows).mean(axis=1, keepdims=True) * np.sign(rows)


def draw_fades(channel, devices, seed=0, blocks=1):
    return channel.draw(Round(seed, 1, np.arange(devices)), range(blocks))


def test_paa_without_noise_is_equation_16():
    rows, weights = draw_updates(), np.arange(1.0, 9)
    result = schemes.paa(noise_mw=0).aggregate(rows, weights)
    transmitters = np.abs(draw_fades(Channel(), 8).gains[:, 0, 0]) ** 2 >= 0.5
    assert 0 < transmitters.sum() < 8
    np.testing.assert_array_equal(result.active, transmitters)
    np.testing.assert_allclose(
        result.estimate, (weights * transmitters) @ quantize_rows(rows) / weights.sum(), atol=1e-12
    )
    assert result.channel_mse == pytest.approx(
        np.mean((result.estimate - weights @ quantize_rows(rows) / weights.sum()) ** 2)
    )


def test_iaa_without_noise_is_equation_19():
    rows = draw_updates()
    result = schemes.iaa(noise_mw=0).aggregate(rows)
    expected = np.sign(rows)[result.active].sum(axis=0) / np.sum(1 / np.abs(rows).mean(axis=1))
    np.testing.assert_allclose(result.estimate, expected, atol=1e-12)


def test_baa_restores_the_mean_of_those_that_transmitted():
    rows = draw_updates() + 5
    result = schemes.baa(noise_mw=0, divide_by="all").aggregate(rows)
    np.testing.assert_allclose(result.estimate, rows[result.active].sum(axis=0) / 8)
    np.testing.assert_allclose(schemes.baa(noise_mw=0).aggregate(rows).estimate, rows[result.active].mean(axis=0))


def compute_expected_weights(weights, probability):
    """Enumerate the subsets of transmitters. Each gives its own weighted mean, and the empty one gives 0."""
    masks = np.array(list(itertools.product([0, 1], repeat=len(weights))))[1:]
    subset_probabilities = np.where(masks, probability, 1 - probability).prod(axis=1)
    return subset_probabilities @ (masks * weights / (masks @ weights)[:, None])


@pytest.mark.parametrize("name", ["baa", "rotated"])
@pytest.mark.parametrize("weights", [[1] * 10, range(1, 11), [1, 1, 1, 7], [1, 1]])
@pytest.mark.parametrize(
    ("settings", "probability"),
    [
        ({}, np.exp(-0.5)),
        ({"channel": Channel(path_loss=PathLoss(), subcarriers=8), "entries_per_symbol": 2}, np.exp(-0.5)),
        ({"power_rule": ThresholdRule()}, 1),
    ],
)
def test_the_default_step_does_not_shrink_with_the_cutoff(name, weights, settings, probability):
    weights = np.array(weights)
    rows = draw_updates(len(weights), 128) + np.linspace(1, 3, len(weights))[:, None]  # Nonzero offsets under BAA.
    scheme = getattr(schemes, name)(free_side_information=True, **settings)
    estimates = np.array([scheme.aggregate(rows, weights, seed).estimate for seed in range(400)])
    expected = compute_expected_weights(weights, probability) @ rows
    gains = estimates @ expected / (expected @ expected)
    assert gains.mean() == pytest.approx(1, abs=4 * stats.sem(gains) + 0.005)
    assert np.linalg.norm(estimates.mean(axis=0) - expected) < 3 * np.linalg.norm(stats.sem(estimates)) + 0.01
    if len(weights) == 10:
        true_mean = weights @ rows / weights.sum()
        assert estimates.mean(axis=0) @ true_mean / (true_mean @ true_mean) == pytest.approx(1, abs=0.03)


def test_the_moaa_schemes_divide_by_all_devices():
    assert schemes.paa().uplink.divide_by == schemes.iaa().uplink.divide_by == "all"


def test_iaa_weights_votes_by_the_square_root_of_the_mean_gain():
    rows, weights, channel = draw_updates(), np.arange(1.0, 9), Channel(path_loss=PathLoss(exponent=6))
    result = schemes.iaa(noise_mw=0, channel=channel).aggregate(rows, weights)
    amplitudes = np.sqrt(draw_fades(channel, 8).mean_gains)
    assert amplitudes[result.active].max() > 2 * amplitudes[result.active].min()
    magnitudes = weights / weights.mean() * np.abs(rows).mean(axis=1)
    expected = (amplitudes * result.active) @ np.sign(rows) / np.sum(amplitudes / magnitudes)
    np.testing.assert_allclose(result.estimate, expected, atol=1e-12)


def test_obda_votes_equally_and_a_tie_gives_zero():
    rows = draw_updates()
    result = schemes.obda(noise_mw=0, cutoff=1e-9, step=0.01).aggregate(rows, np.arange(1, 9))
    np.testing.assert_array_equal(result.estimate, 0.01 * np.sign(np.sign(rows).sum(axis=0)))
    assert result.channel_mse == 0


@pytest.mark.parametrize("name", ["paa", "iaa"])
def test_noise_error_is_equation_33_or_34(name):
    rows = draw_updates(entries=200_000)
    magnitudes = np.abs(rows).mean(axis=1)
    noisy, clean = (getattr(schemes, name)(noise_mw=noise).aggregate(rows) for noise in (0.3, 0))
    spread = magnitudes.max() ** 2 / 8**2 if name == "paa" else 1 / np.sum(1 / magnitudes) ** 2
    expected = 0.3 * exp1(0.5) / (2 * 10) * spread
    assert np.mean((noisy.estimate - clean.estimate) ** 2) == pytest.approx(expected, rel=0.015)
    assert noisy.predicted_mse - clean.predicted_mse == pytest.approx(expected)


@pytest.mark.parametrize("name", ["paa", "iaa"])
def test_energy_is_equation_22_or_23(name):
    rows = draw_updates(devices=500, entries=141)
    magnitudes = np.abs(rows).mean(axis=1)
    results = [getattr(schemes, name)(**PAPER).aggregate(rows, seed=seed) for seed in range(40)]
    share = np.mean(magnitudes**2) / magnitudes.max() ** 2 if name == "paa" else 1
    assert results[0].airtime_s == pytest.approx(0.011)
    assert np.mean([result.energy_j for result in results]) == pytest.approx(share * 500 * 0.01 * 0.011, rel=0.03)


CHANNELS = {
    "rayleigh": Channel(),
    "unfaded": UNFADED,
    "rician": Channel(Rician(5)),
    "correlated": Channel(Rayleigh(correlation=0.5)),
    "path loss": Channel(path_loss=PathLoss()),
    "estimated": Channel(Rician(2), estimation_error=0.3),
    "unfaded, estimated": Channel(NoFading(), estimation_error=0.2),
    "subcarriers": Channel(subcarriers=16),
}


def measure_powers_mw(scheme, rows, rounds):
    results = [scheme.aggregate(rows, round=number) for number in range(1, rounds + 1)]
    return np.array([1e3 * result.device_energy_j / result.airtime_s for result in results])


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("name", ALIGNED)
def test_inversion_spends_exactly_its_long_term_limit(name, channel):
    """Equation (9) is tight for the highest-power device. Many subcarriers reduce the sampling error."""
    channel = CHANNELS[channel]
    channel = Channel(channel.fading, channel.path_loss, 16 * channel.subcarriers, channel.estimation_error)
    scheme = getattr(schemes, name)(channel=channel, entries_per_symbol=2, **PAPER)
    mean_mw = measure_powers_mw(scheme, draw_updates(3, 1024) + np.arange(3)[:, None], rounds=150).mean(axis=0)
    assert mean_mw.max() == pytest.approx(10, rel=0.07)


def test_the_papers_baa_pools_the_limit_over_devices():
    scheme = schemes.baa(channel=Channel(subcarriers=256, path_loss=PathLoss()), keep_limit=False, **PAPER)
    mean_mw = measure_powers_mw(scheme, draw_updates(3, 1024) + np.arange(3)[:, None], rounds=150).mean(axis=0)
    assert mean_mw.mean() == pytest.approx(10, rel=0.07) and mean_mw.max() > 12


@pytest.mark.parametrize("name", ALIGNED)
def test_inversion_meets_its_limit_on_replayed_gains(name, tmp_path):
    np.save(tmp_path / "gains.npy", np.random.default_rng(0).lognormal(size=(40, 3)) * [1e-5, 1e-4, 1e-6])
    scheme = getattr(schemes, name)(channel=Channel(Replay(tmp_path / "gains.npy")), **PAPER)
    mean_mw = measure_powers_mw(scheme, draw_updates(3, 50), rounds=40).mean(axis=0)
    assert mean_mw.max() == pytest.approx(10, rel=0.1 if name == "rotated" else 1e-9)


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("name", ["paa", "baa", "obda", "rotated"])
def test_the_threshold_rule_reaches_its_peak_limit_and_never_exceeds_it(name, channel):
    scheme = getattr(schemes, name)(channel=CHANNELS[channel], power_rule=ThresholdRule(), noise_mw=1, **PAPER)
    assert 1 < measure_powers_mw(scheme, draw_updates(5, 160), rounds=10).max() <= 10 * (1 + 1e-9)
    # One symbol uses one subcarrier, on which the weakest device is at full power.
    assert scheme.aggregate(draw_updates(5, 1)).max_power_mw == pytest.approx(10)


@pytest.mark.parametrize("seed", range(5))
def test_the_threshold_rule_matches_a_brute_force_search(seed):
    orthogonal = np.array(list(itertools.product([-1.0, 1], repeat=4))).T
    levels = np.array([1, 0.5, 2, 1.5])
    result = schemes.paa(power_rule=ThresholdRule(), noise_mw=3).aggregate(levels[:, None] * orthogonal, seed=seed)
    max_amplitudes = np.abs(draw_fades(Channel(), 4, seed).gains[:, 0, 0]) * np.sqrt(10) / levels
    amplitudes = np.geomspace(0.01, 100, 100_000)[:, None]
    errors = (levels**2 * (np.minimum(max_amplitudes / amplitudes, 1) - 1) ** 2).sum(axis=1) + 1.5 / amplitudes[
        :, 0
    ] ** 2
    assert result.predicted_mse == pytest.approx(errors.min() / 16, rel=1e-6)


@pytest.mark.parametrize("per_symbol", [1, 2])
@pytest.mark.parametrize("divide_by", ["all", "transmitters"])
@pytest.mark.parametrize("subcarriers", [1, 3])
@pytest.mark.parametrize("name", ["paa", "baa"])
def test_options_match_a_symbol_by_symbol_simulation(name, subcarriers, divide_by, per_symbol):
    channel, rows = Channel(subcarriers=subcarriers, estimation_error=0.1), draw_updates(9, 101) + 0.5
    scheme = getattr(schemes, name)(
        noise_mw=0, channel=channel, divide_by=divide_by, entries_per_symbol=per_symbol, **PAPER
    )
    offset = rows.mean() if name == "baa" else 0
    sent = np.pad((rows if name == "baa" else quantize_rows(rows)) - offset, ((0, 0), (0, 1)))
    symbols = sent.view(complex) if per_symbol == 2 else sent
    fades, expected = draw_fades(channel, 9, blocks=subcarriers), []
    for index, column in enumerate(symbols.T):
        gain, estimate = fades.gains[:, index % subcarriers, 0], fades.estimates[:, index % subcarriers, 0]
        transmitters = np.abs(estimate) ** 2 >= 0.5
        total = np.sum(transmitters * (gain / estimate * column + offset * (1 + 1j)))
        total /= transmitters.sum() if divide_by == "transmitters" else 9
        expected += [total.real, total.imag][:per_symbol]
    result = scheme.aggregate(rows)
    np.testing.assert_allclose(result.estimate, expected[:101], atol=1e-10)
    assert result.airtime_s == pytest.approx(0.008 / per_symbol)


@pytest.mark.parametrize("name", ALIGNED)
def test_predicted_error_is_the_mean_of_the_measured_one(name):
    result = getattr(schemes, name)(noise_mw=100, channel=Channel(subcarriers=4)).aggregate(draw_updates(8, 100_000))
    assert result.mse == pytest.approx(result.predicted_mse, rel=0.02)


@pytest.mark.parametrize("name", ALIGNED)
def test_no_transmitter_gives_a_zero_estimate_and_no_energy(name):
    for rows, cutoff in ((np.zeros((3, 9)), 0.5), (draw_updates(3, 9), 50)):
        result = getattr(schemes, name)(cutoff=cutoff, **PAPER).aggregate(rows)
        assert not result.estimate.any() and not result.active.any() and result.energy_j == 0


def test_a_zero_update_stays_silent_under_iaa():
    rows = draw_updates(3, 64)
    rows[1] = 0
    result = schemes.iaa(channel=UNFADED).aggregate(rows)
    assert list(result.active) == [True, False, True] and np.isfinite(result.estimate).all()


@pytest.mark.parametrize("name", ["paa", "iaa", "baa"])
def test_dividing_by_transmitters_makes_equal_updates_independent_of_truncation(name):
    scheme, rows = getattr(schemes, name)(noise_mw=0, divide_by="transmitters"), np.tile(draw_updates(1, 9), (6, 1))
    first, *others = (scheme.aggregate(rows, [1, 1, 1, 1, 1, 30], seed).estimate for seed in range(4))
    np.testing.assert_allclose(others, [first] * 3)


def test_equal_constant_updates_need_no_energy_under_baa():
    result = schemes.baa(channel=UNFADED, **PAPER).aggregate(np.full((3, 8), 0.25))
    np.testing.assert_allclose(result.estimate, 0.25)
    assert result.energy_j == 0


def test_side_information_counts_the_numbers_that_devices_report():
    rows = draw_updates(4, 1040)
    counts = {name: getattr(schemes, name)().aggregate(rows).side_information for name in (*ALIGNED, "sca", "ideal")}
    assert counts == {"paa": 4, "iaa": 4, "baa": 8, "obda": 0, "rotated": 4, "sca": 24, "ideal": 0}


@pytest.mark.parametrize(
    ("build", "expected_message"),
    [
        (lambda: schemes.paa(power_mw=-1), "power_mw.*-1"),
        (lambda: schemes.paa(noise_mw=float("nan")), "noise_mw"),
        (lambda: schemes.paa(cutoff=0), "infinite power"),
        (lambda: schemes.paa(zeros="up"), "zeros.*'up'"),
        (lambda: schemes.iaa(power_rule=ThresholdRule()), "cannot combine"),
        (lambda: schemes.paa(power_rule=ThresholdRule(), cutoff=0.1), "cutoff=0.1 has no effect"),
        (lambda: schemes.paa(power_rule=ThresholdRule(), cutoff=-5), "cutoff.*-5"),
        (lambda: schemes.paa(cutof=1), "did you mean cutoff"),
        (lambda: schemes.obda(encoder=schemes.ideal().encoder), "one-bit"),
        (lambda: schemes.paa().aggregate(np.ones(3)), "devices, entries"),
        (lambda: schemes.paa().aggregate([[1.0], [np.nan]]), "device 1.*not finite"),
        (lambda: schemes.paa().aggregate(np.ones((2, 3)), [1, -1]), "weights"),
    ],
)
def test_invalid_input_raises_a_descriptive_error(build, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        build()
