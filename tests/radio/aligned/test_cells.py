from dataclasses import replace

import numpy as np
import pytest
from scipy.special import exp1

from floa_flower import schemes
from floa_flower.radio import (
    Analog,
    Beamforming,
    Channel,
    HierarchicalUplink,
    NoFading,
    PathLoss,
    PeakInversion,
    PerfectAlignment,
    Replay,
    Round,
    Scheme,
    ThresholdRule,
    TruncatedInversion,
)
from floa_flower.radio.cells.layout import CellularPathLoss
from floa_flower.rounds.costs import compute_pilot_cost

DEVICES, ROUND = 12, Round(0, 1, np.arange(12))
WEIGHTS = np.arange(1, 13) / 78
UPDATES = np.random.default_rng(0).standard_normal((DEVICES, 600)) * np.linspace(0.5, 2, DEVICES)[:, None] + 0.3
PATH_LOSS = PathLoss(shadowing_db=0)
# The centroids of the quarters of the ring from 10 m to 100 m.
STATIONS = 4 / (3 * np.pi) * (100**3 - 10**3) / (100**2 - 10**2) * np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j])
DISTANCES_M = np.abs(PATH_LOSS.draw_positions(ROUND)[:, None] - STATIONS)
MEMBERS = DISTANCES_M.min(axis=1, keepdims=True) == DISTANCES_M  # (devices, cells)
MEAN_GAINS = (np.maximum(DISTANCES_M, 10) / 50) ** -3


def compute_inversion(signal_powers, channel, mean_gains=MEAN_GAINS):
    """Return the (devices, cells) gains g, the (devices,) precoders b and the (cells,) amplitudes a, at 10 mW."""
    plain = replace(channel, path_loss=None)
    serving_fades = plain.draw(ROUND, range(1)).gains[:, 0]
    other_fades = np.hstack([plain.draw_path(ROUND, f"device to station {cell}", range(1))[:, 0] for cell in range(4)])
    gains = np.sqrt(mean_gains) * np.where(MEMBERS, serving_fades, other_fades)
    amplitudes = np.sqrt(10 / np.max(MEMBERS * signal_powers[:, None] * exp1(0.5) / mean_gains, axis=0))
    return gains, (np.abs(serving_fades[:, 0]) ** 2 >= 0.5) * (MEMBERS @ amplitudes) / gains[MEMBERS], amplitudes


@pytest.mark.parametrize("band", ["shared", "separate"])
@pytest.mark.parametrize("power_rule", [None, ThresholdRule()])
@pytest.mark.parametrize("path_loss", [None, PathLoss()])
def test_one_cell_is_the_aligned_link(band, power_rule, path_loss):
    channel = Channel(path_loss=path_loss, subcarriers=3, estimation_error=0.1)
    settings = {"snr_db": 10, "entries_per_symbol": 2, "channel": channel, "power_rule": power_rule}
    scheme, aligned = schemes.hierarchical(cells=1, band=band, **settings), schemes.baa(**settings)
    result, expected = scheme.aggregate(UPDATES, WEIGHTS), aligned.aggregate(UPDATES, WEIGHTS)
    np.testing.assert_allclose(result.estimate, expected.estimate, atol=1e-12)
    assert result.to_row() == pytest.approx(expected.to_row()) and scheme.conditions() == aligned.conditions()


@pytest.mark.parametrize("path_loss", [None, PATH_LOSS])
def test_the_estimate_is_the_weighted_mean_of_what_the_stations_receive(path_loss):
    channel, rows = Channel(path_loss=path_loss), DEVICES * WEIGHTS[:, None] * UPDATES
    signals = rows - rows.mean()
    mean_gains = MEAN_GAINS if path_loss else MEAN_GAINS / MEAN_GAINS[MEMBERS][:, None]
    gains, precoders, amplitudes = compute_inversion(np.mean(signals**2, axis=1), channel, mean_gains)
    sent = precoders != 0
    sums = ((gains.T * precoders) @ signals).real / amplitudes[:, None] + MEMBERS[sent].sum(axis=0)[
        :, None
    ] * rows.mean()
    result = schemes.hierarchical(noise_mw=0, channel=channel).aggregate(UPDATES, WEIGHTS)
    np.testing.assert_allclose(result.estimate, sums[sent @ MEMBERS].sum(axis=0) / (DEVICES * WEIGHTS @ sent))
    np.testing.assert_allclose(result.device_power_mw, np.abs(precoders) ** 2 * np.mean(signals**2, axis=1))


@pytest.mark.parametrize("band", ["shared", "separate"])
def test_the_error_for_independent_unit_signals_has_its_closed_form(band):
    channel, signs = Channel(path_loss=PATH_LOSS), np.random.default_rng(1).choice([-1.0, 1.0], (DEVICES, 50_000))
    link = schemes.baa(noise_mw=4, channel=channel, free_side_information=True).link
    uplink = HierarchicalUplink(
        PerfectAlignment(), TruncatedInversion(), divide_by="transmitters", band=band, link=link
    )
    result = Scheme(Analog(), uplink).aggregate(signs)
    gains, precoders, amplitudes = compute_inversion(np.ones(DEVICES), channel)
    sent = precoders != 0
    scales = (sent @ MEMBERS) / amplitudes / sent.sum()
    # A device's signal leaks into several stations, so its leaks add before they are squared.
    interference = np.sum(((gains * precoders[:, None]).real * ~MEMBERS @ scales) ** 2) * (band == "shared")
    error = np.mean((result.estimate - signs[sent].mean(axis=0)) ** 2)
    assert error == pytest.approx(interference + 4 / 2 * np.sum(scales**2), rel=0.02)
    serving_snr = np.abs(gains[MEMBERS] * precoders)[sent] ** 2 / 4
    assert result.received_snr_db == pytest.approx(10 * np.log10(serving_snr.mean()))


