"""Figure styles, the series of a panel, the legend, and figure files."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatterSciNotation, LogLocator, NullFormatter, StrMethodFormatter

from floa_flower.experiment.analysis.labels import Labels
from floa_flower.experiment.analysis.line_styles import DASHES, IDEAL, LineStyle, get_scheme_styles, vary_style
from floa_flower.experiment.analysis.runs import sort_by_keys

type Panel = Callable[[Canvas], None]
_MAX_UNFACTORED_SERIES = 7
_FORMATS = ("png", "pdf")
# Publishers reject the default Type 3 fonts.
_BASE_STYLE: dict[str, Any] = {
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
    "lines.markerfacecolor": "none",
    "legend.frameon": False,
    "grid.linewidth": 0.4,
}
_LEGEND_SPACING: dict[str, Any] = {"handlelength": 2.8, "columnspacing": 1, "labelspacing": 0.25}
_MAX_WIDTHS_IN = {"screen": 10.0, "ieee": 7.16}  # Of a figure with shared axes. IEEE's is that of two columns.
STYLES: dict[str, dict[str, Any]] = {
    "screen": {
        "figure.figsize": (5.0, 3.3),
        "font.size": 9,
        "lines.linewidth": 1.3,
        "lines.markersize": 5,
        "savefig.dpi": 160,
    },
    "ieee": {
        "figure.figsize": (3.5, 2.3),
        "font.size": 8,
        "font.family": "STIXGeneral",  # A Times-like font that matplotlib bundles.
        "mathtext.fontset": "stix",
        "lines.linewidth": 0.9,
        "lines.markersize": 3.8,
        "lines.markeredgewidth": 0.7,
        "axes.linewidth": 0.5,
        "xtick.direction": "in",
        "ytick.direction": "in",
        "savefig.dpi": 400,
    },
}


@dataclass
class Canvas:
    """One panel.

    Attributes:
        axes: The panel's axes.
        legend: The style of each legend entry. All panels of a figure share it.
        labels: The text of schemes, settings and columns.
        facet: A key and a value. The panel shows only the series that have that value, or lack the key.
    """

    axes: Axes
    legend: dict[str, LineStyle]
    labels: Labels = field(default_factory=Labels)
    facet: tuple[str, Any] | None = None

    def format_title(self, column: str) -> str:
        """Return the axis title of `column`, escaped for matplotlib."""
        return escape_math(self.labels.format_title(column))

    def iter_series(
        self, table: pd.DataFrame, keys: list[str], status_labels: Mapping[str, str]
    ) -> Iterator[tuple[pd.DataFrame, LineStyle]]:
        """Split `table` into a series for each combination of `keys`, and add the series to the legend.

        Colour and marker show the scheme, and dashes its settings. If there is one scheme besides `ideal`, the colour
        also shows the settings. The legend of many series is factored into schemes and dashes.

        Yields:
            Each series' rows and line style. Its name in the legend ends with the `status_labels` of its configs.
        """
        facet_key, facet_value = self.facet or (None, None)
        keys = [key for key in keys if key != facet_key]
        table = sort_by_keys(table, keys).reset_index(drop=True)
        texts = self.labels.format_series(table, keys)
        texts["original"] = table["scheme"].map(self.labels.get_original_name)
        if "scheme" not in keys and facet_key != "scheme":  # The x axis shows the schemes, so a series spans them.
            settings = [
                ", ".join(self.labels.format_setting(key, value) for key, value in row.dropna().items())
                for _, row in table[keys].iterrows()
            ]
            texts = texts.assign(scheme="", original="paa", settings=settings, name=settings)
        styles, dash_names = get_scheme_styles(texts["original"]), list(texts["settings"].unique())
        groups = texts.groupby(["scheme", "settings"], sort=False)
        has_one_scheme = texts.loc[texts["original"] != IDEAL, "scheme"].nunique() == 1
        is_large = len(groups) > max(_MAX_UNFACTORED_SERIES, texts["scheme"].nunique() + len(dash_names))
        is_factored = is_large and len(dash_names) <= len(DASHES) and not has_one_scheme
        if is_factored := is_factored and not table["config"].isin(self.labels.texts).any():
            for scheme, original in zip(texts["scheme"], texts["original"], strict=True):
                self.legend[scheme] = styles[original] | {"linestyle": "-" if original == IDEAL else "none"}
            for index, name in enumerate(dash_names):
                self.legend[name or "default"] = {"color": "#555555", "linestyle": DASHES[index]}
        varied_names = dash_names if is_factored else list(filter(None, dash_names))
        for _, series in groups:
            first, rows = series.iloc[0], table.loc[series.index]
            style = styles[first["original"]]
            if is_factored or texts.loc[texts["scheme"] == first["scheme"], "settings"].nunique() > 1:
                has_default = (texts.loc[texts["scheme"] == first["scheme"], "settings"] == "").any()
                order = ["", *varied_names] if has_default and not is_factored else varied_names
                style = vary_style(style, order.index(first["settings"]), has_one_scheme)
            if facet_key:
                rows = rows[(rows[facet_key] == facet_value) | rows[facet_key].isna()]
            if rows.empty:
                continue
            name = texts["name"][rows.index[0]]
            status = "; ".join(dict.fromkeys(filter(None, map(status_labels.get, rows["config"].unique()))))
            if status and facet_key:
                status = f"{self.labels.format_setting(facet_key, facet_value)}: {status}"
            if status or not is_factored:
                # The caller may modify `style`, and the legend then shows the modification.
                self.legend[name + (f" ({status})" if status else "")] = style = dict(style)
            yield rows, style


class StyledFigure(Figure):
    """A figure that applies its style when it is saved, and has one legend below its panels."""

    def __init__(self, rc_params: Mapping[str, Any], size_in: tuple[float, float]) -> None:
        super().__init__(figsize=size_in, layout="constrained")
        self.rc_params: Any = dict(rc_params)
        self.legend_styles: dict[str, LineStyle] = {}
        self._shared_legend: Legend | None = None
        self._legend_names: list[str] = []
        self._legend_height_in = 0.0
        self._fitted_lines: set[Line2D] = set()
        self._fitted_y_limits: dict[Axes, tuple[float, float]] = {}

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Fit the y axes and the legend to what has been added, and save with the style's fonts and resolution."""
        with rc_context(self.rc_params):
            self._extend_y_limits()
            self.update_legend()
            super().savefig(*args, **kwargs)

    def record_y_limits(self) -> None:
        """Record the current y limits and lines, so that later changes to either can be detected."""
        self._fitted_lines = {line for axes in self.axes for line in axes.lines}
        self._fitted_y_limits = {axes: axes.get_ylim() for axes in self.axes}

    def _extend_y_limits(self) -> None:
        """Include the lines that were added since `record_y_limits`, unless the limits have been set since."""
        unchanged = [axes for axes, limits in self._fitted_y_limits.items() if axes.get_ylim() == limits]
        for axes in unchanged:
            scale, (low, high) = axes.yaxis.get_transform(), axes.get_ylim()
            # The y coordinates of `axvline` are not data.
            lines = [line for line in axes.lines if line.get_transform().contains_branch_separately(axes.transData)[1]]
            arrays = [np.asarray(line.get_ydata(orig=False)) for line in lines if line not in self._fitted_lines]
            values = np.concatenate([[low, high], *arrays])
            values = values[np.isfinite(values) & ((values > 0) | (axes.get_yscale() != "log"))]
            if low < high and (values.min() < low or values.max() > high):
                ends = scale.transform(np.array([values.min(), values.max()]))
                ends += 0.03 * np.ptp(ends) * np.array([-float(values.min() < low), float(values.max() > high)])
                axes.set_ylim(*scale.inverted().transform(ends))
                _set_log_ticks(axes.yaxis, axes.get_ylim())
        self._fitted_y_limits |= {axes: axes.get_ylim() for axes in unchanged}

    def update_legend(self) -> None:
        """List the series and all labelled artists in row-major order, and adjust the figure's height to fit them."""
        handles: dict[str, Any] = {
            escape_math(name): Line2D([], [], **style) for name, style in self.legend_styles.items() if name
        }
        for axes in self.axes:
            if axes.get_legend() is None:
                artists, names = axes.get_legend_handles_labels()
                handles |= dict(zip(names, artists, strict=True))
        is_removed = self._shared_legend is not None and self._shared_legend not in self.legends
        if list(handles) == self._legend_names or is_removed:
            return
        if self._shared_legend is not None:
            self._shared_legend.remove()
        em_in, width_in = self.rc_params["font.size"] / 72, self.get_figwidth()
        max_width = int((width_in / em_in - 5) / 0.55)
        texts = [name if "$" in name.replace(r"\$", "") else fill(name, max_width) for name in handles]
        max_length = max((len(line) for text in texts for line in text.splitlines()), default=0)
        column_count = max(1, min(len(texts), int(width_in / (em_in * (4.6 + 0.52 * max_length)))))
        column_count = math.ceil(len(texts) / math.ceil(len(texts) / column_count)) if texts else 1
        order = [index for column in range(column_count) for index in range(column, len(texts), column_count)]
        artists = list(handles.values())
        self._legend_names = list(handles)
        self._shared_legend = self.legend(
            [artists[index] for index in order],
            [texts[index] for index in order],
            loc="outside lower center",
            ncols=column_count,
            **_LEGEND_SPACING,
        )
        line_count = math.ceil(sum(text.count("\n") + 1 for text in texts) / column_count)
        height_in = em_in * (0.8 + 1.3 * line_count)
        self.set_figheight(self.get_figheight() + height_in - self._legend_height_in)
        self._legend_height_in = height_in


