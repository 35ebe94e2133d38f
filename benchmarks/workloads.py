"""Rounds of a user's own model with PAA, beside a plain PyTorch loop with no radio. Both use a GPU if there is one."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.timing import run_in_subprocess
from floa_flower.experiment import run
from floa_flower.experiment.training import models

_PAIR_COUNT, _TEST_SAMPLES = 3, 400


class Workload(NamedTuple):
    build_model: Callable[..., nn.Module]
    input_shape: tuple[int, ...]
    devices: int
    samples_per_device: int
    batch_size: int
    rounds: int


WORKLOADS = {
    "small MLP": Workload(models.mlp, (64,), 10, 140, 28, 60),
    "MLP, 100 devices": Workload(models.mlp, (784,), 100, 600, 600, 8),
    "MLP, 1,000 devices": Workload(models.mlp, (784,), 1000, 60, 60, 4),
    "CNN": Workload(models.cifar_cnn, (3, 32, 32), 50, 50, 10, 3),
    "ResNet-18": Workload(models.resnet18, (3, 32, 32), 4, 250, 50, 2),
}


def time_workloads() -> Iterator[dict]:
    for name in WORKLOADS:
        codes = [f"from benchmarks.workloads import {f} as f; print(f({name!r}))" for f in ("time_floa", "time_loop")]
        times = np.array([list(map(run_in_subprocess, codes)) for _ in range(_PAIR_COUNT)])
        ours, plain = np.median(times, axis=0)
        yield {"case": name, "floa, s": ours, "torch loop, s": plain, "speed-up": np.median(times[:, 1] / times[:, 0])}


def _draw_samples(workload: Workload, count: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, *workload.input_shape), torch.arange(count) % 10


def time_floa(name: str) -> float:
    workload = WORKLOADS[name]
    counts = workload.devices * workload.samples_per_device, _TEST_SAMPLES
    settings = f"devices={workload.devices} training.batch_size={workload.batch_size} rounds={1 + workload.rounds}"
    model, dataset = (
        partial(workload.build_model, workload.input_shape, 10),
        tuple(_draw_samples(workload, n) for n in counts),
    )
    with TemporaryDirectory() as directory:
        rows = run(*settings.split(), model=model, dataset=dataset, output_dir=directory, progress=False)
    return float(rows["seconds"][1:].median())


def time_loop(name: str) -> float:
    workload, device = WORKLOADS[name], "cuda" if torch.cuda.is_available() else "cpu"
    inputs, labels = (t.to(device) for t in _draw_samples(workload, workload.devices * workload.samples_per_device))
    test_inputs, test_labels = (tensor.to(device) for tensor in _draw_samples(workload, _TEST_SAMPLES))
    model = workload.build_model(workload.input_shape, 10).to(device)
    optimizer, end_times = torch.optim.SGD(model.parameters(), lr=0.1), []
    weights = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    for _ in range(1 + workload.rounds):
        start, mean = [tensor.clone() for tensor in weights], [torch.zeros_like(tensor) for tensor in weights]
        for rows in torch.arange(len(labels), device=device).chunk(workload.devices):
            torch._foreach_copy_(weights, start)
            for batch in rows.split(workload.batch_size):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
                optimizer.step()
            torch._foreach_add_(mean, weights, alpha=1 / workload.devices)
        torch._foreach_copy_(weights, mean)
        with torch.no_grad():
            (model.eval()(test_inputs).argmax(1) == test_labels).sum().item()  # This also waits for the GPU.
        model.train()
        end_times.append(time.perf_counter())
    return float(np.median(np.diff(end_times)))
