import numpy as np
import pytest
from torch import nn

from floa_flower.experiment import RunError, run
from floa_flower.experiment.config.compose import compose_config
from floa_flower.experiment.config.values import bind_target
from floa_flower.experiment.data import partitions

SKEWED = ("devices=40", "partition=dirichlet", "partition.alpha=0.05")


def build_model(normalization=nn.BatchNorm1d):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), normalization(8), nn.Linear(8, 10))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rounds=1000001", "rounds must be at most"),
        ("training.epochs=100001", "training.epochs must be at most"),
        ("devices=1000001", "devices must be at most"),
        ("schedule=cosine schedule.rounds=4 rounds=5", "rounds=5 exceeds schedule.rounds=4"),
        ("uint8_inputs=flags", "uint8_inputs"),
    ],
)
def test_an_infeasible_run_is_refused_at_composition(overrides, message):
    with pytest.raises(RunError, match=message):
        compose_config(overrides.split())


@pytest.mark.parametrize("overrides", ["rounds=4", "rounds=5 schedule.final=0.1"])
def test_a_cosine_schedule_with_positive_rates_is_accepted(overrides):
    config = compose_config(["schedule=cosine", "schedule.rounds=4", *overrides.split()])
    assert bind_target("schedule", config["schedule"])(config["rounds"]) > 0


@pytest.mark.parametrize("overrides", [SKEWED, ("devices=479", "training.batch_size=2"), ("training.batch_size=1",)])
def test_a_single_sample_batch_is_refused_before_round_1(overrides, tmp_path):
    with pytest.raises(RunError, match=r"^device \d+ .*training\.batch_size.*partition\.min_samples=2"):
        run(*overrides, "rounds=1", "devices_per_round=1", model=build_model, output_dir="out")
    assert not (tmp_path / "out" / "metrics.csv").exists()


def test_the_remedies_for_a_single_sample_batch_work():
    settings = (*SKEWED, "rounds=1", "workers=1")
    assert run(*settings, "partition.min_samples=2", model=build_model)["status"][0] == "finished"
    assert run(*settings, model=lambda: build_model(nn.LayerNorm))["status"][0] == "finished"


def test_dirichlet_gives_each_device_min_samples():
    labels = np.arange(300) % 10
    rows = partitions.dirichlet(labels, 50, np.random.default_rng(0), alpha=0.01, min_samples=3)
    assert min(map(len, rows)) == 3 and sorted(np.concatenate(rows)) == list(range(300))
    with pytest.raises(ValueError, match="min_samples=7"):
        partitions.dirichlet(labels, 50, np.random.default_rng(0), alpha=0.01, min_samples=7)
