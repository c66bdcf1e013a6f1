"""The `fill` workload and its peers."""

from dataclasses import dataclass

import ridgeline
from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array

_VALUE = 1.5


@dataclass(frozen=True)
class Fill:
    """Fills a float32 array."""

    bytes: int

    @property
    def name(self) -> str:
        return f"fill {self.bytes >> 20} MiB" if self.bytes >= 1 << 20 else f"fill {self.bytes >> 10} KiB"

    @property
    def cost(self) -> Cost:
        return Cost(flops=0, bytes_read=0, bytes_written=self.bytes)

    def operands(self, library: Library) -> Operands:
        return {"out": library.normal((self.bytes // 4,), "float32")}

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        out = operands["out"]
        if library.name == "webgpu":
            return {OURS: lambda: ridgeline.fill(out, _VALUE)}
        peer = out.fill_ if library.name == "torch" else out.fill
        return {OURS: lambda: ridgeline.fill(out, _VALUE), library.name: lambda: peer(_VALUE)}

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        return bool((result == _VALUE).all())

    def kernel(self, device: Device) -> str:
        return "fill"
