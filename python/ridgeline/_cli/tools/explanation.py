"""`ridgeline explain`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ridgeline import _native
from ridgeline._cli.tools import files, profiles
from ridgeline._cli.tools.display import Display, Point, duration, label_of, shortened, table
from ridgeline._cli.tools.operations import is_own
from ridgeline._cli.tools.profiles import CLASSES, Profile
from ridgeline._cli.tools.simulation import Document, describe_device, estimates, roof_of
from ridgeline._cli.tools.traces import Trace, read_trace
from ridgeline._cli.tools.work import Operation

FORMAT_VERSION = 1

_LEAST_SHARE = 0.05
_SHAPES_SHOWN = 12
_IDLE_CAUSES = ("launch_bound", "host_sync", "cross_stream", "device_latency")

_OWN_KERNELS = {
    "linear": "ridgeline.linear or matmul",
    "conv": "ridgeline.conv2d or conv3d",
    "attention": "ridgeline.attention",
    "row_norm": "ridgeline.layer_norm or rms_norm",
    "group_norm": "ridgeline.group_norm",
}

# For each cause: what was seen in the trace, and the fix.
_CAUSES = {
    "unfused_epilogue": (
        "passes that the operation before could have done as it wrote its result",
        "Pass the bias, activation and residual to ridgeline.linear or conv2d, or compile with "
        'backend="ridgeline". Give torch.addmm its bias as a vector, not as a matrix.',
    ),
    "misaligned": (
        "GEMMs whose rows are no multiple of 16 bytes, which rules out the fast kernels",
        "Padding N and K to multiples of 8 removes the cause.",
    ),
    "layout_copy": (
        "copies that only change a layout",
        "Keep images channels-last, and drop calls of contiguous(). ridgeline's kernels take any strides.",
    ),
    "unfused_attention": (
        "steps of attention that writes its scores to memory",
        "Call ridgeline.attention or scaled_dot_product_attention.",
    ),
    "slow_kernel": (
        "operations that took over twice as long as a good kernel would",
        "Look at the kernel in Nsight Compute.",
    ),
    "transfer": (
        "copies between the host and the device, while no kernel ran",
        "Keep the data on the GPU, or copy it early, with non_blocking=True on a stream of its own.",
    ),
    "launch_bound": (
        "gaps in which the GPU waited for the host to launch",
        "Replay a CUDA graph, or make fewer and larger calls.",
    ),
    "host_sync": (
        "gaps because the host waited for the GPU, and had nothing queued",
        "Take item(), cpu(), synchronize() and tests of tensors out of the loop; read results at the end.",
    ),
    "cross_stream": (
        "gaps in which work was handed from one stream to another",
        "Keep dependent work on one stream: each hand-over costs an event and a wait, and nothing overlaps.",
    ),
}


def by_shape(trace: Trace, profile: Profile | None) -> list[Document]:
    """Totals the trace by operation and shape.

    An operation's class is the same on any device, so without a profile the H100's is used.
    """
    found = estimates(trace.operations, profile or profiles.find("h100"), "roofline")
    rows: dict[Any, Document] = {}
    for operation, microseconds, (index, floor, _, flops, moved) in zip(
        trace.operations, trace.microseconds, found, strict=True
    ):
        known, work_class = operation.has_rule, CLASSES[index]
        key = (operation.name, operation.shapes, work_class, flops, moved)
        if key not in rows:
            rows[key] = dict(zip(("name", "shapes", "class", "flops", "bytes"), key, strict=True))
            rows[key] |= {"count": 0, "ms": 0.0, "floor_ms": 0.0 if known and profile else None}
        rows[key]["count"] += 1
        rows[key]["ms"] += microseconds / 1e3
        if known and profile:
            rows[key]["floor_ms"] += floor / 1e3
    return sorted(rows.values(), key=lambda row: -row["ms"])


def by_class(shapes: Sequence[Document], field: str) -> dict[str, float]:
    sums = dict.fromkeys(CLASSES, 0.0)
    for row in shapes:
        sums[row["class"]] += row[field] or 0
    return sums


def _own_kernel_for(operation: Operation) -> str | None:
    """The function of ridgeline's that can replace the operation, where that may be faster."""
    work = operation.work
    is_true_fp32 = work.get("value_bytes", 2) >= 4 and not work.get("tf32")
    if is_own(operation.name) or is_true_fp32 or "transpose" in operation.name:
        return None
    return _OWN_KERNELS.get(work["kind"])


def _particular_fix(cause: str, operations: Sequence[Operation]) -> str:
    """The advice that holds only for some operations, to go before that of the cause."""
    if cause == "transfer" and any(operation.work["pageable"] for operation in operations):
        return "The host's memory is pageable: pin it, with pin_memory() or a DataLoader's pin_memory=True. "
    kernels = dict.fromkeys(filter(None, map(_own_kernel_for, operations)))
    if cause == "slow_kernel" and kernels:
        return f"Try {', and '.join(kernels)}. "
    if cause == "misaligned" and kernels:
        return "Call ridgeline.linear or matmul, which repack such operands. "
    return ""


