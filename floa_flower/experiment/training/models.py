"""The built-in networks, sized to the data. Configs store these functions' names."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import nn


def mlp(input_shape: Sequence[int], classes: int, hidden: Sequence[int] = (200, 200)) -> nn.Module:
    """Build a multilayer perceptron, which has 199,210 parameters on MNIST."""
    return nn.Sequential(nn.Flatten(), *_build_dense_layers([math.prod(input_shape), *hidden, classes]))


def cnn(input_shape: Sequence[int], classes: int) -> nn.Module:
    """Build a CNN with dropout, which has 21,840 parameters on MNIST."""
    features, width = _build_convolutions(input_shape, 10, 20, nn.Dropout2d())
    return nn.Sequential(*features, nn.Linear(width, 50), nn.ReLU(), nn.Dropout(), nn.Linear(50, classes))


def cifar_cnn(input_shape: Sequence[int], classes: int) -> nn.Module:
    """Build a wider CNN, which has 220,466 parameters on CIFAR-10."""
    features, width = _build_convolutions(input_shape, 32, 64)
    return nn.Sequential(*features, *_build_dense_layers([width, 100, 60, classes]))


def resnet18(input_shape: Sequence[int], classes: int, groups: int | None = None) -> nn.Module:
    """Build torchvision's ResNet-18, with 11,181,642 parameters on CIFAR-10. `groups` selects GroupNorm."""
    from torchvision import models

    reorder, channels, _ = _inspect_images(input_shape)
    norm_layer = None if groups is None else partial(nn.GroupNorm, groups)
    network = models.resnet18(num_classes=classes, norm_layer=norm_layer)
    if channels != 3:
        network.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    return nn.Sequential(*reorder, network) if reorder else network


def _inspect_images(input_shape: Sequence[int]) -> tuple[list[nn.Module], int, list[int]]:
    """Return the layer that puts the channels first if one is needed, the channel count, and the height and width."""
    if len(input_shape) not in (2, 3):
        raise ValueError(f"a CNN requires (channels, height, width) inputs, got shape {tuple(input_shape)}")
    reorder: list[nn.Module] = [_ChannelsFirst()] if len(input_shape) == 2 or has_channels_last(input_shape) else []
    channels, *sides = nn.Sequential(*reorder)(torch.zeros(1, *input_shape)).shape[1:]
    return reorder, channels, sides


def _build_dense_layers(widths: Sequence[int]) -> Sequence[nn.Module]:
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))][:-1]


def _build_convolutions(
    input_shape: Sequence[int], first: int, second: int, *dropout: nn.Module
) -> tuple[nn.Sequential, int]:
    """Return two pooled 5 x 5 convolutions, and the width of their flattened output."""
    reorder, channels, sides = _inspect_images(input_shape)
    padding = 2 if min(sides) < 16 else 0  # Without padding, a small image would give an empty output.
    layers = nn.Sequential(
        *reorder,
        nn.Conv2d(channels, first, 5, padding=padding),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(first, second, 5, padding=padding),
        nn.MaxPool2d(2),
        *dropout,
        nn.ReLU(),
        nn.Flatten(),
    )
    return layers, layers(torch.zeros(1, *input_shape)).shape[1]


def has_channels_last(input_shape: Sequence[int]) -> bool:
    """Return True if `input_shape` looks like (height, width, channels)."""
    return len(input_shape) == 3 and input_shape[2] <= 4 < input_shape[0]


class _ChannelsFirst(nn.Module):
    """Converts (height, width) or (height, width, channels) images to (channels, height, width)."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
