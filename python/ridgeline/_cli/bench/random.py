"""The workloads of the `random` suite."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ridgeline
from ridgeline._cli.bench.libraries import Call, Library, jax_on
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._keys import Impl
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array

SEED = 42
_COMPARED = 4096


def _jax_peer(device: Device, impl: Impl, function: Callable[[Any, Array], Array]) -> dict[str, Call]:
    """Returns a peer that runs `function(jax, key)` under `jit`, if JAX can run here."""
    jax = jax_on(device) if impl != "philox" else None
    if jax is None:
        return {}
    key = jax.device_put(jax.random.key(SEED), jax.devices(device.kind)[device.index]).block_until_ready()

    def traced(key: Array) -> Array:
        with jax.threefry_partitionable(impl == "threefry"):
            return function(jax, key)

    compiled = jax.jit(traced)
    # On the CPU, JAX's calls would overlap, so waiting for the last one would not wait for them all.
    return {"jax": lambda: compiled(key).block_until_ready() if device.kind == "cpu" else compiled(key)}


@dataclass(frozen=True)
class Normals:
    """Samples float32 normals."""

    rows: int
    columns: int
    impl: Impl = "threefry"

    @property
    def name(self) -> str:
        return f"{self.rows} x {self.columns}, {self.impl}"

    @property
    def cost(self) -> Cost:
        return Cost(0, 0, 4 * self.rows * self.columns)

    def operands(self, library: Library) -> Operands:
        return {"like": library.empty((1,), "float32")}

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        key, shape, like = ridgeline.random.key(SEED, self.impl), (self.rows, self.columns), operands["like"]
        calls = _jax_peer(device, self.impl, lambda jax, key: jax.random.normal(key, shape))
        if self.impl == "philox" and library.name == "torch":
            calls["torch"] = lambda: library.xp.randn(shape, device=like.device)
        return {OURS: lambda: ridgeline.random.normal(key, shape, like=like), **calls}

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """Checks the first two moments, and the last values against the same slice sampled on the CPU."""
        count = self.rows * self.columns
        compared = min(count, _COMPARED)
        key = ridgeline.random.key(SEED, self.impl)
        last = ridgeline.random.normal(key, compared, start=count - compared, total=count)
        values = library.float64(result).reshape(-1)
        return bool(
            values[-compared:].tolist() == last.tolist()
            and abs(values.mean()) < 6 / math.sqrt(count)
            and abs((values * values).mean() - 1) < 6 * math.sqrt(2 / count)
        )

    def kernel(self, device: Device) -> str:
        return "random"


@dataclass(frozen=True)
class NormalSum(Normals):
    """Sums normals with `normal_sum`, or if `stored` with `normal` followed by `sum`."""

    stored: bool = False

    @property
    def name(self) -> str:
        return f"sum of {super().name}" + (", stored" if self.stored else "")

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        key, shape, like = ridgeline.random.key(SEED, self.impl), (self.rows, self.columns), operands["like"]

        def ours() -> Array:
            if self.stored:
                return ridgeline.sum(ridgeline.random.normal(key, shape, like=like))
            return ridgeline.random.normal_sum(key, shape, like=like)

        return {
            OURS: ours,
            **_jax_peer(device, self.impl, lambda jax, key: jax.random.normal(key, shape).sum()),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        key = ridgeline.random.key(SEED, self.impl)
        expected = ridgeline.random.normal(key, (self.rows, self.columns)).sum(dtype="float64")
        return bool(
            abs(float(result) - expected) <= 2.0**-22 * (math.sqrt(self.rows * self.columns) + abs(expected))
        )


@dataclass(frozen=True)
class Sum:
    rows: int
    columns: int
    axis: int | None
    dtype: str = "float32"

    @property
    def name(self) -> str:
        axis = "" if self.axis is None else f", axis {self.axis}"
        return f"{self.rows} x {self.columns}, {self.dtype}{axis}"

    @property
    def cost(self) -> Cost:
        return Cost(0, self.rows * self.columns * (4 if self.dtype == "float32" else 2), 0)

    def operands(self, library: Library) -> Operands:
        return {"x": library.normal((self.rows, self.columns), self.dtype)}

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        x, axes = operands["x"], () if self.axis is None else (self.axis,)
        return {OURS: lambda: ridgeline.sum(x, self.axis), library.name: lambda: x.sum(*axes)}

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        expected = library.float64(operands["x"]).sum(*(() if self.axis is None else (self.axis,)))
        relative = 2.0**-23 if self.dtype == "float32" else 2.0**-8
        return bool((abs(library.float64(result) - expected) <= relative * abs(expected) + 1e-6).all())

    def kernel(self, device: Device) -> str:
        return "sum"
