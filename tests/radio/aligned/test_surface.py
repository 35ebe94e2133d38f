import itertools
from dataclasses import replace

import numpy as np
import pytest

from floa_flower import schemes
from floa_flower.radio import (
    Channel,
    Fading,
    Link,
    NoFading,
    PathLoss,
    PowerRule,
    Rayleigh,
    Replay,
    Round,
    Surface,
    SurfaceBeamforming,
)
from floa_flower.radio.surface.design import design_surface
from floa_flower.rounds.costs import compute_pilot_cost

WEIGHTS = np.array([1.0, 4, 2, 6, 3, 4]) / 20
UPDATES = np.random.default_rng(0).standard_normal((6, 4000)) * np.linspace(0.5, 2, 6)[:, None] + 0.3
NEAR = {"elements": 16, "x_m": 0.4}  # Each element has 9% of the direct path's amplitude.


def draw_paths(devices, antennas, elements, subcarriers=1, seed=0):
    shape = (devices, subcarriers, antennas, 2 + 2 * elements)
    return np.random.default_rng(seed).standard_normal(shape).view(complex)


def build_round(devices, number=1):
    return Round(0, number, np.arange(devices))


def compute_objective(power_gains, weights, selected, noise):
    """Return J for (..., devices) values of |f^H h|^2."""
    cost = np.max(weights[selected] ** 2 / power_gains[..., selected], axis=-1)
    return 4 * weights[~selected].sum() ** 2 + noise * cost / weights[selected].sum() ** 2


def search_subsets(power_gains, weights, noise):
    subsets = [np.array(mask) for mask in itertools.product([False, True], repeat=len(weights)) if any(mask)]
    return min(compute_objective(power_gains, weights, mask, noise).min() for mask in subsets)


def compute_power_gains(paths, design):
    return np.abs(np.einsum("sn,ksnl,l->sk", design.combiners.conj(), paths, design.reflections)) ** 2


@pytest.mark.parametrize("elements", [0, 1, 40, 500])
def test_one_device_on_one_antenna_gets_the_sum_of_the_path_magnitudes(elements):
    paths = draw_paths(1, 1, elements)
    design = design_surface(paths, np.ones(1), 0.1)
    assert np.sqrt(compute_power_gains(paths, design)) == pytest.approx(np.abs(paths).sum(), rel=1e-3)


@pytest.mark.parametrize("noise", [0, 1e-12])
def test_all_devices_are_selected_as_the_noise_vanishes(noise):
    paths = draw_paths(6, 2, 4) * np.geomspace(1, 1e-3, 6)[:, None, None, None]
    assert design_surface(paths, WEIGHTS, noise).selected.all()
    assert not design_surface(paths, WEIGHTS, 1.0).selected.all()


@pytest.mark.parametrize("phase_bits", [None, 1, 3])
def test_the_design_is_feasible_and_has_its_objective_and_the_best_subset(phase_bits):
    paths = draw_paths(6, 3, 7, subcarriers=2) * np.geomspace(1, 0.03, 6)[:, None, None, None]
    design = design_surface(paths, WEIGHTS, 1.0, phase_bits)
    power_gains = compute_power_gains(paths, design)
    objectives = [compute_objective(power_gains[s], WEIGHTS, design.selected[s], 1.0) for s in range(2)]
    assert design.objective == pytest.approx(np.mean(objectives))
    assert objectives == pytest.approx([search_subsets(gains, WEIGHTS, 1.0) for gains in power_gains])
    assert design.reflections[0] == 1 and not design.selected.all()
    np.testing.assert_allclose([*np.abs(design.reflections), *np.linalg.norm(design.combiners, axis=1)], 1)
    if phase_bits:
        np.testing.assert_allclose(design.reflections**2**phase_bits, 1, atol=1e-12)


