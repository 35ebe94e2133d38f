import sys
from pathlib import Path

import pytest

from floa_flower.experiment import RunError, run, sweep

SOURCE = """
import os, time
import torch
from flwr.serverapp.strategy import FedAvg
from floa_flower.experiment.training.losses import CrossEntropy
from floa_flower.radio import Analog

PARENT_ID = os.getpid()

def fail(*args):
    return {}["missing"]

class Model(torch.nn.Linear):
    def __init__(self, training_fails=True):
        super().__init__(64, 10)
        self.training_fails = training_fails

    def forward(self, inputs):
        if len(inputs) > 8 and self.training == self.training_fails:
            self.check()
        return super().forward(inputs.flatten(1))

    def check(self):
        fail()

class WorkerModel(Model):
    def check(self):
        time.sleep(0.3) if os.getpid() == PARENT_ID else fail()

class Optimizer(torch.optim.SGD):
    step = fail

class TestLoss(CrossEntropy):
    def __call__(self, outputs, *args):
        return super().__call__(outputs, *args) if outputs.requires_grad else fail()

class Strategy(FedAvg):
    aggregate_train = fail

class Encoder(Analog):
    encode = fail

def build_transform():
    return fail

def load_data():
    return [(torch.ones(1300, 64), torch.arange(1300) % 10)] * 2
"""
FRAME = r'failing_code\.py", line 11, in fail\n    return \{\}\["missing"\]\nKeyError'


@pytest.fixture(autouse=True)
def write_module():
    Path("failing_code.py").write_text(SOURCE)
    yield
    sys.modules.pop("failing_code", None)


@pytest.mark.parametrize(
    "overrides",
    [
        "model=failing_code.Model",
        "model=failing_code.fail",
        "model=failing_code.Model +model.training_fails=false",
        "model=failing_code.WorkerModel workers=2",
        "model=failing_code.WorkerModel +model.training_fails=false workers=2 dataset=failing_code.load_data",
        "optimizer=failing_code.Optimizer",
        "transform=failing_code.build_transform",
        "loss._target_=failing_code.TestLoss",
        "dataset=failing_code.fail",
        "strategy=failing_code.Strategy",
        "scheme=baa encoder=failing_code.Encoder",
    ],
)
def test_an_exception_in_user_code_shows_its_frames(overrides):
    with pytest.raises(RunError, match=FRAME) as raised:
        run("rounds=1", "devices=2", "training.batch_size=null", *overrides.split())
    assert "site-packages" not in str(raised.value) and str(raised.value).count("Traceback") == 1


def test_the_command_and_a_sweep_show_the_frames(floa):
    assert 'failing_code.py", line 11' in floa("rounds=1 devices=2 model=failing_code.Model")
    with pytest.raises(RunError, match=FRAME):
        sweep("rounds=1", "devices=2", "seed=0,1", "workers=2", "model=failing_code.Model")


def test_an_exception_on_import_shows_its_frames():
    Path("failing_import.py").write_text("value = 1 / 0\n")
    with pytest.raises(RunError, match=r'failing_import\.py", line 1'):
        run("model=failing_import.Model")


@pytest.mark.parametrize(
    "overrides",
    ["scheme.cutoff=-1", "dataset=arrays dataset.path=missing.npz", "partition=dirichlet partition.alpha=0"],
)
def test_bad_input_gets_one_line(overrides):
    with pytest.raises(RunError) as raised:
        run(*overrides.split())
    assert "\n" not in str(raised.value)
