import numpy as np
import pytest
import torch
from sklearn.metrics import (
    accuracy_score,
    f1_score,
    log_loss,
    mean_absolute_error,
    mean_squared_error,
    r2_score,
    roc_auc_score,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from floa_flower.experiment import run
from floa_flower.experiment.data import partitions
from floa_flower.experiment.training import models, scores

GENERATOR = torch.Generator().manual_seed(1)
INPUTS, LABELS = torch.randn(400, 1, 16, 16, generator=GENERATOR), torch.randint(10, (400,), generator=GENERATOR)


class CustomModel(nn.Module):
    def __init__(self, variant=None):
        super().__init__()
        self.last, self.first, self.variant = nn.Linear(64, 10), nn.Linear(256, 64), variant
        self.unused, self.convolution = nn.Linear(3, 3), nn.Conv2d(1, 4, 3, padding=1)
        self.square = nn.Linear(256, 256) if variant == "checkpoint" else None
        self.call_first = lambda inputs: self.first(inputs)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("scale", torch.zeros(()))
        if variant == "parameter hook":
            self.first.weight.register_hook(lambda gradient: 0.1 * gradient)
        elif variant == "module hook":
            self.last.register_full_backward_hook(lambda _, gradients, __: (3 * gradients[0],))

    def forward(self, inputs):
        if self.variant == "in place":
            inputs *= 0.5
        elif self.variant == "view in training" and self.training:
            inputs = self.convolution(inputs).view(len(inputs), 4, -1).view(len(inputs), -1)[:, :256]
        elif self.variant == "strides":
            inputs = self.convolution(inputs).as_strided((len(inputs), 256), (1024, 1))
        elif self.variant == "edited through a view":
            (maps := self.convolution(inputs)).flatten(1).mul_(0.1)
            inputs = maps.mean(1)
        elif self.variant == "asserts its layout in training" and self.training:
            assert self.convolution(inputs).is_contiguous()
        flat = inputs.reshape(len(inputs), -1)
        hidden = torch.relu(self.call_first(flat) if self.variant == "lambda" else self.first(flat))
        if self.variant == "sequences, no bias":
            hidden = nn.functional.linear(flat[:, None].expand(-1, 2, -1), self.first.weight).relu_().mean(dim=1)
        elif self.variant == "checkpoint":
            hidden = self.first(checkpoint(self.square, flat + hidden.mean(), use_reentrant=False))
        elif self.variant == "branch" and len(inputs) > 100:
            hidden = 2 * hidden
        elif self.variant == "unsent buffer" and self.training:
            self.calls += 1
            hidden = hidden / self.calls
        elif self.variant == "set by the first batch":
            if not self.scale:
                self.scale += hidden.detach().std()
            hidden = hidden / self.scale
        elif self.variant == "clipped gradient" and hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
        elif self.variant == "second derivative" and hidden.requires_grad:
            hidden = hidden + torch.autograd.grad(hidden.square().mean(), self.first.bias, create_graph=True)[0]
        return self.last(hidden)


VARIANTS = (
    *("parameter hook", "module hook", "clipped gradient", "lambda", "branch", "view in training", "in place"),
    *("unsent buffer", "second derivative", "set by the first batch", "sequences, no bias", "checkpoint"),
    *("strides", "edited through a view", "asserts its layout in training"),
)


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: models.mlp([1, 16, 16], 10),
        lambda: models.cifar_cnn([1, 16, 16], 10),
        *(lambda variant=variant: CustomModel(variant) for variant in VARIANTS),
    ],
    ids=["mlp", "cnn", *VARIANTS],
)
@pytest.mark.parametrize("is_instance", [False, True])
def test_training_equals_plain_torch(build_model, is_instance, tmp_path):
    settings = "training.epochs=3 training.batch_size=null training.momentum=0.5 training.weight_decay=0.1"
    torch.manual_seed(0)
    model = build_model() if is_instance else build_model
    data = ((INPUTS, LABELS), (INPUTS[:50], LABELS[:50]))
    rows = run(
        "scheme=ideal", "devices=1", "rounds=2", *settings.split(), model=model, dataset=data, output_dir=tmp_path
    )

    torch.manual_seed(0)
    reference = build_model()
    for _ in range(2):
        getattr(reference, "calls", torch.zeros(())).zero_()
        optimizer = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(reference(INPUTS.clone()), LABELS).backward()
            optimizer.step()
    trained = {name: torch.from_numpy(array) for name, array in np.load(tmp_path / "model.npz").items()}
    torch.testing.assert_close(trained, dict(reference.state_dict()), atol=2e-5, rtol=0)
    with torch.no_grad():
        loss = nn.functional.cross_entropy(reference.eval()(INPUTS[:50].clone()), LABELS[:50])
    assert rows["loss"].iloc[-1] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_block_drops_the_same_entries_when_it_is_computed_again(use_reentrant, tmp_path):
    masks = []

    class Checkpointed(CustomModel):
        def run_block(self, inputs):
            kept = nn.functional.dropout(self.widen(inputs), training=self.training)
            masks.append(kept != 0)
            return kept.square().mean(1)

        def forward(self, inputs):
            return super().forward(
                checkpoint(self.run_block, self.convolution(inputs).contiguous(), use_reentrant=use_reentrant)
            )

    model, pair = Checkpointed(), (INPUTS, LABELS)
    model.widen = nn.Conv2d(4, 8, 3, padding=1)
    settings = ("scheme=ideal", "devices=1", "rounds=1", "training.batch_size=null", "workers=1", "device=cpu")
    run(*settings, model=model, dataset=(pair, pair), output_dir=tmp_path)
    first, recomputed = [mask for mask in masks if len(mask) == len(INPUTS) and not mask.all()]
    assert torch.equal(first, recomputed)


