"""A strategy's own aggregation equals stock Flower's or is refused, whatever it returns and retains."""

import itertools
import threading
import time
from queue import Queue
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import MetricRecord
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as classic
from flwr.serverapp.strategy import FedAvg

from floa_flower import InProcessGrid, OverTheAir, schemes
from floa_flower.radio import Channel, Replay
from tests.flower.harness import APIS, MODEL, assert_same_model, build_client_app, run_federation, train_toward_target
from tests.flower.test_transparency import build_subclass_factory

GLOBAL_STATE = {}
both_apis = pytest.mark.parametrize("api", APIS)


def average(replies):
    weights = [metrics["num-examples"] for _, metrics in replies]
    layers = zip(*(arrays for arrays, _ in replies), strict=True)
    return [np.average(layer, 0, weights).astype(np.float32) for layer in layers]


def run_strategy(api, strategy, train=train_toward_target, **options):
    return run_federation(api, strategy, None, grid=InProcessGrid(build_client_app(api, train), 5), **options)


def build_nonlocal_store():
    model = None

    def store(_, value):
        nonlocal model
        model = value

    return store


STORES = {
    "attribute": lambda self, value: setattr(self, "cluster_model", value),
    "nested object": lambda self, value: self.saved.append(SimpleNamespace(lock=threading.Lock(), model=value)),
    "flat vector": lambda self, value: setattr(self, "vector", np.concatenate(value, axis=None)),
    "scalar": lambda self, value: setattr(self, "norm", float(np.linalg.norm(value[0]))),
    "global": lambda self, value: GLOBAL_STATE.update(model=value),
    "nonlocal": build_nonlocal_store(),
}


@both_apis
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("by_flower", [False, True])
def test_a_retained_subgroup_mean_is_refused(api, store, by_flower):
    store_model = STORES[store]

    def aggregate(self, replies, inherited):
        store_model(self, inherited(range(3))[0] if by_flower else average(replies[:3]))
        return inherited()

    with pytest.raises(ValueError, match="needs more than the mean"):
        run_strategy(api, OverTheAir(build_subclass_factory(api, aggregate=aggregate)(), schemes.ideal()), rounds=1)


@both_apis
def test_no_perturbed_array_is_retained_or_saved(api, tmp_path):
    def aggregate(self, replies, inherited):
        self.cluster_model = average(replies[:3])
        np.save(tmp_path / "cluster.npy", self.cluster_model[0])
        return inherited()

    strategy = build_subclass_factory(api, aggregate=aggregate)()
    with pytest.raises(ValueError, match="cluster_model"):
        run_strategy(api, OverTheAir(strategy, schemes.ideal()))
    expected = np.average([train_toward_target(MODEL, device)["weight"] for device in range(5)], 0, 10 + np.arange(5))
    for actual in (strategy.cluster_model[0], np.load(tmp_path / "cluster.npy")):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@both_apis
def test_a_metric_of_single_replies_is_refused(api):
    def aggregate(self, replies, _):
        return average(replies), {"largest": max(float(np.linalg.norm(arrays[0])) for arrays, _ in replies)}

    with pytest.raises(ValueError, match=r"metrics\.largest"):
        run_strategy(api, OverTheAir(build_subclass_factory(api, aggregate=aggregate)(), schemes.ideal()))


@both_apis
def test_one_row_from_a_single_reply_is_refused(api):
    def aggregate(self, replies, _):
        weight, bias = average(replies)
        weight[0] = replies[2][0][0][0]
        return [weight, bias], {}

    with pytest.raises(ValueError, match="needs more than the mean"):
        run_strategy(api, OverTheAir(build_subclass_factory(api, aggregate=aggregate)(), schemes.ideal()), rounds=1)


def test_a_metrics_function_that_needs_single_replies_is_refused():
    def summarize(contents, _):
        return MetricRecord({"spread": float(np.std([item["trained"]["bias"].numpy()[0] for item in contents]))})

    strategy = FedAvg(fraction_evaluate=0, train_metrics_aggr_fn=summarize)
    with pytest.raises(ValueError, match=r"metrics\.spread"):
        run_strategy("message", OverTheAir(strategy, schemes.ideal()))


