"""Over-the-air federated learning for Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from floa_flower import schemes
    from floa_flower.flower.client.classic import OverTheAirClient
    from floa_flower.flower.client.mod import over_the_air_mod
    from floa_flower.flower.grid import InProcessGrid
    from floa_flower.flower.strategy import OverTheAir

__all__ = ["InProcessGrid", "OverTheAir", "OverTheAirClient", "over_the_air_mod", "schemes"]

_MODULES = {
    "InProcessGrid": "flower.grid",
    "OverTheAir": "flower.strategy",
    "OverTheAirClient": "flower.client.classic",
    "over_the_air_mod": "flower.client.mod",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `floa --help` and the radio alone never wait for Flower.
    if name == "schemes":
        return import_module("floa_flower.schemes")
    if name in _MODULES:
        return getattr(import_module(f"floa_flower.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
