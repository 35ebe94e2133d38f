import sys
from runpy import run_module

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from floa_flower.experiment.config.compose import compose_config
from simulation import airtime, moaa_choices
from simulation.study import Study

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")
MOAA_SCHEMES = ["paa", "iaa", "baa", "obda", "rotated"]
MISALIGNED_SCHEMES = ["sca", "sca", "aligned_ml", "aligned_sample", "synchronous", "ideal"]


@pytest.fixture
def run_study(tmp_path, monkeypatch):
    """Return a function that runs a study in quick mode, and returns its tables by name."""

    def run_quick(name):
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--output", str(tmp_path)])
        run_module(f"simulation.{name}", run_name="__main__")
        tables = {path.stem: pd.read_csv(path) for path in tmp_path.glob("*.csv")}
        for stem, table in tables.items():
            assert len((tmp_path / f"{stem}.md").read_text().splitlines()) == len(table) + 2
        return tables

    return run_quick


def assert_summaries(tables, expected_schemes):
    """Check that each table has one trained config for each of its expected schemes."""
    for name, schemes in expected_schemes.items():
        table = tables[name]
        assert [config.partition(",")[0] for config in table["config"]] == schemes and table["config"].is_unique
        assert (table["runs"] == 1).all() and (table["rounds"] == 2).all()
        assert np.isfinite(table["train_loss"]).all()
        # Chance level is 0.1. Two of the small steps of `obda` do not exceed it.
        assert table["accuracy"][~table["config"].str.startswith("obda")].between(0.11, 1).all()


def assert_figures(directory, *stems):
    """Check that each figure has coloured pixels, which empty axes do not."""
    for stem in stems:
        with Image.open(directory / f"{stem}.png") as image:
            assert np.ptp(np.asarray(image.convert("RGB")), axis=2).any(), stem
        assert (directory / f"{stem}.pdf").read_bytes().startswith(b"%PDF")


def test_moaa_study_compares_every_scheme(run_study, tmp_path):
    tables, swept = run_study("moaa"), [name for name in MOAA_SCHEMES[:4] for _ in range(2)]
    assert_summaries(tables, {"comparison": MOAA_SCHEMES, "fashion": MOAA_SCHEMES, "cutoff": swept, "noise_mw": swept})
    assert tables["printed_obda"]["train_loss"][0] > 100  # The paper's step size is too large for a majority vote.
    assert_figures(tmp_path, "comparison", "fashion", "figure1")


def test_misaligned_study_compares_every_receiver(run_study, tmp_path):
    tables = run_study("misaligned")
    assert_summaries(tables, dict.fromkeys(["mini_batch_iid", "full_batch_iid"], MISALIGNED_SCHEMES))
    assert_summaries(tables, {name: ["sca"] for name in ("antennas", "cifar10_iid", "cifar10_shards")})
    assert_summaries(tables, {"noise": ["sca"] * 2, "receivers": ["ideal", *["sca"] * 3]})
    assert_summaries(tables, {"heavy_noise": ["sca", "sca", "joint_lmmse", "joint_lmmse"]})
    errors = tables["packet_errors"].set_index("scheme")["mean"]
    assert list(errors[["sca", "aligned_sample"]]) == pytest.approx([0.0038, 0.0156], rel=0.25)  # As published.
    assert tables["errors_by_antennas"]["mean"].is_monotonic_decreasing
    assert_figures(tmp_path, "mini_batch", "full_batch", *(f"figure{number}" for number in (6, 7, 8, "9a", "9b")))


def test_moaa_choices_study_reports_every_criterion(run_study):
    tables = run_study("moaa_choices")
    assert list(tables["readings"]["reading"]) == list(tables["savings"]["reading"]) == list(moaa_choices.CRITERIA)
    assert list(tables["swings"]["scheme"]) == ["paa", "iaa"] and (tables["swings"]["swing"] > 0).all()
    assert tables["swing"]["accuracy"][0] == tables["swings"]["accuracy"][0] > 0.11


def test_energy_saving_depends_on_the_criterion():
    def build_run(scheme, energy_j, accuracies):
        columns = {"config": scheme, "scheme": scheme, "seed": 0, "status": "finished", "folder": scheme}
        return pd.DataFrame(columns | {"round": range(1, 13), "accuracy": accuracies, "energy_j": energy_j})

    runs = build_run("paa", 1.0, [1.0] * 12), build_run("iaa", 2.0, [0.0, 1.0, 0.0, *[1.0] * 9])
    savings = [row["saving"] for row in moaa_choices._compute_savings(pd.concat(runs, ignore_index=True))]
    assert savings == pytest.approx([1 - 1 / 4, 1 - 10 / 22, 1 - 1 / 8])


def test_airtime_study_selects_a_step_between_two_worse_ones(run_study):
    tables = run_study("airtime")
    assert_summaries(tables, {"untuned": ["sketched", "baa"]})
    for name in ("mnist", "higher_ratio", "fashion", "cnn"):
        scores = tables[f"{name}_steps"].set_index("step")["rounds_or_shortfall"]
        (step,) = tables[name]["step"]
        assert scores[step] == scores.min() and (scores.index[0] < step < scores.index[-1] or len(scores) == 8)


def test_airtime_study_reports_the_symbols_to_a_reachable_target(tmp_path):
    airtime._compare_schemes(Study(tmp_path, True, []), "easy", {"workers": 1}, 0.01, {"paa": 0.1}, max_rounds=2)
    (row,) = pd.read_csv(tmp_path / "easy.csv").to_dict("records")
    (path,) = tmp_path.glob("runs/*seed=1*/metrics.csv")
    assert (row["runs_at_target"], row["rounds"], row["symbols"]) == (1, 1, pd.read_csv(path)["symbols"][0])


def test_baselines_study_finds_beamforming_feasible_only_with_enough_antennas(run_study):
    tables = run_study("baselines")
    assert_summaries(tables, {"digits": ["a_dsgd"]})
    feasibility = tables["feasibility"]
    assert list(feasibility["2 antennas"]) == [0] * 3 and list(feasibility["8 antennas"]) == [1] * 3


def test_study_reuses_a_finished_run_only_if_its_config_is_the_same(tmp_path, monkeypatch):
    study, settings = Study(tmp_path, True, []), [{"scheme": "paa"}, {"scheme": "baa"}]
    first = study.run(settings)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/metrics.csv")}
    stopped = next(iter(written))
    (stopped.parent / "run.png").unlink()
    assert study.run(settings).equals(first)
    assert [path for path in written if path.stat().st_mtime_ns != written[path]] == [stopped]
    assert set(study.run([{"scheme": "paa", "partition": "iid"}])["folder"]) < set(first["folder"])

    monkeypatch.setattr(
        "simulation.study.compose_config", lambda overrides: compose_config([*overrides, "training.learning_rate=0.01"])
    )
    assert not set(study.run(settings)["folder"]) & set(first["folder"])
