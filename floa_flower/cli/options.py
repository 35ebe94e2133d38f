"""Command-line options that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from floa_flower.experiment.config.overrides import quote_text
from floa_flower.experiment.errors import RunError


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    """Add the --config-dir option."""
    parser.add_argument("--config-dir", "-cd", type=Path, help="a directory with more options for the Hydra groups")


def append_config_dir(overrides: list[str], arguments: argparse.Namespace) -> list[str]:
    """Return `overrides` with --config-dir, if it was given, as Hydra's search path."""
    if arguments.config_dir is None:
        return overrides
    if not arguments.config_dir.is_dir():
        raise RunError(f"--config-dir must be an existing directory, got {arguments.config_dir}")
    url = quote_text(f"file://{arguments.config_dir.resolve()}")  # Hydra does not interpolate the search path.
    return [*overrides, f"hydra.searchpath=[{url}]"]


def add_style(parser: argparse.ArgumentParser) -> None:
    """Add the --style option."""
    parser.add_argument("--style", choices=("screen", "ieee"), default="screen", help="ieee fits one printed column")


def collect_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options that the user set. The Python API supplies the defaults of the others."""
    return {name: value for name, value in vars(arguments).items() if value is not None and name != "config_dir"}
