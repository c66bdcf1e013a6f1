"""Runs cases and gathers the results document, whose format docs/bench.md describes."""

import contextlib
import importlib.util
import platform
import secrets
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ridgeline import __version__, to_numpy
from ridgeline._cli.bench import floor, timing
from ridgeline._cli.bench.libraries import Library, NumpyLibrary, library_for
from ridgeline._cli.bench.linear import Linear
from ridgeline._cli.bench.suites import REQUIREMENTS, SUITES
from ridgeline._cli.bench.workload import OURS, Case, Operands, Workload
from ridgeline._ops.devices import Device, devices, find_device
from ridgeline._ops.schema import Array

FORMAT_VERSION = 1

_PACKAGES = (
    "torch",
    "numpy",
    "nvidia-cublas",
    "nvidia-cublas-cu12",
    "nvidia-cudnn-cu13",
    "nvidia-cudnn-cu12",
    "cupy-cuda13x",
    "cupy-cuda12x",
    "deep_gemm",
    "diffusers",
    "transformers",
    "jax",
    "mlx",
    "wgpu",
    "wgpudawn",
    "onnxruntime",
)


def _choose_device(label: str | None, seed: int) -> tuple[Device, Library]:
    for device in devices() if label is None else [find_device(label)]:
        library = None if device.unusable_because else library_for(device.kind, device.index, seed)
        if library is not None:
            return device, library
        reason = device.unusable_because or "benchmarking a GPU needs PyTorch or CuPy for its arrays"
        if label is not None:
            raise ValueError(f"cannot use {device.label}: {reason}")
        print(f"ridgeline bench: skipping {device.label}: {reason}", file=sys.stderr)
    raise ValueError("no usable device")


