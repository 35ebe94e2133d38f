import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from floa_flower import schemes
from floa_flower.cli import scripts
from floa_flower.experiment import RunError, error_curves, plot_results, read_runs, report
from floa_flower.experiment.analysis import figures
from floa_flower.experiment.analysis.labels import PUBLISHED_NAMES
from floa_flower.experiment.analysis.line_styles import get_scheme_styles

UPLINK = {"accuracy": [0.2, 0.6, 1.0], "symbols": 10.0, "airtime_s": 1.0, "energy_j": 2.0}
WHOLE_ROUND = {
    **{"downlink_s": 4.0, "computing_s": 3.0, "pilot_s": 2.0, "latency_s": 10.0},
    **{"downlink_j": 1.0, "computing_j": 4.0, "pilot_j": 1.0, "total_energy_j": 8.0},
}


@pytest.fixture
def write_run(write_app):
    """Return a function that writes a run of `scheme`. A keyword is a setting, and `columns` replace the defaults."""

    def write_results(scheme, columns=None, seed=0, **settings):
        config = {"scheme": {"_target_": scheme}, "seed": seed, "settings": settings}
        write_app(str(len(list(Path().glob("runs/*")))), UPLINK | (columns or {}), config)

    return write_results


@pytest.fixture
def grid(write_run):
    for index, scheme in enumerate(("paa", "baa")):
        for snr_db in (10, -10):
            for seed in (0, 1):
                write_run(scheme, {"accuracy": 0.5 + index / 4 + snr_db / 100 + seed / 50}, seed, snr_db=snr_db)
    write_run("ideal", {"accuracy": 0.9, "symbols": 0, "airtime_s": 0, "energy_j": 0})


@pytest.fixture
def saved_figures(monkeypatch):
    """Collect figures by their file stem, without the time that rendering takes."""
    by_stem = {}
    monkeypatch.setattr(figures, "save_figure", lambda figure, path: by_stem.update({path.name: figure}))
    return by_stem


def get_legend(figure):
    (legend,) = figure.legends
    return {text.get_text(): line for text, line in zip(legend.get_texts(), legend.legend_handles, strict=True)}


def get_style(line):
    return line.get_color(), line.get_marker()


def get_points(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("scheme=baa,ideal", [4, 5, 6, 7, 8]),
        (["snr_db=-10.0", "seed=1"], [3, 7]),
        ({"settings.snr_db": [10, None], "seed": 0}, [0, 4, 8]),
        ({"scheme": "paa", "snr_db": np.array([10])}, [0, 1]),
    ],
)
def test_where_selects_runs(grid, where, expected):
    assert [int(Path(path).name) for path in read_runs("runs", where=where)["folder"].unique()] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "sheme=paa"}, "did you mean scheme"),
        ({"where": "scheme=paa,obda"}, "scheme=obda: no run has that value; use one of paa, baa, ideal"),
        ({"where": ["scheme=ideal", "snr_db=10"]}, "no run meets all"),
        ({"where": "scheme"}, "KEY=VALUE"),
        ({"panels": "rounds"}, "panels=rounds was not swept"),
        ({"x": "energy"}, "did you mean energy_j"),
        ({"x": "round", "y": "symbols_to_target"}, "set x to a swept key"),
        ({"label": "acuracy=Top-1"}, "did you mean accuracy"),
    ],
)
def test_invalid_option_is_refused_before_any_file_is_written(grid, options, message):
    with pytest.raises(RunError, match=message):
        report("runs", **options)
    assert not Path("runs/report").exists()


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([], {}, "directories or one DataFrame"),
        ([pd.DataFrame({"a": [1]})], {}, "pass rows from run"),
        (["runs"], {"y": "cost_breakdown"}, "needs the columns latency_s"),
        (["runs"], {"y": "roc"}, "needs a roc.csv"),
    ],
)
def test_plot_results_refuses_invalid_input(grid, sources, options, message):
    with pytest.raises(RunError, match=message):
        plot_results(*sources, **options)


