"""Normalization statistics stay exact: on the radio, and under a server optimizer."""

import logging

import numpy as np
import pytest

from floa_flower import OverTheAir, schemes
from tests.flower.harness import (
    APIS,
    MODEL,
    build_client_app,
    build_stock_strategy,
    run_federation,
    train_toward_target,
)
from tests.flower.test_transparency import BATCH_NORM, OPTIONS, build_subclass_factory, train_with_statistics

# W is a matrix, 0 and 1 are vectors of zeros and of ones, r is a random vector and c is a counter.
TENSORS = {
    "W": lambda rng: rng.normal(size=(16, 16)),
    "0": lambda _: np.zeros(16),
    "1": lambda _: np.ones(16),
    "r": lambda rng: rng.normal(size=16),
    "c": lambda _: np.array(0),
}


def find_bypassed(caplog, layout, names=None, **options):
    rng = np.random.default_rng(0)
    model = dict(zip(names or map(str, range(len(layout))), (TENSORS[kind](rng) for kind in layout), strict=True))

    def train(model, _):
        return {
            name: np.array(value + 1) if value.ndim == 0 else value + rng.random(value.shape)
            for name, value in model.items()
        }

    with caplog.at_level(logging.INFO, "flwr"):
        strategy = OverTheAir(build_stock_strategy("message"), schemes.baa(), **options)
        run_federation("message", strategy, build_client_app("message", train), model=model)
    (line,) = (line for line in caplog.messages if line.startswith("Arrays that bypass the radio"))
    return line.partition(": ")[2]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("Wr1001cWr", "4, 5, 6"),  # torch's BatchNorm.
        ("W01001W0", "4, 5"),  # Keras's.
        ("W001W0", "2, 3"),  # Keras's, with no scale.
        ("W0rrr1W0", "4, 5"),  # Keras's, pretrained.
        ("Wr1010Wr", "none"),  # Two LayerNorms.
        ("W11W1", "none"),  # RMS norms.
    ],
)
def test_the_layouts_of_torch_and_keras_are_recognized_and_logged(caplog, layout, expected):
    assert find_bypassed(caplog, layout) == expected


@pytest.mark.parametrize("layout", ["01010W0W", "010W0W01", "00110W0W", "W01W0101"])
def test_any_other_list_with_a_positive_vector_needs_a_declaration(caplog, layout):
    with pytest.raises(ValueError, match=r"bypass=\[\]"):
        find_bypassed(caplog, layout)
    assert find_bypassed(caplog, layout, bypass=[1, 2]) == "1, 2"


@pytest.mark.parametrize(
    "template", ["['batch_stats']['bn']['{}']", "batch_stats/bn/{}", "bn.{}.value", "bn._{}", "bn/~/{}_ema/average"]
)
def test_named_means_and_variances_are_recognized(caplog, template):
    names = [template.format("mean"), template.format("var")]
    assert find_bypassed(caplog, "W01", ["kernel", *names]) == ", ".join(names)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("base", ["FedAvgM", "FedAdam", "FedYogi"])
def test_a_server_optimizer_steps_the_weights_and_not_the_statistics(api, base):
    def save(self, replies, inherited):
        self.saved, metrics = inherited()
        return self.saved, metrics

    def run(strategy):
        return run_federation(
            api, strategy, build_client_app(api, train_with_statistics), model=BATCH_NORM, rounds=4
        ).model

    wrapped = build_subclass_factory(api, base, BATCH_NORM, save)()
    actual = run(OverTheAir(wrapped, schemes.ideal()))
    optimized, averaged = (
        run(build_stock_strategy(api, base, BATCH_NORM, **OPTIONS[base])),
        run(build_stock_strategy(api, model=BATCH_NORM)),
    )
    for name in ("norm.running_mean", "norm.running_var"):
        np.testing.assert_allclose(actual[name], averaged[name], rtol=1e-5)
    np.testing.assert_allclose(wrapped.saved[3], 0.25**4, rtol=1e-3)
    np.testing.assert_allclose(actual["weight"], optimized["weight"], atol=1e-5)


@pytest.mark.parametrize("api", APIS)
def test_a_strategy_may_still_set_an_integer_array(api):
    model = MODEL | {"mask": np.ones(4, np.int64)}

    def prune(self, replies, inherited):
        return [*inherited()[0][:2], np.array([1, 0, 1, 0])], {}

    app = build_client_app(api, lambda sent, device: sent | train_toward_target(dict(list(sent.items())[:2]), device))
    strategy = OverTheAir(build_subclass_factory(api, model=model, aggregate=prune)(), schemes.ideal())
    assert list(run_federation(api, strategy, app, model=model).model["mask"]) == [1, 0, 1, 0]
