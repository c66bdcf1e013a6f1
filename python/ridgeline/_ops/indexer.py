"""The logits with which DeepSeek's sparse attention chooses its keys."""

from typing import Any

from ridgeline._ops.dispatch import call
from ridgeline._ops.schema import INDEX_OF, Array, Attributes, dtype_choice

__all__ = ["indexer_logits", "indexer_logits_paged"]

_DENSE, _PAGED = INDEX_OF["indexer_logits"], INDEX_OF["indexer_logits_paged"]


def indexer_attributes(
    max_keys: int | None = None, leave_rest: bool = False, out_dtype: Any = None
) -> Attributes:
    if max_keys is not None and max_keys == 0:
        raise ValueError("indexer_logits: max_keys is 0, but must be positive or None")
    return 0 if max_keys is None else max_keys, bool(leave_rest), dtype_choice(out_dtype)


def indexer_logits(
    q: Array,
    k: Array,
    weights: Array,
    starts: Array,
    ends: Array,
    *,
    max_keys: int | None = None,
    leave_rest: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """`logits[i, j] = sum(weights[i] * relu(q[i] @ k[j]))`, for `starts[i] <= j < ends[i]`.

    Args:
        q: `[queries, heads, head_dim]`. It may be FP8, with its scales multiplied into `weights`.
        k: `[keys, head_dim]`. It may be FP8, or a `Quantized` in FP8 with one scale a key.
        weights: `[queries, heads]`.
        starts: int32 or int64 `[queries]`. Ranges are clamped to the keys.
        ends: the same.
        max_keys: if given, the result has this many columns, and key j is in column `j - starts[i]`.
        leave_rest: columns outside a row's range are not written. Otherwise they get -inf.
        out_dtype: by default float32.

    Returns:
        `[queries, keys]`.
    """
    return call(
        _DENSE, (q, k, weights, starts, ends), out, indexer_attributes(max_keys, leave_rest, out_dtype)
    )


def indexer_logits_paged(
    q: Array,
    k_cache: Array,
    weights: Array,
    page_table: Array,
    kv_lengths: Array,
    *,
    max_keys: int | None = None,
    leave_rest: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """`indexer_logits` over a paged cache, where each query's range is from 0 to its own length.

    Pages and lengths that are out of range raise on the CPU, and are clamped on a GPU.

    Args:
        q: `[batch, queries, heads, head_dim]`.
        k_cache: `[pages, page_size, head_dim]`, where the page size is a power of two.
        weights: `[batch, queries, heads]`.
        page_table: int32 or int64 `[batch, most pages]`.
        kv_lengths: int32 or int64 `[batch, queries]`.
        max_keys: the result's columns. By default it has all that a row of `page_table` can hold.

    Returns:
        `[batch, queries, max_keys]`.
    """
    inputs = (q, k_cache, weights, page_table, kv_lengths)
    return call(_PAGED, inputs, out, indexer_attributes(max_keys, leave_rest, out_dtype))
