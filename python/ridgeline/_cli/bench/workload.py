"""What a benchmark case is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array

OURS = "ridgeline"

Operands = Mapping[str, Array]


@dataclass(frozen=True)
class Cost:
    flops: float
    bytes_read: int
    bytes_written: int
    fp8: bool = False  # Whether the arithmetic can be done in FP8.
    exponentials: float = 0


class Workload(Protocol):
    """A frozen dataclass, whose fields go into the results."""

    @property
    def name(self) -> str: ...
    @property
    def cost(self) -> Cost: ...

    def operands(self, library: Library) -> Operands: ...

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        """Returns the calls to time: OURS, which returns its result, and every peer that can run here."""

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool: ...

    def kernel(self, device: Device) -> str: ...


@dataclass(frozen=True)
class Case:
    group: str
    workload: Workload
    # "eager" times host and device together, with no CUDA graph. "first" does so for the first call alone.
    # With "step", the call times the steps of its own loop.
    measure: Literal["device", "host", "eager", "first", "step"] = "device"
    repeats: int = 1  # The eager calls before each synchronisation, whose cost would outweigh one short call.
    against: str | None = None  # The contender that the ratio is taken to; by default the fastest peer.
    quick: bool = False  # Whether the case is also part of the run with no arguments.
    needs_torch: bool = False  # For its arrays.
    needs: tuple[str, ...] = ()  # The packages without which the case is left out.
    # It is asked only once the case is chosen, so it may import a framework.
    runs_on: Callable[[Device], bool] = lambda device: True
