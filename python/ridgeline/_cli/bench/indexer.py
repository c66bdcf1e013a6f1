"""The workloads of the `indexer` suite, which have the shapes of DeepGEMM's own tests."""

import functools
import itertools
import random
from dataclasses import dataclass
from typing import Any

import ridgeline
from ridgeline import _native
from ridgeline._cli.bench.deep_gemm_peer import DEEP_GEMM, installed_deep_gemm
from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.indexer import indexer_attributes
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, Array, describe

_PAGE = 64
_FP8 = "float8_e4m3fn"
_ROWS_CHECKED = 16


def _modules(library: Library, device: Device) -> dict[str, Any]:
    from ridgeline.compat import deep_gemm

    modules = {OURS: deep_gemm, DEEP_GEMM: installed_deep_gemm(library, device)}
    return {name: module for name, module in modules.items() if module is not None}


def _random_keys(library: Library, *shape: int) -> tuple[Array, Array]:
    keys = ridgeline.quantize(library.normal(shape, "bfloat16"), "fp8_e4m3", block=(1, shape[-1]))
    return keys.data, keys.scales[..., 0]


def _row_is_right(q: Array, k: Array, scales: Array, weights: Array, got: Array) -> bool:
    expected = weights.double() @ (q.double() @ k.double().T * scales).relu()
    return bool((got - expected).norm() <= 1e-3 * expected.norm())


def _planned(device: Device, operation: str, arrays: list[tuple[tuple[int, ...], str]]) -> str:
    *inputs, out = (describe(shape, dtype, device.kind, device.index) for shape, dtype in arrays)
    return _native.kernels(INDEX_OF[operation], tuple(inputs), out, indexer_attributes(), state.values)[0][0]


@dataclass(frozen=True)
class IndexerLogits:
    """The queries are a prompt's last tokens, and each sees the keys before it."""

    queries: int
    keys: int
    heads: int
    size: int

    @property
    def name(self) -> str:
        return f"{self.queries}x{self.keys}, {self.heads} heads of {self.size}"

    @property
    def cost(self) -> Cost:
        logits = self.queries * (self.keys - self.queries / 2)
        read = self.queries * self.heads * (self.size + 4) + self.keys * (self.size + 4)
        return Cost(2 * logits * self.heads * self.size, read, 4 * self.queries * self.keys, fp8=True)

    def operands(self, library: Library) -> Operands:
        k, scales = _random_keys(library, self.keys, self.size)
        return {
            "q": library.normal((self.queries, self.heads, self.size), "bfloat16").to(k.dtype),
            "k": k,
            "scales": scales,
            "weights": library.normal((self.queries, self.heads), "float32"),
            "starts": library.integers([0] * self.queries),
            "ends": library.integers(range(self.keys - self.queries, self.keys)),
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        q, k, scales, *rest = operands.values()
        modules = _modules(library, device)
        return {
            name: functools.partial(module.fp8_mqa_logits, q, (k, scales), *rest)
            for name, module in modules.items()
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        q, k, scales, weights, _, ends = operands.values()
        rows = ((row, int(ends[row])) for row in random.Random(0).sample(range(self.queries), _ROWS_CHECKED))
        return all(
            _row_is_right(q[row], k[:end], scales[:end], weights[row], result[row, :end])
            and result[row, end:].isneginf().all()
            for row, end in rows
        )

    def kernel(self, device: Device) -> str:
        rows, bounds = (self.queries, self.heads), ((self.queries,), "int32")
        arrays = [
            ((*rows, self.size), _FP8),
            ((self.keys, self.size), _FP8),
            (rows, "float32"),
            bounds,
            bounds,
        ]
        return _planned(device, "indexer_logits", [*arrays, ((self.queries, self.keys), "float32")])


@dataclass(frozen=True)
class PagedIndexerLogits:
    """Each sequence's length is within 30% of `keys`."""

    batch: int
    queries: int
    keys: int
    heads: int
    size: int = 128

    @property
    def name(self) -> str:
        return f"{self.batch} x {self.queries}x{self.keys}, {self.heads} heads of {self.size}, paged"

    @property
    def _lengths(self) -> list[int]:
        rng = random.Random(0)
        return [round(self.keys * rng.uniform(0.7, 1.3)) for _ in range(self.batch)]

    @property
    def _page_counts(self) -> list[int]:
        return [-(-length // _PAGE) for length in self._lengths]

    @property
    def cost(self) -> Cost:
        keys = sum(self._lengths)
        read = (keys + self.batch * self.queries * self.heads) * (self.size + 4)
        return Cost(
            2.0 * keys * self.queries * self.heads * self.size, read, 4 * keys * self.queries, fp8=True
        )

    def operands(self, library: Library) -> Operands:
        torch, counts = library.xp, self._page_counts
        k, scales = _random_keys(library, sum(counts), _PAGE, self.size)
        pages = iter(random.Random(0).sample(range(len(k)), len(k)))
        table = [
            page
            for count in counts
            for page in (*itertools.islice(pages, count), *[0] * (max(counts) - count))
        ]
        cache = torch.cat([k.view(torch.uint8).flatten(1), scales.view(torch.uint8)], 1)
        return {
            "q": library.normal((self.batch, self.queries, self.heads, self.size), "bfloat16").to(k.dtype),
            "cache": cache.view(-1, _PAGE, 1, self.size + 4),
            "weights": library.normal((self.batch * self.queries, self.heads), "float32"),
            "lengths": library.integers(self._lengths)[:, None].repeat(1, self.queries),
            "table": library.integers(table).view(self.batch, -1),
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        """DeepGEMM's schedule is made beforehand, as it is once for all of a model's layers."""

        def call_of(module: Any) -> Call:
            schedule = module.get_paged_mqa_logits_metadata(operands["lengths"], _PAGE, module.get_num_sms())
            return functools.partial(
                module.fp8_paged_mqa_logits, *operands.values(), schedule, _PAGE * max(self._page_counts)
            )

        return {name: call_of(module) for name, module in _modules(library, device).items()}

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        q, cache, weights, _, table = operands.values()

        def row_is_right(row: int) -> bool:
            sequence, query = divmod(row, self.queries)
            length = self._lengths[sequence]
            k, scales = cache[table[sequence]].flatten(1).split((_PAGE * self.size, _PAGE * 4), 1)
            k, scales = k.reshape(-1, self.size).view(q.dtype), scales.flatten().view(weights.dtype)
            return _row_is_right(
                q[sequence, query], k[:length], scales[:length], weights[row], result[row, :length]
            )

        return all(map(row_is_right, random.Random(0).sample(range(len(result)), _ROWS_CHECKED)))

    def kernel(self, device: Device) -> str:
        rows, counts = (self.batch, self.queries), self._page_counts
        arrays = [
            ((*rows, self.heads, self.size), _FP8),
            ((sum(counts), _PAGE, self.size), _FP8),
            ((*rows, self.heads), "float32"),
            ((self.batch, max(counts)), "int32"),
            (rows, "int32"),
            ((*rows, _PAGE * max(counts)), "float32"),
        ]
        return _planned(device, "indexer_logits_paged", arrays)
