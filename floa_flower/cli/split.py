"""The `floa-split` command: a data file for each node of a deployment, and one for its server."""

import argparse
from pathlib import Path

import numpy as np

from floa_flower.experiment.config.compose import compose_config
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.runtime.device_count import resolve_devices


def main() -> None:
    """Write the partition that the command line describes."""
    parser = argparse.ArgumentParser("floa-split", description="Write each device's partition of a data set to a file.")
    parser.add_argument("directory", type=Path, help="a new directory for device-N.npz and test.npz")
    parser.add_argument("overrides", nargs="*", help="as for floa, such as dataset=mnist devices=3")
    arguments = parser.parse_args()
    config, directory = resolve_devices(compose_config(arguments.overrides)), arguments.directory
    if any(directory.glob("*.npz")):
        raise RunError(f"{directory} already contains .npz files; choose another directory")

    from floa_flower.experiment.data import datasets, partitions

    data = datasets.load_dataset(config)
    if data.train is None:
        raise RunError("dataset: it has no training set to split")
    partition = partitions.partition_samples(config, data.train)
    with wrap_errors(f"cannot write to {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
        np.savez(directory / "test.npz", test_inputs=data.test.inputs.numpy(), test_labels=data.test.labels.numpy())
        for index, samples in enumerate(data.train[indices] for indices in partition):
            np.savez(directory / f"device-{index}.npz", inputs=samples.inputs.numpy(), labels=samples.labels.numpy())
    print(f"Wrote test.npz and device-0.npz to device-{len(partition) - 1}.npz in {directory}")
