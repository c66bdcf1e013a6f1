"""`ridgeline info`: the devices, and the kernel that a shape would get on each."""

from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table

from ridgeline import _native
from ridgeline._ops.devices import Device, devices
from ridgeline._ops.gemm import linear_attributes
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, describe

_CANDIDATES_SHOWN = 5


def linear_kernels(
    device: Device, shape: tuple[int, int, int], dtype: str, activation: str | None
) -> list[tuple[str, float]]:
    """Lists the kernels that can run `linear` on dense arrays under the current options, best first."""
    m, n, k = shape
    place = (dtype, device.kind, device.index)
    inputs = (describe((m, k), *place), describe((n, k), *place), describe((n,), *place), None, None)
    attributes = linear_attributes(activation, "first", None)
    ((result_shape, *_),) = _native.check(INDEX_OF["linear"], inputs, None, attributes)
    return list(
        _native.kernels(INDEX_OF["linear"], inputs, describe(result_shape, *place), attributes, state.values)
    )


def gather(shape: tuple[int, int, int] | None, dtype: str, activation: str | None) -> dict[str, Any]:
    report: dict[str, Any] = {
        "version": _native.version(),
        "gpu_kernels": _native.built_with_cuda(),
        "devices": [],
    }
    if shape is not None:
        report["linear"] = dict(zip("mnk", shape, strict=True)) | {"dtype": dtype, "activation": activation}
    # A machine with no WebGPU library lists no such device, and one whose library finds no adapter says why.
    webgpu = [device for device in devices("webgpu") if "no WebGPU library" not in device.unusable_because]
    for device in sorted([*devices(), *webgpu], key=lambda each: each.kind == "cpu"):
        entry = {"device": device.label} | asdict(device)
        if shape is not None and not device.unusable_because:
            kernels = linear_kernels(device, shape, dtype, activation)[:_CANDIDATES_SHOWN]
            entry["kernels"] = [{"name": name, "predicted_us": time or None} for name, time in kernels]
        report["devices"].append(entry)
    return report


def show(report: dict[str, Any], console: Console) -> None:
    build = "with CUDA kernels" if report["gpu_kernels"] else "without CUDA kernels"
    console.print(f"ridgeline {report['version']}, built {build}")
    table = Table("device", "name", "architecture", "processors", "cache", box=None)
    for device in report["devices"]:
        processors = f"{device['processors']} {'threads' if device['kind'] == 'cpu' else 'SMs'}"
        name = (
            f"{device['name']} ({device['unusable_because']})"
            if device["unusable_because"]
            else device["name"]
        )
        architecture = device["architecture"] + (f", {device['path']} path" if device["path"] else "")
        # WebGPU reports neither.
        sizes = () if device["kind"] == "webgpu" else (processors, f"{device['cache_bytes'] >> 20} MiB")
        table.add_row(device["device"], name, architecture, *sizes)
    console.print(table)
    if "linear" not in report:
        return

    linear = report["linear"]
    console.print(
        f"\nlinear {linear['m']}x{linear['n']}x{linear['k']} {linear['dtype']} {linear['activation'] or ''}"
    )
    table = Table("device", "", "kernel", "predicted us", box=None)
    for device in report["devices"]:
        for rank, kernel in enumerate(device.get("kernels", [])):
            predicted = f"{kernel['predicted_us']:.1f}" if kernel["predicted_us"] else ""
            table.add_row(
                *((device["device"], "chosen") if rank == 0 else ("", "")), kernel["name"], predicted
            )
    console.print(table)
