"""Composition of the configs of a run or a sweep from Hydra overrides."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import RangeSweep
from hydra.errors import ConfigCompositionException
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from floa_flower.experiment.config import checks
from floa_flower.experiment.config.options import LINK_KEYS, register_option, register_options
from floa_flower.experiment.config.overrides import drop_overrides, get_key, get_keys, quote_overrides
from floa_flower.experiment.config.values import NETWORK_GROUPS, Config, get_short_name
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.radio import MagnitudeScaledSigns
from floa_flower.radio.link import NOISE_KEYS, POWER_KEYS

DEFAULT_DEVICES = 10
_MAX_JOB_COUNT = 100_000
_CONFIGURABLE = ("scheme", "encoder", "power_rule", "fading", *NETWORK_GROUPS)  # Their parameters become keys.
_IMPORTABLE = (
    *_CONFIGURABLE,
    *("model", "dataset", "strategy", "optimizer", "transform", "partition", "loss", "metrics", "algorithm"),
)


@dataclass(frozen=True)
class Job:
    """One run. `swept` maps each swept key to this run's value, as written in the overrides."""

    config: Config
    overrides: list[str]
    swept: dict[str, Any]

    def with_settings(self, **settings: Any) -> Job:
        """Return a copy in which `settings` replace top-level keys of the config."""
        return Job(self.config | settings, self.overrides, self.swept)


def get_config_directory() -> Path:
    """Return the config tree, which is inside an installed package, and beside it in a checkout or an app bundle."""
    package = Path(__file__).resolve().parents[2]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def compose_config(overrides: Sequence[str]) -> Config:
    """Compose the config of a single run. Raise RunError if `overrides` describe a sweep."""
    first, *others = compose_jobs(quote_overrides(overrides))
    if others:
        raise RunError(f"{next(iter(first.swept))} has several values; run a sweep with floa -m or sweep()")
    return first.config


def compose_jobs(overrides: Sequence[str]) -> list[Job]:
    """Compose a job for each combination of values. An override is dropped from the jobs in which it has no effect."""
    jobs: dict[tuple[str, ...], Job] = {}
    unused_by_job = []
    with wrap_errors("config"), _isolate_hydra():
        choices = _expand_overrides(quote_overrides(overrides, is_sweep=True))
        for combination in product(*choices):
            config, unused = _compose([override for override, _ in combination])
            unused_by_job.append(unused)
            pairs = zip(combination, choices, strict=True)
            swept = {get_key(override): value for (override, value), options in pairs if len(options) > 1}
            effective = drop_overrides([override for override, _ in combination], unused)
            if unused:
                config, swept = _compose(effective)[0], {key: swept[key] for key in swept if key not in unused}
            jobs.setdefault(tuple(effective), Job(config, effective, swept))
        for key, message in unused_by_job[0].items():
            if all(key in unused for unused in unused_by_job):
                raise ValueError(message)
        for key in next(iter(jobs.values())).swept:
            section, _, name = key.partition(".")
            if section == "link" and all(name in get_overridden_link_keys(job.config) for job in jobs.values()):
                raise ValueError(f"sweeping {key} has no effect: a scheme.* setting replaces it; remove one of them")
    return list(jobs.values())


def compose_unchecked(overrides: Sequence[str]) -> Config:
    """Compose the config of a single run, and accept overrides that have no effect."""
    with wrap_errors("config"), _isolate_hydra():
        return _compose(quote_overrides(overrides))[0]


def register_imports(overrides: Sequence[str]) -> None:
    """Register each dotted path, as in `scheme=my_module.my_recipe`, as an option of its group."""
    register_options()
    for override in overrides:
        if (group := get_key(override)) in _IMPORTABLE:
            for path in override.partition("=")[2].split(","):
                if re.fullmatch(r"\w+(\.\w+)+", path) and not path.endswith(".yaml"):
                    with wrap_errors(group):
                        register_option(group, path, path, get_object(path) if group in _CONFIGURABLE else None)


def resolve_config(composed: DictConfig, overrides: Sequence[str]) -> Config:
    """Convert `composed` to plain values, and validate all that does not depend on the data."""
    with wrap_errors("config"):
        config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        checks.require_known_keys(config, str(OmegaConf.to_container(composed)))
        checks.validate_values(config)
        checks.require_feasible_run(config)
        _resolve_link_settings(config, get_keys(overrides))
        if config["encoder"] and "zeros" in config["scheme"] and OmegaConf.is_interpolation(composed.scheme, "zeros"):
            config["scheme"]["zeros"] = MagnitudeScaledSigns.zeros  # ${zeros} then configures `encoder` only.
    return config