@pytest.mark.parametrize(("elements", "phase_bits", "level_count", "margin"), [(2, None, 90, 1.01), (8, 1, 2, 1.1)])
def test_the_objective_is_near_that_of_a_search_over_all_phases_and_subsets(elements, phase_bits, level_count, margin):
    levels = np.exp(2j * np.pi * np.arange(level_count) / level_count)
    reflections, ratios = np.array([(1, *phases) for phases in itertools.product(levels, repeat=elements)]), []
    for seed in range(6):
        paths = draw_paths(6, 1, elements, seed=seed)
        optimum = search_subsets(np.abs(reflections @ paths[:, 0, 0].T) ** 2, WEIGHTS, 10.0)
        ratios.append(design_surface(paths, WEIGHTS, 10.0, phase_bits).objective / optimum)
    assert np.mean(ratios) < margin


def test_without_elements_the_objective_is_that_of_a_search_over_all_combiners_and_subsets():
    angles, phases = np.meshgrid(np.linspace(0, np.pi / 2, 60), np.linspace(0, 2 * np.pi, 120))
    combiners = np.stack([np.cos(angles), np.sin(angles) * np.exp(1j * phases)], axis=-1).reshape(-1, 2)
    for seed in range(3):
        fades = Channel().draw(Round(seed, 1, np.arange(6)), range(1), 2).gains[:, 0]
        optimum = search_subsets(np.abs(combiners.conj() @ fades.T) ** 2, WEIGHTS, 10.0)
        result = schemes.ris(elements=0, antennas=2, snr_db=-10).aggregate(UPDATES, WEIGHTS, seed=seed)
        assert 0.95 * optimum < result.metrics["ris_objective"] < 1.001 * optimum


def test_quantizing_during_the_design_beats_rounding_after_it():
    weights, ratios = np.full(20, 0.05), []
    for seed in range(3):
        paths = draw_paths(20, 1, 24, seed=seed)
        design = design_surface(paths, weights, 1e-6)
        rounded = design._replace(reflections=np.sign(design.reflections.real))
        baseline = compute_objective(compute_power_gains(paths, rounded)[0], weights, design.selected[0], 1e-6)
        ratios.append(design_surface(paths, weights, 1e-6, phase_bits=1).objective / baseline)
    assert max(ratios) < 0.7


@pytest.mark.parametrize("subcarriers", [1, 2])
def test_the_error_against_the_selected_mean_and_the_powers_have_their_closed_forms(subcarriers):
    channel = Channel(path_loss=PathLoss(), subcarriers=subcarriers)
    scheme = schemes.ris(antennas=2, power_mw=3, noise_mw=90, free_side_information=True, channel=channel, **NEAR)
    result = scheme.aggregate(UPDATES, WEIGHTS)
    paths = Surface(**NEAR).draw_paths(channel, build_round(6), range(subcarriers), 2).gains
    design, powers_mw = design_surface(paths, WEIGHTS, 90 / 3), 0
    assert not design.selected.all() and result.metrics["ris_objective"] == pytest.approx(design.objective)
    for index, (selected, gains) in enumerate(zip(design.selected, compute_power_gains(paths, design), strict=True)):
        costs, weights = selected * WEIGHTS**2 * UPDATES.var(axis=1) / gains, selected * WEIGHTS
        errors = (result.estimate - weights @ UPDATES / weights.sum())[index::subcarriers]
        assert np.mean(errors**2) == pytest.approx(90 * costs.max() / (2 * 3 * weights.sum() ** 2), rel=0.1)
        powers_mw += 3 * costs / costs.max() / subcarriers
    np.testing.assert_allclose(result.device_power_mw, powers_mw)


@pytest.mark.parametrize("phase_bits", [None, 1])
@pytest.mark.parametrize("fading", [Rayleigh(), NoFading()])
def test_without_noise_the_estimate_is_the_weighted_mean(fading, phase_bits):
    scheme = schemes.ris(noise_mw=0, phase_bits=phase_bits, channel=Channel(fading, subcarriers=3), **NEAR)
    np.testing.assert_allclose(scheme.aggregate(UPDATES, WEIGHTS).estimate, WEIGHTS @ UPDATES, atol=1e-10)


