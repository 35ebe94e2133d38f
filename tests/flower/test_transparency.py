"""Under `ideal`, a wrapped app equals stock Flower, or stops with the cause: for both APIs, with the mod or without.

A second scheme has an encoder that loses nothing, so that replies are also packed on the devices.
"""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as classic
from flwr.serverapp import strategy as message

from floa_flower import InProcessGrid, OverTheAir, schemes
from floa_flower.radio import Encoder, Payload
from tests.flower.harness import (
    APIS,
    MODEL,
    build_client_app,
    build_record,
    build_stock_strategy,
    run_federation,
    train_toward_target,
)

BATCH_NORM = MODEL | {
    "norm.running_mean": np.zeros(4, np.float32),
    "norm.running_var": np.ones(4, np.float32),
    "norm.num_batches_tracked": np.array([0]),
}
OPTIONS = {
    "FedAvgM": {"server_momentum": 0.5},
    "FedProx": {"proximal_mu": 1.0},
    **{name: {"tau": 1e-3} for name in ("FedAdam", "FedYogi", "FedAdagrad")},
}


@dataclass(frozen=True)
class Doubled(Encoder):
    def encode(self, update, sender):
        return Payload(2 * update, 0.5)


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture(params=["server", "mod", "packing mod"])
def compare(request):
    """Runs an app with and without the radio. Returns both strategies and both outcomes."""
    scheme = schemes.ideal(encoder=Doubled() if request.param == "packing mod" else None)

    def run(
        api,
        make,
        train=train_toward_target,
        *,
        model=MODEL,
        mods=(),
        radio_options=None,
        examples=lambda k: 10 + 7 * k,
        **options,
    ):
        strategies, outcomes = (make(), make()), []
        for strategy in (strategies[0], OverTheAir(strategies[1], scheme, **radio_options or {})):
            app = build_client_app(api, train, encoding=request.param.split()[-1], mods=mods, examples=examples)
            outcomes.append(run_federation(api, strategy, None, model=model, grid=InProcessGrid(app, 5), **options))
        plain, actual = outcomes
        assert list(actual.model) == list(plain.model)
        for name, expected in plain.model.items():
            assert actual.model[name].shape == expected.shape
            np.testing.assert_allclose(actual.model[name], expected, atol=2e-5, rtol=1e-5)
        for name, expected in plain.metrics.items():
            assert actual.metrics[name] == pytest.approx(expected)
        assert not any(actual.metrics["radio-rejected-replies"])
        return strategies, outcomes

    return run


def build_subclass_factory(api, base="FedAvg", model=MODEL, aggregate=None, **methods):
    """A subclass. `aggregate(self, replies, inherited)` sees arrays as lists and metrics as dicts under both APIs."""
    parent = getattr(message if api == "message" else classic, base)

    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        arrays = {}

        def inherited(chosen=range(5)):
            arrays["record"], metrics = parent.aggregate_train(self, server_round, [replies[index] for index in chosen])
            return arrays["record"].to_numpy_ndarrays(), dict(metrics)

        seen = [(item.content["trained"].to_numpy_ndarrays(), dict(item.content["report"])) for item in replies]
        tensors, metrics = aggregate(self, seen, inherited)
        return build_record(dict(zip(model, map(np.asarray, tensors), strict=True))), MetricRecord(metrics)

    def aggregate_fit(self, server_round, results, failures):
        results = sorted(results, key=lambda result: result[1].metrics["partition-id"])

        def inherited(chosen=range(5)):
            parameters, metrics = parent.aggregate_fit(
                self, server_round, [results[index] for index in chosen], failures
            )
            return parameters_to_ndarrays(parameters), metrics

        seen = [
            (parameters_to_ndarrays(r.parameters), {**r.metrics, "num-examples": r.num_examples}) for _, r in results
        ]
        tensors, metrics = aggregate(self, seen, inherited)
        return ndarrays_to_parameters(tensors), metrics

    if aggregate:
        methods |= {"aggregate_train": aggregate_train} if api == "message" else {"aggregate_fit": aggregate_fit}

    def make():
        strategy = build_stock_strategy(api, base, model, **OPTIONS.get(base, {}))
        strategy.__class__, strategy.saved = type("Custom", (parent,), methods), []
        if api == "classic":
            strategy.fit_metrics_aggregation_fn = lambda pairs: {
                "loss": sum(n * m["loss"] for n, m in pairs) / sum(n for n, _ in pairs)
            }
        return strategy

    return make


