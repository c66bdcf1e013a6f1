"""The least time that a workload could take on a device."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ridgeline._cli.bench.fill import Fill
from ridgeline._cli.bench.linear import Linear
from ridgeline._cli.bench.workload import Cost, Workload
from ridgeline._cli.tools import profiles
from ridgeline._ops.devices import Device


@dataclass(frozen=True)
class Ceilings:
    launch_us: float
    flops_per_second: float
    fp8_flops_per_second: float
    read_bytes_per_second: float
    write_bytes_per_second: float
    source: str
    exponentials_per_second: float | None = None

    def floor_us(self, cost: Cost) -> float:
        memory = (
            cost.bytes_read / self.read_bytes_per_second + cost.bytes_written / self.write_bytes_per_second
        )
        rate = self.fp8_flops_per_second if cost.fp8 else self.flops_per_second
        softmax = cost.exponentials / (self.exponentials_per_second or math.inf)
        return self.launch_us + 1e6 * max(cost.flops / rate, memory, softmax)


def _recorded(name: str, write_bytes_per_second: float) -> tuple[str, Ceilings]:
    """Returns a card's ceilings: the best that cuBLAS and a streaming kernel have reached on random data."""
    profile = profiles.shipped(name)
    return profile.card, Ceilings(
        profile.launch_us,
        profile.flops_per_second,
        profile.fp8_flops_per_second,
        profile.bytes_per_second,
        write_bytes_per_second,
        "recorded for this card",
        exponentials_per_second=3.9e12,  # The special-function units' peak.
    )


_KNOWN = dict([_recorded("h100", 3.30e12), _recorded("h200", 4.67e12)])

# These ceilings size the first measurements of an unknown device.
OPTIMISTIC = Ceilings(1.5, 1e15, 2e15, 5e12, 5e12, "assumed")


def ceilings_of(device: Device, best_microseconds: Callable[[Workload], float]) -> Ceilings:
    known = _KNOWN.get(device.name) if device.kind == "cuda" else None
    return known or measured_ceilings(device, best_microseconds)


def gemm_side(device: Device) -> int:
    """That of a GEMM which is large enough for the device's full rate."""
    return 256 if device.is_software else 4096


def measured_ceilings(device: Device, best_microseconds: Callable[[Workload], float]) -> Ceilings:
    """Measures the best contender's rate on a large GEMM, a long read and a long write."""
    on_cpu = device.kind == "cpu"
    side, dtype = gemm_side(device), "float16" if device.kind == "webgpu" else "bfloat16"
    gemm = Linear(1536, 1536, 1536, "float32") if on_cpu else Linear(side, side, side, dtype)
    read = Linear(1, 8192, 4096, "float32") if on_cpu else Linear(1, 8 * side, side, dtype)
    write = Fill(1 << 20 if device.is_software else 256 << 20)
    flops_per_second = gemm.cost.flops / best_microseconds(gemm) * 1e6
    return Ceilings(
        launch_us=0.0 if on_cpu else OPTIMISTIC.launch_us,
        flops_per_second=flops_per_second,
        fp8_flops_per_second=flops_per_second * (2 if device.kind == "cuda" else 1),
        read_bytes_per_second=read.cost.bytes_read / best_microseconds(read) * 1e6,
        write_bytes_per_second=write.cost.bytes_written / best_microseconds(write) * 1e6,
        source="measured in this run",
    )