def test_command_selects_runs_and_prints_the_pivoted_table(grid, floa, capsys, saved_figures):
    assert floa("runs --where scheme=paa,baa --label ideal=Unused --label baa=Base", scripts.run_report) == 0
    assert re.search(r"\| MOAA-PAA +\| 0.4100 ± 0.1271 +\| 0.6100 ± 0.1271", capsys.readouterr().out)
    assert pd.read_csv("runs/report/pivot.csv").iloc[1, [0, 1, 3]].tolist() == ["Base", 0.66, 0.86]
    assert "Scheme & SNR = $-$10 dB & SNR = 10 dB" in Path("runs/report/pivot.tex").read_text()
    assert pd.read_csv("runs/report/table.csv")["config"][0] == "paa, snr_db=-10"
    assert [len(saved_figures[stem].axes) for stem in ("accuracy_by_round", "accuracy_by_settings_snr_db")] == [2, 1]


def test_two_keys_give_panels_with_ideal_as_a_reference_line_in_each(grid):
    figure = plot_results("runs", x="energy_j")
    assert [axes.get_title("left") for axes in figure.axes] == ["SNR = \u221210 dB", "SNR = 10 dB"]
    assert set(get_legend(figure)) == {"MOAA-PAA", "BAA", "Ideal"}
    for axes, accuracy in zip(figure.axes, (0.41, 0.61), strict=True):
        paa, _, ideal = get_points(axes)
        np.testing.assert_allclose(paa, [[2, accuracy], [4, accuracy], [6, accuracy]])
        np.testing.assert_allclose(ideal, [[0, 0.9], [1, 0.9]])
    (axes,) = plot_results("runs", panels="none").axes
    assert len({(line.get_color(), str(line._unscaled_dash_pattern)) for line in axes.lines}) == 5


def test_scheme_keeps_its_style_under_selection_labels_and_error_curves(grid, saved_figures):
    expected = get_style(get_legend(plot_results("runs"))["BAA"])
    alone = plot_results("runs", where=["scheme=baa", "snr_db=10"], label="baa=Base")
    table = error_curves("scheme=baa,cotaf", "link.snr_db=0,10", trials=3, entries=10, progress=False)
    assert get_style(alone.axes[0].lines[0]) == get_style(get_legend(alone)["Base"]) == expected
    for figure in (saved_figures["nmse_by_link_snr_db"], plot_results(table, x="symbols"), plot_results(table)):
        assert get_style(get_legend(figure)["BAA"]) == expected and len(figure.axes) == 1
    (_, low), (_, high) = plot_results(table).axes[0].collections[0].get_segments()[0]
    assert (high - low) / 2 == pytest.approx(table["nmse_ci95"][0])


def test_every_scheme_has_a_distinct_style_and_published_names_are_of_existing_schemes():
    names = [*schemes.__all__, *(f"custom{index}" for index in range(60))]
    styles = get_scheme_styles(names).values()
    assert len({(style["color"], style["marker"], "markerfacecolor" in style) for style in styles}) == len(names)
    assert set(PUBLISHED_NAMES) <= set(schemes.__all__)


def test_labels_replace_titles_values_and_configs_as_literal_text(write_run):
    for policy in ("random", "best", "fair"):
        write_run("paa", policy=policy)
    label = ["accuracy=Top-1 $", "best=Best channel", "policy=Rule", "paa, policy=fair=k=1", "paa=paa"]
    figure = plot_results("runs", label=label)
    assert set(get_legend(figure)) == {"paa, Rule = random", "paa, Best channel", "k=1"}
    assert figure.axes[0].get_ylabel() == r"Top-1 \$" and len({line.get_color() for line in figure.axes[0].lines}) == 3
    assert len(plot_results("runs", label={"best": "Same", "fair": "Same"}).axes[0].lines) == 3


