"""The time and the memory of a round under the roles that act on every scheme."""

import statistics
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.radio import draw_updates
from benchmarks.timing import measure_medians
from floa_flower import schemes
from floa_flower.experiment import run
from floa_flower.parameters.classification import classify_tensors
from floa_flower.parameters.layout import Layout
from floa_flower.radio import Memory
from floa_flower.rounds import Alie, ChannelNoise, GroupMedian, Jammer, SignFlip
from floa_flower.rounds.attackers import choose_attackers
from floa_flower.rounds.network import Network
from floa_flower.rounds.round import run_round

_DEVICES, _ENTRIES = 20, (10**5, 10**6, 10**7)
_CASES = {
    "cotaf alone": ("cotaf", Network()),
    "sign_flip": ("cotaf", Network(attack=SignFlip())),
    "alie": ("cotaf", Network(attack=Alie())),
    "jammer": ("cotaf", Network(interference=Jammer())),
    "geometric_median": ("cotaf", Network(defense=GroupMedian())),
    "trimmed_mean": ("cotaf", Network(defense=GroupMedian(rule="trimmed_mean"))),
    "channel_noise": ("cotaf", Network(privacy=ChannelNoise(epsilon=8.0, rounds=10))),
    **{name: (name, Network()) for name in ("bev", "ris", "hierarchical")},
}


def time_roles() -> Iterator[dict]:
    """Time a round of 20 devices, and measure the peak of its allocations, which excludes the updates."""
    inputs = [draw_updates(_DEVICES, entries) for entries in _ENTRIES]
    for case, (scheme_name, network) in _CASES.items():
        calls = [_bind_round(scheme_name, network, updates) for updates in inputs]
        times = {f"ms at {n:.0e}": 1e3 * measure_medians(call)[0] for n, call in zip(_ENTRIES, calls, strict=True)}
        peaks = {f"MB at {n:.0e}": _measure_peak_mb(call) for n, call in zip(_ENTRIES, calls, strict=True)}
        yield {"case": case, **times, **peaks}


def time_scheduling() -> Iterator[dict]:
    """Time a round of 100 of 10,000 devices against one of 100 of 100. Each has 60 random samples, on `link=cell`."""
    for input_size in (64, 784):  # Those of the digits and of MNIST.
        for selection in ("random", "best_channel"):
            pairs = [[_time_round(count, input_size, selection) for count in (100, 10_000)] for _ in range(7)]
            few_s, many_s = np.median(pairs, axis=0)
            ratio = statistics.median(many / few for few, many in pairs)
            yield {"case": f"{input_size} inputs, {selection}", "100, s": few_s, "10,000, s": many_s, "ratio": ratio}


def _bind_round(scheme_name: str, network: Network, updates: np.ndarray) -> Callable:
    model, device_ids = {"weight": np.zeros(updates.shape[1], np.float32)}, range(_DEVICES)
    memory = choose_attackers(network.attack, 0, device_ids, Memory()) if network.attack else Memory()
    arguments = getattr(schemes, scheme_name)(), Layout(model, classify_tensors([model])), device_ids, updates
    return partial(run_round, *arguments, np.ones(_DEVICES), seed=0, round_number=1, memory=memory, network=network)


def _measure_peak_mb(function: Callable) -> float:
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def _time_round(device_count: int, input_size: int, selection: str) -> float:
    inputs, labels = torch.randn(60 * device_count, input_size), torch.arange(60 * device_count) % 10
    overrides = f"devices={device_count} devices_per_round=100 selection={selection} link=cell rounds=14".split()
    with TemporaryDirectory() as directory:
        dataset = (inputs, labels), (inputs[:600], labels[:600])
        rows = run(*overrides, dataset=dataset, output_dir=directory, progress=False)
    return float(rows["seconds"][2:].median())
