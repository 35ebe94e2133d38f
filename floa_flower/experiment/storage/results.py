"""Reads one result directory of any released format, written by `floa` or by `OverTheAir(output_dir=)`."""

import csv
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from floa_flower.experiment.config.options import LINK_KEYS
from floa_flower.experiment.config.scheme import build_scheme
from floa_flower.experiment.config.values import Config, flatten
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.storage import checkpoint, format1, format2
from floa_flower.experiment.targets import find_held_index
from floa_flower.results import files
from floa_flower.results.files import DIVERGED, FAILED, FINISHED, METADATA_FILE, METRICS_FILE, OPEN, RUNNING
from floa_flower.validation import require_choice, require_count, require_instance

type NamedRuns = Sequence[tuple[str, Results]]
UNFINISHED = "unfinished"
_ACCURACY_COLUMNS, _LOSS_COLUMNS = ("accuracy", "acc", "eval_accuracy", "eval_acc"), ("loss", "eval_loss")
_REQUIRED_COLUMNS = ("round", "energy_j", "airtime_s")
_REMEDY = "restore the file from a backup, or repeat the run in a new output_dir"


@dataclass(frozen=True, eq=False)
class Results:
    """One run's stored results.

    Attributes:
        path: The run's directory.
        config: The run's config, migrated to the current format.
        conditions: The result of `Scheme.conditions`, or {} if it is unknown.
        fingerprints: Checksums of the data, gains and code that the config refers to.
        status: finished, unfinished, diverged, or failed (no device was ever received).
        metrics: A row for each round.
        is_app: True for the results of `OverTheAir(output_dir=)`.
        max_device_power_mw: The highest of the devices' mean transmit powers, if it was recorded.
        stop_hold: The config's `hold` if the run ended by `stop_at_accuracy`, and otherwise None.
    """

    path: Path
    config: Config
    conditions: dict[str, Any]
    fingerprints: dict[str, Any]
    status: str
    metrics: pd.DataFrame
    is_app: bool = False
    max_device_power_mw: float | None = None
    stop_hold: int | None = None


def find_result_directories(root: Path) -> set[Path]:
    """Return the absolute paths of the runs in or under `root`, including those whose metrics.csv is missing."""
    paths = [
        *root.rglob(METRICS_FILE),
        *(path for path in root.rglob(checkpoint.FILE_NAME) if path.with_name("config.yaml").exists()),
        *filter(_is_metadata_file, root.rglob(METADATA_FILE)),
    ]
    return {path.parent.resolve() for path in paths}


def read_results(path: Path) -> Results:
    """Read the run in the directory `path`. Raise RunError if its files are damaged."""
    if not (path / METADATA_FILE).exists():
        return _read_format1(path)
    metadata = _read_metadata(path / METADATA_FILE)
    status = {RUNNING: UNFINISHED, OPEN: FINISHED}.get(metadata["status"], metadata["status"])
    conditions, metrics = metadata["conditions"], _read_metrics(path, metadata["status"], metadata.get("round_count"))
    if is_app := "config" in metadata:
        link = {key: value for key, value in conditions.items() if key in (*LINK_KEYS, "channel")}
        config = metadata["config"] | {"link": link}
        metrics = _add_standard_columns(metrics)
    else:
        config = _read_config(path)
        if status == FINISHED and not _is_complete(config, metrics):
            raise RunError(f"{path / METRICS_FILE} has {len(metrics)} of {config['rounds']} rounds; {_REMEDY}")
    power_mw, stop_hold = metadata.get("max_device_power_mw"), _get_stop_hold(config, status, metrics)
    fingerprints = metadata.get("fingerprints", {})
    if metadata["format"] == 2:
        fingerprints = format2.migrate_checksums(metadata.get("checksums", {}))
        conditions = format2.migrate_conditions(conditions)
        metrics = metrics.assign(symbols=format2.migrate_symbols(metrics, conditions)) if len(metrics) else metrics
        config = config if is_app else format2.migrate_config(config)
    return Results(path, config, conditions, fingerprints, status, metrics, is_app, power_mw, stop_hold)


