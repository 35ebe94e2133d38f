"""Federated learning in plain PyTorch, with full batches and no radio."""

from copy import deepcopy

import numpy as np
import torch
from torch import nn

from floa_flower.experiment import run

DEVICE_COUNT = 6


def split_in_order(labels, devices, rng):
    return np.array_split(np.arange(len(labels)), devices)


def train_plainly(build_model, inputs, labels, build_optimizer, steps, rounds=2, loss=nn.functional.cross_entropy):
    """Return the state dict after `rounds` of FedAvg."""
    torch.manual_seed(0)
    model = build_model()
    state, parts = deepcopy(model.state_dict()), split_in_order(labels, DEVICE_COUNT, None)
    for _ in range(rounds):
        total = dict.fromkeys(state, 0)
        for rows in parts:
            model.load_state_dict(state)
            optimizer = build_optimizer(model.parameters())

            def compute_loss(optimizer=optimizer, rows=rows):
                optimizer.zero_grad()
                (value := loss(model(inputs[rows]), labels[rows])).backward()
                return value

            for _ in range(steps):
                optimizer.step(compute_loss)
            for name, tensor in model.state_dict().items():
                total[name] = total[name] + tensor.double() * len(rows) / len(labels)
        state = {
            name: (t if state[name].is_floating_point() else t.round()).to(state[name].dtype)
            for name, t in total.items()
        }
    return state


def run_ideally(directory, build_model, inputs, labels, *overrides, steps=3, rounds=2, **objects):
    """Return the rows and the final state dict of the same training under `floa`."""
    settings = f"scheme=ideal devices={DEVICE_COUNT} rounds={rounds} training.steps={steps} training.batch_size=null"
    objects = {"model": build_model, "dataset": ((inputs, labels),) * 2, "partition": split_in_order} | objects
    rows = run(*settings.split(), "workers=1", *overrides, output_dir=directory, progress=False, **objects)
    return rows, {name: torch.from_numpy(array) for name, array in np.load(directory / "model.npz").items()}
