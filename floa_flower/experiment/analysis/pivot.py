"""Sweeps of two keys: the key whose values become panels or columns, and the pivoted table."""

from collections.abc import Collection, Mapping

import pandas as pd

from floa_flower.experiment.analysis.labels import Labels
from floa_flower.experiment.analysis.outcomes import compute_ci95_half_width
from floa_flower.experiment.analysis.runs import get_varied_keys, list_values

_MAX_VALUE_COUNT = 12


def find_pivot_key(rows: pd.DataFrame, excluded_keys: Collection[str] = ()) -> str | None:
    """Return a key that at least two series sweep, or None. Numeric keys are preferred, then those of fewer values."""
    configs = rows.drop_duplicates("config")
    keys, candidates = [key for key in get_varied_keys(rows) if key not in excluded_keys], []
    for key in reversed(keys):
        if key not in ("scheme", "version") and len(values := list_values(configs, key)) <= _MAX_VALUE_COUNT:
            series = configs.groupby([other for other in keys if other != key] or ["scheme"], dropna=False, sort=False)
            if (series[key].nunique() > 1).sum() > 1:
                candidates.append((any(isinstance(value, str) for value in values), len(values), key))
    return min(candidates, key=lambda candidate: candidate[:2])[2] if candidates else None


def build_pivot_table(
    runs: pd.DataFrame, key: str, metric: str, labels: Labels, status_labels: Mapping[str, str]
) -> pd.DataFrame:
    """Return the mean of `metric` over `runs`, with a row for each series and a column for each value of `key`.

    Each column is followed by its `_ci95`. A series that lacks `key` has the same value in every column.
    """
    names = labels.format_series(runs, [other for other in get_varied_keys(runs) if other != key])["name"]
    table = pd.DataFrame(index=pd.Index(names.unique(), name="config"))
    remarks: dict[str, list[str]] = {name: [] for name in table.index}
    for value in list_values(runs, key):
        heading, selected = labels.format_setting(key, value), runs[(runs[key] == value) | runs[key].isna()]
        grouped = selected.groupby(names)
        table[heading], table[f"{heading}_ci95"] = grouped[metric].mean(), compute_ci95_half_width(grouped[metric])
        for name, group in grouped:
            is_partial = metric.endswith("_to_target") and 0 < group[metric].count() < len(group)
            texts = [status_labels.get(group["config"].iloc[0]), is_partial and _format_target_count(group[metric])]
            remarks[str(name)] += [f"{heading}: {text}" for text in texts if text]
    return table.rename(lambda name: f"{name} ({'; '.join(remarks[name])})" if remarks[name] else name).reset_index()


def _format_target_count(costs: pd.Series) -> str:
    return f"{costs.count()} of {len(costs)} at the target"
