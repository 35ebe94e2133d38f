"""One component of each documented role, written from the public imports only."""

import ast
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import pytest

from floa_flower import radio
from floa_flower.radio import (
    AlignedUplink,
    Alignment,
    Allocation,
    Analog,
    Channel,
    Detector,
    Encoder,
    Fading,
    Link,
    NoFading,
    Payload,
    PowerRule,
    Scheme,
    Transmission,
    Uplink,
    Waveforms,
    misaligned,
)
from floa_flower.radio.misaligned import Design, MisalignedUplink, Receiver, Reception, Transceiver

UPDATES = np.random.default_rng(0).standard_normal((3, 20_000))
WEIGHTS = np.array([1, 2, 5]) / 8
MEAN = WEIGHTS @ UPDATES


class ReversingEncoder(Encoder):
    def encode(self, update, sender):
        return Payload(update[::-1], scale=4)

    def decode(self, received, round):
        return received[::-1] / 4

    def noise_gain(self, round):
        return 1 / 16


class PhaseFading(Fading):
    def draw(self, round, blocks):
        return np.exp(2j * np.pi * round.uniform("fading", blocks))


class WeightedAlignment(Alignment):
    def waveforms(self, signals, weights, round):
        factors = len(signals) * weights * signals.scales
        return Waveforms(factors, factors**2 * signals.mean_squares, reports=7)


class InversionRule(PowerRule):
    def allocate(self, demand):
        amplitude = np.sqrt(demand.power_mw / demand.signal_powers.max())
        return Allocation(amplitude / demand.gains, amplitude)


class HalvingDetector(Detector):
    needs_signs = False

    def detect(self, received):
        return received / 2

    def moments(self, noiseless, deviations):
        return noiseless / 2, np.sum(np.broadcast_to(deviations, noiseless.shape) ** 2) / 4


class FirstDeviceUplink(Uplink):
    def transmit(self, signals, weights, round):
        active = np.arange(len(signals)) == 0
        return Transmission(signals.weighted_sum(1.0 * active), active, signals.entries, self.link.power_mw * active)


@dataclass(frozen=True)
class EqualGainTransceiver(Transceiver):
    power_mw: float

    def design(self, channels, delays, variances, lengths):
        amplitudes = np.sqrt(self.power_mw / variances.max(axis=1, keepdims=True))
        return Design(np.ones((len(channels), 1), complex), amplitudes / channels[:, 0])


class LastSliceReceiver(Receiver):
    def receive(self, samples, noiseless, packets):
        gains, length = packets.gains[:, :1], samples.shape[1] - 1
        noise_error = length * packets.noise_mw / packets.timing.widths[:, -1] / np.abs(gains[:, 0]) ** 2
        return Reception(samples[:, :-1, -1] / gains, noiseless[:, :-1, -1] / gains, noise_error)


def build_link(noise_mw):
    return Link(power_mw=2, noise_mw=noise_mw, channel=Channel(PhaseFading()), free_side_information=True)


def test_custom_components_compose_on_the_aligned_uplink():
    uplinks = (
        AlignedUplink(WeightedAlignment(), InversionRule(), HalvingDetector(), link=build_link(n)) for n in (0, 5)
    )
    clean, noisy = (Scheme(ReversingEncoder(), uplink).aggregate(UPDATES, WEIGHTS) for uplink in uplinks)
    np.testing.assert_allclose(clean.estimate, MEAN / 2, atol=1e-12)
    assert clean.side_information == 3 * 7 and clean.max_power_mw == pytest.approx(2)
    noise_mse = np.mean((noisy.estimate - clean.estimate) ** 2)
    assert noisy.predicted_mse - clean.predicted_mse == pytest.approx(noise_mse, rel=0.04)


def test_custom_components_compose_on_the_misaligned_uplink():
    uplinks = (MisalignedUplink(EqualGainTransceiver(2), LastSliceReceiver(), link=build_link(n)) for n in (0, 5))
    clean, noisy = (Scheme(Analog(), uplink).aggregate(UPDATES, WEIGHTS) for uplink in uplinks)
    np.testing.assert_allclose(clean.estimate, MEAN, atol=1e-9)
    assert clean.max_power_mw == pytest.approx(2)
    assert noisy.predicted_mse == pytest.approx(noisy.mse, rel=0.04)


def test_a_custom_uplink_is_costed_on_its_link():
    uplink = FirstDeviceUplink(link=Link.of(power_mw=2, bandwidth_hz=10_000, channel=Channel(NoFading())))
    result = Scheme(Analog(), uplink).aggregate(UPDATES, WEIGHTS)
    np.testing.assert_allclose(result.estimate, UPDATES[0])
    np.testing.assert_allclose(result.device_energy_j, [4e-3, 0, 0])


def test_this_module_imports_only_public_names():
    public_names = {module.__name__: module.__all__ for module in (radio, misaligned)}
    for node in ast.walk(ast.parse(Path(__file__).read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("floa_flower."):
            assert {alias.name for alias in node.names} <= {*public_names[node.module], "misaligned"}


def iter_package_types(annotation):
    if inspect.isclass(annotation) and annotation.__module__.startswith("floa_flower."):
        yield annotation
    for argument in get_args(annotation):
        yield from iter_package_types(argument)


@pytest.mark.parametrize("role", [Encoder, Uplink, Alignment, PowerRule, Detector, Fading, Transceiver, Receiver])
def test_every_type_in_a_roles_signatures_is_public(role):
    methods = [method for name, method in inspect.getmembers(role, inspect.isfunction) if not name.startswith("_")]
    annotations = [annotation for method in methods for annotation in get_type_hints(method).values()]
    type_names = {item.__name__ for annotation in annotations for item in iter_package_types(annotation)}
    assert methods and type_names <= {*radio.__all__, *misaligned.__all__}
