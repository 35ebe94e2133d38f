import numpy as np
import pytest
from scipy.optimize import minimize

from floa_flower.radio.misaligned import Timing, design_transceiver
from tests.radio.misaligned import dense

SOLVERS = ("multistart", "algorithm1")


def draw_problem(devices, antennas, packets=3, seed=0):
    rng = np.random.default_rng(seed)
    channels = dense.draw_complex_normal(rng, packets, antennas, devices)
    return channels, dense.draw_delays(rng, packets, devices), 100 ** rng.random((packets, devices))


def design_and_check(channels, delays, variances, **options):
    design = design_transceiver(channels, delays, variances, power=10, length=16, **options)
    np.testing.assert_allclose(np.linalg.norm(design.combiner, axis=1), 1)
    assert (variances * np.abs(design.equalizers) ** 2 <= 10).all()
    gains = np.einsum("pn,pnm,pm->pm", design.combiner.conj(), channels, design.equalizers)
    assert np.isfinite(gains).all() and gains.all()
    return gains


def solve_with_slsqp(channel, error, variances, starts=25):
    antennas, rng, best = len(channel), np.random.default_rng(0), np.inf

    def compute_headroom(point):
        f, x = point[: 2 * antennas].copy().view(complex), point[2 * antennas :]
        return np.abs(x * (f.conj() @ channel)) ** 2 * 10 / variances / np.sum(np.abs(f) ** 2)

    def compute_cost(point):
        return point[2 * antennas :] @ error @ point[2 * antennas :]

    for _ in range(starts):
        start = np.r_[rng.standard_normal(2 * antennas), np.full(len(error), 3.0)]
        limit = {"type": "ineq", "fun": lambda point: np.log(compute_headroom(point))}
        solution = minimize(lambda point: np.log(compute_cost(point)), start, method="SLSQP", constraints=limit).x
        best = min(best, compute_cost(solution) / compute_headroom(solution).min())
    return best


@pytest.mark.parametrize(("devices", "antennas"), [(1, 1), (1, 4), (2, 2), (4, 1), (4, 5), (7, 3)])
def test_the_default_solver_is_as_good_as_a_general_one_from_many_starts(devices, antennas):
    channels, delays, variances = draw_problem(devices, antennas)
    for packet, x in enumerate(1 / design_and_check(channels, delays, variances)):
        error = dense.compute_error_matrix(delays[packet], 16)
        assert (x.conj() @ error @ x).real <= 1.002 * solve_with_slsqp(channels[packet], error, variances[packet])


def test_past_eight_devices_it_stays_within_a_few_percent_of_the_general_solver():
    channels, delays, variances = draw_problem(10, 3, packets=2)
    for packet, x in enumerate(1 / design_and_check(channels, delays, variances)):
        error = dense.compute_error_matrix(delays[packet], 16)
        assert (x.conj() @ error @ x).real <= 1.03 * solve_with_slsqp(channels[packet], error, variances[packet])


@pytest.mark.parametrize(("devices", "antennas"), [(20, 5), (100, 3), (200, 8), (60, 1)])
def test_many_devices_get_less_error_than_aligning_them_on_the_best_of_many_combiners(devices, antennas):
    channels, delays, _ = draw_problem(devices, antennas)
    combiners = dense.draw_complex_normal(np.random.default_rng(1), 5000, antennas)
    combiners /= np.linalg.norm(combiners, axis=1, keepdims=True)
    aligned = np.sqrt(10) * np.abs(combiners.conj() @ channels).min(axis=2).max(axis=1, keepdims=True)
    timing, ones = Timing.of(delays), np.ones(delays.shape)
    assert (
        timing.ml_error(1 / design_and_check(channels, delays, ones), 16) <= timing.ml_error(ones / aligned, 16)
    ).all()


def test_algorithm_1_is_close_to_the_default_solver_and_keeps_constraint_24c():
    channels, delays, variances = draw_problem(4, 5, packets=6)
    variances = variances**0.05
    paper, default = (
        Timing.of(delays).ml_error(1 / design_and_check(channels, delays, variances, solver=solver), 16)
        for solver in reversed(SOLVERS)
    )
    assert (paper >= 0.999 * default).all() and np.median(paper / default) < 1.2
    design = design_transceiver(channels, delays, variances, solver="algorithm1")
    assert (np.abs(design.equalizers) ** -2 <= 1.01 * variances.max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("gap", [0, 1e-12, 9e-7])
def test_devices_that_arrive_together_are_aligned_exactly(solver, gap):
    channels, _, variances = draw_problem(4, 3, packets=1)
    gains = design_and_check(channels, np.array([[0.3, 0, 0.3 + gap, 0.8]]), variances, solver=solver)
    assert gains[0, 0] == pytest.approx(gains[0, 2], rel=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
def test_extreme_input_gives_a_feasible_design(solver):
    channels, delays, variances = draw_problem(4, 3, packets=5)
    channels[0, :, 1] *= 1e-12
    variances[1, 2] = variances[2] = 0
    channels[3, :, 1] = channels[3, :, 0]
    delays[4, -1] = 1 - 1e-15
    design_and_check(channels, delays, variances, solver=solver)


def test_the_design_follows_scale_and_device_order():
    channels, delays, variances = draw_problem(4, 5)
    gains, order = design_and_check(channels, delays, variances), [2, 0, 3, 1]
    transformed = design_and_check(1e-9 * channels[..., order], delays[:, order], 1e-24 * variances[:, order])
    np.testing.assert_allclose(transformed, 1e3 * gains[:, order], rtol=1e-4)


@pytest.mark.parametrize(
    ("argument", "value", "expected_message"),
    [
        (0, 0, "channel.*zero"),
        (0, np.nan, "finite"),
        (1, 1.0, r"delay 1.0.*\[0, 1\)"),
        (1, -0.1, "delay"),
        (2, -1, "variance"),
    ],
)
def test_invalid_input_names_the_packet_and_the_device(argument, value, expected_message):
    arguments = draw_problem(3, 2)
    arguments[argument][1, ..., 2] = value
    with pytest.raises(ValueError, match=f"packet 1, device 2.*{expected_message}"):
        design_transceiver(*arguments)