def train_with_statistics(model, device):
    *weights, mean, variance, counter = model
    moved = {mean: 0.5 * model[mean] + device, variance: 0.25 * model[variance], counter: model[counter] + 3 + device}
    return train_toward_target({name: model[name] for name in weights}, device) | moved


@pytest.mark.parametrize("name", ["FedAvg", *OPTIONS])
@pytest.mark.parametrize("is_subclass", [False, True])
def test_flowers_strategies_and_what_a_subclass_saves(compare, api, name, is_subclass):
    outside = []

    def save(self, replies, inherited):
        tensors, metrics = inherited()
        outside.append((self, tensors, metrics["loss"]))
        return tensors, metrics

    def make():
        strategy = build_subclass_factory(api, name, BATCH_NORM, save if is_subclass else None)()
        strategy.inplace = False  # In index, classic FedAvg turns integer arrays into zeros.
        return strategy

    _, (plain, actual) = compare(
        api, make, train_with_statistics, model=BATCH_NORM, radio_options={"optimize_bypassing": True}
    )
    if is_subclass:
        assert [loss for *_, loss in outside] == pytest.approx(2 * plain.metrics["loss"])
        for saved, kept in zip(outside[-1][1], actual.model.values(), strict=True):
            np.testing.assert_allclose(saved, kept, rtol=2e-6)


def test_a_subclass_keeps_its_own_edits_even_to_arrays_that_no_client_changed(compare, api):
    def edit(self, replies, inherited):
        (weight, bias), metrics = inherited()
        return [0.9 * weight, bias + 1], metrics

    compare(
        api,
        build_subclass_factory(api, "FedAdam", aggregate=edit),
        lambda model, k: model | train_toward_target(dict(list(model.items())[:1]), k),
    )


def test_a_strategy_that_averages_by_itself_and_reads_every_reply(compare, api):
    def average(self, replies, _):
        self.saved.append(sorted(metrics["loss"] for _, metrics in replies))
        weights = [metrics["num-examples"] for _, metrics in replies]
        return [np.average(item, 0, weights) for item in zip(*(arrays for arrays, _ in replies), strict=True)], {
            "n": len(replies)
        }

    (plain, actual), _ = compare(api, build_subclass_factory(api, aggregate=average))
    assert actual.saved == plain.saved == [[0, 1, 2, 3, 4]] * 3


def build_layerwise_aggregation(how):
    return lambda self, replies, _: ([how(np.array(item)) for item in zip(*(a for a, _ in replies), strict=True)], {})


@pytest.mark.parametrize("base", ["FedAvg", "FedAdam"])
@pytest.mark.parametrize(
    "aggregate",
    [
        build_layerwise_aggregation(lambda layers: np.median(layers, axis=0)),
        build_layerwise_aggregation(lambda layers: layers.mean(axis=0)),
        build_layerwise_aggregation(lambda layers: layers[0]),
        lambda self, replies, inherited: inherited(
            [k for k, (_, metrics) in enumerate(replies) if metrics["loss"] < 4]
        ),
        lambda self, replies, inherited: inherited(
            [k for k, (a, _) in enumerate(replies) if np.abs(a[1] - 1).max() < 1]
        ),
    ],
    ids=["median", "plain mean", "first", "filter", "norm filter"],
)
def test_a_strategy_that_needs_single_updates_stops(compare, api, base, aggregate):
    with pytest.raises(ValueError, match=r"Custom\.aggregate_\w+ needs more than the mean"):
        compare(api, build_subclass_factory(api, base, aggregate=aggregate), rounds=1)


def test_a_strategy_that_turns_to_single_updates_only_later_stops_then(compare, api):
    def decay_then_filter(self, replies, inherited):
        self.saved.append(None)
        tensors, metrics = inherited(range(5 if len(self.saved) < 3 else 4))
        return [0.9 * item for item in tensors], metrics

    compare(api, build_subclass_factory(api, aggregate=decay_then_filter), rounds=2)
    with pytest.raises(ValueError, match="needs more than the mean"):
        compare(api, build_subclass_factory(api, aggregate=decay_then_filter), rounds=3)


