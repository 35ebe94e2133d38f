"""The `floa-error` command."""

import argparse

from floa_flower.cli.options import add_config_dir, add_style, append_config_dir, collect_options


def main() -> None:
    """Parse the arguments, call `error_curves` and print its table."""
    parser = argparse.ArgumentParser("floa-error", description="Measure aggregation errors without training.")
    parser.add_argument("overrides", nargs="*", help="as for floa -m, such as scheme=paa,baa link.snr_db=-10,0,10")
    parser.add_argument("--trials", type=int, help="simulated rounds for each point (100)")
    parser.add_argument("--entries", type=int, help="length of a synthetic update (10000)")
    parser.add_argument("--correlation", type=float, help="correlation between two devices' synthetic updates (0)")
    parser.add_argument("--updates", help="real updates: a run directory, or a .npy or .npz of (devices, entries)")
    parser.add_argument("--x", metavar="KEY", help="a swept key or a metric to plot against (each swept key)")
    parser.add_argument("--y", metavar="METRIC", help="the metric to plot (nmse)")
    parser.add_argument("--label", action="append", metavar="OLD=NEW", help="the text for a scheme, key or column")
    parser.add_argument("--panels", metavar="KEY", help="the key with a panel for each value, or none (automatic)")
    parser.add_argument("-o", "--output-dir", help="default: a new directory in errors/")
    add_style(parser)
    add_config_dir(parser)
    arguments = parser.parse_intermixed_args()
    options = collect_options(arguments)

    from floa_flower.experiment.curves import error_curves

    table = error_curves(*append_config_dir(options.pop("overrides"), arguments), **options)
    print(table.attrs["text"], end="")
