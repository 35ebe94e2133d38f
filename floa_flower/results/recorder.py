"""Records the rounds of a user's own app: totals for the log, and a directory that `floa-report` reads."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from typing import Any

from floa_flower.identity.fingerprint import compute_fingerprint
from floa_flower.radio.description import describe
from floa_flower.radio.memory import iter_custom_components
from floa_flower.radio.scheme import Scheme
from floa_flower.results.files import (
    METADATA_FILE,
    METRICS_FILE,
    OPEN,
    MetricsFile,
    expand_metrics,
    require_no_results,
    write_metadata,
)


class Recorder:
    """The server's evaluation keeps its names; the clients' metrics get the prefixes train_ and eval_."""

    def __init__(self, output_directory: str | Path | None, scheme: Scheme, seed: int, label: str | None) -> None:
        self.directory = None if output_directory is None else Path(output_directory).expanduser().resolve()
        self._scheme = scheme
        self._config: dict[str, Any] = {"seed": seed, "label": label, "scheme": describe(scheme)}
        self._fingerprints: dict[str, Any] = {}
        self._rows: list[dict[str, float]] = []
        self._totals: Counter[str] = Counter()
        self._power_sums_mw: Counter[int] = Counter()
        self._round_counts: Counter[int] = Counter()
        self._status: str | None = None
        self._require_unused()

    @property
    def has_begun(self) -> bool:
        """Whether a run is being recorded."""
        return self._status is not None

    def begin(self, status: str, round_count: int | None) -> None:
        """Start a run. Raise ValueError if the directory contains results."""
        self._require_unused()
        self._rows, self._config["rounds"] = [], round_count
        for counter in (self._totals, self._power_sums_mw, self._round_counts):
            counter.clear()
        if self.directory:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._file = MetricsFile(self.directory)
            if components := list(iter_custom_components(self._scheme)):
                self._fingerprints = {"scheme": asdict(compute_fingerprint(components))}
        self.set_status(status)

    def add_settings(self, **sections: Mapping[str, Any]) -> None:
        """Record the values that distinguish this app from another, except those that vary among its seeds."""
        self._config |= {section: self._describe_settings(values) for section, values in sections.items()}
        self.set_status(self._status or OPEN)

    def set_status(self, status: str) -> None:
        """Write run.json."""
        self._status = status
        if self.directory:
            powers = [self._power_sums_mw[device] / count for device, count in self._round_counts.items()]
            write_metadata(
                self.directory,
                status,
                self._scheme.conditions(),
                config=self._config,
                fingerprints=self._fingerprints,
                round_count=len(self._rows),
                max_device_power_mw=max(powers, default=0.0),
            )

    def add_round(self, round: int, row: Mapping[str, float], device_powers_mw: Mapping[int, float]) -> None:
        """Add a row with the radio's numbers."""
        self._totals.update({**row, "silent_rounds": not row["active_devices"]})
        self._power_sums_mw.update(device_powers_mw)
        self._round_counts.update(device_powers_mw.keys())
        self._rows.append({"round": round, **row})
        if self._status == OPEN:  # The end of the run goes unseen.
            self.set_status(OPEN)

    def add_metrics(self, round: int, metrics: Mapping[str, Any] | None, prefix: str = "") -> None:
        """Add the app's metrics to the row of `round`, and write it."""
        if self.directory and round > 0:
            if not self._rows or self._rows[-1]["round"] != round:
                self._rows.append({"round": round})
            for name, value in expand_metrics(metrics).items():
                column = prefix + name.removeprefix(prefix)
                self._rows[-1][f"app_{column}" if column in self._rows[-1] else column] = value
            self._file.update(self._rows)

    def format_totals(self) -> str:
        """Return the line that ends the log."""
        costs = "{symbols:.4g} symbols, {airtime_s:.4g} s and {energy_j:.4g} J".format_map(self._totals)
        rounds = f"{len(self._rows)} rounds, {self._totals['silent_rounds']} of them silent"
        return f"Over the air in all: {costs} in {rounds}" + (f". Results: {self.directory}" if self.directory else "")

    def _describe_settings(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        settings = {}
        for name, value in values.items():
            if isinstance(value, Mapping):
                settings[str(name)] = self._describe_settings(value)
            elif _is_plain(value) and not self._is_run_specific(str(name), value):
                settings[str(name)] = describe(value)
        return settings

    def _is_run_specific(self, name: str, value: Any) -> bool:
        """Return True for the round number, the seed, and a path at or below the output directory."""
        if isinstance(value, str) and value.isprintable() and value.strip("./"):
            return Path(value).absolute().is_relative_to(str(self.directory))
        return name == "server-round" or ("seed" in name.lower() and value == self._config["seed"])

    def _require_unused(self) -> None:
        if self.directory:
            require_no_results(self.directory, (METRICS_FILE, METADATA_FILE))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, Real | str)
