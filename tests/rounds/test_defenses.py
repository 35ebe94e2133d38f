"""Groups and their robust means, against closed forms and SciPy."""

from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import trim_mean

from floa_flower import schemes
from floa_flower.radio import Channel, Round
from floa_flower.rounds import GroupMedian, SignFlip
from floa_flower.rounds.defenses import draw_groups
from floa_flower.rounds.robust_means import compute_geometric_median
from tests.rounds.harness import FLAT, draw_updates, run_roles

UPDATES = draw_updates(12, 50)
RULES = ("geometric_median", "trimmed_mean")


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([[0, 0], [1, 0], [0, 1]], [(3 - np.sqrt(3)) / 6] * 2),
        ([[0], [0], [0], [1], [4]], [0]),
        ([[0, 0], [10, 1], [-10, 1]], [0, 0]),  # An angle above 120 degrees.
        ([[1, 2], [3, 6]], [2, 4]),
        ([[0, 0]] * 3, [0, 0]),
        ([[5, 7]], [5, 7]),
    ],
)
def test_known_geometric_medians(points, expected):
    np.testing.assert_allclose(compute_geometric_median(np.array(points, float)), expected, atol=1e-7)


@given(st.integers(2, 9), st.integers(1, 5), st.integers(0, 99))
def test_no_optimizer_finds_a_lower_total_distance(count, entries, seed):
    points = np.round(draw_updates(count, entries, seed), seed % 3)  # Rounding makes points coincide.

    def sum_distances(point):
        return np.linalg.norm(points - point, axis=1).sum()

    best = min(minimize(sum_distances, points.mean(axis=0)).fun, *map(sum_distances, points))
    assert sum_distances(compute_geometric_median(points)) <= best + 1e-6


def test_the_median_of_long_vectors_is_stationary_beside_a_huge_one():
    points = draw_updates(7, 30_000)
    points[0] *= 1e14
    offsets = points - compute_geometric_median(points)
    assert np.linalg.norm(np.sum(offsets / np.linalg.norm(offsets, axis=1, keepdims=True), axis=0)) < 1e-6


def test_the_trimmed_mean_is_scipys():
    result = run_roles(schemes.ideal(), UPDATES, defense=GroupMedian(groups=12, rule="trimmed_mean"))
    np.testing.assert_allclose(result.radio.estimate, trim_mean(UPDATES, 0.25))


@pytest.mark.parametrize("name", schemes.__all__)
def test_one_group_is_the_plain_link_and_more_groups_cost_a_slot_each(name):
    scheme = getattr(schemes, name)(snr_db=10, block_symbols=7, free_side_information=True)
    plain = run_roles(scheme, UPDATES).radio
    single, triple = (run_roles(scheme, UPDATES, defense=GroupMedian(groups=count)).radio for count in (1, 3))
    np.testing.assert_equal((single.estimate, single.to_row()), (plain.estimate, plain.to_row()))
    assert np.isfinite(triple.estimate).all() and triple.estimate.any()
    if name == "digital":  # Its devices have separate slots anyway.
        assert triple.symbols == pytest.approx(plain.symbols, abs=3 * 7)
    else:
        assert triple.symbols == pytest.approx(3 * plain.symbols, abs=2 * 7 * (name == "sketched"))


def test_each_slot_has_its_own_noise_and_a_device_pays_for_one_slot():
    scheme, updates = schemes.cotaf(snr_db=0, channel=FLAT, circuit_mw=5.0), np.ones((12, 20_000))
    plain = run_roles(scheme, updates).radio
    grouped = run_roles(scheme, updates, defense=GroupMedian(groups=4, rule="trimmed_mean", trim=0)).radio
    assert grouped.estimate.var() == pytest.approx(4 * plain.estimate.var(), rel=0.05)
    np.testing.assert_allclose(grouped.device_energy_j, plain.device_energy_j)


@pytest.mark.parametrize(("name", "slots"), [("baa", 12), ("blind", 4)])
def test_each_group_has_its_own_joint_pilot(name, slots):
    scheme = getattr(schemes, name)(pilot_symbols=1, bandwidth_hz=1.0)
    assert run_roles(scheme, UPDATES, defense=GroupMedian(groups=4)).cost.pilot_s == slots


@pytest.mark.parametrize("rule", RULES)
def test_the_result_is_bounded_while_fewer_than_half_of_the_groups_have_an_attacker(rule):
    scheme, updates = schemes.baa(snr_db=30, channel=FLAT), 1 + 0.1 * draw_updates(20, 50)
    defense = GroupMedian(groups=9, rule=rule, **{"trim": 0.5} if rule == "trimmed_mean" else {})
    for seed in range(10):
        assert run_roles(scheme, updates, seed=seed, attack=SignFlip(boost_db=100), defense=defense).radio.nmse < 0.1
    assert run_roles(scheme, updates, attack=SignFlip(boost_db=100)).radio.nmse > 1e6


def test_a_group_is_clean_with_the_hypergeometric_probability():
    groups = [group for number in range(1500) for group in draw_groups(Round(0, number, np.arange(20)), 5)]
    assert np.mean([group.min() >= 3 for group in groups]) == pytest.approx(comb(17, 4) / comb(20, 4), abs=0.015)


def test_silent_groups_are_excluded_and_surplus_groups_cost_nothing():
    scheme = schemes.baa(noise_mw=0.0, cutoff=1.2)
    radio = run_roles(scheme, np.tile(UPDATES[0], (12, 1)), defense=GroupMedian(groups=50)).radio
    assert 0 < radio.active_devices < 6 and radio.symbols == 12 * 50
    np.testing.assert_allclose(radio.estimate, UPDATES[0])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("entries_per_symbol", [1, 2])
def test_a_groups_silent_subcarriers_do_not_shrink_the_estimate(rule, entries_per_symbol):
    scheme = schemes.baa(noise_mw=0.0, channel=Channel(subcarriers=7), entries_per_symbol=entries_per_symbol)
    radio = run_roles(scheme, np.tile(UPDATES[0], (12, 1)), defense=GroupMedian(groups=12, rule=rule)).radio
    np.testing.assert_allclose(radio.estimate, UPDATES[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": 0}, "at least 1, got 0"),
        ({"groups": 257}, "at most 256"),
        ({"rule": "krum"}, "rule must be one of"),
        ({"trim": 0.1}, "trim=0.1 has no effect"),
    ],
)
def test_bad_input_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        GroupMedian(**settings)
