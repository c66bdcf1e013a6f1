"""The workloads of the `norm` suite."""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ridgeline
from ridgeline._cli.bench.conv import channels_last, is_close
from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array

COMPILED = "torch.compile"

_GROUPS = 32


@functools.cache
def _compiled(torch: Any, function: Any, _workload: object) -> Callable[..., Array]:
    """Compiles a copy of the function for each workload, since Dynamo recompiles one only a few times."""
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    compiled: Callable[..., Array] = torch.compile(copy, dynamic=False, fullgraph=True)
    return compiled


def _peers(
    workload: object, function: Any, library: Library, device: Device, *arrays: Array
) -> dict[str, Call]:
    if library.name != "torch":
        return {}
    arguments = (library.xp.nn.functional, *arrays)
    calls: dict[str, Call] = {"torch": functools.partial(function, *arguments)}
    if device.kind != "cpu":
        calls[COMPILED] = functools.partial(_compiled(library.xp, function, workload), *arguments)
    return calls


def _group_norm(functional: Any, x: Array, weight: Array, bias: Array) -> Array:
    return functional.silu(functional.group_norm(x, _GROUPS, weight, bias))


def _layer_norm(functional: Any, x: Array, weight: Array, bias: Array) -> Array:
    return functional.layer_norm(x, weight.shape, weight, bias)


def _operands(library: Library, shape: tuple[int, ...], dtype: str) -> Operands:
    return {
        "x": library.normal(shape, dtype),
        **{name: library.normal(shape[-1:], dtype) for name in ("weight", "bias")},
    }


def _cost(values: int, dtype: str) -> Cost:
    size = values * (4 if dtype == "float32" else 2)
    return Cost(0, size, size)


def _normalized(x: Array, axes: tuple[int, ...]) -> Array:
    x = x - x.mean(axis=axes, keepdims=True)
    return x / ((x * x).mean(axis=axes, keepdims=True) + 1e-5) ** 0.5


@dataclass(frozen=True)
class GroupNorm:
    """A channels-last group norm with 32 groups, followed by SiLU."""

    images: int
    side: int
    channels: int
    dtype: str = "float16"

    @property
    def name(self) -> str:
        return f"{self.images} x {self.side}x{self.side} x {self.channels}"

    @property
    def cost(self) -> Cost:
        return _cost(self.images * self.side**2 * self.channels, self.dtype)

    def operands(self, library: Library) -> Operands:
        return _operands(library, (self.images, self.side, self.side, self.channels), self.dtype)

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        x, weight, bias = channels_last(operands["x"]), operands["weight"], operands["bias"]
        return {
            OURS: lambda: ridgeline.group_norm(x, _GROUPS, weight, bias, activation="silu"),
            **_peers(self, _group_norm, library, device, x, weight, bias),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        x, weight, bias = map(library.float64, operands.values())
        x = (
            _normalized(x.reshape(self.images, self.side**2, _GROUPS, -1), (1, 3)).reshape(x.shape) * weight
            + bias
        )
        return is_close(library, result, channels_last(x / (1 + library.xp.exp(-x))))

    def kernel(self, device: Device) -> str:
        return "group norm"


@dataclass(frozen=True)
class LayerNorm:
    rows: int
    columns: int
    dtype: str = "float16"

    @property
    def name(self) -> str:
        return f"{self.rows} x {self.columns}"

    @property
    def cost(self) -> Cost:
        return _cost(self.rows * self.columns, self.dtype)

    def operands(self, library: Library) -> Operands:
        return _operands(library, (self.rows, self.columns), self.dtype)

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        x, weight, bias = operands.values()
        return {
            OURS: lambda: ridgeline.layer_norm(x, weight, bias),
            **_peers(self, _layer_norm, library, device, x, weight, bias),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        x, weight, bias = map(library.float64, operands.values())
        return is_close(library, result, _normalized(x, (1,)) * weight + bias)

    def kernel(self, device: Device) -> str:
        return "layer norm"
