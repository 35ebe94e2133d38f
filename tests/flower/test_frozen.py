"""Arrays that `frozen` names are neither sent nor changed."""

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

WITH_BASE = MODEL | {"base": np.linspace(1, 2, 1000, dtype=np.float16), "codes": np.arange(50, dtype=np.int8)}


def train_adapter(model, device):
    return model | train_toward_target(dict(list(model.items())[:2]), device)


def run_frozen(api, frozen, model=WITH_BASE, strategy="FedAvg", **client):
    wrapper = OverTheAir(build_stock_strategy(api, strategy, model), schemes.rotated(), frozen=frozen, bypass=[])
    return run_federation(api, wrapper, build_client_app(api, train_adapter, **client), model=model)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("encoding", ["mod", "server"])
@pytest.mark.parametrize("strategy", ["FedAvg", "FedAdam"])
def test_a_model_with_frozen_arrays_runs_as_it_does_without_them(api, encoding, strategy):
    frozen = ["ba*e", "codes"] if api == "message" else [2, -1]
    actual, expected = (
        run_frozen(api, *case, strategy, encoding=encoding) for case in ((frozen, WITH_BASE), ((), MODEL))
    )
    np.testing.assert_equal(actual.metrics, expected.metrics)
    for name, tensor in (WITH_BASE | expected.model).items():
        np.testing.assert_array_equal(actual.model[name], tensor, strict=True)


@pytest.mark.parametrize("encoding", ["mod", "server"])
@pytest.mark.parametrize(
    ("frozen", "message"), [("bias", "changed the array bias"), ("absent", "frozen names 'absent'")]
)
def test_a_wrong_declaration_stops_the_run(encoding, frozen, message):
    with pytest.raises(ValueError, match=message):
        run_frozen("message", frozen, encoding=encoding)
