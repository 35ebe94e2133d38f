"""Imports and runs Sionna without changing the global state of torch or of Sionna."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

# The release of TR 38.901 is explicit, so that a change of Sionna's default cannot change a run.
MODEL_SETTINGS = {"precision": "double", "device": "cpu", "spec_version": "19.2"}
_MODULE_NAME = "sionna.phy.channel.tr38901"
_LOCK = threading.RLock()


def require_sionna(model_name: str) -> None:
    """Raise ModuleNotFoundError if Sionna is not installed. It is not imported."""
    if find_spec("sionna") is None:
        raise ModuleNotFoundError(
            f"{model_name} requires Sionna, which is not installed. "
            'In the floa-flower checkout, run: pip install ".[sionna]"',
            name="sionna",
        )


def import_tr38901() -> ModuleType:
    """Return Sionna's TR 38.901 module. Its first import reseeds torch's global generators, so they are restored."""
    with _LOCK:
        if _MODULE_NAME not in sys.modules:
            import torch

            with torch.random.fork_rng(devices=range(torch.cuda.device_count()), device_type="cuda"):
                import_module(_MODULE_NAME)
        return import_module(_MODULE_NAME)


@contextmanager
def seed_sionna(seed: int) -> Iterator[ModuleType]:
    """Yield Sionna's TR 38.901 module with its CPU generator seeded and torch on one thread, then restore both."""
    with _LOCK:
        tr38901 = import_tr38901()
        import torch
        from sionna.phy import config

        generator = config.torch_rng("cpu")  # Setting `config.seed` would also reseed torch's global generators.
        state, thread_count = generator.get_state(), torch.get_num_threads()
        try:
            generator.manual_seed(seed)
            torch.set_num_threads(1)  # Rounding can depend on the thread count.
            yield tr38901
        finally:
            generator.set_state(state)
            torch.set_num_threads(thread_count)
