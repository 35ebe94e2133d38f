"""Sends normalization statistics over the air in a slot of their own, instead of as side information."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from floa_flower.parameters import Model
from floa_flower.parameters.layout import Layout
from floa_flower.parameters.normalization import find_mean_name
from floa_flower.radio import AlignedUplink, IdealUplink, Linear, PerfectAlignment, Round, Scheme, Signals, Uplink
from floa_flower.radio.link import Cost
from floa_flower.radio.memory import copy_arrays, copy_component, split_namespaces
from floa_flower.radio.payload import build_payloads

_SLOT = -1  # No group of a defense has it.
_SCALE_FLOOR = 0.01  # Of a tensor's mean variance. Without it, a channel that leaves zero would take all the power.
_MIN_VARIANCE = 1e-12


def require_analog_uplink(scheme: Scheme) -> None:
    """Raise ValueError unless the scheme's devices can add analog values in the air."""
    if not isinstance(scheme.uplink, AlignedUplink | IdealUplink):
        raise ValueError(
            f"statistics=analog cannot combine with scheme={scheme.name}, whose {type(scheme.uplink).__name__} has no "
            "aligned sum; set statistics=exact"
        )


def compute_scales(layout: Layout) -> Model:
    """Return the unit of each entry of each mean and variance, from the variances in the global model."""
    scales = {}
    for name in layout.roles.variances:
        if name in layout.roles.bypassing and name not in layout.roles.counters:
            variances = np.abs(layout.model[name], dtype=float)
            scales[name] = variances + _SCALE_FLOOR * variances.mean() + _MIN_VARIANCE
            if (mean_name := find_mean_name(layout.model, name)) in layout.roles.bypassing:
                scales[mean_name] = np.sqrt(scales[name])
    if not scales:
        raise ValueError("statistics=analog has no effect: the model has no normalization variances; remove it")
    return scales


def count_exact_numbers(layout: Layout, analog: Model, bypassing: Sequence[Sequence[NDArray]]) -> int:
    """Count a device's remaining side information. Counters that advance together on every device are sent once."""
    count, increments = 0, set()
    for name, tensors in zip(layout.roles.bypassing, zip(*bypassing, strict=True), strict=True):
        if name in layout.roles.counters and layout.model[name].size == 1:
            increments.add(tuple(tensor.item() - layout.model[name].item() for tensor in tensors))
        elif name not in analog:
            count += layout.model[name].size
    return count + len(increments)


def transmit_statistics(
    uplink: Uplink,
    layout: Layout,
    scales: Model,
    bypassing: Sequence[Sequence[NDArray]],
    weights: NDArray,
    round: Round,
) -> tuple[Model, Cost]:
    """Add up the changes of the statistics, with the scheme's power rule and on the round's fades.

    Args:
        uplink: The scheme's aligned uplink.
        layout: The round's layout.
        scales: The result of `compute_scales`.
        bypassing: Each device's bypassing tensors.
        weights: (devices,) positive weights.
        round: The round, with those devices. Its `memory` is the flat `Memory.server`, which is not modified.

    Returns:
        The estimated mean of each tensor in `scales` that a device changed, and the cost.
    """
    indices = {name: layout.roles.bypassing.index(name) for name in scales}
    starts, units = (
        np.concatenate([model[name] for name in scales], axis=None, dtype=float) for model in (layout.model, scales)
    )
    values = np.array([np.concatenate([tensors[i] for i in indices.values()], axis=None) for tensors in bypassing])
    signals = Signals(build_payloads((values - starts) / units), float)
    namespaces = split_namespaces(copy_arrays(round.memory))[0]
    round = replace(round, metrics={}, namespaces=namespaces, slot=_SLOT, boost=None).select_namespace("uplink")
    uplink = copy_component(uplink, alignment=PerfectAlignment(), detector=Linear(), divide_by="transmitters")
    sent = uplink.transmit(signals, weights / weights.sum(), round)
    # A variance below the typical error is not known to be that small, and would amplify its channel.
    floors = units * max(math.sqrt((sent.channel_error or 0) / len(units)), _MIN_VARIANCE)
    stops = np.cumsum([scale.size for scale in scales.values()])[:-1]
    means = {}
    for name, mean, floor in zip(
        scales, np.split(starts + units * sent.estimate, stops), np.split(floors, stops), strict=True
    ):
        mean = np.maximum(mean, floor) if name in layout.roles.variances else mean
        means[name] = mean.reshape(scales[name].shape).astype(layout.model[name].dtype)
    # Noise on a frozen layer would add up over the rounds, since no training corrects it.
    means = {
        n: mean for n, mean in means.items() if any((row[indices[n]] != layout.model[n]).any() for row in bypassing)
    }
    return means, uplink.link.cost(sent, sent.reports, round)
