"""The workloads of the `mlp` suite."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ridgeline
from ridgeline import _native
from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._cli.bench.linear import Linear
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.gemm import mlp_attributes
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, Array, describe

_CHECKED_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class Mlp:
    """A two-layer MLP with biases, whose input and output both have `width` columns."""

    rows: int
    width: int
    hidden: int
    dtype: str = "bfloat16"
    activation: Any = None

    @property
    def name(self) -> str:
        return f"{self.rows} x {self.width}>{self.hidden}>{self.width}" + (
            f" {self.activation}" if self.activation else ""
        )

    @property
    def cost(self) -> Cost:
        size = 4 if self.dtype == "float32" else 2
        weights, values = 2 * self.width * self.hidden, self.rows * self.width
        return Cost(2.0 * self.rows * weights, size * (values + weights), size * values)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "x": (self.rows, self.width),
            "w1": (self.hidden, self.width),
            "b1": (self.hidden,),
            "w2": (self.width, self.hidden),
            "b2": (self.width,),
        }

    def operands(self, library: Library) -> Operands:
        return {
            name: library.normal(shape, self.dtype, shape[-1] ** -0.5 if name[0] == "w" else 1)
            for name, shape in self._shapes().items()
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        x, w1, b1, w2, b2 = operands.values()
        calls: dict[str, Call] = {OURS: lambda: ridgeline.mlp(x, w1, b1, w2, b2, activation=self.activation)}
        if library.name != "torch":
            return calls
        torch, linear = library.xp, library.xp.nn.functional.linear
        if self.activation is None:
            return {**calls, "torch": lambda: linear(linear(x, w1, b1), w2, b2)}
        # On a GPU the activation is in cuBLASLt's epilogue, whose GELU is the tanh form.
        use_gelu = self.activation != "relu"
        return {
            **calls,
            "torch": lambda: linear(torch._addmm_activation(b1, x, w1.T, use_gelu=use_gelu), w2, b2),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """Checks every element against float64.

        The hidden layer's rounding errors add up like a random walk.
        """
        w1, b1, w2, b2 = (library.float64(operands[name]) for name in ("w1", "b1", "w2", "b2"))
        first = Linear(self.rows, self.hidden, self.width, self.dtype, self.activation)
        relative = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-19}[self.dtype]
        for start in range(0, self.rows, _CHECKED_AT_ONCE):
            rows = slice(start, start + _CHECKED_AT_ONCE)
            hidden = first.activate(library, library.float64(operands["x"][rows]) @ w1.T + b1)
            expected = hidden @ w2.T + b2
            bound = relative * (abs(expected) + 4 * ((hidden * hidden) @ (w2 * w2).T) ** 0.5)
            if not bool((abs(library.float64(result[rows]) - expected) <= bound).all()):
                return False
        return True

    def kernel(self, device: Device) -> str:
        arrays = [describe(shape, self.dtype, device.kind, device.index) for shape in self._shapes().values()]
        return _native.kernels(
            INDEX_OF["mlp"], (*arrays, None), arrays[0], mlp_attributes(self.activation), state.values
        )[0][0]


@dataclass(frozen=True)
class AddmmLoop:
    """Each step fills new weights and biases, and takes x through them by two calls of `addmm`.

    The first layer averages a row and the second copies that, so each step adds both biases to the mean.
    """

    rows: int
    width: int
    hidden: int
    dtype: str = "bfloat16"
    steps: int = 10

    @property
    def name(self) -> str:
        return f"{self.steps} steps of {Mlp(self.rows, self.width, self.hidden).name}"

    @property
    def cost(self) -> Cost:
        one = Mlp(self.rows, self.width, self.hidden, self.dtype).cost
        return Cost(self.steps * one.flops, self.steps * one.bytes_read, self.steps * one.bytes_written)

    def operands(self, library: Library) -> Operands:
        return {"x": library.normal((1, self.rows, self.width), self.dtype)}

    def _loop(self, x: Array, full: Callable[..., Array], addmm: Callable[..., Array]) -> Array:
        for _ in range(self.steps):
            for k, columns in ((self.width, self.hidden), (self.hidden, self.width)):
                x = addmm(full((columns,), 0.5), x, full((k, columns), 1 / k))
        return x

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        x, torch = operands["x"], library.xp
        stream = contextlib.nullcontext() if device.kind == "cpu" else torch.cuda.stream(torch.cuda.Stream())

        def on_side_stream(*arguments: Any) -> Array:
            library.synchronize()
            with stream:
                result = self._loop(*arguments)
            library.synchronize()
            return result

        return {
            OURS: lambda: on_side_stream(
                x, lambda shape, value: ridgeline.fill(x.new_empty(shape), value), ridgeline.addmm
            ),
            "torch": lambda: on_side_stream(x[0], x.new_full, torch.addmm),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """Every layer may round by half a unit in the last place, and so may its weight."""
        expected = library.float64(operands["x"]).mean(-1)[..., None] + self.steps
        bound = 2 * self.steps * self.steps * (2.0**-20 if self.dtype == "float32" else 2.0**-8)
        return bool((abs(result.float() - expected.float()) <= bound).all())

    def kernel(self, device: Device) -> str:
        return "addmm"
