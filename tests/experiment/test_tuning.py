import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from floa_flower.cli import scripts
from floa_flower.experiment import read_runs, tune
from floa_flower.experiment.analysis import figures
from floa_flower.experiment.analysis.line_styles import get_scheme_styles
from floa_flower.experiment.data import datasets
from floa_flower.experiment.runtime.jobs import build_validated_jobs
from floa_flower.experiment.tuning.space import build_space, find_boundary_keys
from floa_flower.flower.server.report import Report

SMALL = "+model.hidden=[16] devices=4 rounds=12 training.batch_size=128"
SEARCH = f"scheme=obda,baa {SMALL} scheme.snr_db=10 --minimize joules --target 0.4 --hold 2 --trials 7 --seeds 2"


def test_killed_search_resumes_without_losing_trials_and_its_command_reproduces_the_best_runs(floa):
    assert floa(f"{SEARCH} -o complete", scripts.run_tune) == 0
    with Path("log").open("w") as log:
        process = subprocess.Popen(
            [Path(sys.executable).with_name("floa-tune"), *SEARCH.split(), "-o", "killed"], stdout=log
        )
    try:
        while "baa 3/7" not in Path("log").read_text():
            assert process.poll() is None
            time.sleep(0.01)
    finally:
        process.kill()
        process.wait()
    output = subprocess.run(process.args, capture_output=True, text=True, check=True).stdout
    assert "baa 3/7" not in output and "baa 7/7" in output
    for table in ("trials.csv", "leaderboard.csv"):
        assert Path("killed", table).read_text() == Path("complete", table).read_text()

    assert Path("complete/leaderboard.pdf").stat().st_size
    trials, leaderboard = pd.read_csv("complete/trials.csv"), pd.read_csv("complete/leaderboard.csv")
    assert list(trials.groupby("config").size()) == [7, 7] and "pruned" in set(trials["outcome"])
    assert leaderboard["energy_j_to_target"].is_monotonic_increasing and trials["scheme.power_dbm"].max() <= 10
    assert floa(f"{shlex.join(shlex.split(leaderboard['command'][0])[1:])} output_dir=again") == 0
    rerun = read_runs("again")
    assert set(rerun["seed"]) == {1, 2}
    assert "validation" not in leaderboard["command"][0] and "noise_mw=1.0" in leaderboard["command"][0]
    assert rerun[rerun["round"] > 2]["accuracy"].mean() == pytest.approx(leaderboard["accuracy"][0])
    assert "another search" in floa(f"{SEARCH} --target 0.5 -o complete", scripts.run_tune)


def test_leaderboard_notes_a_target_that_no_trial_reaches(tmp_path):
    options = {"minimize": "symbols", "target": 0.99, "search": ["training.learning_rate=0.001:0.002"]}
    leaderboard = tune("scheme=ideal", *SMALL.split(), trials=2, seeds=1, output_dir=tmp_path, **options)
    assert "no trial held 0.99" in leaderboard.attrs["text"] and leaderboard["runs_at_target"][0] == 0


def test_leaderboard_notes_a_best_value_at_the_boundary_of_its_range(tmp_path):
    ranges = ["training.learning_rate=0.001:0.1"]
    leaderboard = tune("scheme=ideal", *SMALL.split(), trials=4, seeds=1, search=ranges, output_dir=tmp_path)
    assert (
        leaderboard["at_edge"][0] == "training.learning_rate"
        and "at the edge of its range" in leaderboard.attrs["text"]
    )


def test_a_slow_and_cheap_trial_is_not_pruned_between_two_evaluations(tmp_path):
    settings = ["scheme=sketched", "rounds=40", "evaluate_every=10", "workers=1"]
    search = ["training.learning_rate=0.02:0.11"]
    tune(*settings, minimize="symbols", search=search, hold=1, trials=4, seeds=1, output_dir=tmp_path)
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert list(trials["outcome"][trials["scheme.ratio"] > 300]) == ["reached"] * 2 and trials["rounds"][1] > 20


def test_surplus_trials_of_an_earlier_call_are_ignored(tmp_path):
    tune("scheme=baa,iaa", *SMALL.split(), trials=2, seeds=1, output_dir=tmp_path)
    tune("scheme=baa,paa", *SMALL.split(), trials=1, seeds=1, output_dir=tmp_path)
    assert list(pd.read_csv(tmp_path / "trials.csv")["config"]) == ["baa", "paa"]


def test_ratio_range_follows_the_default_and_one_level_is_not_a_boundary():
    def get_space(scheme):
        return build_space(build_validated_jobs([f"scheme={scheme}"])[0], "symbols", {})[0]

    assert (get_space("a_dsgd")["scheme.ratio"].high, get_space("sketched")["scheme.ratio"].high) == (60, 3000)
    levels = {"scheme.levels": get_space("digital")["scheme.levels"]}
    assert not find_boundary_keys(levels, {"scheme.levels": 1}) and find_boundary_keys(levels, {"scheme.levels": 1023})


