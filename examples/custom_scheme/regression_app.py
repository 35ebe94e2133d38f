"""Logistic regression in NumPy alone. The lines marked `radio` are all that differ from the plain app."""

import numpy as np
from dithered import dithered  # radio
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from floa_flower import OverTheAir, over_the_air_mod  # radio

TRUE_WEIGHTS = np.linspace(-1, 1, 20)

client_app = ClientApp(mods=[over_the_air_mod])  # radio
server_app = ServerApp()


def draw_samples(seed: int) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.random.default_rng(seed).standard_normal((500, len(TRUE_WEIGHTS)))
    return inputs, inputs @ TRUE_WEIGHTS > 0


@client_app.train()
def train(message: Message, context: Context) -> Message:
    inputs, labels = draw_samples(seed=1 + context.node_config["partition-id"])
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    weights -= inputs.T @ (1 / (1 + np.exp(-inputs @ weights)) - labels) / len(labels)
    reply = {"arrays": ArrayRecord([weights]), "metrics": MetricRecord({"num-examples": len(labels)})}
    return Message(RecordDict(reply), reply_to=message)


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = FedAvg(fraction_evaluate=0.0)
    strategy = OverTheAir(strategy, dithered(), seed=0)  # radio
    (weights,) = strategy.start(
        grid, ArrayRecord([np.zeros(len(TRUE_WEIGHTS))]), num_rounds=15
    ).arrays.to_numpy_ndarrays()
    inputs, labels = draw_samples(seed=0)
    print(f"Final accuracy: {np.mean((inputs @ weights > 0) == labels):.3f}")