def build_figure(
    panels: Sequence[Panel],
    *,
    columns: int = 1,
    titles: Sequence[str] = (),
    style: str = "screen",
    labels: Labels | None = None,
    shares_axes: bool = False,
    bar_count: int | None = None,
) -> StyledFigure:
    """Return a grid of `panels` above one legend. With `bar_count`, the height fits that many horizontal bars."""
    rc_params, row_count = _BASE_STYLE | STYLES[style], math.ceil(len(panels) / columns)
    width_in, height_in = rc_params["figure.figsize"]
    if shares_axes or bar_count:
        width_in = min(width_in, _MAX_WIDTHS_IN[style] / columns)
        height_in = min(height_in, 0.9 * width_in)
    if bar_count:
        height_in = rc_params["font.size"] / 72 * (6 + 1.9 * bar_count)
    with rc_context(rc_params):  # type: ignore[arg-type]
        figure = StyledFigure(rc_params, (width_in * columns, height_in * row_count))
        for index, panel in enumerate(panels):
            shared = figure.axes[0] if shares_axes and index else None
            axes = figure.add_subplot(row_count, columns, index + 1, sharex=shared, sharey=shared)
            axes.grid(alpha=0.35)
            axes.set_axisbelow(True)
            panel(Canvas(axes, figure.legend_styles, labels or Labels()))
            axes.set_title(escape_math(titles[index]) if titles else "", fontsize="medium", loc="left")
            if (shares_axes or bar_count) and index % columns:
                axes.set_ylabel("")
                axes.tick_params(which="both", labelleft=False)
        for axes in figure.axes:
            _set_log_ticks(axes.xaxis, axes.get_xlim())
            _set_log_ticks(axes.yaxis, axes.get_ylim())
        figure.update_legend()
        figure.record_y_limits()
    return figure


