import json
import logging
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from flwr.app import MetricRecord
from flwr.clientapp.mod import arrays_size_mod, message_size_mod
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as classic
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as message
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

from floa_flower import InProcessGrid, OverTheAir, schemes
from floa_flower.flower.protocol.instruction import Instruction
from floa_flower.radio import Analog, Channel, Encoder, NoFading, Payload, Replay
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

PERFECT = schemes.baa(noise_mw=0, channel=Channel(NoFading()))
both_apis = pytest.mark.parametrize("api", APIS)


@both_apis
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FedAvg", {}),
        ("FedAvgM", {"server_momentum": 0.5}),
        ("FedAdam", {"tau": 1e-3}),
        ("FedYogi", {}),
        ("FedProx", {"proximal_mu": 1.0}),
    ],
)
def test_a_perfect_baa_is_the_stock_strategy(api, name, options):
    plain = run_federation(api, build_stock_strategy(api, name, **options), build_client_app(api))
    wrapped = run_federation(
        api, OverTheAir(build_stock_strategy(api, name, **options), PERFECT), build_client_app(api)
    )
    assert_same_model(wrapped.model, {key: value.astype(np.float32) for key, value in plain.model.items()}, atol=1e-5)


@pytest.mark.parametrize("fraction", [1.0, 0.5])
@pytest.mark.parametrize("name", ["paa", "rotated", "sca"])
def test_a_seed_fixes_a_run_whatever_the_api_node_ids_reply_order_and_encoding_site(name, fraction):
    def sparse(model, device):
        return {
            key: np.where(value > 0, value, train_toward_target(model, device)[key]) for key, value in model.items()
        }

    ways = [
        ("message", "mod"),
        ("message", "server"),
        ("classic", "mod"),
        ("classic", "class"),
        ("classic", "server"),
    ]
    scheme = getattr(schemes, name)()
    first, *others = (
        run_over_the_air(
            api,
            scheme,
            build_client_app(api, sparse, encoding=encoding),
            nodes=8,
            fraction=fraction,
            shuffle=shuffle,
        )
        for shuffle, (api, encoding) in enumerate(ways)
    )
    for other in others:
        assert_same_model(first.model, other.model)
        assert other.metrics["radio-energy-j"] == first.metrics["radio-energy-j"]
    reseeded = run_over_the_air(
        "message", scheme, build_client_app("message", sparse), nodes=8, fraction=fraction, seed=1
    )
    assert reseeded.metrics["radio-mse"] != first.metrics["radio-mse"]


@both_apis
def test_with_the_mod_only_the_sample_trains_and_the_sample_changes(api):
    trained = []
    app = build_client_app(
        api, lambda model, device: trained.append(device) or train_toward_target(model, device), reports_id=False
    )
    run_over_the_air(api, PERFECT, app, nodes=10, fraction=0.3, rounds=4)
    assert len(trained) == 12 and len(set(trained)) > 3


@both_apis
@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_clients_with_no_id_train_and_the_log_says_so_once(api, fraction, caplog):
    app = build_client_app(api, encoding="server", reports_id=False)
    with caplog.at_level(logging.WARNING, "flwr"):
        outcome = run_over_the_air(api, PERFECT, app, nodes=6, fraction=fraction)
    assert outcome.metrics["radio-active-devices"] == [6 * fraction] * 3
    assert caplog.text.count("not repeatable") == 1 and "mods=[over_the_air_mod]" in caplog.text


@both_apis
def test_the_mod_does_nothing_unless_asked(api):
    with_mod, without = (
        run_federation(api, build_stock_strategy(api), build_client_app(api, encoding=item))
        for item in ("mod", "server")
    )
    assert_same_model(with_mod.model, without.model, atol=1e-6)


@both_apis
def test_a_packed_reply_is_30_times_smaller_beside_other_mods(api):
    shapes = [(200, 784), (200,), (200, 200), (200,), (10, 200), (10,)]
    model, sizes = {f"layer{index}": np.zeros(shape, np.float32) for index, shape in enumerate(shapes)}, []

    def measure(message, context, call_next):
        reply = call_next(message, context)
        sizes.append(sum(record.count_bytes() for record in reply.content.values()))
        return reply

    for encoding in ("server", "mod"):
        app = build_client_app(api, encoding=encoding, mods=[measure, message_size_mod, arrays_size_mod])
        run_over_the_air(api, schemes.paa(), app, model=model, nodes=2, rounds=1)
    assert min(sizes[:2]) >= 30 * max(sizes[2:]) > 0


