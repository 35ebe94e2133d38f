"""The search space of a scheme: its keys and their ranges."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from floa_flower.experiment.config.compose import Job
from floa_flower.experiment.config.overrides import get_key
from floa_flower.experiment.config.scheme import build_scheme
from floa_flower.experiment.config.values import Config, flatten, get_short_name
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.runtime.device_count import resolve_devices
from floa_flower.radio import IdealUplink
from floa_flower.radio.encoders.sketch import compute_default_ratio

type Space = dict[str, BaseDistribution]
POWER_KEY = "scheme.power_dbm"
_POWER_KEYS = {POWER_KEY, "scheme.power_mw", "link.power_mw", "link.power_dbm"}
_SNR_KEYS = ("link.snr_db", "scheme.snr_db", "link.edge_snr_db", "scheme.edge_snr_db")
_POWER_RANGE_DB, _BOUNDARY_FRACTION, _MIN_RATIO = 80, 0.04, 1.5
_BOUNDED_AT_1 = ("levels", "ratio", "density", "rank")
# Ranges are matched by parameter name, so they also apply to a user's recipe.
_DEFAULT_RANGES: Space = {
    "step": FloatDistribution(3e-5, 3e-2, log=True),
    "cutoff": FloatDistribution(0.005, 1.5, log=True),
    "ratio": FloatDistribution(_MIN_RATIO, 3000, log=True),
    "density": FloatDistribution(0.02, 1, log=True),
    "levels": IntDistribution(1, 1023, log=True),
    "rank": IntDistribution(1, 32, log=True),
    "divide_by": CategoricalDistribution(["all", "transmitters"]),
    "entries_per_symbol": CategoricalDistribution([1, 2]),
}


def parse_ranges(ranges: Sequence[str]) -> Space:
    """Parse KEY=LOW:HIGH or KEY=A,B. A positive range that spans at least a decade is log-uniform."""
    space: Space = {}
    for text in ranges:
        key, _, values = text.partition("=")
        with wrap_errors(f"--search {text}: expected KEY=LOW:HIGH or KEY=A,B"):
            if ":" in values:
                low, high = map(_parse_value, values.split(":"))
                is_integer = isinstance(low, int) and isinstance(high, int)
                space[key] = (IntDistribution if is_integer else FloatDistribution)(low, high, log=0 < 10 * low <= high)
            elif "," in values:
                space[key] = CategoricalDistribution(list(map(_parse_value, values.split(","))))
            else:
                raise ValueError("got one value; to fix a value, give it as an override")
    return space


def build_space(job: Job, cost: str | None, ranges: Space) -> tuple[Space, dict[str, Any], list[str]]:
    """Return the search space, the first trial's values, and the overrides that all trials share."""
    settings, overridden_keys = flatten(job.config), set(map(get_key, job.overrides))
    scheme = build_scheme(resolve_devices(job.config))
    # An explicit power rule or encoder replaces the scheme's, whose parameters then have no effect.
    unused = {"scheme.cutoff"} if job.config["power_rule"] else set()
    unused |= {"scheme.ratio", "scheme.density", "scheme.levels", "scheme.rank"} if job.config["encoder"] else set()
    keys = (f"{group}.{name}" for group in ("scheme", "encoder", "power_rule") for name in _DEFAULT_RANGES)
    space = {key: _DEFAULT_RANGES[get_short_name(key)] for key in keys if key in settings and key not in unused}
    for key in space:
        if get_short_name(key) == "ratio" and settings[key]:  # Trials far above the configured ratio would be wasted.
            space[key] = FloatDistribution(_MIN_RATIO, 30 * max(settings[key], 1), log=True)
    if "scheme.step" not in space:  # The step of a majority vote is independent of the learning rate.
        key = "optimizer.lr" if "optimizer.lr" in settings else "training.learning_rate"
        space[key] = FloatDistribution(settings[key] / 30, settings[key] * 10, log=True)
    # A lower power saves only energy, so for other objectives the power stays at the limit.
    is_energy = cost in ("energy_j", "total_energy_j")
    if is_energy and not isinstance(scheme.uplink, IdealUplink) and "given" not in job.config["scheme"]:
        if (esn0_db := scheme.link.esn0_db) is not None:
            raise RunError(f"joules have no minimum: with {esn0_db=} the noise follows the power; set link.snr_db")
        if "scheme.power_mw" not in overridden_keys and not ranges.keys() & _POWER_KEYS:
            settings[POWER_KEY] = limit = 10 * math.log10(scheme.link.power_mw)
            space[POWER_KEY] = FloatDistribution(limit - _POWER_RANGE_DB, limit)
    space = {key: distribution for key, distribution in space.items() if key not in overridden_keys}
    space |= {key: _match_setting_type(ranges[key], key, settings[key]) for key in ranges if key in settings}

    overrides = job.overrides
    has_relative_noise = scheme.link.esn0_db is None and any(settings.get(key) is not None for key in _SNR_KEYS)
    if space.keys() & _POWER_KEYS and has_relative_noise:  # Fix the noise, which would otherwise fall with the power.
        overrides = [override for override in overrides if get_key(override) not in _SNR_KEYS]
        overrides.append(f"scheme.noise_mw={scheme.link.noise_mw!r}")
    initial_values = {key: settings[key] for key in space if _contains_value(space[key], settings[key])}
    if cost and "scheme.entries_per_symbol" in initial_values:
        initial_values["scheme.entries_per_symbol"] = 2
    return space, initial_values, overrides


