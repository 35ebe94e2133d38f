"""The release that wrote format 2 also wrote these files. four-rounds.csv contains its results after four rounds."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from floa_flower import schemes
from floa_flower.experiment import RunError, read_runs, report, run, sweep, tune
from floa_flower.experiment.storage.checkpoint import Checkpoint

FORMAT_2 = Path(__file__).with_name("format2")
SMALL = ("devices=3", "workers=1", "+model.hidden=[4]")


@pytest.fixture(autouse=True)
def enter_copy(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_2, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("user_code", "user_recipes"):
        sys.modules.pop(name, None)


def assert_continued_as_released(rows, directory):
    expected = pd.read_csv(f"{directory}/four-rounds.csv").drop(columns="seconds")
    if directory == "runs/baa":
        expected["symbols"] = 14_000 * expected["airtime_s"]
    for column in expected:
        np.testing.assert_allclose(rows[column], expected[column], rtol=2e-3, atol=1e-12, err_msg=column)


@pytest.mark.parametrize("name", sorted(path.name for path in (FORMAT_2 / "runs").iterdir()))
def test_a_run_opens_and_resumes_twice_with_its_settings(name):
    directory = f"runs/{name}"
    assert list(read_runs(directory)["loss"]) == pytest.approx(list(pd.read_csv(f"{directory}/metrics.csv")["loss"]))
    run(f"resume={directory}", "rounds=3")
    if name == "rotated":  # Its schedule ends with round 3.
        with pytest.raises(RunError, match="schedule"):
            run(f"resume={directory}", "rounds=4")
        assert read_runs(directory)["loss"][2] == pytest.approx(pd.read_csv(f"{directory}/four-rounds.csv")["loss"][2])
    elif name != "sketched":
        assert_continued_as_released(run(f"resume={directory}", "rounds=4"), directory)


def test_a_sketched_run_drops_the_former_guards_state_and_resumes_under_the_error_budget():
    assert list(Checkpoint.load(Path("runs/sketched")).memory) == ["server/alignment/ceiling"]
    rows, released = run("resume=runs/sketched", "rounds=4"), pd.read_csv("runs/sketched/four-rounds.csv")
    assert list(rows["loss"][:2]) == pytest.approx(list(released["loss"][:2]))
    # Round 3 decodes the same sums from the same model, and no longer scales them.
    for column in ("symbols", "energy_j", "train_loss", "channel_mse"):
        assert rows[column][2] == pytest.approx(released[column][2], rel=2e-3)
    assert (rows["sketch_gain"][2], rows["sketch_ratio"][2], len(rows)) == (1, 310 / 16, 4)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("baa", "scheme=baa link.block_symbols=14"),
        ("recipe", "scheme=user_code.build_smoothed_baa"),
        ("a_dsgd_recipe", "scheme=user_recipes.build_coarse_a_dsgd"),
        ("cell_snr", "scheme=paa link=cell link.snr_db=110"),
    ],
)
def test_the_same_call_continues_a_run(name, overrides):
    for round_count in (2, 3, 4):
        rows = run(*overrides.split(), *SMALL, f"rounds={round_count}", output_dir=f"runs/{name}")
    assert_continued_as_released(rows, f"runs/{name}")


def test_a_new_default_or_changed_code_is_refused():
    with pytest.raises(RunError, match="divide_by was 'all', is 'transmitters'"):
        run("resume=runs/baa", "scheme.divide_by=transmitters")
    Path("user_code.py").write_text(Path("user_code.py").read_text().replace("0.5 * received", "0.4 * received"))
    with pytest.raises(RunError, match="has changed"):
        run("resume=runs/recipe", "rounds=4")


def test_a_run_with_objects_continues():
    from user_code import BatchNormNet

    objects = {"scheme": {"-10 dB": schemes.paa(snr_db=-10)}, "model": BatchNormNet}
    assert_continued_as_released(run(*SMALL[:2], "rounds=4", output_dir="objects", **objects), "objects")


def test_a_run_with_the_a_dsgd_recipe_as_an_object_continues():
    rows = run("scheme.cutoff=0.8", *SMALL, "rounds=4", scheme=schemes.a_dsgd, output_dir="a_dsgd_object")
    assert_continued_as_released(rows, "a_dsgd_object")


@pytest.mark.parametrize("overrides", [("resume=sweep",), ("scheme=baa", "seed=0,1", *SMALL, "output_dir=sweep")])
def test_a_sweep_continues(overrides):
    rows = sweep(*overrides, "rounds=4")
    assert_continued_as_released(rows[rows["seed"] == 1], "sweep/1")
    assert len(read_runs("sweep")) == 8


def test_a_sweep_on_the_cell_link_is_reused_and_extended_without_repeating_a_round():
    stored = read_runs("cell_sweep")
    sweep("scheme=baa", "link=cell", "seed=0,1", *SMALL, "rounds=2", output_dir="cell_sweep")  # It rewrites sweep.json.
    for round_count in (2, 4):
        rows = sweep("scheme=baa", "link=cell", "seed=0,1,2", *SMALL, f"rounds={round_count}", output_dir="cell_sweep")
        assert len(list(Path("cell_sweep").glob("*/metrics.csv"))) == 3
        # A repeated round would have another duration.
        assert list(rows.query("seed < 2 and round <= 2")["seconds"]) == list(stored["seconds"])
    assert rows["config"].nunique() == 1
    for seed in (0, 1):
        assert_continued_as_released(rows[rows["seed"] == seed], f"cell_sweep/{seed}")


def test_a_search_continues():
    overrides = ("scheme=baa", "channel.subcarriers=8", "channel.timing_offset=0.5", *SMALL, "rounds=3")
    for _ in range(2):
        leaderboard = tune(*overrides, trials=3, seeds=2, output_dir="search")
    actual, expected = (pd.read_csv(f"search/{name}.csv") for name in ("trials", "three-trials"))
    pd.testing.assert_frame_equal(actual, expected, rtol=2e-3)
    assert "channel.carrier_index=0" in leaderboard["command"][0]


def test_all_results_report_together():
    run_count = len(list(Path("runs").iterdir()))  # Before the report adds its directory.
    table = pd.read_csv(report("runs", "sweep", "app", "objects") / "table.csv")
    assert len(table) == run_count + 3
    assert list(read_runs("app")["accuracy"]) == [0.25, 0.5, 0.75]


def test_a_new_seed_of_a_sweep_inherits_the_settings_of_the_other_seeds():
    rows = sweep("scheme=baa", "seed=0,1,2", *SMALL, "rounds=2", output_dir="sweep")
    expected = run("scheme=baa", "scheme.divide_by=all", "seed=2", *SMALL, "rounds=2", output_dir="expected")
    assert rows["config"].nunique() == 1
    assert list(rows[rows["seed"] == 2]["loss"]) == list(expected["loss"])