@both_apis
def test_the_metrics_function_sees_the_real_replies_once_a_round(api):
    seen = []

    def summarize(replies, *_):
        seen.append(len(replies))
        return MetricRecord({"replies": len(replies)})

    option = "train_metrics_aggr_fn" if api == "message" else "fit_metrics_aggregation_fn"
    outcome = run_federation(
        api, OverTheAir(build_stock_strategy(api, **{option: summarize}), schemes.paa()), build_client_app(api)
    )
    assert seen == outcome.metrics["replies"] == [5, 5, 5]


@both_apis
def test_when_nobody_transmits_the_model_stays_and_the_run_fails(api, caplog, tmp_path):
    wrapped = build_stock_strategy(api, "FedAdam")
    sent = []
    app = build_client_app(
        api, lambda model, device: sent.append(list(model.values())) or train_toward_target(model, device)
    )
    with caplog.at_level(logging.INFO, "flwr"), pytest.raises(ValueError, match="no device was received"):
        run_federation(api, OverTheAir(wrapped, schemes.paa(cutoff=50), output_dir=tmp_path), app)
    np.testing.assert_equal(sent, 15 * [list(MODEL.values())])
    assert wrapped.m_t is None and "3 rounds, 3 of them silent" in caplog.text
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"


def test_a_subclass_keeps_its_own_start_and_sees_the_whole_new_model():
    class Saving(FedAvg):
        def start(self, *arguments):
            self.saved = []
            return super().start(*arguments)

        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            self.saved.append({name: array.numpy() for name, array in arrays.items()})
            return arrays, metrics

    wrapped = Saving(fraction_evaluate=0)
    outcome = run_federation(
        "message", OverTheAir(wrapped, schemes.paa(), bypass=["bias"]), build_client_app("message")
    )
    assert len(wrapped.saved) == len(outcome.metrics["radio-mse"]) == 3
    assert_same_model(wrapped.saved[-1], outcome.model)


def test_too_few_rounds_of_gains_are_refused_before_training(tmp_path):
    np.save(tmp_path / "gains.npy", np.ones((2, 5)))
    with pytest.raises(ValueError, match="round 3 is needed"):
        run_over_the_air(
            "message", schemes.paa(channel=Channel(Replay(tmp_path / "gains.npy"))), build_client_app("message", None)
        )


def test_classic_momentum_survives_a_silent_first_round(tmp_path):
    np.save(tmp_path / "gains.npy", np.array([[0.01] * 5, [1] * 5, [1] * 5]))
    scheme = schemes.baa(channel=Channel(Replay(tmp_path / "gains.npy")))
    strategy = OverTheAir(build_stock_strategy("classic", "FedAvgM", server_momentum=0.5), scheme)
    assert run_federation("classic", strategy, build_client_app("classic")).metrics["radio-active-devices"] == [0, 5, 5]


@dataclass(frozen=True)
class Scaled(Encoder):
    factors: object

    def encode(self, update, sender):
        return Payload(update * np.float32(np.prod(self.factors)))


@both_apis
@pytest.mark.parametrize("factors", [2.0, (1.0, 2.0)], ids=["on the device", "on the server"])
def test_an_encoder_of_the_user_runs_where_it_can(api, factors):
    doubled, plain = (run_over_the_air(api, schemes.ideal(encoder=e), rounds=1) for e in (Scaled(factors), None))
    np.testing.assert_allclose(doubled.model["bias"] - 1, 2 * (plain.model["bias"] - 1), atol=1e-6)


class Amplified(Analog):
    def __init__(self, gain=1.0):
        self.gain = gain

    def encode(self, update, sender):
        return Payload(update * np.float32(self.gain))


class RequiresGain(Amplified):
    def __init__(self, gain):
        self.gain = gain


def build_closure_encoder(gain):
    @dataclass(frozen=True)
    class Closure(Encoder):
        def encode(self, update, sender):
            return Payload(update * np.float32(gain))

    return Closure()


