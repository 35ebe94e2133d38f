"""The checks that every recipe must pass."""

import numpy as np
import pytest
from scipy.special import exp1

from floa_flower import schemes
from floa_flower.radio import Channel, PathLoss, Replay
from tests.flower.harness import APIS, MODEL, assert_same_model, build_client_app, run_over_the_air, train_toward_target
from tests.radio.devices import all_libraries, assert_same_rounds, keep_tensors_in_torch, record_transfers, to_strict
from tests.radio.sites import SINGLE_SITE_SETTINGS

pytestmark = pytest.mark.parametrize("name", schemes.__all__)

TRUNCATED_INVERSION = ("paa", "iaa", "baa", "obda", "rotated", "a_dsgd", "sketched", "low_rank", "hierarchical")
# The highest mean power over Rayleigh fading, as a fraction of the limit. Other schemes reach the limit in every round.
MEAN_POWER_FRACTIONS = dict.fromkeys(TRUNCATED_INVERSION, 1) | {
    "sketched": 1 / 2**2,  # The limit applies to the ceiling, which is headroom=2 times the mean magnitude.
    "cotaf": 0.223 * exp1(0.223),  # Only a fade at cutoff=0.223 requires the full power.
    "digital": np.exp(-0.1),  # Full power, except below cutoff=0.1.
}


def draw_updates(devices, entries, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.standard_normal((devices, entries)) * rng.uniform(0.5, 2, (devices, 1)) + 0.3).astype(np.float32)


def build_scheme(name, **link):
    return getattr(schemes, name)(**link)


def flatten_model(model):
    return np.concatenate(list(model.values()), axis=None)


def test_the_error_is_that_of_the_estimate_against_the_true_mean(name):
    rows, weights = draw_updates(6, 20_001), np.arange(1, 7)
    result, true_mean = build_scheme(name, snr_db=10).aggregate(rows, weights), weights @ rows / weights.sum()
    assert result.mse == pytest.approx(np.mean((result.estimate - true_mean) ** 2), rel=1e-5, abs=1e-12)
    assert result.nmse == pytest.approx(result.mse / np.mean(true_mean**2), rel=1e-5)


def test_the_predicted_error_is_the_mean_over_the_noise(name):
    scheme, rows = build_scheme(name, snr_db=-5), draw_updates(4, 6000)
    results = [scheme.aggregate(rows, seed=seed) for seed in range(8)]
    ratios = [(result.mse + 1e-30) / (result.predicted_mse + 1e-30) for result in results]
    if name in ("a_dsgd", "fsk_vote"):
        assert np.isnan(ratios).all()
    else:
        assert np.mean(ratios) == pytest.approx(1, abs=0.15)


def measure_powers_mw(name, rows, **link):
    """Return the (rounds, devices) powers under path loss and a limit of 3 mW."""
    is_averaged = name in MEAN_POWER_FRACTIONS
    channel = Channel(path_loss=PathLoss(), subcarriers=32 if is_averaged else 1)
    scheme, memory, powers_mw = build_scheme(name, power_mw=3, channel=channel, **link), None, []
    for number in range(1, 101 if is_averaged else 6):
        result = scheme.aggregate(rows, [1, 5, 2, 1, 1], round=number, memory=memory)
        memory = result.memory
        powers_mw.append(result.device_power_mw)
        assert (1e3 * result.device_energy_j <= result.device_power_mw * result.airtime_s * (1 + 1e-9)).all()
    return np.array(powers_mw)


def test_no_device_exceeds_the_power_limit(name):
    powers_mw = measure_powers_mw(name, draw_updates(5, 3200), snr_db=10)
    if name in TRUNCATED_INVERSION:
        assert powers_mw.mean(axis=0).max() <= 3 * 1.06
    else:
        assert powers_mw.max() <= 3 * (1 + 1e-9)


def test_the_highest_power_device_spends_what_its_power_control_specifies(name):
    # Equal magnitudes and noiseless pilots make sketched's ceiling exact. 512 entries fit in one packet.
    powers_mw = measure_powers_mw(name, np.sign(draw_updates(5, 512)), snr_db=60, free_side_information=True)
    if name in MEAN_POWER_FRACTIONS:
        assert powers_mw[1:].mean(axis=0).max() == pytest.approx(3 * MEAN_POWER_FRACTIONS[name], rel=0.06)
    else:
        assert powers_mw.max(axis=1) == pytest.approx(0 if name == "ideal" else 3, rel=1e-6)


