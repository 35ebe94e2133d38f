"""Attacks, defenses, interference and privacy in experiments."""

import pandas as pd
import pytest
import torch

from floa_flower.experiment import RunError, report, run, sweep
from floa_flower.experiment.config.compose import compose_jobs
from floa_flower.experiment.config.scheme import build_scheme
from floa_flower.rounds import ChannelNoise
from tests.experiment.training.test_backends import SMALL, compare_backends

pytestmark = pytest.mark.usefixtures("floa")
QUICK = (*SMALL, "workers=1")


@pytest.mark.parametrize(
    "overrides",
    [
        "scheme=bev attack=label_flip attack.fraction=0.3 defense=group_median defense.groups=3 link=cell",
        "scheme=cotaf attack=noise privacy=channel_noise privacy.epsilon=1e4 interference=jammer devices_per_round=5",
    ],
)
def test_the_backends_agree(overrides):
    compare_backends(*SMALL, "rounds=3", *overrides.split())


def test_a_label_flip_equals_training_on_flipped_labels():
    inputs, labels, owners = torch.randn(60, 5), torch.arange(60) % 4, torch.arange(60) // 12
    overrides = ("scheme=ideal", "rounds=2", "partition=natural", "workers=1")

    def train(train_labels, directory, *attack):
        dataset = ((inputs, train_labels, owners), (inputs, labels))
        return run(*overrides, *attack, dataset=dataset, output_dir=directory, progress=False)["loss"].tolist()

    attacked = train(labels, "attacked", "attack=label_flip", "attack.fraction=0.4")
    is_attacker = torch.tensor(pd.read_csv("attacked/devices.csv")["attacker"].to_numpy(bool))
    assert attacked == pytest.approx(train(torch.where(is_attacker[owners], 3 - labels, labels), "flipped"), rel=1e-6)
    assert is_attacker.sum() == 2


def test_a_resume_keeps_the_attackers_and_the_account_and_cannot_overspend():
    overrides = (
        *QUICK,
        "scheme=cotaf",
        "attack=noise",
        "privacy=channel_noise",
        "privacy.epsilon=1e4",
        "privacy.rounds=4",
    )
    whole = run(*overrides, "rounds=4", output_dir="whole", progress=False)
    run(*overrides, "rounds=2", output_dir="resumed", progress=False)
    resumed = run(*overrides, "rounds=4", output_dir="resumed", progress=False)
    pd.testing.assert_frame_equal(*(rows.drop(columns=["seconds", "folder"]) for rows in (whole, resumed)))
    with pytest.raises(RunError, match="cannot be met in 5 rounds"):
        run("resume=resumed", "rounds=5", progress=False)
    devices = pd.read_csv("resumed/devices.csv")
    pd.testing.assert_frame_equal(devices, pd.read_csv("whole/devices.csv"))
    assert devices["epsilon"].max() == pytest.approx(whole["epsilon"].iloc[-1])
    assert run("resume=resumed", progress=False)["status"].tolist() == ["finished"] * 4


def test_a_report_gives_the_last_epsilon_and_says_what_it_means():
    overrides = (*QUICK, "scheme=cotaf", "rounds=2", "privacy=none,channel_noise", "privacy.epsilon=1e3")
    assert sweep(*overrides, output_dir="runs", progress=False)["folder"].nunique() == 2
    directory = report("runs", where="privacy=channel_noise")
    assert pd.read_csv(directory / "table.csv")["epsilon"].tolist() == pytest.approx([1e3])
    assert "protects nobody in a deployment" in (directory / "notes.txt").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("attack=sign_flip attack.fraction=1", "fraction must be"),
        ("attack.fraction=0.3", "attack.fraction has no effect: attack is not set"),
        ("defense=group_median devices_per_round=5", "defense.groups=8 must be at most the 5 devices of a round"),
        ("attack=label_flip dataset=diabetes loss=mse", "a regression has none"),
        ("scheme=baa privacy=channel_noise", "side information"),
        ("interference=jammer interference.distance_m=5", "no effect without a path_loss"),
    ],
)
def test_bad_input_is_refused(overrides, message):
    with pytest.raises(RunError, match=message):
        run(*QUICK, "rounds=1", *overrides.split(), progress=False)


@pytest.mark.parametrize("key", ["privacy.epsilon", "privacy.given.epsilon"])
def test_an_objects_settings_cannot_be_swept(key):
    with pytest.raises(RunError, match="has no effect: an object from Python keeps its settings"):
        sweep(*QUICK, "scheme=cotaf", f"{key}=1,100", privacy=ChannelNoise(epsilon=8.0), progress=False)


def test_a_surface_follows_the_links_carrier_and_its_settings_are_dropped_without_elements():
    jobs = compose_jobs(["scheme=ris", "scheme.elements=0,9", "scheme.phase_bits=2", "path_loss=carrier,urban"])
    surfaces = [build_scheme(job.config).uplink.power_rule.surface for job in jobs]
    assert [(item.phase_bits, item.carrier_hz) for item in surfaces] == [
        (None, 2.4e9),
        (None, 2e9),
        (2, 2.4e9),
        (2, 2e9),
    ]
