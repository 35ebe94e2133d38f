"""The `floa-report` command."""

import argparse
from pathlib import Path

from floa_flower.cli.options import add_style, collect_options


def main() -> None:
    """Parse the arguments, call `report` and print its table and notes."""
    parser = argparse.ArgumentParser("floa-report", description="Plots and tables from runs, sweeps or recorded apps.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN_DIR", help="searched for runs at any depth")
    parser.add_argument("-o", "--output", type=Path, help="default: a new report directory in the first RUN_DIR")
    parser.add_argument("--x", metavar="KEY", help="a swept key or any column to plot against (each swept key)")
    parser.add_argument("--y", metavar="METRIC", help="the final metric to plot, such as nmse or symbols_to_target")
    parser.add_argument("--target", type=float, help="the accuracy, or R2, whose cost is reported (0.9)")
    parser.add_argument("--hold", type=int, help="consecutive evaluations that must reach the target (1)")
    parser.add_argument("--last", type=int, help="final scores average this many rounds (10)")
    parser.add_argument("--metric", action="append", metavar="NAME=COLUMN", help="accuracy=top1 or accuracy=acc/100")
    parser.add_argument("--label", action="append", metavar="OLD=NEW", help="the text for a scheme, key or column")
    parser.add_argument("--where", action="append", metavar="KEY=A,B", help="select runs, such as scheme=paa,baa")
    parser.add_argument("--panels", metavar="KEY", help="the key with a panel for each value, or none (automatic)")
    add_style(parser)
    options = collect_options(parser.parse_args())

    from floa_flower.experiment.analysis.report import NOTES_FILE, PIVOT_STEM, report

    directory = report(*options.pop("folders"), **options)
    notes = (directory / NOTES_FILE).read_text(encoding="utf-8")
    # An output directory may contain a pivot.md that this report did not write.
    stem = PIVOT_STEM if notes.startswith(f"{PIVOT_STEM}.md") else "table"
    print((directory / f"{stem}.md").read_text(encoding="utf-8"), notes, sep="\n", end="")
    print(f"Report: {directory}")
