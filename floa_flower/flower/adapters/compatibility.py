"""Refuses the strategies and workflows of Flower's that cannot run over the air."""

from collections.abc import Iterator, Mapping
from typing import Any

from flwr.server.strategy import Strategy as ClassicStrategy
from flwr.serverapp.strategy import Strategy as MessageStrategy

from floa_flower.flower.patches import iter_flower_frames

_SINGLE_UPDATES = "it needs each client's own update, and over the air the server receives only their sum"
_PRIVACY = "its privacy guarantee assumes exact single updates, and over the air only a noisy sum exists"
_REFUSED_CLASS_PREFIXES = {
    **dict.fromkeys(("Bulyan", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "QFedAvg"), _SINGLE_UPDATES),
    "FedXgb": "it aggregates trees, which a radio channel cannot add",
    "FedAvgAndroid": "its arrays are raw bytes, with no shape or dtype",
    "DifferentialPrivacy": _PRIVACY,
    "DPFedAvg": _PRIVACY,
}
_REFUSED_CALLERS = {
    "secure_aggregation": "secure aggregation: it hides the single updates, "
    "and the simulation needs them to apply each device's fading and power",
    ".strategy.dp": f"a differential privacy wrapper: {_PRIVACY}",
}


def iter_strategies(strategy: Any, visited: frozenset[int] = frozenset()) -> Iterator[Any]:
    """Yield `strategy`, and the strategies in its attributes or in a list or dict there."""
    yield strategy
    visited |= {id(strategy)}
    for value in vars(strategy).values():
        for member in (
            value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
        ):
            if isinstance(member, MessageStrategy | ClassicStrategy) and id(member) not in visited:
                yield from iter_strategies(member, visited)


def validate_strategy(strategy: object) -> None:
    """Raise ValueError for a strategy of Flower's that needs single updates, its subclasses and its wrappers."""
    for member in iter_strategies(strategy):
        for kind in type(member).__mro__:
            for prefix, reason in _REFUSED_CLASS_PREFIXES.items():
                if kind.__module__.startswith("flwr.") and kind.__name__.startswith(prefix):
                    raise ValueError(f"OverTheAir cannot wrap {type(member).__name__}: {reason}")


def validate_caller() -> None:
    """Raise ValueError if the code that calls `OverTheAir` needs single updates."""
    for frame in iter_flower_frames():
        for pattern, reason in _REFUSED_CALLERS.items():
            if pattern in frame.f_globals["__name__"]:
                raise ValueError(f"OverTheAir cannot run under {reason}")
