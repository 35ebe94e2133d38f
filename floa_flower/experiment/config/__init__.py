"""Composition of validated configs from Hydra overrides, and construction of the objects that they name."""
