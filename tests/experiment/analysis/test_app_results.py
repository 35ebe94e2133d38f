import json
from pathlib import Path

import pandas as pd
import pytest

from floa_flower.cli import scripts
from floa_flower.experiment import RunError, read_runs, report


def read_report(**options):
    directory = report("runs", **options)
    return pd.read_csv(directory / "table.csv"), (directory / "notes.txt").read_text()


def get_configs():
    return list(read_runs("runs").drop_duplicates("folder")["config"])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"top5_acc": 0.9, "top1_acc": 0.5, "val_loss": 1.0}, {}),
        ({"accepted": 1, "train_accuracy": 0.5}, {}),
        ({"acc": 11.0, "eval_acc": 0.5}, {}),
        ({"eval_accuracy": 0.25, "acc": 0.5, "eval_loss": 2.0}, {"accuracy": 0.5, "loss": 2.0}),
    ],
)
def test_only_standard_names_are_read_as_accuracy_and_loss(write_app, columns, expected):
    write_app("a", columns)
    assert read_runs("runs").filter(["accuracy", "loss"]).iloc[0].to_dict() == expected


def test_notes_explain_how_to_name_the_accuracy(write_app):
    write_app("a", {"top1_acc": 0.95})
    table, notes = read_report()
    assert "runs_at_target" not in table and "--metric accuracy=COLUMN" in notes


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("accuracy=val/top1", 0.5), ({"accuracy": "acc/100"}, 0.75), (["loss=acc", "accuracy=val/top1/2"], 0.25)],
)
def test_metric_selects_and_scales_a_column(write_app, metric, expected):
    write_app("a", {"val/top1": 0.5, "acc": 75})
    assert set(read_runs("runs", metric=metric)["accuracy"]) == {expected}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "accuracy=top9"}, "columns are .*top1"),
        ({"metric": "accuracy=top1/0"}, "columns are"),
        ({"metric": "acuracy=top1"}, "one of accuracy"),
        ({"metric": "top1"}, "NAME=VALUE"),
        ({"label": "baa=B"}, "names are paa"),
        ({"label": ["paa=A", "paa=B"]}, "already renamed"),
    ],
)
def test_invalid_metric_or_label_is_refused(write_app, options, message):
    write_app("a", {"top1": 0.5})
    with pytest.raises(RunError, match=message):
        report("runs", **options)


def test_accuracy_in_percent_is_refused_until_scaled(write_app):
    write_app("a", {"accuracy": 50})
    assert set(read_runs("runs")["accuracy"]) == {50}
    with pytest.raises(RunError, match="accuracy=COLUMN/100"):
        report("runs")
    assert not Path("runs/report").exists()
    assert read_report(metric="accuracy=accuracy/100")[0]["accuracy"][0] == 0.5


def test_command_takes_repeated_metrics_and_labels(write_app, floa, capsys):
    write_app("a", {"top1": 0.5}, max_device_power_mw=20)
    write_app("b", {"val_acc": 25}, {"label": "Ours"})
    options = "--metric accuracy=top1 --metric accuracy=val_acc/100 --label paa=MOAA-PAA --label 'Ours=-10 dB'"
    assert floa(f"runs {options}", scripts.run_report) == 0
    table = pd.read_csv("runs/report/table.csv")
    assert table.set_index("config")["accuracy"].to_dict() == {"MOAA-PAA": 0.5, "-10 dB": 0.25}
    assert "MOAA-PAA: 20 mW" in capsys.readouterr().out


def test_label_does_not_pool_different_schemes(write_app):
    write_app("a")
    write_app("b", config={"scheme": {"_target_": "baa"}, "seed": 1})
    assert list(read_report(label={"paa": "X", "baa": "X"})[0]["config"]) == ["X (paa)", "X (baa)"]


@pytest.mark.parametrize("section", ["strategy", "settings", "train_config", "run_config", "model"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"x": 1}, {"x": 2}),
        ({"x": 1}, {"x": "1"}),
        ({}, {"x": "none"}),
        ({"x": [0] * 99}, {"x": [0] * 98 + [1]}),
        ({f"key{index}": 1 for index in range(30)}, {f"key{index}": 2 for index in range(30)}),
    ],
)
def test_apps_with_different_settings_have_different_short_configs(write_app, section, first, second):
    for seed, values in enumerate((first, first, second)):
        write_app(str(seed), config={"seed": seed, section: values})
    configs = get_configs()
    assert configs[0] == configs[1] != configs[2] and max(map(len, configs)) < 60


