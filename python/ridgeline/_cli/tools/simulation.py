"""`ridgeline simulate`."""

from collections.abc import Sequence
from typing import Any

import msgspec

from ridgeline import _native
from ridgeline._cli.tools import profiles
from ridgeline._cli.tools.display import Display, Point, Roof, duration, label_of, table
from ridgeline._cli.tools.operations import is_own
from ridgeline._cli.tools.profiles import CLASSES, Profile
from ridgeline._cli.tools.work import Operation
from ridgeline._cli.tools.workloads import Workload

FORMAT_VERSION = 1

_ANYWHERE = {
    "theoretical": "FLOPs over the peak",
    "theoretical-winograd": "FLOPs over the peak, a ninth of them for 3x3 convolutions",
    "roofline": "a launch, and the longer of the arithmetic and the memory's time",
}
_LEAST_HOPPER_SMS = 16
_NOTABLE_ERROR = 0.15

Document = dict[str, Any]


def kernels_on(profile: Profile) -> dict[str, str]:
    """Maps each set of kernels that the device can simulate to the source of its times.

    The last is the default.
    """
    kernels = dict(_ANYWHERE)
    if profile.architecture == "sm_90" and profile.processors >= _LEAST_HOPPER_SMS:
        kernels["ridgeline"] = "its own cost models, fused as by its torch.compile back end"
        kernels["ridgeline-no-inductor"] = "its own cost models, with the rest left to eager PyTorch"
    if profile.architecture.startswith("sm_"):
        kernels["inductor"] = "cuBLAS and cuDNN, with one kernel for each run of other operations"
        kernels["vendor"] = "cuBLAS, cuDNN and eager PyTorch, fitted to an H100"
    return kernels | {name: calibration.source for name, calibration in profile.kernels.items()}


def estimates(operations: Sequence[Operation], profile: Profile, kernels: str) -> Sequence[tuple[Any, ...]]:
    """Returns (class index, microseconds, microseconds of softmax, FLOPs, bytes) for each operation."""
    calibration = profile.kernels.get(kernels)
    return _native.simulate(
        tuple(operation.work for operation in operations),
        msgspec.structs.asdict(profile),
        kernels if calibration is None else "calibrated",
        profiles.vendor_constants(),
        tuple(0 if calibration is None else calibration.efficiencies.get(name, 0) for name in CLASSES),
    )


def describe_device(name: str, profile: Profile) -> Document:
    fields = ("card", "source", "flops_per_second", "bytes_per_second")
    return {"name": name, **{field: getattr(profile, field) for field in fields}}


def roof_of(device: Document) -> Roof:
    return Roof(device["card"], device["flops_per_second"], device["bytes_per_second"])


def _as_traced(workload: Workload, profile: Profile) -> list[float]:
    """The predictions for the kernels that a trace really ran, on its own card."""
    times = {
        own: [estimate[1] for estimate in estimates(workload.operations, profile, kernels)]
        for own, kernels in ((False, "vendor"), (True, "ridgeline-no-inductor"))
        if kernels in kernels_on(profile)
    }
    return [
        times.get(is_own(each.name), times[False])[index] for index, each in enumerate(workload.operations)
    ]


def _on_another_card(microseconds: float, moved: float, traced: Profile, other: Profile) -> float:
    """The time that a kernel's bytes explain follows the memory's speed, and the rest follows the SMs'."""
    memory = min(microseconds, 1e6 * moved / traced.bytes_per_second)
    return (
        memory * traced.bytes_per_second / other.bytes_per_second
        + (microseconds - memory) * traced.fp32_flops_per_second / other.fp32_flops_per_second
    )


