import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from floa_flower.cli import scripts
from floa_flower.experiment import read_runs
from floa_flower.experiment.storage.checkpoint import Checkpoint

WITH_MEMORY = "scheme=a_dsgd scheme.iterations=5 strategy=fedadam"
RUN = f"{WITH_MEMORY} model=cnn fading.correlation=0.8 devices_per_round=4 seed=3 workers=2"
# This checkpoints after every round, so that a signal is likely to arrive during a write.
# A shell's background job inherits SIG_IGN for SIGINT, so the default handler is restored.
PROGRAM = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
from floa_flower.cli import scripts
from floa_flower.experiment.storage import run_directory
run_directory._CHECKPOINT_INTERVAL_S = 0
scripts.run_floa()
"""


def send_signal_when(signal_number, arguments, is_ready):
    process = subprocess.Popen([sys.executable, "-c", PROGRAM, *arguments.split()], start_new_session=True)
    try:
        while not is_ready():
            assert process.poll() is None
            time.sleep(0.002)
        # A terminal sends Ctrl-C to the workers too; after a kill they must detect the parent's exit.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        return process.wait(30)
    finally:
        process.kill()


def has_rows(count):
    path = Path("stopped/metrics.csv")
    return lambda: path.exists() and path.read_text().count("\n") > count


def test_a_run_that_is_killed_or_interrupted_resumes_to_the_same_results(floa, metrics, tmp_path):
    assert floa(f"{RUN} rounds=40 output_dir=uninterrupted") == 0
    send_signal_when(signal.SIGKILL, f"{RUN} rounds=40 output_dir=stopped", Path("stopped/checkpoint.npz").exists)
    send_signal_when(signal.SIGKILL, "resume=stopped", has_rows(5))
    assert send_signal_when(signal.SIGINT, f"{RUN} resume=stopped", has_rows(20)) == 130
    assert 20 <= len(Checkpoint.load(tmp_path / "stopped").rows) < 40
    with Path("stopped/metrics.csv").open("a") as file:
        file.write("99,0.5,half a ro")
    assert floa("resume=stopped") == 0
    assert metrics("stopped") == metrics("uninterrupted")
    assert Path("stopped/devices.csv").read_text() == Path("uninterrupted/devices.csv").read_text()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From the abandoned archive.
def test_an_interrupt_that_numpy_replaces_with_value_error_still_exits_with_130(floa, monkeypatch):
    open_member, interrupts = zipfile.ZipFile.open, [KeyboardInterrupt]
    open_members = []

    def open_and_interrupt(archive, *arguments, **options):
        open_members.append(open_member(archive, *arguments, **options))
        if Path("out/metrics.csv").exists() and interrupts:
            raise interrupts.pop()
        return open_members[-1]

    monkeypatch.setattr(zipfile.ZipFile, "open", open_and_interrupt)
    assert floa("rounds=2 workers=1 output_dir=out") == 130
    assert len(Checkpoint.load(Path("out")).rows) == 2


def test_resuming_may_add_rounds_and_move(floa, metrics):
    assert floa(f"{RUN} rounds=4 output_dir=uninterrupted") == floa(f"{RUN} rounds=2 output_dir=first") == 0
    Path("first").rename("déplacé,1")
    assert floa("resume=déplacé,1/checkpoint.npz workers=1 rounds=4 output_dir=longer") == 0
    assert metrics("longer") == metrics("uninterrupted") and len(metrics("déplacé,1")) == 2


def test_any_other_difference_is_refused_and_named(floa, metrics):
    assert floa("scheme=obda rounds=2 output_dir=out") == 0
    assert "scheme.step was 0.0003, is 0.1" in floa("resume=out scheme.step=0.1")
    assert "seed was 0, is 1" in floa("resume=out seed=1")
    assert "has completed 2" in floa("resume=out rounds=1")
    Path("out/copy.npz").write_bytes(Path("out/checkpoint.npz").read_bytes())
    assert "earlier results" in floa("resume=out/copy.npz rounds=3")
    assert len(metrics("out")) == 2


@pytest.mark.parametrize(("state", "message"), [(b"{", "damaged"), (json.dumps({"format": 99}).encode(), "format 99")])
def test_a_damaged_or_newer_checkpoint_is_refused(floa, state, message):
    np.savez("odd.npz", state=np.frombuffer(state, np.uint8))
    assert message in floa("resume=odd.npz")


def test_format_1_as_documented_opens(tmp_path):
    state = {
        "format": 1,
        "config": {"seed": 4},
        "overrides": ["seed=4"],
        "rows": [{"round": 1}],
        "device_totals": {"0": [1, 1, 0.5]},
        "diverged": False,
    }
    np.savez(
        tmp_path / "checkpoint.npz",
        state=np.frombuffer(json.dumps(state).encode(), np.uint8),
        **{"model/w": np.ones(2)},
    )
    loaded = Checkpoint.load(tmp_path)
    assert (loaded.rows, loaded.device_totals, list(loaded.model["w"])) == (
        [{"round": 1}],
        {"0": [1, 1, 0.5, 0.0, 0]},
        [1, 1],
    )


FORMAT_1 = Path(__file__).with_name("format1")


@pytest.mark.parametrize("name", sorted(path.name for path in FORMAT_1.iterdir() if path.is_dir()))
def test_a_run_of_format_1_reports_and_resumes_under_its_old_conventions(floa, tmp_path, name):
    """four-rounds.csv contains the results of the release that wrote these directories, after four rounds."""
    shutil.copytree(FORMAT_1 / name, "old")
    shutil.copy(FORMAT_1 / "gains.csv", ".")
    stored, expected = (
        np.genfromtxt(f"old/{file}.csv", delimiter=",", names=True) for file in ("metrics", "four-rounds")
    )
    renamed = {"mse": "channel_mse", "predicted_mse": "predicted_channel_mse"}
    rows = read_runs("old")
    assert set(rows["status"]) == {"finished"}
    assert all(list(rows[renamed.get(column, column)]) == list(stored[column]) for column in stored.dtype.names)

    assert floa("resume=old rounds=4") == 0
    rows = read_runs("old")
    for column in set(expected.dtype.names) - {"seconds", "predicted_mse"}:
        np.testing.assert_allclose(rows[renamed.get(column, column)], expected[column], rtol=2e-3, err_msg=column)
    assert list(rows["predicted_channel_mse"][:2]) == list(stored["predicted_mse"]) and rows["mse"][2:].notna().all()


def test_format_1_directories_report_together_with_their_links_named(floa, capsys):
    shutil.copytree(FORMAT_1, "old")
    assert floa("old", scripts.run_report) == 0
    output = capsys.readouterr().out
    assert "synchronous: has no power limit" in output.replace("ideal, ", "") and "links differ in esn0_db" in output


@pytest.mark.parametrize("strategy", ["fedavgm", "fedyogi"])
def test_a_resume_restores_the_servers_optimizer(floa, metrics, strategy):
    for rounds, directory in ((4, "uninterrupted"), (2, "stopped")):
        assert floa(f"strategy={strategy} scheme=sketched workers=1 rounds={rounds} output_dir={directory}") == 0
    assert floa("resume=stopped rounds=4") == 0 and metrics("stopped") == metrics("uninterrupted")


def test_a_schedule_cannot_be_extended_by_a_resume(floa):
    assert floa("schedule=cosine rounds=1 output_dir=out") == 0
    assert "schedule.rounds is fixed at 1" in floa("resume=out rounds=2")


MODEL = """
from torch import nn
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, {width})
    def forward(self, inputs):  # {comment}
        return super().forward(inputs) * {factor}
