"""A stored run is returned only for the objects and code that produced it."""

import importlib
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp.strategy import FedAdam
from torch import nn

from floa_flower import OverTheAir, schemes
from floa_flower.experiment import RunError, read_runs, report, run, sweep
from floa_flower.experiment.config.compose import Job, compose_config
from floa_flower.experiment.runtime import jobs
from floa_flower.radio import Allocation, Encoder, Payload, TruncatedInversion
from tests.flower.harness import build_client_app, build_stock_strategy, run_federation

SMALL = ("scheme=baa", "devices=3", "workers=1", "+model.hidden=[4]")


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("edited", None)


class ClippingEncoder(Encoder):
    def __init__(self, bounds):
        self.bounds = bounds

    def encode(self, update, sender):
        return Payload(update.clip(*self.bounds))


def build_linear_model(last_bias):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model[1].bias.data[-1] = last_bias
    return model


@pytest.mark.parametrize(
    "build_objects",
    [
        lambda value: {"encoder": ClippingEncoder((-value, value))},
        lambda value: {"strategy": partial(FedAdam, eta=value)},
        lambda value: {"transform": partial(torch.clamp, max=value)},
        lambda value: {"model": partial(build_linear_model, value)},
    ],
    ids=["tuple attribute", "partial strategy", "partial transform", "one initial weight"],
)
def test_a_changed_object_is_refused_and_an_equal_one_is_reused(build_objects):
    def run_with(value):
        return run(*SMALL[:3], "rounds=1", output_dir="out", **build_objects(value))

    assert run_with(0.1).equals(run_with(0.1))
    with pytest.raises(RunError, match=r"has changed|transform\.given was .*0\.1.* is .*0\.2"):
        run_with(0.2)


@pytest.mark.parametrize(
    ("override", "definition"),
    [
        ("optimizer=edited.target", "def target(params, lr): return torch.optim.SGD(params, lr * get_factor())"),
        ("schedule._target_=edited.target", "def target(round): return get_factor()"),
        ("partition._target_=edited.target", "def target(_, count, rng): return [range(9 * get_factor())] * count"),
    ],
)
def test_an_edited_helper_function_is_refused(override, definition):
    def run_with(factor):
        Path("edited.py").write_text(f"import torch\ndef get_factor(): return {factor}\n{definition}")
        sys.modules.pop("edited", None)
        importlib.invalidate_caches()
        return run(*SMALL, "rounds=1", override, output_dir="out")

    assert run_with(1).equals(run_with(1))
    with pytest.raises(RunError, match="has changed"):
        run_with(2)


def test_an_object_that_cannot_be_compared_is_not_reused():
    encoder = ClippingEncoder((-1, 1))
    encoder.source = (number for number in range(3))
    run(*SMALL, "rounds=1", encoder=encoder, output_dir="out")
    with pytest.raises(RunError, match="refers to a generator"):
        run(*SMALL, "rounds=1", encoder=encoder, output_dir="out")