def _run(
    workload: Workload, steps: int, device: str, profile: Profile, kernels: str, from_measured: bool
) -> Document:
    trace = workload.trace
    traced_name = None if trace is None else profiles.name_for_card(trace.card)
    traced = None if traced_name is None else profiles.find(traced_name)
    if from_measured and (traced is None or "vendor" not in kernels_on(traced)):
        raise ValueError(
            "scaling from measured times needs a trace with the kernels of a card that has a profile"
        )
    as_traced = _as_traced(workload, traced) if from_measured and traced is not None else None
    classes, ops = dict.fromkeys(CLASSES, 0.0), []
    for at, (operation, estimate) in enumerate(
        zip(workload.operations, estimates(workload.operations, profile, kernels), strict=True)
    ):
        index, microseconds, softmax, flops, moved = estimate
        source = "model" if operation.has_rule else "shapes" if trace is None else "measured"
        if trace is not None and not operation.has_rule and microseconds > 0:  # Unless it is fused away.
            microseconds = trace.microseconds[at]
            if traced is not None and CLASSES[index] != "transfer":
                microseconds = _on_another_card(microseconds, moved, traced, profile)
        elif trace is not None and as_traced is not None and as_traced[at] > 0:
            factor = trace.microseconds[at] / as_traced[at]
            microseconds, softmax = microseconds * factor, softmax * factor
        classes[CLASSES[index]] += (microseconds - softmax) * steps / 1e3
        classes["softmax"] += softmax * steps / 1e3
        work_class = None if CLASSES[index] == "unknown" else CLASSES[index]
        ops.append(
            {"name": operation.name, "shapes": operation.shapes, "class": work_class, "us": microseconds}
            | {"flops": flops, "bytes": moved, "source": source}
        )
    total = sum(classes.values())
    return {
        "device": describe_device(device, profile),
        "kernels": kernels,
        "kernels_source": kernels_on(profile)[kernels],
        "total_ms": total,
        "estimated_share": (classes["unknown"] + classes["transfer"]) / total if total > 0 else 0.0,
        "classes": classes,
        "ops": ops,
    }


def _measured(workload: Workload, steps: int) -> Document | None:
    """A trace's own times, in the classes that the predictions have."""
    if workload.trace is None:
        return None
    classes = dict.fromkeys(CLASSES, 0.0)
    found = estimates(workload.operations, profiles.shipped("h100"), "roofline")
    for (index, *_), microseconds in zip(found, workload.trace.microseconds, strict=True):
        classes[CLASSES[index]] += microseconds * steps / 1e3
    card = workload.trace.card
    return {
        "card": card,
        "device": profiles.name_for_card(card),
        "total_ms": sum(classes.values()),
        "classes": classes,
    }


def simulate(
    workload: Workload,
    devices: Sequence[str],
    kernels: Sequence[str],
    steps: int,
    from_measured: bool = False,
) -> Document:
    if type(steps) is not int or not 0 < steps <= 10**9:
        raise ValueError(f"steps is {steps}, but must be a whole number from 1 to 10^9")
    found = {device: profiles.find(device) for device in map(profiles.canonical, devices)}
    for name in kernels:
        if not any(name in kernels_on(profile) for profile in found.values()):
            known = dict.fromkeys(each for profile in found.values() for each in kernels_on(profile))
            raise ValueError(
                f"there are no kernels '{name}' on {' or '.join(found)}; choose from {', '.join(known)}"
            )
    runs, missing = [], list(workload.missing)
    for device, profile in found.items():
        for name in dict.fromkeys(kernels) or list(kernels_on(profile))[-1:]:
            if name in kernels_on(profile):
                runs.append(_run(workload, steps, device, profile, name, from_measured))
            else:
                missing.append(f"There are no kernels '{name}' on {device}.")
    unknown = [operation.name for operation in workload.operations if not operation.has_rule]
    measured = _measured(workload, steps)
    if (
        measured is not None
        and measured["device"] is not None
        and (from_measured or measured["device"] in found)
    ):
        missing += profiles.card_warning(measured["card"], profiles.find(measured["device"]))
    return {
        "format": "ridgeline-simulation",
        "format_version": FORMAT_VERSION,
        "workload": workload.name,
        "steps": steps,
        "operations": len(workload.operations),
        "modelled": len(workload.operations) - len(unknown),
        "not_modelled": list(dict.fromkeys(unknown)),
        "missing": missing,
        "measured": measured,
        "from_measured": from_measured,
        **runs[0],
        "ranking": sorted(runs, key=lambda run: run["total_ms"]) if len(runs) > 1 else [],
    }


