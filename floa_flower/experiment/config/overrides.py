"""Parsing and quoting of overrides before Hydra reads them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from floa_flower.experiment.config.values import Config, escape_text, escape_values, unescape_text
from floa_flower.experiment.errors import RunError, wrap_errors

_PATH_SUFFIXES = (".path", ".root")


def get_key(override: str) -> str:
    """Return the key of an override, without a `+` or `~` prefix."""
    return override.partition("=")[0].lstrip("+~")


def get_keys(overrides: Iterable[str]) -> set[str]:
    """Return the keys that `overrides` set."""
    return set(map(get_key, overrides))


def drop_overrides(overrides: Iterable[str], keys: Iterable[str]) -> list[str]:
    """Return the `overrides` that set none of `keys`."""
    dropped = set(keys)
    return [override for override in overrides if get_key(override) not in dropped]


def find_override_value(overrides: Sequence[str], key: str) -> str | None:
    """Return the last value of `key` as text, or None if it is absent or null. Interpolations stay unresolved."""
    matches = [override for override in quote_overrides(overrides) if get_key(override) == key]
    if not matches or (text := matches[-1].partition("=")[2]) == "null":
        return None
    value = _parse_value(text)
    return unescape_text(value.text) if isinstance(value, QuotedString) else text


def resolve_output_directory(overrides: Sequence[str], configs: Sequence[Config]) -> Path | None:
    """Return the absolute path that `output_dir` names, or None if it is not set.

    Args:
        overrides: Hydra overrides.
        configs: the configs of the jobs that share the directory, against which interpolations are resolved.

    Raises:
        RunError: if an interpolation is invalid, or differs between `configs`.
    """
    if not (text := find_override_value(overrides, "output_dir")):
        return None
    override = [override for override in quote_overrides(overrides) if get_key(override) == "output_dir"][-1]
    if override != format_text_override(override.partition("=")[0], text):
        with wrap_errors(f"output_dir={text}"):
            root, names = OmegaConf.create(), set()  # One root, so that ${now:...} is evaluated once.
            for config in configs or [{}]:
                root.merge_with(escape_values(config) | {"output_dir": _parse_value(override.partition("=")[2]).text})
                names.add(str(root.output_dir))
        if len(names) > 1:
            raise RunError(f"output_dir={text} depends on a swept key, but the runs share one output directory")
        text = names.pop()
    return Path(text).expanduser().resolve()


def format_text_override(key: str, value: object) -> str:
    """Return an override that sets `key` to exactly `str(value)`, with no interpolation."""
    return f"{key}={quote_text(escape_text(str(value)))}"


def quote_text(text: str) -> str:
    """Return `text` as a quoted string of Hydra's override grammar. Interpolations in it stay active."""
    return QuotedString(text, Quote.single).with_quotes()


def quote_overrides(overrides: Sequence[str], *, is_sweep: bool = False) -> list[str]:
    """Quote paths, and any other value that Hydra's grammar would reject. In a sweep, commas separate the values."""
    return [_quote_override(override, is_sweep) for override in overrides]


def _quote_override(override: str, is_sweep: bool) -> str:
    if not isinstance(override, str) or ("=" not in override and not override.startswith("~")):
        raise RunError(f"expected key=value, got {override!r}")
    prefixed_key, _, text = override.partition("=")
    key = get_key(override)
    if not text or text == "null":
        return override
    if key in ("output_dir", "resume") or key.endswith(_PATH_SUFFIXES):
        return f"{prefixed_key}={_quote_path(prefixed_key, text, is_sweep and key.endswith(_PATH_SUFFIXES))}"
    if text.startswith(("'", '"', "[", "{")):
        return override
    if key == "fading.axes":
        return format_text_override(prefixed_key, text)
    if not text.isascii() and _parse_value(text) is None:
        return f"{prefixed_key}={','.join(map(quote_text, text.split(',')))}"
    return override


def _quote_path(prefixed_key: str, text: str, is_sweep: bool) -> str:
    """Quote a path. A value that is already quoted keeps Hydra's semantics, which makes quoting idempotent."""
    value = _parse_value(text)
    if isinstance(value, QuotedString):
        return text
    if get_key(prefixed_key) == "output_dir":
        return quote_text(text)
    if prefixed_key.startswith("+") and isinstance(value, list | dict):  # A parameter of the user's code.
        return text
    if not is_sweep:
        return quote_text(escape_text(text))
    if isinstance(value, ChoiceSweep) and (
        not value.simple_form or any(isinstance(choice, QuotedString) for choice in value.list)
    ):
        return text
    return ",".join(path if _is_plain(path) else quote_text(escape_text(path)) for path in text.split(","))


def _is_plain(text: str) -> bool:
    return text == "null" or (bool(re.fullmatch(r"[\w./-]+", text, re.ASCII)) and _parse_value(text) == text)


def _parse_value(text: str) -> Any:
    """Parse the value of an override, or return None if Hydra's grammar rejects it."""
    try:
        # `value()` would discard whether a string was quoted.
        return OverridesParser.create().parse_override(f"key={text}")._value
    except HydraException:
        return None