@both_apis
@pytest.mark.parametrize("scheme", [schemes.ideal(), schemes.baa(snr_db=200, cutoff=1e-9)], ids=["ideal", "baa"])
def test_an_own_optimizer_with_global_state_a_timer_and_noise_equals_stock_flower(api, scheme, capsys):
    model = {"weight": np.random.default_rng(0).standard_normal((50, 40), np.float32), "bias": MODEL["bias"]}

    def aggregate(self, replies, _):
        start = time.perf_counter()
        steps = [new - old for new, old in zip(average(replies), GLOBAL_STATE["model"], strict=True)]
        noise = 1e-3 * np.random.standard_normal()  # noqa: NPY002
        GLOBAL_STATE["model"] = [
            old + 0.01 * step / (np.abs(step) + 1e-2) + noise
            for old, step in zip(GLOBAL_STATE["model"], steps, strict=True)
        ]
        with self.lock:
            self.saved.append(time.perf_counter() - start)
        print("aggregated")
        return GLOBAL_STATE["model"], {"seconds": self.saved[-1]}

    outcomes = []
    for wrap in (lambda strategy: strategy, lambda strategy: OverTheAir(strategy, scheme)):
        GLOBAL_STATE["model"], strategy = (
            list(model.values()),
            build_subclass_factory(api, model=model, aggregate=aggregate)(),
        )
        strategy.lock = threading.Lock()
        np.random.seed(0)  # noqa: NPY002
        outcomes.append(run_strategy(api, wrap(strategy), model=model, rounds=20).model)
        assert len(strategy.saved) == capsys.readouterr().out.count("aggregated") == 20
    for name in model:
        np.testing.assert_allclose(outcomes[1][name], outcomes[0][name], atol=1e-5)


@both_apis
@pytest.mark.parametrize("base", ["FedAvg", "FedAdam", "FedAvgM"])
def test_a_subclass_that_leaves_the_averaging_to_flower_runs_once_a_round(api, base, tmp_path):
    strategy = build_subclass_factory(api, base)()
    method_name = "aggregate_train" if api == "message" else "aggregate_fit"

    def aggregate(self, server_round, *arguments):
        with (tmp_path / "log.txt").open("a") as file:
            file.write(str(server_round))
        return getattr(super(type(self), self), method_name)(server_round, *arguments)

    setattr(type(strategy), method_name, aggregate)
    run_strategy(api, OverTheAir(strategy, schemes.baa()))
    assert (tmp_path / "log.txt").read_text() == "123"


def test_check_linearity_false_calls_the_strategy_once(tmp_path):
    def aggregate(self, replies, _):
        with (tmp_path / "log.txt").open("a") as file:
            file.write("x")
        return average(replies), {}

    run_strategy(
        "message",
        OverTheAir(build_subclass_factory("message", aggregate=aggregate)(), schemes.baa(), check_linearity=False),
    )
    assert (tmp_path / "log.txt").read_text() == "xxx"


@both_apis
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("size", [0.01, 0.6, 2])
def test_undeclared_deltas_of_any_size_are_refused(api, sign, size):
    def aggregate(self, replies, inherited):
        self.saved = [old + sign * new for old, new in zip(self.saved or MODEL.values(), inherited()[0], strict=True)]
        return self.saved, {}

    def train(model, _):
        return {name: np.float32(-sign * size) * value for name, value in model.items()}

    with pytest.raises(ValueError, match="differences=True"):
        run_strategy(
            api, OverTheAir(build_subclass_factory(api, aggregate=aggregate)(), schemes.baa()), train, rounds=1
        )


def test_deltas_that_are_added_outside_the_aggregation_are_refused():
    class AddingFedAvg(FedAvg):
        model = None

        def configure_train(self, server_round, arrays, config, grid):
            for name, array in arrays.items() if self.model else ():
                arrays[name] = type(array)(self.model[name].numpy() - array.numpy())
            self.model = arrays.copy()
            return super().configure_train(server_round, arrays, config, grid)

    def train(model, _):
        return {name: np.float32(0.6) * value for name, value in model.items()}

    with pytest.raises(ValueError, match="differences=True"):
        run_strategy("message", OverTheAir(AddingFedAvg(fraction_evaluate=0), schemes.baa()), train)


@both_apis
def test_a_strategy_that_shrinks_the_mean_needs_no_declaration(api):
    def shrink(self, replies, inherited):
        return [0.9 * tensor for tensor in inherited()[0]], {}

    undeclared, declared = (
        run_strategy(
            api, OverTheAir(build_subclass_factory(api, aggregate=shrink)(), schemes.baa(), differences=value)
        ).model
        for value in (None, False)
    )
    assert_same_model(undeclared, declared)


@both_apis
def test_integer_arrays_of_single_replies_are_exact(api):
    model = MODEL | {"counts": np.zeros(3, np.int64)}

    def train(sent, device):
        *weights, counts = sent
        return train_toward_target({name: sent[name] for name in weights}, device) | {
            counts: np.array([device, 1, device % 2])
        }

    def aggregate(self, replies, _):
        return [*average(replies)[:2], sum(arrays[2] for arrays, _ in replies)], {}

    strategy = OverTheAir(build_subclass_factory(api, model=model, aggregate=aggregate)(), schemes.ideal())
    assert list(run_strategy(api, strategy, train, model=model).model["counts"]) == [10, 5, 2]


