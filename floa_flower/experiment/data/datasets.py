"""The built-in data sets, loaded into memory with standardized inputs. Configs store these functions' names."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
import torch

from floa_flower.experiment.config.values import build_target
from floa_flower.experiment.data.images import ImageFormat, find_split_directories, list_class_directories, read_images
from floa_flower.experiment.data.samples import Data, Samples
from floa_flower.experiment.errors import wrap_errors
from floa_flower.experiment.hardware import use_single_thread

_IDX_FILES = "train-images-idx3-ubyte, train-labels-idx1-ubyte, t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte"
_TEST_FRACTION = 0.2  # For a data set that has no test set.
_TEN_CLASSES = tuple("0123456789")


def load_dataset(config: Mapping[str, Any]) -> Data:
    """Load the config's `dataset`, whose target returns Data or a (train, test) pair. The result is cached."""
    return _load_cached(json.dumps(config["dataset"]), config["validation"])


def clear_cache() -> None:
    """Drop the cached data sets, since files and Python objects may change between two API calls."""
    _load_cached.cache_clear()


@lru_cache(maxsize=2)
@use_single_thread()
def _load_cached(dataset: str, validation: float) -> Data:
    if validation:
        with wrap_errors("dataset"):
            return _load_cached(dataset, 0).select_validation_set(validation)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # Every process must get the same random split or transform.
        data = build_target("dataset", json.loads(dataset))
        if isinstance(data, Data):
            return data
        with wrap_errors(
            "dataset: expected a (train, test) pair of data sets of (input, label) or (input, label, device id)"
        ):
            train, test = map(_to_arrays, data)
    with wrap_errors("dataset"):
        return Data(Samples.from_arrays(*train), Samples.from_arrays(*test))


def _to_arrays(split: Any) -> Sequence[Any]:
    """Return the inputs, the labels and any device ids of a torch data set, or of a tuple of arrays."""
    if isinstance(split, tuple | list) and len(split) in (2, 3) and all(hasattr(array, "shape") for array in split[:2]):
        return split
    inputs, labels, *device_ids = torch.utils.data.default_collate([split[index] for index in range(len(split))])
    return inputs, labels, *device_ids


def read_node_data(path: str, dataset: Mapping[str, Any], classes: Sequence[str]) -> Samples:
    """Read a node's training data: an .npz file of `inputs` and `labels`, or a directory of class directories."""
    location = Path(path).expanduser()
    if not location.is_dir():
        with _open_archive(location) as file:
            return _read_samples(file, "")
    if "size" not in dataset:
        raise ValueError(f"{location} is a directory, which requires dataset=image_folder")
    image_format = ImageFormat(dataset["size"], dataset["channels"], dataset["mean"], dataset["std"])
    return read_images(find_split_directories(location).get("train", location), classes, image_format)


def digits() -> Data:
    """Load the 1,797 handwritten digits of Alpaydin and Kaynak that scikit-learn includes."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    samples = Samples.from_arrays(((images - images.mean()) / images.std()).reshape(-1, 1, 8, 8), labels)
    return Data(*samples.split(_TEST_FRACTION), _TEN_CLASSES)


def diabetes() -> Data:
    """Load scikit-learn's regression on 442 patients (Efron et al., 2004), with standardized targets."""
    from sklearn.datasets import load_diabetes

    standardized = ((array - array.mean(axis=0)) / array.std(axis=0) for array in load_diabetes(return_X_y=True))
    return Data(*Samples.from_arrays(*standardized).split(_TEST_FRACTION))


def mnist(root: str | None) -> Data:
    """Load MNIST from `root`, and download it if it is missing."""
    return _load_torchvision("MNIST", root, [0.1307], [0.3081], f"{_IDX_FILES} in {{root}}/MNIST/raw")


def fashion_mnist(root: str | None) -> Data:
    """Load Fashion-MNIST from `root`, and download it if it is missing."""
    return _load_torchvision("FashionMNIST", root, [0.2860], [0.3530], f"{_IDX_FILES} in {{root}}/FashionMNIST/raw")


def cifar10(root: str | None) -> Data:
    """Load CIFAR-10 from `root`, and download it if it is missing."""
    files = "the directory cifar-10-batches-py, from cifar-10-python.tar.gz, in {root}"
    return _load_torchvision("CIFAR10", root, [0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616], files)


def image_folder(root: str, size: int, channels: int, mean: float, std: float) -> Data:
    """Load `root/train/CLASS/` and `root/test/CLASS/`, or `root/CLASS/`. `root` may be relative to FLOA_DATA_DIR."""
    image_format, directory = ImageFormat(size, channels, mean, std), Path(str(root)).expanduser()
    if not directory.is_dir():
        directory = _get_data_directory(None) / directory
    if not directory.is_dir():
        raise ValueError(f"root={root} is not a directory; put images in {root}/train/CLASS/ and {root}/test/CLASS/")
    paths = find_split_directories(directory) or {"train": directory}
    names = list_class_directories(next(iter(paths.values())))
    splits = {split: read_images(path, names, image_format) for split, path in paths.items()}
    if splits.keys() == {"train"}:
        return Data(*splits["train"].split(_TEST_FRACTION), names)
    if "test" not in splits:
        return Data(splits.get("train"), splits["validation"], names)
    if "validation" in splits:
        print(f"Testing on {paths['test']}; floa-tune and validation= use {paths['validation']}", file=sys.stderr)
    return Data(splits.get("train"), splits["test"], names, splits.get("validation"))


def arrays(path: str) -> Data:
    """Load an .npz file of `test_inputs` and `test_labels`, and optionally `inputs` and `labels` for training."""
    with _open_archive(Path(str(path)).expanduser()) as file:
        has_training = bool(set(file) - {"test_inputs", "test_labels", "test_device_ids"})
        return Data(_read_samples(file, "") if has_training else None, _read_samples(file, "test_"))


def _open_archive(path: Path) -> Any:
    if path.is_file() and not is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file; write it with numpy.savez")
    return np.load(path)


def _read_samples(file: Mapping[str, Any], prefix: str) -> Samples:
    if f"{prefix}inputs" not in file or f"{prefix}labels" not in file:
        raise ValueError(f"expected the arrays {prefix}inputs and {prefix}labels, got {list(file)}")
    return Samples.from_arrays(file[f"{prefix}inputs"], file[f"{prefix}labels"], file.get(f"{prefix}device_ids"))


def _get_data_directory(root: str | None) -> Path:
    return Path(str(root or os.environ.get("FLOA_DATA_DIR") or "~/.cache/floa")).expanduser()


def _load_torchvision(name: str, root: str | None, mean: list[float], std: list[float], files: str) -> Data:
    import torchvision

    directory, splits = _get_data_directory(root), []
    for train in (True, False):
        try:
            source = getattr(torchvision.datasets, name)(directory, train=train, download=True)
        except (OSError, RuntimeError) as error:
            remedy = f"put {files.format(root=directory)}, or set FLOA_DATA_DIR to its location"
            raise ValueError(f"{name} is not in {directory} and could not be downloaded; {remedy}") from error
        images = torch.as_tensor(source.data)
        images = (images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2).contiguous()).float()
        images.div_(255).sub_(torch.tensor(mean)[:, None, None]).div_(torch.tensor(std)[:, None, None])
        splits.append(Samples.from_arrays(images, source.targets))
    return Data(splits[0], splits[1], _TEN_CLASSES)
