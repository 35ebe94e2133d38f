"""Checkpoints and result directories, in every released format."""