def test_app_label_replaces_train_config_and_run_config_only(write_app):
    for seed in (0, 1):
        write_app(
            f"a{seed}", config={"seed": seed, "label": "A", "train_config": {"s": seed}, "run_config": {"s": seed}}
        )
    write_app("b", config={"label": "B", "strategy": {"_target_": "Scaffold"}})
    assert get_configs() == ["A", "A", "B"]
    write_app("c", config={"label": "A", "rounds": 9})
    write_app("d", config={"label": "B", "strategy": {"_target_": "Scaffold"}, "scheme": {"_target_": "baa"}})
    assert get_configs() == ["A, rounds=3", "A, rounds=3", "B (paa), rounds=3", "A, rounds=9", "B (baa), rounds=3"]


def test_measured_power_is_reported_with_a_note_above_the_limit(write_app):
    write_app("a0", max_device_power_mw=9.0)
    write_app("a1", config={"seed": 1}, max_device_power_mw=12.5)
    write_app("b", config={"label": "rounded"}, max_device_power_mw=10.000001)
    write_app("c", config={"label": "old"})
    table, notes = read_report()
    assert list(table["max_device_power_mw"].fillna(0)) == [12.5, 10.000001, 0] and "silent_rounds" not in table
    assert "(paa: 12.5 mW, limit 10 mW)" in notes and "on average over the fading" in notes
    assert "power" in Path("runs/report/table.md").read_text()
    assert "power" not in Path("runs/report/table.tex").read_text()


def test_failed_runs_and_silent_rounds_are_counted(write_app):
    write_app("a", {"accuracy": 0.5, "active_devices": [2, 0, 2]})
    write_app("b", {"accuracy": 0.1, "active_devices": 0}, {"seed": 1}, status="failed")
    write_app("c", {"accuracy": 0.1, "active_devices": 0}, {"label": "C"}, status="failed")
    table, notes = read_report()
    assert table[["runs", "failed", "silent_rounds", "accuracy"]].to_numpy().tolist() == [
        [1, 1, 2, 0.5],
        [1, 1, 3, pytest.approx(0.1)],
    ]
    assert "1 of 2 failed" in notes


@pytest.mark.parametrize("name", ["table.tex", "table.md", "notes.txt", "accuracy_by_round.pdf"])
def test_report_refuses_to_overwrite_any_file(write_app, name):
    write_app("a")
    Path("paper").mkdir()
    Path("paper", name).write_text("original")
    with pytest.raises(RunError, match=name):
        report("runs", output="paper")
    assert [path.read_text() for path in Path("paper").iterdir()] == ["original"]


def test_report_refuses_to_write_through_a_dangling_symlink(write_app):
    write_app("a")
    Path("paper").mkdir()
    Path("paper/table.csv").symlink_to("missing.csv")
    with pytest.raises(RunError, match=r"earlier results \(table\.csv\)"):
        report("runs", output="paper")
    assert [path.name for path in Path("paper").iterdir()] == ["table.csv"]


def test_figures_with_similar_names_get_separate_files(write_app):
    for index in (0, 1):
        write_app(str(index), config={"train_config": {"a-b": index, "a_b": index, "A_b": index}})
    assert len(list(report("runs").glob("accuracy_by_train_config_*.png"))) == 3


@pytest.mark.parametrize(
    "content",
    ["", "{", "[]", "{}", {"status": "done"}, {"conditions": None}, {"config": {"seed": 0}}, {"round_count": "3"}],
)
def test_damaged_metadata_is_refused_with_a_remedy(write_app, content):
    path = write_app("a") / "run.json"
    path.write_text(content if isinstance(content, str) else json.dumps(json.loads(path.read_text()) | content))
    with pytest.raises(RunError, match=r"run\.json is damaged; restore"):
        read_runs("runs")
