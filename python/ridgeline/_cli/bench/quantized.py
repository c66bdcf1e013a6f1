"""The workloads of the `fp8` and `fp4` suites, and their peers."""

import math
from dataclasses import dataclass
from typing import Literal

import ridgeline
from ridgeline import Quantized, _native
from ridgeline._cli.bench.deep_gemm_peer import DEEP_GEMM, installed_deep_gemm
from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, Array, Attributes, describe
from ridgeline._quantized import Block

# These contenders are ridgeline's own GEMM: on operands stored as nt, with an FP8 weight, batch-invariant as
# DeepGEMM's interface runs it, and with a prepared weight.
NT, FP8, INVARIANT, PREPARED = "nt", "fp8", "invariant", "prepared"

Storage = Literal["bfloat16", "fp8_e4m3", "mxfp4"]

INPUT_BLOCKS: dict[str, Block] = {"fp8_e4m3": (1, 128)}
_WEIGHT_BLOCKS: dict[str, Block] = {"fp8_e4m3": (128, 128), "mxfp4": (1, 32)}
_INPUT_BYTES = {"bfloat16": 2, "fp8_e4m3": 1 + 4 / 128}
WEIGHT_BYTES = {"bfloat16": 2, "fp8_e4m3": 1 + 4 / 128**2, "mxfp4": 1 / 2 + 1 / 32}
_MOST_DECODE_ROWS = 128
_CHECKED_AT_ONCE = 1 << 25


def random_input(library: Library, m: int, k: int, storage: Storage, transposed: bool = False) -> Array:
    return _stored(library, (m, k), 1.0, storage, INPUT_BLOCKS, transposed)


def random_weight(library: Library, n: int, k: int, storage: Storage, transposed: bool = False) -> Array:
    return _stored(library, (n, k), k**-0.5, storage, _WEIGHT_BLOCKS, transposed)


def random_weights(library: Library, groups: int, n: int, k: int, storage: Storage) -> Array:
    return _stored(library, (groups, n, k), k**-0.5, storage, _WEIGHT_BLOCKS, False)


def described(
    device: Device,
    shape: tuple[int, ...],
    storage: Storage,
    blocks: dict[str, Block] = _WEIGHT_BLOCKS,
    transposed: bool = False,
) -> Array:
    """Describes such an operand to the planner, as it lies in memory."""
    order, place = -1 if transposed else 1, (device.kind, device.index)
    plain = describe(shape[::order], "bfloat16", *place)
    if storage == "bfloat16":
        return plain
    attributes: Attributes = (storage, blocks[storage][::order], "auto", 0.0)
    ((data, scales, *rest),) = _native.check(INDEX_OF["quantize"], (plain, None), None, attributes)
    return (describe(data[0], data[1], *place), describe(scales[0], scales[1], *place), *rest)


def _stored(
    library: Library,
    shape: tuple[int, ...],
    scale: float,
    storage: Storage,
    blocks: dict[str, Block],
    transposed: bool,
) -> Array:
    """Makes a random matrix of this shape. If `transposed`, it is a view of its dense transpose."""
    order = -1 if transposed else 1
    matrix = library.normal(shape[::order], "bfloat16", scale)
    if storage != "bfloat16":
        rows, columns = blocks[storage][::order]
        matrix = ridgeline.quantize(matrix, storage, block=(rows, columns))
    return matrix.T if transposed else matrix


def _real(operand: Array) -> Array:
    return ridgeline.dequantize(operand) if isinstance(operand, Quantized) else operand


