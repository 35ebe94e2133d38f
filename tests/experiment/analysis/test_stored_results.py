import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from floa_flower.experiment import RunError, read_runs, report, run

FORMAT_2 = Path(__file__).parents[1] / "storage/format2"
CORRUPTIONS = {
    "missing file": lambda text: None,
    "empty file": lambda text: "",
    "header only": lambda text: text.splitlines(keepends=True)[0],
    "missing row": lambda text: "".join(text.splitlines(keepends=True)[:-1]),
    "truncated number": lambda text: text[:-2],
    "truncated row": lambda text: text[: text.rindex(",")] + "\n",
    "unparseable": lambda text: text.replace(",", ";"),
}


def corrupt_metrics(directory, corrupt):
    path = directory / "metrics.csv"
    if (text := corrupt(path.read_text())) is None:
        path.unlink()
    else:
        path.write_text(text)


@pytest.mark.parametrize("status", ["finished", "running"])
@pytest.mark.parametrize("name", [*CORRUPTIONS, "changed value"])
def test_checkpoint_replaces_damaged_metrics(tmp_path, name, status):
    directory = shutil.copytree(FORMAT_2 / "runs/baa", tmp_path / "run")
    (directory / "run.json").write_text((directory / "run.json").read_text().replace("finished", status))
    expected = read_runs(directory)
    corrupt_metrics(directory, CORRUPTIONS.get(name, lambda text: text.replace("0.275", "0.9")))
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    pd.testing.assert_frame_equal(read_runs(tmp_path), expected)
    assert {path: path.read_bytes() for path in directory.iterdir()} == contents


def test_rows_beyond_the_checkpoint_are_read_only_while_a_run_is_in_progress(tmp_path):
    directory = shutil.copytree(FORMAT_2 / "runs/baa", tmp_path / "run")
    corrupt_metrics(directory, lambda text: text + "3" + text.splitlines(keepends=True)[-1][1:])
    assert len(read_runs(directory)) == 2
    (directory / "run.json").write_text((directory / "run.json").read_text().replace("finished", "running"))
    assert len(read_runs(directory)) == 3


@pytest.mark.parametrize("source", ["app", "runs/baa"])
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_damaged_metrics_without_a_checkpoint_are_refused(tmp_path, name, source):
    directory = shutil.copytree(FORMAT_2 / source, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint.npz"))
    if source == "app":
        path = directory / "run.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"round_count": 3}))
    assert len(read_runs(directory))
    corrupt_metrics(directory, CORRUPTIONS[name])
    with pytest.raises(RunError, match=r"metrics\.csv.*restore"):
        read_runs(directory)


def test_results_of_format_2_open():
    rows = read_runs(FORMAT_2)
    assert rows["folder"].nunique() == len(list(FORMAT_2.rglob("metrics.csv"))) and rows["accuracy"].notna().all()


def test_stopped_run_is_scored_over_its_final_hold_evaluations(tmp_path):
    overrides = "scheme=ideal", "devices=2", "workers=1", "stop_at_accuracy=0.8", "hold=2", "evaluate_every=2"
    accuracies = run(*overrides, output_dir=tmp_path, progress=False)["accuracy"].dropna()
    directory = report(tmp_path)
    assert len(accuracies) > 2
    assert pd.read_csv(directory / "table.csv")["accuracy"][0] == pytest.approx(accuracies.tail(2).mean())
    assert "final hold evaluations: ideal (hold=2)" in (directory / "notes.txt").read_text()
