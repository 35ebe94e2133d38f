"""Many runs as one DataFrame, with the settings that distinguish them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any
from zlib import crc32

import pandas as pd

from floa_flower import schemes
from floa_flower.experiment.analysis.naming import Assignments, assign_metrics, get_display_names
from floa_flower.experiment.analysis.selection import Conditions, select_indices
from floa_flower.experiment.config.options import COMPONENT_GROUPS, FREE_GROUPS, INHERITED, LINK_KEYS
from floa_flower.experiment.config.values import LABEL_KEY, PINNED, flatten, get_short_name
from floa_flower.experiment.errors import RunError
from floa_flower.experiment.storage.checkpoint import INITIAL_WEIGHTS
from floa_flower.experiment.storage.format2 import CHECKSUMS
from floa_flower.experiment.storage.results import Results, find_result_directories, read_results
from floa_flower.results.files import METRICS_FILE
from floa_flower.validation import format_suggestion

# These do not change a result, or repeat other keys.
_IGNORED_KEYS = (
    *("seed", "output_dir", "resume", "workers", "round_timeout_s", "esn0_db", "zeros", "shards_per_device"),
    *("conventions", "channel.fading", "channel.path_loss", "label", PINNED, "backend", "cohort_memory_mb"),
)
LOSS_SETTING = "loss_function"  # The column of the `loss` group, since `loss` is a metric.
NO_VALUE = "none"
_CONVENTION = "conventions.divide_by"  # An experiment's value counts as the default.
_LABELLED_SECTIONS = ("train_config", "run_config")  # An app's label replaces these.
_APP_SECTIONS = (*_LABELLED_SECTIONS, "strategy", "settings", "model")
_MAX_SECTION_KEYS, _MAX_VALUE_LENGTH = 3, 40


def read_runs(*folders: str | Path, metric: Assignments = (), where: Conditions = ()) -> pd.DataFrame:
    """Read stored runs.

    Args:
        *folders: Directories that are searched for runs at any depth.
        metric: The columns that contain an app's scores, as for `report`.
        where: The runs to read, as for `report`.

    Returns:
        A row for each round of each run. The first columns identify the run: `config`, a label that runs share if
        they differ only in their seed; `scheme` and each other setting that differs among the runs; `seed`; `status`;
        and `folder`, the run's directory. The other columns are those of metrics.csv.

    Raises:
        RunError: If a directory contains no run, no run has completed a round, a result file is damaged, or `metric`
            or `where` is invalid.
    """
    return build_rows(select_runs(assign_metrics(find_runs(folders), metric), where))


def find_runs(directories: Iterable[str | Path]) -> list[Results]:
    """Read every run that has completed a round. Numbered directories are sorted numerically."""
    paths: list[Path] = []
    for directory in map(Path, directories):
        if not (matches := find_result_directories(directory.expanduser())):
            raise RunError(f"there is no {METRICS_FILE} in or under {directory}; give the output_dir of a run or sweep")
        paths += sorted(matches, key=lambda path: [part.zfill(20) if part.isdigit() else part for part in path.parts])
    if runs := [run for run in map(read_results, dict.fromkeys(paths)) if len(run.metrics)]:
        return runs
    raise RunError("none of these runs has completed a round; wait for them, or resume them")


def select_runs(runs: Sequence[Results], where: Conditions) -> list[Results]:
    """Return the runs that meet `where`. The key `scheme` matches an app's label as well as its scheme."""
    all_settings = []
    for run in runs:
        settings: dict[str, Any] = {key: run.config[key] for key in ("seed", "label", "backend") if key in run.config}
        settings |= _flatten_settings(run) | {"status": run.status}
        del settings[_CONVENTION]
        settings |= {key: ("free", NO_VALUE) for key in FREE_GROUPS if settings.get(key) == NO_VALUE}
        all_settings.append(settings | {"scheme": (get_run_name(run), settings["scheme"])})
    return [runs[index] for index in select_indices(all_settings, where)]


def get_run_name(run: Results) -> str:
    """Return an app's label, or else the name of the run's scheme."""
    return _get_app_label(run) or _flatten_settings(run)["scheme"]


