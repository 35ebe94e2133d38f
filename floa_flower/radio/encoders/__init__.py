"""Encoders, which convert a device's update to a payload."""

from floa_flower.radio.encoders.base import Analog, Encoder, encode_updates, is_batch_encoder, iter_batches

__all__ = ["Analog", "Encoder", "encode_updates", "is_batch_encoder", "iter_batches"]
