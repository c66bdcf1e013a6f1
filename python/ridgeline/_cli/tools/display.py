"""A tool's output, in a form that can be shown in a terminal or as an HTML page."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ridgeline._cli.tools.files import printable

_LONGEST_CELL = 90

CLASS_LABELS = {
    "conv_3x3": "3x3 convolution",
    "conv_1x1": "1x1 convolution",
    "self_attention_gemm": "self-attention GEMM",
    "cross_attention_gemm": "cross-attention GEMM",
    "other_gemm": "other GEMM",
    "unknown": "not modelled",
}


class Point(NamedTuple):
    series: str
    flops: float
    bytes: float
    microseconds: float
    label: str
    calls: int = 1


class Roof(NamedTuple):
    name: str
    flops_per_second: float
    bytes_per_second: float


@dataclass
class Display:
    title: str
    blocks: list[str | Table] = field(default_factory=list)
    stacks: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # For each bar, its parts in ms.
    points: list[Point] = field(default_factory=list)
    roofs: list[Roof] = field(default_factory=list)
    findings: list[str] = field(
        default_factory=list
    )  # A page starts with these, and a terminal ends with them.


def label_of(work_class: str) -> str:
    return CLASS_LABELS.get(work_class, work_class)


def duration(milliseconds: float) -> str:
    if milliseconds >= 1000:
        return f"{milliseconds / 1000:.2f} s"
    return f"{milliseconds:.1f} ms" if milliseconds >= 100 else f"{milliseconds:.3f} ms"


def shortened(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 3] + "..."


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]] = ()) -> Table:
    """A heading that starts with `>` marks a column of numbers, which is aligned to the right."""
    made = Table(box=None)
    for heading in headings:
        justify = "right" if heading.startswith(">") else "left"
        made.add_column(Text(shortened(heading.removeprefix(">"))), justify=justify)  # type: ignore[arg-type]
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else Text(shortened(cell)) for cell in row))
    return made


def show(display: Display, console: Console) -> None:
    console.print(Text(printable(display.title)))
    for block in (*display.blocks, *display.findings):
        console.print()
        console.print(Text(printable(block)) if isinstance(block, str) else block)