def _name(run: Document) -> str:
    return f"{run['kernels']} on {run['device']['name']}"


def _class_table(runs: Sequence[Document], measured: Document | None) -> Any:
    columns = {_name(run): run for run in runs} | (
        {} if measured is None else {f"measured on {measured['device'] or measured['card']}": measured}
    )
    ranked = sorted(CLASSES, key=lambda name: -runs[0]["classes"][name])
    shown = [name for name in ranked if any(column["classes"][name] > 0 for column in columns.values())]
    if len(columns) == 1:
        times, total = runs[0]["classes"], runs[0]["total_ms"]
        rows = [(f"{times[name] / total:.1%}", duration(times[name]), label_of(name)) for name in shown]
        return table([">share", ">latency", "operation class"], [*rows, ("", duration(total), "total")])
    label, base = (
        ("the fastest", runs[0]["total_ms"]) if measured is None else ("the measured", measured["total_ms"])
    )
    return table(
        ["operation class", *(f">{name}" for name in columns)],
        [
            *(
                [label_of(name), *(duration(each["classes"][name]) for each in columns.values())]
                for name in shown
            ),
            ["total", *(duration(each["total_ms"]) for each in columns.values())],
            [
                f"against {label}",
                *(f"{each['total_ms'] / base:.2f}x" if base else "" for each in columns.values()),
            ],
        ],
    )


def _coverage(document: Document, runs: Sequence[Document]) -> str:
    text = f"Modelled {document['modelled']} of {document['operations']} operations."
    if not (left := document["not_modelled"]):
        return text
    share = max(run["estimated_share"] for run in runs)
    basis = "their shapes" if document["measured"] is None else "their times in the trace"
    return (
        f"{text} {'Up to ' if len(runs) > 1 else ''}{share:.1%} of the total rests on estimates for the "
        f"others, from {basis}: {', '.join(name[:60] for name in left[:8])}{' and more' if left[8:] else ''}."
    )


def _disagreement(document: Document, runs: Sequence[Document]) -> list[str]:
    measured = document["measured"]
    if document["from_measured"]:
        return ["Each time is the measured one, scaled as the models say that it would change."]
    if measured is None or measured["total_ms"] <= 0:
        return []
    return [
        f"{_name(run)} predicts {ratio:.2f}x the measured time. If that is what the trace ran, "
        "add --from-measured to scale each prediction from the measured times."
        for run in runs
        if (run["kernels"], run["device"]["name"]) == ("vendor", measured["device"])
        and abs((ratio := run["total_ms"] / measured["total_ms"]) - 1) > _NOTABLE_ERROR
    ]


def display(document: Document) -> Display:
    runs = document["ranking"] or [document]
    devices = {run["device"]["name"]: run["device"] for run in runs}
    steps = f", {document['steps']} steps" if document["steps"] > 1 else ""
    measured = document["measured"]
    origins = {"measured": "measured", "data sheet": "from a data sheet"}
    sources = [
        *((name, f"{device['card']}, {origins[device['source']]}") for name, device in devices.items()),
        *{run["kernels"]: run["kernels_source"] for run in runs}.items(),
    ]
    return Display(
        document["workload"] + steps + ("" if document["ranking"] else f": {_name(document)}"),
        [_class_table(runs, measured), *document["missing"], table(["model", "source"], sources)],
        {_name(run): {label_of(name): time for name, time in run["classes"].items()} for run in runs}
        | (
            {}
            if measured is None
            else {"measured": {label_of(name): time for name, time in measured["classes"].items()}}
        ),
        [
            Point(
                _name(run) if len(runs) > 1 else label_of(op["class"]),
                op["flops"],
                op["bytes"],
                op["us"],
                f"{op['name']} {op['shapes']}",
            )
            for run in runs
            for op in run["ops"]
            if op["class"]
        ],
        [roof_of(device) for device in devices.values()],
        [*_disagreement(document, runs), _coverage(document, runs)],
    )
