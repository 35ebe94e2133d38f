"""The `floa-tune` command."""

import argparse

from floa_flower.cli.options import add_config_dir, add_style, append_config_dir, collect_options


def main() -> None:
    """Parse the arguments, call `tune` and print the leaderboard."""
    parser = argparse.ArgumentParser("floa-tune", description="Tune schemes with equal budgets, and rank them.")
    parser.add_argument("overrides", nargs="*", help="as for floa -m, such as scheme=paa,baa; these are not searched")
    objective = parser.add_mutually_exclusive_group()
    objective.add_argument(
        "--minimize",
        choices=("symbols", "seconds", "joules", "latency", "total_energy"),
        help="the cost of reaching --target; latency and total_energy count the whole round, and the others the uplink",
    )
    objective.add_argument("--maximize", choices=("accuracy",), help="the final accuracy, or R2 (the default)")
    parser.add_argument("--target", type=float, help="the accuracy, or R2, to reach (0.9)")
    parser.add_argument("--hold", type=int, help="consecutive evaluations that must reach it (5)")
    parser.add_argument("--trials", type=int, help="trials for each scheme (20)")
    parser.add_argument("--seeds", type=int, help="new seeds for evaluating each best trial (3)")
    parser.add_argument("--search", action="append", metavar="KEY=LOW:HIGH", help="a range to search; or KEY=A,B")
    parser.add_argument("--label", action="append", metavar="OLD=NEW", help="the text for a scheme or a column")
    parser.add_argument("-o", "--output-dir", help="default: a new directory in tuning/. Repeat it to resume")
    add_style(parser)
    add_config_dir(parser)
    arguments = parser.parse_intermixed_args()
    options = collect_options(arguments)
    options.pop("maximize", None)

    from floa_flower.experiment.tuning import tune

    leaderboard = tune(*append_config_dir(options.pop("overrides"), arguments), **options)
    print(leaderboard.attrs["text"], end="")