def _versions() -> dict[str, str]:
    versions = {"ridgeline": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _is_right(workload: Workload, library: Library, operands: Operands, result: Array) -> bool:
    if library.name != "webgpu":
        return workload.is_right(library, operands, result)
    on_host = {name: None if array is None else to_numpy(array) for name, array in operands.items()}
    return workload.is_right(NumpyLibrary(0), on_host, to_numpy(result))


def _measure(case: Case, device: Device, library: Library, ceilings: floor.Ceilings) -> timing.Samples | None:
    """Returns each contender's timing samples, or None if ridgeline's result is wrong."""
    workload = case.workload
    first = None
    if case.measure == "first":
        # The correctness check would warm the call up, so this comes first, on operands of its own.
        first = timing.first_call_microseconds(
            library, workload.contenders(library, device, workload.operands(library))
        )
    operands = workload.operands(library)
    calls = workload.contenders(library, device, operands)
    if not _is_right(workload, library, operands, calls[OURS]()):
        return None
    if first is not None:
        return first
    if case.measure == "eager":
        return timing.eager_microseconds(library, calls, case.repeats)
    if case.measure == "step":
        return timing.step_microseconds(calls)
    if case.measure == "host":
        return timing.host_microseconds(library, calls)
    if device.kind == "cpu":
        return timing.cpu_microseconds(calls)
    if device.kind == "webgpu":
        return timing.queued_microseconds(library, calls)
    more = range(timing.operand_sets(device, workload.cost) - 1)
    sets = [calls, *(workload.contenders(library, device, workload.operands(library)) for _ in more)]
    return timing.gpu_microseconds(library, sets, ceilings.floor_us(workload.cost) / 1e6)


def _best_microseconds(device: Device, library: Library, workload: Workload) -> float:
    samples = _measure(Case("", workload), device, library, floor.OPTIMISTIC)
    if samples is None:
        raise RuntimeError(f"ridgeline gave a wrong result for {workload.name}")
    return min(map(min, samples.values()))


def probe(device_label: str | None) -> tuple[Device, floor.Ceilings, float]:
    """Measures the ceilings, even of a known card. Also returns the FLOP/s in fp32 without TF32."""
    device, library = _choose_device(device_label, 0)
    ceilings = floor.measured_ceilings(device, partial(_best_microseconds, device, library))
    if device.kind == "cpu":
        return device, ceilings, ceilings.flops_per_second
    side = floor.gemm_side(device)
    gemm = Linear(side, side, side, "float32")
    return device, ceilings, 1e6 * gemm.cost.flops / _best_microseconds(device, library, gemm)


def _run_case(
    suite: str, case: Case, device: Device, library: Library, ceilings: floor.Ceilings
) -> dict[str, Any]:
    workload: Any = case.workload
    samples = _measure(case, device, library, ceilings)
    medians = {name: statistics.median(times) for name, times in (samples or {}).items()}
    peers = {name: time for name, time in medians.items() if name != OURS and case.against in (None, name)}
    against = min(peers, key=peers.__getitem__) if peers else None
    return {
        "suite": suite,
        "group": case.group,
        "name": workload.name,
        "operation": type(workload).__name__.lower(),
        "parameters": asdict(workload),
        "measure": case.measure,
        "kernel": workload.kernel(device),
        "correct": samples is not None,
        "samples_us": samples or {},
        "median_us": medians,
        "against": against,
        "ratio": peers[against] / medians[OURS] if against else None,
        "flops": workload.cost.flops,
        "bytes": workload.cost.bytes_read + workload.cost.bytes_written,
        "floor_us": ceilings.floor_us(workload.cost) if case.measure in ("device", "step") else None,
    }


def _missing_for(suite: str) -> list[str]:
    return [package for package in REQUIREMENTS.get(suite, ()) if importlib.util.find_spec(package) is None]


def _select(
    suites: Sequence[str], device: Device, library: Library, match: str, seed: int
) -> list[tuple[str, Case]]:
    cases = [
        (suite, case)
        for suite in dict.fromkeys(suites or SUITES)
        if not _missing_for(suite) and (suite == "webgpu") == (device.kind == "webgpu")
        for case in SUITES[suite](device, seed)
        if (suites or match or case.quick) and (match in case.group or match in case.workload.name)
        if library.name == "torch" or not case.needs_torch
        if all(map(importlib.util.find_spec, case.needs)) and case.runs_on(device)
    ]
    if not cases:
        raise ValueError(f"no case on {device.label} matches '{match}'")
    return cases


def run(suites: Sequence[str], device_label: str | None, match: str, seed: int | None) -> dict[str, Any]:
    for suite in suites:
        if suite not in SUITES:
            raise ValueError(f"there is no suite '{suite}'; choose from {', '.join(SUITES)}")
        if missing := _missing_for(suite):
            raise ValueError(f"the suite '{suite}' needs packages: pip install {' '.join(missing)}")
    if seed is None:
        seed = secrets.randbelow(1 << 31)
    elif not 0 <= seed < 1 << 63:
        raise ValueError(f"the seed is {seed}, but must be from 0 to 2^63 - 1")
    device, library = _choose_device(device_label or ("webgpu" if "webgpu" in suites else None), seed)
    if any((suite == "webgpu") != (device.kind == "webgpu") for suite in suites):
        raise ValueError("the suite 'webgpu' runs only on the device webgpu, where no other suite does")
    cases = _select(suites, device, library, match, seed)

    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    results = []
    # The progress bar is refreshed only between cases, since a refresh thread would disturb host times.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("finding the device's ceilings", total=len(cases))
        bar.refresh()
        ceilings = floor.ceilings_of(device, partial(_best_microseconds, device, library))
        for done, (suite, case) in enumerate(cases):
            bar.update(task, completed=done, description=f"{suite} {case.workload.name}", refresh=True)
            results.append(_run_case(suite, case, device, library, ceilings))
    return {
        "format": "ridgeline-bench",
        "format_version": FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": seed,
        "device": asdict(device),
        "arrays": library.name,
        "versions": _versions(),
        "ceilings": asdict(ceilings),
        "cases": results,
    }
