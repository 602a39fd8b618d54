"""Line charts, described as plain values and drawn for pages and notebooks alike."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedpriv.runs.pages import COLOURS, title_of
from fedpriv.runs.result import Result

_WIDTH, _HEIGHT = 4.0, 2.7
_MARKERS = "osD^v"
_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e4e7eb",
    "font.size": 9,
    "legend.frameon": False,
    "svg.hashsalt": "fedpriv",
    "text.parse_math": False,
}


@dataclass(frozen=True)
class Curve:
    """With no `x`, a level line at the one `y`."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    spread: Sequence[float] | None = None
    # Pale upright bands, each as (x, low, high).
    bands: Sequence[tuple[float, float, float]] = ()


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    curves: Sequence[Curve]
    log_x: bool = False
    y_title: str = ""

    def data_url(self) -> str:
        """An image that carries its own glyphs, and in which no text can become markup."""
        svg = _saved(figure([self]), "svg", metadata=dict.fromkeys(["Date", "Creator", "Type"]))
        return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


class NotebookFigure(Figure):
    """Shows itself in a notebook without pyplot, which would keep every figure alive."""

    def _repr_png_(self) -> bytes:
        return _saved(self, "png", dpi=110)


def run_charts(result: Result) -> list[Chart]:
    """Whatever a run's history holds over two rounds or more, and its ROC curves."""
    losses = ["loss", "train_loss", "log_loss"]
    others = [key for key in result.metrics if key not in (*losses, "perplexity")]
    groups = {
        "Score": sorted(others, key=lambda key: key != "accuracy"),
        "Perplexity": ["perplexity"],
        "Loss": losses,
        "ε spent": ["epsilon"],
        "Clip norm": ["clip_norm"],
    }
    charts = []
    for title, keys in groups.items():
        curves = []
        for key in keys:
            entries = [entry for entry in result.history if entry.get(key) is not None]
            if len(entries) > 1:
                rounds, values = ([entry[name] for entry in entries] for name in ("round", key))
                curves.append(Curve(title_of(key), rounds, values))
        if curves:
            charts.append(Chart(title, "Round", curves))
    if roc := result.details.get("roc"):
        curves = [Curve(name, points["fpr"], points["tpr"]) for name, points in roc.items()]
        charts.append(
            Chart("ROC curve", "False positive rate", curves, False, "True positive rate")
        )
    return charts


def figure(charts: Sequence[Chart]) -> Figure:
    """The charts side by side, three to a row."""
    columns = 2 if len(charts) == 4 else max(min(len(charts), 3), 1)
    rows = max(math.ceil(len(charts) / columns), 1)
    legend = max((sum(1 + len(c.name) // 48 for c in chart.curves) for chart in charts), default=0)
    height = _HEIGHT + (0.18 * legend if any(chart.log_x for chart in charts) else 0)
    with matplotlib.rc_context(_STYLE):
        drawing = NotebookFigure((_WIDTH * columns, height * rows), layout="constrained")
        for position, chart in enumerate(charts, 1):
            _draw(chart, drawing.add_subplot(rows, columns, position))
    return drawing


def _draw(chart: Chart, axes: Axes) -> None:
    drawn: list[Any] = []
    for number, curve in enumerate(chart.curves):
        colour = COLOURS[number % len(COLOURS)]
        if not curve.x:
            drawn.append(axes.axhline(curve.y[0], color=colour, linestyle="--", linewidth=1.2))
            continue
        marker = _MARKERS[number % len(_MARKERS)] if len(curve.x) <= 12 else ""
        style: dict[str, Any] = {"color": colour, "marker": marker, "markersize": 4, "capsize": 3}
        drawn.append(axes.errorbar(curve.x, curve.y, curve.spread, **style))
        for band in curve.bands:
            axes.vlines(*band, color=colour, alpha=0.2, linewidth=7)
    axes.set_title(chart.title, loc="left", fontweight="bold")
    axes.set(xlabel=chart.x_title, ylabel=chart.y_title)
    names = [textwrap.fill(curve.name, 48) for curve in chart.curves]
    if chart.log_x:
        axes.set_xscale("log")
        ticks = sorted({float(f"{x:.2g}") for curve in chart.curves for x in curve.x})
        ticks = ticks[:: 1 + len(ticks) // 9]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        axes.figure.legend(drawn, names, loc="outside lower left")
    elif names[0] not in chart.title or len(names) > 1:
        axes.legend(drawn, names)
    if chart.x_title == "Round":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))


def _saved(drawing: Figure, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    # A letter that the font lacks is drawn as a box; the page's tables still spell it out.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        drawing.savefig(file, format=kind, **options)
    return file.getvalue()
