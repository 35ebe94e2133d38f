"""How choices that the MOAA paper does not specify affect PAA's energy saving, and the oscillation of accuracy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pandas as pd
import torch
from torch import nn

from floa_flower.experiment.analysis.outcomes import SummaryOptions, compute_outcomes
from floa_flower.experiment.data import datasets
from floa_flower.experiment.data.samples import Data, Samples
from floa_flower.experiment.training import models
from simulation.moaa import PAPER, SEEDS
from simulation.study import Study, main

TARGET = 0.9
_MODULE = "simulation.moaa_choices"
CHOICES: dict[str, dict] = {
    "As shipped": {},
    "Pixels in [0, 1]": {"dataset._target_": f"{_MODULE}.load_unit_range_mnist"},
    "Pixels in [-1, 1]": {"dataset._target_": f"{_MODULE}.load_centred_mnist"},
    "Glorot initialization": {"model._target_": f"{_MODULE}.build_glorot_mlp"},
    "He initialization": {"model._target_": f"{_MODULE}.build_he_mlp"},
    "I.i.d. split": {"partition": "iid"},
}
ABLATIONS: dict[str, dict] = {
    "As shipped": {"scheme": "paa"},
    "MO signs, no channel": {"scheme": "ideal", "encoder": "mo"},
    "Unbiased signs": {"scheme": "rotated"},
    "Step 0.1": {"scheme": "paa", "training.learning_rate": 0.1},
}
# Criteria for reaching the target: the window of a moving average, and the consecutive scores that must reach it.
CRITERIA = {"first touch": (1, 1), "mean of 10": (10, 1), "held for 5": (1, 5)}


def run_readings(study: Study) -> None:
    """Compare PAA's energy to the target with IAA's, under each of the CRITERIA."""
    study.save_table("readings", _compute_savings(study.run(_build_paa_and_iaa({}), SEEDS)))


def run_choices(study: Study) -> None:
    """Repeat that comparison under each of the CHOICES, and measure the oscillation of accuracy."""
    runs = study.run_cases({name: _build_paa_and_iaa(CHOICES[name]) for name in study.select(*CHOICES)}, SEEDS)
    study.save_table(
        "savings", [{"choice": name} | row for name, rows in runs.items() for row in _compute_savings(rows)]
    )
    study.save_table(
        "swings", [{"choice": name} | row for name, rows in runs.items() for row in _compute_oscillations(rows)]
    )


def run_swing(study: Study) -> None:
    """Remove one possible cause of the oscillation at a time: the channel, the quantizer's bias, and the large step."""
    runs = study.run_cases({name: [PAPER | ABLATIONS[name]] for name in study.select(*ABLATIONS)}, SEEDS)
    study.save_table(
        "swing", [{"case": name} | row for name, rows in runs.items() for row in _compute_oscillations(rows)]
    )


def _build_paa_and_iaa(choice: dict) -> list[dict]:
    return [PAPER | {"scheme": name} | choice for name in ("paa", "iaa")]


def _compute_savings(rows: pd.DataFrame) -> Iterator[dict]:
    """Yield a row for each criterion. A saving is over the seeds on which both schemes reached the target."""
    for name, (window, hold) in CRITERIA.items():
        smoothed = rows.groupby("folder")["accuracy"].rolling(window).mean().droplevel("folder")
        outcomes = compute_outcomes(rows.assign(accuracy=smoothed), SummaryOptions(TARGET, hold=hold))
        runs = outcomes.set_index(["scheme", "seed"])
        rounds, joules = runs["rounds_to_target"], runs["energy_j_to_target"]
        savings = 1 - joules["paa"] / joules["iaa"]
        yield {
            "reading": name,
            **{f"{scheme}_rounds": " ".join(map("{:g}".format, rounds[scheme])) for scheme in ("paa", "iaa")},
            **{"saving": savings.mean(), "least": savings.min(), "most": savings.max()},
        }


def _compute_oscillations(rows: pd.DataFrame) -> Iterator[dict]:
    """Yield a row for each config. `swing` is the 5th-to-95th percentile range of the last 100 rounds' accuracy."""
    for _, runs in rows.groupby("config", sort=False):
        final_accuracies = runs.groupby("seed").tail(100).groupby("seed")["accuracy"]
        ranges = final_accuracies.quantile(0.95) - final_accuracies.quantile(0.05)
        yield {
            "scheme": runs["scheme"].iloc[0],
            "accuracy": final_accuracies.mean().mean(),
            "swing": ranges.mean(),
            "widest": ranges.max(),
        }


def load_unit_range_mnist(root: str | None = None) -> Data:
    return _rescale_pixels(datasets.mnist(root), low=0)


def load_centred_mnist(root: str | None = None) -> Data:
    return _rescale_pixels(datasets.mnist(root), low=-1)


def _rescale_pixels(data: Data, low: float) -> Data:
    black, white = data.test.inputs.aminmax()
    train, test = (
        Samples(low + (1 - low) * (split.inputs - black) / (white - black), split.labels) for split in data.parts
    )
    return replace(data, train=train, test=test)


def build_glorot_mlp(input_shape: Sequence[int], classes: int) -> nn.Module:
    """Build the MLP with Keras's default initialization."""
    return _initialize_weights(models.mlp(input_shape, classes), nn.init.xavier_uniform_)


def build_he_mlp(input_shape: Sequence[int], classes: int) -> nn.Module:
    return _initialize_weights(models.mlp(input_shape, classes), nn.init.kaiming_normal_)


def _initialize_weights(model: nn.Module, initializer: Callable[[torch.Tensor], object]) -> nn.Module:
    for parameter in model.parameters():
        (initializer if parameter.ndim > 1 else nn.init.zeros_)(parameter)
    return model


if __name__ == "__main__":
    main("moaa_choices", [run_readings, run_choices, run_swing])
