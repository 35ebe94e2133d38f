"""PowerSGD over the air, against its dense formulas and its two identities."""

import math
from dataclasses import replace

import numpy as np
import pytest

from floa_flower import schemes
from floa_flower.parameters.classification import classify_tensors
from floa_flower.parameters.layout import Layout
from floa_flower.radio import Channel, LowRank, Memory, NoFading, Replay, Sender
from floa_flower.rounds import AnalogDownlink, DigitalDownlink, GroupMedian, RoundRobin
from floa_flower.rounds.round import run_round
from tests.flower import harness
from tests.flower.test_network import DOWNLINK, FLAT, run_with
from tests.radio.devices import all_libraries, assert_same_result, keep_tensors_in_torch
from tests.rounds.harness import run_roles

SHAPES = [(9, 3, 4), (9,), (2, 30), (), (0, 5), (20, 7)]
ENTRIES = sum(map(math.prod, SHAPES))
EXACT = schemes.ideal(encoder=LowRank(2))


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def aggregate_rounds(scheme, updates_by_round, shapes=SHAPES, weights=None):
    results, memory = [], None
    for number, updates in enumerate(updates_by_round, 1):
        results.append(scheme.aggregate(updates, weights, round=number, memory=memory, shapes=shapes))
        memory = results[-1].memory
    return results


def build_replayed_scheme(gains, directory):
    np.save(directory / "gains.npy", gains)
    return schemes.low_rank(rank=2, noise_mw=0.0, channel=Channel(Replay(directory / "gains.npy")))


def build_layout(shapes):
    model = {f"tensor{index}": np.zeros(shape) for index, shape in enumerate(shapes)}
    return Layout(model, classify_tensors([model]))


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_two_rounds_recover_a_constant_mean_of_at_most_the_rank(rank):
    matrix, deviation = draw_normal(12, rank) @ draw_normal(rank, 30, seed=1), draw_normal(360, seed=2)
    updates = matrix.ravel() + np.outer([1, -1], deviation)
    first, second = aggregate_rounds(EXACT, [updates] * 2, [(12, 5, 6)])
    np.testing.assert_allclose(first.estimate + second.estimate, 2 * matrix.ravel(), atol=1e-11)
    assert not rank or first.nmse > 0.5


@pytest.mark.parametrize("rank", [1, 3])
def test_rounds_equal_the_dense_power_iteration(rank):
    matrices, weights = draw_normal(6, 3, 12, 30), np.array([0.2, 0.3, 0.5])
    results = aggregate_rounds(schemes.ideal(encoder=LowRank(rank)), matrices.reshape(6, 3, -1), [(12, 30)], weights)
    basis, residuals = np.linalg.svd(results[0].estimate.reshape(12, 30)).Vh[:rank].T, 0
    for index, result in enumerate(results):
        corrected = matrices[index] + residuals
        oriented = corrected.mT if index % 2 else corrected
        projected = (oriented @ basis @ basis.T).mT if index % 2 else oriented @ basis @ basis.T
        np.testing.assert_allclose(result.estimate, np.tensordot(weights, projected, 1).ravel(), atol=1e-10)
        residuals, basis = corrected - projected, np.linalg.qr(np.tensordot(weights, oriented @ basis, 1)).Q


def test_delivered_plus_residual_is_the_sum_of_the_updates(tmp_path):
    """Devices sit out, are silenced, and leave a tensor unchanged. Nobody is received in round 4."""
    rng, layout = np.random.default_rng(0), build_layout(SHAPES)
    gains = np.where(rng.random((12, 4)) < 0.3, 1e-3, 1.0)
    gains[3], gains[-1] = 1e-3, 1
    scheme, memory = build_replayed_scheme(gains, tmp_path), Memory()
    total, delivered = np.zeros((4, ENTRIES)), np.zeros(ENTRIES)
    for number in range(1, 13):
        ids = [0, 1, 2, 3] if number == 12 else sorted(rng.choice(4, 2, replace=False).tolist())
        updates = rng.standard_normal((len(ids), ENTRIES))
        updates[:, :108] *= number % 3 > 0
        result = run_round(scheme, layout, ids, updates, np.ones(len(ids)), seed=0, round_number=number, memory=memory)
        total[ids] += updates
        memory, delivered = result.memory, delivered + len(ids) * result.radio.estimate
    residuals = np.array([memory.devices[device]["residual"] for device in range(4)])
    np.testing.assert_allclose(delivered + residuals.sum(axis=0), total.sum(axis=0), atol=1e-10)
    assert residuals[:, :108].all() and not residuals[:, 108:178].any()


def test_a_round_without_a_transmitter_only_delays_the_iteration(tmp_path):
    updates = draw_normal(3, 1, ENTRIES)
    results = aggregate_rounds(build_replayed_scheme([[1], [1e-3], [1]], tmp_path), updates)
    expected = aggregate_rounds(EXACT, [updates[0], updates[1] + updates[2]])
    assert not results[1].estimate.any()
    np.testing.assert_allclose(results[2].estimate, expected[1].estimate, atol=1e-10)


def test_a_matrix_that_starts_at_zero_is_recovered_although_its_first_rows_and_columns_stay_zero():
    matrix = np.pad(np.outer(draw_normal(8), draw_normal(8, seed=1)), (4, 0))
    updates = [[np.append(matrix * (number > 0), 1)] for number in range(3)]
    total = sum(result.estimate for result in aggregate_rounds(EXACT, updates, [(12, 12), (1,)]))
    np.testing.assert_allclose(total[:-1], 2 * matrix.ravel(), atol=1e-11)


