"""Runs `run_round` on one vector for each device."""

import numpy as np

from floa_flower.parameters.classification import classify_tensors
from floa_flower.parameters.layout import Layout
from floa_flower.radio import Channel, Memory, NoFading
from floa_flower.rounds.attackers import choose_attackers
from floa_flower.rounds.network import Network
from floa_flower.rounds.round import run_round

FLAT = Channel(NoFading())


def draw_updates(devices, entries, seed=0):
    return np.random.default_rng(seed).standard_normal((devices, entries))


def run_roles(scheme, updates, weights=None, *, seed=0, round_number=1, memory=None, **roles):
    model = {"weight": np.zeros(updates.shape[1], updates.dtype)}
    layout, device_ids, memory = Layout(model, classify_tensors([model])), range(len(updates)), memory or Memory()
    if "attack" in roles:
        memory = choose_attackers(roles["attack"], seed, device_ids, memory)
    weights = np.ones(len(updates)) if weights is None else weights
    options = {"seed": seed, "round_number": round_number, "memory": memory, "network": Network(**roles)}
    return run_round(scheme, layout, device_ids, updates, weights, **options)