def test_app_legend_is_its_label_and_only_the_link_settings_that_differ(write_app):
    def write_link(name, label, subcarriers, noise_mw):
        channel = f"Channel(fading=Rayleigh(correlation=0.0), subcarriers={subcarriers})"
        write_app(name, config={"label": label}, conditions={"channel": channel, "noise_mw": noise_mw})

    write_link("a", "digital", 8, 2.0)
    write_link("b", None, 1, 1.0)
    write_link("c", None, 4, 1.0)
    expected = {"digital", "MOAA-PAA, subcarriers = 1", "MOAA-PAA, subcarriers = 4"}
    assert set(get_legend(plot_results("runs"))) == expected
    assert "Channel(" in read_runs("runs")["config"][0]


@pytest.mark.parametrize(
    ("x", "expected", "linestyle"),
    [("epsilon", [0, 3, 4], "-"), ("gain_db", [1, -2, 0], "None"), ("pilot_s", [2, 4, 6], "-")],
)
def test_any_column_is_an_x_axis_and_only_costs_accumulate(write_run, x, expected, linestyle):
    write_run("paa", {"epsilon": [0, 3, 4], "gain_db": [1, -2, 0], "pilot_s": 2})
    (line,) = plot_results(read_runs("runs"), x=x).axes[0].lines
    assert (list(line.get_xdata()), list(line.get_ydata())) == (expected, UPLINK["accuracy"])
    assert line.get_linestyle() == linestyle


def test_returned_figure_saves_a_bound_in_its_legend_range_and_style(write_run):
    write_run("paa")
    figure = plot_results("runs", style="ieee")
    figure.axes[0].plot([1, 3], [1.5, 2], label="Bound")
    figure.savefig("bound.pdf")
    pdf = Path("bound.pdf").read_bytes()
    assert list(get_legend(figure)) == ["MOAA-PAA", "Bound"] and figure.axes[0].get_ylim()[1] > 2
    assert b"STIXGeneral" in pdf and b"/Type3" not in pdf and b"DejaVu" not in pdf
    figure.axes[0].set_ylim(0, 1)
    figure.savefig("bound.pdf")
    assert figure.axes[0].get_ylim() == (0, 1)


def test_round_costs_get_axes_columns_and_a_breakdown(write_run, saved_figures):
    write_run("paa", WHOLE_ROUND)
    write_run("ideal", dict.fromkeys([*WHOLE_ROUND, "symbols", "airtime_s", "energy_j"], 0))
    write_run("baa")  # An older run.
    directory = report("runs", target=0.5)
    costs = pd.read_csv(directory / "table.csv")[["latency_s_to_target", "total_energy_j_to_target"]]
    np.testing.assert_equal(costs.to_numpy(), [[20, 16], [0, 0], [np.nan, np.nan]])
    for stem, cost in (("accuracy_by_latency", 10), ("accuracy_by_total_energy", 8)):
        expected = [[[cost, 0.2], [2 * cost, 0.6], [3 * cost, 1]], [[0, 1], [1, 1]]]
        assert get_points(saved_figures[stem].axes[0]) == expected
    time_axes, energy_axes = saved_figures["cost_breakdown"].axes
    assert [bar.get_width() for bar in time_axes.patches] == pytest.approx([0.4, 0.3, 0.2, 0.1])
    assert [bar.get_x() for bar in energy_axes.patches] == pytest.approx([0, 1 / 8, 5 / 8, 6 / 8])
    assert (
        "did not record latency_s are excluded from its figures and means: baa" in (directory / "notes.txt").read_text()
    )
    assert get_points(plot_results("runs", x="scheme", y="total_energy_j", where="scheme=paa").axes[0])[0] == [[0, 24]]


def test_round_costs_that_equal_the_uplinks_add_nothing(write_run, saved_figures):
    write_run("paa", dict.fromkeys(WHOLE_ROUND, 0) | {"latency_s": 1.0, "total_energy_j": 2.0})
    names = [*pd.read_csv(report("runs") / "table.csv"), *saved_figures]
    assert "accuracy_by_airtime" in names and not re.search("latency|total_energy|breakdown", " ".join(names))