def build_rows(runs: Sequence[Results], labels: Assignments = ()) -> pd.DataFrame:
    """Return the rows of `read_runs`. `labels` renames schemes and apps' labels."""
    all_settings = list(map(_flatten_settings, runs))
    sources = [(_get_app_label(run), settings["scheme"]) for run, settings in zip(runs, all_settings, strict=True)]
    names, keys, tables = get_display_names(sources, labels), _select_keys(runs, all_settings), []
    versions: dict[str, list[tuple[list, dict]]] = defaultdict(list)
    for run, settings, source in zip(runs, all_settings, sources, strict=True):
        values = {key: settings.get(key) for key in keys} | {"scheme": names[source]}
        # One config can refer to different data or code at different times, and two configs can have the same text.
        identity = [source, *(None if value == NO_VALUE else value for value in values.values())]
        if version := _register_version(versions[format_label(values)], identity, _select_fingerprints(run)):
            values["version"] = version + 1
        run_columns = {"config": format_label(values), **values}
        run_columns |= {"seed": run.config["seed"], "status": run.status, "folder": str(run.path)}
        metrics = run.metrics.rename(columns={name: f"metric_{name}" for name in run_columns})
        tables.append(pd.concat([pd.DataFrame([run_columns] * len(metrics)), metrics], axis=1))
    rows = pd.concat(tables, ignore_index=True)
    if "version" in rows:
        rows.insert(rows.columns.get_loc("seed"), "version", rows.pop("version"))
    return rows


def get_varied_keys(rows: pd.DataFrame) -> list[str]:
    """Return the keys of the settings that distinguish the runs, starting with `scheme`."""
    return list(rows.columns[1 : list(rows.columns).index("seed")])


def list_swept_keys(rows: pd.DataFrame) -> list[str]:
    """Return the keys that have several values among the runs of one scheme or app's label."""
    return [key for key in get_varied_keys(rows)[1:] if rows.groupby("scheme")[key].nunique().max() > 1]


def list_values(rows: pd.DataFrame, key: str) -> list[Any]:
    """Return the distinct values of `key`, in the order of `sort_by_keys`."""
    return list(sort_by_keys(rows.drop_duplicates(key), [key])[key].dropna())


def find_key(rows: pd.DataFrame, name: str, option: str = "x") -> str:
    """Return the swept key that equals `name`, or else the only one with the same last component."""
    keys = get_varied_keys(rows)
    matches = [name] if name in keys else [key for key in keys if get_short_name(key) == get_short_name(name)]
    if len(matches) != 1:
        suggestion = format_suggestion(name, keys)
        raise RunError(f"{option}={name} was not swept: these runs differ in {', '.join(keys)}{suggestion}")
    return matches[0]


def format_label(values: Mapping[str, Any]) -> str:
    """Format settings as "paa, cutoff=0.1". A setting that does not apply is None or NaN, and is omitted."""
    leaves = [get_short_name(key) for key in values]
    return ", ".join(
        format_value(value) if key == "scheme" else f"{leaf if leaves.count(leaf) == 1 else key}={format_value(value)}"
        for (key, value), leaf in zip(values.items(), leaves, strict=True)
        if not pd.isna(value) and (value != NO_VALUE or key == "scheme")
    )


