"""The workloads of the `grouped` suite, and their peers."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import ridgeline
from ridgeline import Quantized, _native
from ridgeline._cli.bench.deep_gemm_peer import DEEP_GEMM, DEEP_GEMM_MASKED, installed_deep_gemm
from ridgeline._cli.bench.libraries import Call, Library, installed
from ridgeline._cli.bench.quantized import (
    INPUT_BLOCKS,
    QuantizedProduct,
    described,
    is_matmul_right,
    random_input,
    random_weights,
)
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.gemm import linear_attributes
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, Array, describe

HPC = "hpc"

_BLOCK = 128  # The size of a scale block, and the multiple to which DeepGEMM pads each group.
_EXPERTS = 128


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _installed_hpc(device: Device) -> Any:
    module = installed(HPC) if device.architecture == "sm_90" else None
    # With the compatibility folder on the path, that name is our own module.
    return module if module is not None and module.__name__ == HPC else None


@dataclass(frozen=True)
class GroupedProduct:
    """A grouped FP8 GEMM with 1x128 and 128x128 scale blocks, and a bfloat16 result.

    If `skewed`, group g's share of the rows is proportional to 1 / (g + 1).
    """

    groups: int
    rows: int  # The average number of rows in a group.
    n: int
    k: int
    skewed: bool = False

    @property
    def name(self) -> str:
        return f"{self.groups} x {self.rows}x{self.n}x{self.k}" + (" skewed" if self.skewed else "")

    @property
    def offsets(self) -> list[int]:
        shares = [0, *itertools.accumulate(1 / (g + 1) if self.skewed else 1 for g in range(self.groups))]
        return [round(self.groups * self.rows * share / shares[-1]) for share in shares]

    @property
    def sizes(self) -> list[int]:
        return [end - start for start, end in itertools.pairwise(self.offsets)]

    @property
    def cost(self) -> Cost:
        one = QuantizedProduct(self.rows, self.n, self.k).cost
        return Cost(
            self.groups * one.flops, self.groups * one.bytes_read, self.groups * one.bytes_written, True
        )

    def operands(self, library: Library) -> Operands:
        return {
            "x": random_input(library, self.groups * self.rows, self.k, "fp8_e4m3"),
            "weight": random_weights(library, self.groups, self.n, self.k, "fp8_e4m3"),
            "offsets": library.integers(self.offsets),
            "out": library.empty((self.groups * self.rows, self.n), "bfloat16"),
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        x, weight, offsets, out = (operands[name] for name in ("x", "weight", "offsets", "out"))
        calls: dict[str, Call] = {OURS: lambda: ridgeline.grouped_linear(x, weight, offsets, out=out)}
        if library.name != "torch":
            return calls
        if (peer := installed_deep_gemm(library, device)) is not None:
            calls[DEEP_GEMM] = self._contiguous(peer, library, x, weight)
            calls[DEEP_GEMM_MASKED] = self._masked(peer, library, x, weight)
        if (peer := _installed_hpc(device)) is not None:
            calls[HPC] = self._hpc(peer, library, operands)
        if device.kind == "cpu":
            calls["torch"] = self._loop(library, x, weight)
        return calls

    def _padded(self, array: Array, capacities: list[int]) -> Array:
        """Pads each group's rows with zeros, up to the group's capacity."""
        if capacities == self.sizes:
            return array
        padded = array.new_zeros((sum(capacities), array.shape[1]))
        for slot, rows in zip(padded.split(capacities), array.split(self.sizes), strict=True):
            slot[: len(rows)] = rows
        return padded

    def _contiguous(self, peer: Any, library: Library, x: Quantized, weight: Quantized) -> Call:
        capacities = [_round_up(size, _BLOCK) for size in self.sizes]
        rows = zip(self.sizes, capacities, strict=True)
        ids = library.integers(
            [g if row < size else -1 for g, (size, capacity) in enumerate(rows) for row in range(capacity)]
        )
        scales = peer.get_mn_major_tma_aligned_tensor(self._padded(x.scales, capacities))
        a, b = (self._padded(x.data, capacities), scales), (weight.data, weight.scales)
        d = library.empty((len(ids), self.n), "bfloat16")

        def call() -> Array:
            peer.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ids)
            return d

        return call

    def _masked(self, peer: Any, library: Library, x: Quantized, weight: Quantized) -> Call:
        capacity = _round_up(max(self.sizes), _BLOCK)
        data, scales = (
            self._padded(part, [capacity] * self.groups).view(self.groups, capacity, -1)
            for part in (x.data, x.scales)
        )
        a, b = (data, peer.get_mn_major_tma_aligned_tensor(scales)), (weight.data, weight.scales)
        d, sizes = library.empty((self.groups, capacity, self.n), "bfloat16"), library.integers(self.sizes)

        def call() -> Array:
            peer.m_grouped_fp8_gemm_nt_masked(a, b, d, sizes, self.rows)
            return d

        return call

    def _hpc(self, peer: Any, library: Library, operands: Operands) -> Call:
        from ridgeline.compat.hpc import _tile_height

        x, weight, offsets, out = (operands[name] for name in ("x", "weight", "offsets", "out"))
        height = _tile_height("bench", self.rows)
        x_scale = self._padded(x.scales, [_round_up(size, height) for size in self.sizes]).T.contiguous()
        w_scale = library.xp.nn.functional.pad(weight.scales, (0, -weight.scales.shape[-1] % 4))
        arguments = (
            x.data,
            weight.data,
            library.integers(self.sizes),
            offsets,
            x_scale,
            w_scale,
            self.rows,
            out,
        )
        return lambda: peer.group_gemm_blockwise_fp8(*arguments)

    def _loop(self, library: Library, x: Quantized, weight: Quantized) -> Call:
        pairs = list(
            zip(ridgeline.dequantize(x).split(self.sizes), ridgeline.dequantize(weight), strict=True)
        )
        return lambda: [library.xp.nn.functional.linear(rows, matrix) for rows, matrix in pairs]

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        def part(name: str, index: Any) -> Quantized:
            whole = operands[name]
            return Quantized(whole.data[index], whole.scales[index], "fp8_e4m3", whole.block)

        groups = (slice(*bounds) for bounds in itertools.pairwise(self.offsets))
        return all(
            is_matmul_right(library, part("x", rows), part("weight", group), result[rows])
            for group, rows in enumerate(groups)
            if rows.start < rows.stop
        )

    def kernel(self, device: Device) -> str:
        rows = self.groups * self.rows
        inputs = (
            described(device, (rows, self.k), "fp8_e4m3", INPUT_BLOCKS),
            described(device, (self.groups, self.n, self.k), "fp8_e4m3"),
            describe((self.groups + 1,), "int32", device.kind, device.index),
            None,
            None,
        )
        out, attributes = (
            described(device, (rows, self.n), "bfloat16"),
            linear_attributes(None, "first", None),
        )
        return _native.kernels(INDEX_OF["grouped_linear"], inputs, out, attributes, state.values)[0][0]


@dataclass(frozen=True)
class OneTokenContiguous:
    """One token's choices of 128 experts in DeepGEMM's contiguous layout, as vLLM passes them."""

    n: int
    k: int
    choices: int = 8

    @property
    def name(self) -> str:
        return f"{self.choices} of {_EXPERTS} x 1x{self.n}x{self.k}"

    @property
    def cost(self) -> Cost:
        return GroupedProduct(self.choices, 1, self.n, self.k).cost

    @property
    def _chosen(self) -> range:
        return range(0, _EXPERTS, _EXPERTS // self.choices)

    def operands(self, library: Library) -> Operands:
        starts = (_BLOCK * sum(chosen < expert for chosen in self._chosen) for expert in range(_EXPERTS))
        return {
            "x": random_input(library, self.choices * _BLOCK, self.k, "fp8_e4m3"),
            "weight": random_weights(library, _EXPERTS, self.n, self.k, "fp8_e4m3"),
            "ends": library.integers([start + (g in self._chosen) for g, start in enumerate(starts)]),
            "out": library.empty((self.choices * _BLOCK, self.n), "bfloat16"),
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        from ridgeline.compat import deep_gemm

        x, weight, ends, out = (operands[name] for name in ("x", "weight", "ends", "out"))
        a, b = (x.data, deep_gemm.get_mn_major_tma_aligned_tensor(x.scales)), (weight.data, weight.scales)

        def through(module: Any) -> Array:
            module.m_grouped_fp8_gemm_nt_contiguous(a, b, out, ends, use_psum_layout=True)
            return out

        modules = {OURS: deep_gemm, DEEP_GEMM: installed_deep_gemm(library, device)}
        return {name: functools.partial(through, module) for name, module in modules.items() if module}

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        rows = (slice(start, start + 1) for start in range(0, self.choices * _BLOCK, _BLOCK))
        return all(
            is_matmul_right(library, operands["x"][row], operands["weight"][expert], result[row])
            for row, expert in zip(rows, self._chosen, strict=True)
        )

    def kernel(self, device: Device) -> str:
        rows = self.choices * _BLOCK
        inputs = (
            described(device, (rows, self.k), "fp8_e4m3", INPUT_BLOCKS),
            described(device, (_EXPERTS, self.n, self.k), "fp8_e4m3"),
            describe((_EXPERTS,), "int32", device.kind, device.index),
            None,
            None,
        )
        out, attributes = described(device, (rows, self.n), "bfloat16"), ("auto", "aligned_ends", _BLOCK, 0)
        return _native.kernels(INDEX_OF["grouped_matmul"], inputs, out, attributes, state.values)[0][0]
