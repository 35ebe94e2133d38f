"""The built-in selectors, against closed forms and exhaustive search."""

from itertools import combinations

import numpy as np
import pytest

from floa_flower import schemes
from floa_flower.parameters.classification import classify_tensors
from floa_flower.parameters.layout import Layout
from floa_flower.radio import Channel, Memory, NoFading, PathLoss, Replay, Round, SparseProjection
from floa_flower.rounds import (
    BestChannel,
    DeviceSelector,
    EnergyBudget,
    ImportanceSampling,
    ProportionalFair,
    RoundRobin,
)
from floa_flower.rounds.network import Network, schedule_devices
from floa_flower.rounds.participation import Attendance
from floa_flower.rounds.policies import compute_probabilities
from floa_flower.rounds.round import run_round

MODEL = {"weight": np.zeros(16, np.float32)}
LAYOUT = Layout(MODEL, classify_tensors([MODEL]))
UPDATES = (
    np.random.default_rng(0).standard_normal((10, 16), np.float32) * np.geomspace(0.2, 3, 10, dtype=np.float32)[:, None]
)
WEIGHTS = np.arange(1.0, 11)


def iter_schedules(selector, scheme, device_count, count, rounds):
    return (
        schedule_devices(selector, scheme, range(device_count), count, 0, n, Memory()) for n in range(1, rounds + 1)
    )


def iter_rounds(selector, scheme, count, rounds):
    memory = Memory()
    for number in range(1, rounds + 1):
        schedule = schedule_devices(selector, scheme, range(10), count, 0, number, memory)
        ids, roles = sorted(schedule.device_ids), {"network": Network(selector), "attendance": Attendance(schedule)}
        result = run_round(
            scheme, LAYOUT, ids, UPDATES[ids], WEIGHTS[ids], seed=0, round_number=number, memory=memory, **roles
        )
        memory = result.memory
        yield result


def test_the_mth_best_of_k_rayleigh_gains_has_the_mean_of_a_harmonic_sum():
    schedules = iter_schedules(BestChannel(), schemes.baa(), 20, 5, 3000)
    gains = [schedule.candidates.gains[schedule.device_ids].min() for schedule in schedules]
    assert np.mean(gains) == pytest.approx(sum(1 / j for j in range(5, 21)), abs=0.025)  # Three standard errors.


def test_the_selector_sees_the_gains_that_the_uplink_meets():
    scheme = schemes.baa(cutoff=1.0)
    for number, result in enumerate(iter_rounds(BestChannel(), scheme, 3, 20), 1):
        gains = np.abs(scheme.link.channel.draw(Round(0, number, np.arange(10)), range(1)).gains.ravel()) ** 2
        assert result.device_ids == sorted(np.argsort(gains)[-3:])
        assert list(result.radio.active) == list(gains[result.device_ids] >= 1)


@pytest.mark.parametrize(
    ("selector", "is_fair"), [(ProportionalFair(), True), (RoundRobin(), True), (BestChannel(), False)]
)
def test_a_fair_selector_picks_each_device_equally_often_under_path_loss(selector, is_fair):
    schedules = iter_schedules(selector, schemes.baa(channel=Channel(path_loss=PathLoss.urban())), 10, 3, 2000)
    frequencies = np.bincount([k for schedule in schedules for k in schedule.device_ids], minlength=10) / 2000
    assert (np.abs(frequencies - 0.3).max() < 0.04) == is_fair


def test_round_robin_continues_where_it_stopped():
    selected = [schedule.device_ids for schedule in iter_schedules(RoundRobin(), schemes.baa(), 5, 2, 4)]
    assert selected == [[0, 1], [2, 3], [4, 0], [1, 2]]


@pytest.mark.parametrize("scores", [[1, 1, 1, 1, 1], [100, 10, 1, 1, 2], [9, 0, 8, 1, 7]])
def test_probabilities_are_capped_multiples_of_the_scores(scores):
    probabilities = compute_probabilities(scores := np.array(scores, float), 3)
    factor = np.max(probabilities[scores > 0] / scores[scores > 0])
    assert probabilities.sum() == pytest.approx(3) and probabilities == pytest.approx(np.minimum(1, factor * scores))


