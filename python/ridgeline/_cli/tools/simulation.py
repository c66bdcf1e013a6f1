"""`ridgeline simulate`."""

from collections.abc import Sequence
from typing import Any

import msgspec

from ridgeline import _native
from ridgeline._cli.tools import profiles
from ridgeline._cli.tools.display import Display, Point, Roof, duration, label_of, table
from ridgeline._cli.tools.operators import UNKNOWN, Operation
from ridgeline._cli.tools.profiles import CLASSES, Profile
from ridgeline._cli.tools.workloads import Workload

FORMAT_VERSION = 1

_ANYWHERE = {
    "theoretical": "FLOPs over the peak",
    "theoretical-winograd": "FLOPs over the peak, a ninth of them for 3x3 convolutions",
    "roofline": "a launch, and the longer of the arithmetic and the memory's time",
}
_LEAST_HOPPER_SMS = 16

Document = dict[str, Any]


def kernels_on(profile: Profile) -> dict[str, str]:
    """Maps each set of kernels that the device can simulate to the source of its times.

    The last is the default.
    """
    kernels = dict(_ANYWHERE)
    if profile.architecture == "sm_90" and profile.processors >= _LEAST_HOPPER_SMS:
        kernels["ridgeline"] = "its own cost models, fused as by its torch.compile back end"
    if profile.architecture.startswith("sm_"):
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


def _run(workload: Workload, steps: int, device: str, profile: Profile, kernels: str) -> Document:
    classes = dict.fromkeys(CLASSES, 0.0)
    ops = []
    for operation, estimate in zip(
        workload.operations, estimates(workload.operations, profile, kernels), strict=True
    ):
        index, microseconds, softmax, flops, moved = estimate
        classes[CLASSES[index]] += (microseconds - softmax) * steps / 1e3
        classes["softmax"] += softmax * steps / 1e3
        work_class = None if operation.work is UNKNOWN else CLASSES[index]
        ops.append(
            {"name": operation.name, "shapes": operation.shapes, "class": work_class, "us": microseconds}
            | {"flops": flops, "bytes": moved}
        )
    return {
        "device": describe_device(device, profile),
        "kernels": kernels,
        "kernels_source": kernels_on(profile)[kernels],
        "total_ms": sum(classes.values()),
        "classes": classes,
        "ops": ops,
    }


def simulate(workload: Workload, devices: Sequence[str], kernels: Sequence[str], steps: int) -> Document:
    if type(steps) is not int or not 0 < steps <= 10**9:
        raise ValueError(f"steps is {steps}, but must be a whole number from 1 to 10^9")
    found = {device: profiles.find(device) for device in devices}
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
                runs.append(_run(workload, steps, device, profile, name))
            else:
                missing.append(f"There are no kernels '{name}' on {device}.")
    unknown = [operation.name for operation in workload.operations if operation.work is UNKNOWN]
    return {
        "format": "ridgeline-simulation",
        "format_version": FORMAT_VERSION,
        "workload": workload.name,
        "steps": steps,
        "operations": len(workload.operations),
        "modelled": len(workload.operations) - len(unknown),
        "not_modelled": list(dict.fromkeys(unknown)),
        "missing": missing,
        **runs[0],
        "ranking": sorted(runs, key=lambda run: run["total_ms"]) if len(runs) > 1 else [],
    }


def _name(run: Document) -> str:
    return f"{run['kernels']} on {run['device']['name']}"


def _class_table(runs: Sequence[Document]) -> Any:
    ranked = sorted(CLASSES, key=lambda name: -runs[0]["classes"][name])
    shown = [name for name in ranked if any(run["classes"][name] > 0 for run in runs)]
    if len(runs) == 1:
        times, total = runs[0]["classes"], runs[0]["total_ms"]
        rows = [(f"{times[name] / total:.1%}", duration(times[name]), label_of(name)) for name in shown]
        return table([">share", ">latency", "operation class"], [*rows, ("", duration(total), "total")])
    fastest = runs[0]["total_ms"]
    return table(
        ["operation class", *(f">{_name(run)}" for run in runs)],
        [
            *([label_of(name), *(duration(run["classes"][name]) for run in runs)] for name in shown),
            ["total", *(duration(run["total_ms"]) for run in runs)],
            [
                "against the fastest",
                *(f"{run['total_ms'] / fastest:.2f}x" if fastest else "" for run in runs),
            ],
        ],
    )


def display(document: Document) -> Display:
    runs = document["ranking"] or [document]
    devices = {run["device"]["name"]: run["device"] for run in runs}
    steps = f", {document['steps']} steps" if document["steps"] > 1 else ""
    modelled = f"Modelled {document['modelled']} of {document['operations']} operations."
    if left := document["not_modelled"]:
        modelled += f" These count as no time: {', '.join(name[:60] for name in left[:8])}" + (
            " and more." if left[8:] else "."
        )
    origins = {"measured": "measured", "data sheet": "from a data sheet"}
    sources = [
        *((name, f"{device['card']}, {origins[device['source']]}") for name, device in devices.items()),
        *{run["kernels"]: run["kernels_source"] for run in runs}.items(),
    ]
    return Display(
        document["workload"] + steps + ("" if document["ranking"] else f": {_name(document)}"),
        [_class_table(runs), modelled, *document["missing"], table(["model", "source"], sources)],
        {_name(run): {label_of(name): time for name, time in run["classes"].items()} for run in runs},
        [
            Point(_name(run) if len(runs) > 1 else label_of(op["class"]), op["flops"], op["bytes"], op["us"])
            for run in runs
            for op in run["ops"]
            if op["class"]
        ],
        [roof_of(device) for device in devices.values()],
    )
