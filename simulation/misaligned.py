"""Figures 3 to 9 of the misaligned paper, its packet errors, and our receivers for its link."""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from floa_flower.experiment.analysis import plots
from floa_flower.experiment.analysis.figures import Canvas, Panel
from floa_flower.experiment.storage.results import read_results
from floa_flower.radio.misaligned import Timing, design_transceiver
from simulation.study import Settings, Study, build_accuracy_panel, main

PAPER: dict[str, object] = {"experiment": "misaligned_mnist"}
PUBLISHED = [{"scheme": name} for name in ("sca", "aligned_ml", "aligned_sample", "synchronous", "ideal")]
UNIT_GAIN = {"scheme": "sca", "scheme.receiver": "lmmse_unit_gain"}
# The paper gives no rounds. These are the first, in tens, that give `ideal` its published accuracy on i.i.d. data.
MINI_BATCH = PAPER | {"rounds": 130}
FULL_BATCH = PAPER | {"rounds": 270, "training.batch_size": "null"}
SEEDS, LAST, LENGTH = (0, 1, 2), 20, 260


def run_mini_batch(study: Study) -> None:
    """Figures 3 to 5, for batches of 128."""
    _run_learning_curves(study, "mini_batch", MINI_BATCH)


def run_full_batch(study: Study) -> None:
    """Figures 3 to 5, for the full batch."""
    _run_learning_curves(study, "full_batch", FULL_BATCH)


def _run_learning_curves(study: Study, name: str, training: Settings) -> None:
    titles = {"iid": "I.i.d.", "shards": "Shards"}
    cases = {
        partition: [{**training, **scheme, "partition": partition} for scheme in [*PUBLISHED, UNIT_GAIN]]
        for partition in study.select(*titles)
    }
    panels: dict[str, Panel] = {}
    for partition, rows in study.run_cases(cases, SEEDS).items():
        study.save_summary(f"{name}_{partition}", rows, 0.9, LAST)
        panels |= {
            f"{titles[partition]}: accuracy": partial(plots.plot_by_round, rows=rows, metric="accuracy"),
            f"{titles[partition]}: loss": partial(plots.plot_by_round, rows=rows, metric="train_loss"),
            f"{titles[partition]}: ROC": partial(plots.plot_roc, rows=rows),
        }
    study.save_figure(name, panels, columns=3)


def run_noise(study: Study) -> None:
    """Figure 6. The unequalized ML needs far more Es/N0 than the rest, so it is run at other values."""
    schemes = [*PUBLISHED[:4], UNIT_GAIN]
    low_snr = [scheme | {"esn0_db": db} for scheme in schemes for db in (-30.0, -25.0, -20.0, -15.0, -10.0)]
    low_snr.append({"scheme": "joint_lmmse", "esn0_db": -30.0})  # Only where an LMMSE receiver alone fails.
    unequalized = [{"scheme": "unequalized_ml", "esn0_db": db} for db in (20.0, 25.0, 30.0, 35.0, 40.0)]
    rows = study.run([MINI_BATCH | point for point in (low_snr[:2] if study.quick else low_snr + unequalized)])
    study.save_summary("noise", rows, 0.9, LAST)
    study.save_figure("figure6", {"": build_accuracy_panel(rows, "link.esn0_db", LAST)}, columns=1)


def run_receivers(study: Study) -> None:
    """Compare ML with both forms of LMMSE on the same designs, over the experiment's 50 rounds."""
    choices = [{"scheme": "ideal"}, *({"scheme.receiver": name} for name in ("ml", "lmmse_unit_gain", "lmmse"))]
    study.save_summary("receivers", study.run([PAPER | choice for choice in choices], SEEDS), 0.9, LAST)


def run_heavy_noise(study: Study) -> None:
    """Ablate the components of `joint_lmmse` at -30 dB, over the experiment's 50 rounds."""
    ablations = [UNIT_GAIN, UNIT_GAIN | {"encoder": "interleaved"}, {"scheme": "joint_lmmse", "encoder": "analog"}]
    complete = [{"scheme": "joint_lmmse", "seed": seed} for seed in study.select_seeds(SEEDS)]
    rows = study.run([PAPER | {"esn0_db": -30.0} | variant for variant in ablations + complete])
    study.save_summary("heavy_noise", rows, 0.9, LAST)


