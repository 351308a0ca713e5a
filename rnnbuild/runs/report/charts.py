"""Renders charts as inline SVG with Matplotlib, and heat maps as PNG.

Titles, legends and captions can contain the user's text, so they are left to the HTML template, which escapes them and
has the browser's fonts. Matplotlib draws only the axes and the data.
"""

import base64
import io
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image

from rnnbuild.utils.arrays import Array

# Matplotlib accepts only literal colours, so these placeholders are replaced by the page's CSS variables.
PLACEHOLDER_COLORS = {
    "series-0": "#000001",
    "series-1": "#000002",
    "series-2": "#000003",
    "series-3": "#000004",
    "muted": "#000005",
    "border": "#000006",
}
SERIES_COLOR_COUNT = 4
STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.limits": (-4, 6),
    "axes.labelcolor": PLACEHOLDER_COLORS["muted"],
    "axes.titley": 1.0,  # Disables automatic positioning.
    "font.size": 13,
    "grid.color": PLACEHOLDER_COLORS["border"],
    "lines.linewidth": 1.8,
    "svg.fonttype": "none",  # Text stays text.
    "text.parse_math": False,
    "xtick.color": PLACEHOLDER_COLORS["border"],
    "xtick.labelcolor": PLACEHOLDER_COLORS["muted"],
    "ytick.labelcolor": PLACEHOLDER_COLORS["muted"],
    "ytick.left": False,
}
FIGURE_INCHES = 460 / 72, 246 / 72
AXES_RECTANGLE = 0.15, 0.18, 0.81, 0.74  # Fixed, since a layout engine would draw each chart twice.
MAX_TICK_INTERVALS = 6
MIN_DECADES_FOR_POWER_TICKS = 2  # A shorter logarithmic axis also has ticks at 2 and 5 times each power of ten.
HEAT_MAP_RGB = 47, 129, 247
MAX_HEAT_MAP_ROWS = 64

_style_lock = threading.Lock()  # `rcParams` is global.


class Series(NamedTuple):
    name: str
    x: ArrayLike
    y: ArrayLike
    style: Literal["line", "dashed", "dots"] = "line"


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    series: list[Series]
    log_y: bool = False
    caption: str = ""

    def get_color(self, index: int) -> str:
        """Return the name of the CSS variable that colours the series at `index`."""
        return "muted" if self.series[index].style == "dashed" else f"series-{index % SERIES_COLOR_COUNT}"


def render_charts(charts: Sequence[Chart]) -> list[Markup]:
    """Return an `<svg>` element for each chart."""
    with _style_lock, matplotlib.rc_context():
        matplotlib.rcdefaults()  # The user's matplotlibrc must not change the report.
        matplotlib.rcParams.update(STYLE)
        # Creating axes and their ticks takes longer than drawing them, so all charts reuse one figure.
        figure = Figure(figsize=FIGURE_INCHES, frameon=False)
        axes = figure.add_axes(AXES_RECTANGLE, frame_on=False)
        # Automatic positions would measure every tick label a second time.
        axes.xaxis.set_label_coords(0.5, -0.16)
        axes.yaxis.set_label_coords(0, 0.5)
        elements = []
        for index, chart in enumerate(charts):
            matplotlib.rcParams["svg.hashsalt"] = str(index)  # Makes marker ids reproducible, and unique in the page.
            _plot_chart(axes, chart)
            elements.append(_render_svg(figure))
        return elements


def render_heat_map(values: Array) -> str:
    """Return `values` [steps, units] as a PNG data URL. Opacity shows the value, which suits any background colour."""
    rows = values.T[np.argsort(-values.mean(axis=0))]
    row_indices = np.unique(np.linspace(0, len(rows) - 1, MAX_HEAT_MAP_ROWS).astype(int))
    rows = np.nan_to_num(rows[row_indices])
    low, high = min(rows.min(), 0), max(rows.max(), 1)
    pixels = np.empty((*rows.shape, 4), np.uint8)
    pixels[..., :3] = HEAT_MAP_RGB
    pixels[..., 3] = 255 * (rows - low) / (high - low)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _plot_chart(axes: Axes, chart: Chart) -> None:
    """Replace the contents of `axes` with `chart`."""
    for line in list(axes.lines):
        line.remove()
    points = [_select_drawable_points(series, chart.log_y) for series in chart.series]
    for index, (series, (x, y)) in reversed(list(enumerate(zip(chart.series, points, strict=True)))):
        style: dict[str, Any] = {"linestyle": "--" if series.style == "dashed" else "-"}
        if series.style == "dots" or len(x) == 1:
            marker_size = 9 if len(x) == 1 else 5
            style = {"linestyle": "none", "marker": "o", "markersize": marker_size, "markeredgewidth": 0, "alpha": 0.7}
        color = PLACEHOLDER_COLORS[chart.get_color(index)]
        axes.plot(x, y, color=color, clip_on=False, scalex=False, scaley=False, **style)

    all_x, all_y = np.concatenate(points, axis=1)
    is_logarithmic = chart.log_y and len(all_y) > 0
    axes.set_ylim(1, 10, auto=True)  # The previous chart's limits may be invalid on a logarithmic scale.
    axes.set_yscale("log" if is_logarithmic else "linear")
    axes.set_xlabel(chart.x_label)
    axes.xaxis.set_major_locator(_create_linear_locator(all_x))
    if is_logarithmic:
        is_short = np.ptp(np.log10(all_y)) < MIN_DECADES_FOR_POWER_TICKS
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if is_short else (1,), numticks=7))
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:.4g}"))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    else:
        axes.yaxis.set_major_locator(_create_linear_locator(all_y))
    axes.relim()
    if not len(all_y):  # Otherwise the previous chart's data limits would remain.
        axes.update_datalim([(0, 0), (1, 1)])
    axes.autoscale_view()


def _select_drawable_points(series: Series, log_y: bool) -> Array:
    """Return the points of `series` as [2, count], without those that are not finite on the chart's scale."""
    points = np.array([series.x, series.y], float).reshape(2, -1)
    is_drawable = np.isfinite(points).all(axis=0)
    if log_y:
        is_drawable &= points[1] > 0
    return points[:, is_drawable]


def _create_linear_locator(values: Array) -> ticker.Locator:
    """Return a locator whose ticks are integers if all `values` are."""
    is_integer = bool(np.all(values == np.rint(values)))
    min_tick_count = 1 if is_integer else 2
    return ticker.MaxNLocator(MAX_TICK_INTERVALS, steps=[1, 2, 5, 10], integer=is_integer, min_n_ticks=min_tick_count)


def _render_svg(figure: Figure) -> Markup:
    """Return `figure` as an element for an HTML page, in that page's colours."""
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = file.getvalue()
    element = document[document.index("<svg") :]
    element = re.sub(r'<g id="[^"]*"', "<g", element)  # Nothing refers to these ids, and they repeat in each chart.
    for variable, placeholder in PLACEHOLDER_COLORS.items():
        element = element.replace(placeholder, f"var(--{variable})")
    return Markup(element)
