"""Figure 1 of the MOAA paper, with the rotated scheme beside the paper's four."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from floa_flower.experiment.analysis import plots
from floa_flower.experiment.analysis.figures import Panel
from floa_flower.radio.link import Link
from simulation.study import Study, build_accuracy_panel, main

PAPER = {"experiment": "moaa_mnist"}
SCHEMES = ("paa", "iaa", "baa", "obda", "rotated")
SEEDS, LAST = (0, 1, 2), 20


def run_comparison(study: Study) -> None:
    """Run all schemes at the paper's settings, and OBDA also at the paper's single step size."""
    rows = _run_schemes(study)
    study.save_summary("comparison", rows, 0.9, LAST)
    study.save_summary("printed_obda", study.run([PAPER | {"scheme": "obda", "scheme.step": 0.5}]), 0.9, LAST)
    study.save_figure("comparison", _build_learning_panels(rows), columns=2)


def run_robustness(study: Study) -> None:
    """All of figure 1: the comparison, and the sweeps of cutoff and noise at one seed."""
    by_cutoff = _run_sweep(study, "scheme.cutoff", (0.1, 0.3, 0.5, 0.7, 0.9))
    # With the noise unset, the first point reuses the comparison's run.
    by_noise = _run_sweep(study, "link.noise_mw", ("null", 1e-3, 1e-2, 0.1, 1.0)).fillna(
        {"link.noise_mw": Link.noise_mw}
    )
    rows = _run_schemes(study)
    by_round = partial(plots.plot_by_round, rows=rows)
    figure: dict[str, Panel] = {
        "(a)": partial(by_round, metric="accuracy"),
        "(b)": partial(by_round, metric="energy_j"),
        "(c)": build_accuracy_panel(by_cutoff, "scheme.cutoff", LAST),
        "(d)": partial(by_round, metric="train_loss"),
        "(e)": partial(plots.plot_by_cost, rows=rows, metric="accuracy", cost="energy_j"),
        "(f)": build_accuracy_panel(by_noise, "link.noise_mw", LAST),
    }
    study.save_figure("figure1", figure, columns=3)


def run_fashion(study: Study) -> None:
    """The comparison on Fashion-MNIST, without tuning. No scheme approaches 0.9, so the target is 0.7."""
    rows = _run_schemes(study, dataset="fashion_mnist", rounds=150)
    study.save_summary("fashion", rows, 0.7, LAST)
    study.save_figure("fashion", _build_learning_panels(rows), columns=2)


def _run_schemes(study: Study, **settings: object) -> pd.DataFrame:
    return study.run([PAPER | {"scheme": name} | settings for name in SCHEMES], SEEDS)


def _run_sweep(study: Study, key: str, values: Sequence[object]) -> pd.DataFrame:
    points = values[: 2 if study.quick else None]
    rows = study.run([PAPER | {"scheme": name, key: value} for name in SCHEMES[:4] for value in points])
    study.save_summary(key.partition(".")[2], rows, 0.9, LAST)
    return rows


def _build_learning_panels(rows: pd.DataFrame) -> dict[str, Panel]:
    return {
        "By round": partial(plots.plot_by_round, rows=rows, metric="accuracy"),
        "By energy": partial(plots.plot_by_cost, rows=rows, metric="accuracy", cost="energy_j"),
    }


if __name__ == "__main__":
    main("moaa", [run_comparison, run_fashion, run_robustness])
