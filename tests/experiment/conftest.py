import csv

import pytest


@pytest.fixture
def metrics(tmp_path):
    """Return a function that reads the rows of a run's metrics.csv, without `seconds`."""

    def read(directory):
        with (tmp_path / directory / "metrics.csv").open() as file:
            return [
                {key: float(row[key]) for key in row if key != "seconds" and row[key] != "nan"}
                for row in csv.DictReader(file)
            ]

    return read
