"""Real models of torch and of Keras."""

import os

import numpy as np
import pytest

from floa_flower import OverTheAir, schemes
from tests.flower.harness import APIS, build_client_app, build_stock_strategy, run_federation, run_over_the_air

torch = pytest.importorskip("torch")
nn = torch.nn


def build_network():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
    layers[0].requires_grad_(False)
    return layers


def convert_to_arrays(module):
    """The last layer is kept in float16."""
    return {name: (t.half() if name.startswith("4.") else t).numpy().copy() for name, t in module.state_dict().items()}


def compute_loss(module, model, seed):
    module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, model.values()), strict=True)))
    inputs = 0.1 * torch.randn(64, 8, generator=torch.Generator().manual_seed(seed))
    return nn.functional.cross_entropy(module(inputs), (inputs[:, 0] > 0).long())


def train(model, device):
    module = build_network()
    compute_loss(module, model, device).backward()
    torch.optim.SGD(module.parameters(), lr=0.5).step()
    return dict(zip(model, convert_to_arrays(module).values(), strict=True))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("encoding", ["mod", "server"])
@pytest.mark.parametrize(("name", "options"), [("FedAvg", {}), ("FedAdam", {"eta": 0.05})])
def test_a_batchnorm_model_with_a_frozen_layer_and_mixed_dtypes_trains(api, encoding, name, options):
    start = convert_to_arrays(build_network())
    strategy = OverTheAir(
        build_stock_strategy(api, name, start, **options), schemes.paa(noise_mw=1), optimize_bypassing=False
    )
    end = run_federation(api, strategy, build_client_app(api, train, encoding=encoding), model=start, rounds=30).model
    assert [(key, v.dtype, v.shape) for key, v in end.items()] == [(key, v.dtype, v.shape) for key, v in start.items()]
    assert {value.dtype.name for value in end.values()} == {"float16", "float32", "int64"}
    np.testing.assert_array_equal(end["0.weight"], start["0.weight"])
    assert ((end["2.running_var"] > 0) & (end["2.running_var"] < 0.5)).all() and end["2.num_batches_tracked"] > 20
    assert compute_loss(build_network(), end, 99) < 0.6 * compute_loss(build_network(), start, 99)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("api", APIS)
def test_a_real_keras_model_keeps_its_variances_positive_and_learns(api):
    os.environ["KERAS_BACKEND"] = "torch"
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    layers = keras.layers
    network = keras.Sequential(
        [
            keras.Input((8,)),
            *(layers.Dense(16), layers.BatchNormalization(momentum=0.5), layers.ReLU()),
            *(layers.Dense(12, use_bias=False), layers.BatchNormalization(momentum=0.5, scale=False)),
            *(layers.Dense(12), layers.LayerNormalization(), layers.Dense(1)),
        ]
    )
    network.compile(keras.optimizers.SGD(0.02), "mse")
    inputs = 0.02 * np.random.default_rng(0).standard_normal((4, 64, 8), np.float32)

    def train(model, device):
        network.set_weights(list(model.values()))
        network.train_on_batch(inputs[device], 50 * inputs[device, :, :1])
        return dict(zip(model, network.get_weights(), strict=True))

    start = {str(index): tensor for index, tensor in enumerate(network.get_weights())}
    before = network.test_on_batch(inputs[3], 50 * inputs[3, :, :1])
    outcome = run_over_the_air(api, schemes.paa(), build_client_app(api, train), model=start, nodes=3, rounds=20)
    network.set_weights(list(outcome.model.values()))
    assert all((item.numpy() > 0).all() for item in network.weights if "variance" in item.path)
    assert set(outcome.metrics["radio-side-information"]) == {3 * (1 + 2 * 16 + 2 * 12)}
    assert network.test_on_batch(inputs[3], 50 * inputs[3, :, :1]) < 0.6 * before