def test_trials_are_scored_on_training_data_and_the_leaderboard_on_the_test_set(tmp_path):
    labels = np.arange(200) % 2
    inputs = np.eye(2, dtype=np.float32)[labels]
    dataset = (inputs, labels), (inputs, 1 - labels)  # A model that fits the training set scores 0 on the test set.
    overrides = ("scheme=ideal", *SMALL.split(), "training.learning_rate=0.5", "training.epochs=10")
    leaderboard = tune(*overrides, dataset=dataset, trials=1, seeds=1, output_dir=tmp_path)
    assert list(pd.read_csv(tmp_path / "trials.csv")["score"]) == [1] and list(leaderboard["accuracy"]) == [0]


def test_validation_split_is_disjoint_from_the_test_set():
    dataset = {"_target_": f"{datasets.__name__}.digits"}
    full, split = (datasets.load_dataset({"dataset": dataset, "validation": fraction}) for fraction in (0, 0.2))
    assert len(split.train) + len(split.test) == len(full.train)
    validation_rows, test_rows = ({row.numpy().tobytes() for row in data.test.inputs} for data in (split, full))
    assert not validation_rows & test_rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--search scheme.nothing=1:2", "no.*such a setting"),
        ("--search scheme.cutoff=5", "LOW:HIGH"),
        ("--search scheme.cutoff=-1:1", "cutoff"),
        ("esn0_db=0 --minimize joules", "noise follows the power"),
        ("esn0_db=0 --minimize total_energy", "noise follows the power"),
        ("--label baa=B", "no run, setting or column is named baa"),
        ("seed=0,1", "seed cannot be swept"),
        ("stop_at_accuracy=0.5", "stop_at_accuracy=0.5 cannot be set"),
        ("scheme.cutoff=0.1 --search scheme.cutoff=0.01:1", "both fixed"),
        ("--search seed=1,2", "cannot be tuned"),
        ("--search validation=0.1,0.3", "cannot be tuned"),
    ],
)
def test_invalid_input_is_refused_before_any_trial(floa, arguments, message):
    assert re.search(message, floa(arguments, scripts.run_tune))
    assert not Path("tuning").exists()


def test_the_first_trial_has_the_ratio_that_the_sketch_would_choose(tmp_path):
    tune("scheme=sketched", "+model.hidden=[160]", "devices=2", "rounds=1", trials=1, seeds=1, output_dir=tmp_path)
    entries = (64 + 1) * 160 + (160 + 1) * 10
    assert pd.read_csv(tmp_path / "trials.csv")["scheme.ratio"][0] == pytest.approx(entries / 2000)


def test_leaderboard_states_the_measured_power(tmp_path):
    options = {"trials": 1, "seeds": 1, "output_dir": tmp_path, "progress": False}
    tune("devices=2", "rounds=1", **options)
    (path,) = tmp_path.glob("winners/*/*/run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_device_power_mw": 25.0}))
    leaderboard = tune("devices=2", "rounds=1", **options)
    assert list(leaderboard["max_device_power_mw"]) == [25] and "paa: 25 mW, limit 10 mW" in leaderboard.attrs["text"]


@pytest.mark.parametrize(("objective", "column"), [("latency", "latency_s"), ("total_energy", "total_energy_j")])
def test_search_minimizes_and_ranks_by_a_cost_of_the_whole_round(floa, monkeypatch, objective, column):
    to_row, saved_figures = Report.to_row, []

    def add_round_cost(report):
        row = to_row(report)
        return row | {column: 7.0 if row["symbols"] > 1000 else 9.0}  # The opposite of the uplink's ranking.

    monkeypatch.setattr(Report, "to_row", add_round_cost)
    monkeypatch.setattr(figures, "save_figure", lambda figure, *_: saved_figures.append(figure))
    settings = "scheme=sketched,baa +model.hidden=[16] devices=2 rounds=1 workers=1 scheme.entries_per_symbol=1"
    options = f"--minimize {objective} --target 0.01 --hold 1 --trials 1 --seeds 1 --label sketched=Ours -o out"
    assert floa(f"{settings} {options}", scripts.run_tune) == 0
    leaderboard, trials = pd.read_csv("out/leaderboard.csv"), pd.read_csv("out/trials.csv")
    assert leaderboard[["config", f"{column}_to_target"]].to_numpy().tolist() == [["baa", 7], ["sketched", 9]]
    assert list(trials["cost"]) == [9, 7] and ("scheme.power_dbm" in trials) == (objective == "total_energy")
    axes, style = saved_figures[-1].axes[0], get_scheme_styles(["baa"])["baa"]
    assert [text.get_text() for text in axes.get_yticklabels()] == ["BAA", "Ours"]
    assert (axes.lines[0].get_color(), axes.lines[0].get_marker()) == (style["color"], style["marker"])
    assert "\nOurs &" in Path("out/leaderboard.tex").read_text()
