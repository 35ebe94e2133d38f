"""The entry points for `flwr run`, and the studies that reproduce the papers."""