def test_small_matrices_and_vectors_are_sent_whole_and_each_device_reports_one_number():
    scheme, updates = schemes.low_rank(rank=2, channel=Channel(NoFading())), draw_normal(3, 5, ENTRIES)
    results, whole_count = aggregate_rounds(scheme, updates), 9 + 60 + 1
    expected = [whole_count + 2 * length for length in (9 + 20, 12 + 7, 9 + 20)]
    assert [result.symbols - result.side_symbols for result in results] == pytest.approx(expected)
    assert [result.side_information for result in results] == [5] * 3
    assert EXACT.aggregate(updates[0]).nmse < 1e-25
    assert schemes.ideal(encoder=LowRank(50)).aggregate(updates[0], shapes=SHAPES).nmse < 1e-25


def test_the_predicted_error_is_the_mean_over_the_noise():
    results = aggregate_rounds(schemes.low_rank(snr_db=-20, cutoff=0.01), draw_normal(20, 4, 6000), [(60, 100)])
    assert np.mean([result.mse / result.predicted_mse for result in results]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("size", [0, 1e-30, 1e12])
def test_any_magnitude_gives_a_finite_result(size):
    updates = np.float32(size * draw_normal(3, 2, ENTRIES))
    for result in aggregate_rounds(schemes.low_rank(rank=2), updates):
        assert result.estimate.dtype == np.float32 and np.isfinite(result.estimate).all()
        assert size or not result.estimate.any()


def test_a_broadcast_for_another_model_is_ignored():
    broadcast = {"basis": np.ones(40), "is_left": np.array(True), "entries": np.array(ENTRIES + 1)}
    sender = Sender(0, 2, 0, ENTRIES, shapes=SHAPES)
    senders = (replace(sender, memory={}, broadcast=broadcast), sender)
    np.testing.assert_array_equal(*(LowRank(2).encode(draw_normal(ENTRIES), sender).values for sender in senders))


@pytest.mark.parametrize("shapes", [[(3, 3)], [(-2, -5)], (2, 5), [(2.5, 4)]])
def test_shapes_must_describe_the_update(shapes):
    with pytest.raises(ValueError, match="shapes must be a list of shapes with 10 entries"):
        EXACT.aggregate(np.ones((1, 10)), shapes=shapes)


@all_libraries
def test_updates_on_a_device_give_numpys_result(upload, monkeypatch, tmp_path):
    keep_tensors_in_torch(monkeypatch)
    scheme, updates = build_replayed_scheme([[1, 1e-3], [1e-3, 1], [1, 1]], tmp_path), draw_normal(3, 2, ENTRIES)
    assert_same_result(aggregate_rounds(scheme, map(upload, updates))[-1], aggregate_rounds(scheme, updates)[-1])


@pytest.mark.parametrize("api", harness.APIS)
@pytest.mark.parametrize("encoding", ["mod", "server"])
def test_flower_rounds_equal_scheme_aggregate(api, encoding):
    scheme, layout = schemes.low_rank(rank=2, cutoff=0.5), Layout(harness.MODEL, classify_tensors([harness.MODEL]))
    model, memory = harness.MODEL, None
    for number in range(1, 5):
        rows = [layout.flatten(model) - layout.flatten(harness.train_toward_target(model, k)) for k in range(5)]
        result = scheme.aggregate(rows, 10 + np.arange(5), 3, number, memory, layout.shapes)
        model, memory = layout.unflatten(layout.flatten(model) - result.estimate), result.memory
    outcome = harness.run_over_the_air(api, scheme, harness.build_client_app(api, encoding=encoding), seed=3, rounds=4)
    harness.assert_same_model(outcome.model, model)
    assert min(outcome.metrics["radio-active-devices"]) < 5


@pytest.mark.parametrize(
    ("downlink", "fraction", "symbols"),
    [
        (DigitalDownlink, 1.0, [0, 2 * 19, 2 * 27, 2 * 19, 2 * 27]),
        (DigitalDownlink, 0.4, [0, 2 * 19, 2 * 46, 2 * 65, 2 * 73]),
        (AnalogDownlink, 1.0, [34, 34 + 2 * 14, 34 + 2 * 22, 34 + 2 * 14, 34 + 2 * 22]),
    ],
)
def test_the_downlink_sends_the_bases_only_with_the_model(downlink, fraction, symbols):
    """Payloads have 19 and 27 numbers, and their bases 12 and 20 plus two scalars. A number takes two symbols."""
    roles = {"downlink": downlink(**DOWNLINK), "selection": RoundRobin()}
    metrics = run_with("message", schemes.low_rank(rank=2, **FLAT), fraction=fraction, rounds=5, **roles).metrics
    assert metrics["radio-downlink-s"] == pytest.approx(np.array(symbols) / 1000)


@pytest.mark.parametrize(
    ("scheme", "roles"),
    [
        (schemes.baa(encoder=LowRank(1), noise_mw=0.0), {}),
        (schemes.digital(encoder=LowRank(1), cutoff=0.7), {}),
        (schemes.a_dsgd(ratio=1, density=1, noise_mw=0.0), {}),
        (schemes.low_rank(cutoff=0.7, noise_mw=0.0, channel=Channel(subcarriers=2)), {}),
        (schemes.low_rank(cutoff=0.7, noise_mw=0.0), {"defense": GroupMedian(groups=2)}),
    ],
)
def test_a_payload_that_is_sent_again_counts_once(scheme, roles):
    memory, total = None, 0
    for number in range(1, 151):
        result = run_roles(scheme, np.ones((20, 16)), round_number=number, memory=memory, **roles)
        memory, total = result.memory, total + result.radio.estimate
    assert total / 150 == pytest.approx(np.ones(16), abs=0.04)