def test_a_strategy_that_sends_each_node_its_own_reply_back_stops(compare):
    def aggregate_train(self, server_round, replies):
        self.saved = {reply.metadata.src_node_id: reply.content["trained"] for reply in replies}
        return message.FedAvg.aggregate_train(self, server_round, replies)

    def configure_train(self, server_round, arrays, config, grid):
        replies_by_node = dict(self.saved)
        return [
            Message(RecordDict({"arrays": replies_by_node.get(node, arrays)}), node, "train")
            for node in grid.get_node_ids()
        ]

    with pytest.raises(ValueError, match="arrays of a single reply"):
        compare(
            "message",
            build_subclass_factory("message", aggregate_train=aggregate_train, configure_train=configure_train),
        )


def test_equal_weights_are_refused_for_flowers_own_weighted_mean(api):
    with pytest.raises(ValueError, match="FedAvg does not"):
        OverTheAir(build_stock_strategy(api), schemes.ideal(), weighting="equal")


def test_the_gain_of_an_rms_norm_may_turn_negative(compare, api):
    model = {"0": MODEL["weight"], "1": np.zeros(6), "2": np.ones(6)}
    compare(
        api,
        build_subclass_factory(api, model=model),
        lambda m, k: {n: v - 0.2 * k * (1 + int(n)) for n, v in m.items()},
        model=model,
        radio_options={"bypass": []},
    )


def test_a_plain_mean_runs_with_equal_weights(compare, api):
    compare(
        api,
        build_subclass_factory(api, aggregate=build_layerwise_aggregation(lambda layers: layers.mean(axis=0))),
        radio_options={"weighting": "equal"},
    )


def test_replies_keep_their_config_records(compare):
    def note(incoming, context, call_next):
        reply = call_next(incoming, context)
        reply.content["note"] = ConfigRecord({"text": f"from {context.node_config['partition-id']}"})
        return reply

    def aggregate_train(self, server_round, replies):
        self.saved.append(sorted(reply.content["note"]["text"] for reply in replies))
        return message.FedAvg.aggregate_train(self, server_round, replies)

    (plain, actual), _ = compare(
        "message", build_subclass_factory("message", aggregate_train=aggregate_train), mods=[note]
    )
    assert actual.saved == plain.saved and len(actual.saved[0]) == 5


def build_sending_factory(api, change):
    """A strategy that sends node k `change(k, arrays)`, or nothing for None."""

    def configure_train(self, server_round, arrays, config, grid):
        models = {n: change(k, arrays.to_numpy_ndarrays()) for k, n in enumerate(sorted(grid.get_node_ids()))}
        decoy = build_record({name: 3 + value for name, value in MODEL.items()})
        return [
            Message(
                RecordDict({"ahead": decoy, "arrays": build_record(dict(zip(MODEL, model, strict=True)))}),
                node,
                "train",
            )
            for node, model in models.items()
            if model
        ]

    def configure_fit(self, server_round, parameters, client_manager):
        models = {
            p: change(k, parameters_to_ndarrays(parameters))
            for k, (_, p) in enumerate(sorted(client_manager.all().items()))
        }
        return [(proxy, FitIns(ndarrays_to_parameters(model), {})) for proxy, model in models.items() if model]

    return build_subclass_factory(api, configure_train=configure_train, configure_fit=configure_fit)


@pytest.mark.parametrize(
    "change",
    [
        lambda k, arrays: arrays,
        lambda k, arrays: [0.5 * item for item in arrays],
        lambda k, arrays: [item + k for item in arrays],
        lambda k, arrays: arrays if k in (1, 2) else None,
    ],
    ids=["a second record", "half the model", "a model for each", "its own nodes"],
)
def test_any_outgoing_models_and_recipients_equal_stock_flower(compare, api, change):
    compare(api, build_sending_factory(api, change))


@pytest.mark.parametrize("encoding", ["mod", "server"])
def test_a_config_for_each_sampled_node_reaches_that_node(api, encoding):
    received = []

    def check(incoming, context, call_next):
        config = incoming.content["config" if api == "message" else "fitins.config"]
        received.extend([(config["node"], context.node_id)] if "node" in config else [])
        return call_next(incoming, context)

    def configure_train(self, *arguments):
        messages = message.FedAvg.configure_train(self, *arguments)
        for item in messages:
            item.content = RecordDict({**item.content, "config": ConfigRecord({"node": item.metadata.dst_node_id})})
        return messages

    def configure_fit(self, *arguments):
        return [
            (p, replace(ins, config={"node": int(p.cid)})) for p, ins in classic.FedAvg.configure_fit(self, *arguments)
        ]

    for _ in range(2):
        strategy = build_subclass_factory(api, configure_train=configure_train, configure_fit=configure_fit)()
        strategy.fraction_train = strategy.fraction_fit = 0.3
        grid = InProcessGrid(build_client_app(api, encoding=encoding, mods=[check]), 10)
        run_federation(api, OverTheAir(strategy, schemes.ideal()), None, grid=grid)
    assert len(received) == 18 and all(meant == got for meant, got in received)
    assert sorted(received[:9]) == sorted(received[9:])


