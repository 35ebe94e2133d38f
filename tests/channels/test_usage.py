"""The standard models in schemes, under Flower and in experiments, and the errors for invalid settings."""

import sys

import numpy as np
import pytest
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from floa_flower import schemes
from floa_flower.channels import Cdl, Tdl, UrbanMacro, UrbanMicro
from floa_flower.channels.ray_cache import generate_group_rays
from floa_flower.experiment import RunError, run
from floa_flower.experiment.config.options import register_options
from floa_flower.experiment.config.values import build_target
from floa_flower.radio import Channel, Link, PathLoss, Round
from tests.flower.harness import assert_same_model, run_over_the_air
from tests.radio.sites import SINGLE_SITE_SETTINGS

MODELS = {"tdl": Tdl, "cdl": Cdl, "uma": UrbanMacro, "umi": UrbanMicro}
SMALL_RUN = ("dataset=digits", "model=mlp", "devices=6", "devices_per_round=3", "workers=1", "scheme=baa")


@pytest.mark.parametrize("model", MODELS.values())
@pytest.mark.parametrize("name", [name for name in schemes.__all__ if name != "ideal"])
def test_every_scheme_runs_and_its_error_rises_with_the_noise(name, model):
    updates = np.random.default_rng(0).standard_normal((4, 200)) + 1
    settings = SINGLE_SITE_SETTINGS.get(name, {}) if model in (UrbanMacro, UrbanMicro) else {}

    def compute_mse(edge_snr_db):
        scheme = getattr(schemes, name)(channel=Channel(model()), edge_snr_db=edge_snr_db, **settings)
        result = scheme.aggregate(updates, round=2)
        return result.mse, result.airtime_s

    (quiet_mse, quiet_airtime_s), (noisy_mse, noisy_airtime_s) = compute_mse(60), compute_mse(-20)
    assert np.isfinite([quiet_mse, noisy_mse]).all()
    assert quiet_airtime_s < noisy_airtime_s if name == "digital" else quiet_mse < noisy_mse


def test_over_the_air_is_repeatable_by_seed():
    scheme = schemes.beamforming(channel=Channel(UrbanMicro(), subcarriers=1), edge_snr_db=30)
    first, second, other = (run_over_the_air("message", scheme, seed=seed) for seed in (0, 0, 1))
    assert_same_model(first.model, second.model)
    assert first.metrics["radio-mse"][0] != other.metrics["radio-mse"][0]


def test_a_resumed_run_equals_an_uninterrupted_run(tmp_path):
    overrides = (*SMALL_RUN, "link=cell", "path_loss=none", "fading=uma", "channel.subcarriers=8")
    overrides += ("fading.speed_m_per_s=3", "fading.carrier_hz=2e9")
    expected = run(*overrides, "rounds=3", f"output_dir={tmp_path}/uninterrupted")
    run(*overrides, "rounds=1", f"output_dir={tmp_path}/resumed")
    generate_group_rays.cache_clear()
    actual = run(f"resume={tmp_path}/resumed", "rounds=3")
    columns = ["loss", "mse", "energy_j"]
    np.testing.assert_array_equal(actual[columns], expected[columns])
    devices = np.genfromtxt(tmp_path / "resumed/devices.csv", delimiter=",", names=True)
    mean_gains = Channel(UrbanMacro(speed_m_per_s=3, carrier_hz=2e9)).mean_gains(Round(0, 1, np.arange(6)))
    np.testing.assert_allclose(devices["mean_gain_db"], 10 * np.log10(mean_gains), atol=1e-3)


@pytest.mark.parametrize("option", MODELS)
def test_each_option_builds_its_model_with_the_default_settings(option):
    register_options()
    node = OmegaConf.to_container(ConfigStore.instance().load(f"fading/{option}.yaml").node)
    assert build_target("fading", node) == MODELS[option]()


def test_without_the_extra_the_error_names_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sionna", None)
    with pytest.raises(ModuleNotFoundError, match=r'Tdl requires Sionna.*pip install ".\[sionna\]"'):
        Tdl()
    with pytest.raises(RunError, match=r'pip install ".\[sionna\]"'):
        run(*SMALL_RUN, "fading=uma", f"output_dir={tmp_path}/run")


@pytest.mark.parametrize("model", [UrbanMacro, UrbanMicro])
def test_an_urban_model_has_an_absolute_gain_and_refuses_a_second_path_loss(model):
    assert Channel(model()).has_absolute_gain
    with pytest.raises(ValueError, match="has an absolute gain"):
        Link.of(snr_db=10, channel=Channel(model()))
    with pytest.raises(ValueError, match=r"includes a path loss.*set path_loss=none"):
        Channel(model(), PathLoss())


@pytest.mark.parametrize("model", [Tdl, Cdl])
def test_a_delay_line_model_takes_its_mean_gains_from_the_path_loss(model):
    round = Round(0, 1, np.arange(5))
    assert not Channel(model()).has_absolute_gain
    np.testing.assert_array_equal(Channel(model(), PathLoss()).mean_gains(round), PathLoss().mean_gains(round))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Tdl(profile="F"), "profile must be one of A, B, C, D, E, got 'F'"),
        (lambda: Tdl(carrier_hz=3.5), "carrier_hz must be .* got 3.5"),
        (lambda: Cdl(delay_spread_s=100), "delay_spread_s must be .* got 100"),
        (lambda: Cdl(speed_m_per_s=-1), "speed_m_per_s must be .* got -1"),
        (lambda: Cdl(round_interval_s=0), "round_interval_s must be .* got 0"),
        (lambda: UrbanMacro(farthest_m=6000), "farthest_m must be .* at most 5000, got 6000"),
        (lambda: UrbanMicro(nearest_m=5), "nearest_m must be .* at least 10 .* got 5"),
        (lambda: UrbanMicro(indoor_probability=80), "indoor_probability must be .* got 80"),
        (lambda: Channel(Tdl(), subcarriers=4097), "at most 4096 subcarriers, got subcarriers=4097"),
        (lambda: Channel(Tdl(subcarrier_spacing_hz=1e6), subcarriers=351), r"covers at most 3.5e\+08 Hz"),
        (lambda: schemes.blind(antennas=1025, channel=Channel(Cdl())), "at most 1024 antennas, got antennas=1025"),
        (lambda: schemes.paa(channel=Channel(Cdl())).require_size(rounds=1, devices=16385), "at most 16384 devices"),
        (lambda: Cdl().draw(Round(0, 1, np.array([16384])), range(1)), "device ids below 16384, got 16384"),
        (lambda: Cdl().draw_antennas(Round(0, 1, np.arange(10_000)), range(4096), 4), "at most 134217728 gains"),
        (lambda: schemes.sca(channel=Channel(Tdl(), subcarriers=2)), "it has one carrier"),
        (
            lambda: schemes.baa(cutoff=0, channel=Channel(UrbanMacro()), edge_snr_db=9),
            "cutoff=0 requires infinite power",
        ),
        (lambda: schemes.baa(channel=Channel(UrbanMacro())), "default noise_mw=0.0001 does not suit; set link=cell"),
    ],
)
def test_a_setting_past_a_limit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
