"""The channel: fading, path loss, gain files and imperfect channel state information."""

from floa_flower.radio.channel.fading import Fading, NoFading, Rayleigh, Rician
from floa_flower.radio.channel.model import Channel, Fades
from floa_flower.radio.channel.path_loss import PathLoss
from floa_flower.radio.channel.replay import Replay

__all__ = ["Channel", "Fades", "Fading", "NoFading", "PathLoss", "Rayleigh", "Replay", "Rician"]
