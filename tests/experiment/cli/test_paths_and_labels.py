import shlex
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from floa_flower import schemes
from floa_flower.cli import scripts
from floa_flower.experiment import RunError, error_curves, read_runs, report, run, sweep, tune
from floa_flower.experiment.config import object_registry
from floa_flower.experiment.config.compose import compose_config, compose_jobs
from floa_flower.experiment.config.overrides import find_override_value, format_text_override
from floa_flower.experiment.config.values import build_target, format_differences, get_label
from floa_flower.radio import NoFading, Rayleigh

SMALL = ("rounds=1", "devices=2", "workers=1", "+model.hidden=[4]")
SPECIAL_NAME = '[it\'s] "a", b? #1 %20 ${x} * é\\'


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [SPECIAL_NAME, "null", "'a'", "'tis", "[a]", "???", "\\???", "\\${x}", "a${", "007"])
def test_literal_override_round_trips(name):
    overrides = [format_text_override("output_dir", name)]
    assert find_override_value(overrides, "output_dir") == compose_config(overrides)["output_dir"] == name
    assert build_target("test", {"_target_": "builtins.dict", "path": name}) == {"path": name}


@pytest.mark.parametrize("name", ["'tis", "[a]", "{a:b}", "${x}", "a\\ b\\", "a?#%*", "007"])
def test_path_override_is_literal_in_a_run_and_in_a_sweep(name):
    first, _ = compose_jobs(["fading=replay", f"fading.path={name},other.npy"])
    assert first.config["fading"]["path"] == compose_config(first.overrides)["fading"]["path"] == name
    assert find_override_value([f"resume={name}"], "resume") == name


def test_run_reads_and_writes_paths_with_special_characters(floa):
    directory = Path(SPECIAL_NAME)
    (directory / "power_rule").mkdir(parents=True)
    (directory / "power_rule/custom.yaml").write_text("_target_: floa_flower.radio.PeakInversion")
    np.save(directory / "gains.npy", np.ones((3, 2)))
    inputs, labels = np.eye(4), [0, 1, 0, 1]
    np.savez(directory / "data.npz", inputs=inputs, labels=labels, test_inputs=inputs, test_labels=labels)
    files = (
        "dataset=arrays",
        f"dataset.path={directory}/data.npz",
        "fading=replay",
        f"fading.path={directory}/gains.npy",
    )
    run(*SMALL, *files, output_dir=directory / "first", progress=False)
    run(f"resume={directory}/first", "rounds=2", output_dir=directory / "second", progress=False)
    assert floa(shlex.join([f"resume={directory}/second", "rounds=3"])) == 0
    assert len(read_runs(directory / "second")) == 3
    assert floa(shlex.join(["-cd", SPECIAL_NAME, "power_rule=custom", *SMALL, "output_dir=out"])) == 0
    assert sorted(path.name for path in Path().iterdir()) == [SPECIAL_NAME, "out"]


@pytest.mark.parametrize("name", [SPECIAL_NAME, "null"])
def test_studies_write_to_exactly_the_named_directory(name):
    sweep("seed=0", *SMALL, output_dir=name, progress=False)
    assert len(sweep(format_text_override("resume", name), progress=False)) == 1
    assert report(name) == Path(name, "report").resolve()
    error_curves(trials=2, entries=10, output_dir=name, progress=False)
    tune("scheme=paa,baa", *SMALL, trials=1, seeds=1, output_dir=name, progress=False)
    assert [path.name for path in Path().iterdir()] == [name] and len(list(Path(name).glob("searches/*.db"))) == 2


def test_output_dir_override_keeps_its_interpolation():
    run(*SMALL, "seed=3", "output_dir=run/${seed}", progress=False)
    sweep(*SMALL, "seed=0,1", "output_dir=sweep/${devices}", progress=False)
    assert Path("run/3/metrics.csv").exists() and Path("sweep/2/1/metrics.csv").exists()
    with pytest.raises(RunError, match="swept key"):
        sweep(*SMALL, "seed=0,1", "output_dir=sweep/${seed}")


def test_labels_are_unchanged_in_rows_and_tables():
    named = {"-10 dB": schemes.baa(snr_db=-10), "10 dB": schemes.baa(snr_db=10), "Ü ${x}": schemes.paa}
    assert list(sweep(*SMALL, scheme=named, output_dir="out", progress=False)["scheme"]) == list(named)
    assert list(read_runs("out")["scheme"]) == list(named)
    assert [text.partition(",")[0] for text in pd.read_csv(report("out") / "table.csv")["config"]] == list(named)
    node = yaml.safe_load(Path("out/0/config.yaml").read_text())["scheme"]
    assert node["_target_"].endswith(".10_dB") and node["_label_"] == "-10 dB"


