from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import exp1
from scipy.stats import binom, ttest_1samp

from floa_flower.cli import scripts
from floa_flower.experiment import error_curves
from floa_flower.radio import Allocation, Scheme, TruncatedInversion

SNR_DB = np.array([-10, 0, 10])
SWEEP, NOISE = "link.snr_db=0,10,-10", 10 ** (-SNR_DB / 10)  # Relative to a power limit of 1.


def compute_cotaf_mse(noise, devices=10, transmit_probability=0.8):
    senders = np.arange(1, devices + 1)
    sampling = 1 / senders - 1 / devices
    errors = sampling + np.outer(noise, 1 / (2 * senders**2 * -np.log(transmit_probability)))
    return errors @ binom.pmf(senders, devices, transmit_probability)


CLOSED_FORMS = {  # For 10 devices with independent unit normal updates.
    "paa": (1 - np.exp(-0.5) * 2 / np.pi) / 10 + NOISE * exp1(0.5) * (2 / np.pi) / (2 * 100),
    "cotaf": compute_cotaf_mse(NOISE),
    "blind": 10 * (10 * 2 + 2 * NOISE) / (64 * 100) / 2,
}


# Fixed at about two standard errors of 200 trials at 10 dB. The seeds are fixed, and the largest deviation is 3.5%.
RELATIVE_TOLERANCES = {"paa": 0.025, "cotaf": 0.1, "blind": 0.05}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_curves_match_their_closed_forms(name, tmp_path):
    table = error_curves(f"scheme={name}", SWEEP, trials=200, output_dir=tmp_path)
    assert list(table["link.snr_db"]) == list(SNR_DB) and (table["mse_ci95"] < 0.12 * table["mse"]).all()
    np.testing.assert_allclose(table["mse"], CLOSED_FORMS[name], rtol=RELATIVE_TOLERANCES[name])


def test_interval_is_students_interval_of_the_trials(tmp_path, monkeypatch):
    errors, aggregate = [], Scheme.aggregate

    def record_error(*args, **kwargs):
        result = aggregate(*args, **kwargs)
        errors.append(result.to_row()["mse"])
        return result

    monkeypatch.setattr(Scheme, "aggregate", record_error)
    (row,) = error_curves(trials=5, entries=100, output_dir=tmp_path).to_dict("records")
    assert len(set(errors)) == 5
    interval = row["mse"] - row["mse_ci95"], row["mse"] + row["mse_ci95"]
    np.testing.assert_allclose(interval, ttest_1samp(errors, 0).confidence_interval())


def test_real_updates_come_from_a_run_and_can_be_used_again(floa):
    assert floa("scheme=ideal rounds=2 +model.hidden=[8] output_dir=two") == 0
    assert floa("resume=two rounds=3 output_dir=three") == 0
    points = "scheme=ideal,paa,sca scheme.cutoff=0.1,0.5 --trials 3"
    assert floa(f"{points} --updates two -o first --style ieee", scripts.run_error) == 0
    saved, before, after = (np.load(name) for name in ("first/updates.npz", "two/model.npz", "three/model.npz"))
    step = np.concatenate([before[name] - after[name] for name in before], axis=None)
    np.testing.assert_allclose(np.average(saved["updates"], 0, saved["weights"]), step, atol=1e-6)
    assert floa(f"{points} --updates first/updates.npz -o second", scripts.run_error) == 0
    assert pd.read_csv("first/table.csv").equals(pd.read_csv("second/table.csv"))
    assert Path("first/nmse_by_scheme_cutoff.pdf").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rounds=5", "rounds=5 has no effect"),
        ("--x devices", "was not swept"),
        ("--updates absent.npy", "absent.npy"),
        ("--trials 1", "trials"),
    ],
)
def test_invalid_input_is_refused_with_its_cause(floa, arguments, message):
    assert message in floa(arguments, scripts.run_error) and not Path("errors").exists()


def test_measured_power_is_reported_with_a_note_above_the_limit(tmp_path):
    class OverpoweredRule(TruncatedInversion):
        def allocate(self, demand):
            allocation = super().allocate(demand)
            return Allocation(allocation.precoders * 10, allocation.amplitude * 10)

    rules = {"normal": TruncatedInversion(), "overpowered": OverpoweredRule()}
    options = {"power_rule": rules, "trials": 3, "entries": 100, "output_dir": tmp_path}
    table = error_curves("link.free_side_information=true", **options)
    normal_mw, overpowered_mw = table["max_device_power_mw"]
    assert overpowered_mw == pytest.approx(100 * normal_mw)
    assert f"power_rule=overpowered: {overpowered_mw:.5g} mW, limit 10 mW" in table.attrs["text"]
