"""Fits the simulator's `vendor` constants to tests/data, and prints the errors on what the fit did not see.

Needs SciPy, and ridgeline installed from this tree. With --write it replaces vendor_constants.json.
"""

import argparse
import json
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from scipy.optimize import differential_evolution

from ridgeline import _native
from ridgeline._tools import files, profiles
from ridgeline._tools.operators import Work
from ridgeline._tools.traces import read_trace
from ridgeline._tools.workloads import operations_of_row

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
CONSTANTS = ROOT / "python/ridgeline/_tools/vendor_constants.json"
FOLDS = 4
TRACES = ("sd15_unet", "resnet50", "llama_prefill")

BOUNDS = {
    "launch": (1, 12),
    "tensor_share": (0.3, 1.3),
    "memory_share": (0.5, 1.05),
    "feed_bytes": (2e4, 2e5),
    "shortest_step": (0.01, 0.5),
    "tile_end": (0.01, 8),
    "split": (0.3, 12),
    "whole_waves": (0, 1),
    "overlap": (1, 12),
    "softmax": (0, 2),
    "causal_extra": (0, 4),
    "head_multiple": (0, 1),
    "cached_bytes": (1.5e4, 6e4),
    "values": (5e2, 3e4),
    "row_values": (5e2, 3e4),
    "row": (0, 0.3),
}

Sample = tuple[Work, float]


def fold_of(work: Work) -> int:
    """By its sizes alone, so that a shape that was timed twice is never on both sides."""
    sizes = sorted((name, size) for name, size in work.items() if type(size) is int)
    return zlib.crc32(repr(sizes).encode()) % FOLDS


def group_of(work: Work) -> str:
    if work["kind"] == "conv":
        return "conv_1x1" if work["taps_down"] * work["taps_across"] == 1 else "conv_3x3"
    if work["kind"] == "softmax":
        return "row_norm"
    if work["kind"] == "attention":
        return "flash2" if work["flash2"] else "cudnn"
    return str(work.get("access", "dense") if work["kind"] in ("elementwise", "copy") else work["kind"])


def timed_rows(card: str) -> list[Sample]:
    lines = [
        line
        for path in sorted(DATA.glob(f"timings/{card}_*.jsonl"))
        for line in path.read_bytes().splitlines()
    ]
    return [
        (operations_of_row(line, card)[0].work, json.loads(line)["us"])
        for line in lines
        if json.loads(line)["suite"] in ("linear", "attention", "conv")
    ]


def timed_passes() -> list[Sample]:
    """The median of each shape in the three models' traces."""
    times = defaultdict(list)
    for name in TRACES:
        trace = read_trace(files.read_bytes(DATA / f"traces/{name}.json.gz"), name)
        for operation, microseconds in zip(trace.operations, trace.microseconds, strict=True):
            if "moved_bytes" in operation.work:
                times[tuple(operation.work.items())].append(microseconds)
    return [(dict(work), float(np.median(each))) for work, each in times.items()]


def log_errors(samples: list[Sample], constants: Any, card: str = "h100") -> Any:
    flat = tuple(value for group in constants.values() for value in group.values())
    found = _native.simulate(
        tuple(work for work, _ in samples), DEVICES[card], "vendor", flat, (0,) * len(profiles.CLASSES)
    )
    return np.log([estimate[1] / time for estimate, (_, time) in zip(found, samples, strict=True)])


DEVICES = {card: msgspec.structs.asdict(profiles.find(card)) for card in ("h100", "h200")}


def fit(group: str, samples: list[Sample], constants: Any) -> dict[str, float]:
    names = list(constants[group])
    # A model's total hangs on its long passes.
    weights = np.array([time**0.5 if "moved_bytes" in work else 1 for work, time in samples])

    def loss(values: Any) -> float:
        errors = log_errors(samples, constants | {group: dict(zip(names, values, strict=True))})
        return float(np.average(np.hypot(errors, 0.03), weights=weights))

    best = differential_evolution(
        loss, [BOUNDS[name] for name in names], maxiter=120, popsize=8, seed=0, polish=False
    )
    return {name: float(f"{value:.4g}") for name, value in zip(names, best.x, strict=True)}


def held_out_errors(group: str, samples: list[Sample], constants: Any) -> list[float]:
    errors: list[float] = []
    for fold in range(FOLDS):
        fitted = fit(group, [each for each in samples if fold_of(each[0]) != fold], constants)
        errors.extend(
            log_errors([each for each in samples if fold_of(each[0]) == fold], constants | {group: fitted})
        )
    return errors


def report(title: str, errors: Any) -> None:
    sizes = abs(np.expm1(errors))
    print(
        f"{title:24}{len(sizes):4} rows: median {np.median(sizes):5.1%}, worst {sizes.max():4.0%}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    constants = json.loads(CONSTANTS.read_text())
    samples = timed_rows("h100") + timed_passes()
    held_out: dict[str, list[float]] = defaultdict(list)
    for group in constants:
        own = [each for each in samples if group_of(each[0]) == group]
        constants[group] = fit(group, own, constants)
        report(f"{group}, fitted", log_errors(own, constants))
        if "moved_bytes" not in own[0][0]:
            held_out[group.partition("_")[0]] += held_out_errors(group, own, constants)
    for kind, errors in held_out.items():
        report(f"{kind}, held out", errors)
        on_h200 = [each for each in timed_rows("h200") if group_of(each[0]).startswith(kind)]
        report(f"{kind}, on an H200", log_errors(on_h200, constants, "h200"))
    if arguments.write:
        CONSTANTS.write_text(json.dumps(constants, indent=2) + "\n")


if __name__ == "__main__":
    main()
