"""The `frameworks` suite: programs in JAX's and MLX's own arrays, beside the same without ridgeline."""

import importlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import ridgeline
from ridgeline._cli.bench.libraries import Call, Library, NumpyLibrary, installed, jax_on
from ridgeline._cli.bench.mlp import Mlp
from ridgeline._cli.bench.random import SEED, NormalSum
from ridgeline._cli.bench.workload import OURS, Case, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array


def _in_jax(device: Device, array: Any) -> Array:
    jax = jax_on(device)
    return jax.device_put(array, jax.devices(device.kind)[device.index]).block_until_ready()


@dataclass(frozen=True)
class JaxDrawAndSum(NormalSum):
    """An eager program that changes only `jax.random.normal`, and waits for its number."""

    @property
    def name(self) -> str:
        return f"float(jnp.sum(normal)) of {self.rows} x {self.columns}"

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        jax, shape = jax_on(device), (self.rows, self.columns)
        key = _in_jax(device, jax.random.key(SEED))
        return {
            OURS: lambda: float(jax.numpy.sum(ridgeline.random.normal(key, shape))),
            "jax": lambda: float(jax.numpy.sum(jax.random.normal(key, shape))),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """JAX sums in float32, with an error that grows as the square root of the count."""
        expected = ridgeline.random.normal(ridgeline.random.key(SEED), (self.rows, self.columns))
        return bool(abs(result - expected.sum(dtype="float64")) <= 2.0**-14 * math.sqrt(expected.size))


@dataclass(frozen=True)
class JaxMatmul:
    side: int

    @property
    def name(self) -> str:
        return f"jnp.matmul of {self.side}x{self.side}x{self.side}"

    @property
    def cost(self) -> Cost:
        return Cost(2.0 * self.side**3, 4 * self.side**2, 2 * self.side**2)

    def operands(self, library: Library) -> Operands:
        return {"x": NumpyLibrary(SEED).normal((self.side, self.side), "bfloat16")}

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        matmul, x = jax_on(device).numpy.matmul, _in_jax(device, operands["x"])
        return {OURS: lambda: ridgeline.matmul(x, x), "jax": lambda: matmul(x, x)}

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        x = operands["x"].astype(np.float64)
        return bool((abs(np.asarray(result, np.float64) - x @ x) <= 2.0**-8 * (abs(x) @ abs(x))).all())

    def kernel(self, device: Device) -> str:
        return "matmul"


@dataclass(frozen=True)
class MlxMlp(Mlp):
    """Both sides run under `mx.compile`, and each call evaluates its result."""

    @property
    def name(self) -> str:
        return f"{super().name} in MLX"

    def operands(self, library: Library) -> Operands:
        return super().operands(NumpyLibrary(SEED))

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        mx = importlib.import_module("mlx.core")
        mx.set_default_device(mx.cpu if device.kind == "cpu" else mx.Device(mx.gpu, device.index))
        arrays = [
            mx.array(each.astype(np.float32)).astype(getattr(mx, self.dtype)) for each in operands.values()
        ]

        def evaluated(function: Any) -> Call:
            compiled = mx.compile(function)

            def call() -> Array:
                mx.eval(result := compiled(*arrays))
                return result

            return call

        return {
            OURS: evaluated(ridgeline.mlp),
            "mlx": evaluated(lambda x, w1, b1, w2, b2: mx.addmm(b2, mx.addmm(b1, x, w1.T), w2.T)),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        in_float32 = result.astype(importlib.import_module("mlx.core").float32)
        return super().is_right(NumpyLibrary(SEED), operands, np.array(in_float32))


def _jax_runs_on(device: Device) -> bool:
    return jax_on(device) is not None


def _mlx_runs_on(device: Device) -> bool:
    mx = installed("mlx.core")
    return mx is not None and (device.kind == "cpu" or mx.cuda.is_available())


def frameworks_cases(device: Device, seed: int) -> list[Case]:
    rows, dtype = (1 << 12, "float32") if device.kind == "cpu" else (1 << 20, "bfloat16")
    return [
        Case("jax", JaxDrawAndSum(50_000, 252), "eager", repeats=100, runs_on=_jax_runs_on),
        Case("jax", JaxMatmul(8), "host", runs_on=_jax_runs_on),
        Case("mlx", MlxMlp(rows, 256, 768, dtype), "eager", needs=("ridgeline_mlx",), runs_on=_mlx_runs_on),
    ]
