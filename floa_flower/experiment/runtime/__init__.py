"""Execution of experiments: in this process and its workers, or under `flwr run`."""