def test_labels_of_components_reach_curves_and_leaderboards():
    fading = {0: NoFading(), -1.5: Rayleigh()}
    error_curves(fading=fading, trials=2, entries=10, output_dir="curves", progress=False)
    assert list(pd.read_csv("curves/table.csv", dtype=str)["fading"]) == ["0", "-1.5"]
    leaderboard = tune(*SMALL, scheme={"-A-": schemes.baa}, fading=fading, trials=1, seeds=1, progress=False)
    assert set(leaderboard["config"]) == {"-A-, fading=0", "-A-, fading=-1.5"}


def test_colliding_labels_stay_distinct():
    named = dict.fromkeys(["paa", "a b", "a_b", 1, "1", "plain"], schemes.baa)
    with object_registry.register_objects(["scheme=paa"], {"scheme": named}) as overrides:
        nodes = [job.config["scheme"] for job in compose_jobs(overrides)]
    assert list(map(get_label, nodes)) == ["paa", "paa_2", "a b", "a_b", "1", "1_2", "plain"]
    assert [node["_label_"] for node in nodes if "_label_" in node] == ["a b", "a_b"]


def test_config_stored_without_a_label_matches_but_another_label_does_not():
    labelled = {"scheme": {"_label_": "-10 dB"}}
    assert not format_differences({"scheme": {}}, labelled)
    assert format_differences({"scheme": {"_label_": "10 dB"}}, labelled)


@pytest.mark.parametrize(
    ("command", "arguments", "name"),
    [
        (scripts.run_error, "-o out", "table.tex"),
        (scripts.run_error, "-o out", "nmse_by_scheme.pdf"),
        (scripts.run_error, "--updates source.npz -o out", "updates.npz"),
        (scripts.run_tune, "-o out", "leaderboard.png"),
        (scripts.run_tune, "-o out", "trials.csv"),
    ],
)
def test_commands_refuse_to_overwrite_files(floa, command, arguments, name):
    np.savez("source.npz", updates=np.ones((2, 4)), weights=np.ones(2))
    Path("out").mkdir()
    Path("out", name).write_text("original")
    assert name in floa(arguments, command)
    assert [path.read_text() for path in Path("out").iterdir()] == ["original"]


@pytest.mark.parametrize("key", ["output_dir", "resume"])
@pytest.mark.parametrize("name", ["sweep.json", "multirun.yaml"])
def test_sweep_refuses_another_programs_sweep_file(name, key):
    Path("out").mkdir()
    Path("out", name).write_text('{"jobs": []}')
    with pytest.raises(RunError):
        sweep(*SMALL, f"{key}=out")
    assert [path.read_text() for path in Path("out").iterdir()] == ['{"jobs": []}']


def test_damaged_search_is_refused_with_a_remedy():
    tune(*SMALL, trials=1, seeds=1, output_dir="intact", progress=False)
    for index, (suffix, size) in enumerate([("db", 50), ("db", 20_000), ("json", 50), ("json", None)]):
        (path,) = Path(shutil.copytree("intact", str(index))).glob(f"searches/*.{suffix}")
        if size is None:
            path.unlink()
        else:
            path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(RunError, match=f"{path.name} is damaged.*new output_dir"):
            tune(*SMALL, trials=1, seeds=1, output_dir=str(index), progress=False)


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (scripts.run_tune, "--trials 100001", "trials must be at most 100000"),
        (scripts.run_tune, "--seeds 10001", "seeds must be at most 10000"),
        (scripts.run_error, "--trials 1000001", "trials must be at most 1000000"),
        (scripts.run_error, "--entries 1000000000", "entries must be at most"),
        (scripts.run_error, "devices=2,1000000000 --entries 1", "devices must be at most"),
    ],
)
def test_excessive_counts_are_refused(floa, command, arguments, message):
    assert message in floa(arguments, command) and not list(Path().iterdir())


@pytest.mark.parametrize("overrides", ["seed=range(0,1000000000)", "seed=range(99999) rounds=range(1,99999)"])
def test_excessive_range_is_refused_without_enumeration(overrides):
    compose_jobs([])
    started = time.process_time()
    with pytest.raises(RunError, match="100000 runs at most"):
        compose_jobs(overrides.split())
    assert time.process_time() - started < 0.5


def test_run_summary_counts_silent_rounds(floa, metrics, capsys):
    assert floa("scheme=baa scheme.cutoff=1.5 devices=2 rounds=6 workers=1 output_dir=out") == 0
    silent_rounds = sum(row["active_devices"] == 0 for row in metrics("out"))
    assert 0 < silent_rounds < 6
    assert f"{silent_rounds} of 6 rounds were silent" in capsys.readouterr().out
