"""The time of complete rounds on MNIST, including evaluation. Each implementation runs in a separate process."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.baselines import CUTOFF
from benchmarks.timing import measure_seconds, run_in_subprocess
from floa_flower.experiment import error_curves, read_runs, report, run, sweep
from floa_flower.experiment.config.compose import compose_config
from floa_flower.experiment.config.values import build_target
from floa_flower.experiment.data import datasets, partitions
from floa_flower.experiment.runtime.backends.client_app import client_app
from floa_flower.experiment.runtime.server_app import serve

# The experiment of each case, and the number of rounds to time.
_CASES = {"MLP, paa": ("moaa_mnist", 15), "CNN, sca": ("misaligned_mnist", 5)}
_RAY_ROUNDS = 5
_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def time_rounds() -> Iterator[dict]:
    for case, (experiment, rounds) in _CASES.items():
        functions = (time_floa, time_torch_loop)
        times = [[_call_in_subprocess(function, experiment, rounds) for function in functions] for _ in range(3)]
        ours, plain = np.median(times, axis=0)
        yield {"case": case, "floa, s": ours, "torch loop, s": plain, "speed-up": plain / ours}


def time_device_counts() -> Iterator[dict]:
    """Time a round with the same 60,000 samples partitioned among more devices."""
    counts = (100, 300, 1000)
    overrides = [f"devices={count}" for count in counts]
    times = np.array([[_call_in_subprocess(time_floa, "moaa_mnist", 6, text) for text in overrides] for _ in range(3)])
    for count, seconds, ratio in zip(counts, np.median(times, 0), np.median(times / times[:, :1], 0), strict=True):
        yield {"devices": count, "floa, s": seconds, "times 100 devices": ratio}


def time_studies() -> Iterator[dict]:
    """Time the calls of the Python API, after torch has been imported."""
    with TemporaryDirectory() as name:
        directory = Path(name)
        run("rounds=1", output_dir=directory / "warm-up", progress=False)
        sweep_seeds = partial(sweep, "seed=range(8)", progress=False)
        points = ("scheme=paa,baa,cotaf", "link.snr_db=-10,0,10")
        calls: dict[str, Callable] = {
            "sweep, 8 default runs": partial(sweep_seeds, output_dir=directory / "all"),
            "the same on one worker": partial(sweep_seeds, "workers=1", output_dir=directory / "one"),
            "report of them": partial(report, directory / "all"),
            "error_curves, 3 schemes x 3 points": partial(error_curves, *points, output_dir=name, progress=False),
        }
        for case, call in calls.items():
            yield {"case": case, "s": measure_seconds(call)}


def time_rounds_on_ray() -> Iterator[dict]:
    for case, (experiment, _) in _CASES.items():
        functions = (time_floa_on_ray, time_fedavg_on_ray)
        ours, stock = (_call_in_subprocess(function, experiment, _RAY_ROUNDS) for function in functions)
        yield {"case": case, "floa on Ray, s": ours, "FedAvg on Ray, s": stock, "speed-up": stock / ours}


def _call_in_subprocess(function: Callable[..., float], *arguments: object) -> float:
    code = f"from benchmarks.rounds import {function.__name__} as run; print(run(*{arguments!r}))"
    with TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Ray then makes no cloud metadata requests.
        data = os.environ.get("FLOA_DATA_DIR") or str(Path("~/.cache/floa").expanduser())
        paths = {"HOME": home, "FLOA_DATA_DIR": data, "PYTHONPATH": str(Path(__file__).parents[1])}
        return run_in_subprocess(code, os.environ | _OFFLINE | paths)


def time_floa(experiment: str, rounds: int, *overrides: str) -> float:
    with TemporaryDirectory() as directory:
        run(f"experiment={experiment}", f"rounds={rounds}", *overrides, output_dir=directory, progress=False)
        return _read_median_seconds(directory)


def time_floa_on_ray(experiment: str, rounds: int) -> float:
    with TemporaryDirectory() as directory:
        overrides = [f"experiment={experiment}", f"rounds={rounds}", f"output_dir={directory}"]
        _simulate(lambda grid, _: serve(grid, overrides), client_app, _get_plain_job(experiment).devices)
        return _read_median_seconds(directory)


def _read_median_seconds(directory: str) -> float:
    return float(np.median(read_runs(directory)["seconds"][1:]))


class _PlainJob:
    """An experiment's data and training, in ordinary PyTorch."""

    def __init__(self, experiment: str) -> None:
        self.config = config = compose_config([f"experiment={experiment}"])
        self.devices, self.sampled = config["devices"], config["devices_per_round"] or config["devices"]
        data: Any = datasets.load_dataset(config)
        self.test = data.test
        self.partitions = [data.train[rows] for rows in partitions.partition_samples(config, data.train)]
        self.model = build_target("model", config["model"], input_shape=(1, 28, 28), classes=10)

    def train(self, device: int) -> None:
        training, samples = self.config["training"], self.partitions[device]
        size = training["batch_size"]
        optimizer = torch.optim.SGD(self.model.train().parameters(), training["learning_rate"], training["momentum"])
        for _ in range(training["epochs"]):
            for batch in (
                [samples] if size is None else (samples[rows] for rows in torch.randperm(len(samples)).split(size))
            ):
                optimizer.zero_grad()
                nn.functional.cross_entropy(self.model(batch.inputs), batch.labels).backward()
                optimizer.step()

    @torch.no_grad()
    def compute_accuracy(self) -> float:
        predicted = torch.cat([self.model.eval()(batch).argmax(1) for batch in self.test.inputs.split(1000)])
        return float((predicted == self.test.labels).float().mean())