@contextmanager
def _isolate_hydra() -> Iterator[None]:
    """Initialize Hydra for the block, and restore the caller's Hydra instance afterwards."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(get_config_directory())):
            yield
    finally:
        GlobalHydra.instance().hydra = outer


def _expand_overrides(overrides: list[str]) -> list[list[tuple[str, Any]]]:
    """Return, for each override, its individual values as (override, value) pairs."""
    register_imports(overrides)
    parsed = OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(overrides)
    # The length of a range is computed, since enumerating a long one takes seconds.
    ranges = [value for override in parsed if isinstance(value := override.value(), RangeSweep) and value.step]
    lengths = [(float(sweep.stop or 0) - float(sweep.start or 0)) / float(sweep.step) for sweep in ranges]
    _require_job_count(math.prod(max(length, 1) for length in lengths))
    choices: list[list[tuple[str, Any]]] = []
    for text, override in zip(overrides, parsed, strict=True):
        if not override.is_sweep_override():
            choices.append([(text, None)])
            continue
        if not override.is_discrete_sweep():
            raise ValueError(f"{text} is a continuous range; list its values, or use floa-tune --search")
        texts = [f"{override.get_key_element()}={element}" for element in override.sweep_string_iterator()]
        if not texts:
            raise ValueError(f"{text} has no values")
        values = [getattr(value, "text", value) for value in override.sweep_iterator()]
        choices.append(list(zip(texts, values, strict=True)))
    _require_job_count(math.prod(map(len, choices)))
    return choices


def _require_job_count(job_count: float) -> None:
    if job_count > _MAX_JOB_COUNT:
        raise ValueError(f"a sweep may have {_MAX_JOB_COUNT} runs at most, got {job_count:.0f}; sweep fewer values")


def _compose(overrides: list[str]) -> tuple[Config, dict[str, str]]:
    """Return the config, and an error message for each overridden key that has no effect in it."""
    register_imports(overrides)
    try:
        config = resolve_config(compose("config", overrides), overrides)
    except ConfigCompositionException as error:
        if not (match := re.match(r"Could not override '([\w.]+)'\.\s+To append", str(error))):
            raise
        key, group = match[1], match[1].partition(".")[0]
        config, unused = _compose(drop_overrides(overrides, [key]))
        key_error = checks.build_unknown_key_error(key, config)
        if isinstance(config.get(group), dict) and "given" in config[group]:
            return config, unused | {key: f"{key} has no effect: {checks.OBJECT_REMEDY}"}
        if group == "scheme":
            return config, unused | {key: f"for {get_short_name(config['scheme']['_target_'])}, {key_error}"}
        if isinstance(config.get(group), dict) and "_target_" in config[group]:
            return config, unused | {key: f"{key_error} To pass it to the target, write +{key}="}
        if group in NETWORK_GROUPS:
            return config, unused | {key: f"{key} has no effect: {group} is not set; choose one with {group}="}
        raise key_error from None
    return config, checks.find_unused_overrides(config, get_keys(overrides))


def _resolve_link_settings(config: Config, overridden_keys: Collection[str]) -> None:
    """Apply the precedence of link settings: overrides, then the link's file, then the experiment's conventions."""
    link, esn0_db = config["link"], config["esn0_db"]
    has_override, has_link_override = "esn0_db" in overridden_keys, "link.esn0_db" in overridden_keys
    if has_override and has_link_override:
        raise ValueError(f"set the noise once, not both esn0_db={esn0_db} and link.esn0_db={link['esn0_db']}")
    if has_override or (not has_link_override and all(link[key] is None for key in NOISE_KEYS)):
        link["esn0_db"] = esn0_db
    explicit_keys = {name for key in overridden_keys if link.get(name := key.removeprefix("link.")) is not None}
    link.update(dict.fromkeys(_find_alternative_keys(explicit_keys) - explicit_keys))
    for key, value in config["conventions"].items():
        if key in link and (link[key] is None or f"conventions.{key}" in overridden_keys):
            link[key] = value


def get_overridden_link_keys(config: Config) -> set[str]:
    """Return the link's keys that a `scheme.KEY` setting replaces."""
    scheme_keys = {key for key in LINK_KEYS if config["scheme"].get(key) is not None}
    return _find_alternative_keys(scheme_keys) | scheme_keys


def _find_alternative_keys(link_keys: set[str]) -> set[str]:
    """Return all link keys that specify the same quantity, power or noise, as one of `link_keys`."""
    keys = {key for group in (POWER_KEYS, NOISE_KEYS) if link_keys.intersection(group) for key in group}
    return keys | ({"noise_figure_db"} if "noise_dbm_per_hz" in keys - link_keys else set())
