"""An ordinary Message API app with BatchNorm. The lines marked `radio` are all that differ from the plain one."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from torch import nn

from floa_flower import OverTheAir, over_the_air_mod, schemes  # radio

TEST_SAMPLES = 300

client_app = ClientApp(mods=[over_the_air_mod])  # radio
server_app = ServerApp()


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))


def load_samples(rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images[rows] / 8 - 1, dtype=torch.float32), torch.tensor(labels[rows])


@client_app.train()
def train(message: Message, context: Context) -> Message:
    first, step = TEST_SAMPLES + context.node_config["partition-id"], context.node_config["num-partitions"]
    images, labels = load_samples(slice(first, None, step))
    model = build_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(10):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(labels), "train-loss": loss.item()})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    images, labels = load_samples(slice(TEST_SAMPLES))
    model = build_model().eval()
    model.load_state_dict(arrays.to_torch_state_dict())
    return MetricRecord({"accuracy": (model(images).argmax(1) == labels).float().mean().item()})


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    strategy = FedAvg(fraction_evaluate=0.0)
    strategy = OverTheAir(strategy, schemes.rotated(), seed=0)  # radio
    result = strategy.start(grid, ArrayRecord(build_model().state_dict()), num_rounds=8, evaluate_fn=evaluate)
    print(f"Final accuracy: {result.evaluate_metrics_serverapp[8]['accuracy']:.3f}")
