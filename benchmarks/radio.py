"""The time of `scheme.aggregate`, including encoding."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from benchmarks import baselines
from benchmarks.timing import measure_medians
from floa_flower import schemes

_ALIGNED = ("paa", "iaa", "baa", "obda", "rotated", "ideal")
_OTHERS = ("cotaf", "beamforming", "blind", "sketched", "a_dsgd", "digital", "fsk_vote")
_MISALIGNED = ("sca", "aligned_ml", "aligned_sample", "unequalized_ml", "synchronous", "joint_lmmse")
# Each size is ten times the one before it.
_BY_ENTRIES = [(10, 10**power) for power in range(3, 8)]
_BY_DEVICES = [(10**power, 10**4) for power in range(1, 5)]
_BY_PACKETS = [(4, 21_840 * 10**power) for power in range(3)]


def draw_updates(devices: int, entries: int) -> NDArray:
    return np.random.default_rng(0).standard_normal((devices, entries), np.float32)


def time_schemes() -> Iterator[dict]:
    for names, sizes in (
        (_ALIGNED, _BY_ENTRIES),
        (_ALIGNED, _BY_DEVICES),
        (_OTHERS, _BY_ENTRIES[1:]),
        (("ris", "hierarchical"), _BY_ENTRIES[1:]),
        (_MISALIGNED, _BY_PACKETS),
    ):
        inputs = [draw_updates(*size) for size in sizes]
        for name in names:
            recipe = getattr(schemes, name)
            calls = [partial(recipe().aggregate, updates) for updates in inputs]
            times_ms = np.array([1e3 * measure_medians(call, budget_s=0.3)[0] for call in calls])
            texts = [np.format_float_positional(time_ms, 3, fractional=False, trim="-") for time_ms in times_ms]
            yield {
                "scheme": name,
                "devices x entries": "{} x {} to {} x {}".format(*sizes[0], *sizes[-1]),
                "ms, at each tenfold size": ", ".join(texts),
                "worst growth": np.max(times_ms[1:] / times_ms[:-1]),
            }


def compare_with_baa() -> Iterator[dict]:
    updates = draw_updates(100, 199_210)
    for name in _OTHERS:
        ours, baa = measure_medians(
            *(partial(recipe().aggregate, updates) for recipe in (getattr(schemes, name), schemes.baa))
        )
        yield {"scheme, 100 x 199210": name, "ms": 1e3 * ours, "baa, ms": 1e3 * baa, "times baa": ours / baa}


def time_low_rank() -> Iterator[dict]:
    """Time a round on each side, with stored residuals, for MLPs of about 0.1, 1 and 10 times 199,210 entries."""
    scheme = schemes.low_rank()
    for widths in ((248, 63, 63, 10), (784, 200, 200, 10), (2480, 640, 640, 10)):
        shapes = [shape for inputs, outputs in pairwise(widths) for shape in ((outputs, inputs), (outputs,))]
        updates, memory = draw_updates(100, sum(map(math.prod, shapes))), None
        calls = [partial(schemes.baa().aggregate, updates)]
        for number in (1, 2):
            memory = scheme.aggregate(updates, round=number, memory=memory, shapes=shapes).memory
            calls.append(partial(scheme.aggregate, updates, round=number + 1, memory=memory, shapes=shapes))
        baa, left, right = measure_medians(*calls)
        times_ms = {"left, ms": 1e3 * left, "right, ms": 1e3 * right, "baa, ms": 1e3 * baa}
        yield {"100 devices, entries": str(updates.shape[1]), **times_ms, "times baa": (left + right) / 2 / baa}


def time_surfaces() -> Iterator[dict]:
    """Time a round of `ris` on so few entries that the design dominates."""
    updates = draw_updates(40, 1000)
    for elements in (40, 128, 1024, 4096):
        recipes = (schemes.ris(elements=elements, antennas=5, phase_bits=bits) for bits in (None, 2))
        continuous, quantized = measure_medians(*(partial(scheme.aggregate, updates) for scheme in recipes))
        yield {"elements": elements, "any phase, ms": 1e3 * continuous, "2 bits, ms": 1e3 * quantized}


def time_misaligned_devices() -> Iterator[dict]:
    """Time the misaligned link on the CNN's 42 packets, for several device counts."""
    for devices in (4, 8, 10, 37, 200):
        updates, row = draw_updates(devices, 21_840), {"devices": float(devices)}
        for name in ("aligned_ml", "sca"):
            pair = (getattr(schemes, name)(receiver=receiver) for receiver in ("ml", "lmmse_unit_gain"))
            ml, lmmse = measure_medians(*(partial(scheme.aggregate, updates) for scheme in pair))
            row |= {f"{name}, ms": 1e3 * ml, f"{name} with LMMSE, ms": 1e3 * lmmse}
        yield row | {"joint_lmmse, ms": 1e3 * measure_medians(partial(schemes.joint_lmmse().aggregate, updates))[0]}


def compare_with_baselines() -> Iterator[dict]:
    rng = np.random.default_rng(0)
    for size in ((10, 10**3), (100, 199_210), (10_000, 10**3), (10, 10**7)):
        updates = draw_updates(*size)
        ours, plain = measure_medians(
            partial(schemes.paa().aggregate, updates), partial(baselines.aggregate_paa, updates, rng)
        )
        yield _build_row(f"paa, {size[0]} x {size[1]}", ours, plain)
    updates = draw_updates(4, 21_840)
    packets = updates.astype(float).view(complex).T.reshape(42, 260, 4) / 4
    (ours,) = measure_medians(partial(schemes.sca().aggregate, updates))
    (plain,) = measure_medians(lambda: [baselines.aggregate_sca_packet(packet, rng) for packet in packets[::6]])
    yield _build_row("sca, 4 x 21840", ours, 6 * plain)


def _build_row(case: str, ours: float, plain: float) -> dict:
    return {"case": case, "ours, ms": 1e3 * ours, "baseline, ms": 1e3 * plain, "speed-up": plain / ours}
