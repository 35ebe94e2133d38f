"""An ordinary classic app. The lines marked `radio` are all that differ from the plain one."""

import numpy as np
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from floa_flower import OverTheAir, OverTheAirClient, schemes  # radio

ROUNDS, TEST_SAMPLES = 8, 300
IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = IMAGES / 8 - 1


class DigitsClient(NumPyClient):
    def __init__(self, partition: int, partitions: int) -> None:
        self.rows = slice(TEST_SAMPLES + partition, None, partitions)

    def fit(self, parameters: list, config: dict) -> tuple[list, int, dict]:
        model = LogisticRegression(warm_start=True, max_iter=300)
        model.coef_, model.intercept_ = parameters
        model.fit(IMAGES[self.rows], LABELS[self.rows])
        return [model.coef_, model.intercept_], len(LABELS[self.rows]), {}


def client_fn(context: Context) -> Client:
    partition = context.node_config["partition-id"]
    client = DigitsClient(partition, context.node_config["num-partitions"])
    client = OverTheAirClient(client, partition)  # radio
    return client.to_client()


def evaluate(server_round: int, parameters: list, config: dict) -> tuple[float, dict]:
    scores = IMAGES[:TEST_SAMPLES] @ parameters[0].T + parameters[1]
    accuracy = float(np.mean(scores.argmax(axis=1) == LABELS[:TEST_SAMPLES]))
    if server_round == ROUNDS:
        print(f"Final accuracy: {accuracy:.3f}")
    return 1 - accuracy, {"accuracy": accuracy}


def server_fn(context: Context) -> ServerAppComponents:
    start = ndarrays_to_parameters([np.zeros((10, 64)), np.zeros(10)])
    strategy = FedAvg(fraction_evaluate=0.0, initial_parameters=start, evaluate_fn=evaluate)
    strategy = OverTheAir(strategy, schemes.paa(), seed=0)  # radio
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=ROUNDS))


client_app = ClientApp(client_fn)
server_app = ServerApp(server_fn=server_fn)
