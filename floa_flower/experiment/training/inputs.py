"""Conversions of integer inputs, for a model that cannot take them as they are stored."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from floa_flower.experiment.data.samples import Data
from floa_flower.experiment.errors import RunError

_MIN_PIXEL_MAXIMUM = 128


def infer_uint8_inputs(data: Data) -> str | None:
    """Infer the value of `uint8_inputs` from the largest input.

    Args:
        data: the server's data.

    Returns:
        "numbers" for a maximum of at most 1, "pixels" for at least 128, and None for other values or another dtype.
    """
    if data.test.inputs.dtype != torch.uint8:
        return None
    maximum = max(int(part.inputs.max()) for part in data.parts)
    return "numbers" if maximum <= 1 else "pixels" if maximum >= _MIN_PIXEL_MAXIMUM else None


def iter_conversions(dtype: torch.dtype, uint8_inputs: str | None) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yield the conversions to try on a model, starting with the identity.

    Args:
        dtype: of the stored inputs.
        uint8_inputs: "pixels", "numbers", or None if neither was declared or inferred.

    Yields:
        Functions of a batch of inputs.

    Raises:
        RunError: if uint8 inputs need a conversion and `uint8_inputs` is None.
    """
    yield lambda inputs: inputs
    if dtype == torch.uint8:
        if uint8_inputs is None:
            raise RunError(
                f"the model cannot take uint8 inputs, and their maximum is between 2 and {_MIN_PIXEL_MAXIMUM - 1}, so "
                "they may be pixels or numbers. Set uint8_inputs=pixels to standardize them from the range 0 to 255, "
                "or uint8_inputs=numbers to keep their values"
            )
        if uint8_inputs == "pixels":
            yield _standardize_pixels
            return
        yield Tensor.long  # The dtype of all other integer inputs.
    if not dtype.is_floating_point:
        yield Tensor.float


def _standardize_pixels(pixels: Tensor) -> Tensor:
    return (pixels / 255 - 0.5) / 0.25
