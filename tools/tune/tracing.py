"""Profiles a step, and says how long it kept the GPU busy."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def exported(profiler: Any) -> dict[str, Any]:
    """Leaves out the fields that name the machine."""
    with tempfile.NamedTemporaryFile() as file:
        profiler.export_chrome_trace(file.name)
        trace = json.loads(Path(file.name).read_text())
    return {
        name: trace[name] for name in ("schemaVersion", "deviceProperties", "traceEvents") if name in trace
    }


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def trace_of(step: Callable[[], object]) -> dict[str, Any]:
    with torch.profiler.profile(record_shapes=True) as profiler:
        step()
        synchronize()
    return exported(profiler)


def busy_ms(trace: dict[str, Any]) -> float:
    """Our kernels start before the previous one has ended, and the overlapping time must count only once."""
    total = covered = 0.0
    kinds = ("kernel", "gpu_memcpy", "gpu_memset")
    for begin, length in sorted((e["ts"], e["dur"]) for e in trace["traceEvents"] if e.get("cat") in kinds):
        total += max(0.0, begin + length - max(begin, covered))
        covered = max(covered, begin + length)
    return round(total / 1e3, 4)