def test_the_design_reads_the_estimates_and_the_signal_takes_the_true_paths():
    channel = Channel(estimation_error=0.1, phase_error_rad=0.3)
    paths = Surface(**NEAR).draw_paths(channel, build_round(6), range(1), 2)
    design = design_surface(paths.estimates, WEIGHTS, 0.0)
    true, estimated = (
        p[:, 0] @ design.reflections @ design.combiners[0].conj() for p in (paths.gains, paths.estimates)
    )
    means = UPDATES.mean(axis=1, keepdims=True)
    expected = WEIGHTS @ ((true / estimated).real[:, None] * (UPDATES - means) + means)
    result = schemes.ris(antennas=2, noise_mw=0, channel=channel, **NEAR).aggregate(UPDATES, WEIGHTS)
    np.testing.assert_allclose(result.estimate, expected, atol=1e-10)


def test_the_direct_path_is_the_links_and_draws_depend_only_on_the_seed_the_round_and_the_id():
    channel, round = Channel(path_loss=PathLoss.urban(), subcarriers=2, estimation_error=0.1), build_round(6)
    paths, direct = Surface().draw_paths(channel, round, range(2), 3), channel.draw(round, range(2), 3)
    np.testing.assert_array_equal([paths.gains[..., 0], paths.estimates[..., 0]], [direct.gains, direct.estimates])
    subset = Surface().draw_paths(channel, replace(round.only(np.array([4, 1])), slot=2), range(2), 3)
    np.testing.assert_allclose(subset.estimates, paths.estimates[[4, 1]], rtol=1e-12)
    assert (Surface().draw_paths(channel, round.at(2), range(2), 3).gains != paths.gains).all()


def test_a_static_channel_has_static_paths_and_a_phase_error_rotates_all_of_a_devices_paths():
    static = Channel(Rayleigh(correlation=1))
    first = Surface(4).draw_paths(static, build_round(3), range(1), 2).gains
    rotated = Surface(4).draw_paths(replace(static, phase_error_rad=1.0), build_round(3, 7), range(1), 2)
    np.testing.assert_allclose(rotated.estimates, first)
    rotations = (rotated.gains / first).reshape(3, -1)
    np.testing.assert_allclose(rotations / rotations[:, :1], 1)
    assert np.abs(rotations - 1).min() > 1e-3


def test_an_elements_mean_gain_is_the_path_loss_to_it_times_the_free_space_hop():
    path_loss, round = PathLoss.urban(shadowing_db=0), build_round(5)
    channel = Channel(path_loss=path_loss, subcarriers=16, estimation_error=0.2)
    paths = Surface(1024, x_m=60, y_m=-80, carrier_hz=3e9).draw_paths(channel, round, range(16), 1)
    wavelength_m = 299_792_458 / 3e9
    element_gain = 4 * np.pi * (wavelength_m / 2) ** 2 / wavelength_m**2
    distances_m = np.maximum(np.abs(path_loss.draw_positions(round) - (60 - 80j)), 35)
    incident_gains = 10 ** (-(128.1 + 37.6 * np.log10(distances_m / 1000)) / 10)
    expected = incident_gains * element_gain**2 * (wavelength_m / (4 * np.pi * 100)) ** 2
    for gains, factor in ((paths.gains, 1), (paths.estimates - paths.gains, 0.2)):
        np.testing.assert_allclose(np.mean(np.abs(gains[..., 1:]) ** 2, axis=(1, 2, 3)), factor * expected, rtol=0.05)


@pytest.mark.parametrize("path_loss", [None, PathLoss.urban()])
def test_the_error_falls_with_the_size_of_the_default_surface(path_loss):
    link = {"edge_snr_db": 10, "channel": Channel(path_loss=path_loss)}
    none, small, large = (schemes.ris(elements=size, **link).aggregate(UPDATES).mse for size in (0, 128, 1024))
    assert large < small / 4 and small < none / 1.3