def test_the_seed_and_the_memory_determine_a_round(name):
    scheme, rows = build_scheme(name, snr_db=10), draw_updates(4, 300)
    memory = scheme.aggregate(rows).memory
    first, repeated, other = (scheme.aggregate(rows, seed=seed, round=2, memory=memory).estimate for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert name == "ideal" or (first != other).any()


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (3, 1), (2, 2), (3, 7), (17, 33)])
@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e12])
def test_any_size_gives_a_finite_result(name, shape, size):
    scheme, memory = build_scheme(name), None
    for number in (1, 2):
        result = scheme.aggregate(np.float32(size) * draw_updates(*shape), round=number, memory=memory)
        memory = result.memory
        assert result.estimate.shape == shape[1:] and result.estimate.dtype == np.float32
        assert np.isfinite([*result.estimate, result.mse, result.energy_j, result.airtime_s]).all()
        assert size or not result.estimate.any()


def test_a_blocked_device_does_not_transmit_or_change_the_result(name, tmp_path):
    gains = np.random.default_rng(0).standard_normal((30, 5, 128)).view(complex)
    results = []
    for devices in (4, 5):
        np.save(tmp_path / "h.npy", (gains * np.array([1, 1, 1, 1, 1e-25])[:, None])[:, :devices])
        channel = Channel(Replay(tmp_path / "h.npy", "rounds,devices,antennas"))
        scheme = build_scheme(name, channel=channel, **SINGLE_SITE_SETTINGS.get(name, {}))
        results.append(scheme.aggregate(draw_updates(5, 100)[:devices]))
    baseline, blocked = results
    if name == "ideal":
        assert blocked.active.all() and not blocked.blocked.any()
    else:
        assert list(blocked.blocked) == [False] * 4 + [True]
        assert not blocked.active[4] and blocked.device_energy_j[4] == 0
        np.testing.assert_array_equal(blocked.estimate, baseline.estimate)
        assert blocked.symbols == baseline.symbols


@all_libraries
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float32, 1e-3)])
def test_updates_on_a_device_give_numpys_result(name, upload, dtype, tolerance, monkeypatch):
    keep_tensors_in_torch(monkeypatch)
    rows = draw_updates(5, 1301).astype(dtype)
    rows[:, :40] = 0
    assert_same_rounds(build_scheme(name, snr_db=10), rows, upload, np.arange(1, 6), tolerance)


def test_no_array_of_devices_by_entries_goes_to_the_host(name, monkeypatch):
    (devices, entries), scheme, memory = (40, 2001), build_scheme(name, snr_db=10), None
    rows, sizes = to_strict(draw_updates(devices, entries)), record_transfers(monkeypatch)
    for number in (1, 2):
        memory = scheme.aggregate(rows, round=number, memory=memory).memory
    assert max(sizes) <= 3 * entries
    assert sum(sizes) <= 2 * 10 * entries and len(sizes) < devices  # Nor does it go row by row.


@pytest.mark.parametrize("api", APIS)
def test_flower_rounds_equal_scheme_aggregate_with_and_without_the_mod(name, api):
    scheme, model, memory, results = build_scheme(name, snr_db=10), MODEL, None, []
    for number in (1, 2, 3):
        rows = [flatten_model(model) - flatten_model(train_toward_target(model, device)) for device in range(5)]
        results.append(scheme.aggregate(rows, 10 + np.arange(5), seed=3, round=number, memory=memory))
        stepped, memory = flatten_model(model) - results[-1].estimate, results[-1].memory
        model = {"weight": stepped[:60].reshape(6, 10), "bias": stepped[60:]}
    for encoding in ("mod", "server"):
        outcome = run_over_the_air(api, scheme, build_client_app(api, encoding=encoding), seed=3)
        assert_same_model(outcome.model, model)
        assert outcome.metrics["radio-energy-j"] == [result.energy_j for result in results]
        assert outcome.metrics["radio-mse"] == pytest.approx([result.mse for result in results], rel=1e-4, abs=1e-12)


def test_through_the_mod_the_error_is_unbiased_and_within_about_a_tenth(name):
    rows, models = draw_updates(3, 4000), []

    def train(model, device):
        models.extend([model["w"]] * (device == 0))
        return {"w": model["w"] - rows[device]}

    app = build_client_app("message", train, examples=lambda device: 1)
    outcome = run_over_the_air(
        "message", build_scheme(name, snr_db=10), app, model={"w": np.zeros(4000)}, nodes=3, rounds=40
    )
    errors = np.mean((np.diff([*models, outcome.model["w"]], axis=0) + rows.mean(axis=0, dtype=float)) ** 2, axis=1)
    if name == "ideal":
        assert max(outcome.metrics["radio-nmse"]) < 1e-20
    else:
        ratios = outcome.metrics["radio-mse"] / errors
        assert ratios.mean() == pytest.approx(1, abs=0.05) and ratios.std() < 0.12