def read_table(path: Path, may_be_truncated: bool = False) -> pd.DataFrame:
    """Read a CSV file of numbers. With `may_be_truncated`, ignore a last line that has no line ending."""
    with wrap_errors(str(path)):
        text = path.read_text(encoding="utf-8-sig")
        text = text[: text.rfind("\n") + 1] if may_be_truncated else text
        if len({len(cells) for cells in csv.reader(io.StringIO(text.strip())) if cells}) > 1:
            raise ValueError("its rows differ in their number of columns")
        # Read as text and converted below, since pandas' float parser may round the last bit.
        table = pd.read_csv(io.StringIO(text), index_col=False, dtype=object, skipinitialspace=True)
        table = table.rename(columns=lambda name: name.strip().removeprefix("'")).dropna(how="all")
        if len(table.columns) < 2 and len(table):
            raise ValueError("expected a comma-separated header, got one column")
        return table.astype(float).reset_index(drop=True)


def _is_metadata_file(path: Path) -> bool:
    """Return True if floa wrote `path`. Other programs also write files named run.json."""
    with suppress(OSError, ValueError):
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        return isinstance(content, dict) and {"format", "status", "conditions"} <= content.keys()
    return False


def _read_metadata(path: Path) -> dict[str, Any]:
    with wrap_errors(f"{path} is damaged; {_REMEDY}"):
        metadata = json.loads(path.read_text(encoding="utf-8-sig"))
        require_instance("its content", metadata, dict)
        require_count("format", metadata.get("format"), at_least=2)
        if metadata["format"] > files.FORMAT_VERSION:
            raise RunError(f"{path} has the results format {metadata['format']}: upgrade floa-flower to read it")
        require_choice("status", metadata.get("status"), (RUNNING, OPEN, FINISHED, DIVERGED, FAILED))
        require_instance("conditions", metadata.get("conditions"), dict)
        for key in ("checksums", "fingerprints"):
            require_instance(key, metadata.get(key, {}), dict)
        if metadata.get("round_count") is not None:
            require_count("round_count", metadata["round_count"], at_least=0)
        if metadata.get("max_device_power_mw") is not None:
            metadata["max_device_power_mw"] = float(metadata["max_device_power_mw"])
        if "config" in metadata:
            require_instance("config", metadata["config"], dict)
            if not {"seed", "scheme._target_"} <= flatten(metadata["config"]).keys():
                raise ValueError("config requires seed and scheme._target_")
        return metadata


def _add_standard_columns(metrics: pd.DataFrame) -> pd.DataFrame:
    """Copy an app's accuracy and loss from the first column that has a standard name."""
    accuracy = next((metrics[name] for name in _ACCURACY_COLUMNS if name in metrics), None)
    if accuracy is not None and accuracy.dropna().between(0, 1).all():
        metrics = metrics.assign(accuracy=accuracy)
    loss = next((metrics[name] for name in _LOSS_COLUMNS if name in metrics), None)
    return metrics if loss is None else metrics.assign(loss=loss)


def _is_complete(config: Config, metrics: pd.DataFrame) -> bool:
    return len(metrics) >= config["rounds"] or _get_stop_hold(config, FINISHED, metrics) is not None


def _get_stop_hold(config: Config, status: str, metrics: pd.DataFrame) -> int | None:
    """Return the config's `hold` if the run ended by `stop_at_accuracy`, and otherwise None."""
    if status != FINISHED or config.get("stop_at_accuracy") is None or "accuracy" not in metrics:
        return None
    final_scores = metrics["accuracy"].dropna().tail(config["hold"]).tolist()
    return None if find_held_index(final_scores, config["stop_at_accuracy"], config["hold"]) is None else config["hold"]


