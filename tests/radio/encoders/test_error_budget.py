"""The sketch's guard, against its formula and against descent on a quadratic."""

import numpy as np
import pytest

from floa_flower import OverTheAir, schemes
from floa_flower.radio import Round, Sender, Sketch
from tests.flower.harness import APIS, build_client_app, build_stock_strategy, run_federation

ENTRIES, GRID_ERROR = 20_000, 0.05  # A count is rounded to a power of 2 ** (1 / 8).


def decode_magnitudes(magnitudes, momentum=0.0, rate=1.0, model_offset=0.0):
    """Decode sums of the given magnitudes under heavy-ball momentum. Return each round's count and gain."""
    encoder, model, velocity = Sketch(20), np.full(ENTRIES, model_offset), 0.0
    memory, namespaces, counts, gains = {}, {}, [1000], []
    for number, magnitude in enumerate(magnitudes, 1):
        round = Round(0, number, np.arange(1), ENTRIES, memory, model=[model], namespaces=namespaces)
        sums = magnitude * round.generator("sums").choice([-1.0, 1.0], counts[-1])
        velocity = momentum * velocity + encoder.decode(sums, round)
        model = model - rate * velocity
        counts.append(round.broadcast["sum_count"])
        gains.append(round.metrics["sketch_gain"])
    return np.array(counts[:-1]), np.array(gains)


def run_descent(steps, guard):
    """On a quadratic of unit curvature at ratio 50, a round multiplies the mean square by 1 - 2 step + 50 step²."""
    scheme, memory = schemes.ideal(encoder=Sketch(50, signs=False, guard=guard)), None
    weights = np.random.default_rng(0).standard_normal((1, ENTRIES))
    for number, step in enumerate(steps, 1):
        result = scheme.aggregate(step * weights, round=number, memory=memory)
        weights, memory = weights - result.estimate, result.memory
    return np.mean(weights**2)


def test_steady_or_shrinking_updates_get_linearly_more_sums_and_are_not_scaled():
    counts, gains = decode_magnitudes(np.minimum(1, 0.9 ** np.arange(-100, 100)))
    assert counts == pytest.approx(1000 * (1 + np.arange(200) / 100), rel=GRID_ERROR) and (gains == 1).all()


def test_a_jump_is_scaled_to_the_budget_once_and_then_gets_more_sums():
    counts, gains = decode_magnitudes([1] * 9 + [4] * 2)
    relative_power, base_count = 16 / 16 ** (1 / 10), 1000 * 1.1
    assert gains[9] ** 2 * relative_power * (ENTRIES / counts[9] - 1) == pytest.approx(3 * ENTRIES / base_count)
    assert counts[10] == pytest.approx(base_count * relative_power / 3, rel=GRID_ERROR) and gains[10] == 1


@pytest.mark.parametrize(("momentum", "rate"), [(0.5, 1.0), (0.9, 1.0), (0.9, 0.01), (0.999, 1.0)])
def test_server_momentum_multiplies_the_count_from_the_fourth_round(momentum, rate):
    counts, _ = decode_magnitudes([1] * 6, momentum, rate)
    expected = 1000 * (1 + np.arange(6) / 100) / np.where(np.arange(6) < 3, 1, 1 - momentum)
    assert counts == pytest.approx(np.minimum(expected, ENTRIES), rel=GRID_ERROR)


@pytest.mark.parametrize(("ratio", "factor"), [(100, 0.1 / 0.99), (2, 0.2), (1, 1.0)])
def test_the_third_estimate_scales_the_velocity_from_before_the_momentum_was_known(ratio, factor):
    model, velocity, memory = np.zeros(ENTRIES), 0.0, {}
    for number in (1, 2, 3):
        round, sums = Round(0, number, np.arange(1), ENTRIES, memory, model=[model]), np.ones(ENTRIES // ratio)
        unguarded = Sketch(ratio, guard=False).decode(sums, round)
        previous_velocity, velocity = velocity, 0.9 * velocity + Sketch(ratio).decode(sums, round)
        model = model - velocity
    expected = factor * 0.9 * previous_velocity + round.metrics["sketch_gain"] * unguarded
    np.testing.assert_allclose(velocity, expected, atol=1e-9)
    assert factor / 3 < round.metrics["sketch_gain"] <= factor and "initial_estimates" not in memory


@pytest.mark.parametrize(("unit", "model_offset"), [(1e-12, 0.0), (1e9, 0.0), (1.0, 1e4)])
def test_the_guard_depends_on_neither_the_units_nor_the_models_norm(unit, model_offset):
    magnitudes = np.random.default_rng(0).lognormal(size=15)
    expected_counts, expected_gains = decode_magnitudes(magnitudes, 0.5)
    counts, gains = decode_magnitudes(unit * magnitudes, 0.5, model_offset=model_offset)
    assert list(counts) == list(expected_counts) and gains == pytest.approx(expected_gains) and gains.min() < 0.9


def test_a_round_without_a_signal_changes_nothing():
    counts, gains = decode_magnitudes([0, 1, 0, 0, 1, 9, 1])
    expected_counts, expected_gains = decode_magnitudes([1, 1, 9, 1])
    assert list(counts[-3:]) == list(expected_counts[1:]) and gains[-3:] == pytest.approx(expected_gains[1:])


def test_only_a_guarded_device_sends_the_broadcast_count():
    def count_sums(guard, sum_count):
        sender = Sender(0, 2, 0, 1000, broadcast={"sum_count": np.array(sum_count)})
        return Sketch(10, guard=guard).encode(np.ones(1000), sender).length

    assert [count_sums(True, 300), count_sums(True, 5000), count_sums(False, 300)] == [300, 1000, 100]


@pytest.mark.parametrize("first_step", [0.02, 1e-5])
def test_the_guard_does_not_slow_a_stable_descent_even_after_a_warm_up(first_step):
    steps = np.interp(range(80), [0, 10], [first_step, 0.02])
    assert run_descent(steps, guard=True) < run_descent(steps, guard=False)


@pytest.mark.parametrize("step", [0.06, 0.3])
def test_the_guard_turns_divergence_into_convergence(step):
    assert run_descent([step] * 30, guard=False) == pytest.approx((1 - 2 * step + 50 * step**2) ** 30, rel=0.3)
    assert run_descent([step] * 150, guard=True) < 0.1


@pytest.mark.parametrize("api", APIS)
def test_the_momentum_of_flowers_fedavgm_is_measured(api):
    model, update = {"w": np.zeros(ENTRIES, np.float32)}, np.random.default_rng(0).standard_normal(ENTRIES, np.float32)
    app = build_client_app(api, lambda model, device: {name: value - update for name, value in model.items()})
    strategy = build_stock_strategy(api, "FedAvgM", model, server_momentum=0.75)
    scheme = schemes.ideal(encoder=Sketch(20))
    metrics = run_federation(api, OverTheAir(strategy, scheme), app, model=model, nodes=2, rounds=5).metrics
    assert metrics["radio-sketch-ratio"] == pytest.approx([20, 20, 20, 5 / 1.03, 5 / 1.04], rel=GRID_ERROR)
