"""Both backends give the same metrics, and each repeats by seed."""

import numpy as np
import pandas as pd
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch import nn

from floa_flower import schemes
from floa_flower.experiment import RunError, read_runs, run, sweep

SMALL = ("devices=7", "+model.hidden=[12]", "training.batch_size=100")


def compare_backends(*overrides, tolerance=1e-4, **objects):
    flower, batched = (
        run(*overrides, "workers=1", f"backend={backend}", progress=False, **objects).drop(
            columns=["folder", "seconds"]
        )
        for backend in ("flower", "batched")
    )
    pd.testing.assert_frame_equal(batched, flower, rtol=tolerance, atol=1e-12)
    return batched


@pytest.mark.parametrize("scheme", schemes.__all__)
def test_every_scheme_gives_the_same_metrics(scheme):
    # A quantizer turns a rounding error near a threshold into another level.
    compare_backends(*SMALL, f"scheme={scheme}", "rounds=3", "devices_per_round=5", tolerance=5e-3)


@pytest.mark.parametrize(
    "overrides",
    [
        "partition=dirichlet training.steps=4 optimizer=adam",
        "partition=shards strategy=fedprox training.epochs=2 training.momentum=0.5",
        "strategy=fedadam schedule=inverse link=cell",
        "algorithm=scaffold strategy=fedavgm devices_per_round=4",
    ],
)
def test_training_options_give_the_same_metrics(overrides):
    compare_backends(*SMALL, "scheme=baa", "rounds=3", *overrides.split())


def build_normalized_model():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.BatchNorm1d(10), nn.Linear(10, 10), nn.Linear(10, 10))
    model[4].weight = model[3].weight
    model[1].bias.requires_grad_(False)
    return model


def test_statistics_and_tied_and_frozen_tensors_cost_the_same():
    settings = ("scheme=baa", "devices=6", "rounds=2", "link.free_side_information=true")
    rows = compare_backends(*settings, model=build_normalized_model)
    assert list(rows["symbols"]) == [640 + 20 + 100 + 10 + 10] * 2


class PersonalFedAvg(FedAvg):
    """Gives odd nodes a scaled model and a proximal term, and reads each reply's metrics."""

    def configure_train(self, server_round, arrays, config, grid):
        messages = list(super().configure_train(server_round, arrays, config, grid))
        scaled = ArrayRecord({name: Array(np.float32(0.9) * array.numpy()) for name, array in arrays.items()})
        for message in messages:
            if message.metadata.dst_node_id % 2:
                message.content = RecordDict({"arrays": scaled, "config": ConfigRecord({**config, "proximal-mu": 1.0})})
        return messages

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        metrics["worst-loss"] = max(reply.content["metrics"]["train-loss"] for reply in replies)
        return arrays, metrics


def test_a_strategy_may_send_each_device_its_own_model_and_read_its_metrics():
    rows = compare_backends(*SMALL, "scheme=baa", "rounds=2", strategy=PersonalFedAvg())
    assert (rows["train_worst_loss"] > rows["train_loss"]).all()


class PoisonedModel(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, inputs):
        return super().forward(inputs) / (inputs[:, :1] != 7)


def test_a_device_that_diverges_is_rejected_without_its_cohort():
    inputs, labels = np.random.default_rng(0).normal(size=(60, 4)), np.arange(60) % 2
    poisoned = np.vstack([inputs[:-1], [7, 0, 0, 0]])
    data = ((poisoned, labels), (inputs, labels))
    rows = compare_backends("scheme=paa", "devices=6", "rounds=2", model=PoisonedModel, dataset=data)
    assert list(rows["rejected_replies"]) == [1, 1] and rows["loss"].notna().all()


def build_dropout_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Dropout(), nn.Linear(16, 10))


@pytest.mark.parametrize("backend", ["batched", "flower"])
def test_a_seed_fixes_a_run_for_any_workers_and_across_a_resume(backend):
    settings = (f"backend={backend}", "scheme=a_dsgd", "algorithm=scaffold", "devices=12", "devices_per_round=7")
    whole = run(*settings, "rounds=4", "workers=1", model=build_dropout_model)
    run(*settings, "rounds=2", "workers=3", model=build_dropout_model, output_dir="out")
    resumed = run("resume=out", "rounds=4", "workers=2", model=build_dropout_model)
    columns = ["loss", "train_loss", "mse", "energy_j"]
    pd.testing.assert_frame_equal(resumed[columns], whole[columns], check_exact=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("backend=fast", "backend must be"),
        ("backend=flower cohort_memory_mb=10", "requires backend=batched"),
        ("cohort_memory_mb=0", "cohort_memory_mb must be"),
        ("training.steps=2 training.epochs=2", "training.steps replaces it"),
        ("training.steps=1000000000", "at most 1000000"),
        ("algorithm=scaffold optimizer=adam", "requires optimizer=sgd"),
        ("algorithm=collections.Counter", "ClientAlgorithm"),
        ("partition=natural", "device_ids"),
        ("task=regression", "cross_entropy cannot combine"),
        ("dataset=diabetes loss=mse evaluate_devices=true", "requires a classification"),
    ],
)
def test_an_invalid_setting_is_refused(overrides, message):
    with pytest.raises(RunError, match=message):
        run(*overrides.split(), "rounds=1")


@pytest.mark.parametrize(
    "overrides",
    [
        *(f"selection={name}" for name in ("round_robin", "best_channel", "proportional_fair", "importance")),
        "selection=energy_budget scheme=a_dsgd deadline_s=8e-5",
        "downlink=analog algorithm=scaffold",
        "scheme=low_rank scheme.rank=2",
    ],
)
def test_the_roles_of_a_round_give_the_same_metrics_in_both_backends_and_across_a_resume(overrides):
    settings = (*SMALL, "link=cell", "devices_per_round=3", "scheme=baa", *overrides.split())
    whole = compare_backends(*settings, "rounds=4", tolerance=5e-3)
    run(*settings, "rounds=2", "workers=1", output_dir="out")
    resumed = run("resume=out", "rounds=4").drop(columns=["folder", "seconds"])
    pd.testing.assert_frame_equal(resumed, whole, check_exact=True)
    assert (whole["latency_s"] > whole["airtime_s"] + whole["computing_s"]).all()


def test_results_name_a_role_as_it_was_typed():
    sweep(*SMALL, "rounds=1", "workers=1", "selection=random,best_channel", "algorithm=scaffold", output_dir="out")
    assert list(read_runs("out")["config"]) == ["paa, selection=random", "paa, selection=best_channel"]


def test_computing_counts_the_operations_of_both_passes():
    rows = run(
        "devices=2", "+model.hidden=[12]", "rounds=1", "computing=phone", "computing.spread=0", "training.epochs=2"
    )
    operations = 2 * 719 * 2 * (2 * 64 * 12 + 3 * 12 * 10)  # The first layer needs no gradient for its inputs.
    assert rows["computing_s"][0] == pytest.approx(operations / 8 / 2e9)
    assert rows["computing_j"][0] == pytest.approx(1437 / 719 * 1e-28 * operations / 8 * 2e9**2)
