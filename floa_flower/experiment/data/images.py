"""Reads a directory of images that has a subdirectory for each class, as torchvision's ImageFolder does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from floa_flower.experiment.data.samples import Samples
from floa_flower.validation import require_choice, require_count, require_number

_SIDECAR_SUFFIXES = {".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".yaml", ".yml", ".db", ".ini"}
_SPLIT_ALIASES = {
    "train": {"train", "training"},
    "test": {"test", "testing"},
    "validation": {"val", "valid", "validation", "dev", "eval"},
}


@dataclass(frozen=True)
class ImageFormat:
    """Images are resized to a square, and pixels in [0, 1] become (pixel - mean) / std."""

    size: int
    channels: int
    mean: float
    std: float

    def __post_init__(self) -> None:
        require_count("size", self.size, at_most=4096)
        require_choice("channels", self.channels, (1, 3))
        require_number("mean", self.mean)
        require_number("std", self.std, above=0)


def list_class_directories(directory: Path) -> list[str]:
    """Return the sorted names of the visible subdirectories. Raise ValueError if there is none."""
    if names := _list_subdirectories(directory):
        return names
    raise ValueError(f"{directory} has no subdirectories; put the images of each class in a separate one")


def find_split_directories(root: Path) -> dict[str, Path]:
    """Map "train", "test" and "validation" to their directories. Return {} if `root` contains class directories."""
    names = list_class_directories(root)
    words = {name: set(re.split(r"[\W_]+", name.lower())) for name in names}
    matches = {split: [name for name in names if words[name] & aliases] for split, aliases in _SPLIT_ALIASES.items()}
    splits = [name for candidates in matches.values() for name in candidates]
    # A class may be named "train", as among vehicles. It contains images, and no subdirectories.
    if not any(_list_subdirectories(root / name) for name in splits) and not (matches["train"] and len(splits) > 1):
        return {}
    if sorted(splits) != names or any(len(candidates) > 1 for candidates in matches.values()):
        raise ValueError(f"{root} contains {names}; expected at most one directory each for train, test and val")
    return {split: root / candidates[0] for split, candidates in matches.items() if candidates}


def read_images(directory: Path, classes: Sequence[str], image_format: ImageFormat) -> Samples:
    """Read (images, channels, size, size) inputs. Each label is an index into `classes`."""
    files = []
    for name in list_class_directories(directory):
        if name not in classes:
            raise ValueError(f"{directory / name} is not one of the classes {list(classes)}")
        paths = [root / file for root, _, names in (directory / name).walk(follow_symlinks=True) for file in names]
        images = [path for path in sorted(paths) if path.suffix.lower() not in _SIDECAR_SUFFIXES]
        visible = [path for path in images if not any(map(_is_hidden, path.parts[len(directory.parts) :]))]
        files += [(path, classes.index(name)) for path in visible]
    if not files:
        raise ValueError(f"{directory} contains no images")
    inputs = np.empty((len(files), image_format.channels, image_format.size, image_format.size), np.float32)
    for index, (path, _) in enumerate(files):
        try:
            inputs[index] = _read_pixels(path, image_format)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path} cannot be read as an image: {error}") from error
    inputs -= 255 * image_format.mean
    inputs /= 255 * image_format.std
    return Samples.from_arrays(inputs, [label for _, label in files])


def _read_pixels(path: Path, image_format: ImageFormat) -> NDArray:
    """Return (channels or 1, size, size) pixels in [0, 255]."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode == "I" and file.format == "TIFF":
            raise ValueError(
                "signed or 32-bit integer pixels have no standard range; save it as uint8, uint16 or float"
            )
        if image.mode.startswith(("I", "F")):  # Image.convert would clip these modes.
            image = Image.fromarray(_rescale_grayscale(np.asarray(image)))
        else:
            image = _remove_transparency(image).convert("RGB" if image_format.channels == 3 else "L")
        return np.atleast_3d(np.asarray(image.resize((image_format.size, image_format.size)))).transpose(2, 0, 1)


def _rescale_grayscale(levels: NDArray) -> NDArray[np.float32]:
    white, minimum, maximum = 1 if levels.dtype.kind == "f" else 65535, levels.min(), levels.max()
    if not 0 <= minimum <= maximum <= white:
        raise ValueError(f"its {levels.dtype} pixels range from {minimum} to {maximum}; scale them to [0, {white}]")
    return (levels * (255 / white)).astype(np.float32)


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composite onto a white background, or onto a black one if the foreground is white."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    foreground = np.asarray(image.convert("L"))[np.asarray(image.getchannel("A")) > 0]
    is_white = foreground.size and foreground.min() > 230
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_white else "white"), image)


def _list_subdirectories(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir() if path.is_dir() and not _is_hidden(path.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Icon\r")