def test_a_few_rows_of_a_large_tensor_from_single_replies_are_refused():
    model = {"embedding": np.random.default_rng(0).standard_normal((2000, 8), np.float32)}

    def aggregate(self, replies, _):
        (embedding,) = average(replies)
        for index, (arrays, _) in enumerate(replies):
            embedding[index] = arrays[0][index]
        return [embedding], {}

    with pytest.raises(ValueError, match="needs more than the mean"):
        run_strategy(
            "message",
            OverTheAir(build_subclass_factory("message", model=model, aggregate=aggregate)(), schemes.ideal()),
            model=model,
        )


def test_a_server_side_quantizer_is_accepted():
    model = {"weight": np.random.default_rng(0).standard_normal(100_000, np.float32)}
    strategy = build_subclass_factory(
        "message", model=model, aggregate=lambda _, replies, __: ([average(replies)[0].round(3)], {})
    )()
    weights = run_strategy("message", OverTheAir(strategy, schemes.ideal()), model=model, rounds=20).model["weight"]
    np.testing.assert_array_equal(weights, weights.round(3))


def test_trials_do_not_reach_callbacks_or_queues():
    history, queue = [], Queue()

    def aggregate(self, replies, _):
        for callback in self.callbacks["after"]:
            callback(average(replies))
        return average(replies), {}

    strategy = build_subclass_factory("message", aggregate=aggregate)()
    strategy.callbacks = {"after": [history.append, lambda model: history.append(None), queue.put]}
    run_strategy("message", OverTheAir(strategy, schemes.baa()))
    assert (len(history), queue.qsize()) == (6, 3)


@pytest.mark.parametrize("obstacle", ["iterator", "FileExistsError"])
def test_a_method_that_cannot_run_twice_needs_a_declaration(obstacle, tmp_path):
    def aggregate(self, replies, _):
        (tmp_path / str(len(self.saved))).mkdir(exist_ok=obstacle == "iterator")
        return average(replies), {}

    strategy = build_subclass_factory("message", aggregate=aggregate)()
    strategy.rates = itertools.count() if obstacle == "iterator" else None
    with pytest.raises(ValueError, match=f"{obstacle}.*check_linearity=False"):
        run_strategy("message", OverTheAir(strategy, schemes.baa()))


@pytest.mark.parametrize("check_linearity", [True, False])
def test_undeclared_deltas_with_a_control_variate_are_refused(check_linearity):
    def aggregate_fit(self, server_round, results, failures):
        weight_delta, _ = parameters_to_ndarrays(classic.FedAvg.aggregate_fit(self, server_round, results, failures)[0])
        return ndarrays_to_parameters([MODEL["weight"] + weight_delta]), {}

    def train(model, device):
        return {name: value - model[name] for name, value in train_toward_target(model, device).items()}

    strategy = OverTheAir(
        build_subclass_factory("classic", aggregate_fit=aggregate_fit)(), schemes.baa(), check_linearity=check_linearity
    )
    with pytest.raises(ValueError, match="differences=True"):
        run_strategy("classic", strategy, train, rounds=1)


@both_apis
def test_the_integer_arrays_of_a_blocked_device_are_left_out(api, tmp_path):
    model = MODEL | {"counts": np.zeros(1, np.int64)}
    np.save(tmp_path / "gains.npy", [[1, 1, 1, 1, 1e-9]])

    def train(sent, device):
        return train_toward_target(sent, device) | {list(sent)[-1]: np.array([1000 if device == 4 else 10])}

    subclass = build_subclass_factory(api, model=model, aggregate=lambda self, replies, inherited: inherited())()
    strategy = OverTheAir(subclass, schemes.baa(channel=Channel(Replay(tmp_path / "gains.npy"))))
    assert list(run_strategy(api, strategy, train, model=model, rounds=1).model["counts"]) == [10]


@both_apis
def test_server_momentum_in_a_subclass_needs_no_declaration(api):
    def aggregate(self, replies, inherited):
        mean = inherited()[0]
        result = [new + 0.2 * old for new, old in zip(mean, self.saved, strict=True)] if self.saved else mean
        self.saved = [new[::-1] for new in mean]
        return result, {}

    def train(model, _):  # The mean reply is nearer to zero than to the model, as a mean of deltas would be.
        return {name: np.float32(0.3) * value for name, value in model.items()}

    build_strategy = build_subclass_factory(api, aggregate=aggregate)
    undeclared, declared = (
        run_strategy(api, OverTheAir(build_strategy(), schemes.baa(), differences=value), train).model
        for value in (None, False)
    )
    assert_same_model(undeclared, declared)