def _finding(trace: Trace, cause: str, losses: Sequence[tuple[int, float]], span: float) -> Document:
    by_operation: Any = Counter()
    named = {}
    for index, microseconds in losses:
        name, shapes, _ = trace.operations[index]
        by_operation[label := f"{name} {shapes}".strip()] += microseconds
        named[label] = trace.operations[index]
    saving = sum(by_operation.values())
    most = "; ".join(
        f"{shortened(name)} ({duration(time / 1e3)})" for name, time in by_operation.most_common(3)
    )
    seen, fix = _CAUSES[cause]
    return {
        "cause": cause,
        "saving_ms": saving / 1e3,
        "share": saving / span,
        "upper_bound": cause in (*_IDLE_CAUSES, "transfer"),
        "evidence": f"{len(losses)} {seen}. Most {'before' if cause in _IDLE_CAUSES else 'in'}: {most}.",
        "fix": _particular_fix(cause, [named[label] for label, _ in by_operation.most_common(3)]) + fix,
    }


def _losses(trace: Trace, profile: Profile | None) -> dict[str, list[tuple[int, float]]]:
    losses = defaultdict(list)
    for cause, index, microseconds in _native.explain(
        tuple(operation.work for operation in trace.operations),
        tuple(trace.activities),
        tuple(trace.host_waits),
        tuple(trace.stream_waits),
        None if profile is None else msgspec.structs.asdict(profile),
        profiles.vendor_constants(),
    ):
        losses[cause].append((index, microseconds))
    return losses


def explain(path: Path, device: str | None) -> Document:
    device = None if device is None else profiles.canonical(device)
    named = None if device is None else profiles.find(device)
    trace = read_trace(files.read_bytes(path), path)
    if trace.activities and device is None:
        device = profiles.name_for_card(trace.card)
        if device is None:
            trace.missing.append(
                f"No profile is of the card '{trace.card}', so there are no floors. Pass --device."
            )
    profile = named or (None if device is None else profiles.find(device))
    if profile is not None and named is None:
        trace.missing += profiles.card_warning(trace.card, profile)
    span = (
        max(activity[1] for activity in trace.activities) - trace.activities[0][0] if trace.activities else 0
    )
    losses = _losses(trace, profile) if span > 0 else {}
    findings = [_finding(trace, cause, losses[cause], span) for cause in _CAUSES if cause in losses]
    idle = {cause: sum(time for _, time in losses.get(cause, ())) / 1e3 for cause in _IDLE_CAUSES}
    shapes = by_shape(trace, profile)
    return {
        "format": "ridgeline-explanation",
        "format_version": FORMAT_VERSION,
        "trace": path.name,
        "card": trace.card,
        "device": None if profile is None else describe_device(str(device), profile),
        "span_ms": span / 1e3,
        "total_ms": sum(trace.microseconds) / 1e3,
        "idle_ms": sum(idle.values()),
        "idle": idle,
        "classes": by_class(shapes, "ms"),
        "floors": None if profile is None else by_class(shapes, "floor_ms"),
        "shapes": shapes,
        "findings": sorted(
            (each for each in findings if each["share"] >= _LEAST_SHARE), key=lambda each: -each["share"]
        ),
        "missing": trace.missing,
    }


def _against_floor(milliseconds: float, floor: float | None) -> list[str]:
    return [
        duration(milliseconds),
        *([duration(floor), f"{milliseconds / floor:.1f}x"] if floor else ["", ""]),
    ]


def _findings(document: Document) -> list[str]:
    if not document["findings"]:
        return [f"No cause that this trace can show costs {_LEAST_SHARE:.0%} of the span."]
    blocks = [
        f"{rank}. {finding['cause']}: saves {'up to' if finding['upper_bound'] else 'about'} "
        f"{duration(finding['saving_ms'])}, {finding['share']:.0%} of the span. {finding['evidence']} "
        f"Fix: {finding['fix']}"
        for rank, finding in enumerate(document["findings"], 1)
    ]
    if any(finding["cause"] in _IDLE_CAUSES for finding in document["findings"]):
        blocks.append("Savings of idle time are upper bounds, since profiling slows the host.")
    return blocks


def display(document: Document) -> Display:
    classes, floors, idle = document["classes"], document["floors"] or {}, document["idle"]
    ranked = sorted((name for name in classes if classes[name] > 0), key=lambda name: -classes[name])
    figures = [">time", ">floor", ">over floor"]
    blocks: list[Any] = [
        table(
            ["operation class", *figures],
            ([label_of(name), *_against_floor(classes[name], floors.get(name))] for name in ranked),
        ),
        table(
            ["operation", "shapes", ">calls", *figures],
            (
                [row["name"], row["shapes"], str(row["count"]), *_against_floor(row["ms"], row["floor_ms"])]
                for row in document["shapes"][:_SHAPES_SHOWN]
            ),
        ),
    ]
    title = document["trace"]
    if document["span_ms"] > 0:
        title += (
            f" on {document['card'] or 'a GPU'}: {duration(document['span_ms'])} from first kernel to last"
        )
        gaps = ([cause, duration(time), f"{time / document['span_ms']:.0%}"] for cause, time in idle.items())
        blocks += [table(["idle", ">time", ">of the span"], gaps)]
    stacks = {"measured": {label_of(name): classes[name] for name in ranked} | {"idle": document["idle_ms"]}}
    return Display(
        title,
        [*blocks, *document["missing"]],
        stacks | ({"floor": {label_of(name): floors[name] for name in ranked}} if floors else {}),
        [
            Point(
                label_of(row["class"]),
                row["flops"],
                row["bytes"],
                1e3 * row["ms"] / row["count"],
                f"{row['name']} {row['shapes']}",
                row["count"],
            )
            for row in document["shapes"]
        ],
        [roof_of(document["device"])] if document["device"] else [],
        _findings(document) if document["span_ms"] > 0 else [],
    )
