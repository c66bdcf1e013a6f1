"""Workloads that give the same arguments to DeepGEMM and to `ridgeline.compat.deep_gemm`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ridgeline
from ridgeline._cli.bench.deep_gemm_peer import DEEP_GEMM, installed_deep_gemm
from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._cli.bench.quantized import (
    QuantizedProduct,
    Storage,
    is_matmul_right,
    random_input,
    random_weight,
)
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array

SKIP_HEAD_MID = "fp8_gemm_nt_skip_head_mid"

_HEAD_SPLITS = (128, 64, 128)


def _ours() -> Any:
    """The module is imported late, since it needs PyTorch."""
    return importlib.import_module("ridgeline.compat.deep_gemm")


def _for_each_module(library: Library, device: Device, call_with: Callable[[Any], Call]) -> dict[str, Call]:
    modules = {OURS: _ours(), DEEP_GEMM: installed_deep_gemm(library, device)}
    return {name: call_with(module) for name, module in modules.items() if module is not None}


def _argument(operand: Array, transposed: bool, prepare_scales: bool = True) -> Any:
    """Returns an operand as DeepGEMM takes it.

    K stays contiguous in every layout, since on Hopper DeepGEMM refuses any other FP8 operand.
    """
    if not isinstance(operand, ridgeline.Quantized):
        return operand.T if transposed else operand
    data, scales = operand.data, operand.scales
    if prepare_scales and operand.block[0] == 1:
        scales = _ours().get_mn_major_tma_aligned_tensor(scales)
    return (data.T, scales.T) if transposed else (data, scales)


def _invariant_kernel(device: Device, gemm: QuantizedProduct) -> str:
    with ridgeline.options(batch_invariant=True):
        return gemm.kernel(device)


@dataclass(frozen=True)
class DeepGemmCall:
    """One dense GEMM.

    `accumulate` selects DeepGEMM's other FP8 kernel, which has the recipe (1, 1, 128) and adds into float32.
    """

    function: str
    m: int
    n: int
    k: int
    row_major_scales: bool = False
    accumulate: bool = False

    @property
    def name(self) -> str:
        extras = ["row-major scales" if self.row_major_scales else None, "c=d" if self.accumulate else None]
        return " ".join([self.function, f"{self.m}x{self.n}x{self.k}", *filter(None, extras)])

    @property
    def _storage(self) -> Storage:
        return "fp8_e4m3" if self.function.startswith("fp8") else "bfloat16"

    @property
    def _gemm(self) -> QuantizedProduct:
        return QuantizedProduct(self.m, self.n, self.k, self._storage, self._storage)

    @property
    def cost(self) -> Cost:
        return self._gemm.cost

    def operands(self, library: Library) -> Operands:
        x = random_input(library, self.m, self.k, self._storage)
        if self.accumulate:
            weight = ridgeline.quantize(
                library.normal((self.n, self.k), "bfloat16", self.k**-0.5), "fp8_e4m3"
            )
            addend = library.normal((self.m, self.n), "float32")
            return {"x": x, "weight": weight, "d": addend.clone(), "addend": addend}
        left, mid, right = _HEAD_SPLITS
        gaps = self.n // (left + right) * mid if self.function == SKIP_HEAD_MID else 0
        weight = random_weight(library, self.n, self.k, self._storage)
        return {"x": x, "weight": weight, "d": library.empty((self.m, self.n + gaps), "bfloat16")}

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        layout, d = self.function.split("_")[2], operands["d"]
        arguments = [
            _argument(operands["x"], layout[0] == "t", not self.row_major_scales),
            _argument(operands["weight"], layout[1] == "n"),
            d,
            *([d, (1, 1, 128)] if self.accumulate else []),
            *([_HEAD_SPLITS] if self.function == SKIP_HEAD_MID else []),
        ]

        def call_with(module: Any) -> Call:
            function = getattr(module, self.function)

            def call() -> Array:
                function(*arguments)
                return d

            return call

        return _for_each_module(library, device, call_with)

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        if self.function == SKIP_HEAD_MID:
            left, _, right = result.view(self.m, -1, sum(_HEAD_SPLITS)).split(_HEAD_SPLITS, -1)
            result = library.xp.cat([left, right], -1).flatten(1)
        return is_matmul_right(library, operands["x"], operands["weight"], result, operands.get("addend"))

    def kernel(self, device: Device) -> str:
        return _invariant_kernel(device, self._gemm)


@dataclass(frozen=True)
class ForwardPass:
    """A sequence of FP8 GEMMs, each with a weight and a result of its own."""

    layout: str
    m: int
    n: int
    k: int
    calls: int = 200

    @property
    def name(self) -> str:
        return f"{self.calls} x fp8_gemm_{self.layout} {self.m}x{self.n}x{self.k}"

    @property
    def _gemm(self) -> QuantizedProduct:
        return QuantizedProduct(self.m, self.n, self.k)

    @property
    def cost(self) -> Cost:
        one = self._gemm.cost
        return Cost(self.calls * one.flops, self.calls * one.bytes_read, self.calls * one.bytes_written, True)

    def operands(self, library: Library) -> Operands:
        return {
            "x": random_input(library, self.m, self.k, "fp8_e4m3"),
            "weights": [random_weight(library, self.n, self.k, "fp8_e4m3") for _ in range(self.calls)],
            "results": [library.empty((self.m, self.n), "bfloat16") for _ in range(self.calls)],
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        a, results = _argument(operands["x"], self.layout[0] == "t"), operands["results"]
        weights = [_argument(weight, self.layout[1] == "n") for weight in operands["weights"]]

        def call_with(module: Any) -> Call:
            function = getattr(module, f"fp8_gemm_{self.layout}")

            def call() -> Array:
                for b, d in zip(weights, results, strict=True):
                    function(a, b, d)
                return results

            return call

        return _for_each_module(library, device, call_with)

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        layers = zip(operands["weights"], result, strict=True)
        return all(is_matmul_right(library, operands["x"], weight, d) for weight, d in layers)

    def kernel(self, device: Device) -> str:
        return _invariant_kernel(device, self._gemm)
