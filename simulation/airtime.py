"""Symbols to a target accuracy at 10 dB, side information counted: `sketched` against the published schemes."""

import math
from collections.abc import Sequence

import pandas as pd

from floa_flower.experiment.analysis.outcomes import SummaryOptions, compute_outcomes
from simulation.study import Settings, Study, main

# All schemes use one cutoff, since a low one helps each of them at this SNR.
LINK = {"link.snr_db": 10, "link.free_side_information": "false", "scheme.cutoff": 0.1}
_POWER_LIMITED_BAA = {"scheme": "baa", "scheme.keep_limit": "true"}
SEEDS = (1, 2, 3)
FULL_SIZE = ("baa", "paa", "iaa", "obda")
_STEP_FACTOR, _MAX_STEP_COUNT = 1.5, 8


def run_mnist(study: Study) -> None:
    initial_steps = {"baa": 0.5, "paa": 0.5, "iaa": 0.5, "obda": 1e-3, "a_dsgd": 0.5, "sketched": 0.2}
    _compare_schemes(study, "mnist", {"experiment": "moaa_mnist"}, 0.9, initial_steps, max_rounds=150)


def run_untuned(study: Study) -> None:
    """Run all rounds of `sketched` at ratio 100 and step 0.2, and of BAA at its tuned step."""
    paper = LINK | {"experiment": "moaa_mnist"}
    sketched = paper | {"scheme": "sketched", "scheme.ratio": 100, "training.learning_rate": 0.2}
    runs = [
        *(sketched | {"seed": seed} for seed in study.select(*SEEDS)),
        paper | _POWER_LIMITED_BAA | {"seed": SEEDS[0]},
    ]
    study.save_summary("untuned", study.run(runs), 0.9, last=20)


def run_higher_ratio(study: Study) -> None:
    """Run `sketched` at four times its default ratio, with its step tuned as in `run_mnist`."""
    workload = {"experiment": "moaa_mnist", "scheme.ratio": 400}
    _compare_schemes(study, "higher_ratio", workload, 0.9, {"sketched": 0.2}, max_rounds=200)


def run_fashion(study: Study) -> None:
    """Compare on Fashion-MNIST. No scheme approaches 0.9, so the target is 0.7."""
    initial_steps = {"baa": 0.2, "paa": 0.3, "iaa": 0.3, "obda": 1e-3, "a_dsgd": 0.3, "sketched": 0.09}
    _compare_schemes(
        study, "fashion", {"experiment": "moaa_mnist", "dataset": "fashion_mnist"}, 0.7, initial_steps, max_rounds=100
    )


def run_cnn(study: Study) -> None:
    """Compare with the model and training of the misaligned paper."""
    initial_steps = {"baa": 0.1, "paa": 0.1, "iaa": 0.1, "obda": 0.02, "a_dsgd": 0.1, "sketched": 0.03}
    _compare_schemes(study, "cnn", {"experiment": "misaligned_mnist"}, 0.9, initial_steps, max_rounds=20)


def _compare_schemes(
    study: Study, name: str, workload: Settings, target: float, initial_steps: dict[str, float], max_rounds: int
) -> None:
    """Search each scheme's step size on seed 0, and evaluate the best one on new seeds.

    All FULL_SIZE schemes cost the same in each round, so one is stopped at twice the rounds of the best so far.
    """
    trials, results, min_rounds = [], [], math.inf
    for scheme in study.select(*initial_steps):
        shared = {**workload, **LINK, "scheme": scheme, "stop_at_accuracy": target}
        shared |= _POWER_LIMITED_BAA if scheme == "baa" else {}
        key = "scheme.step" if scheme == "obda" else "training.learning_rate"
        limit = min(max_rounds, 2 * min_rounds if scheme in FULL_SIZE else math.inf)
        scores = _search_step(study, shared, key, initial_steps[scheme], target, int(limit))
        trials += [{"scheme": scheme, "step": step, "rounds_or_shortfall": score} for step, score in scores.items()]
        step = min(scores, key=scores.__getitem__)
        result = {"scheme": scheme, "step": step, "round_limit": limit}
        if scores[step] <= limit:
            runs = _run_to_target(study, [shared | {key: step, "rounds": max_rounds}], target, SEEDS)
            symbols, rounds = runs["symbols_to_target"], runs["rounds_to_target"]
            result |= {
                "runs_at_target": symbols.count(),
                "rounds": rounds.mean(),
                "fewest_rounds": rounds.min(),
                "most_rounds": rounds.max(),
                "symbols": symbols.mean(),
            }
            min_rounds = min(min_rounds, scores[step]) if scheme in FULL_SIZE else min_rounds
        results.append(result)
    study.save_table(f"{name}_steps", trials)
    study.save_table(name, results)


def _search_step(
    study: Study, settings: Settings, key: str, initial_step: float, target: float, limit: int
) -> dict[float, float]:
    """Try steps on a geometric grid until the best has a worse neighbour on each side.

    Returns:
        Each step's rounds to `target`, or `limit` + 1 minus its accuracy if it did not reach `target`.
    """
    scores: dict[int, float] = {}

    def get_step(index: int) -> float:
        return float(f"{initial_step * _STEP_FACTOR**index:.2g}")

    pending = [0, 1]
    while pending and len(scores) < _MAX_STEP_COUNT:
        rounds = math.floor(min([limit, *scores.values()]))  # A run that needs more rounds cannot be the best.
        runs = _run_to_target(
            study, [{**settings, key: get_step(index), "rounds": rounds} for index in pending], target
        )
        for index, (_, run) in zip(pending, runs.iterrows(), strict=True):
            scores[index] = run["rounds_to_target"] if run["rounds_to_target"] > 0 else limit + 1 - run["accuracy"]
        best = min(scores, key=scores.__getitem__)
        pending = [index for index in (best - 1, best + 1) if index not in scores]
    return {get_step(index): scores[index] for index in sorted(scores)}


def _run_to_target(study: Study, variants: list[Settings], target: float, seeds: Sequence[int] = (0,)) -> pd.DataFrame:
    return compute_outcomes(study.run(variants, seeds), SummaryOptions(target, last=5))


if __name__ == "__main__":
    main("airtime", [run_mnist, run_untuned, run_higher_ratio, run_fashion, run_cnn])