def is_matmul_right(
    library: Library, x: Array, weight: Array, result: Array, addend: Array | None = None
) -> bool:
    """Checks every element against a float64 matmul of the dequantised operands. A NaN fails.

    It allows one rounding to bfloat16, and the reduced precision of FP8 tensor cores' accumulators.
    """
    x, weight = library.float64(_real(x)), _real(weight)
    step = max(1, _CHECKED_AT_ONCE // max(x.shape))
    for first in range(0, weight.shape[0], step):
        columns = slice(first, first + step)
        part = library.float64(weight[columns])
        # By the Cauchy-Schwarz inequality this bounds sum |x||w|, without a second matmul.
        reach = math.sqrt(float((x * x).sum(1).max()) * float((part * part).sum(1).max()))
        expected = x @ part.T
        if addend is not None:
            expected += library.float64(addend[:, columns])
        bound = 2.0**-8 * abs(expected) + 2.0**-11 * reach
        if not bool((abs(library.float64(result[:, columns]) - expected) <= bound).all()):
            return False
    return True


@dataclass(frozen=True)
class QuantizedProduct:
    """A GEMM with a bfloat16 result. `layout` is BLAS's: "nt" has K contiguous in both operands."""

    m: int
    n: int
    k: int
    input: Storage = "fp8_e4m3"
    weight: Storage = "fp8_e4m3"
    layout: str = "nt"

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + ("" if self.layout == "nt" else f" {self.layout}")

    @property
    def cost(self) -> Cost:
        read = self.k * (self.m * _INPUT_BYTES[self.input] + self.n * WEIGHT_BYTES[self.weight])
        return Cost(
            2.0 * self.m * self.n * self.k, round(read), 2 * self.m * self.n, fp8=self.input != "bfloat16"
        )

    def operands(self, library: Library) -> Operands:
        operands = {
            "x": random_input(library, self.m, self.k, self.input, self.layout[0] == "t"),
            "weight": random_weight(library, self.n, self.k, self.weight, self.layout[1] == "n"),
            "out": library.empty((self.m, self.n), "bfloat16"),
        }
        if self.layout != "nt":
            operands["nt x"] = random_input(library, self.m, self.k, self.input)
            operands["nt weight"] = random_weight(library, self.n, self.k, self.weight)
        if self.weight == "mxfp4":
            operands["fp8 weight"] = random_weight(library, self.n, self.k, "fp8_e4m3")
        return operands

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        x, weight, out = operands["x"], operands["weight"], operands["out"]
        calls: dict[str, Call] = {OURS: lambda: ridgeline.linear(x, weight, out=out)}
        if self.layout != "nt":
            calls[NT] = lambda: ridgeline.linear(operands["nt x"], operands["nt weight"], out=out)
        elif self.weight == "mxfp4":
            calls[FP8] = lambda: ridgeline.linear(x, operands["fp8 weight"], out=out)
        elif self.input == "fp8_e4m3" and device.kind != "cpu":
            calls |= self._block_scaled_peers(library, device, x, weight, out)
        if device.kind != "cpu" and self.layout == "nt" and self.m <= _MOST_DECODE_ROWS:
            prepared = ridgeline.prepare(weight, "linear")
            calls[PREPARED] = lambda: ridgeline.linear(x, prepared, out=out)
        if device.kind == "cpu" and library.name == "torch":
            wide_x, wide_weight = _real(x).float(), _real(weight).float()
            calls["torch"] = lambda: library.xp.nn.functional.linear(wide_x, wide_weight)
        return calls

    @staticmethod
    def _block_scaled_peers(
        library: Library, device: Device, x: Quantized, weight: Quantized, out: Array
    ) -> dict[str, Call]:
        def invariant() -> None:
            with ridgeline.options(batch_invariant=True):
                ridgeline.linear(x, weight, out=out)

        calls: dict[str, Call] = {INVARIANT: invariant}
        if (peer := installed_deep_gemm(library, device)) is not None:
            a = x.data, peer.get_mn_major_tma_aligned_tensor(x.scales)
            calls[DEEP_GEMM] = lambda: peer.fp8_gemm_nt(a, (weight.data, weight.scales), out)
        return calls

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        return is_matmul_right(library, operands["x"], operands["weight"], result)

    def kernel(self, device: Device) -> str:
        inputs = (
            described(device, (self.m, self.k), self.input, INPUT_BLOCKS, self.layout[0] == "t"),
            described(device, (self.n, self.k), self.weight, transposed=self.layout[1] == "n"),
        )
        out = described(device, (self.m, self.n), "bfloat16")
        return _native.kernels(INDEX_OF["matmul"], inputs, out, ("auto", self.layout), state.values)[0][0]


@dataclass(frozen=True)
class Quantize:
    """Quantises bfloat16 to E4M3, in blocks of 1 x 128. It has no peer, and is compared with the floor."""

    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"quantize {self.rows}x{self.columns}"

    @property
    def cost(self) -> Cost:
        values = self.rows * self.columns
        return Cost(flops=0, bytes_read=2 * values, bytes_written=round(values * _INPUT_BYTES["fp8_e4m3"]))

    def operands(self, library: Library) -> Operands:
        return {
            "x": library.normal((self.rows, self.columns), "bfloat16"),
            "out": random_input(library, self.rows, self.columns, "fp8_e4m3"),
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        return {OURS: lambda: ridgeline.quantize(operands["x"], "fp8_e4m3", out=operands["out"])}

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """Allows half an ulp of E4M3, whose subnormals are 2^-9 apart and whose largest value is 448."""
        x = library.float64(operands["x"])
        bound = 2.0**-4 * abs(x) + 2.0**-10 / 448 * float(abs(x).max())
        return bool((abs(library.float64(_real(result)) - x) <= bound).all())

    def kernel(self, device: Device) -> str:
        return "quantize"
