"""`ridgeline compare`."""

import math
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

import msgspec
from rich.text import Text

from ridgeline._cli.bench import runner
from ridgeline._cli.bench.workload import OURS
from ridgeline._cli.tools import files, profiles
from ridgeline._cli.tools.display import Display, Point, Roof, duration, label_of, table
from ridgeline._cli.tools.simulation import Document, estimates
from ridgeline._cli.tools.traces import Trace, is_trace, read_trace

FORMAT_VERSION = 1

_LEAST_SAMPLES = 3
_DEVIATIONS = 2
_DEVIATION_PER_MEDIAN_DISTANCE = 1.4826  # A normal distribution's standard deviation over its MAD.
_MEASURES = {"device": "device time", "host": "host time", "eager": "eager time", "first": "first call"}
_STYLES = {"slower": "red", "wrong": "bold red", "faster": "green"}

_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]


class _Case(msgspec.Struct):
    suite: str
    group: str
    name: str
    measure: str
    correct: bool
    samples_us: dict[str, list[_Positive]]
    flops: float = 0
    bytes: float = 0


class _Device(msgspec.Struct):
    name: str


class _Ceilings(msgspec.Struct):
    flops_per_second: _Positive
    read_bytes_per_second: _Positive


class _Run(msgspec.Struct):
    device: _Device
    ceilings: _Ceilings
    cases: list[_Case]

    def by_key(self) -> dict[Any, _Case]:
        """Keys the cases so that those with the same name in two runs pair up in order."""
        seen: Any = Counter()
        keyed = {}
        for case in self.cases:
            key = (case.measure, case.suite, case.group, case.name)
            keyed[(*key, seen[key])] = case
            seen[key] += 1
        return keyed


class _TracedRun(_Run):
    classes: dict[str, float] = msgspec.field(default_factory=dict)  # In ms.


def _of_trace(trace: Trace) -> _Run:
    """Each operation and shape is a case whose samples are its calls."""
    name = profiles.name_for_card(trace.card)
    profile = profiles.shipped("h100") if name is None else profiles.find(name)
    cases: dict[Any, _Case] = {}
    totals: Any = Counter()
    found = estimates(trace.operations, profile, "roofline")
    for operation, time, (index, *_, flops, moved) in zip(
        trace.operations, trace.microseconds, found, strict=True
    ):
        key = (label_of(profiles.CLASSES[index]), operation.name, operation.shapes)
        totals[key[0]] += time
        if time > 0:
            cases.setdefault(key, _Case(*key, "device", True, {OURS: []}, flops, moved)).samples_us[
                OURS
            ].append(time)
    rates = (None, None) if name is None else (profile.flops_per_second, profile.bytes_per_second)
    slowest_first = sorted(cases.values(), key=lambda case: -sum(case.samples_us[OURS]))
    run = _TracedRun(_Device(trace.card or "no GPU"), _Ceilings(*rates), slowest_first)
    run.classes = {label: time / 1e3 for label, time in totals.most_common()}
    return run


def _read(path: Path) -> _Run:
    content, what = files.read_bytes(path), "a trace, or the output of `ridgeline bench --json`"
    if is_trace(content):
        return _of_trace(read_trace(content, path))
    files.check_format(content, path, what, "ridgeline-bench", runner.FORMAT_VERSION)
    run: _Run = files.decoded(content, _Run, path, what)
    return run


def _deviation(samples: list[float]) -> float:
    middle = statistics.median(samples)
    return _DEVIATION_PER_MEDIAN_DISTANCE * statistics.median(abs(sample - middle) for sample in samples)


def _change(a: _Case | None, b: _Case | None, threshold: float) -> Document:
    samples = [case.samples_us.get(OURS, []) if case else [] for case in (a, b)]
    before, after = (statistics.median(each) if each else None for each in samples)
    change = {"a_us": before, "b_us": after, "change_us": None, "change_percent": None, "noise_us": None}
    if b is not None and not b.correct:
        return change | {"verdict": "wrong"}
    if before is None or after is None:
        return change | {"verdict": "only in A" if after is None else "only in B"}
    change |= {"change_us": after - before, "change_percent": 100 * (after / before - 1)}
    if min(map(len, samples)) < _LEAST_SAMPLES:
        return change | {"verdict": "too few samples"}
    noise = _DEVIATIONS * math.hypot(*map(_deviation, samples))
    differs = abs(after - before) > max(noise, threshold / 100 * before)
    return change | {
        "noise_us": noise,
        "verdict": "same" if not differs else "slower" if after > before else "faster",
    }


