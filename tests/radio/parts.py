"""Stateful components, written as a user would write them."""

from dataclasses import dataclass, field

import numpy as np

from floa_flower.radio import Encoder, Payload, TruncatedInversion


@dataclass(frozen=True)
class TopK(Encoder):
    share: float = 0.2

    def encode(self, update, sender):
        corrected_update = update + sender.memory.get("residual", 0)
        sent = np.where(
            np.abs(corrected_update) >= np.quantile(np.abs(corrected_update), 1 - self.share), corrected_update, 0
        )
        sender.memory["residual"] = corrected_update - sent
        sender.metrics["left-over"] = float(np.sum((corrected_update - sent) ** 2))
        return Payload(sent)


@dataclass(frozen=True)
class Counting(TruncatedInversion):
    def allocate(self, demand):
        demand.metrics["rounds_seen"] = demand.memory["count"] = demand.memory.get("count", 0) + 1
        return super().allocate(demand)


@dataclass(frozen=True)
class Hoarding(Encoder):
    residuals: dict = field(default_factory=dict, init=False)

    def encode(self, update, sender):
        self.residuals[sender.device_id] = update / 2
        return Payload(update)