def save_figure(figure: Figure, path: Path, formats: Sequence[str] = _FORMATS) -> None:
    """Write `figure` to `path` with each of `formats` appended."""
    for suffix in formats:
        figure.savefig(path.with_name(f"{path.name}.{suffix}"))


def draw_figure(path: Path, panels: Sequence[Panel], *, formats: Sequence[str] = _FORMATS, **options: Any) -> None:
    """Build a figure with the `options` of `build_figure`, and save it."""
    save_figure(build_figure(panels, **options), path, formats)


def build_file_stems(texts: Iterable[str]) -> list[str]:
    """Return a file stem for each text, numbered where it would repeat one on a case-insensitive file system."""
    stems: dict[str, str] = {}
    for base in (re.sub(r"\W+", "_", text) for text in texts):
        candidates = (base if number == 1 else f"{base}_{number}" for number in count(1))
        stem = next(candidate for candidate in candidates if candidate.casefold() not in stems)
        stems[stem.casefold()] = stem
    return list(stems.values())


def list_files(*stems: str) -> list[str]:
    """Return the names of the files that `draw_figure` writes by default for `stems`."""
    return [f"{stem}.{suffix}" for stem in stems for suffix in _FORMATS]


def escape_math(text: str) -> str:
    """Escape the dollar signs that matplotlib would parse as math delimiters."""
    return text.replace("$", r"\$")


def _set_log_ticks(axis: Axis, limits: tuple[float, float]) -> None:
    """Label a logarithmic axis at powers of ten, and also at 2 and 5 times those if it spans under two decades."""
    if axis.get_scale() == "log":
        is_narrow = max(limits) < 100 * min(limits)
        is_plain = is_narrow and min(limits) >= 1e-3 and max(limits) < 1e5
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
        scientific = LogFormatterSciNotation(minor_thresholds=(math.inf, math.inf))
        axis.set_major_formatter(StrMethodFormatter("{x:g}") if is_plain else scientific)
        axis.set_minor_formatter(NullFormatter())