def compare(first: Path, second: Path, threshold: float) -> Document:
    if not 0 <= threshold < math.inf:
        raise ValueError(f"the threshold is {threshold}, but must be a percentage from 0 up")
    runs = _read(first), _read(second)
    a, b = (run.by_key() for run in runs)
    traced = [run for run in runs if isinstance(run, _TracedRun)]
    if len(traced) == 1:
        raise ValueError(f"of {first} and {second}, only one is a trace")
    if not traced and not a.keys() & b.keys():
        raise ValueError(f"{first} and {second} have no case in common")
    cases = [
        {field: getattr(case, field) for field in ("suite", "group", "name", "measure", "flops", "bytes")}
        | _change(a.get(key), b.get(key), threshold)
        for key, case in (a | b).items()
    ]
    cards = [run.device.name for run in runs]
    return {
        "format": "ridgeline-comparison",
        "format_version": FORMAT_VERSION,
        **{
            side: {"file": path.name, "card": run.device.name, **msgspec.structs.asdict(run.ceilings)}
            | ({"classes": run.classes} if isinstance(run, _TracedRun) else {})
            for side, path, run in zip("ab", (first, second), runs, strict=True)
        },
        "warnings": [f"The cards differ: {' and '.join(cards)}."] if cards[0] != cards[1] else [],
        "regressions": sum(case["verdict"] in ("slower", "wrong") for case in cases),
        "cases": cases,
    }


def _row(case: Document) -> list[Any]:
    formats = {"a_us": ".2f", "b_us": ".2f", "change_us": "+.2f", "change_percent": "+.1f", "noise_us": ".2f"}
    figures = ("" if case[field] is None else format(case[field], form) for field, form in formats.items())
    verdict = Text("" if case["verdict"] == "same" else case["verdict"], _STYLES.get(case["verdict"], ""))
    return [f"{case['suite']} {case['group']}", case["name"], *figures, verdict]


def _class_table(a: dict[str, float], b: dict[str, float]) -> Any:
    """Unlike the cases, the classes also match between traces of different libraries."""
    pairs = {name: (a.get(name, 0), b.get(name, 0)) for name in a | b}
    rows = (
        [name, duration(before), duration(after), f"{after - before:+.3f}"]
        for name, (before, after) in pairs.items()
    )
    return table(["operation class", ">A", ">B", ">change ms"], rows)


def display(document: Document) -> Display:
    cases = document["cases"]
    figures = [">A us", ">B us", ">change us", ">change %", ">noise us", ""]
    blocks: list[Any] = [
        table(
            [_MEASURES.get(measure, measure), "case", *figures],
            (_row(case) for case in cases if case["measure"] == measure),
        )
        for measure in dict.fromkeys(case["measure"] for case in cases)
    ]
    counts = Counter(case["verdict"] for case in cases)
    stacks: Any = {"A": defaultdict(float), "B": defaultdict(float)}
    points = []
    for case in (case for case in cases if case["measure"] == "device" and case["change_us"] is not None):
        for side in stacks:
            stacks[side][case["suite"]] += case[f"{side.lower()}_us"] / 1e3
            points.append(
                Point(
                    side,
                    case["flops"],
                    case["bytes"],
                    case[f"{side.lower()}_us"],
                    f"{side}: {case['group']} {case['name']}",
                )
            )
    sides = [document[side] for side in "ab"]
    roofs = {
        side["card"]: Roof(side["card"], side["flops_per_second"], side["read_bytes_per_second"])
        for side in sides
        if side["flops_per_second"]
    }
    findings = [
        ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) + ".",
    ]
    if "classes" in sides[0]:
        stacks = {"A": sides[0]["classes"], "B": sides[1]["classes"]}
        blocks.append(_class_table(*stacks.values()))
        before, after = (sum(stack.values()) for stack in stacks.values())
        findings.insert(0, f"The operations take {duration(before)} in A, and {duration(after)} in B.")
    return Display(
        f"A is {sides[0]['file']}, and B is {sides[1]['file']}",
        [*document["warnings"], *blocks],
        stacks,
        points,
        list(roofs.values()),
        findings,
    )
