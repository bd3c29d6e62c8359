"""A chart as a picture. Only this module loads matplotlib."""

import io
import itertools

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator, PercentFormatter

from ppo_atari.analysis.documents.document import Chart
from ppo_atari.util.text import printable

_MOST_POINTS = 500
_LONGEST_LABEL = 24
_COLOURS = 10  # matplotlib has that many.
_INK = "#1c2330"
_STYLE = {
    "text.parse_math": False,  # Labels come from users' files.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.axisbelow": True,
    "legend.frameon": False,
}


def picture(chart: Chart, kind: str) -> bytes:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5, 3), layout="constrained")
        axes = figure.subplots()
        if chart.bars:
            _bars(axes, chart)
        elif chart.histogram:
            _histogram(axes, chart)
        else:
            _lines(axes, chart)
        for (label, x), dashes in zip(chart.marks.items(), itertools.cycle(("-", "--", ":"))):
            axes.axvline(x, color=_INK, linestyle=dashes, linewidth=1, label=label)
        if chart.point:
            label, *place = chart.point
            axes.plot(*place, "o", color=_INK, fillstyle="none", markersize=13, label=label)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        _, labels = axes.get_legend_handles_labels()
        if 1 < len(labels) <= _COLOURS:
            figure.legend(loc="outside upper center", ncols=4, fontsize="small")
        image = io.BytesIO()
        figure.savefig(image, format=kind, dpi=160)
    return image.getvalue()


def _lines(axes: Axes, chart: Chart) -> None:
    colours: dict[str, str] = {}
    for line in chart.lines:
        if not len(line.xs):
            continue
        # matplotlib leaves a label that starts with _ out of the legend.
        label = "_" if line.label in colours else printable(line.label)[:_LONGEST_LABEL]
        colour = colours.setdefault(line.label, f"C{len(colours) % _COLOURS}")
        series = np.array([line.xs, line.ys, *(line.band or ())], dtype=float)
        # A long series is drawn as the means of its parts.
        parts = np.array_split(series, min(len(line.xs), _MOST_POINTS), axis=1)
        xs, ys, *band = np.array([part.mean(axis=1) for part in parts]).T
        is_sparse = len(xs) * len(chart.lines) < 100
        thin = {"marker": "."} if is_sparse else {"linewidth": 1.0}
        axes.plot(xs, ys, color=colour, label=label, **thin)  # type: ignore[arg-type]
        if band:
            axes.fill_between(xs, *band, color=colour, alpha=0.2, linewidth=0)
    low, high = axes.get_ylim()
    axes.set_ylim(min(0, low), 1.1 if chart.in_percent else high + 0.1 * abs(high))
    axes.yaxis.set_major_formatter(PercentFormatter(1) if chart.in_percent else "{x:,.10g}")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if chart.doubling and colours:
        axes.set_xscale("log", base=2)
        ticks = sorted({x for line in chart.lines for x in line.xs})
        axes.set_xticks(ticks, [f"{x:g}" for x in ticks])
        axes.xaxis.set_minor_locator(NullLocator())


def _bars(axes: Axes, chart: Chart) -> None:
    values = list(chart.bars.values())
    labels = [printable(name)[:_LONGEST_LABEL] for name in chart.bars]
    bars = axes.barh(range(len(values)), values, tick_label=labels)
    form = ",.0f" if max(values) >= 100 else ".3g"
    if chart.in_percent:
        form = ".0%"
    axes.bar_label(bars, [format(value, form) for value in values], padding=3)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.1 if chart.in_percent else 1.2 * max(values))
    axes.xaxis.set_major_formatter(PercentFormatter(1) if chart.in_percent else "{x:,.10g}")
    axes.locator_params("x", nbins=5)


def _histogram(axes: Axes, chart: Chart) -> None:
    places = [*chart.histogram, *chart.marks.values()]
    span = 0.98 * min(places), 1.02 * max(places)
    counts, _, _ = axes.hist(chart.histogram, bins=50, range=span, color="#6baed6")
    # One slow GPU must show beside hundreds of healthy ones.
    axes.set_yscale("symlog", linthresh=1, linscale=0.5)
    axes.set_ylim(0, 1.5 * np.max(counts))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.0f}")
    axes.locator_params("x", nbins=6)
