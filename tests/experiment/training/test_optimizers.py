import numpy as np
import pytest
import torch
from torch import nn

from floa_flower.experiment import RunError, run
from floa_flower.experiment.data import partitions
from floa_flower.radio.randomness import create_generator

GENERATOR = torch.Generator().manual_seed(1)
PAIR = torch.randint(20, (60, 3), generator=GENERATOR), torch.arange(60) % 4


class IgnoringClosure(torch.optim.SGD):
    def step(self, closure=None):
        super().step()


class WithoutClosure(torch.optim.SGD):
    def step(self):
        super().step()


class Sam(torch.optim.SGD):
    """Skips missing gradients, so it does not raise if the first backward pass is omitted."""

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "SAM requires a closure"
        offsets = [(p, 0.5 * p.grad) for p in self.param_groups[0]["params"] if p.grad is not None]
        for parameter, offset in offsets:
            parameter += offset
        torch.enable_grad()(closure)()
        for parameter, offset in offsets:
            parameter -= offset
        super().step()


class BrokenSam(Sam):
    def step(self, closure):
        return self.missing_attribute


def build_model(sparse=False):
    return nn.Sequential(nn.EmbeddingBag(20, 4, sparse=sparse))


@pytest.mark.parametrize(
    ("optimizer_class", "backward_first", "takes_closure"),
    [
        (torch.optim.Adam, True, False),
        (torch.optim.SparseAdam, True, False),
        (IgnoringClosure, True, False),
        (WithoutClosure, True, False),
        (torch.optim.LBFGS, False, True),
        (Sam, True, True),
    ],
)
def test_an_optimizer_equals_its_plain_torch_loop(optimizer_class, backward_first, takes_closure):
    torch.manual_seed(0)
    model = build_model(sparse=optimizer_class is torch.optim.SparseAdam)
    settings = ("scheme=ideal", "devices=1", "rounds=1", "training.epochs=3", "training.batch_size=null")
    override = f"optimizer={optimizer_class.__module__}.{optimizer_class.__name__}"
    run(*settings, override, model=model, dataset=(PAIR, PAIR), output_dir="out")
    optimizer = optimizer_class(model.parameters(), lr=0.1)
    # LBFGS amplifies rounding, so the samples must be in the run's order.
    (indices,) = partitions.iid(PAIR[1], 1, create_generator(0, "partition"))

    def compute_loss():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(PAIR[0][indices]), PAIR[1][indices])
        loss.backward()
        return loss

    for _ in range(3):
        if backward_first:
            compute_loss()
        optimizer.step(*[compute_loss] * takes_closure)
    np.testing.assert_allclose(np.load("out/model.npz")["0.weight"], model[0].weight.detach(), rtol=1e-6, atol=1e-6)


def test_an_error_in_a_step_with_a_closure_is_reported():
    with pytest.raises(RunError, match=r"return self\.missing_attribute"):
        run("rounds=1", "devices=1", f"optimizer={__name__}.BrokenSam")