def _read_metrics(path: Path, status: str, round_count: int | None, is_format1: bool = False) -> pd.DataFrame:
    """Return the rows of metrics.csv, or the checkpoint's if the file is damaged. `status` is that of run.json."""
    is_open, saved = status in (RUNNING, OPEN), pd.DataFrame()
    with suppress(RunError):  # A report needs no checkpoint while metrics.csv is intact.
        saved = pd.DataFrame(checkpoint.Checkpoint.load(path, with_arrays=False).rows, dtype=float)
    try:
        metrics = _parse_metrics(path / METRICS_FILE, is_open)
    except RunError as error:
        if saved.empty:
            raise RunError(f"{error}; {_REMEDY}") from error
        metrics = saved
    if is_format1 and "channel_mse" not in metrics:
        metrics = pd.DataFrame(format1.migrate_row(metrics))
    # While a run is in progress, its checkpoint lags behind metrics.csv.
    compared = metrics.head(len(saved)) if is_open or len(metrics) == round_count else metrics
    if len(saved) and not _contains_rows(compared, saved):
        metrics = saved
    if not is_open and round_count is not None and len(metrics) != round_count:
        raise RunError(f"{path / METRICS_FILE} has {len(metrics)} of {round_count} rounds; {_REMEDY}")
    if status == FINISHED and round_count is None and metrics.empty:
        raise RunError(f"{path / METRICS_FILE} has no rows, but the run finished; {_REMEDY}")
    return metrics.astype({"round": int}) if len(metrics) else metrics


def _parse_metrics(path: Path, is_open: bool) -> pd.DataFrame:
    if is_open and not path.exists():
        return pd.DataFrame()
    metrics = read_table(path, may_be_truncated=is_open)
    if not is_open and not path.read_bytes().endswith((b"\n", b"\r")):
        raise RunError(f"{path} is truncated: its last row has no line ending")
    if len(metrics):
        if missing := [column for column in _REQUIRED_COLUMNS if column not in metrics]:
            raise RunError(f"{path} needs a comma-separated header with {', '.join(missing)}")
        if metrics["round"].isna().any() or not (metrics["round"].diff().iloc[1:] == 1).all():
            raise RunError(f"{path} must have one row for each round, in order")
    return metrics


def _contains_rows(metrics: pd.DataFrame, saved: pd.DataFrame) -> bool:
    """Return True if both have the same rows. `metrics` may have more columns."""
    return len(metrics) == len(saved) and np.array_equal(metrics.reindex(columns=saved.columns), saved, equal_nan=True)


def _read_config(path: Path) -> Config:
    with wrap_errors(str(path / "config.yaml")):
        config = yaml.safe_load((path / "config.yaml").read_text(encoding="utf-8-sig"))
        if not isinstance(config, dict) or not {"seed", "scheme", "rounds", "stop_at_accuracy"} <= config.keys():
            raise ValueError("expected a run's config, with the keys seed, scheme, rounds and stop_at_accuracy")
        return config


def _read_format1(path: Path) -> Results:
    config = _read_config(path)
    with wrap_errors(str(path / "config.yaml")):
        config = format2.migrate_config(config if "link" in config else format1.migrate_config(config))
    metrics = _read_metrics(path, FINISHED if (path / "roc.csv").exists() else RUNNING, None, is_format1=True)
    rows = metrics.to_dict("records")
    status = FINISHED if _is_complete(config, metrics) else UNFINISHED
    if (rows and not rows[-1].get("loss", 0) < 1e9) or (status == UNFINISHED and _has_diverged(path)):
        status = DIVERGED
    conditions = {}
    # A report imports no module that a config names, and needs no gain file.
    radio = flatten({key: config[key] for key in ("scheme", "channel", "power_rule", "encoder")})
    if all(value.startswith("floa_flower.") for key, value in radio.items() if key.endswith("_target_")):
        with suppress(RunError):
            conditions = build_scheme(config).conditions()
    return Results(path, config, conditions, {}, status, metrics, stop_hold=_get_stop_hold(config, status, metrics))


def _has_diverged(path: Path) -> bool:
    return (path / checkpoint.FILE_NAME).exists() and checkpoint.Checkpoint.load(path, with_arrays=False).diverged
