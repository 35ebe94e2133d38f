"""The user's partition, loss and metrics; natural partitions; tokens; accuracy by device; and frozen tensors."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from floa_flower.experiment import RunError, report, run
from floa_flower.experiment.training import models
from floa_flower.radio import PathLoss
from tests.experiment.training.reference import run_ideally, split_in_order, train_plainly

GENERATOR = torch.Generator().manual_seed(4)
INPUTS, LABELS = torch.randn(120, 6, generator=GENERATOR), torch.randint(3, (120,), generator=GENERATOR)
SGD = partial(torch.optim.SGD, lr=0.1)
build_linear = partial(nn.Linear, 6, 3)
both_backends = pytest.mark.parametrize("backend", ["backend=batched", "backend=flower"])


def compute_focal_loss(outputs, labels, gamma=2.0):
    losses = nn.functional.cross_entropy(outputs, labels, reduction="none")
    return ((1 - (-losses).exp()) ** gamma * losses).mean()


def load_model(build_model, state):
    (model := build_model()).load_state_dict(state)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("overrides", "objects", "loss"),
    [
        ([f"loss={__name__}.compute_focal_loss", "+loss.gamma=1"], {}, partial(compute_focal_loss, gamma=1)),
        (["loss=torch.nn.MultiMarginLoss"], {}, nn.MultiMarginLoss()),
        ([], {"loss": compute_focal_loss}, compute_focal_loss),
        ([], {"loss": (weighted := nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.1])))}, weighted),
    ],
)
def test_a_users_loss_trains_and_scores(overrides, objects, loss, tmp_path):
    rows, state = run_ideally(tmp_path, build_linear, INPUTS, LABELS, *overrides, **objects)
    torch.testing.assert_close(state, train_plainly(build_linear, INPUTS, LABELS, SGD, 3, loss=loss))
    assert rows["loss"].iloc[-1] == pytest.approx(
        float(loss(load_model(build_linear, state)(INPUTS), LABELS)), rel=1e-5
    )


def test_a_regression_on_integers_is_declared_and_its_targets_are_not_broadcast(tmp_path):
    build_model = partial(nn.Linear, 6, 1)
    with pytest.raises(RunError, match="task=regression"):
        run_ideally(tmp_path, build_model, INPUTS, LABELS, loss=nn.L1Loss())
    rows, state = run_ideally(tmp_path, build_model, INPUTS, LABELS, "task=regression", loss=nn.L1Loss())
    torch.testing.assert_close(
        state, train_plainly(build_model, INPUTS, LABELS[:, None].float(), SGD, 3, loss=nn.L1Loss())
    )
    assert list(rows["loss"]) == pytest.approx(list(rows["mae"]), rel=1e-5)


def test_a_users_metrics_become_columns_in_evaluated_rounds(tmp_path):
    def compute_metrics(model, test):
        is_correct = model(test.inputs).argmax(dim=1) == test.labels
        return {
            "error-rate": 1 - is_correct.float().mean(),
            "recall": [is_correct[test.labels == 0].float().mean().item()],
        }

    rows, _ = run_ideally(tmp_path, build_linear, INPUTS, LABELS, "evaluate_every=2", metrics=compute_metrics)
    assert rows["error_rate"][1] == pytest.approx(1 - rows["accuracy"][1]) and 0 < rows["recall_0"][1] < 1
    assert np.isnan(rows["error_rate"][0])


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"metrics": lambda model, test: {"accuracy": 1.0}}, "built-in column"),
        ({"metrics": lambda model, test: 0.5}, "dict of numbers"),
        ({"metrics": lambda model, test: {"name": "text"}}, "must be a number"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"partition": lambda labels, devices, rng: [[0]]}, "gives 1 devices"),
        ({"partition": lambda labels, devices, rng: [[0]] * 5 + [[]]}, "device 5 must get"),
        ({"partition": lambda labels, devices, rng: [[-1]] * 6}, "device 0 must get"),
        ({"partition": lambda labels, devices, rng: [labels == 0] * 6}, "device 0 must get"),
    ],
)
def test_an_invalid_result_of_a_users_function_is_refused(objects, message, tmp_path):
    with pytest.raises(RunError, match=message):
        run_ideally(tmp_path, build_linear, INPUTS, LABELS, **objects)


@both_backends
@pytest.mark.parametrize("source", ["file", "tuples"])
def test_a_natural_partition_follows_the_owners_and_scores_each_on_its_test_samples(backend, source, tmp_path):
    owners = np.repeat(["site-c", "site-a", "site-b"], [60, 40, 20])
    test_owners = np.where(owners == "site-b", "unseen", owners)
    arrays = {"inputs": INPUTS, "labels": LABELS, "test_inputs": INPUTS, "test_labels": LABELS}
    np.savez("data.npz", **arrays, device_ids=owners, test_device_ids=test_owners)
    splits = tuple(list(zip(INPUTS, LABELS, ids.tolist(), strict=True)) for ids in (owners, test_owners))
    overrides, objects = (
        (["dataset=arrays", "dataset.path=data.npz"], {}) if source == "file" else ([], {"dataset": splits})
    )
    settings = ("partition=natural", "evaluate_devices=true", "rounds=2", backend)
    rows = run(*settings, *overrides, model=build_linear, output_dir="out", **objects)

    state = {name: torch.from_numpy(array) for name, array in np.load("out/model.npz").items()}
    is_correct = (load_model(build_linear, state)(INPUTS).argmax(dim=1) == LABELS).numpy()
    expected = [is_correct[owners == "site-a"].mean(), np.nan, is_correct[owners == "site-c"].mean()]
    devices = pd.read_csv("out/devices.csv")
    assert list(devices["sample_count"]) == [40, 20, 60]
    np.testing.assert_allclose(devices["accuracy"], expected)
    assert rows["worst_device_accuracy"].iloc[-1] == pytest.approx(np.nanmin(expected))
    with pytest.raises(RunError, match="gives 3 devices their samples, but devices=4"):
        run(*settings, *overrides, "devices=4", **objects)


def test_a_device_is_scored_on_its_distribution_of_classes_and_listed_with_its_position(tmp_path):
    overrides = ("scheme=baa", "link=cell", "path_loss.shadowing_db=0", "evaluate_devices=true")
    _, state = run_ideally(tmp_path, build_linear, INPUTS, LABELS, *overrides)
    is_correct = load_model(build_linear, state)(INPUTS).argmax(dim=1) == LABELS
    by_class = torch.stack([is_correct[label == LABELS].double().mean() for label in range(3)])
    devices = pd.read_csv(tmp_path / "devices.csv")
    np.testing.assert_allclose(devices["accuracy"], by_class[LABELS].view(6, 20).mean(dim=1))
    gains = [PathLoss.urban().compute_gain(distance) for distance in devices["distance_m"]]
    np.testing.assert_allclose(devices["mean_gain_db"], 10 * np.log10(gains))


@both_backends
def test_tokens_train_and_score_as_in_plain_torch(backend, tmp_path):
    tokens = torch.randint(9, (60, 7), generator=torch.Generator().manual_seed(0))
    labels = torch.where(torch.arange(7) <= torch.arange(60)[:, None] % 7, (tokens + 1) % 9, -100)

    def build_model():
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))

    def compute_loss(outputs, labels):
        return nn.functional.cross_entropy(outputs.mT, labels)

    rows, state = run_ideally(tmp_path, build_model, tokens, labels, backend, "evaluate_devices=true")
    torch.testing.assert_close(state, train_plainly(build_model, tokens, labels, SGD, 3, loss=compute_loss))
    outputs, last = load_model(build_model, state)(tokens), rows.iloc[-1]
    assert last["loss"] == pytest.approx(float(compute_loss(outputs, labels)), rel=1e-5)
    assert last["accuracy"] == pytest.approx(float((outputs.argmax(dim=2) == labels).sum() / (labels >= 0).sum()))
    assert "accuracy" in (report(tmp_path) / "table.csv").read_text()


class LowRankAdapter(nn.Module):
    def __init__(self, updates_base=False):
        super().__init__()
        self.base, self.updates_base = nn.Linear(6, 3).requires_grad_(False), updates_base
        self.down, self.up = nn.Parameter(torch.randn(6, 1)), nn.Parameter(torch.zeros(1, 3))

    def forward(self, inputs):
        if self.updates_base and self.training:
            self.base.bias.data += 0.1
        return self.base(inputs) + inputs @ self.down @ self.up


@both_backends
def test_frozen_tensors_cost_nothing_and_get_no_noise(backend, tmp_path):
    settings = (backend, "scheme=baa", "link.free_side_information=true", "strategy=fedadam")
    rows, state = run_ideally(tmp_path, LowRankAdapter, INPUTS, LABELS, *settings)
    torch.manual_seed(0)
    assert list(rows["symbols"]) == [9, 9] and state["up"].all()
    assert torch.equal(state["base.weight"], LowRankAdapter().base.weight)


@both_backends
def test_a_frozen_tensor_that_changes_must_be_sent(backend, tmp_path):
    build_model = partial(LowRankAdapter, updates_base=True)
    with pytest.raises(RunError, match=r"changes base\.bias.*send_frozen=true"):
        run_ideally(tmp_path / "refused", build_model, INPUTS, LABELS, backend)
    _, state = run_ideally(tmp_path / "sent", build_model, INPUTS, LABELS, backend, "send_frozen=true")
    torch.testing.assert_close(state, train_plainly(build_model, INPUTS, LABELS, SGD, 3))


@pytest.mark.parametrize(("shape", "groups"), [((3, 32, 32), None), ((28, 28), 2), ((32, 32, 3), None)])
def test_resnet18_is_sized_to_the_data(shape, groups):
    model = models.resnet18(shape, 10, groups)
    assert model(torch.zeros(2, *shape)).shape == (2, 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_181_642 - (len(shape) == 2) * 2 * 64 * 49
    assert any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()) == (groups is None)


class PenalizedLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, outputs, labels):
        return nn.functional.cross_entropy(outputs, labels) + self.model.weight.square().sum()


@both_backends
def test_a_loss_may_refer_to_the_model(backend, tmp_path):
    torch.manual_seed(0)
    model = build_linear()
    rows, state = run_ideally(tmp_path, model, INPUTS, LABELS, backend, loss=PenalizedLoss(model))
    torch.manual_seed(0)
    loss = PenalizedLoss(reference := build_linear())
    torch.testing.assert_close(state, train_plainly(lambda: reference, INPUTS, LABELS, SGD, 3, loss=loss))
    reference.load_state_dict(state)
    assert rows["loss"].iloc[-1] == pytest.approx(loss(reference(INPUTS), LABELS).item(), rel=1e-5)


class BalancedLoss(nn.Module):
    def __init__(self, assigns):
        super().__init__()
        self.assigns = assigns
        self.register_buffer("counts", torch.ones(3))

    def forward(self, outputs, labels):
        counts = nn.functional.one_hot(labels, 3).sum(dim=0)
        self.counts = self.counts + counts if self.assigns else self.counts.add_(counts)
        return nn.functional.cross_entropy(outputs, labels, 1 / self.counts)


@pytest.mark.parametrize("assigns", [False, True])
def test_the_buffers_of_a_loss_pass_neither_between_devices_nor_from_the_test_set(assigns, tmp_path):
    loss, cases = BalancedLoss(assigns), ("backend=batched", "backend=flower", "evaluate_every=2")
    states = [run_ideally(tmp_path / case, build_linear, INPUTS, LABELS, case, loss=loss)[1] for case in cases]
    torch.testing.assert_close(states[1:], states[:1] * 2)
    assert loss.counts.tolist() == [1, 1, 1]


def test_a_loss_with_its_own_parameter_is_refused(tmp_path):
    loss = BalancedLoss(False)
    loss.temperature = nn.Parameter(torch.ones(()))
    with pytest.raises(RunError, match="its parameter temperature would not be trained"):
        run_ideally(tmp_path, build_linear, INPUTS, LABELS, loss=loss)


class MergingAdapter(LowRankAdapter):
    """Adds its adapter to the base in evaluation mode, and unfreezes the bias in training mode."""

    is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.base.weight.data += (-1 if mode else 1) * (self.down @ self.up).detach().T
        self.is_merged = not mode
        self.base.bias.requires_grad_(True)
        return super().train(mode)

    def forward(self, inputs):
        return self.base(inputs) if self.is_merged else super().forward(inputs)


@both_backends
def test_a_model_may_override_train(backend, tmp_path):
    rows, state = run_ideally(tmp_path, MergingAdapter, INPUTS, LABELS, backend)
    torch.testing.assert_close(state, train_plainly(lambda: MergingAdapter().train(), INPUTS, LABELS, SGD, 3))
    expected = nn.functional.cross_entropy(load_model(MergingAdapter, state)(INPUTS), LABELS)
    assert rows["loss"].iloc[-1] == pytest.approx(expected.item(), rel=1e-5)


def test_a_batch_with_no_label_does_not_count_in_the_training_loss(tmp_path):
    tokens = torch.arange(24).view(12, 2) % 3
    labels = torch.where(torch.arange(12)[:, None] < 3, -100, tokens)
    overrides = ("training.batch_size=1", "training.learning_rate=1e-9", "rounds=1", "devices=6", "scheme=ideal")
    rows = run(*overrides, model=partial(nn.Embedding, 3, 3), dataset=((tokens, labels),) * 2, partition=split_in_order)
    assert rows["train_loss"][0] == pytest.approx(rows["loss"][0], rel=0.1)


def test_owners_keep_their_numeric_order_and_must_match_the_test_sets():
    owners = np.repeat([100, 2, 10], [60, 40, 20]).astype(object)
    settings = ("partition=natural", "evaluate_devices=true", "rounds=1")
    run(*settings, dataset=((INPUTS, LABELS, owners),) * 2, output_dir="out")
    assert list(pd.read_csv("out/devices.csv")["sample_count"]) == [40, 20, 60]
    with pytest.raises(RunError, match="no test sample's device id"):
        run(*settings, dataset=((INPUTS, LABELS, owners), (INPUTS, LABELS, owners.astype(str))))
