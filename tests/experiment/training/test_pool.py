import multiprocessing
import os
import signal
import sys
import time
from functools import partial

import pytest
import torch

from floa_flower.experiment import RunError
from floa_flower.experiment.config.compose import compose_config
from floa_flower.experiment.runtime import pool as pool_module
from floa_flower.experiment.runtime.pool import map_in_processes, open_pool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="spawned workers cannot import this module")


def append_line(path, index):
    with path.open("a") as file:
        file.write(f"{index}\n")
    return -index


def map_in_nested_pool():
    with open_pool(1) as pool:
        return list(pool.map(abs, [-1, -2, -3]))


@pytest.mark.parametrize("worker_count", [0, 2])
def test_map_keeps_the_order_across_batches(worker_count):
    with open_pool(worker_count) as pool:
        assert list(pool.map(abs, range(0, -5000, -1))) == list(range(5000))


def test_each_task_runs_exactly_once(tmp_path):
    with open_pool(2) as pool:
        results = dict(pool.run_tasks([partial(append_line, tmp_path / "log", index) for index in range(20)]))
    assert results == {index: -index for index in range(20)}
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(20))


def test_a_task_may_open_a_pool():
    with open_pool(1) as pool:
        assert list(pool.run_tasks([map_in_nested_pool])) == [(0, [1, 2, 3])]


@pytest.mark.parametrize(
    ("task", "error_type", "message"),
    [
        (partial(int, "x"), ValueError, "invalid literal"),
        (partial(os._exit, 1), RunError, "worker process died"),
        (partial(sys.exit, 0), RunError, "worker process died"),
    ],
)
def test_a_failed_task_raises_and_ends_the_other_workers(task, error_type, message):
    started, children = time.monotonic(), set(multiprocessing.active_children())
    with pytest.raises(error_type, match=message), open_pool(2) as pool:
        list(pool.run_tasks([partial(time.sleep, 60), task]))
    assert time.monotonic() - started < 30 and set(multiprocessing.active_children()) <= children


def test_map_reports_a_killed_worker():
    children = set(multiprocessing.active_children())
    with open_pool(1) as pool, pytest.raises(RunError, match="worker process died"):
        (worker,) = set(multiprocessing.active_children()) - children
        os.kill(worker.pid, signal.SIGKILL)
        list(pool.map(abs, range(4)))


def get_gpu_index(item, core_count):
    return int(os.environ["SELECTED_GPU"])


@pytest.mark.parametrize(("workers", "expected"), [(None, [0, 1, 2]), (4, [0, 0, 1, 2])])
def test_a_sweep_spreads_its_workers_over_the_gpus(workers, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: os.environ.update(SELECTED_GPU=str(index)))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "SELECTED_GPU" not in os.environ)
    monkeypatch.setattr(pool_module, "_can_train_after_fork", lambda gpu_count: True)
    configs = [compose_config([]) | {"workers": workers}] * len(expected)
    assert sorted(index for _, index in map_in_processes(get_gpu_index, expected, configs)) == expected
