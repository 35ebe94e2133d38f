"""Adapters between Flower's two strategy APIs and the server, and the checks on a wrapped strategy."""
