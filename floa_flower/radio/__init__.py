"""The radio: encoders, channels, power control and uplinks. It needs NumPy, SciPy and array-api-compat."""

from floa_flower.radio.aligned.alignment import (
    Alignment,
    CentredAlignment,
    EqualVotes,
    ImperfectAlignment,
    PerfectAlignment,
    StandardizedAlignment,
    TrackedAlignment,
    Waveforms,
)
from floa_flower.radio.aligned.detectors import Detector, Linear, MajorityVote
from floa_flower.radio.aligned.full_power import FullPower
from floa_flower.radio.aligned.power import (
    Allocation,
    Demand,
    PeakInversion,
    PowerRule,
    ThresholdRule,
    TruncatedInversion,
)
from floa_flower.radio.aligned.uplink import AlignedUplink
from floa_flower.radio.antennas.beamforming import Beamforming
from floa_flower.radio.antennas.blind import BlindCombining
from floa_flower.radio.cells.uplink import HierarchicalUplink
from floa_flower.radio.channel import Channel, Fades, Fading, NoFading, PathLoss, Rayleigh, Replay, Rician
from floa_flower.radio.encoders import Analog, Encoder
from floa_flower.radio.encoders.interleaving import Interleaved
from floa_flower.radio.encoders.levels import Levels
from floa_flower.radio.encoders.low_rank import LowRank
from floa_flower.radio.encoders.signs import MagnitudeScaledSigns, RotatedSigns
from floa_flower.radio.encoders.sketch import Sketch
from floa_flower.radio.encoders.sparse import SparseProjection
from floa_flower.radio.link import Link, LinkSettings
from floa_flower.radio.memory import Memory
from floa_flower.radio.noncoherent import FskUplink
from floa_flower.radio.orthogonal import OrthogonalUplink
from floa_flower.radio.outcome import Aggregate, Transmission
from floa_flower.radio.payload import Payload
from floa_flower.radio.randomness import Round, Sender
from floa_flower.radio.scheme import Scheme
from floa_flower.radio.signals import Signals
from floa_flower.radio.surface.beamforming import SurfaceBeamforming
from floa_flower.radio.surface.model import Surface
from floa_flower.radio.uplink import IdealUplink, Uplink

__all__ = [
    "Aggregate",
    "AlignedUplink",
    "Alignment",
    "Allocation",
    "Analog",
    "Beamforming",
    "BlindCombining",
    "CentredAlignment",
    "Channel",
    "Demand",
    "Detector",
    "Encoder",
    "EqualVotes",
    "Fades",
    "Fading",
    "FskUplink",
    "FullPower",
    "HierarchicalUplink",
    "IdealUplink",
    "ImperfectAlignment",
    "Interleaved",
    "Levels",
    "Linear",
    "Link",
    "LinkSettings",
    "LowRank",
    "MagnitudeScaledSigns",
    "MajorityVote",
    "Memory",
    "NoFading",
    "OrthogonalUplink",
    "PathLoss",
    "Payload",
    "PeakInversion",
    "PerfectAlignment",
    "PowerRule",
    "Rayleigh",
    "Replay",
    "Rician",
    "RotatedSigns",
    "Round",
    "Scheme",
    "Sender",
    "Signals",
    "Sketch",
    "SparseProjection",
    "StandardizedAlignment",
    "Surface",
    "SurfaceBeamforming",
    "ThresholdRule",
    "TrackedAlignment",
    "Transmission",
    "TruncatedInversion",
    "Uplink",
    "Waveforms",
]