@both_apis
@pytest.mark.parametrize("build_encoder", [Amplified, RequiresGain, build_closure_encoder])
def test_the_mod_runs_the_configured_encoder(api, build_encoder):
    encoder, _later_class = build_encoder(3.0), build_encoder(5.0)
    tripled, plain = (run_over_the_air(api, schemes.ideal(encoder=e), rounds=1) for e in (encoder, None))
    np.testing.assert_allclose(tripled.model["bias"] - 1, 3 * (plain.model["bias"] - 1), atol=1e-6)


def test_a_device_builds_only_encoders_that_it_knows():
    assert Instruction(0, 1, {"name": "subprocess.Popen", "settings": {"args": "false"}}).verified_encoder is None
    with pytest.raises(ValueError, match="wire format 99"):
        Instruction.parse(json.dumps({"version": 99}))


@both_apis
@pytest.mark.parametrize("name", ["Krum", "FedMedian", "FedTrimmedAvg"])
def test_strategies_that_need_single_updates_are_refused(api, name):
    with pytest.raises(ValueError, match=f"{name}.*only their sum"):
        OverTheAir(build_stock_strategy(api, name), PERFECT)


def test_differential_privacy_wrappers_are_refused():
    with pytest.raises(ValueError, match="privacy guarantee"):
        OverTheAir(DifferentialPrivacyServerSideFixedClipping(build_stock_strategy("message"), 1.0, 1.0, 2), PERFECT)


@both_apis
def test_a_differential_privacy_wrapper_outside_is_refused_too(api):
    kind = (message if api == "message" else classic).DifferentialPrivacyServerSideFixedClipping
    with pytest.raises(ValueError, match="privacy guarantee"):
        run_federation(
            api, kind(OverTheAir(build_stock_strategy(api), PERFECT), 1.0, 1.0, 5), build_client_app(api, train=None)
        )


@both_apis
@pytest.mark.parametrize("hold", [lambda inner: inner, lambda inner: {"late": inner}, lambda inner: [inner]])
def test_a_median_is_refused_whatever_holds_it(api, hold):
    outer = build_stock_strategy(api)
    outer.inner = hold(build_stock_strategy(api, "FedMedian"))
    with pytest.raises(ValueError, match="FedMedian"):
        OverTheAir(outer, PERFECT)


@both_apis
def test_an_attribute_set_on_the_wrapper_reaches_the_strategy(api):
    strategy = OverTheAir(build_stock_strategy(api), PERFECT)
    setattr(strategy, "fraction_train" if api == "message" else "fraction_fit", 0.4)
    assert run_federation(api, strategy, build_client_app(api), nodes=10).metrics["radio-active-devices"] == [4] * 3
    for name in ("seed", "scheme"):
        with pytest.raises(AttributeError):
            setattr(strategy, name, 1)


@both_apis
def test_the_log_explains_the_one_result_and_ends_with_the_totals(api, caplog):
    with caplog.at_level(logging.INFO, "flwr"):
        outcome = run_over_the_air(api, schemes.paa())
    assert caplog.text.count("adds the updates up, so the strategy receives 1 result") == 1
    totals = [line for line in caplog.messages if "in all" in line][-1]
    assert f"{sum(outcome.metrics['radio-energy-j']):.4g} J in 3 rounds" in totals
    assert api == "classic" or caplog.messages[-1] == totals


def test_secure_aggregation_is_refused_before_any_client_trains():
    with (
        InProcessGrid(build_client_app("classic", train=None), 3) as grid,
        pytest.raises(ValueError, match="hides"),
    ):
        context = LegacyContext(grid.context, ServerConfig(1), OverTheAir(build_stock_strategy("classic"), PERFECT))
        DefaultWorkflow(SecAggPlusWorkflow(3, 2))(grid, context)


def test_the_client_side_loads_no_heavy_package():
    code = (
        "import sys, numpy; from floa_flower import OverTheAir, over_the_air_mod, schemes;"
        "from floa_flower.radio import Sender;"
        "schemes.rotated().encoder.encode(numpy.ones(9), Sender(0, 1, 0, 9)); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"scipy", "torch", "hydra", "cvxpy", "sklearn", "matplotlib", "ray"} & set(loaded)
