"""The workloads of the `attention` suite."""

import functools
import itertools
import random
from dataclasses import dataclass
from typing import Any

import ridgeline
from ridgeline import _native
from ridgeline._cli.bench.libraries import Call, Library, installed
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.attention import attention_attributes
from ridgeline._ops.devices import Device
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, Array, describe

CUDNN = "cudnn"

_FLASH_MODULES = {"flash 3": "flash_attn_interface", "flash 4": "flash_attn.cute"}
_ROWS_CHECKED_AT_ONCE = 2048


def _peers(library: Library, device: Device, q: Array, k: Array, v: Array, causal: bool) -> dict[str, Call]:
    """Returns the other libraries' attention calls, for inputs of [batch, heads, length, head_dim]."""
    if library.name != "torch":
        return {}
    nn = library.xp.nn
    attend = functools.partial(nn.functional.scaled_dot_product_attention, q, k, v, is_causal=causal)
    if device.kind == "cpu":
        return {"torch": attend}

    def through(backend: Any) -> Array:
        with nn.attention.sdpa_kernel(backend):
            return attend()

    backends, usable = nn.attention.SDPBackend, library.xp.backends.cuda
    parameters = usable.SDPAParams(q, k, v, None, 0.0, causal, False)
    calls: dict[str, Call] = {}
    if usable.can_use_cudnn_attention(parameters):
        calls[CUDNN] = functools.partial(through, backends.CUDNN_ATTENTION)
    if usable.can_use_flash_attention(parameters):
        calls["flash 2"] = functools.partial(through, backends.FLASH_ATTENTION)
    for name, path in _FLASH_MODULES.items():
        if device.architecture == "sm_90" and (module := installed(path)) is not None:
            rows_first = (array.transpose(1, 2) for array in (q, k, v))
            calls[name] = functools.partial(module.flash_attn_func, *rows_first, causal=causal)
    return calls


def rows_are_right(
    library: Library, q: Array, k: Array, v: Array, got: Array, hidden: Array | None, slack: float = 1
) -> bool:
    """Checks every element against float64, and fails on a NaN.

    The bound allows for rounding the softmax weights and the result, `slack` times over.
    """
    xp, relative = library.xp, 2.0**-7 if got.itemsize == 2 else 2.0**-14
    q, k, v, got = map(library.float64, (q, k, v, got))
    # The inputs are standard normals, so the scores are too small for exp to overflow.
    weights = xp.exp(q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5)
    if hidden is not None:
        weights *= ~hidden
    weights /= weights.sum(-1)[..., None]
    expected = weights @ v
    # The weights' errors add up like a random walk.
    bound = slack * relative * (abs(expected) + 3 * ((weights * weights) @ (v * v)) ** 0.5)
    return bool((abs(got - expected) <= bound).all())


def planned(operation: str, inputs: tuple[Any, ...], causal: bool = False, out: Any = None) -> str:
    index = INDEX_OF[operation]
    return _native.kernels(
        index, inputs, out or inputs[0], attention_attributes(index, causal), state.values
    )[0][0]


