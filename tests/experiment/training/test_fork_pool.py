import subprocess
import sys

import pytest

PROGRAM = """
import multiprocessing, os, signal
from concurrent.futures import ProcessPoolExecutor
import torch
from threadpoolctl import threadpool_info
from floa_flower.experiment import run, sweep, tune

SETTINGS = ("rounds=1", "devices=2", "workers=2", "device=cpu")

def compute_losses():
    signal.alarm(100)
    losses = [call(*SETTINGS, f"seed={seeds}", progress=False).loss[0] for call, seeds in [(run, 0), (sweep, "0,1")]]
    tune(*SETTINGS, "scheme=baa", trials=1, seeds=1, progress=False)
    return losses

def get_thread_counts():
    return {library["filepath"]: library["num_threads"] for library in threadpool_info()}

torch.set_num_threads(2)
torch.ones(10**6).sum()  # Starts OpenMP's threads.
before = get_thread_counts()
expected = run(*SETTINGS, progress=False).loss[0]
assert torch.get_num_threads() == 2 and before.items() <= get_thread_counts().items()
torch.ones(10**6).sum()
context = multiprocessing.get_context("fork")
with context.Pool(1) as pool:
    assert pool.apply_async(compute_losses).get(100) == [expected] * 2
with ProcessPoolExecutor(1, context) as pool:
    assert pool.submit(compute_losses).result() == [expected] * 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_studies_return_in_a_fork_pool_after_the_parent_has_used_openmp():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=250)
