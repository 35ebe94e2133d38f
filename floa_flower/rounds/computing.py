"""The time and the energy of local training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio import Round
from floa_flower.validation import require_number

OPERATIONS_KEY, SECONDS_KEY = "operations", "computing-s"  # The metrics by which a client reports its work.


@dataclass(frozen=True)
class Phone:
    """A processor that takes `cycles / f` seconds and `capacitance * cycles * f^2` joules, at the frequency f.

    A client reports its round's floating-point operations as the metric `operations`, or its time as `computing-s`.

    Args:
        frequency_hz: The frequency of the fastest device.
        spread: Each device's frequency is fixed, and uniform between `1 - spread` times that and that.
        operations_per_cycle: Floating-point operations.
        capacitance: The effective switched capacitance, in joules per cycle and square hertz.

    Raises:
        ValueError: If an argument is invalid.
    """

    frequency_hz: float = 2e9
    spread: float = 0.5
    operations_per_cycle: float = 8.0
    capacitance: float = 1e-28

    def __post_init__(self) -> None:
        require_number("frequency_hz", self.frequency_hz, above=0)
        require_number("spread", self.spread, at_least=0, below=1)
        require_number("operations_per_cycle", self.operations_per_cycle, above=0)
        require_number("capacitance", self.capacitance, at_least=0)

    def compute_load(self, metrics: Sequence[Mapping[str, Any]], round: Round) -> tuple[NDArray, NDArray]:
        """Compute how long each device trains, and the power that it draws.

        Args:
            metrics: Each device's metrics, which have passed `require_workload`.
            round: The round, which provides the seed and the device ids.

        Returns:
            The (devices,) times in seconds, and the (devices,) powers in watts.
        """
        frequencies = self.frequency_hz * (1 - self.spread * round.at(0).uniform("frequency")[:, 0])
        seconds = [
            row[SECONDS_KEY] if SECONDS_KEY in row else row[OPERATIONS_KEY] / (self.operations_per_cycle * frequency)
            for row, frequency in zip(metrics, frequencies, strict=True)
        ]
        return np.array(seconds, float), self.capacitance * frequencies**3


def require_workload(metrics: Mapping[str, Any]) -> None:
    """Raise ValueError unless a client's `metrics` state its work."""
    key = SECONDS_KEY if SECONDS_KEY in metrics else OPERATIONS_KEY
    if key not in metrics:
        raise ValueError(f"computing= requires the metric {OPERATIONS_KEY} or {SECONDS_KEY} in each reply")
    require_number(f"its metric {key}", metrics[key], at_least=0, at_most=1e30)


def has_workload(metrics: Mapping[str, Any]) -> bool:
    """Return True if `metrics` pass `require_workload`."""
    try:
        require_workload(metrics)
    except ValueError:
        return False
    return True
