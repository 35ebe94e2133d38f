"""The aggregation error of schemes as a function of any setting, without training."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import threadpool_limits

from floa_flower.experiment import api
from floa_flower.experiment.analysis import charts, figures, tables
from floa_flower.experiment.analysis.comparability import format_link_notes, format_power_notes
from floa_flower.experiment.analysis.comparison import Comparison, list_label_names
from floa_flower.experiment.analysis.labels import Labels
from floa_flower.experiment.analysis.naming import Assignments, parse_labels
from floa_flower.experiment.analysis.outcomes import COSTS, POWER_COLUMN, SummaryOptions, compute_ci95_half_width
from floa_flower.experiment.analysis.pivot import build_pivot_table
from floa_flower.experiment.analysis.runs import format_label, sort_by_keys
from floa_flower.experiment.config import object_registry
from floa_flower.experiment.config.compose import DEFAULT_DEVICES, Job, compose_jobs
from floa_flower.experiment.config.overrides import get_key, resolve_output_directory
from floa_flower.experiment.config.scheme import build_scheme
from floa_flower.experiment.config.values import get_label
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.runtime.runner import create_progress_bar
from floa_flower.experiment.storage.run_directory import create_timestamped_directory
from floa_flower.radio import Scheme
from floa_flower.radio.randomness import create_generator
from floa_flower.results.files import require_no_results
from floa_flower.validation import require_choice, require_count, require_number

_ERRORS = ("nmse", "mse", "predicted_mse", "channel_mse")
_METRICS = (*_ERRORS, *COSTS, "received_snr_db", "active_devices")
_RADIO_GROUPS = (
    *("scheme", "link", "channel", "fading", "path_loss", "power_rule", "encoder", "conventions", "esn0_db", "zeros"),
    *("devices", "seed", "experiment", "output_dir", "hydra"),
)
_MAX_SYNTHETIC_ENTRIES = 2**30
_DEFAULT_ENTRY_COUNT = 10_000
_MAX_TRIAL_COUNT = _MAX_DEVICE_COUNT = 1_000_000
type UpdateSource = Callable[[int, int], NDArray]  # Maps a device count and a seed to (devices, entries) updates.


def error_curves(
    *overrides: str,
    trials: int = 100,
    entries: int | None = None,
    correlation: float | None = None,
    updates: ArrayLike | str | Path | None = None,
    x: str | None = None,
    y: str = "nmse",
    style: str = "screen",
    label: Assignments = (),
    panels: str | None = None,
    output_dir: str | Path | None = None,
    progress: bool = True,
    **objects: Any,
) -> pd.DataFrame:
    """Measure the aggregation error at each point of a sweep, and write a table and figures, as `floa-error` does.

    Each trial is one round with a separate seed and empty memory. All points use the same seeds.

    Args:
        *overrides: As for `sweep`, but only the settings of the radio, `devices` and `seed`.
        trials: The number of trials for each point, at least 2.
        entries: The length of a synthetic update, whose entries are standard normal. By default 10,000.
        correlation: The correlation between two devices' synthetic updates, in [0, 1]. By default 0.
        updates: Real updates in place of synthetic ones: a (devices, entries) array, a .npy or .npz file of one, or a
            run's directory, whose devices then train once from its last model.
        x: The swept key or the metric to plot against. By default each swept key.
        y: The metric to plot.
        style: "screen" or "ieee".
        label: The text for schemes, keys, their values and columns in figures and LaTeX tables, as for `report`.
        panels: The swept key that gets a panel and a column of the pivoted table for each value, or "none".
        output_dir: By default a new directory in errors/.
        progress: Whether to show a progress bar.
        **objects: As for `sweep`.

    Returns:
        A row for each point, with each metric's mean, and the half-widths of the 95% intervals as `nmse_ci95` and
        `mse_ci95`. `attrs["text"]` is the text that `floa-error` prints. `plot_results` draws this table.

    Raises:
        RunError: If an argument is invalid, or a file in `output_dir` would be overwritten.
    """
    with api.open_study(overrides, output_dir, objects) as all_overrides:
        with wrap_errors("options"):
            require_count("trials", trials, at_least=2, at_most=_MAX_TRIAL_COUNT)
            require_choice("y", y, _METRICS)
            require_choice("style", style, figures.STYLES)
            for override in all_overrides:
                if get_key(override).partition(".")[0] not in _RADIO_GROUPS:
                    raise RunError(f"{override} has no effect, since error curves do not train; remove it")
            if updates is not None and (entries, correlation) != (None, None):
                raise RunError(f"{entries=} and {correlation=} apply only to synthetic updates; omit them or updates")
        jobs = compose_jobs([override for override in all_overrides if get_key(override) != "output_dir"])
        keys = ["scheme", *dict.fromkeys(key for job in jobs for key in job.swept if key not in ("scheme", "seed"))]
        points = [_describe_point(job, keys) for job in jobs]
        planned_rows = pd.DataFrame(points).assign(**dict.fromkeys((*_METRICS, POWER_COLUMN), math.nan))
        labels = Labels(parse_labels(label, list_label_names(planned_rows)))
        plan = Comparison(planned_rows, labels, SummaryOptions())
        plotted_keys = [charts.resolve_x(plan, x, y)] if x else keys[1:] or ["scheme"]
        pivot_key = charts.resolve_panel_key(plan, panels)
        stems = figures.build_file_stems(f"{y}_by_{key}" for key in plotted_keys)
        directory = resolve_output_directory(all_overrides, [job.config for job in jobs])
        source, weights, available_count = _create_source(updates, entries, correlation)
        configs = [job.config | {"rounds": 1} for job in jobs]
        with wrap_errors("options"):
            if directory:
                file_names = [*tables.list_files("table"), *figures.list_files(*stems)]
                file_names += tables.list_files("pivot") if pivot_key else []
                require_no_results(directory, file_names if weights is None else [*file_names, "updates.npz"])
            for config in configs:
                config["devices"] = config["devices"] or available_count or DEFAULT_DEVICES
                _validate_size(config["devices"], entries, available_count)
        schemes = [build_scheme(config) for config in configs]
        rows, conditions, powers = [], [], []
        with create_progress_bar(len(jobs), "point", progress) as bar, threadpool_limits(1, "blas"):
            for point, config, scheme in zip(points, configs, schemes, strict=True):
                with wrap_errors(point["config"]):
                    trial_rows, power_mw = _run_trials(scheme, config, source, weights, trials)
                rows += [point | row | {POWER_COLUMN: power_mw} for row in trial_rows]
                conditions.append((point["scheme"], scheme.conditions()))
                powers.append((point["config"], power_mw, scheme.conditions()))
                bar.update()

    trials_table = sort_by_keys(pd.DataFrame(rows), keys)
    table = _summarize_trials(trials_table, keys)
    directory = directory or create_timestamped_directory("errors")
    with wrap_errors(f"cannot write to {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
        tables.save_table(table.drop(columns="config"), directory, "table", labels)
        if pivot_key:
            pivot = build_pivot_table(trials_table, pivot_key, y, labels, {})
            tables.save_table(pivot, directory, "pivot", labels, is_pivoted=True)
        if available_count and weights is not None:
            np.savez(directory / "updates.npz", updates=source(available_count, 0), weights=weights)
    comparison = Comparison(trials_table, labels, plan.options)
    for key, stem in zip(plotted_keys, stems, strict=True):
        figures.save_figure(charts.build_chart(comparison, charts.Chart(y, key), panels, style), directory / stem)
    notes = [*format_link_notes(conditions), *format_power_notes(powers), f"Results: {directory}\n"]
    table.attrs["text"] = "\n".join([tables.format_markdown(table.drop(columns="config")), *notes])
    return table


def _summarize_trials(trials_table: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    grouped = trials_table.groupby(["config", *keys], sort=False, dropna=False)
    intervals = grouped[["nmse", "mse"]].agg(compute_ci95_half_width).add_suffix("_ci95")
    table = grouped[list(_METRICS)].mean().join(intervals).join(grouped[POWER_COLUMN].max()).reset_index()
    return table[["config", *keys, "nmse", "nmse_ci95", "mse", "mse_ci95", *_METRICS[2:], POWER_COLUMN]]


def _describe_point(job: Job, keys: Sequence[str]) -> dict[str, Any]:
    """Return the columns that identify `job`, in the order that `read_runs` uses."""
    labelled = object_registry.label_swept_values(job.swept, job.config)
    swept = {key: value if isinstance(value, int | float | str) else str(value) for key, value in labelled.items()}
    values = {key: swept.get(key) for key in keys} | {"scheme": get_label(job.config["scheme"])}
    return {"config": format_label(values), **values, "seed": job.config["seed"]}


def _run_trials(
    scheme: Scheme, config: dict, source: UpdateSource, weights: NDArray | None, trials: int
) -> tuple[list[dict[str, float]], float]:
    """Return a row for each trial, and the highest of the devices' mean transmit powers in mW."""
    devices, rows, round = config["devices"], [], 0
    total_power_mw = np.zeros(devices)
    for seed in map(int, create_generator(config["seed"], "trials").integers(2**62, size=trials)):
        try:
            scheme.require_size(rounds=(round := round + 1))
        except ValueError:  # The replayed gains are exhausted, so restart them.
            round = 1
        result = scheme.aggregate(source(devices, seed), None if weights is None else weights[:devices], seed, round)
        rows.append(result.to_row())
        total_power_mw += result.device_power_mw
    return rows, float(total_power_mw.max() / trials)


