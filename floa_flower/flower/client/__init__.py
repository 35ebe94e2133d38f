"""Encoding on the device: the mod, and the classic client."""
