import runpy
import signal

import numpy as np
import pandas as pd
import pytest

from floa_flower import schemes
from tests.flower.harness import assert_same_model, build_client_app, run_over_the_air
from tests.runtimes.guides import WITH_FEEDBACK, WITH_MEMORY, list_commands, write_module


def test_the_code_of_the_extending_guide_runs(flower):
    write_module("extending.md", flower.directory / "my_radio.py")
    assert "nmse" in flower.run("python my_radio.py")
    commands = list_commands("extending.md")
    assert len(commands) > 1
    for index, command in enumerate(commands):
        flower.run(f"{command} output_dir={index}")
        assert flower.read_metrics(str(index))[-1]["accuracy"] > 0.5


def test_its_components_with_memory_give_the_same_metrics_with_the_mod_or_without(tmp_path):
    write_module("extending.md", tmp_path / "my_radio.py")
    components = runpy.run_path(tmp_path / "my_radio.py", run_name="my_radio")
    scheme = schemes.baa(encoder=components["TopK"](), power_rule=components["EnergyQueue"]())
    packed, plain = (
        run_over_the_air("message", scheme, build_client_app("message", encoding=item), fraction=0.6, rounds=10)
        for item in ("mod", "server")
    )
    assert_same_model(packed.model, plain.model)
    np.testing.assert_equal(packed.metrics, plain.metrics)
    assert max(plain.metrics["radio-longest-queue"]) > 0


@pytest.mark.parametrize("components", [WITH_MEMORY, WITH_FEEDBACK], ids=["memory", "feedback"])
def test_its_components_give_the_same_metrics_on_one_worker_or_two_across_a_kill(flower, floa, components):
    settings = f"{components} devices_per_round=4 rounds=60"
    write_module("extending.md", flower.directory / "my_radio.py")
    eager = "from floa_flower.experiment.storage import run_directory as r; r._CHECKPOINT_INTERVAL_S = 0"
    main = "from floa_flower.cli import scripts; scripts.run_floa()"
    process = flower.start(
        "killed",
        f"python -c '{eager}; {main}' {settings} workers=2 output_dir=killed",
    )
    rows = flower.directory / "killed/metrics.csv"
    flower.wait_until(lambda: rows.exists() and rows.read_text().count("\n") > 6)
    process.kill()
    assert process.wait() == -signal.SIGKILL and not (flower.directory / "killed/run.png").exists()
    assert floa("resume=killed") == floa(f"{settings} workers=1 output_dir=whole") == 0
    assert flower.read_metrics("killed") == flower.read_metrics("whole")


def test_the_code_of_the_training_guide_runs(flower):
    write_module("training.md", flower.directory / "guide.py")
    assert "top3_accuracy" in flower.run("python -c 'import guide; print(list(guide.rows))'")


def test_the_tutorial_goes_from_a_new_encoder_to_a_figure_and_a_table(flower):
    write_module("tutorial.md", module := flower.directory / "ternary.py")
    assert len(module.read_text().splitlines()) < 40
    for command in list_commands("tutorial.md"):
        flower.run(command.replace("--trials 8", "--trials 2").replace("--seeds 3", "--seeds 2"))
    table = pd.read_csv(flower.directory / "paper/table.csv").set_index("config")
    assert table.filter(like="ternary", axis=0)["runs_at_target"].tolist() == [2] and len(table) == 3
    assert all((flower.directory / "paper" / name).exists() for name in ("table.tex", "accuracy_by_symbols.pdf"))