def get_default_ratios(space: Space, config: Config, entry_count: int) -> dict[str, float]:
    """Return initial values for the ratios that `config` derives from the model's size, clipped to their range."""
    return {
        key: min(max(compute_default_ratio(entry_count), bounds.low), bounds.high)
        for key, bounds in space.items()
        if get_short_name(key) == "ratio" and flatten(config)[key] is None and isinstance(bounds, FloatDistribution)
    }


def format_overrides(values: Mapping[str, Any]) -> list[str]:
    """Format a trial's values as overrides. Trials run with these four digits, so a printed command is exact."""
    texts = {key: f"{value:.4g}" if isinstance(value, float) else value for key, value in values.items()}
    if isinstance(values.get(POWER_KEY), float):
        texts[POWER_KEY] = f"{math.floor(values[POWER_KEY] * 100 + 1e-9) / 100:g}"  # Never above the limit.
    return [f"{key}={'null' if text is None else text}" for key, text in texts.items()]


def find_boundary_keys(space: Space, values: Mapping[str, Any]) -> list[str]:
    """Return the keys whose value is near an end of its range, unless that end cannot be extended."""
    keys = []
    for key, bounds in space.items():
        if isinstance(bounds, FloatDistribution | IntDistribution) and bounds.low < bounds.high:
            low, value, high = map(math.log if bounds.log else float, (bounds.low, values[key], bounds.high))
            fraction = (value - low) / (high - low)
            end = bounds.low if fraction < 0.5 else bounds.high
            is_limit = (key == POWER_KEY and end == bounds.high) or (get_short_name(key) in _BOUNDED_AT_1 and end == 1)
            if min(fraction, 1 - fraction) < _BOUNDARY_FRACTION and not is_limit:
                keys.append(key)
    return keys


def _match_setting_type(distribution: BaseDistribution, key: str, value: Any) -> BaseDistribution:
    """Convert a range with integer bounds, such as 1:10, to floats unless the setting `key` is a count."""
    is_count = isinstance(value, int) or key in ("devices", "devices_per_round", "training.batch_size")
    if isinstance(distribution, IntDistribution) and (not is_count or key.endswith(("_db", "_dbm"))):
        return FloatDistribution(distribution.low, distribution.high, log=distribution.log)
    return distribution


def _contains_value(distribution: Any, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    return isinstance(value, int | float) and distribution.low <= value <= distribution.high


def _parse_value(text: str) -> Any:
    try:
        return int(text) if text.strip("+- ").isdigit() else float(text)
    except ValueError:
        return yaml.safe_load(text)