def test_importance_sampling_is_unbiased_and_has_the_predicted_error():
    scheme = schemes.baa(noise_mw=0.0, channel=Channel(NoFading()))
    results = list(iter_rounds(ImportanceSampling(), scheme, 4, 2500))
    estimates, weights = np.array([result.radio.estimate for result in results]), WEIGHTS / WEIGHTS.sum()
    norms = np.linalg.norm(UPDATES, axis=1)  # The probe of 16 entries has their exact norm.
    variance = np.sum((weights * norms) ** 2 * (1 / compute_probabilities(weights * norms, 4) - 1))
    errors = np.sum((estimates - weights @ UPDATES) ** 2, axis=1)
    assert np.sum((estimates.mean(axis=0) - weights @ UPDATES) ** 2) < 4 * variance / len(results)
    assert errors.mean() == pytest.approx(variance, rel=0.06)
    assert [16 * result.radio.mse for result in results[:50]] == pytest.approx(errors[:50], rel=1e-4)


def test_an_energy_budget_bounds_each_devices_energy():
    scheme, totals = schemes.baa(cutoff=0.01), {}
    for budget_j in (4e-7, 1.0):
        totals[budget_j] = np.zeros(10)
        for result in iter_rounds(EnergyBudget(budget_j), scheme, 5, 200):
            totals[budget_j][result.device_ids] += result.radio.device_energy_j
        assert (totals[budget_j] <= budget_j * (200 + result.memory.server["selection/queue"])).all()
    assert totals[4e-7].sum() < 0.6 * totals[1.0].sum()


@pytest.mark.parametrize("seed", range(5))
def test_the_best_prefix_is_the_best_subset(seed):
    queues, energies = np.random.default_rng(seed).uniform(0.1, 3, (2, 8))
    arrays = {
        "queue": queues,
        "queue ids": np.arange(8),
        "received energy": energies,
        "received energy ids": np.arange(8),
    }
    memory = Memory({f"selection/{name}": array for name, array in arrays.items()})
    schedule = schedule_devices(EnergyBudget(1.0, 10), schemes.baa(), range(8), 8, seed, 1, memory)
    costs = queues * energies / schedule.candidates.gains
    subsets = (subset for size in range(1, 9) for subset in combinations(range(8), size))
    best = min(subsets, key=lambda s: 10 * (1 / len(s) + 1 / len(s) ** 2) + costs[list(s)].sum())
    assert sorted(schedule.device_ids) == list(best)


@pytest.mark.parametrize(
    ("selected", "factors", "message"),
    [
        ([1, 99], None, r"unknown \[99\]"),
        ([1, 1], None, "repeated"),
        ([], None, "one or more"),
        ([1, [2, 3]], None, r"integer device ids, got \[1, \[2, 3"),
        ([True] * 10, None, "integer device ids"),
        ([1, 2], [1.0], "2 finite nonnegative factors"),
        ([1, 2], [1.0, -1], "2 finite nonnegative factors"),
    ],
)
def test_an_invalid_choice_is_refused(selected, factors, message):
    class FixedSelector(DeviceSelector):
        def select(self, candidates):
            return selected

        def weigh(self, trained):
            return factors

    with pytest.raises(ValueError, match=message):
        next(iter_rounds(FixedSelector(), schemes.baa(), 2, 1))


def test_a_device_that_importance_sampling_does_not_draw_does_not_send_its_update_again():
    results = iter_rounds(ImportanceSampling(), schemes.ideal(encoder=SparseProjection(1, 1)), 4, 300)
    mean, expected = np.mean([result.radio.estimate for result in results], axis=0), np.average(UPDATES, 0, WEIGHTS)
    assert np.linalg.norm(mean - expected) < 0.15 * np.linalg.norm(expected)


def test_an_energy_budget_does_not_keep_selecting_blocked_devices(tmp_path):
    np.save(tmp_path / "gains.npy", np.tile([1e-9] * 2 + [1] * 8, (60, 1)))
    results = iter_rounds(EnergyBudget(), schemes.baa(channel=Channel(Replay(tmp_path / "gains.npy"))), 2, 60)
    assert sum(result.radio.blocked_devices for result in results) < 24  # The mean of a uniform sample.
