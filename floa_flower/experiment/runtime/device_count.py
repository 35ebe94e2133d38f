"""The number of devices of a local run whose config leaves it open."""

from floa_flower.experiment.config.compose import DEFAULT_DEVICES
from floa_flower.experiment.config.values import NATURAL_PARTITION, Config


def resolve_devices(config: Config) -> Config:
    """Return `config` with `devices` filled in. Under `flwr run`, the node count is used instead."""
    if config["devices"] or config["partition"]["_target_"] != NATURAL_PARTITION:
        return config | {"devices": config["devices"] or DEFAULT_DEVICES}
    from floa_flower.experiment.data import datasets, partitions  # Importing torch takes seconds.

    return config | {"devices": len(partitions.list_owners(datasets.load_dataset(config).train))}
