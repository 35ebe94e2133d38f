"""Client algorithms equal plain implementations under an ideal radio."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from floa_flower.experiment import ClientAlgorithm, RunError
from floa_flower.experiment.training.batches import draw_sample_order, list_batch_sizes
from floa_flower.flower.server.node_registry import NodeRegistry
from tests.experiment.training.reference import DEVICE_COUNT, run_ideally

GENERATOR = torch.Generator().manual_seed(3)
INPUTS, LABELS = torch.randn(90, 5, generator=GENERATOR), (torch.arange(90) // 30)
PARTS = np.split(np.arange(90), [10, 20, 30, 45, 60])
both_backends = pytest.mark.parametrize("backend", ["backend=batched", "backend=flower"])


def build_model():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def compute_gradient(model, weights, rows):
    vector_to_parameters(weights.clone(), model.parameters())
    loss = nn.functional.cross_entropy(model(INPUTS[rows]), LABELS[rows])
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


def sample_devices(count, round_number):
    registry = NodeRegistry()
    registry.register_nodes({device: device for device in range(DEVICE_COUNT)})
    return registry.sample_nodes(range(DEVICE_COUNT), count, 0, round_number, "train")


@both_backends
@pytest.mark.parametrize("per_round", [6, 3])
@pytest.mark.parametrize("mu", [0, 0.7])
@pytest.mark.parametrize("algorithm", ["local_sgd", "scaffold"])
def test_scaffold_and_fedprox_equal_a_plain_implementation(backend, per_round, mu, algorithm, tmp_path):
    overrides = [
        backend,
        f"algorithm={algorithm}",
        f"devices_per_round={per_round}",
        "schedule=step",
        "schedule.every=2",
    ]
    overrides += ["strategy=fedprox", f"strategy.proximal_mu={mu}"] if mu else []
    rows, state = run_ideally(tmp_path, build_model, INPUTS, LABELS, *overrides, rounds=4, partition=lambda *_: PARTS)

    torch.manual_seed(0)
    weights = parameters_to_vector((model := build_model()).parameters()).detach()
    server_control, controls = torch.zeros_like(weights), torch.zeros(DEVICE_COUNT, len(weights))
    for round_number, rate in enumerate([0.1, 0.1, 0.05, 0.05], 1):
        selected, total = sample_devices(per_round, round_number), 0
        for device in selected:
            local, correction = weights.clone(), server_control - controls[device]
            for _ in range(3):
                local -= rate * (compute_gradient(model, local, PARTS[device]) + correction + mu * (local - weights))
            controls[device] = ((weights - local) / (3 * rate) - correction) * (algorithm == "scaffold")
            total = total + len(PARTS[device]) * local
        weights = total / sum(len(PARTS[device]) for device in selected)
        server_control = sum(len(part) * control for part, control in zip(PARTS, controls, strict=True)) / len(LABELS)
    torch.testing.assert_close(parameters_to_vector(state.values()), weights, atol=2e-6, rtol=0)
    assert rows["loss"].is_monotonic_decreasing or per_round < DEVICE_COUNT


@both_backends
def test_a_stream_is_paid_for(backend, tmp_path):
    settings = (backend, "scheme=baa", "link.free_side_information=true")
    rows = [
        run_ideally(tmp_path / name, build_model, INPUTS, LABELS, *settings, f"algorithm={name}")[0]
        for name in ("local_sgd", "scaffold")
    ]
    assert list(pd.concat(rows)["symbols"]) == [75, 75, 150, 150]


class Counting(ClientAlgorithm):
    """Each device counts its rounds, and the server adds up the mean counts."""

    state_names, stream_names = ("rounds",), ("total",)

    def finish_training(self, local):
        local.state["rounds"] += 1
        return {"total": local.state["rounds"]}


@both_backends
def test_a_users_algorithm_stores_state_and_sends_a_stream(backend, tmp_path):
    run_ideally(tmp_path, build_model, INPUTS, LABELS, backend, rounds=3, algorithm=Counting())
    with np.load(tmp_path / "checkpoint.npz") as checkpoint:
        np.testing.assert_allclose(checkpoint["algorithm/server/total"], np.full(75, 1 + 2 + 3), rtol=1e-6)
        np.testing.assert_array_equal(checkpoint["algorithm/5/rounds"], np.full(75, 3))


def test_an_undeclared_stream_is_refused(tmp_path):
    class Undeclared(Counting):
        stream_names = ()

    with pytest.raises(RunError, match="must give a vector for each of stream_names"):
        run_ideally(tmp_path, build_model, INPUTS, LABELS, algorithm=Undeclared)


@pytest.mark.parametrize(("sample_count", "expected_size"), [(10, 4), (8, 4), (3, 3)])
def test_local_steps_use_equal_batches_and_repeat_no_sample_before_a_shuffle(sample_count, expected_size):
    sizes = list_batch_sizes(sample_count, {"batch_size": 4, "epochs": 1, "steps": 5})
    order = draw_sample_order(100 + np.arange(sample_count), sizes, np.random.default_rng(0))
    assert sizes == (expected_size,) * 5 and len(order) == sum(sizes)
    per_pass = sample_count // expected_size * expected_size
    assert all(len(set(part)) == len(part) for part in np.split(order, range(per_pass, len(order), per_pass)))
    assert set(order) <= set(range(100, 100 + sample_count))


@both_backends
def test_an_algorithm_with_no_state_may_change_the_trained_weights(backend, tmp_path):
    class Clamping(ClientAlgorithm):
        def finish_training(self, local):
            for tensor in local.parameters:
                tensor.clamp_(-0.01, 0.01)
            return {}

    _, state = run_ideally(tmp_path, build_model, INPUTS, LABELS, backend, algorithm=Clamping())
    assert parameters_to_vector(state.values()).abs().max() == pytest.approx(0.01, abs=1e-6)