def test_each_path_takes_a_pilot_on_each_subcarrier():
    scheme = schemes.ris(elements=40, pilot_symbols=2, bandwidth_hz=1000, channel=Channel(subcarriers=3))
    seconds = 5 * 41 * 3 * 2 / 1000
    assert compute_pilot_cost(scheme, 100, range(5), (), 1) == pytest.approx((seconds, 0.01 * seconds))


def test_the_design_reads_the_noise_from_a_replaced_link():
    scheme, link = schemes.ris(**NEAR), Link.of(snr_db=-20)
    replaced = replace(scheme, uplink=replace(scheme.uplink, link=link))
    assert replaced.aggregate(UPDATES).to_row() == schemes.ris(snr_db=-20, **NEAR).aggregate(UPDATES).to_row()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"elements": -1}, "elements must be an integer of at least 0, got -1"),
        ({"elements": 4097}, "elements must be at most 4096, got 4097"),
        ({"antennas": 0}, "antennas must be an integer of at least 1, got 0"),
        ({"phase_bits": 0}, "phase_bits must be an integer of at least 1, got 0"),
        ({"y_m": float("nan")}, "y_m must be a finite number"),
        ({"carrier_hz": 2.4}, "carrier_hz must be a finite number"),
        ({"x_m": 0}, "is 0.848 m wide and must be at least that far from the server, got x_m=0 and y_m=0.0"),
        ({"elements": 0, "phase_bits": 2}, "phase_bits=2 has no effect: elements=0"),
        ({"elements": 4096, "channel": Channel(subcarriers=512)}, r"elements\) = \(6, 512, 8, 4096\)"),
    ],
)
def test_invalid_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        schemes.ris(**settings).aggregate(UPDATES)


@pytest.mark.filterwarnings("error")
def test_a_device_with_no_gain_is_not_selected(tmp_path):
    gains = np.ones((3, 6, 2))
    gains[0, 1] = gains[1] = 0
    np.save(tmp_path / "h.npy", gains)
    scheme = schemes.ris(elements=0, antennas=2, channel=Channel(Replay(tmp_path / "h.npy", "rounds,devices,antennas")))
    assert list(scheme.aggregate(UPDATES).active) == [True, False, True, True, True, True]
    assert scheme.aggregate(UPDATES, round=2).is_silenced


def test_a_negligible_weight_does_not_change_the_objective():
    paths = draw_paths(4, 2, 3)
    expected = design_surface(paths[:3], np.full(3, 1 / 3), 0.01).objective
    assert design_surface(paths, np.array([1, 1, 1, 1e-40]) / 3, 0.01).objective == pytest.approx(expected, rel=0.01)


def test_a_wrapper_that_drops_the_surfaces_paths_is_refused():
    class Wrapper(PowerRule):
        def allocate(self, demand):
            return SurfaceBeamforming(Surface(3), antennas=1).allocate(demand)

    with pytest.raises(ValueError, match="requires the 4 paths that its draw_fades returns, got 1"):
        schemes.baa(power_rule=Wrapper()).aggregate(UPDATES)


def test_fading_that_cannot_draw_another_path_is_refused(tmp_path):
    class StatefulFading(Fading):
        def draw(self, round, blocks):
            return round.memory.setdefault("gains", round.complex_normal("gains", blocks))

    with pytest.raises(ValueError, match=r"stores \['gains'\] in round.memory"):
        schemes.ris(channel=Channel(StatefulFading())).aggregate(UPDATES)
    np.save(tmp_path / "h.npy", np.ones((2, 6)))
    with pytest.raises(ValueError, match="elements=128 cannot combine with Replay"):
        schemes.ris(antennas=1, channel=Channel(Replay(tmp_path / "h.npy")))
