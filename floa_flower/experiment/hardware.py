"""Device selection, and the process-wide settings that make a run fast and reproducible."""

import ctypes
import platform
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from floa_flower.experiment.errors import RunError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str) -> torch.device:
    """Return the torch device for the config's `device`: auto, cpu or cuda."""
    has_cuda = name != "cpu" and torch.cuda.is_available()
    if name == "cuda" and not has_cuda:
        raise RunError("device=cuda, but torch finds no CUDA device; set device=cpu or device=auto")
    return torch.device("cuda" if has_cuda else "cpu")


def export_tensor(tensor: torch.Tensor) -> Any:
    """Return a NumPy view of a CPU tensor, on which the radio is faster. A GPU's tensor stays there."""
    return tensor.numpy() if tensor.is_cpu else tensor


def is_out_of_memory(error: BaseException) -> bool:
    """Return True if an allocation failed. Torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def use_exact_cudnn() -> AbstractContextManager:
    """Return a context in which cuDNN is deterministic and does not round float32 inputs to TF32."""
    return torch.backends.cudnn.flags(torch.backends.cudnn.enabled, deterministic=True, allow_tf32=False)


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Run torch and other OpenMP code on one thread, and restore all thread counts afterwards, BLAS's included.

    A forked process inherits OpenMP's thread pool without its threads, so a parallel region would deadlock there.
    """
    thread_count = torch.get_num_threads()
    try:
        with ThreadpoolController().limit(limits=1, user_api="openmp"):
            torch.set_num_threads(1)
            yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def limit_training_threads() -> Iterator[None]:
    """Run torch, OpenMP and BLAS on one thread in the block. This takes microseconds if they already do.

    Rounding then does not depend on the core count, and no idle thread spins on a core that a worker needs.
    """
    pools = _find_thread_pools(len(sys.modules))
    if torch.get_num_threads() == 1 and all(pool.num_threads == 1 for pool in pools.lib_controllers):
        yield
    else:
        with use_single_thread(), pools.limit(limits=1):
            yield


@lru_cache(maxsize=1)
def _find_thread_pools(module_count: int) -> ThreadpoolController:
    """Scan the loaded libraries, which takes milliseconds. `module_count` invalidates the cache after an import."""
    return ThreadpoolController()


def disable_malloc_trimming() -> None:
    """Stop glibc from returning each step's activations to the system, only to page-fault them in again."""
    # This cannot be undone: glibc has no getter for the thresholds, and setting one permanently disables their dynamic
    # adjustment. It changes no result. The process may retain up to 256 MiB of freed memory.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)


def seed_everything(seed: int, device: torch.device) -> None:
    """Seed the global generators of torch, Python and NumPy, which a user's model or transform may draw from."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002


@contextmanager
def restore_generators(device: torch.device) -> Iterator[None]:
    """Restore the generators that `seed_everything` seeds when the block ends."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
