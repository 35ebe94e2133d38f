"""Attacks, defenses, interference and privacy under `OverTheAir`, in both Flower APIs."""

import logging
import runpy

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord

from floa_flower import OverTheAir, schemes
from floa_flower.radio import Channel, NoFading
from floa_flower.rounds import Alie, ChannelNoise, GroupMedian, ImportanceSampling, Jammer, LabelFlip, SignFlip
from tests.flower.harness import (
    APIS,
    MODEL,
    ShuffledGrid,
    assert_same_model,
    build_client_app,
    build_stock_strategy,
    run_federation,
    train_toward_target,
)
from tests.runtimes.guides import write_module

both_apis = pytest.mark.parametrize("api", APIS)


def run_with(api, scheme, roles, app=None, model=MODEL, fraction=1.0, **options):
    strategy = OverTheAir(build_stock_strategy(api, model=model, fraction=fraction), scheme, **roles)
    return strategy, run_federation(api, strategy, app or build_client_app(api), model=model, **options)


@both_apis
def test_a_sign_flip_equals_stock_flower_with_dishonest_clients(api):
    strategy, outcome = run_with(api, schemes.ideal(), {"attack": SignFlip(fraction=0.4)})

    def train(model, device):
        trained = train_toward_target(model, device)
        return {n: 2 * model[n] - t for n, t in trained.items()} if device in strategy.report.attacker_ids else trained

    stock = run_federation(api, build_stock_strategy(api), build_client_app(api, train, encoding="server"))
    assert_same_model(outcome.model, stock.model, atol=1e-6)
    assert len(strategy.report.attacker_ids) == 2


@pytest.mark.parametrize(
    "roles",
    [
        {"attack": Alie(fraction=0.4, boost_db=3), "defense": GroupMedian(groups=3), "interference": Jammer(0)},
        {"privacy": ChannelNoise(epsilon=50.0), "defense": GroupMedian(groups=2)},
    ],
)
def test_the_result_depends_on_neither_the_api_nor_the_nodes_nor_who_encodes(roles):
    first, *others = (
        run_with(api, schemes.a_dsgd(), roles, build_client_app(api, encoding=encoding), fraction=0.8, shuffle=shuffle)[
            1
        ]
        for shuffle, (api, encoding) in enumerate([("message", "mod"), ("message", "server"), ("classic", "mod")])
    )
    for other in others:
        assert_same_model(first.model, other.model, atol=1e-6)


@both_apis
def test_an_attack_on_labels_tells_its_clients_and_requires_their_confirmation(api):
    flags = {}

    def read_flag(message, context, call_next):
        (config,) = message.content.config_records.values()
        flags[context.node_config["partition-id"]] = config["change-labels"]
        return call_next(message, context)

    roles = {"attack": LabelFlip(fraction=0.4)}
    app = build_client_app(api, mods=[read_flag], extra_metrics=lambda device: {"changed-labels": int(flags[device])})
    strategy, _ = run_with(api, schemes.baa(), roles, app)
    assert sorted(filter(flags.get, flags)) == strategy.report.attacker_ids and sum(flags.values()) == 2
    with pytest.raises(ValueError, match="requires the metric changed-labels"):
        run_with(api, schemes.baa(), roles)


@both_apis
def test_epsilon_reaches_its_target_in_the_last_round(api, caplog):
    scheme, privacy = schemes.cotaf(channel=Channel(NoFading())), ChannelNoise(epsilon=2.0)
    with caplog.at_level(logging.INFO, "flwr"):
        strategy, outcome = run_with(api, scheme, {"privacy": privacy}, rounds=4)
    epsilons = outcome.metrics["radio-epsilon"]
    assert epsilons == sorted(set(epsilons)) and epsilons[-1] == pytest.approx(2)
    assert privacy.compute_epsilons(strategy.memory, range(6)).argsort().tolist() == [5, 0, 1, 2, 3, 4]  # By weight.
    assert "protects nobody in a deployment" in caplog.text


def test_a_tensor_that_no_device_changes_gets_noise_under_privacy():
    app = build_client_app("message", lambda model, _: model)
    _, outcome = run_with("message", schemes.cotaf(snr_db=0), {"privacy": ChannelNoise()}, app, rounds=1)
    assert (outcome.model["bias"] != MODEL["bias"]).all()


@pytest.mark.parametrize(
    ("roles", "model", "message"),
    [
        ({}, MODEL | {"norm.running_mean": np.ones(3), "norm.running_var": np.ones(3)}, "which bypass the radio"),
        ({"selection": ImportanceSampling()}, MODEL, "reads the norm of the devices' updates"),
        ({"privacy": ChannelNoise(epsilon=1.0, rounds=2)}, MODEL, "cannot be met in 3 rounds: it is spent over 2"),
    ],
)
def test_privacy_refuses_what_would_void_it(roles, model, message):
    with pytest.raises(ValueError, match=message):
        run_with("message", schemes.cotaf(), {"privacy": ChannelNoise()} | roles, model=model)


def test_a_users_own_loop_must_state_the_rounds_of_a_target():
    strategy = OverTheAir(build_stock_strategy("message"), schemes.cotaf(), privacy=ChannelNoise(epsilon=1.0))
    with ShuffledGrid(build_client_app("message"), 3, 0) as grid, pytest.raises(ValueError, match="pass rounds="):
        strategy.configure_train(1, ArrayRecord([np.ones(3)]), ConfigRecord(), grid)


def test_the_code_of_the_guide_runs(tmp_path):
    write_module("security.md", tmp_path / "guide.py")
    guide, app = runpy.run_path(tmp_path / "guide.py"), build_client_app("message", examples=lambda _: 1)
    guide["strategy"].fraction_evaluate = 0
    assert 0 < run_federation("message", guide["strategy"], app).metrics["radio-epsilon"][-1] <= 8
    assert guide["prepare_labels"](np.arange(3), {"change-labels": True}, {}).tolist() == [9, 8, 7]
    _, outcome = run_with("message", schemes.ideal(), {"attack": guide["InnerProduct"](4.0)}, app)
    assert_same_model(outcome.model, MODEL, atol=1e-6)  # One attacker cancels four honest devices.
