"""Timing utilities."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping


def measure_medians(*functions: Callable[[], object], budget_s: float = 1.0) -> list[float]:
    """Return each function's median time in seconds, after one warm-up call.

    The calls are interleaved, so that background load affects all functions equally.
    """
    repetitions: list[list[float]] = []
    started = time.perf_counter()
    while len(repetitions) < 4 or (time.perf_counter() - started < budget_s and len(repetitions) < 200):
        repetitions.append([measure_seconds(function) for function in functions])
    return [statistics.median(times) for times in zip(*repetitions[1:], strict=True)]


def run_in_subprocess(code: str, environment: Mapping[str, str] | None = None) -> float:
    """Run `code` in a new interpreter, and return the last number that it prints."""
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return float(process.stdout.split()[-1])


def measure_seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started
