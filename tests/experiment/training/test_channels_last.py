from contextlib import suppress
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models import mobilenet_v3_small, resnet18

from floa_flower.experiment import run
from floa_flower.experiment.training import models
from floa_flower.experiment.training.channels_last import ChannelsLast, LayoutError


class Network(nn.Module):
    """Applies `function` to feature maps of shape (batch, 4, 8, 8)."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.function = function

    def forward(self, inputs):
        return self.function(self.second(self.first(inputs)))


def compute_outputs_and_gradients(build_model, shape, training, channels_last):
    torch.manual_seed(0)
    model, inputs = build_model().double().train(training), torch.randn(shape, dtype=torch.float64)
    outputs = ChannelsLast().run_forward(model, inputs) if channels_last else model(inputs)
    (outputs * torch.randn(outputs.shape)).sum().backward()
    return outputs, [parameter.grad for parameter in model.parameters()], model.state_dict()


def assert_equals_plain_torch(build_model, shape=(6, 1, 8, 8), training=True):
    actual, expected = (compute_outputs_and_gradients(build_model, shape, training, flag) for flag in (True, False))
    torch.testing.assert_close(actual, expected)


def add_in_place(maps):
    result = maps.sigmoid() * 2
    result += maps
    result /= 3
    return 1 - result**2 / (1 + maps.abs())


SUPPORTED = {
    **{
        name: getattr(nn, name)
        for name in ("ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "SELU", "GELU", "SiLU", "Mish", "Softplus", "Tanh")
    },
    **{name: partial(getattr(nn, name), 2) for name in ("MaxPool2d", "AvgPool2d", "LocalResponseNorm", "ZeroPad2d")},
    **{name: partial(getattr(nn, name), 3) for name in ("AdaptiveAvgPool2d", "AdaptiveMaxPool2d", "ReflectionPad2d")},
    "Dropout": nn.Dropout,
    "Dropout2d": nn.Dropout2d,
    "BatchNorm2d": lambda: nn.BatchNorm2d(4),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "InstanceNorm2d": lambda: nn.InstanceNorm2d(4, affine=True),
    "LayerNorm": lambda: nn.LayerNorm([4, 8, 8]),
    "Upsample": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "ConvTranspose2d": lambda: nn.ConvTranspose2d(4, 2, 2, stride=2),
    "depthwise": lambda: nn.Conv2d(4, 4, 3, groups=4),
    "dropout before a convolution": lambda: nn.Sequential(nn.Dropout(), nn.Conv2d(4, 4, 1), nn.Dropout()),
    "view": lambda: lambda maps: functional.relu(functional.max_pool2d(maps, 2)).view(-1, 64),
    "cat": lambda: lambda maps: torch.cat([maps, maps.relu()], 1).reshape(maps.size(0), -1),
    "mean": lambda: lambda maps: maps * maps.mean((2, 3)).view(maps.shape[0], 4, 1, 1).expand_as(maps),
    "arithmetic": lambda: add_in_place,
}


@pytest.mark.parametrize("name", SUPPORTED)
@pytest.mark.parametrize("training", [True, False])
def test_whitelisted_functions_equal_plain_torch(name, training):
    assert_equals_plain_torch(lambda: Network(SUPPORTED[name]()), training=training)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "build_model",
    [partial(models.cnn, (3, 32, 32), 10), resnet18, mobilenet_v3_small],
    ids=["cnn", "resnet", "mobilenet"],
)
def test_common_networks_run_channels_last_and_equal_plain_torch(build_model, training):
    assert_equals_plain_torch(build_model, (4, 3, 32, 32), training)


def test_convolutions_use_the_layout_and_hooks_get_contiguous_gradients():
    model, layouts = Network(nn.ReLU()), []
    model.second.weight.register_hook(lambda gradient: layouts.append(gradient.is_contiguous()))
    model.first.register_forward_hook(lambda _, __, maps: layouts.append(maps))
    ChannelsLast().run_forward(model, torch.randn(2, 1, 8, 8)).sum().backward()
    assert layouts[0].is_contiguous(memory_format=torch.channels_last) and layouts[1] is True


def write_through_view(maps):
    maps.flatten(1)[:, ::2] = 0
    return maps


def write_to_source(maps):
    flat = maps.flatten(1)
    maps.mul_(2)
    return flat


def write_to_both(maps):
    flat = maps.flatten(1)
    flat.data.mul_(2)
    maps.mul_(2)
    return flat


def scale_gradient_in_place(maps):
    flat = maps.flatten(1)
    flat += flat - flat.detach()
    return maps


def suppress_layout_error(maps):
    with suppress(RuntimeError):
        return maps.as_strided((6, 256), (256, 1))
    return maps


def register_hook_on_copy(maps):
    maps.contiguous().register_hook(lambda gradient: 2 * gradient)
    return maps


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, maps):
        return 2 * maps


@pytest.mark.parametrize(
    "function",
    [
        *(
            write_through_view,
            write_to_source,
            write_to_both,
            scale_gradient_in_place,
            suppress_layout_error,
            register_hook_on_copy,
        ),
        *(Doubling.apply, torch.randn_like, torch.Tensor.stride, nn.RReLU(), nn.Dropout(inplace=True)),
        lambda maps: torch.ones(6, 4, 8, 8).transpose(2, 3) + maps,
    ],
)
def test_layout_dependent_code_raises(function):
    with pytest.raises(LayoutError):
        ChannelsLast().run_forward(Network(function), torch.randn(6, 1, 8, 8))


def test_a_write_that_the_probe_misses_is_exact_for_any_worker_count():
    def build_model(use_view):
        def mask_large_batches(maps):
            if len(maps) == 29:
                (maps.flatten(1) if use_view else maps)[..., ::2] = 0
            return maps.flatten(1)

        return lambda: nn.Sequential(Network(mask_large_batches), nn.Linear(256, 10))

    one, two, expected = (
        list(run("scheme=ideal", "rounds=2", f"workers={workers}", model=build_model(use_view))["loss"])
        for workers, use_view in ((1, True), (2, True), (1, False))
    )
    assert one == two == pytest.approx(expected, abs=1e-5)
