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
from scipy.optimize import least_squares

from ridgeline import _native
from ridgeline._cli.tools import files, profiles
from ridgeline._cli.tools.traces import read_trace
from ridgeline._cli.tools.work import Work
from ridgeline._cli.tools.workloads import operations_of_row

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
CONSTANTS = ROOT / "python/ridgeline/_cli/tools/vendor_constants.json"
FOLDS = 4
STARTS = 12
TRACES = [DATA / f"traces/{name}.json.gz" for name in ("sd15_unet", "resnet50", "llama_prefill")]
TRACES += sorted(DATA.glob("models/*.json.gz"))
SAMPLED = sorted(DATA.glob("passes/*.json.gz"))
# These are fitted to timed rows and sampled shapes alone, and the other groups to traces too.
MAIN_GROUPS = ("linear", "conv_1x1", "conv_3x3", "cudnn", "flash2")

BOUNDS = {
    **dict.fromkeys(("whole_waves", "causal_tail", "few_queries", "later_ends"), (0, 1.2)),
    **dict.fromkeys(("lone_tile", "wide_heads", "padded_heads", "ragged_keys"), (1, 2)),
    **dict.fromkeys(("softmax", "causal_extra", "result_end", "wide_result_end", "strided"), (0, 4)),
    **dict.fromkeys(("aligned", "misaligned"), (0, 20)),
    "launch": (1, 30),
    "tensor_share": (0.02, 1.6),
    "memory_share": (0.1, 1.1),
    "feed_bytes": (2e3, 2e5),
    "shortest_step": (0.01, 5),
    "tile_end": (0.01, 8),
    "split": (0.3, 200),
    "overlap": (1, 12),
    "cached_bytes": (3e3, 1e5),
    "values": (5e2, 2e5),
    **dict.fromkeys(("row_values", "cached_row_values"), (1e1, 1e9)),
    "row": (0, 4),
}

Sample = tuple[Work, float]


def fold_of(work: Work) -> int:
    """Chooses the cross-validation fold by the sizes alone, so a shape timed twice is never in both sets."""
    sizes = sorted((name, size) for name, size in work.items() if type(size) is int)
    return zlib.crc32(repr(sizes).encode()) % FOLDS


def conv_group(work: Work) -> str:
    pointwise = work["filter_size_h"] * work["filter_size_w"] == 1
    if 1 < work["groups"] == work["depth"]:
        return "depthwise"
    if work["depth"] < 8:
        return "conv_few_channels"
    if work.get("filter_size_d", 1) > 1 and work["depth"] % 64 and not work.get("planes"):
        return "conv_3d_narrow"
    if work.get("planes") and not (pointwise and work["stride"] == 1):
        return "conv_layout"
    return "conv_1x1" if pointwise else "conv_3x3"


def linear_group(work: Work) -> str:
    if work["value_bytes"] == 4 and not work.get("tf32"):
        return "linear_fp32"
    if work.get("misaligned"):
        return "linear_odd" if work.get("odd") else "linear_misaligned"
    if work.get("older_kernel"):
        return "linear_misaligned"
    if (
        work["value_bytes"] == 2
        and work.get("batch", 1) == 1
        and work["rows"] // 32 >= work["columns"] + work["depth"]
    ):
        return "linear_tall"
    is_narrow = work["value_bytes"] == 2 and min(work["depth"], work["columns"]) <= 128
    return "linear_batched" if work.get("batch", 1) > 1 and is_narrow else "linear"


def group_of(work: Work) -> str:
    kind = str(work["kind"])
    if work.get("variant", "usual") != "usual":
        return str(work["variant"])
    if kind == "conv":
        return conv_group(work)
    if kind == "linear":
        return linear_group(work)
    if kind == "attention":
        return "mask" if work.get("masked") else "flash2" if work["flash2"] else "cudnn"
    if kind in ("elementwise", "copy"):
        return str(work.get("access", "dense"))
    return kind + ("_planes" if work.get("planes") else "")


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


def traced_operations() -> list[Sample]:
    """Returns the median time of each shape in the models' traces."""
    times = defaultdict(list)
    for path in TRACES + SAMPLED:
        trace = read_trace(files.read_bytes(path), path)
        for operation, microseconds in zip(trace.operations, trace.microseconds, strict=True):
            if path in SAMPLED or group_of(operation.work) not in MAIN_GROUPS:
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
    """Fits from several starting points, since the models have many local minima."""
    names = list(constants[group])
    low, high = np.log(np.array([BOUNDS[name] for name in names]) + 0.01).T
    # A network's total time depends mostly on its long operations, so those get more weight.
    weights = np.array([1 if group in MAIN_GROUPS else time**0.5 for _, time in samples])

    def values_of(logarithms: Any) -> dict[str, float]:
        return dict(zip(names, np.maximum(np.exp(logarithms) - 0.01, 0), strict=True))

    def residuals(logarithms: Any) -> Any:
        errors = log_errors(samples, constants | {group: values_of(logarithms)})
        return errors * np.sqrt(weights / (np.hypot(errors, 0.03) + 0.03))

    starts = np.random.default_rng(0).uniform(low, high, (STARTS, len(names)))
    best = min(
        (least_squares(residuals, start, bounds=(low, high), ftol=1e-4, max_nfev=60) for start in starts),
        key=lambda result: result.cost,
    )
    return {name: float(f"{value:.4g}") for name, value in values_of(best.x).items()}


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
    parser.add_argument("groups", nargs="*", help="the groups of constants to fit; by default, all")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    constants = json.loads(CONSTANTS.read_text())
    samples = timed_rows("h100") + traced_operations()
    held_out: dict[str, list[float]] = defaultdict(list)
    for group in arguments.groups or constants:
        own = [each for each in samples if group_of(each[0]) == group]
        constants[group] = fit(group, own, constants)
        report(f"{group}, fitted", log_errors(own, constants))
        if group in MAIN_GROUPS:
            held_out[group.partition("_")[0]] += held_out_errors(group, own, constants)
    for kind, errors in held_out.items():
        report(f"{kind}, held out", errors)
        on_h200 = [each for each in timed_rows("h200") if group_of(each[0]).startswith(kind)]
        report(f"{kind}, on an H200", log_errors(on_h200, constants, "h200"))
    if arguments.write:
        CONSTANTS.write_text(json.dumps(constants, indent=2) + "\n")


if __name__ == "__main__":
    main()
