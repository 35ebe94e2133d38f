import logging

import numpy as np
import pytest

from floa_flower import OverTheAir, schemes
from floa_flower.radio import Channel, Replay
from tests.flower.harness import (
    APIS,
    MODEL,
    assert_same_model,
    build_client_app,
    build_stock_strategy,
    run_federation,
    run_over_the_air,
    train_toward_target,
)


@pytest.mark.parametrize(("api", "bypass"), [("message", "b*"), ("classic", 1)])
def test_named_arrays_are_averaged_exactly(api, bypass):
    strategy = OverTheAir(
        build_stock_strategy(api, "FedAdam"), schemes.paa(cutoff=0.01), bypass=[bypass], optimize_bypassing=False
    )
    outcome = run_federation(api, strategy, build_client_app(api), rounds=1)
    expected = np.average(
        [train_toward_target(MODEL, device)["bias"] for device in range(5)], axis=0, weights=10 + np.arange(5)
    )
    np.testing.assert_allclose(outcome.model["bias"], expected, rtol=1e-6)
    assert outcome.metrics["radio-side-information"] == [5 + 5 * 7]


def test_a_bypass_name_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="bypass names 'moving_mean'"):
        run_federation(
            "message",
            OverTheAir(build_stock_strategy("message"), schemes.paa(), bypass=["moving_mean"]),
            build_client_app("message"),
        )


@pytest.mark.parametrize("api", APIS)
def test_untouched_tensors_keep_their_bits_and_do_not_shrink_the_step(api):
    extras = {
        "frozen": np.ones(5000, np.float32),
        "mask": np.triu(np.full((3, 3), -np.inf, np.float32)),
        "flags": np.array([True, False]),
        "key": np.array(2**62 + 1),
        "empty": np.zeros((0, 3), np.float32),
    }

    def train_two(model, device):
        return model | train_toward_target(dict(list(model.items())[:2]), device)

    scheme = schemes.paa(noise_mw=0)
    outcome = run_over_the_air(api, scheme, build_client_app(api, train_two), model=MODEL | extras)
    for name, value in extras.items():
        np.testing.assert_array_equal(outcome.model[name], value, strict=True)
    np.testing.assert_allclose(outcome.model["weight"], run_over_the_air(api, scheme).model["weight"], atol=1e-6)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", ["sca", "paa", "a_dsgd"])
@pytest.mark.parametrize("encoding", ["mod", "server"])
@pytest.mark.parametrize("start", [MODEL["weight"], 0 * MODEL["weight"]], ids=["random", "zeros"])
def test_one_tensor_under_two_names_is_carried_once(api, name, encoding, start):
    def train(model, device):
        first, second, *tied = model
        trained = train_toward_target(
            {first: model[(tied or [first])[0]], second: model[second]}, device
        )  # The last name loads last.
        return trained | dict.fromkeys(tied, trained[first])

    scheme, once = getattr(schemes, name)(snr_db=0), MODEL | {"weight": start}
    alone, tied = (
        run_over_the_air(api, scheme, build_client_app(api, train, encoding=encoding), model=model, rounds=6)
        for model in (once, once | {"head": start})
    )
    assert_same_model(tied.model, alone.model | {"head": alone.model["weight"]})
    assert tied.metrics["radio-symbols"] == alone.metrics["radio-symbols"]


@pytest.mark.parametrize("api", APIS)
def test_tensors_that_only_start_equal_are_carried_apart(api):
    model = {"one": MODEL["weight"], "other": MODEL["weight"]}
    outcome = run_over_the_air(api, schemes.paa(free_side_information=True), model=model)
    assert outcome.metrics["radio-symbols"] == [120] * 3 and outcome.metrics["radio-rejected-replies"] == [0] * 3


@pytest.mark.parametrize("api", APIS)
def test_a_float16_model_moves_by_updates_of_one_ulp(api):
    def add_one_ulp(model, device):
        return {
            name: np.where(np.arange(600) % 2, np.nextafter(value, np.float16(2)), value)
            for name, value in model.items()
        }

    scheme, model = schemes.paa(), {"w": np.ones(600, np.float16)}
    moved = run_over_the_air(api, scheme, build_client_app(api, add_one_ulp), model=model, rounds=40).model["w"]
    # MO halves a step that half the entries take, and the cutoff silences 39% of the devices.
    assert moved.dtype == np.float16 and np.mean(moved[1::2] - 1) / 2**-10 == pytest.approx(40 * 0.5 * 0.61, rel=0.15)


@pytest.mark.parametrize("api", APIS)
def test_a_blocked_device_is_logged_once_and_counted(api, tmp_path, caplog):
    np.save(tmp_path / "gains.npy", np.ones((3, 5)) * [1, 1, 1, 1, 1e-25])
    with caplog.at_level(logging.WARNING, "flwr"):
        outcome = run_over_the_air(api, schemes.baa(channel=Channel(Replay(tmp_path / "gains.npy"))))
    assert caplog.text.count("Device 4 is blocked") == 1 and outcome.metrics["radio-blocked-devices"] == [1, 1, 1]
    assert_same_model(outcome.model, run_over_the_air(api, schemes.ideal(), nodes=4).model, atol=1e-3)
