"""Shows a results document as tables."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

from rich.table import Table
from rich.text import Text

from ridgeline._cli.bench.workload import OURS
from ridgeline._cli.tools.display import Display, Point, Roof, table

Result = dict[str, Any]


def _grouped(cases: Iterable[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for case in cases:
        groups.setdefault(key(case), []).append(case)
    return groups


def _ratio(ratio: float | None) -> Text:
    return (
        Text("") if ratio is None else Text(f"{ratio:.2f}x", style="green" if round(ratio, 2) >= 1 else "red")
    )


def _suite_table(suite: str, cases: list[Result]) -> Table:
    contenders = list(dict.fromkeys([OURS, *(name for case in cases for name in case["median_us"])]))
    made = table([suite, "case", *(f">{name} us" for name in contenders), ">ratio", ">of floor"])
    for group, members in _grouped(cases, lambda case: case["group"]).items():
        for position, case in enumerate(members):
            labels = (
                group if position == 0 else "",
                case["name"] + ("" if case["measure"] == "device" else f" ({case['measure']})"),
            )
            if not case["correct"]:
                made.add_row(*labels, Text("WRONG", style="bold red"))
                continue
            medians = case["median_us"]
            times = (
                f"{medians[name]:.{2 if medians[name] < 100 else 0}f}" if name in medians else ""
                for name in contenders
            )
            share = "" if case["floor_us"] is None else f"{case['floor_us'] / medians[OURS]:.0%}"
            made.add_row(*labels, *times, _ratio(case["ratio"]), share)
    return made


def _summary_table(cases: list[Result]) -> Table:
    made = table(["summary", "against", ">cases", ">mean", ">worst"])
    for group, members in _grouped(cases, lambda case: f"{case['suite']} {case['group']}").items():
        ratios = [case["ratio"] for case in members]
        against = ", ".join(sorted({case["against"] for case in members}))
        made.add_row(
            group, against, str(len(ratios)), _ratio(statistics.geometric_mean(ratios)), _ratio(min(ratios))
        )
    return made


def _stacks(timed: list[Result]) -> dict[str, dict[str, float]]:
    """Totals the time of each suite. Only cases that have a peer count, so that the bars can be compared."""
    suites = _grouped((case for case in timed if case["against"]), lambda case: case["suite"])
    bars: dict[str, Callable[[Result], float]] = {
        OURS: lambda case: case["median_us"][OURS],
        "fastest peer": lambda case: case["median_us"][case["against"]],
        "floor": lambda case: case["floor_us"],
    }
    return {
        bar: {suite: sum(map(time_of, cases)) / 1e3 for suite, cases in suites.items()}
        for bar, time_of in bars.items()
    }


def display(results: Result) -> Display:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    card, ceilings = results["device"]["name"], results["ceilings"]
    blocks: list[str | Table] = [
        _suite_table(*each) for each in _grouped(results["cases"], lambda case: case["suite"]).items()
    ]
    if compared := [case for case in results["cases"] if case["ratio"] is not None]:
        blocks.append(_summary_table(compared))
    timed = [case for case in results["cases"] if case["correct"] and case["measure"] == "device"]
    return Display(
        f"{card}; {versions}; seed {results['seed']}",
        [
            *blocks,
            "A ratio is the other's time over ours, so above 1 ridgeline is faster. Means are geometric.",
        ],
        _stacks(timed),
        [
            Point(case["suite"], case["flops"], case["bytes"], case["median_us"][OURS], case["name"])
            for case in timed
        ],
        [Roof(card, ceilings["flops_per_second"], ceilings["read_bytes_per_second"])],
    )
