"""Baseline schemes: whether each learns at its defaults, and the published feasibility of beamforming."""

import numpy as np

from floa_flower import schemes
from floa_flower.radio.antennas.beamforming import select_devices
from simulation.study import Study, main


def run_digits(study: Study) -> None:
    """Run every scheme at its defaults on the default link."""
    study.save_summary("digits", study.run([{"scheme": name} for name in study.select(*schemes.__all__)]), 0.8, last=10)


def run_feasibility(study: Study) -> None:
    """Figure 5 of Yang et al. (2020): how often one combiner gives all of 20 Rayleigh devices a gain of 1 / gamma."""
    rng, draws, rows = np.random.default_rng(0), 4 if study.quick else 500, []
    for gamma_db in (2, 3, 4):
        row: dict[str, float] = {"gamma_db": gamma_db}
        for antennas in range(2, 9):
            channels = rng.standard_normal((draws, 20, 2 * antennas)).view(complex) / np.sqrt(2)
            row[f"{antennas} antennas"] = float(
                np.mean([select_devices(h, 10 ** (-gamma_db / 10))[0].all() for h in channels])
            )
        rows.append(row)
    study.save_table("feasibility", rows)


if __name__ == "__main__":
    main("baselines", [run_digits, run_feasibility])
