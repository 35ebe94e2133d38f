import json
from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture
def write_app(tmp_path, monkeypatch):
    """Return a function that writes an app's results of three rounds to runs/NAME, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def write_results(name, columns=None, config=None, **metadata):
        directory = Path("runs", name)
        directory.mkdir(parents=True)
        rows = {"round": [1, 2, 3], "energy_j": 0.0, "airtime_s": 0.0, "symbols": 0.0, "nmse": 0.1, "active_devices": 2}
        pd.DataFrame(rows | (columns or {"accuracy": 0.5})).to_csv(directory / "metrics.csv", index=False)
        defaults = {
            "format": 2,
            "status": "finished",
            "conditions": {"power_limit": "each device", "power_mw": 10.0},
            "config": {"seed": 0, "scheme": {"_target_": "paa"}, "label": None, "rounds": 3} | (config or {}),
        }
        (directory / "run.json").write_text(json.dumps(defaults | metadata))
        return directory

    return write_results
