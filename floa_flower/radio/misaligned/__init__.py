"""The misaligned uplink, on which the devices' symbols arrive up to one symbol period apart."""

from floa_flower.radio.misaligned.design import Design, design_transceiver
from floa_flower.radio.misaligned.link import MisalignedUplink
from floa_flower.radio.misaligned.lmmse import Lmmse
from floa_flower.radio.misaligned.receivers import AlignedSample, MaximumLikelihood, Packets, Receiver, Reception
from floa_flower.radio.misaligned.timing import Timing
from floa_flower.radio.misaligned.transceivers import FullInversion, JointDesign, MmseDesign, Transceiver, Unequalized

__all__ = [
    "AlignedSample",
    "Design",
    "FullInversion",
    "JointDesign",
    "Lmmse",
    "MaximumLikelihood",
    "MisalignedUplink",
    "MmseDesign",
    "Packets",
    "Receiver",
    "Reception",
    "Timing",
    "Transceiver",
    "Unequalized",
    "design_transceiver",
]