@dataclass(frozen=True)
class Attention:
    batch: int
    heads: int
    queries: int
    keys: int
    size: int
    causal: bool = False
    dtype: str = "bfloat16"

    @property
    def name(self) -> str:
        sizes = f"{self.batch} x {self.heads} x {self.queries}x{self.keys}x{self.size}"
        return f"{sizes} causal" if self.causal else sizes

    @property
    def cost(self) -> Cost:
        scores = self.batch * self.heads * self.queries * self.keys / (2 if self.causal else 1)
        row_bytes = self.batch * self.heads * self.size * (4 if self.dtype == "float32" else 2)
        read, written = row_bytes * (self.queries + 2 * self.keys), row_bytes * self.queries
        return Cost(4 * scores * self.size, read, written, exponentials=scores)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        lengths = {"q": self.queries, "k": self.keys, "v": self.keys}
        return {name: (self.batch, self.heads, length, self.size) for name, length in lengths.items()}

    def operands(self, library: Library) -> Operands:
        return {name: library.normal(shape, self.dtype) for name, shape in self._shapes().items()}

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        q, k, v = operands.values()
        return {
            OURS: lambda: ridgeline.attention(q, k, v, is_causal=self.causal),
            **_peers(library, device, q, k, v, self.causal),
        }

    def is_right(self, library: Library, operands: Operands, result: Array, slack: float = 1) -> bool:
        q, k, v = (operands[name] for name in "qkv")
        positions = library.integers(range(max(self.queries, self.keys)))
        for first in range(0, self.queries, _ROWS_CHECKED_AT_ONCE):
            rows = slice(first, min(first + _ROWS_CHECKED_AT_ONCE, self.queries))
            hidden = positions[: self.keys] > positions[rows, None] if self.causal else None
            for head in itertools.product(range(self.batch), range(self.heads)):
                if not rows_are_right(
                    library, q[head][rows], k[head], v[head], result[head][rows], hidden, slack
                ):
                    return False
        return True

    def kernel(self, device: Device) -> str:
        inputs = [describe(shape, self.dtype, device.kind, device.index) for shape in self._shapes().values()]
        return planned("attention", (*inputs, None, None), self.causal)


@dataclass(frozen=True)
class PagedAttention:
    """Decoding: each sequence has one query, and its KV cache pages lie in a random order."""

    batch: int
    keys: int
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    page_size: int = 16

    @property
    def name(self) -> str:
        return f"{self.batch} x {self.keys} keys, paged"

    @property
    def cost(self) -> Cost:
        scores, query_bytes = self.batch * self.heads * self.keys, 2 * self.batch * self.heads * self.size
        cache_bytes = 4 * self.batch * self.keys * self.kv_heads * self.size
        return Cost(4.0 * scores * self.size, cache_bytes + query_bytes, query_bytes, exponentials=scores)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        cache = (self.batch * self.keys // self.page_size, self.page_size, self.kv_heads, self.size)
        return {"q": (self.batch, self.heads, self.size), "k_cache": cache, "v_cache": cache}

    def operands(self, library: Library) -> Operands:
        pages = self.batch * self.keys // self.page_size
        return {
            **{name: library.normal(shape, "bfloat16") for name, shape in self._shapes().items()},
            "page_table": library.integers(random.Random(0).sample(range(pages), pages)).reshape(
                self.batch, -1
            ),
            "kv_lengths": library.integers([self.keys] * self.batch),
        }

    def _by_kv_head(self, rows: Array) -> Array:
        return rows.reshape(self.batch, self.kv_heads, -1, self.size)

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        """The peers read the same caches without paging.

        They treat query heads that share a KV head as rows of q.
        """
        k, v = (
            operands[name].reshape(self.batch, self.keys, self.kv_heads, self.size).swapaxes(1, 2)
            for name in ("k_cache", "v_cache")
        )
        return {
            OURS: lambda: ridgeline.attention_paged(**operands),
            **_peers(library, device, self._by_kv_head(operands["q"]), k, v, False),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        for q, pages, got in zip(
            self._by_kv_head(operands["q"]), operands["page_table"], self._by_kv_head(result), strict=True
        ):
            k, v = (
                operands[name][pages].reshape(self.keys, self.kv_heads, self.size).swapaxes(0, 1)
                for name in ("k_cache", "v_cache")
            )
            if not rows_are_right(library, q, k, v, got, None):
                return False
        return True

    def kernel(self, device: Device) -> str:
        place = (device.kind, device.index)
        q, out = (
            describe((self.batch, self.heads, size), "bfloat16", *place)
            for size in (self.size, self._value_size)
        )
        table = describe((self.batch, self.keys // self.page_size), "int32", *place)
        lengths = describe((self.batch,), "int32", *place)
        return planned(
            "attention_paged", (q, *self._described_caches(device), None, None, table, lengths), out=out
        )

    @property
    def _value_size(self) -> int:
        return self.size

    def _described_caches(self, device: Device) -> tuple[Any, ...]:
        rows = self._shapes()["k_cache"][:-1]
        return tuple(
            describe((*rows, size), "bfloat16", device.kind, device.index)
            for size in (self.size, self._value_size)
        )
