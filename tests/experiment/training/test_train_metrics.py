import pytest
import torch
from flwr.app import MetricRecord
from flwr.serverapp.strategy import FedAvg
from torch import nn

from floa_flower.experiment import run
from floa_flower.experiment.data import datasets

METRICS = {"weight-norm": 1.5, "weight_norm": 2.5, "counts": [3, 4], "loss": -1.0, "train-loss": -2.0}
SETTINGS = ("scheme=ideal", "rounds=1", "devices=3", "partition=dirichlet", "training.batch_size=null", "workers=1")


class ReportingFedAvg(FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)[0], MetricRecord(METRICS)


@pytest.mark.parametrize(
    "strategy", [ReportingFedAvg(), FedAvg(train_metrics_aggr_fn=lambda *_: MetricRecord(METRICS))]
)
def test_strategy_metrics_become_columns_and_leave_train_loss_correct(strategy):
    model, train = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), datasets.digits().train
    row = run(*SETTINGS, strategy=strategy, model=model).filter(regex="^train_").iloc[0]
    with torch.no_grad():
        expected_loss = nn.functional.cross_entropy(model(train.inputs), train.labels).item()
    assert row.to_dict() == {
        "train_loss": pytest.approx(expected_loss),
        "train_weight_norm": 1.5,
        "train_weight_norm_strategy": 2.5,
        "train_counts_0": 3,
        "train_counts_1": 4,
        "train_loss_strategy": -1.0,
        "train_train_loss": -2.0,
    }


def test_the_default_strategy_adds_no_column():
    assert list(run(*SETTINGS).filter(regex="^train_")) == ["train_loss"]