def test_reuse_rewrites_truncated_metrics():
    run(*SMALL, "rounds=4", output_dir="out")
    expected = (path := Path("out/metrics.csv")).read_text()
    path.write_text(expected[: len(expected) // 2])
    run(*SMALL, "rounds=4", output_dir="out")
    assert path.read_text() == expected


def test_matching_a_sweep_takes_a_linear_number_of_comparisons(monkeypatch):
    config = compose_config([])
    earlier = [Job(deepcopy(config) | {"seed": seed, "output_dir": str(seed)}, [], {}) for seed in range(300)]
    calls, compare = [], jobs.format_differences
    monkeypatch.setattr(jobs, "format_differences", lambda *args, **kw: calls.append(1) or compare(*args, **kw))
    matched = jobs._assign_directories(earlier[::-1], earlier, Path())
    assert [job.config["output_dir"] for job in matched] == [str(seed) for seed in range(300)][::-1]
    assert 300 <= len(calls) <= 600


def test_a_run_that_never_receives_a_device_fails_and_keeps_its_rows():
    for _ in range(2):
        with pytest.raises(RunError, match=r"no device was received.*All 2 silent rounds"):
            run(*SMALL, "rounds=2", "scheme.cutoff=50", output_dir="out")
    assert pd.read_csv(report("out") / "table.csv")[["failed", "silent_rounds"]].to_numpy().tolist() == [[1, 2]]


def test_the_report_states_the_measured_power():
    class OverpoweredRule(TruncatedInversion):
        def allocate(self, demand):
            allocation = super().allocate(demand)
            return Allocation(100 * allocation.precoders, 100 * allocation.amplitude)

    run(*SMALL, "rounds=1", "link.free_side_information=true", power_rule=OverpoweredRule(), output_dir="out")
    airtime_s = pd.read_csv("out/metrics.csv")["airtime_s"][0]
    expected_mw = 1e3 * pd.read_csv("out/devices.csv")["energy_j"].max() / airtime_s
    directory = report("out")
    assert expected_mw > 1000 and "power" in (directory / "notes.txt").read_text()
    assert pd.read_csv(directory / "table.csv")["max_device_power_mw"][0] == pytest.approx(expected_mw)


def test_a_schedule_scales_the_step_of_a_vote():
    overrides = ("scheme=obda", "scheme.cutoff=1e-9", *SMALL[1:], "schedule=step", "schedule.every=1")
    for round_count in (1, 2):
        run(*overrides, "schedule.factor=0.1", f"rounds={round_count}", output_dir=str(round_count))
    first, second = (np.load(f"{round_count}/model.npz")["1.weight"] for round_count in (1, 2))
    np.testing.assert_allclose(np.abs(second - first), 0.1 * 3e-4, rtol=1e-2)


def test_an_experiment_keeps_the_printed_division_and_an_absolute_gain_refuses_esn0():
    assert compose_config(["scheme=baa"])["scheme"]["divide_by"] == "transmitters"
    assert compose_config(["scheme=baa", "experiment=moaa_mnist"])["scheme"]["divide_by"] == "all"
    with pytest.raises(RunError, match="edge_snr_db"):
        run(*SMALL, "link=cell", "esn0_db=0")


def test_a_swept_loss_does_not_replace_the_loss_column():
    rows = sweep(*SMALL, "rounds=1", "loss=cross_entropy,mse")
    assert list(rows["loss_function"]) == ["CrossEntropy", "SquaredError"] and (rows["loss"] > 0).all()


def test_only_the_seeds_of_one_app_are_pooled():
    for algorithm, seed in (("fedavg", 0), ("fedavg", 1), ("scaffold", 2)):
        directory = f"out/{seed}"
        run_federation(
            "message",
            OverTheAir(build_stock_strategy("message"), schemes.baa(), seed, output_dir=directory),
            build_client_app("message"),
            train_config=ConfigRecord({"algorithm": algorithm, "seed": seed, "save-path": f"{directory}/model.pt"}),
            evaluate_fn=lambda *_: MetricRecord({"accuracy": 0.5}),
        )
    table = pd.read_csv(report("out") / "table.csv")
    assert dict(zip(table["config"], table["runs"], strict=True)) == {
        "baa, algorithm=fedavg": 2,
        "baa, algorithm=scaffold": 1,
    }


class MaskedModel(nn.Linear):
    def __init__(self, scale):
        super().__init__(64, 10)
        self.weight.data *= scale
        self.register_buffer("mask", torch.rand(64) > 0.5)

    def forward(self, inputs):
        return super().forward(inputs.flatten(1) * self.mask)


@pytest.mark.parametrize(("scales", "config_count"), [((1, 1), 1), ((1, 30), 2)])
def test_seeds_are_pooled_only_if_their_models_got_the_same_arguments(scales, config_count):
    for seed, scale in enumerate(scales):
        run(*SMALL[:3], "rounds=1", f"seed={seed}", model=partial(MaskedModel, scale), output_dir=f"runs/{seed}")
    assert read_runs("runs")["config"].nunique() == config_count


def test_a_model_factory_may_read_options_that_contain_the_seed():
    options = {"width": 10}
    for options["seed"] in (0, 1):
        overrides = (*SMALL[:3], "rounds=1", f"seed={options['seed']}")
        run(*overrides, model=lambda: MaskedModel(options["width"]), output_dir=f"runs/{options['seed']}")
    assert read_runs("runs")["config"].nunique() == 1
