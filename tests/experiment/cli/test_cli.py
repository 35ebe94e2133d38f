import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from floa_flower import schemes
from floa_flower.experiment.config.compose import compose_config, get_config_directory
from floa_flower.experiment.config.scheme import build_scheme

SCHEMES = schemes.__all__
EXPERIMENTS = sorted(path.stem for path in (get_config_directory() / "experiment").glob("*.yaml"))


def test_the_default_run_learns_digits_and_writes_its_results(floa, metrics, tmp_path, capsys):
    assert floa("") == 0
    (directory,) = (tmp_path / "outputs").iterdir()
    rows = metrics(directory)
    assert [row["round"] for row in rows] == list(range(1, 101)) and rows[-1]["accuracy"] >= 0.9
    files = {"checkpoint.npz", "config.yaml", "run.json", "model.npz", "run.png"}
    files |= {"devices.csv", "metrics.csv", "roc.csv"}
    assert {path.name for path in directory.iterdir()} == files and str(directory) in capsys.readouterr().out
    by_device = np.loadtxt(directory / "devices.csv", delimiter=",", skiprows=1)
    assert by_device[:, 3].sum() == pytest.approx(sum(row["energy_j"] for row in rows))


def test_devices_that_were_never_sampled_are_listed(floa, tmp_path):
    assert floa("rounds=1 devices_per_round=2 scheme.cutoff=1e-9 output_dir=out") == 0
    by_device = np.loadtxt(tmp_path / "out/devices.csv", delimiter=",", skiprows=1)
    assert list(by_device[:, 0]) == list(range(10)) and by_device[:, 1].sum() == 2


@pytest.mark.parametrize("name", SCHEMES)
def test_a_schemes_option_is_its_recipe_on_the_shared_link(name):
    recipe = getattr(schemes, name)
    assert build_scheme(compose_config([f"scheme={name}"])) == recipe()
    assert build_scheme(compose_config([f"scheme={name}", "link.snr_db=3"])) == recipe(snr_db=3)


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_every_scheme_runs_under_every_experiment(floa, metrics, experiment):
    small = "dataset=digits devices=4 rounds=1 training.steps=2 workers=1"
    assert floa(f"-m experiment={experiment} scheme={','.join(SCHEMES)} {small} output_dir=sweep") == 0
    assert all(np.isfinite(metrics(f"sweep/{job}")[0]["mse"]) for job in range(len(SCHEMES)))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("experiment=misaligned_mnist", {"esn0_db": -20, "free_side_information": True, "block_symbols": 14}),
        ("experiment=misaligned_mnist scheme.noise_mw=0.5", {"esn0_db": None, "noise_mw": 0.5}),
        ("experiment=misaligned_mnist link.snr_db=10", {"esn0_db": None, "noise_mw": 1}),
        (
            "experiment=misaligned_mnist link=cell",
            {"noise_mw": 10**-10.9, "free_side_information": False, "block_symbols": 1},
        ),
        ("link=cell path_loss=none link.snr_db=0 link.power_mw=2", {"power_mw": 2, "noise_mw": 2, "bandwidth_hz": 1e6}),
        ("link=cell path_loss=none esn0_db=5 scheme.power_mw=1", {"esn0_db": 5, "power_mw": 1}),
        ("link.snr_db=0 scheme.snr_db=10", {"noise_mw": 1}),
    ],
)
def test_link_settings_take_precedence_in_the_order_scheme_override_file(overrides, expected):
    link = build_scheme(compose_config(overrides.split())).link
    assert {key: getattr(link, key) for key in expected} == {
        k: v and pytest.approx(v, rel=1e-9, abs=0) for k, v in expected.items()
    }


def test_an_override_is_dropped_from_the_jobs_in_which_it_has_no_effect(floa, tmp_path):
    assert floa("-m scheme=ideal,paa scheme.cutoff=0.1,0.9 zeros=positive rounds=1 workers=1 output_dir=s") == 0
    configs = [yaml.safe_load(path.read_text())["scheme"] for path in sorted(tmp_path.glob("s/*/config.yaml"))]
    assert [(config.get("cutoff"), config.get("zeros")) for config in configs] == [
        (None, None),
        (0.1, "positive"),
        (0.9, "positive"),
    ]


