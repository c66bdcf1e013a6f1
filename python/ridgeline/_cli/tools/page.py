"""Renders a Display as one page of HTML, which needs no network and runs no script."""

import io
import warnings
from collections import Counter
from html import escape
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from rich.table import Table

from ridgeline._cli.tools.display import Display, Point, label_of, shortened
from ridgeline._cli.tools.files import printable
from ridgeline._cli.tools.profiles import CLASSES

_LABELLED_POINTS = 8
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em; color: #222 }
h1 { font-size: 1.3em } h1, p, td { overflow-wrap: anywhere } svg { max-width: 100%; height: auto }
div { overflow-x: auto }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: .15em .8em; border-bottom: 1px solid #ddd; text-align: left }
.right { text-align: right; white-space: nowrap }
"""
_SETTINGS: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _table(table: Table) -> str:
    def row(tag: str, cells: Any) -> str:
        pairs = zip(table.columns, cells, strict=True)
        return "".join(
            f'<{tag} class="{column.justify}">{escape(str(cell))}</{tag}>' for column, cell in pairs
        )

    rows = [row("th", (column.header for column in table.columns))]
    rows += [row("td", cells) for cells in zip(*(column.cells for column in table.columns), strict=True)]
    return "<div><table>" + "".join(f"<tr>{cells}</tr>" for cells in rows) + "</table></div>"


def _svg(figure: Figure) -> str:
    figure.legend(loc="outside right upper", frameon=False)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _stacks(display: Display, colours: dict[str, Any]) -> str:
    parts = dict.fromkeys(
        part for stack in display.stacks.values() for part, time in stack.items() if time > 0
    )
    height = max(1.5 + 0.4 * len(display.stacks), 0.5 + 0.23 * len(parts))
    axes = Figure((10, height), layout="constrained").subplots()
    places, start = np.arange(len(display.stacks)), np.zeros(len(display.stacks))
    for part in parts:
        times = [stack.get(part, 0) for stack in display.stacks.values()]
        axes.barh(places, times, 0.6, start, label=shortened(part), color=colours[part])
        start = start + times
    axes.set_yticks(places, [shortened(name) for name in display.stacks])
    axes.set(title="Time by class", xlabel="ms", ylim=(len(places) - 0.3, -0.7))
    return _svg(axes.figure)  # type: ignore[arg-type]


def _label(axes: Any, points: list[Point]) -> None:
    """Numbers the points that take the most time, and names them in the corner that stays empty."""
    totals: Any = Counter()
    for point in points:
        if min(point[1:4]) > 0:
            totals[point] += point.calls * point.microseconds
    key = []
    for number, (point, _) in enumerate(totals.most_common(_LABELLED_POINTS), 1):
        place = (point.flops / point.bytes, point.flops / point.microseconds / 1e6)
        offset = (0, 5 if number % 2 else -11)
        axes.annotate(str(number), place, offset, textcoords="offset points", ha="center", fontsize=8)
        key.append(f"{number}  {shortened(point.label)}")
    axes.text(0.99, 0.02, "\n".join(key), transform=axes.transAxes, ha="right", ma="left", fontsize=8)


def _roofline(display: Display, colours: dict[str, Any]) -> str:
    points = [point for point in dict.fromkeys(display.points) if min(point[1:4]) > 0]
    axes = Figure((10, 5), layout="constrained").subplots()
    for series in dict.fromkeys(point.series for point in points):
        flops, moved, microseconds = np.array([point[1:4] for point in points if point.series == series]).T
        axes.scatter(
            flops / moved, flops / microseconds / 1e6, 22, label=shortened(series), color=colours[series]
        )
    _label(axes, display.points)
    intensities = [point.flops / point.bytes for point in points]
    for roof, dashes in zip(display.roofs, ["-", "--", ":", "-."] * len(display.roofs), strict=False):
        ridge = roof.flops_per_second / roof.bytes_per_second
        x = np.array([min([ridge / 100, *intensities]) / 2, ridge, max([ridge * 10, *intensities]) * 2])
        rates = np.minimum(x * roof.bytes_per_second, roof.flops_per_second) / 1e12
        axes.plot(x, rates, dashes, color="#444", label=shortened(roof.name))
    axes.set(title="Roofline", xlabel="FLOP a byte", ylabel="TFLOP/s", xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    return _svg(axes.figure)  # type: ignore[arg-type]


def page(display: Display) -> str:
    # The classes come first and in one order, so each has the same colour on every page.
    names = [
        *map(label_of, CLASSES),
        "idle",
        *(part for stack in display.stacks.values() for part in stack),
        *(point.series for point in display.points),
    ]
    palette = matplotlib.colormaps["tab20"]
    colours = {
        name: palette((2 * index + index // 10) % 20) for index, name in enumerate(dict.fromkeys(names))
    }
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        # Matplotlib warns of missing glyphs, which the browser has, and of empty legends.
        warnings.simplefilter("ignore")
        charts = [_stacks(display, colours)] if display.stacks else []
        charts += [_roofline(display, colours)] if display.roofs else []
    blocks = [
        f"<p>{escape(printable(block))}</p>" if isinstance(block, str) else _table(block)
        for block in display.blocks
    ]
    title = escape(printable(display.title))
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            *(f"<p>{escape(printable(finding))}</p>" for finding in display.findings),
            *charts,
            *blocks,
            "</html>\n",
        ]
    )