_get_plain_job = cache(_PlainJob)


def time_torch_loop(experiment: str, rounds: int) -> float:
    """Time a plain PyTorch loop. The MLP uses a noiseless PAA, and the CNN the exact mean with no radio."""
    job, end_times = _get_plain_job(experiment), []
    parameters = list(job.model.parameters())
    for _ in range(rounds):
        start = parameters_to_vector(parameters).detach()
        total = torch.zeros_like(start)
        for device in torch.randperm(job.devices)[: job.sampled].tolist():
            if experiment == "moaa_mnist":
                loss = nn.functional.cross_entropy(
                    job.model(job.partitions[device].inputs), job.partitions[device].labels
                )
                gradient = parameters_to_vector(torch.autograd.grad(loss, parameters))
                step = job.config["training"]["learning_rate"] * float(gradient.abs().mean())
                if torch.rand(()) < np.exp(-CUTOFF):
                    total.add_(gradient.sign(), alpha=step)
            else:
                vector_to_parameters(start.clone(), parameters)
                job.train(device)
                total += start - parameters_to_vector(parameters).detach()
        vector_to_parameters(start - total / job.sampled, parameters)
        job.compute_accuracy()
        end_times.append(time.perf_counter())
    return statistics.median(later - earlier for earlier, later in pairwise(end_times))


def time_fedavg_on_ray(experiment: str, rounds: int) -> float:
    """Time stock Flower with no channel."""
    job, end_times, app = _get_plain_job(experiment), [], ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        from benchmarks.rounds import _get_plain_job as get_local_job

        local, device = get_local_job(experiment), int(context.node_config["partition-id"])
        local.model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
        local.train(device)
        metrics = MetricRecord({"num-examples": len(local.partitions[device])})
        return Message(
            RecordDict({"arrays": ArrayRecord(local.model.state_dict()), "metrics": metrics}), reply_to=message
        )

    def evaluate(_: int, arrays: ArrayRecord) -> None:
        job.model.load_state_dict(arrays.to_torch_state_dict())
        job.compute_accuracy()
        end_times.append(time.perf_counter())

    strategy = FedAvg(1e-9, 0, min_train_nodes=job.sampled, min_available_nodes=job.devices)
    start = ArrayRecord(job.model.state_dict())
    _simulate(lambda grid, _: strategy.start(grid, start, rounds, evaluate_fn=evaluate), app, job.devices)
    return statistics.median(later - earlier for earlier, later in pairwise(end_times[1:]))


def _simulate(main: Any, app: ClientApp, nodes: int) -> None:
    from flwr.simulation import run_simulation

    server = ServerApp()
    server.main()(main)
    run_simulation(server, app, nodes, backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}})
