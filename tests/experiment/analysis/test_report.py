import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats

from floa_flower import OverTheAir, schemes
from floa_flower.cli import scripts
from floa_flower.experiment import read_runs, report, sweep
from floa_flower.experiment.analysis import figures, plots, tables
from floa_flower.experiment.analysis.outcomes import SummaryOptions, summarize
from floa_flower.experiment.targets import find_held_index
from tests.flower.harness import APIS, build_client_app, build_stock_strategy, run_federation


def test_a_report_groups_seeds_and_finds_the_swept_setting(floa, metrics):
    assert floa("-m scheme=paa,baa scheme.cutoff=0.1,0.9 seed=0,1 rounds=6 workers=1 output_dir=sweep") == 0
    assert floa("sweep --target 0.3 --last 2", scripts.run_report) == 0
    with Path("sweep/report/table.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["config"] for row in rows] == [f"{s}, cutoff={c}" for s in ("paa", "baa") for c in (0.1, 0.9)]
    runs = metrics("sweep/0"), metrics("sweep/1")
    assert float(rows[0]["accuracy"]) == pytest.approx(sum(row["accuracy"] for run in runs for row in run[-2:]) / 4)
    finals = [np.mean([row["accuracy"] for row in run[-2:]]) for run in runs]
    low, high = stats.ttest_1samp(finals, 0).confidence_interval()
    assert float(rows[0]["accuracy_ci95"]) == pytest.approx((high - low) / 2)
    spent = [run[: 1 + [row["accuracy"] >= 0.3 for row in run].index(True)] for run in runs]
    assert float(rows[0]["energy_j_to_target"]) == pytest.approx(
        sum(row["energy_j"] for run in spent for row in run) / 2
    )
    for name in (
        "accuracy_by_round",
        "loss_by_round",
        "energy_by_round",
        "accuracy_by_energy",
        "accuracy_by_airtime",
        "accuracy_by_symbols",
        "accuracy_by_scheme_cutoff",
    ):
        assert Path(f"sweep/report/{name}.png").exists() and Path(f"sweep/report/{name}.pdf").exists()
    assert "earlier results" in floa("sweep -o sweep/report", scripts.run_report)


def test_runs_with_different_components_are_labelled_by_component_name_only(floa, capsys):
    for index, overrides in enumerate(
        ["scheme=ideal", "", "path_loss=ring", "fading=rician", "scheme=sca devices_per_round=2"]
    ):
        assert floa(f"{overrides} rounds=1 workers=1 output_dir=runs/{index}") == 0
    assert floa("runs", scripts.run_report) == 0
    with Path("runs/report/table.csv").open() as file:
        labels = [row["config"] for row in csv.DictReader(file)]
    assert labels == [
        "ideal, fading=Rayleigh",
        "paa, fading=Rayleigh",
        "paa, fading=Rician",
        "paa, path_loss=PathLoss, fading=Rayleigh",
        "sca, devices_per_round=2, fading=Rayleigh",
    ]
    assert not any(word in "".join(labels) for word in ("k_factor", "exponent", "noise_mw"))
    output = capsys.readouterr().out
    assert "ideal: has no power limit" in output and "differ in antennas: 1 for paa; 5 for sca" in output


def test_error_names_a_directory_without_runs(floa):
    assert "nowhere" in floa("nowhere", scripts.run_report)


@pytest.mark.parametrize(
    ("text", "prefix"),
    [("-10 dB", ""), ("-3 dB (ours), snr_db=-5", ""), ("-1+SUM(A1)", "'"), ("-1+cmd|x!A1", "'"), ("@A1", "'")],
)
def test_csv_escapes_formulas_but_not_signed_labels(tmp_path, text, prefix):
    tables.save_table(pd.DataFrame({"config": [text]}), tmp_path, "table")
    assert pd.read_csv(tmp_path / "table.csv")["config"][0] == prefix + text


def test_tables_escape_markup_and_formulas(tmp_path):
    tables.save_table(
        pd.DataFrame([{"config": r"=1+1 | <b> \input{a_b} 5% $", "symbols_to_target": 1.234e7}]), tmp_path, "table"
    )
    assert "'=1+1" in (tmp_path / "table.csv").read_text()
    assert r"\| \<b\>" in (tmp_path / "table.md").read_text()
    assert r"\textbackslash{}input\{a\_b\} 5\% \$ & $1.23 \times 10^{7}$" in (tmp_path / "table.tex").read_text()


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("swept")
    sweep("link.snr_db=10,-10,5", "seed=0,1", "rounds=4", "model=mlp", "+model.hidden=[8]", output_dir=directory)
    return directory


def test_report_plots_a_metric_against_a_swept_key_in_numeric_order_and_ieee_style(sweep_directory, floa):
    assert floa(f"{sweep_directory} --x snr_db --y nmse --style ieee --target 0.999 -o paper", scripts.run_report) == 0
    assert list(pd.read_csv("paper/table.csv")["config"]) == [f"paa, snr_db={snr_db}" for snr_db in (-10, 5, 10)]
    assert Image.open("paper/nmse_by_link_snr_db.png").width == 3.5 * 400
    pdf = Path("paper/nmse_by_link_snr_db.pdf").read_bytes()
    assert b"FontFile2" in pdf and b"STIXGeneral" in pdf and b"/Type3" not in pdf
    assert "No run reached the target 0.999" in Path("paper/notes.txt").read_text()
    assert "rounds was not swept: these runs differ in scheme, link.snr_db" in floa(
        f"{sweep_directory} --x rounds", scripts.run_report
    )
    assert "did you mean nmse" in floa(f"{sweep_directory} --y nsme", scripts.run_report)


def test_unfinished_diverged_and_repeated_runs_are_excluded_from_scores(sweep_directory, tmp_path):
    expected_accuracy = read_runs(sweep_directory / "0")["accuracy"].mean()
    for name, source, status in (
        ("a", 0, None),
        ("again", 0, None),
        ("killed", 1, "running"),
        ("b", 2, None),
        ("c", 3, "diverged"),
    ):
        directory = Path(shutil.copytree(sweep_directory / str(source), tmp_path / "runs" / name))
        if status:
            metadata = json.loads((directory / "run.json").read_text())
            (directory / "run.json").write_text(json.dumps(metadata | {"status": status}))
            lines = (directory / "metrics.csv").read_text().splitlines(keepends=True)
            (directory / "metrics.csv").write_text("".join(lines[:3]) + "3,0.5" * (status == "running"))
    directory = report(tmp_path / "runs")
    low, high = pd.read_csv(directory / "table.csv").to_dict("records")
    assert (high["runs"], high["rounds"], high["unfinished"], high["accuracy"]) == (
        1,
        4,
        1,
        pytest.approx(expected_accuracy),
    )
    assert (low["runs"], low["rounds"], low["diverged"]) == (1, 4, 1)
    notes = (directory / "notes.txt").read_text()
    assert "1 of 2 diverged" in notes and "1 of 2 unfinished" in notes and "runs/again" in notes


def test_a_scheme_at_another_power_is_labelled_with_it(floa):
    assert floa("scheme=baa scheme.power_mw=0.01 rounds=1 output_dir=r/0") == floa("rounds=1 output_dir=r/1") == 0
    assert list(read_runs("r")["config"]) == ["baa, power_mw=0.01", "paa"]
    assert "power_mw: 0.01 for baa; 10 for paa" in (report("r") / "notes.txt").read_text()


def test_target_requires_consecutive_evaluations():
    run = {"config": "a", "scheme": "a", "seed": 0, "status": "finished", "folder": "f", "round": range(1, 9)}
    accuracies = [0.95, 0.5, 0.91, np.nan, 0.92, np.nan, 0.9, 0.1]
    rows = pd.DataFrame(run | {"accuracy": accuracies, "symbols": 10, "airtime_s": 1, "energy_j": 2})
    costs = [summarize(rows, SummaryOptions(hold=hold))["symbols_to_target"][0] for hold in (1, 3, 4)]
    np.testing.assert_equal(costs, [10, 30, np.nan])


@pytest.mark.parametrize(
    ("scores", "hold", "expected"),
    [([], 1, None), ([0.4, 0.5], 1, 1), ([0.5], 2, None), ([1, 0, 1, 1, 1], 2, 2), ([1, np.nan, 1], 2, None)],
)
def test_find_held_index_returns_the_start_of_the_first_streak(scores, hold, expected):
    assert find_held_index(scores, 0.5, hold) == expected


def test_error_bars_are_student_intervals_from_three_seeds():
    samples = {1: [0.1, 0.2, 0.6], 2: [0.3, 0.4]}
    rows = [("a", "a", key, seed, value) for key in samples for seed, value in enumerate(samples[key])]
    table, axes = pd.DataFrame(rows, columns=["config", "scheme", "key", "seed", "accuracy"]), Figure().add_subplot()
    plots.plot_by_setting(figures.Canvas(axes, {}), table, "key", "accuracy")
    three_seeds, two_seeds = axes.collections[0].get_segments()
    np.testing.assert_allclose(three_seeds[:, 1], stats.ttest_1samp(samples[1], 0).confidence_interval())
    assert not len(two_seeds)


def test_legend_keeps_a_label_that_starts_with_an_underscore(tmp_path):
    canvases = []

    def add_entry(canvas):
        canvas.legend["_ours"] = {"color": "black"}
        canvases.append(canvas)

    figures.draw_figure(tmp_path / "figure", [add_entry], formats=[])
    assert [text.get_text() for text in canvases[0].axes.figure.legends[0].get_texts()] == ["_ours"]


@pytest.mark.parametrize("api", APIS)
def test_report_reads_the_output_directory_of_a_custom_app(api, tmp_path):
    for name, seed in (("paa", 0), ("paa", 1), ("baa", 0)):
        wrapped = build_stock_strategy(api)
        strategy = OverTheAir(wrapped, getattr(schemes, name)(snr_db=0), seed, output_dir=tmp_path / f"{name}{seed}")
        if api == "classic":
            wrapped.evaluate_fn = lambda round, *_: (1 / (1 + round), {"=top-1 acc": round / 3, "note": "text"})
            outcome = run_federation(api, strategy, build_client_app(api))
        else:
            outcome = run_federation(
                api, strategy, build_client_app(api), evaluate_fn=lambda round, _: {"=top-1 acc": round / 3}
            )
    metric = {"accuracy": "=top_1 acc"}
    rows = read_runs(tmp_path / "baa0", metric=metric)
    assert list(rows["energy_j"]) == outcome.metrics["radio-energy-j"] and list(rows["accuracy"]) == [1 / 3, 2 / 3, 1]
    assert ",=top" not in (tmp_path / "baa0/metrics.csv").read_text()
    table = pd.read_csv(report(tmp_path, metric=metric) / "table.csv")
    assert table[["config", "runs", "rounds_to_target"]].to_numpy().tolist() == [["baa", 1, 3], ["paa", 2, 3]]
    with pytest.raises(ValueError, match="earlier results"):
        OverTheAir(build_stock_strategy(api), schemes.paa(), output_dir=tmp_path / "baa0")