def run_antennas(study: Study) -> None:
    """Figure 7: eight devices a round."""
    shared = MINI_BATCH | {"devices_per_round": 8}
    rows = study.run([shared | {"scheme.antennas": count} for count in study.select(2, 6, 20)])
    study.save_summary("antennas", rows, 0.9, LAST)
    study.save_figure("figure7", {"": partial(plots.plot_by_round, rows=rows, metric="accuracy")}, columns=1)


def run_packet_errors(study: Study) -> None:
    """Section V-B and figure 8: x^H A x / L^2 at N0 = 1 and |b| <= 1, over random channels."""
    rng, packets = np.random.default_rng(0), 10 if study.quick else 500
    delays = _draw_delays(rng, packets, 4, last=rng.uniform(0.5, 0.9, (packets, 1)))
    timing, channels = Timing.of(delays), _draw_rayleigh(rng, packets, 10, 4)
    errors = {
        "sca": _compute_sca_error(channels, delays),
        "aligned_ml": timing.ml_error(np.ones(delays.shape), LENGTH) / LENGTH**2,
        "aligned_sample": timing.inverse_widths[:, -1] / LENGTH,
        "unequalized_ml": timing.ml_error(1 / channels[:, 0], LENGTH) / LENGTH**2,
    }
    study.save_table(
        "packet_errors",
        [{"scheme": name, "mean": error.mean(), "median": np.median(error)} for name, error in errors.items()],
    )

    counts, delays = np.arange(1, 3 if study.quick else 21), _draw_delays(rng, packets, 8, last=0.9)
    by_count = np.array([_compute_sca_error(_draw_rayleigh(rng, packets, int(count), 8), delays) for count in counts])
    study.save_table("errors_by_antennas", {"antennas": counts, "mean": by_count.mean(axis=1)})

    def plot_errors(canvas: Canvas) -> None:
        axes, style = canvas.axes, canvas.legend.setdefault(f"sca, mean of {packets} packets", {"color": "#0072B2"})
        axes.plot(counts, by_count, ".", color="0.6", markersize=1, alpha=0.3, rasterized=True)
        axes.plot(counts, by_count.mean(axis=1), **style)
        axes.set(xlabel="Antennas", ylabel="Packet error", yscale="log", xticks=counts[1::2])

    study.save_figure("figure8", {"": plot_errors}, columns=1)


def run_cifar10_iid(study: Study) -> None:
    """Figure 9 (a)."""
    _run_cifar10(study, "iid", "figure9a")


def run_cifar10_shards(study: Study) -> None:
    """Figure 9 (b)."""
    _run_cifar10(study, "shards", "figure9b")


def _run_cifar10(study: Study, partition: str, figure: str) -> None:
    paper = {"experiment": "misaligned_cifar10", "partition": partition}
    rows = study.run([paper | scheme for scheme in study.select(*PUBLISHED)])
    study.save_summary(f"cifar10_{partition}", rows, 0.5, LAST)
    # The title names the image directory, if one replaces the original data set.
    title = Path(read_results(Path(rows["folder"][0])).config["dataset"].get("root") or "").name
    study.save_figure(figure, {title: partial(plots.plot_by_round, rows=rows, metric="accuracy")}, columns=1)


def _draw_rayleigh(rng: np.random.Generator, *shape: int) -> NDArray:
    return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / np.sqrt(2)


def _draw_delays(rng: np.random.Generator, packets: int, devices: int, last: NDArray | float) -> NDArray:
    between = np.sort(rng.random((packets, devices - 2)))
    return last * np.pad(between, ((0, 0), (1, 1)), constant_values=(0, 1))


def _compute_sca_error(channels: NDArray, delays: NDArray) -> NDArray:
    design = design_transceiver(channels, delays, np.ones(delays.shape), power=1, length=LENGTH)
    return Timing.of(delays).ml_error(1 / design.gains(channels), LENGTH) / LENGTH**2


if __name__ == "__main__":
    published = [
        run_mini_batch,
        run_full_batch,
        run_noise,
        run_antennas,
        run_packet_errors,
        run_cifar10_iid,
        run_cifar10_shards,
    ]
    main("misaligned", [*published, run_receivers, run_heavy_noise])