def format_value(value: Any) -> str:
    """Format a setting's value, with at most 12 significant digits for a float."""
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def sort_by_keys(table: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Sort `table` by `keys`: numbers in ascending order, then strings in order of first appearance."""

    def compute_ranks(column: pd.Series) -> pd.Series:
        values = list(column.dropna().unique())
        numbers = sorted(value for value in values if not isinstance(value, str))
        strings = [value for value in values if isinstance(value, str)]
        return column.map({value: rank for rank, value in enumerate(numbers + strings)}).astype(float)

    return table.sort_values(list(keys), key=compute_ranks, kind="stable", na_position="first")


def _get_app_label(run: Results) -> str | None:
    return run.config.get("label") or None


def _select_fingerprints(run: Results) -> dict[str, Any]:
    """Return the fingerprints that do not depend on the seed. Those of source text hold across Python versions."""
    fingerprints = {**run.fingerprints.get(CHECKSUMS, {}), **run.fingerprints}
    return {
        subject: value["source"] or value["bytecode"] if isinstance(value, dict) else value
        for subject, value in fingerprints.items()
        if subject not in (CHECKSUMS, INITIAL_WEIGHTS, "the start of the model's weights")
    }


def _register_version(versions: list[tuple[list, dict]], identity: list, fingerprints: dict) -> int:
    """Return the run's index in `versions`, and append it if it is new. An absent fingerprint matches any."""
    for index, (known_identity, known) in enumerate(versions):
        if identity == known_identity and all(known.get(key, value) == value for key, value in fingerprints.items()):
            known.update(fingerprints)
            return index
    versions.append((identity, fingerprints))
    return len(versions) - 1


def _flatten_settings(run: Results) -> dict[str, Any]:
    """Return the run's settings by dotted key, with each component's name under the key of its group."""
    settings: dict[str, Any] = {}
    flat = flatten(run.config)
    ignored_keys = _IGNORED_KEYS + (_LABELLED_SECTIONS if run.config.get("label") else ())
    for key, value in flat.items():
        owner, _, leaf = key.rpartition(".")
        is_implied = leaf == LABEL_KEY or (key == "schedule.rounds" and value == run.config["rounds"])
        if is_implied or any(key == ignored or key.startswith(f"{ignored}.") for ignored in ignored_keys):
            continue
        if leaf == "_target_" or key == "link.name":
            name = str(value) if run.is_app else get_short_name(str(value))
            settings[owner] = flat.get(f"{owner}.{LABEL_KEY}") or name
        elif value is not None and run.is_app and key.partition(".")[0] in _APP_SECTIONS:
            settings[key] = _format_app_value(value)
        elif value is not None:
            settings[key] = value if isinstance(value, int | float | str) else str(value)
        elif get_short_name(key) not in LINK_KEYS:
            settings[key] = "full" if key == "training.batch_size" else NO_VALUE
    if "loss" in settings:
        settings[LOSS_SETTING] = settings.pop("loss")
    return settings | {_CONVENTION: flat.get(_CONVENTION)}


def _format_app_value(value: Any) -> int | float | str:
    """Return a short value that differs wherever `value` does."""
    if isinstance(value, int | float) and not pd.isna(value):
        return value
    text = repr(value) if value == NO_VALUE else str(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH // 2]}...{crc32(text.encode()):08x}"


def _select_keys(runs: Sequence[Results], settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys that differ among the runs of one label, or among the runs without a label."""
    by_label = defaultdict(list)
    for run, run_settings in zip(runs, settings, strict=True):
        by_label[_get_app_label(run)].append(run_settings)
    keys = list(dict.fromkeys(key for group in by_label.values() for key in _find_varied_keys(group)))
    return _drop_redundant_keys(keys, settings) if all(run.is_app for run in runs) else keys


def _drop_redundant_keys(keys: Sequence[str], settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Shorten apps' config text: drop copies of a key, and a section's surplus keys that distinguish no more runs."""
    columns: dict[str, list] = {}
    for key in keys:
        section, column = key.partition(".")[0], [run_settings.get(key) for run_settings in settings]
        if section in _APP_SECTIONS:
            is_copy = column in (kept for name, kept in columns.items() if get_short_name(name) == get_short_name(key))
            siblings = [kept for name, kept in columns.items() if name.partition(".")[0] == section]
            before, after = (len(set(zip(*group, strict=True))) for group in (siblings, [*siblings, column]))
            if is_copy or (len(siblings) >= _MAX_SECTION_KEYS and before == after):
                continue
        columns[key] = column
    return list(columns)


def _find_varied_keys(all_settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys that differ among runs with the same component. Different defaults of two schemes are ignored."""
    varied = ["scheme"]
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        group, owner = key.partition(".")[0], key.rpartition(".")[0]
        is_link_key = group == "scheme" and get_short_name(key) in LINK_KEYS
        values_by_component = defaultdict(set)
        for settings in all_settings:
            component = (settings.get(group), settings.get(owner)) if owner else None
            values_by_component[settings["scheme"] == "ideal" if is_link_key else component].add(settings.get(key))
        is_swept = any(len(values) > 1 for values in values_by_component.values())
        is_shared = len({settings.get(key) for settings in all_settings}) == 1
        if is_swept or (not is_shared and any(_is_overridden(settings, key) for settings in all_settings)):
            varied.append(key)
    return [key for key in dict.fromkeys(varied) if key != _CONVENTION]


def _is_overridden(settings: Mapping[str, Any], key: str) -> bool:
    """Return True if `key` is a parameter of a built-in recipe, and differs from its default."""
    name = key.removeprefix("scheme.")
    is_recipe_key = name != key and name not in (*INHERITED, *COMPONENT_GROUPS)
    if not (is_recipe_key and key in settings and settings["scheme"] in schemes.__all__):
        return False
    parameter = signature(getattr(schemes, settings["scheme"])).parameters.get(name)
    return parameter is not None and settings[key] not in (parameter.default, NO_VALUE, settings.get(_CONVENTION))
