"""Stacked devices get plain PyTorch's result, or else train one at a time with the reason in run.json."""

import json
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from floa_flower.experiment import RunError, read_runs, run
from floa_flower.experiment.training import loop
from tests.experiment.training.reference import run_ideally, train_plainly

GENERATOR = torch.Generator().manual_seed(2)
INPUTS, LABELS = torch.randn(122, 12, generator=GENERATOR), torch.randint(3, (122,), generator=GENERATOR)
SGD = partial(torch.optim.SGD, lr=0.1)


class VariantModel(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant, self.first, self.second, self.last = (
            variant,
            nn.Linear(12, 12),
            nn.Linear(12, 12),
            nn.Linear(12, 3),
        )
        self.register_buffer("average", torch.zeros(12))
        self.weights, self.store = [self.second.weight], {"mean": 0}
        self.extra = {
            "batch norm": nn.BatchNorm1d(12),
            "cumulative batch norm": nn.BatchNorm1d(12, momentum=None),
            "layer norm": nn.LayerNorm(12),
            "attention": nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
            "recurrent": nn.LSTM(4, 4, batch_first=True),
            "convolution": nn.Conv1d(3, 3, 3, padding=1),
            "embedding": nn.Embedding(4, 12),
            "padded embedding": nn.Embedding(4, 12, padding_idx=3),
            "shared module": self.first,
        }.get(variant, nn.Identity())
        if variant == "tied":
            self.second.weight = self.first.weight
        elif variant == "frozen":
            self.first.requires_grad_(False)
        elif variant == "weight norm":
            nn.utils.parametrizations.weight_norm(self.second)
        elif variant == "parameter hook":
            self.first.weight.register_hook(lambda gradient: gradient / gradient.norm())
        elif variant == "forward hook":
            self.first.register_forward_hook(lambda _, __, outputs: 2 * outputs)

    def forward(self, inputs):
        hidden, variant, is_large = self.first(inputs), self.variant, self.training and len(inputs) > 10
        if variant in ("attention", "recurrent", "convolution"):
            outputs = self.extra(hidden.view(-1, 3, 4))
            hidden = (outputs[0] if variant == "recurrent" else outputs).flatten(1)
        elif variant.endswith("embedding"):
            hidden = hidden + self.extra((inputs[:, :3] > 0).sum(dim=1))
        elif (variant == "branch" and inputs.mean() > 0) or (
            variant == "late branch" and is_large and inputs.mean() > 0
        ):
            hidden = -hidden
        elif variant == "late hook" and is_large and hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        elif variant == "late assignment" and is_large:
            self.average = 0.5 * self.average + hidden.detach().mean(dim=0)
        elif variant == "late alias" and is_large:
            hidden = hidden @ self.weights[0]
        elif variant == "late checkpoint" and is_large:
            hidden = checkpoint(self.second, hidden, use_reentrant=False)
        elif variant == "detached alias":
            hidden = hidden @ self.weights[0].detach()
        elif variant == "buffer in place" and self.training:
            self.average.lerp_(hidden.detach().mean(dim=0), 0.5)
        elif variant == "dict entry":
            self.store["mean"] = hidden.detach().mean()
        elif variant == "attribute":
            self.features = hidden
        elif variant == "python random":
            hidden = hidden + 0 * random.random()
        else:
            hidden = self.extra(hidden)
        return self.last(self.second(hidden - self.average).tanh())


class NormalizedSgd(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure() if closure else None
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()
        return loss


def read_notes(directory):
    return " ".join(json.loads((directory / "run.json").read_text())["notes"])


STACKED = ("plain", "batch norm", "layer norm", "embedding", "tied", "shared module", "frozen")
REASONS = dict.fromkeys(STACKED, "") | {
    "recurrent": "recurrent",
    "convolution": None if torch.cuda.is_available() else "slower",
    "attention": None,  # It depends on the kernel that torch selects.
    "buffer in place": None,
    "padded embedding": "padding_idx",
    "attribute": "features",
    "python random": "random state",
    "detached alias": "other gradients",
    "late assignment": "assigns average",
    "dict entry": "store",
    "late alias": "refers to a parameter",
    **dict.fromkeys(("parameter hook", "forward hook", "late hook", "late checkpoint", "weight norm"), "hook"),
    **dict.fromkeys(("branch", "late branch", "cumulative batch norm"), "vmap"),
}


@pytest.mark.parametrize("variant", REASONS)
def test_a_model_gets_the_result_of_plain_torch(variant, tmp_path):
    build_model = partial(VariantModel, variant)
    _, state = run_ideally(tmp_path, build_model, INPUTS, LABELS)
    torch.testing.assert_close(state, train_plainly(build_model, INPUTS, LABELS, SGD, 3), atol=2e-5, rtol=0)
    notes, reason = read_notes(tmp_path), REASONS[variant]
    assert reason is None or (reason in notes and bool(notes) == bool(reason))


def test_one_step_on_a_wide_layer_gets_the_result_of_plain_torch(tmp_path):
    def build_model():
        return nn.Sequential(nn.Linear(12, 100), nn.Tanh(), nn.Linear(100, 70), nn.Tanh(), nn.Linear(70, 3, bias=False))

    _, state = run_ideally(tmp_path, build_model, INPUTS, LABELS, steps=1)
    torch.testing.assert_close(state, train_plainly(build_model, INPUTS, LABELS, SGD, 1))
    assert not read_notes(tmp_path)


@pytest.mark.parametrize(
    ("name", "is_stacked"),
    [
        *((name, True) for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta", "Adagrad", "RMSprop")),
        *((name, True) for name in ("Rprop", "ASGD")),
        *((name, False) for name in ("Adafactor", "LBFGS", "NormalizedSgd")),
    ],
)
def test_an_optimizer_gets_the_result_of_plain_torch(name, is_stacked, tmp_path):
    kind = getattr(torch.optim, name, NormalizedSgd)
    build_model = partial(VariantModel, "plain")
    override = f"optimizer={'torch.optim' if hasattr(torch.optim, name) else __name__}.{name}"
    _, state = run_ideally(tmp_path, build_model, INPUTS, LABELS, override, "training.learning_rate=0.01")
    options = {} if name in ("Rprop", "LBFGS") else {"weight_decay": 0}
    expected = train_plainly(build_model, INPUTS, LABELS, partial(kind, lr=0.01, **options), 3)
    torch.testing.assert_close(
        state, expected, atol=1e-3 if name == "LBFGS" else 1e-4, rtol=0
    )  # It amplifies rounding.
    assert (name in read_notes(tmp_path)) != is_stacked


@pytest.fixture
def cohort_sizes(monkeypatch):
    """Return the list of the sizes of the cohorts that are attempted. Those above its `limit` run out of memory."""

    class Sizes(list):
        limit, first_round = 1000, 1

    def train(trainer, cohort, *arguments, original=loop._train):
        sizes.append(len(cohort.device_ids))
        if sizes[-1] > sizes.limit and cohort.round >= sizes.first_round:
            torch.empty(2**60, dtype=torch.uint8, device=trainer.device)
        return original(trainer, cohort, *arguments)

    sizes = Sizes()
    monkeypatch.setattr(loop, "_train", train)
    return sizes


SETTINGS = ("scheme=baa", "devices=16", "workers=1", "training.steps=2", "+model.hidden=[100]")


def test_the_cohort_size_follows_the_memory_budget_and_changes_no_result(cohort_sizes):
    losses, largest = [], []
    for megabytes in (0.01, 0.7, 100):
        cohort_sizes.clear()
        losses.append(run(*SETTINGS, "rounds=1", f"cohort_memory_mb={megabytes}")["loss"][0])
        largest.append(max(cohort_sizes))
    assert 1 == largest[0] < largest[1] < largest[2]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-5)


def test_a_cohort_that_does_not_fit_in_memory_is_split(cohort_sizes, tmp_path):
    expected = run(*SETTINGS, "rounds=2")["loss"]
    cohort_sizes.limit = 3
    assert list(run(*SETTINGS, "rounds=2", output_dir="split")["loss"]) == pytest.approx(list(expected), rel=1e-5)
    assert cohort_sizes[-1] == 2 and "cohort_memory_mb" in read_notes(tmp_path / "split")


def test_finished_rounds_are_kept_if_not_even_one_device_fits(cohort_sizes):
    expected = run(*SETTINGS, "rounds=4")["loss"]
    cohort_sizes.limit, cohort_sizes.first_round = 0, 3
    with pytest.raises(RunError, match=r"round 3: there is not enough memory.*training\.batch_size"):
        run(*SETTINGS, "rounds=4", output_dir="out")
    assert len(read_runs("out")) == 2
    cohort_sizes.limit = 1000
    cohort_sizes.clear()
    assert list(run("resume=out", "cohort_memory_mb=100")["loss"]) == list(expected)
    assert sum(cohort_sizes) == 2 * 16


def test_stacked_devices_draw_different_dropout_masks(tmp_path):
    def build_model():
        return nn.Sequential(nn.Dropout(0.5), nn.Linear(200, 2, bias=False))

    inputs, labels = torch.ones(6, 200), torch.tensor([0, 0, 0, 0, 0, 1])
    _, state = run_ideally(tmp_path, build_model, inputs, labels, steps=1, rounds=1)
    torch.manual_seed(0)
    unchanged = torch.isclose(state["1.weight"][0], build_model()[1].weight[0], rtol=0, atol=1e-6).float().mean()
    assert unchanged < 0.08 and not read_notes(tmp_path)  # 1/64 for six masks, and 1/4 for a mask for each cohort.
