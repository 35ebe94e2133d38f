"""Normalization statistics over the air, against the exact mean and the closed form of the noise."""

import numpy as np
import pytest

from floa_flower import OverTheAir, schemes
from floa_flower.parameters.classification import classify_tensors
from floa_flower.parameters.layout import Layout
from floa_flower.radio import Memory
from floa_flower.rounds import Jammer
from floa_flower.rounds.network import Network
from floa_flower.rounds.round import run_round
from tests.flower.harness import APIS, assert_same_model, build_client_app, build_stock_strategy, run_federation
from tests.rounds.harness import FLAT


def build_model(channels):
    variances = np.geomspace(1e-2, 10, channels, dtype=np.float32)
    layer = {
        "running_mean": np.zeros(channels, np.float32),
        "running_var": variances,
        "num_batches_tracked": np.array(0),
    }
    return {"weight": np.ones((4, 5), np.float32)} | {f"{i}.{name}": t for i in (1, 2) for name, t in layer.items()}


def train(model, device):
    return {
        name: np.asarray(tensor + 1 + device) if tensor.ndim == 0 else tensor * 0.9 + 0.01 * device
        for name, tensor in model.items()
    }


def run_with(scheme, model, replies, **roles):
    layout, count = Layout(model, classify_tensors([model])), len(replies)
    updates = [layout.compute_update(model, reply) for reply in replies]
    options = {"seed": 0, "round_number": 1, "memory": Memory(), "network": Network(**roles)}
    return run_round(scheme, layout, range(count), updates, np.ones(count), **options)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("encoding", ["mod", "server"])
def test_with_no_noise_the_statistics_are_those_of_the_exact_mean(api, encoding):
    model, scheme = build_model(6), schemes.sketched(noise_mw=0.0, channel=FLAT)
    app = build_client_app(api, train, encoding=encoding)
    exact, analog = (
        run_federation(
            api, OverTheAir(build_stock_strategy(api, model=model), scheme, statistics=kind), app, model=model
        )
        for kind in ("exact", "analog")
    )
    assert_same_model(analog.model, exact.model, rtol=1e-5)
    assert exact.metrics["radio-side-information"][0] == 5 * (1 + 26)
    assert analog.metrics["radio-side-information"][0] == 5 * (1 + 1 + 1)  # Two magnitudes, and both counters as one.


def test_the_cost_is_one_symbol_for_each_statistic_whatever_the_device_count():
    model, scheme = build_model(50), schemes.paa(free_side_information=True, channel=FLAT, bandwidth_hz=1.0)
    for count in (2, 30):
        exact, analog = (
            run_with(scheme, model, [train(model, 1)] * count, statistics=k).radio for k in ("exact", "analog")
        )
        assert analog.symbols - exact.symbols == 200
        assert analog.energy_j - exact.energy_j == pytest.approx(count * 200 * 10e-3)


@pytest.mark.parametrize(("noise_mw", "roles"), [(1.0, {}), (0.0, {"interference": Jammer(0, has_fading=False)})])
def test_the_noise_is_proportional_to_each_channels_scale(noise_mw, roles):
    model = build_model(4000)
    scale = model["1.running_var"] + model["1.running_var"].mean() / 100
    changes = {"running_mean": 0.1 * np.sqrt(scale), "running_var": 0.1 * scale}
    reply = {name: tensor + changes.get(name[2:], 1) for name, tensor in model.items()}
    scheme = schemes.paa(noise_mw=noise_mw, channel=FLAT)
    mean = run_with(scheme, model, [reply] * 4, statistics="analog", **roles).decoded.mean
    for name, change in changes.items():
        errors = (mean[f"1.{name}"] - reply[f"1.{name}"]) / change
        assert [half.var() for half in np.split(errors, 2)] == pytest.approx([1 / (2 * 10 * 4**2)] * 2, rel=0.1)


@pytest.mark.parametrize("name", ["sketched", "obda", "blind", "beamforming"])
def test_variances_stay_positive_under_heavy_noise(name):
    model = build_model(200)
    replies = [{key: tensor * 0 + 1e-3 * (tensor.ndim > 0) for key, tensor in model.items()}] * 3
    mean = run_with(getattr(schemes, name)(snr_db=-20), model, replies, statistics="analog").decoded.mean
    assert (mean["1.running_var"] > 0).all() and (mean["1.running_mean"] < 0).any()


def test_a_frozen_layer_gets_no_noise_and_interference_collapses_no_variance():
    model = build_model(200)
    reply = model | {"1.running_var": model["1.running_var"] * np.float32(0.1)}
    mean = run_with(schemes.hierarchical(cells=16, noise_mw=0.0), model, [reply] * 20, statistics="analog").decoded.mean
    assert (mean["2.running_var"] == model["2.running_var"]).all() and not mean["1.running_mean"].any()
    assert 1e-2 < np.min(mean["1.running_var"] / reply["1.running_var"]) != pytest.approx(1)


def test_it_is_refused_where_it_cannot_act():
    with pytest.raises(ValueError, match="OrthogonalUplink has no aligned sum"):
        OverTheAir(build_stock_strategy("message"), schemes.digital(), statistics="analog")
    with pytest.raises(ValueError, match="has no effect: the model has no normalization variances"):
        run_with(schemes.baa(), model := {"weight": np.ones(3)}, [model], statistics="analog")
