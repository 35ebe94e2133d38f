"""The strategy against stock FedAvg, the client's encoding, memory and start-up."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import Code, FitRes, Parameters, Status, ndarrays_to_parameters
from flwr.server import SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg as ClassicFedAvg
from flwr.serverapp.strategy import FedAvg

from benchmarks.timing import measure_medians, run_in_subprocess
from floa_flower import InProcessGrid, OverTheAir, over_the_air_mod, schemes

_PRINT_PEAK_MB = "print(next(int(l.split()[1]) for l in open('/proc/self/status') if 'VmHWM' in l) / 1e3)"


def _build_model(entries: int) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng(0).standard_normal(entries, np.float32), 4)


def _build_client_app(entries: int) -> ClientApp:
    app, trained = ClientApp(mods=[over_the_air_mod]), _build_model(entries)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        arrays = ArrayRecord([np.roll(tensor, 1 + int(context.node_config["partition-id"])) for tensor in trained])
        return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 10})}), reply_to=message)

    return app


def build_aggregations(devices: int, entries: int, scheme: Any) -> dict[str, Callable]:
    """Return a call for each API that aggregates one round's replies: encoded by `scheme`, or plain if it is None."""
    message: Any = FedAvg(fraction_evaluate=0)
    classic: Any = ClassicFedAvg()
    if scheme:
        message, classic = OverTheAir(message, scheme), OverTheAir(classic, scheme)
    with InProcessGrid(_build_client_app(entries), devices) as grid:
        replies = grid.send_and_receive(
            message.configure_train(1, ArrayRecord(_build_model(entries)), ConfigRecord(), grid)
        )
    manager, results = SimpleClientManager(), []
    for reply in replies:
        proxy = GridClientProxy(reply.metadata.src_node_id, grid, 1)
        arrays = reply.content.array_records["arrays"].values()
        manager.register(proxy)
        parameters = Parameters([array.data for array in arrays], next(iter(arrays)).stype)
        results.append((proxy, FitRes(Status(Code.OK, ""), parameters, 10, {})))
    classic.configure_fit(1, ndarrays_to_parameters(_build_model(entries)), manager)
    return {
        "Message": partial(message.aggregate_train, 1, replies),
        "classic": partial(classic.aggregate_fit, 1, results, []),
    }


def time_strategy() -> Iterator[dict]:
    for devices, entries in ((10, 10**3), (10_000, 10**3), (100, 199_210), (100, 10**6), (10, 10**7)):
        packed, plain = build_aggregations(devices, entries, schemes.paa()), build_aggregations(devices, entries, None)
        for api in packed:
            ours, stock = measure_medians(packed[api], plain[api])
            case = {"API": api, "clients": devices, "entries": entries}
            yield case | {"PAA, ms": 1e3 * ours, "FedAvg, ms": 1e3 * stock, "speed-up": stock / ours}


def time_client() -> Iterator[dict]:
    for entries in (10**3, 199_210, 10**7):
        row: dict[str, float] = {"entries": entries}
        for name in ("paa", "rotated", "baa"):
            row[f"{name}, ms"] = (
                1e3 * measure_medians(_build_mod_call(entries, getattr(schemes, name)()), budget_s=0.3)[0]
            )
        yield row


def _build_mod_call(entries: int, scheme: Any) -> Callable:
    """Return a call of the mod around an app that returns a precomputed reply."""
    with InProcessGrid(ClientApp(), 2) as grid:
        sent = OverTheAir(FedAvg(), scheme).configure_train(
            1, ArrayRecord(_build_model(entries)), ConfigRecord(), grid
        )[0]
    content, trained = sent.content, ArrayRecord([tensor[::-1].copy() for tensor in _build_model(entries)])

    def call_mod() -> None:
        sent.content = content
        reply = Message(RecordDict({"arrays": trained}), reply_to=sent)
        over_the_air_mod(sent, grid.contexts[sent.metadata.dst_node_id], lambda *_: reply)

    return call_mod


def measure_memory() -> Iterator[dict]:
    """Measure the peak memory of a process, including the creation of its inputs. Linux only."""
    cases = {
        "OverTheAir, PAA, 100 x 11e6": ("plugin", "build_aggregations(100, 11 * 10**6, schemes.paa())['Message']()"),
        "sca, 4 x 11e6": ("radio", "schemes.sca().aggregate(draw_updates(4, 11 * 10**6))"),
        "sketched, 10 x 11e6": ("radio", "schemes.sketched().aggregate(draw_updates(10, 11 * 10**6))"),
        "OverTheAir, sketched, 100 x 11e6": (
            "plugin",
            "build_aggregations(100, 11 * 10**6, schemes.sketched())['Message']()",
        ),
    }
    for case, (module, code) in cases.items():
        yield {
            "case": case,
            "peak, MB": run_in_subprocess(f"from benchmarks.{module} import *; {code}; {_PRINT_PEAK_MB}"),
        }


def time_startup() -> Iterator[dict]:
    timed = "import flwr.clientapp; from time import time; t = time(); from floa_flower import *; print(time() - t)"
    yield {
        "case": "every public name, after flwr.clientapp",
        "s": statistics.median(run_in_subprocess(timed) for _ in range(5)),
    }
    help_command = [Path(sys.executable).with_name("floa"), "--help"]
    yield {
        "case": "floa --help",
        "s": measure_medians(partial(subprocess.run, help_command, capture_output=True, check=True))[0],
    }
