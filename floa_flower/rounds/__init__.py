"""One round with no Flower in it. These are the roles that act on every scheme."""

from floa_flower.rounds.attacks import Alie, Attack, AttackRound, GaussianNoise, LabelFlip, SignFlip
from floa_flower.rounds.computing import Phone
from floa_flower.rounds.defenses import Defense, GroupMedian
from floa_flower.rounds.downlink import AnalogDownlink, DigitalDownlink
from floa_flower.rounds.interference import Interference, Jammer
from floa_flower.rounds.policies import (
    BestChannel,
    EnergyBudget,
    ImportanceSampling,
    ProportionalFair,
    RandomSelection,
    RoundRobin,
)
from floa_flower.rounds.privacy import ChannelNoise
from floa_flower.rounds.selection import Candidates, DeviceSelector, TrainedDevices

__all__ = [
    "Alie",
    "AnalogDownlink",
    "Attack",
    "AttackRound",
    "BestChannel",
    "Candidates",
    "ChannelNoise",
    "Defense",
    "DeviceSelector",
    "DigitalDownlink",
    "EnergyBudget",
    "GaussianNoise",
    "GroupMedian",
    "ImportanceSampling",
    "Interference",
    "Jammer",
    "LabelFlip",
    "Phone",
    "ProportionalFair",
    "RandomSelection",
    "RoundRobin",
    "SignFlip",
    "TrainedDevices",
]
