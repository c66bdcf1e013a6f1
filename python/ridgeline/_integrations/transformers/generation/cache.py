"""The paged KV cache of all of a model's layers, and attention over it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import ridgeline
from ridgeline._ops.schema import Array

PAGE_SIZE = 64


class LayerShape(NamedTuple):
    heads: int
    key_width: int
    value_width: int
    dtype: Any


class Pool:
    """A batch's rows divide the pages evenly, and each row's pages follow one another."""

    def __init__(self, shapes: Sequence[LayerShape], device: Any) -> None:
        self._shapes, self._device = shapes, device
        self.page_bytes = sum(
            PAGE_SIZE * heads * (key + value) * dtype.itemsize for heads, key, value, dtype in shapes
        )
        self.release()

    def release(self) -> None:
        self.pages = 0
        self.arrays = [[self._allocate(0, shape, width) for width in shape[1:3]] for shape in self._shapes]

    def _allocate(self, pages: int, shape: LayerShape, width: int) -> Array:
        """A head's keys lie together in a page, which is how attention reads them."""
        return torch.empty(
            pages, shape.heads, PAGE_SIZE, width, dtype=shape.dtype, device=self._device
        ).transpose(1, 2)

    def grow(self, pages: int, rows: int) -> None:
        """Keeps each row's keys. It copies one array at a time, so that the cache is never held twice."""
        before, after = self.pages // rows, pages // rows
        for shape, arrays in zip(self._shapes, self.arrays, strict=True):
            for index, old in enumerate(arrays):
                arrays[index] = self._allocate(pages, shape, old.shape[-1])
                if before:
                    arrays[index][: rows * after].unflatten(0, (rows, after))[:, :before] = old[
                        : rows * before
                    ].unflatten(0, (rows, before))
        self.pages = pages

    def first_pages(self, rows: int) -> list[int]:
        return [row * (self.pages // rows) for row in range(rows)]


@dataclass
class Batch:
    """Where one call of the model finds its sequences in the pool."""

    pool: Pool
    table: Array
    lengths: Array  # With the new tokens.
    slots: Array = None  # Of the new tokens, row after row. One token a row needs none.

    def attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        layer: int,
        window: int,
        scale: float | None,
        softcap: float | None,
        sinks: Array | None,
        cos: Array | None = None,
        sin: Array | None = None,
        **rotation: Any,
    ) -> Array:
        """Stores k and v, and attends.

        The operands are `[rows, heads, tokens, width]`, and the result is `[rows, tokens, heads, width]`. A
        `window` of 0 has no limit. The tables, and the other keywords of `rope_and_cache`, need one token a
        row.
        """
        rows, _, tokens, _ = q.shape
        caches = self.pool.arrays[layer]
        if cos is not None and sin is not None:
            cos, sin = (table.reshape(-1, table.shape[-1]).expand(rows, -1) for table in (cos, sin))
        q, k, v = (heads.transpose(1, 2).flatten(0, 1) for heads in (q, k, v))
        if tokens == 1:
            # Only this layer writes its cache, and PyTorch's kernels write the table and the lengths.
            return ridgeline.attention_decode(
                q,
                k,
                v,
                caches[0],
                caches[1],
                self.table,
                self.lengths,
                cos,
                sin,
                scale=scale,
                window=window - 1 if window else None,
                softcap=softcap,
                sinks=sinks,
                load_early=True,
                **rotation,
            )[:, None]
        q = ridgeline.rope_and_cache(q, k, v, None, None, None, caches[0], caches[1], self.slots)
        result = ridgeline.attention_paged(
            q.unflatten(0, (rows, tokens)).transpose(1, 2),
            caches[0],
            caches[1],
            self.table,
            self.lengths,
            is_causal=True,
            window=(window - 1, None) if window else None,
            scale=scale,
            softcap=softcap,
            sinks=sinks,
        )
        return result.transpose(1, 2).contiguous()
