"""The user's code that the runs in this directory name."""

from dataclasses import dataclass

import numpy as np
from sklearn.datasets import load_digits
from torch import nn

from floa_flower import schemes
from floa_flower.radio import Encoder, Payload, TruncatedInversion


class BatchNormNet(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 4), nn.BatchNorm1d(4), nn.Linear(4, 10))


@dataclass(frozen=True)
class SmoothedDecoder(Encoder):
    def encode(self, update, sender):
        return Payload(update)

    def decode(self, received, round):
        round.memory["average"] = 0.5 * round.memory.get("average", 0) + 0.5 * received
        return round.memory["average"]


@dataclass(frozen=True)
class CountingRule(TruncatedInversion):
    def allocate(self, demand):
        demand.metrics["call_count"] = demand.memory["call_count"] = demand.memory.get("call_count", 0) + 1
        return super().allocate(demand)


def build_smoothed_baa(**link):
    return schemes.baa(encoder=SmoothedDecoder(), power_rule=CountingRule(), **link)


def load_flags():
    inputs, labels = load_digits(return_X_y=True)
    flags = (inputs > 7).astype(np.uint8)
    return (flags[:300], labels[:300]), (flags[300:400], labels[300:400])
