"""The channel models of 3GPP TR 38.901. They need the `sionna` extra, and import Sionna on the first draw."""

from floa_flower.channels.cdl import Cdl
from floa_flower.channels.tdl import Tdl
from floa_flower.channels.urban import UrbanMacro, UrbanMicro

__all__ = ["Cdl", "Tdl", "UrbanMacro", "UrbanMicro"]