@pytest.mark.parametrize("batch_size", ["null", "100"])
def test_a_model_that_modifies_large_batches_in_place_does_not_change_the_data(batch_size, tmp_path):
    class InPlaceModel(CustomModel):
        def forward(self, inputs):
            return super().forward(inputs.mul_(0.5) if len(inputs) > 50 else inputs)

    pair = INPUTS.clone(), LABELS
    settings = ("scheme=ideal", "devices=1", "rounds=2", f"training.batch_size={batch_size}", "training.epochs=2")
    actual = run(*settings, model=InPlaceModel, dataset=(pair, pair), output_dir=tmp_path / "in_place")
    scaled = INPUTS * 0.5, LABELS
    expected = run(*settings, model=CustomModel, dataset=(scaled, scaled), output_dir=tmp_path / "scaled")
    assert list(actual["loss"]) == list(expected["loss"]) and torch.equal(pair[0], INPUTS)


def test_the_papers_models_have_their_sizes():
    networks = models.mlp((1, 28, 28), 10), models.cnn((1, 28, 28), 10), models.cifar_cnn((3, 32, 32), 10)
    sizes = [sum(parameter.numel() for parameter in network.parameters()) for network in networks]
    assert sizes == [199_210, 21_840, 220_466]


def test_scores_equal_scikit_learns():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=500)
    probabilities = torch.tensor(rng.integers(3, size=(500, 4)) + np.eye(4)[labels]).softmax(1).numpy().round(12)
    actual = scores.score_classification(np.log(probabilities), labels)
    assert actual["accuracy"] == accuracy_score(labels, probabilities.argmax(1))
    assert actual["f1"] == pytest.approx(f1_score(labels, probabilities.argmax(1), average="macro"))
    assert actual["roc_auc"] == pytest.approx(roc_auc_score(labels, probabilities, multi_class="ovr"))
    assert actual["loss"] == pytest.approx(log_loss(labels, probabilities))
    area = np.trapezoid(scores.compute_roc_curve(np.log(probabilities), labels), scores.FALSE_POSITIVE_RATES)
    assert area == pytest.approx(actual["roc_auc"], abs=0.02)
    predicted, targets = rng.normal(size=(2, 50, 3))
    actual = scores.score_regression(predicted, targets)
    assert actual["r2"] == pytest.approx(r2_score(targets, predicted, multioutput="variance_weighted"))
    assert actual["rmse"] ** 2 == pytest.approx(actual["loss"]) == mean_squared_error(targets, predicted)
    assert actual["mae"] == pytest.approx(mean_absolute_error(targets, predicted))


@pytest.mark.parametrize("distinct", [1, 3, 1000])
def test_the_roc_curve_has_the_area_that_scikit_learn_gives_when_scores_tie(distinct):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=2000)
    probabilities = (np.floor(distinct * rng.beta(1 + labels, 2 - labels)) + 0.5) / distinct
    curve = scores.compute_roc_curve(np.log(np.column_stack([1 - probabilities, probabilities])), labels)
    assert np.trapezoid(curve, scores.FALSE_POSITIVE_RATES) == pytest.approx(
        roc_auc_score(labels, probabilities), abs=1e-3
    )


@pytest.mark.parametrize(
    ("split", "options", "max_class_count"),
    [
        (partitions.iid, {}, 10),
        (partitions.shards, {"shards_per_device": 2}, 2),
        (partitions.dirichlet, {"alpha": 0.001}, 4),
    ],
)
def test_a_partition_assigns_every_sample_once_and_leaves_no_device_empty(split, options, max_class_count):
    labels = np.arange(1000) % 10
    partition = split(labels, 50, np.random.default_rng(0), **options)
    assert len(partition) == 50 and all(map(len, partition)) and sorted(np.concatenate(partition)) == list(range(1000))
    assert max(len(set(labels[rows])) for rows in partition) <= max_class_count
