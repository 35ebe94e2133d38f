"""The user's names for metrics and schemes: the `metric` and `label` options of a report."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from floa_flower.experiment.errors import RunError
from floa_flower.experiment.storage.results import Results
from floa_flower.results.files import METRICS_FILE
from floa_flower.validation import format_suggestion

type Assignments = str | Sequence[str] | Mapping[str, str]  # "NAME=VALUE", several of those, or {NAME: VALUE}.
type NameSource = tuple[str | None, str]  # An app's label, or None, and the name of the scheme.
_METRIC_NAMES = ("accuracy", "loss", "train_loss", "f1", "roc_auc", "r2", "rmse", "mae")
_MAX_LISTED_NAMES = 20


def assign_metrics(runs: Sequence[Results], metric: Assignments) -> list[Results]:
    """Return the runs with each named metric copied from the user's column.

    Args:
        runs: stored results. A run that has none of a metric's columns keeps its stored value of the metric.
        metric: NAME=COLUMN or NAME=COLUMN/DIVISOR. If a NAME repeats, a run uses the first COLUMN that it has.

    Returns:
        Copies of `runs`.

    Raises:
        RunError: if NAME is not a metric that reports use, or no run has COLUMN.
    """
    columns = list(dict.fromkeys(column for run in runs for column in run.metrics))
    sources = []
    for name, expression in _parse_assignments("metric", metric):
        if name not in _METRIC_NAMES:
            raise RunError(f"metric {name}={expression}: the name must be one of {', '.join(_METRIC_NAMES)}")
        column, divisor = (expression, 1.0) if expression in columns else _split_divisor(expression)
        if column not in columns:
            raise RunError(f"metric {name}={expression}: no run has that column; the columns are {', '.join(columns)}")
        sources.append((name, column, divisor))
    assigned = []
    for run in runs:
        metrics = run.metrics.copy()
        for name, column, divisor in reversed(sources):
            if column in run.metrics and (
                run.is_app or column != name
            ):  # The columns that floa writes are never rescaled.
                metrics[name] = run.metrics[column] / divisor
        assigned.append(replace(run, metrics=metrics))
    return assigned


def validate_accuracy(runs: Sequence[Results]) -> None:
    """Raise RunError if a run's `accuracy` is outside [0, 1], where it cannot be compared with a target."""
    for run in runs:
        if "accuracy" in run.metrics and not (values := run.metrics["accuracy"].dropna()).between(0, 1).all():
            raise RunError(
                f"{run.path / METRICS_FILE}: accuracy must be in [0, 1], but ranges from {values.min():g} to "
                f"{values.max():g}. Name another column with --metric accuracy=COLUMN, or convert percentages with "
                "--metric accuracy=COLUMN/100"
            )


def get_display_names(sources: Collection[NameSource], labels: Assignments) -> dict[NameSource, str]:
    """Return the name under which each source is shown. Sources that would share one get their origin appended.

    Args:
        sources: one for each run.
        labels: OLD=NEW, where OLD is an app's label, or the scheme of a run without a label.

    Returns:
        The display name of each source.

    Raises:
        RunError: if no run is named OLD, or OLD is given two names.
    """
    originals = {source: source[0] or source[1] for source in sources}
    renamed = parse_labels(labels, list(originals.values()))
    names = {source: renamed.get(original, original) for source, original in originals.items()}
    counts = Counter(names.values())
    for source, name in names.items():
        if counts[name] > 1 and (origin := ", ".join(text for text in source if text and text != name)):
            names[source] = f"{name} ({origin})"
    return names


def parse_labels(labels: Assignments, names: Sequence[str]) -> dict[str, str]:
    """Return the NEW of each OLD in `labels`. Raise RunError if OLD is not in `names`, or is given two labels."""
    texts: dict[str, str] = {}
    for old, new in _parse_assignments("label", labels):
        if not isinstance(labels, Mapping):  # A config's name contains "=", so the longest matching name is OLD.
            assignment = f"{old}={new}"
            old = max((name for name in names if assignment.startswith(f"{name}=")), key=len, default=old)
            new = assignment.removeprefix(f"{old}=")
        if old not in names:
            known = list(dict.fromkeys(names))
            listed = ", ".join(known[:_MAX_LISTED_NAMES]) + (", ..." if len(known) > _MAX_LISTED_NAMES else "")
            raise RunError(
                f"label {old}={new}: no run, setting or column is named {old}; the names are {listed}"
                + format_suggestion(old, known)
            )
        if texts.setdefault(old, new) != new:
            raise RunError(f"label {old}={new}: {old} is already renamed to {texts[old]}")
    return texts


def _parse_assignments(option: str, assignments: Assignments | None) -> list[tuple[str, str]]:
    if isinstance(assignments, Mapping):
        pairs = [(str(name), str(value)) for name, value in assignments.items()]
    else:
        texts = assignments if isinstance(assignments, list | tuple) else [] if assignments is None else [assignments]
        pairs = [str(text).partition("=")[::2] for text in texts]
    for name, value in pairs:
        if not name or not value.strip():
            raise RunError(f"{option} expects NAME=VALUE, got the name {name!r} and the value {value!r}")
    return pairs


def _split_divisor(expression: str) -> tuple[str, float]:
    """Split COLUMN/DIVISOR. Without a positive, finite divisor, all of `expression` is the column."""
    column, _, divisor = expression.rpartition("/")
    with suppress(ValueError):
        if 0 < float(divisor) < math.inf:
            return column, float(divisor)
    return expression, 1.0
