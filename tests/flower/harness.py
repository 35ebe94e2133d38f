"""Runs small federations through Flower's own servers, under either API."""

import random
from dataclasses import dataclass

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.server import strategy as classic
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import strategy as message

from floa_flower import InProcessGrid, OverTheAir, OverTheAirClient, over_the_air_mod

APIS = ("message", "classic")
MODEL = {"weight": np.linspace(-1, 1, 60, dtype=np.float32).reshape(6, 10), "bias": np.ones(7, np.float32)}


def train_toward_target(model, device):
    """Training, as far as the plugin cares: every device pulls the model towards a point of its own."""
    rng = np.random.default_rng(device)
    return {
        name: (0.8 * value + 0.2 * rng.normal(size=value.shape)).astype(value.dtype) for name, value in model.items()
    }


class ShuffledGrid(InProcessGrid):
    """Other node ids, in another order, and replies in any order."""

    def __init__(self, app, nodes, seed):
        super().__init__(app, nodes)
        self._random = random.Random(seed)
        contexts = self._random.sample(list(self.contexts.values()), nodes)
        self.contexts = {self._random.randrange(2, 2**63): context for context in contexts}

    def send_and_receive(self, messages, *, timeout=None):
        replies = super().send_and_receive(messages, timeout=timeout)
        return self._random.sample(replies, len(replies))


def build_client_app(
    api,
    train=train_toward_target,
    *,
    encoding="mod",
    reports_id=True,
    examples=lambda device: 10 + device,
    mods=(),
    extra_metrics=lambda device: {},
):
    """`encoding` is "mod", "class" or "server"; `mods` go outside ours."""
    mods = [*mods, *([over_the_air_mod] if encoding == "mod" else [])]

    def metrics(device):
        return {"loss": float(device)} | extra_metrics(device) | ({"partition-id": device} if reports_id else {})

    class Client(NumPyClient):
        def __init__(self, device):
            self.device = device

        def fit(self, parameters, config):
            trained = train(dict(enumerate(parameters)), self.device)
            return list(trained.values()), examples(self.device), metrics(self.device)

    def client_fn(context):
        client = Client(context.node_config["partition-id"])
        return (OverTheAirClient(client, client.device) if encoding == "class" else client).to_client()

    if api == "classic":
        return ClientApp(client_fn, mods)
    app = ClientApp(mods=mods)

    @app.train()
    def _(incoming, context):
        device = context.node_config["partition-id"]
        trained = train({name: array.numpy() for name, array in incoming.content["arrays"].items()}, device)
        report = MetricRecord({"num-examples": examples(device), **metrics(device)})
        return Message(RecordDict({"trained": build_record(trained), "report": report}), reply_to=incoming)

    return app


def build_record(model):
    return ArrayRecord({name: Array(value) for name, value in model.items()})


def build_stock_strategy(api, name="FedAvg", model=MODEL, fraction=1.0, **options):
    if api == "message":
        return getattr(message, name)(fraction_train=fraction, fraction_evaluate=0, **options)
    start = ndarrays_to_parameters(list(model.values()))
    return getattr(classic, name)(fraction_fit=fraction, fraction_evaluate=0, initial_parameters=start, **options)


@dataclass
class Outcome:
    model: dict
    metrics: dict  # A list over the rounds for each name.


def run_federation(api, strategy, app, *, model=MODEL, nodes=5, rounds=3, shuffle=0, grid=None, timeout=60, **start):
    with grid or ShuffledGrid(app, nodes, shuffle) as grid:
        if api == "message":
            result = strategy.start(grid, build_record(model), rounds, timeout, **start)
            rows = list(result.train_metrics_clientapp.values())
            metrics = {key: [row.get(key) for row in rows] for row in rows for key in row}
            return Outcome({name: array.numpy() for name, array in result.arrays.items()}, metrics)
        manager = SimpleClientManager()
        for node in grid.get_node_ids():
            manager.register(GridClientProxy(node, grid, grid.run.run_id))
        server = Server(client_manager=manager, strategy=strategy)
        history, _ = server.fit(rounds, timeout=None)
        metrics = {key: [value for _, value in pairs] for key, pairs in history.metrics_distributed_fit.items()}
        return Outcome(dict(zip(model, parameters_to_ndarrays(server.parameters), strict=False)), metrics)


def run_over_the_air(api, scheme, app=None, *, fraction=1.0, seed=0, **options):
    strategy = OverTheAir(build_stock_strategy(api, fraction=fraction, model=options.get("model", MODEL)), scheme, seed)
    return run_federation(api, strategy, app or build_client_app(api), **options)


def assert_same_model(first, second, **tolerance):
    assert list(first) == list(second)
    for name in first:
        np.testing.assert_allclose(first[name], second[name], **tolerance or {"rtol": 0}, strict=True)
