"""The apps that `flwr run .` starts."""

from floa_flower.experiment.runtime.backends.client_app import client_app
from floa_flower.experiment.runtime.server_app import server_app

__all__ = ["client_app", "server_app"]