def train_last_tensor(model, device):
    return train_toward_target(dict(list(model.items())[-1:]), device)


def test_replies_with_only_some_arrays(compare, api):
    compare(api, build_subclass_factory(api), train_last_tensor)


@pytest.mark.parametrize("rename", [lambda k, name: str(k), lambda k, name: f"module.{name}"])
def test_replies_under_other_names(compare, rename):
    compare(
        "message",
        build_subclass_factory("message"),
        lambda m, d: {rename(k, n): v for k, (n, v) in enumerate(train_toward_target(m, d).items())},
    )


def test_replies_in_another_order(compare):
    compare(
        "message",
        build_subclass_factory("message"),
        lambda model, device: dict(reversed(train_toward_target(model, device).items())),
    )


def test_a_batch_counter_that_comes_back_as_a_float_vector(compare, api):
    def train(model, device):
        trained = train_with_statistics(model, device)
        counter = list(trained)[-1]
        return trained | {counter: np.floor(trained[counter]).astype(np.float32).reshape(1)}

    model = BATCH_NORM | {"norm.num_batches_tracked": np.array(0)}
    compare(api, build_subclass_factory(api, model=model), train, model=model)


@pytest.mark.parametrize("dtype", [int, np.float16])
def test_a_parameter_that_comes_back_wider(compare, api, dtype):
    model = {"only": np.zeros(6, dtype)}
    _, (_, actual) = compare(
        api,
        build_subclass_factory(api, model=model),
        lambda m, _: {k: v.astype(float) + 0.3 for k, v in m.items()},
        model=model,
    )
    np.testing.assert_allclose(actual.model["only"], 0.9)


def test_a_round_in_which_nothing_changes_still_moves_the_momentum(compare, api):
    compare(
        api,
        build_subclass_factory(api, "FedAvgM"),
        lambda m, k: train_toward_target(m, k) if (list(m.values())[1] == 1).all() else m,
    )


def test_tensors_that_are_equal_on_some_devices_only(compare, api):
    model = {"one": np.zeros(8), "other": np.zeros(8)}
    compare(
        api,
        build_subclass_factory(api, model=model),
        lambda m, k: {n: v + k * (1 + i * (k > 2)) for i, (n, v) in enumerate(m.items())},
        model=model,
    )


def test_a_client_with_no_examples(compare, api):
    compare(api, build_subclass_factory(api), examples=lambda device: device)


def build_adding_factory(api):
    def add(self, replies, inherited):
        means, metrics = inherited()
        self.saved = [start + mean for start, mean in zip(self.saved or MODEL.values(), means, strict=True)]
        return self.saved, metrics

    return build_subclass_factory(api, aggregate=add)


def compute_deltas(model, device):
    return {name: (value - model[name]) / 100 for name, value in train_toward_target(model, device).items()}


def test_clients_that_return_differences(compare, api):
    compare(api, build_adding_factory(api), compute_deltas, radio_options={"differences": True})


@pytest.mark.parametrize("encoding", ["mod", "server"])
def test_differences_get_noise_of_their_own_size_or_are_refused(api, encoding):
    app = build_client_app(api, compute_deltas, encoding=encoding)
    plain, actual = (
        run_federation(api, s, app).model
        for s in (build_adding_factory(api)(), OverTheAir(build_adding_factory(api)(), schemes.paa(), differences=True))
    )
    assert np.abs(actual["weight"] - plain["weight"]).max() < 0.01
    with pytest.raises(ValueError, match="differences=True"):
        run_federation(api, OverTheAir(build_adding_factory(api)(), schemes.paa()), app)


def test_a_second_array_record_in_the_replies_stops_the_run():
    def more(incoming, context, call_next):
        reply = call_next(incoming, context)
        reply.content["control"] = ArrayRecord([np.ones(3)])
        return reply

    with pytest.raises(ValueError, match="2 ArrayRecords"):
        run_federation(
            "message",
            OverTheAir(build_stock_strategy("message"), schemes.ideal()),
            build_client_app("message", mods=[more]),
        )