"""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gain": 2}, "the gain file has changed"),
        ({"label": 1}, "the data has changed"),
        ({"width": 3}, "the model has changed"),
        ({"factor": 1.001}, "the model has changed"),
        ({"comment": "reworded"}, None),
    ],
)
def test_a_resume_detects_a_changed_file_and_does_not_modify_the_run(floa, tmp_path, monkeypatch, change, message):
    def write(gain=1, label=0, width=2, factor=1, comment=""):
        np.save("gains.npy", np.full((2, 2), gain))
        inputs, labels = np.eye(4), [label, 1, 0, 1]
        np.savez("données.npz", inputs=inputs, labels=labels, test_inputs=inputs, test_labels=[0, 1, 0, 1])
        Path("changing.py").write_text(MODEL.format(width=width, factor=factor, comment=comment))
        monkeypatch.delitem(sys.modules, "changing", raising=False)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write()
    files = "dataset=arrays dataset.path=données.npz fading=replay fading.path=gains.npy model._target_=changing.Net"
    assert floa(f"{files} devices=2 rounds=1 workers=1 output_dir=out") == 0
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    write(**change)
    status = floa("resume=out rounds=2")
    del sys.modules["changing"]
    assert status == 0 if message is None else message in status
    assert message is None or {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_a_sweep_that_is_killed_resumes_and_repeats_no_finished_run(floa, metrics):
    sweep = "-m seed=0,1,2,3,4 rounds=15 workers=2"
    assert floa(f"{sweep} output_dir=uninterrupted") == 0
    send_signal_when(signal.SIGKILL, f"{sweep} output_dir=stopped", Path("stopped/0/run.png").exists)
    modification_time = Path("stopped/0/metrics.csv").stat().st_mtime_ns
    assert not Path("stopped/4/run.png").exists() and floa("resume=stopped") == 0
    assert all(metrics(f"stopped/{job}") == metrics(f"uninterrupted/{job}") for job in range(5))
    assert Path("stopped/0/metrics.csv").stat().st_mtime_ns == modification_time


def test_a_full_disk_is_reported_and_the_run_resumes_afterwards(floa, metrics, monkeypatch):
    assert floa("rounds=4 workers=1 output_dir=uninterrupted") == floa("rounds=2 workers=1 output_dir=out") == 0

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "No space left on device" in (message := floa("resume=out rounds=4")) and "floa resume=" in message
    assert (
        not list(Path("out").glob(".*"))
        and floa("resume=out rounds=4") == 0
        and metrics("out") == metrics("uninterrupted")
    )
