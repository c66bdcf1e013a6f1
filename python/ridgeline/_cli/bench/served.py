"""The workloads of the `int4` suite and of FP8 with a scale a row: weights as checkpoints bring them."""

import functools
from dataclasses import dataclass
from typing import Literal

import ridgeline
from ridgeline import Quantized, _native
from ridgeline._cli.bench.libraries import Call, Library, installed
from ridgeline._cli.bench.quantized import is_matmul_right
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, Array, describe

SCALED_MM, CUBLAS = "_scaled_mm", "cublas bf16"

Weight = Literal["int4", "int8", "mxfp4", "fp8_e4m3"]

_BLOCKS = {"int4": (1, 128), "int8": (1, 128), "mxfp4": (1, 32), "fp8_e4m3": (1, -1)}
_BYTES = {"int4": 1 / 2 + 2 / 128, "int8": 1 + 2 / 128, "mxfp4": 1 / 2 + 1 / 32, "fp8_e4m3": 1}
_MOST_INT4PACK_ROWS = 64  # It is many times slower than cuBLAS beyond.


def _int4pack(torch: Array, x: Array, weight: Quantized) -> Call:
    """PyTorch's kernel takes the first code of a pair in the high nibble."""
    packed = torch._convert_weight_to_int4pack(weight.data << 4 | weight.data >> 4, 8)
    scales = torch.stack((weight.scales.T, torch.zeros_like(weight.scales.T)), -1).contiguous()
    return lambda: torch._weight_int4pack_mm(x, packed, weight.block[1], scales)


def _machete(torch: Array, x: Array, weight: Quantized) -> dict[str, Call]:
    operations, types = installed("vllm._custom_ops"), installed("vllm.scalar_type")
    if operations is None or torch.cuda.get_device_capability() != (9, 0):
        return {}
    code_type, scales = types.scalar_types.uint4b8, weight.scales.T.contiguous()
    packed = operations.machete_prepack_B(weight.data.view(torch.int32).T, x.dtype, code_type, x.dtype)
    multiply = functools.partial(operations.machete_mm, b_group_scales=scales, b_group_size=weight.block[1])
    return {"machete": lambda: multiply(x, packed, code_type)}


@dataclass(frozen=True)
class ServedProduct:
    """A prepared weight, and a bfloat16 result. An FP8 x has a scale for each row."""

    m: int
    n: int
    k: int
    weight: Weight
    input: Literal["bfloat16", "fp8_e4m3"] = "bfloat16"

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.weight}"

    @property
    def cost(self) -> Cost:
        in_fp8 = self.input != "bfloat16"
        read = self.k * (self.m * (1 if in_fp8 else 2) + self.n * _BYTES[self.weight])
        return Cost(2.0 * self.m * self.n * self.k, round(read), 2 * self.m * self.n, fp8=in_fp8)

    def operands(self, library: Library) -> Operands:
        x = library.normal((self.m, self.k), "bfloat16")
        dense = library.normal((self.n, self.k), "bfloat16", self.k**-0.5)
        return {
            "x": x if self.input == "bfloat16" else ridgeline.quantize(x, self.input, block=(1, -1)),
            "weight": ridgeline.quantize(dense, self.weight, block=_BLOCKS[self.weight]),
            "out": library.empty((self.m, self.n), "bfloat16"),
            **({} if self.weight == "fp8_e4m3" else {"dense x": x, "dense weight": dense}),
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        x, weight, out = operands["x"], operands["weight"], operands["out"]
        prepared, torch = ridgeline.prepare(weight, "linear"), library.xp
        calls: dict[str, Call] = {OURS: lambda: ridgeline.linear(x, prepared, out=out)}
        if library.name != "torch" or (device.kind == "cpu" and self.weight == "fp8_e4m3"):
            return calls
        if self.weight == "fp8_e4m3":
            if torch.cuda.get_device_capability() >= (8, 9):
                calls[SCALED_MM] = lambda: torch._scaled_mm(
                    x.data, weight.data.T, x.scales, weight.scales.T, out_dtype=out.dtype
                )
            return calls
        name = "torch bf16" if device.kind == "cpu" else CUBLAS
        calls[name] = lambda: torch.nn.functional.linear(operands["dense x"], operands["dense weight"])
        if device.kind != "cpu" and (self.weight, self.input) == ("int4", "bfloat16"):
            calls |= _machete(torch, x, weight)
            if self.m <= _MOST_INT4PACK_ROWS:
                calls["int4pack"] = _int4pack(torch, x, weight)
        return calls

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        return is_matmul_right(library, operands["x"], operands["weight"], result)

    def kernel(self, device: Device) -> str:
        def described(shape: tuple[int, int], format: str) -> Array:
            plain = describe(shape, "bfloat16", device.kind, device.index)
            if format == "bfloat16":
                return plain
            attributes = (format, _BLOCKS[format], "auto", 0.0)
            ((data, scales, *rest),) = _native.check(INDEX_OF["quantize"], (plain, None), None, attributes)
            as_prepared = (scales[0][1], 1) if format == "mxfp4" else (1, shape[0])
            return ((*data[:2], *plain[2:]), (*scales[:2], *plain[2:], as_prepared), *rest)

        inputs = (described((self.m, self.k), self.input), described((self.n, self.k), self.weight))
        out = described((self.m, self.n), "bfloat16")
        return _native.kernels(INDEX_OF["matmul"], inputs, out, ("auto", "nt"), state.values)[0][0]
