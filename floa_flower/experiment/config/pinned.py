"""Settings that a stored run keeps although their defaults have changed since it was written."""

from collections.abc import Iterable
from copy import deepcopy

from floa_flower.experiment.config.overrides import get_keys
from floa_flower.experiment.config.values import PINNED, Config, flatten


def inherit_pinned(config: Config, stored: Config, overrides: Iterable[str]) -> Config:
    """Give `config` the pinned settings of `stored`, so that the command that started a run also resumes it.

    Args:
        config: A config composed under the current defaults.
        stored: The config of an earlier run. One of the current format pins nothing.
        overrides: The user's overrides, whose keys keep their values.

    Returns:
        The config, copied if it changes.
    """
    if PINNED not in stored:
        return config
    config, values = deepcopy(config) | {PINNED: stored[PINNED]}, flatten(stored)
    for key in set(stored[PINNED]) - get_keys(overrides):
        set_value(config, key, values.get(key))
    return config


def format_pinned_overrides(config: Config) -> list[str]:
    """Return the overrides that give a new run the pinned settings of `config`."""
    values = flatten(config)
    keys = [key for key in config.get(PINNED, ()) if values.get(key) is not None and not key.startswith("channel.fad")]
    return [f"{'++' * key.startswith('scheme.')}{key}={values[key]}" for key in keys]


def set_value(config: Config, key: str, value: object) -> None:
    """Set a dotted `key`, unless `config` has no section for it. None only replaces an existing value."""
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(config := config.get(section), dict):  # type: ignore[assignment]
            return
    if value is not None or name in config:
        config[name] = value
