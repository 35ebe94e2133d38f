"""Notes on the differences between runs that affect a comparison."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from floa_flower.experiment.analysis.runs import format_value
from floa_flower.experiment.storage.checkpoint import DATA
from floa_flower.experiment.storage.results import NamedRuns
from floa_flower.radio.uplink import EACH_DEVICE, MEAN_OVER_DEVICES
from floa_flower.rounds.privacy import PRIVACY_NOTICE

_MAX_LISTED_NAMES = 6
_POWER_TOLERANCE = 1e-4  # Relative; above the rounding error of float32 signals.


def format_run_notes(by_config: NamedRuns, by_scheme: NamedRuns) -> Iterator[str]:
    """Yield the notes on scores, links and power, from the same runs named by their config and by their scheme."""
    if stopped := join_names([f"{name} (hold={run.stop_hold})" for name, run in by_config if run.stop_hold]):
        yield f"Runs that ended by stop_at_accuracy are scored over their final hold evaluations: {stopped}."
    apps = [(name, run.metrics.filter(["accuracy", "r2"])) for name, run in by_config if run.is_app]
    if unscored := [name for name, scores in apps if scores.isna().all(axis=None)]:
        yield (
            f"{join_names(unscored)}: no accuracy in [0, 1] under a standard name. Name its column with "
            "--metric accuracy=COLUMN, or --metric accuracy=COLUMN/100 for percentages."
        )
    if any(run.config.get("settings", run.config).get("privacy") for _, run in by_config):
        yield f"Under privacy, {PRIVACY_NOTICE}."
    yield from format_link_notes((name, run.conditions) for name, run in by_scheme)
    yield from format_power_notes((name, run.max_device_power_mw, run.conditions) for name, run in by_config)


def format_link_notes(named_conditions: Iterable[tuple[str, Mapping[str, Any]]]) -> Iterator[str]:
    """Yield a note for each key of `Scheme.conditions` that differs, and for each relaxed power limit."""
    names_by_key: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for name, conditions in named_conditions:
        for key, value in conditions.items():
            names_by_key[key]["none" if value is None else format_value(value)][name] = None
    for limit, names in names_by_key.pop("power_limit", {}).items():
        if limit == MEAN_OVER_DEVICES:
            yield f"{join_names(names)}: keeps the power limit only as a mean over devices."
        elif limit != EACH_DEVICE:
            yield f"{join_names(names)}: has no power limit."
    for key, names_by_value in names_by_key.items():
        if len(set(map(tuple, names_by_value.values()))) > 1:
            values = "; ".join(f"{value} for {join_names(names)}" for value, names in names_by_value.items())
            yield f"The {'receivers' if key == 'antennas' else 'links'} differ in {key}: {values}."
        elif len(names_by_value) > 1:
            yield f"Every scheme was run with {key} at {', '.join(names_by_value)}."


def format_power_notes(measurements: Iterable[tuple[str, float | None, Mapping[str, Any]]]) -> Iterator[str]:
    """Yield a note if a measured power exceeds its limit. Each item is (name, power in mW, `Scheme.conditions`)."""
    exceeded: dict[tuple[str, float], float] = {}
    for name, power_mw, conditions in measurements:
        limit_mw = conditions.get("power_mw")
        if power_mw is not None and limit_mw is not None and power_mw > limit_mw * (1 + _POWER_TOLERANCE):
            exceeded[name, limit_mw] = max(power_mw, exceeded.get((name, limit_mw), 0))
    if listed := [f"{name}: {power:.5g} mW, limit {limit:.5g} mW" for (name, limit), power in exceeded.items()]:
        yield (
            f"A device's measured mean transmit power exceeds the limit ({'; '.join(listed)}). "
            "Truncated inversion keeps the limit only on average over the fading, and an attacker's boost ignores it."
        )


def format_data_notes(runs: NamedRuns) -> Iterator[str]:
    """Yield notes on runs that used different data, or were not scored on the test set."""
    names_by_fingerprint = defaultdict(list)
    for name, run in runs:
        if DATA in run.fingerprints:
            names_by_fingerprint[run.fingerprints[DATA]].append(name)
    if len(names_by_fingerprint) > 1:
        yield f"The runs' data differ: {'; '.join(map(join_names, names_by_fingerprint.values()))}."
    if validated := [name for name, run in runs if run.config.get("validation")]:
        yield f"{join_names(validated)}: scored on a validation split, and not on the test set."


def join_names(names: Collection[str]) -> str:
    """Join the distinct `names` with commas, and abbreviate a long list."""
    distinct = list(dict.fromkeys(names))
    omitted_count = len(distinct) - _MAX_LISTED_NAMES
    return ", ".join(distinct[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