def test_the_interference_has_no_mean_without_fading():
    scheme = schemes.hierarchical(noise_mw=0, channel=Channel(NoFading()))
    rows = np.tile([1.0, -1.0], (DEVICES, 1))
    estimates = [scheme.aggregate(rows, seed=seed).estimate[0] for seed in range(40)]
    assert np.std(estimates) > 0.01 and np.mean(estimates) == pytest.approx(1, abs=3 * np.std(estimates) / 40**0.5)


@pytest.mark.parametrize("cells", [2, 4, 64, 1024])
def test_weights_are_exact_and_only_cells_with_a_device_take_symbols(cells):
    channel = Channel(NoFading(), PathLoss())
    result = schemes.hierarchical(cells=cells, band="separate", noise_mw=0, channel=channel).aggregate(UPDATES, WEIGHTS)
    np.testing.assert_allclose(result.estimate, WEIGHTS @ UPDATES, atol=1e-12)
    occupied_count = len(set(CellularPathLoss(cells=cells).draw_station_distances(ROUND).argmin(axis=1)))
    assert result.symbols == 600 * occupied_count


def test_empty_cells_add_no_noise():
    scheme = schemes.hierarchical(cells=64, noise_mw=2, channel=Channel(NoFading()))
    assert scheme.aggregate(UPDATES[:1]).predicted_mse == pytest.approx(UPDATES[0].var() * 2 / (2 * 10))


def test_side_information_and_pilots_go_to_the_own_station_and_separate_bands_cost_only_airtime():
    link = {"noise_mw": 1, "circuit_mw": 5, "pilot_symbols": 2, "channel": Channel(NoFading(), PATH_LOSS)}
    shared, separate = (schemes.hierarchical(band=band, **link).aggregate(UPDATES) for band in ("shared", "separate"))
    side_symbols = np.sum(2 * 16 / np.log2(1 + 10 * MEAN_GAINS[MEMBERS]))
    assert (shared.symbols, separate.symbols) == pytest.approx((600 + side_symbols, 4 * 600 + side_symbols))
    np.testing.assert_allclose(separate.device_energy_j, shared.device_energy_j)
    seconds = DEVICES * 2 / 14_000
    pilot_cost = compute_pilot_cost(schemes.hierarchical(**link), 600, range(DEVICES), (), 1)
    assert pilot_cost == pytest.approx((seconds, 0.015 * seconds))


def test_the_noise_of_edge_snr_is_that_of_one_cell_and_a_copy_keeps_the_layout():
    link = {"edge_snr_db": 5, "channel": Channel(path_loss=PathLoss.urban())}
    uplink = schemes.hierarchical(cells=9, **link).uplink
    assert uplink.link.noise_mw == schemes.baa(**link).link.noise_mw
    assert replace(uplink, link=replace(uplink.link)) == uplink
    assert replace(uplink, cells=3) == schemes.hierarchical(cells=3, **link).uplink


def test_each_cell_has_its_own_power_rule_memory():
    rule, channel = PeakInversion(0.5, adaptive=False), Channel(NoFading(), PATH_LOSS)
    scheme = schemes.hierarchical(power_rule=rule, channel=channel, free_side_information=True)
    first = scheme.aggregate(UPDATES)
    second = scheme.aggregate(UPDATES / 10, round=2, memory=first.memory)
    np.testing.assert_allclose(np.max(MEMBERS * first.device_power_mw[:, None], axis=0), 0.5 * 10)
    np.testing.assert_allclose(second.device_power_mw, first.device_power_mw / 100)


@pytest.mark.parametrize("cells", [1, 2, 7, 8, 30])
def test_the_stations_serve_similar_numbers_of_devices(cells):
    distances_m = CellularPathLoss(cells=cells).draw_station_distances(Round(0, 1, np.arange(20_000)))
    counts = np.bincount(distances_m.argmin(axis=1))
    np.testing.assert_allclose(counts, np.full(cells, 20_000 / cells), rtol=0.25)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cells": 0}, "cells must be an integer of at least 1, got 0"),
        ({"cells": 1025}, "cells must be at most 1024, got 1025"),
        ({"band": "both"}, "band must be one of shared, separate, got 'both'"),
        ({"power_rule": Beamforming()}, "cells=4 cannot combine with power_rule=Beamforming"),
        ({"power_rule": ThresholdRule(), "cutoff": 0.1}, "cutoff=0.1 has no effect"),
        ({"channel": Channel(path_loss=type("Custom", (PathLoss,), {})())}, "cells=4 requires a plain PathLoss"),
    ],
)
def test_invalid_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        schemes.hierarchical(**settings)


def test_a_gain_file_is_refused(tmp_path):
    np.save(tmp_path / "h.npy", np.ones((2, 6)))
    with pytest.raises(ValueError, match="cells=4 cannot combine with Replay"):
        schemes.hierarchical(channel=Channel(Replay(tmp_path / "h.npy")))


def test_each_separate_band_is_padded_to_whole_blocks_and_the_link_compares_equal():
    link = {"block_symbols": 14, "free_side_information": True, "channel": Channel(path_loss=PathLoss())}
    shared, separate = (schemes.hierarchical(band=band, **link) for band in ("shared", "separate"))
    one, four = (scheme.aggregate(np.random.default_rng(0).standard_normal((40, 15))) for scheme in (shared, separate))
    assert (one.symbols, four.symbols, four.energy_j) == (28, 4 * 28, pytest.approx(one.energy_j))
    assert shared.conditions() == schemes.baa(**link).conditions()
