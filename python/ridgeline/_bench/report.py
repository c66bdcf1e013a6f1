"""Shows a results document as tables."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ridgeline._bench.workload import OURS

Result = dict[str, Any]


def _grouped(cases: Iterable[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for case in cases:
        groups.setdefault(key(case), []).append(case)
    return groups


def _table(labels: list[str], figures: list[str]) -> Table:
    table = Table(*labels, box=None)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _ratio(ratio: float | None) -> Text:
    return (
        Text("") if ratio is None else Text(f"{ratio:.2f}x", style="green" if round(ratio, 2) >= 1 else "red")
    )


def _suite_table(suite: str, cases: list[Result]) -> Table:
    contenders = list(dict.fromkeys([OURS, *(name for case in cases for name in case["median_us"])]))
    table = _table([suite, "case"], [*(f"{name} us" for name in contenders), "ratio", "of floor"])
    for group, members in _grouped(cases, lambda case: case["group"]).items():
        for position, case in enumerate(members):
            labels = (
                group if position == 0 else "",
                case["name"] + ("" if case["measure"] == "device" else f" ({case['measure']})"),
            )
            if not case["correct"]:
                table.add_row(*labels, Text("WRONG", style="bold red"))
                continue
            medians = case["median_us"]
            times = (
                f"{medians[name]:.{2 if medians[name] < 100 else 0}f}" if name in medians else ""
                for name in contenders
            )
            share = "" if case["floor_us"] is None else f"{case['floor_us'] / medians[OURS]:.0%}"
            table.add_row(*labels, *times, _ratio(case["ratio"]), share)
    return table


def _summary_table(cases: list[Result]) -> Table:
    table = _table(["summary", "against"], ["cases", "mean", "worst"])
    for group, members in _grouped(cases, lambda case: f"{case['suite']} {case['group']}").items():
        ratios = [case["ratio"] for case in members]
        against = ", ".join(sorted({case["against"] for case in members}))
        table.add_row(
            group, against, str(len(ratios)), _ratio(statistics.geometric_mean(ratios)), _ratio(min(ratios))
        )
    return table


def show(results: Result, console: Console) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    console.print(f"{results['device']['name']}; {versions}; seed {results['seed']}")
    for suite, cases in _grouped(results["cases"], lambda case: case["suite"]).items():
        console.print()
        console.print(_suite_table(suite, cases))
    if compared := [case for case in results["cases"] if case["ratio"] is not None]:
        console.print()
        console.print(_summary_table(compared))
    console.print(
        "\nA ratio is the other's time over ours, so above 1 ridgeline is faster. Means are geometric."
    )
