"""The `Defense` role: groups of devices transmit in separate slots, and the server combines the groups' means."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import override

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio import Round, Signals, Transmission
from floa_flower.radio.scheme import average_metrics
from floa_flower.rounds.robust_means import compute_geometric_median, compute_trimmed_mean, fill_missing_entries
from floa_flower.rounds.wrapped_uplink import WrappedUplink
from floa_flower.validation import require_choice, require_count, require_instance, require_number

MAX_GROUPS = 256


@dataclass(frozen=True, kw_only=True)
class Defense(ABC):
    """The role that combines the means of random groups of devices. A subclass must implement `combine`.

    Args:
        groups: The number of groups, at most 256. In a round with fewer devices, each device is a group.

    Raises:
        ValueError: If an argument is invalid.
    """

    groups: int = 8

    def __post_init__(self) -> None:
        require_count("groups", self.groups, at_most=MAX_GROUPS)

    @abstractmethod
    def combine(self, means: NDArray) -> NDArray:
        """Combine the groups' means, before the scheme decodes.

        Args:
            means: (groups, payload entries) noisy weighted means of the groups in which a device transmitted.

        Returns:
            The (payload entries,) estimate.
        """


@dataclass(frozen=True, kw_only=True)
class GroupMedian(Defense):
    """The geometric median of the groups' means (Sifaou and Li, 2022), or their trimmed mean.

    Args:
        groups: As for `Defense`.
        rule: "geometric_median", or "trimmed_mean" for each entry.
        trim: The fraction of the groups that the trimmed mean drops at each end, rounded up. It keeps at least one.

    Raises:
        ValueError: If an argument is invalid.
    """

    rule: str = "geometric_median"
    trim: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("rule", self.rule, ("geometric_median", "trimmed_mean"))
        require_number("trim", self.trim, at_least=0, at_most=0.5)
        if self.rule != "trimmed_mean" and self.trim != GroupMedian.trim:
            raise ValueError(f"trim={self.trim} has no effect with rule={self.rule}; set rule=trimmed_mean")

    @override
    def combine(self, means: NDArray) -> NDArray:
        if self.rule == "geometric_median":
            return compute_geometric_median(means)
        return compute_trimmed_mean(means, min(math.ceil(round(self.trim * len(means), 9)), (len(means) - 1) // 2))


def draw_groups(round: Round, group_count: int) -> list[NDArray]:
    """Return the ascending indices of each group's devices. No group is empty, and their sizes differ by at most 1."""
    order = np.argsort(round.uniform("group")[:, 0])
    return [np.sort(indices) for indices in np.array_split(order, min(group_count, len(order)))]


@dataclass(frozen=True)
class GroupedUplink(WrappedUplink):
    """Runs `inner` once for each group, in consecutive slots that share its memory."""

    defense: Defense

    @override
    def transmit(self, signals: Signals, weights: NDArray, round: Round) -> Transmission:
        if len(groups := draw_groups(round, self.defense.groups)) == 1:
            return self.inner.transmit(signals, weights, round)
        means, received_count = np.empty((len(groups), signals.entries), signals.dtype), 0
        active, (power_mw, device_symbols, snr) = np.zeros(len(signals), bool), np.zeros((3, len(signals)))
        symbols, active_share, reports, metrics = 0.0, 0.0, 0, []
        for slot, indices in enumerate(groups):
            group_signals = Signals([signals.stack.payloads[index] for index in indices], signals.dtype)
            group_round = replace(round.only(indices), slot=slot, metrics=dict(round.metrics))
            sent = self.inner.transmit(group_signals, weights[indices] / weights[indices].sum(), group_round)
            require_instance(f"the result of {type(self.inner).__name__}.transmit", sent, Transmission)
            if sent.active.any():  # The zeros of a silent group would pull the result towards zero.
                means[received_count] = sent.estimate
                if sent.silent_entries is not None and sent.silent_entries.any():
                    means[received_count, np.resize(sent.silent_entries, signals.entries)] = np.nan
                received_count += 1
                active_share += weights[indices].sum() * sent.active_share
            slot_symbols, device_symbols[indices] = self.link.count_symbols(sent)
            active[indices], power_mw[indices], snr[indices] = sent.active, sent.power_mw, sent.snr
            symbols, reports = symbols + slot_symbols, max(reports, sent.reports)
            metrics.append(group_round.metrics)
        round.metrics.update(average_metrics(metrics))
        estimate = self._combine(means[:received_count]) if received_count else np.zeros_like(means[0])
        mean_snr = float(snr[active].mean()) if received_count else math.nan
        costs = symbols, power_mw, device_symbols, reports
        return Transmission(estimate, active, *costs, math.nan, snr=mean_snr, active_share=active_share)

    def _combine(self, means: NDArray) -> NDArray:
        estimate = np.asarray(self.defense.combine(fill_missing_entries(means)))
        if estimate.shape != means.shape[1:] or estimate.dtype.kind not in "iuf":
            raise ValueError(
                f"{type(self.defense).__name__}.combine must return {means.shape[1]} real entries, "
                f"got {estimate.dtype} {estimate.shape}"
            )
        return estimate.astype(means.dtype, copy=False)