def test_a_sweep_releases_the_objects_of_its_finished_jobs(floa):
    assert floa("rounds=1 output_dir=warm") == 0
    gc.collect()
    before = len(gc.get_objects())
    assert floa("-m seed=range(6) rounds=1 workers=1 output_dir=s") == floa("rounds=1 workers=2 output_dir=one") == 0
    gc.collect()
    assert gc.get_freeze_count() == 0 and len(gc.get_objects()) - before < 5000


def test_a_custom_option_loads_from_a_config_dir_and_resumes_without_it(floa, metrics, tmp_path):
    (tmp_path / "my conf/power_rule").mkdir(parents=True)
    (tmp_path / "my conf/power_rule/peaky.yaml").write_text("_target_: floa_flower.radio.PeakInversion\ncutoff: 1e-9")
    assert floa("--config-dir 'my conf' power_rule=peaky rounds=1 output_dir=out") == floa("resume=out rounds=2") == 0
    assert [row["active_devices"] for row in metrics("out")] == [10, 10]


def test_hydras_flags_show_the_options_and_the_config(floa, capsys):
    assert floa("--help") in (0, None) and "a_dsgd, aligned_ml" in capsys.readouterr().out
    assert floa("scheme=obda --cfg job --resolve") in (0, None) and "step: 0.0003" in capsys.readouterr().out


@pytest.mark.parametrize(
    "overrides",
    [
        "fading=rician fading.correlation=0.9 path_loss=ring channel.subcarriers=8 channel.estimation_error=0.01",
        "scheme=baa power_rule=threshold scheme.entries_per_symbol=2 partition=dirichlet precision=bfloat16",
        "scheme=sca encoder=mo scheme.receiver=lmmse_unit_gain devices_per_round=3 partition=shards",
        "fading=replay fading.path=gäins.csv fading.axes=rounds,devices scheme.divide_by=transmitters",
        "link=cell scheme=beamforming encoder=sketch channel.phase_error_rad=0.1",
        "link=cell path_loss=none scheme=digital scheme.access=ofdma",
        "optimizer=adam training.weight_decay=1e-4 schedule=cosine strategy=fedadam loss=mse",
        "model=cnn transform=crop_flip transform.padding=1 transform.flip=false scheme=ideal",
    ],
)
def test_components_combine_from_the_command_line(floa, metrics, tmp_path, overrides):
    np.savetxt(tmp_path / "gäins.csv", np.random.default_rng(0).rayleigh(size=(8, 10)), delimiter=",")
    assert floa(f"{overrides} rounds=8 output_dir=out") == 0
    assert metrics("out")[-1]["loss"] < metrics("out")[0]["loss"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("scheme=qam", "qam"),
        ("roundz=3", "roundz"),
        ("+scheme.gain=3", "gain"),
        ("scheme.power_mw=-1", "power_mw must be a finite number above 0, got -1"),
        ("rounds=many", "'many'"),
        ("devices=5000", "devices=5000"),
        ("devices_per_round=11", "devices_per_round=11"),
        ("partition=dirichlet partition.alpha=0", "alpha"),
        ("scheme=sca scheme.esn0_db=0 scheme.noise_mw=1", "not both"),
        ("scheme=sca power_rule=threshold", "cannot combine"),
        ("scheme=aligned_ml scheme.keep_limit=false fading=rician", "cannot combine"),
        ("-m scheme=paa,sca channel.subcarriers=4", "cannot combine"),
        ("+training.lr=0.5", "did you mean training.learning_rate"),
        ("training.lr=0.5", "did you mean training.learning_rate"),
        ("+snr_db=-60", "did you mean link.snr_db"),
        ("+link.snr=3", "did you mean link.snr_db"),
        ("scheme.cutof=1", "did you mean scheme.cutoff"),
        ("-m scheme=ideal,sca scheme.cutoff=0.1", "no setting scheme.cutoff"),
        ("esn0_db=banana", "'banana'"),
        ("scheme=ideal link.snr_db=banana", "'banana'"),
        ("scheme.cutoff=-5 power_rule=threshold", "scheme.cutoff=-5 has no effect"),
        ("scheme=baa zeros=positive", "zeros=positive has no effect"),
        ("shards_per_device=3", "requires partition=shards"),
        ("optimizer=adam training.momentum=0.9", "Adam has no such parameter"),
        ("hold=3", "requires stop_at_accuracy"),
        ("link.snr_db=0 link.noise_mw=1", "noise_mw=1 and snr_db=0"),
        ("link.snr_db=0 esn0_db=1", "snr_db=0 and esn0_db=1"),
        ("link.power_mw=1 link.power_dbm=3", "power_mw=1 and power_dbm=3"),
        ("seed=0,1", "floa -m"),
        ("dataset=diabetes", "set loss=mse"),
        ("schedule=step schedule.every=0", "every"),
        ("strategy._target_=flwr.serverapp.strategy.FedMedian", "only their sum"),
        ("scheme=sca scheme.solver=algorithm1 scheme.power_mw=0.5", "power_mw=0.5"),
        ("fading=replay", "fading.path"),
        ("model._target_=nowhere.Net", "nowhere.Net"),
        ("dataset=image_folder dataset.root=absent", "absent/train/CLASS"),
        ("output_dir=/dev/null/out", "/dev/null/out"),
        ("-m output_dir=/dev/null/out", "/dev/null/out"),
        ("resume=absent", "no checkpoint"),
    ],
)
def test_bad_input_ends_before_training_with_a_message(floa, tmp_path, capsys, arguments, expected):
    status = floa(arguments)
    message = f"{status}{capsys.readouterr().err}"
    assert status and expected in message and "Traceback" not in message
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_missing_data_set_names_its_files_and_their_directory(floa, monkeypatch):
    def raise_network_error(*_):
        raise RuntimeError("no network")

    monkeypatch.setattr("torchvision.datasets.MNIST.download", raise_network_error)
    message = floa("dataset=mnist dataset.root=data")
    assert "train-images-idx3-ubyte" in message and "data/MNIST/raw" in message


