"""The columns that a round's training adds to its row: the devices' loss, and the strategy's metrics."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from floa_flower.results.files import expand_metrics


def compute_train_loss(reported: Mapping[int, tuple[float, float]], device_ids: Sequence[int]) -> float:
    """Average the `reported` losses of the accepted `device_ids`, weighted by their sample counts, or return NaN."""
    accepted = [reported[device_id] for device_id in device_ids if device_id in reported]
    accepted = [(loss, weight) for loss, weight in accepted if not math.isnan(loss)]  # A device with no label has none.
    if not accepted:
        return math.nan
    losses, weights = zip(*accepted, strict=True)
    return float(np.average(losses, weights=weights))


def build_metric_columns(metrics: Mapping[str, Any], reserved: Collection[str]) -> dict[str, float]:
    """Name a column `train_NAME` for each metric, and `train_NAME_INDEX` for each element of a list.

    Args:
        metrics: what the strategy's `aggregate_train` returned.
        reserved: the row's other columns. A name that is in use gets the suffix `_strategy`.

    Returns:
        The values by column name.
    """
    columns: dict[str, float] = {}
    for name, value in metrics.items():
        for key, number in expand_metrics({name: value}).items():
            column = f"train_{key}"
            while column in reserved or column in columns:
                column += "_strategy"
            columns[column] = number
    return columns
