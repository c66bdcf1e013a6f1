"""The `linear` workload and its peers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import ridgeline
from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._cli.info import linear_kernels
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array

PLAIN = "plain"  # The contender that is ridgeline's own GEMM, with only the bias in its epilogue.

_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
_ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24}
_CHECKED_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class Linear:
    """x is m x k and the weight is n x k, so a gated activation's result has n / 2 columns."""

    m: int
    n: int
    k: int
    dtype: str = "bfloat16"
    activation: Any = None
    residual: bool = False
    out: bool = False

    @property
    def name(self) -> str:
        extras = [self.activation, "residual" if self.residual else None, "out=" if self.out else None]
        return " ".join([f"{self.m}x{self.n}x{self.k}", *filter(None, extras)])

    @property
    def _columns(self) -> int:
        return self.n // 2 if self.activation in ("swiglu", "geglu") else self.n

    @property
    def cost(self) -> Cost:
        result = self.m * self._columns
        read = (self.m + self.n) * self.k + self.n + (result if self.residual else 0)
        return Cost(2.0 * self.m * self.n * self.k, read * _BYTES[self.dtype], result * _BYTES[self.dtype])

    def operands(self, library: Library) -> Operands:
        result = (self.m, self._columns)
        return {
            "x": library.normal((self.m, self.k), self.dtype),
            "weight": library.normal((self.n, self.k), self.dtype, self.k**-0.5),
            "bias": library.normal((self.n,), self.dtype),
            "residual": library.normal(result, self.dtype) if self.residual else None,
            "out": library.empty(result, self.dtype) if self.out else None,
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        x, weight, bias, residual, out = operands.values()
        activation = self.activation
        calls: dict[str, Call] = {
            OURS: lambda: ridgeline.linear(x, weight, bias, activation=activation, residual=residual, out=out)
        }
        if activation or self.residual:
            calls[PLAIN] = lambda: ridgeline.linear(x, weight, bias)
        if library.name == "torch":
            calls["torch"] = self._torch(library.xp, operands)
        if device.kind == "cpu" and self.dtype == "float32" and not activation:
            calls["numpy"] = self._numpy(operands)
        return calls

    def _torch(self, torch: Any, operands: Operands) -> Call:
        """On a GPU this is cuBLASLt with the bias in its epilogue.

        Anything further takes a separate kernel.
        """
        x, weight, bias, residual, out = operands.values()
        functional = torch.nn.functional
        if not self.activation and not self.residual:
            transposed = weight.T
            if self.out:
                return lambda: torch.addmm(bias, x, transposed, out=out)
            return lambda: functional.linear(x, weight, bias)
        activate = {
            None: lambda y: y,
            "relu": functional.relu,
            "gelu": functional.gelu,
            "gelu_tanh": lambda y: functional.gelu(y, approximate="tanh"),
            "silu": functional.silu,
            "swiglu": lambda y: functional.silu(y[:, : self._columns]) * y[:, self._columns :],
            "geglu": lambda y: functional.gelu(y[:, : self._columns]) * y[:, self._columns :],
        }[self.activation]
        if self.residual:
            return lambda: activate(functional.linear(x, weight, bias)).add_(residual)
        return lambda: activate(functional.linear(x, weight, bias))

    def _numpy(self, operands: Operands) -> Call:
        x, weight, bias, residual, out = (
            None if array is None else np.asarray(array) for array in operands.values()
        )

        def call() -> Array:
            result = np.matmul(x, weight.T, out=out)  # type: ignore[arg-type, union-attr]
            result += bias
            if residual is not None:
                result += residual
            return result

        return call

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """Checks every element against float64, allowing one rounding and fp32 accumulation. A NaN fails."""
        weight, bias = library.float64(operands["weight"]), library.float64(operands["bias"])
        step = max(1, _CHECKED_AT_ONCE // max(self.n, self.k))
        for first in range(0, self.m, step):
            rows = slice(first, first + step)
            x = library.float64(operands["x"][rows])
            # By the Cauchy-Schwarz inequality this bounds sum |x||w|, without a second matmul.
            reach = math.sqrt(float((x * x).sum(1).max()) * float((weight * weight).sum(1).max()))
            pre_activation = x @ weight.T + bias
            expected = self.activate(library, pre_activation)
            if self.residual:
                expected = expected + library.float64(operands["residual"][rows])
            slope = 1.2 if self._columns == self.n else 2.4 * float(abs(pre_activation).max())
            bound = _ROUNDING[self.dtype] * abs(expected) + slope * 2.0**-19 * (reach + 4)
            if not bool((abs(library.float64(result[rows]) - expected) <= bound).all()):
                return False
        return True

    def activate(self, library: Library, pre_activation: Array) -> Array:
        if self.activation is None:
            return pre_activation
        value, up = (
            (pre_activation, 1)
            if self._columns == self.n
            else (pre_activation[:, : self._columns], pre_activation[:, self._columns :])
        )
        if self.activation == "relu":
            return value * (value > 0)
        if self.activation in ("silu", "swiglu"):
            return value / (1 + library.xp.exp(-value)) * up
        if self.activation == "gelu_tanh":
            return value * (1 + library.xp.tanh(math.sqrt(2 / math.pi) * (value + 0.044715 * value**3))) / 2
        return value * (1 + library.erf(value / math.sqrt(2))) / 2 * up

    def kernel(self, device: Device) -> str:
        return linear_kernels(device, (self.m, self.n, self.k), self.dtype, self.activation)[0][0]
