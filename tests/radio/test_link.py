from dataclasses import dataclass

import numpy as np
import pytest
from scipy.special import exp1

from floa_flower import schemes
from floa_flower.radio import (
    Aggregate,
    Allocation,
    Analog,
    Channel,
    Link,
    NoFading,
    PathLoss,
    Replay,
    Scheme,
    Transmission,
    TruncatedInversion,
    Uplink,
)

UPDATES = np.random.default_rng(0).standard_normal((4, 1000))


@pytest.mark.parametrize(
    ("settings", "power_mw", "noise_mw"),
    [
        ({}, 10, 1e-4),
        ({"power_dbm": 20, "snr_db": 30, "noise_mw": None}, 100, 0.1),
        ({"noise_dbm_per_hz": -174, "noise_figure_db": 4, "bandwidth_hz": 1e6}, 10, 1e-11),
        ({"subcarrier_noise_dbm": -80, "channel": Channel(subcarriers=100)}, 10, 1e-6),
    ],
)
def test_power_and_noise_settings_convert_to_mw(settings, power_mw, noise_mw):
    link = Link.of(**settings)
    assert (link.power_mw, link.noise_mw) == pytest.approx((power_mw, noise_mw), rel=1e-12, abs=0)


@pytest.mark.parametrize("recipe", [schemes.paa, schemes.sca, schemes.ideal])
@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"power_mw": 5, "power_dbm": 23}, "power_mw=5 and power_dbm=23"),
        ({"noise_mw": 2, "snr_db": 7}, "noise_mw=2 and snr_db=7"),
        ({"esn0_db": 1, "noise_dbm_per_hz": -174}, "noise_dbm_per_hz=-174 and esn0_db=1"),
        ({"edge_snr_db": 2, "snr_db": 7}, "snr_db=7 and edge_snr_db=2"),
        ({"noise_figure_db": 5}, "noise_figure_db=5 requires noise_dbm_per_hz"),
        ({"esn0_db": "banana"}, "esn0_db.*'banana'"),
        ({"snr": 5}, "did you mean snr_db"),
        ({"bandwidth_hz": 0}, "bandwidth_hz"),
        ({"free_side_information": "no"}, "true or false"),
    ],
)
def test_an_invalid_link_raises_a_descriptive_error(recipe, settings, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        recipe(**settings)


def test_a_textbook_cell_gives_its_published_snr_and_airtime():
    """Zhu, Wang and Huang (2020): 0.1 W over 1,000 subcarriers, -80 dBm on each, exponent 3, 10% truncation."""
    at_100_m = PathLoss(exponent=3, reference_m=1, nearest_m=100, farthest_m=100, shadowing_db=0)
    channel = Channel(path_loss=at_100_m, subcarriers=1000)
    cell = {"power_mw": 100, "subcarrier_noise_dbm": -80, "bandwidth_hz": 1e6, "channel": channel}
    update = np.random.default_rng(0).standard_normal((1, 55_210))
    result = schemes.baa(cutoff=-np.log(0.9), **cell).aggregate(update)
    assert result.received_snr_db == pytest.approx(7.506, abs=0.002)
    assert result.symbols - result.side_symbols == pytest.approx(55_210)
    assert result.airtime_s == pytest.approx(0.0552, abs=1e-4)
    nonzero = result.estimate != 0  # Measure the noise in the estimate. The real part has half of it.
    measured = np.var(update[0, nonzero]) / (2 * np.mean((result.estimate - update[0])[nonzero] ** 2))
    assert 10 * np.log10(measured) == pytest.approx(7.5, abs=0.1)


def test_side_information_costs_16_bits_at_the_ergodic_rate():
    charged, free = (schemes.baa(snr_db=10, free_side_information=value).aggregate(UPDATES) for value in (False, True))
    side = 4 * 2 * 16 * np.log(2) / (np.exp(0.1) * exp1(0.1))
    assert (charged.side_symbols, charged.symbols) == pytest.approx((side, 1000 + side))
    assert (free.side_symbols, free.symbols, free.airtime_s) == (0, 1000, 1000 / 14_000)
    assert charged.airtime_s - free.airtime_s == pytest.approx(side / 14_000)
    assert charged.energy_j - free.energy_j == pytest.approx(0.01 * side / 14_000)


def test_circuit_power_is_spent_while_a_device_is_on_the_air():
    baseline, with_circuit = (schemes.paa(circuit_mw=value).aggregate(UPDATES) for value in (0, 50))
    assert 0 < with_circuit.active.sum() < 4
    on_air_s = (1000 * with_circuit.active + with_circuit.side_symbols / 4) / 14_000
    np.testing.assert_allclose(with_circuit.device_energy_j - baseline.device_energy_j, 0.05 * on_air_s)
    np.testing.assert_array_equal(with_circuit.device_power_mw, baseline.device_power_mw)


@pytest.mark.parametrize("name", sorted(set(schemes.__all__) - {"ideal"}))
def test_under_esn0_the_error_does_not_depend_on_the_power(name):
    low_power, high_power = (
        getattr(schemes, name)(esn0_db=0, power_mw=value).aggregate(UPDATES) for value in (1, 1000)
    )
    fixed = getattr(schemes, name)(esn0_db=30).aggregate(UPDATES)
    assert high_power.channel_mse == pytest.approx(
        low_power.channel_mse, rel=1e-3
    ) and high_power.symbols == pytest.approx(low_power.symbols)
    tolerance_db = 1 if name in ("joint_lmmse", "ris") else 1e-3  # Their designs depend on the noise.
    assert fixed.received_snr_db == pytest.approx(high_power.received_snr_db + 30, abs=tolerance_db)


def test_costs_and_errors_are_derived_from_a_custom_uplinks_transmission():
    @dataclass(frozen=True)
    class DoubleLengthUplink(Uplink):
        def transmit(self, signals, weights, round):
            return Transmission(signals.weighted_sum(weights) + 1, weights > 0, 2 * signals.entries, np.full(4, 5.0))

    result = Scheme(
        Analog(), DoubleLengthUplink(link=Link.of(bandwidth_hz=1000, channel=Channel(NoFading())))
    ).aggregate(UPDATES)
    assert (result.airtime_s, result.energy_j, result.mse, result.channel_mse) == pytest.approx((2, 0.04, 1, 1))
    assert np.isnan(result.predicted_mse)


def test_max_power_is_measured_and_not_the_limit():
    class OverpoweredRule(TruncatedInversion):
        def allocate(self, demand):
            return Allocation(np.array([[1.0], [300], [2], [0]]), 1.0)

    scheme = schemes.paa(power_rule=OverpoweredRule(), free_side_information=True)
    assert scheme.aggregate(np.sign(UPDATES)).to_row()["max_power_mw"] == pytest.approx(300**2)
    empty = np.zeros(0)
    assert Aggregate(np.zeros(3), empty > 0, empty > 0, empty, empty).max_power_mw == 0


@pytest.mark.parametrize(("entry_count", "expected"), [(1, 14), (14, 14), (15, 28)])
def test_symbols_count_whole_blocks(entry_count, expected):
    result = schemes.baa(block_symbols=14).aggregate(UPDATES[:, :entry_count])
    assert result.symbols - result.side_symbols == pytest.approx(expected)


@pytest.mark.parametrize("block_symbols", [1, 14])
@pytest.mark.parametrize("name", schemes.__all__)
def test_airtime_is_symbols_over_bandwidth(name, block_symbols):
    result = getattr(schemes, name)(block_symbols=block_symbols, bandwidth_hz=3000).aggregate(UPDATES[:, :15])
    assert result.symbols / 3000 == result.airtime_s


@pytest.mark.parametrize(
    ("path_loss", "edge_loss_db"),
    [(None, 0), (PathLoss(), 30 * np.log10(2)), (PathLoss.urban(), 128.1 + 37.6 * np.log10(0.25))],
)
def test_edge_snr_sets_the_noise_from_the_loss_at_the_farthest_distance(path_loss, edge_loss_db):
    link = Link.of(power_dbm=23, edge_snr_db=5, channel=Channel(path_loss=path_loss))
    assert 10 * np.log10(link.noise_mw) == pytest.approx(23 - edge_loss_db - 5)


def test_a_device_at_the_cell_edge_is_received_at_the_edge_snr():
    channel = Channel(NoFading(), PathLoss.urban(nearest_m=250, shadowing_db=0))
    update = np.random.default_rng(0).standard_normal((1, 100_000))
    result = schemes.baa(edge_snr_db=7, channel=channel).aggregate(update)
    assert result.received_snr_db == pytest.approx(7)
    assert -10 * np.log10(2 * result.nmse) == pytest.approx(7, abs=0.1)  # The real part has half of the noise.


def test_edge_snr_uses_the_weakest_nonzero_replayed_device(tmp_path):
    path = tmp_path / "gains.npy"
    np.save(path, [[0, 1e-3, 3e-5], [0, 1e-3, 4e-5]])
    for path_loss, path_gain in ((None, 1), (PathLoss(), 1 / 8)):
        link = Link.of(edge_snr_db=10, channel=Channel(Replay(path, add_path_loss=True), path_loss))
        assert link.noise_mw == pytest.approx(12.5e-10 * path_gain, rel=1e-12, abs=0)
    np.save(path, np.zeros((2, 2)))
    with pytest.raises(ValueError, match="edge_snr_db=10 requires a nonzero gain"):
        Link.of(edge_snr_db=10, channel=Channel(Replay(path)))


@pytest.mark.parametrize(
    ("path_loss", "amplitudes", "is_absolute"),
    [
        (None, None, False),
        (PathLoss(), None, False),
        (PathLoss.urban(), None, True),
        (PathLoss.carrier(), None, True),
        (PathLoss(reference_loss_db=1), None, True),
        (PathLoss(reference_m=1), None, True),
        (None, [0.11, 1e-6], False),
        (None, [0.09, 1e-6], True),
        (PathLoss(), [0.09, 1e-6], False),
    ],
)
def test_snr_db_is_rejected_with_an_absolute_gain(tmp_path, path_loss, amplitudes, is_absolute):
    channel = Channel(path_loss=path_loss)
    if amplitudes:
        np.save(tmp_path / "gains.npy", [amplitudes])
        channel = Channel(Replay(tmp_path / "gains.npy", add_path_loss=True), path_loss)
    assert channel.has_absolute_gain is is_absolute
    assert Link.of(esn0_db=0, channel=channel).esn0_db == 0
    if is_absolute:
        with pytest.raises(ValueError, match=r"snr_db=0 .*edge_snr_db or noise_mw"):
            Link.of(snr_db=0, channel=channel)
    else:
        assert Link.of(snr_db=0, channel=channel).noise_mw == 10