def _validate_size(devices: int, entries: int | None, available_count: int | None) -> None:
    """Check the size of one trial. `available_count` is the number of real updates, or None for synthetic ones."""
    require_count("devices", devices, at_most=_MAX_DEVICE_COUNT)
    if available_count is None:
        require_count("devices x entries", devices * (entries or _DEFAULT_ENTRY_COUNT), at_most=_MAX_SYNTHETIC_ENTRIES)
    elif devices > available_count:
        raise ValueError(f"devices={devices} exceeds the {available_count} rows of updates; lower devices")


def _create_source(
    updates: Any, entries: int | None, correlation: float | None
) -> tuple[UpdateSource, NDArray | None, int | None]:
    """Return the source of updates, the (devices,) weights or None, and the number of real updates or None."""
    if updates is None:
        with wrap_errors("options"):
            require_count("entries", entries := _DEFAULT_ENTRY_COUNT if entries is None else entries)
            require_number("correlation", correlation := correlation or 0.0, at_least=0, at_most=1)
        return partial(_draw_updates, entries, correlation), None, None
    is_path = isinstance(updates, str | Path)
    with wrap_errors(f"updates={updates}" if is_path else "updates"):
        array, weights = _read_updates(Path(updates).expanduser()) if is_path else (np.asarray(updates), None)
        if array.ndim != 2:
            raise ValueError(f"expected the shape (devices, entries), got {array.shape}")
    return lambda devices, _: array[:devices], weights, len(array)


def _draw_updates(entries: int, correlation: float, devices: int, seed: int) -> NDArray:
    draws = create_generator(seed, "updates").standard_normal((devices + 1, entries), np.float32)
    return math.sqrt(1 - correlation) * draws[1:] + math.sqrt(correlation) * draws[0] if correlation else draws[1:]


def _read_updates(path: Path) -> tuple[NDArray, NDArray | None]:
    if path.is_dir():
        from floa_flower.experiment.runtime.updates import compute_next_updates

        return compute_next_updates(path)
    if path.suffix.lower() != ".npz":
        return np.lib.format.open_memmap(path, mode="r"), None
    with np.load(path) as file:
        if "updates" not in file and len(file) != 1:
            raise ValueError(f"expected an array named updates, found {list(file)}")
        return file["updates" if "updates" in file else next(iter(file))], file.get("weights")
