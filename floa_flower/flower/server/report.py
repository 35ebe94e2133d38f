"""What `OverTheAir.report` returns."""

from dataclasses import dataclass, field

import numpy as np

from floa_flower.radio import Aggregate
from floa_flower.rounds.costs import RoundCost


@dataclass(frozen=True, eq=False)
class Report:
    """One round in full.

    Attributes:
        device_ids: The devices whose replies were used, in the order of the arrays in `radio`.
        radio: The scheme's result, or None if no reply was usable.
        faults: A line for each client that was not used, and for each reply that was not requested.
        errors: The lines of the clients that raised an exception.
        any_not_finite: Whether an update was rejected for NaN or infinity.
        cost: The time and energy of the downlink, the computing and the pilots.
        attacker_ids: The attackers among `device_ids`.
        epsilon: Under `privacy`, the highest epsilon that any device has spent so far.
    """

    device_ids: list[int] = field(default_factory=list)
    radio: Aggregate | None = None
    faults: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    any_not_finite: bool = False
    cost: RoundCost = field(default_factory=RoundCost)
    attacker_ids: list[int] = field(default_factory=list)
    epsilon: float | None = None

    def to_row(self) -> dict[str, float]:
        """Return the round's numbers under their column names."""
        empty = np.zeros(0)
        radio = self.radio or Aggregate(empty, empty > 0, empty > 0, empty, empty)
        row = (
            radio.to_row() | {"rejected_replies": len(self.faults)} | self.cost.to_row(radio.airtime_s, radio.energy_j)
        )
        return row if self.epsilon is None else row | {"epsilon": self.epsilon}

    def to_metrics(self) -> dict[str, float]:
        """Return the round's numbers under their names in Flower's metrics."""
        return {f"radio-{name.replace('_', '-')}": value for name, value in self.to_row().items()}
