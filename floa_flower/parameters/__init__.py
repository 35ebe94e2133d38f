"""A model's tensors: which of them the radio carries, and their layout in one vector. No Flower."""

from numpy.typing import NDArray

type Model = dict[str, NDArray]