@pytest.mark.parametrize("mode", ["", "-m"])
def test_earlier_results_are_never_overwritten(floa, tmp_path, mode):
    assert floa(f"{mode} rounds=1 output_dir=out") == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert "earlier results" in floa(f"{mode} rounds=2 output_dir=out")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_a_run_that_diverges_reports_it_and_keeps_its_rows(floa, metrics, capsys):
    assert floa("scheme=baa training.learning_rate=1e3 training.batch_size=null output_dir=out") == 3
    assert "diverged" in capsys.readouterr().out and 1 < len(metrics("out")) < 100


def test_the_number_of_workers_does_not_change_a_run_with_dropout(floa, metrics):
    for workers in (1, 3):
        assert floa(f"model=cnn rounds=2 devices_per_round=5 workers={workers} output_dir=w{workers}") == 0
    assert metrics("w1") == metrics("w3")


def test_a_custom_model_and_data_set_load_by_target(floa, metrics, tmp_path):
    (tmp_path / "my_parts.py").write_text(
        "import torch\n"
        "from torch import nn\n"
        "def model(classes, width):\n"
        "    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, classes))\n"
        "def data():\n"
        "    points = [(x, int(x[0] > 0)) for x in torch.randn(430, 4, generator=torch.Generator().manual_seed(0))]\n"
        "    return points[:330], points[330:]\n"
    )
    assert (
        floa("model._target_=my_parts.model +model.width=8 dataset._target_=my_parts.data rounds=20 output_dir=out")
        == 0
    )
    assert metrics("out")[-1]["accuracy"] > 0.8
    assert yaml.safe_load((tmp_path / "out/config.yaml").read_text())["model"]["width"] == 8


def test_a_sweep_runs_under_a_launcher_plugin(floa, metrics):
    sweep = "-m seed=0,1 rounds=2 workers=1"
    command = [Path(sys.executable).with_name("floa"), *sweep.split()]
    subprocess.run([*command, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "output_dir=parallel"], check=True)
    assert floa(f"{sweep} output_dir=serial") == 0
    assert metrics("parallel/1") == metrics("serial/1") != metrics("serial/0")


def test_without_the_extra_floa_says_what_to_install(floa, monkeypatch):
    monkeypatch.setattr("floa_flower.cli.scripts.find_spec", lambda name: None)
    assert 'pip install ".[simulation]"' in floa("")
