"""The public attention operations."""

import math
from typing import Any, Literal, TypeAlias, cast

from ridgeline._ops.dispatch import call
from ridgeline._ops.schema import INDEX_OF, SCHEMAS, Array, Attributes, Inputs, dtype_choice
from ridgeline._quantized import Format, Quantized

__all__ = ["attention", "attention_decode", "attention_paged", "attention_varlen", "merge_attention"]

Window: TypeAlias = tuple[int | None, int | None]

_DENSE, _VARLEN, _PAGED = (INDEX_OF[f"attention{form}"] for form in ("", "_varlen", "_paged"))
_MERGE = INDEX_OF["merge_attention"]
_DECODE = INDEX_OF["attention_decode"]
_USUAL_SCALE = math.inf


def attention_attributes(
    operation: int,
    is_causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    out_dtype: Any = None,
    quantize_input: str | None = None,
) -> Attributes:
    if window is not None and not (isinstance(window, tuple | list) and len(window) == 2):
        raise TypeError(f"{SCHEMAS[operation].name}: window is {window!r}, but must be (left, right)")
    if scale is not None and scale == _USUAL_SCALE:
        raise ValueError(f"{SCHEMAS[operation].name}: scale is inf, but must be finite in float32")
    left, right = window or (None, None)
    return (
        bool(is_causal),
        _USUAL_SCALE if scale is None else scale,
        (-1 if left is None else left, -1 if right is None else right),
        0.0 if softcap is None else softcap,
        bool(return_lse),
        dtype_choice(out_dtype),
        "none" if quantize_input is None else quantize_input,
    )


def _attend(operation: int, inputs: Inputs, out: Array | None, *settings: Any) -> Any:
    result = call(operation, inputs, out, attention_attributes(operation, *settings))
    return tuple(result) if type(result) is list else result


def attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    quantize_input: Literal["fp8_e4m3"] | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    dropout_p: float = 0.0,
    enable_gqa: bool = True,
) -> Any:
    """`softmax(scale * q @ k.T + attn_mask) @ v`, as PyTorch's `scaled_dot_product_attention`.

    A query that sees no key gets zeros. Any of q, k and v may be a `Quantized`.

    Args:
        q: `[..., heads, queries, head_dim]`.
        k: `[..., kv_heads, keys, head_dim]`, where `heads` is a multiple of `kv_heads`.
        v: `[..., kv_heads, keys, head_dim_v]`.
        attn_mask: broadcasts to `[..., heads, queries, keys]`. Either bool, where True lets a query see a
            key, or added to the scores, in float32 or q's dtype.
        is_causal: query i sees no key after key i.
        scale: by default `1 / sqrt(head_dim)`.
        window: `(left, right)`: query i sees keys `i - left` to `i + right`. None or -1 is no limit.
        softcap: a scaled score x becomes `softcap * tanh(x / softcap)`, before the mask is added.
        sinks: `[heads]`: one more score in every softmax, which has no value.
        return_lse: also return the natural logarithm of each softmax's denominator, in float32.
        quantize_input: rounds q and k to FP8 before they are multiplied, which is faster on long sequences.
        out: where to write. It must not overlap any input.
        out_dtype: the result's dtype if q, k and v are all quantised. By default it is bfloat16.
        dropout_p: must be 0. It and `enable_gqa`, which changes nothing, are for PyTorch's callers.

    Returns:
        `[..., heads, queries, head_dim_v]`, with its axes in the order of q's in memory. With `return_lse`,
        a pair of that and `[..., heads, queries]`.
    """
    if dropout_p != 0:
        raise ValueError(f"attention: dropout_p is {dropout_p}, but must be 0")
    settings = (is_causal, scale, window, softcap, return_lse, out_dtype, quantize_input)
    return _attend(_DENSE, (q, k, v, sinks, attn_mask), out, *settings)


def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Any:
    """`attention` for sequences that lie one after another.

    For `is_causal` and `window`, a sequence's last query stands at its last key.

    Args:
        q: `[tokens, heads, head_dim]`. A row in no sequence sees no key.
        k: `[key_tokens, kv_heads, head_dim]`.
        v: `[key_tokens, kv_heads, head_dim_v]`.
        cu_seqlens_q: int32 or int64 `[sequences + 1]`, on q's device: where each sequence starts, and where
            the last ends. One that decreases or leaves q raises on the CPU, and is clamped on a GPU.
        cu_seqlens_k: the same for k and v.

    Returns:
        `[tokens, heads, head_dim_v]`. With `return_lse`, a pair of that and `[tokens, heads]`.
    """
    inputs = (q, k, v, sinks, cu_seqlens_q, cu_seqlens_k)
    return _attend(_VARLEN, inputs, out, is_causal, scale, window, softcap, return_lse, out_dtype)


def _with_scales_by_head(cache: Array) -> Array:
    """A cache's heads are its rows, so a scale for each head is really a block of `(1, -1)`."""
    if not isinstance(cache, Quantized) or cache.block != (-1, -1) or cache.global_scale is not None:
        return cache
    if cache.ndim != 4 or tuple(cache.scales.shape) not in ((cache.shape[2],), (1, 1, cache.shape[2], 1)):
        return cache
    return Quantized(cache.data, cache.scales, cast(Format, cache.format), (1, -1), zeros=cache.zeros)


def attention_paged(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    kv_lengths: Array,
    *,
    cu_seqlens_q: Array | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Any:
    """`attention` over a paged cache, which already holds the queries' own keys.

    For `is_causal` and `window`, a sequence's last query stands at its last key. Pages and lengths that are
    out of range raise on the CPU, and are clamped on a GPU.

    Args:
        q: `[batch, heads, queries, head_dim]`, or `[batch, heads, head_dim]` for one query each. With
            `cu_seqlens_q`, which is as for `attention_varlen`, `[tokens, heads, head_dim]`.
        k_cache: `[pages, page_size, kv_heads, head_dim]`, where the page size is a power of two. It may be a
            `Quantized` in FP8, whose block `(-1, -1)` has one scale or `[kv_heads]` of them.
        v_cache: the same, with `head_dim_v`. For latent attention, pass the view `k_cache[..., :512]`.
        page_table: int32 or int64 `[batch, most pages]`. Entries that no query reaches may hold anything.
        kv_lengths: int32 or int64 `[batch]`.

    Returns:
        q's shape, with `head_dim_v`. With `return_lse`, a pair of that and one without the last axis.
    """
    inputs = (
        q,
        _with_scales_by_head(k_cache),
        _with_scales_by_head(v_cache),
        sinks,
        cu_seqlens_q,
        page_table,
        kv_lengths,
    )
    return _attend(_PAGED, inputs, out, is_causal, scale, window, softcap, return_lse, out_dtype)


def attention_decode(
    q: Array,
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    kv_lengths: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    *,
    interleaved: bool = False,
    full_tables: bool = False,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    load_early: bool = False,
    out: Array | None = None,
) -> Array:
    """`rope_and_cache` and then `attention_paged`, for one new token of each sequence.

    Args:
        q, k, v: `[batch, heads, head_dim]`.
        kv_lengths: they count the new token, which is stored as its sequence's last key. A length of 0 stores
            nothing, and gives zeros.
        cos, sin: a row for each sequence, or None.
        window: how many keys before the new one it sees.
        load_early: promises that the kernel just before this call writes neither the caches, the page table
            nor the lengths. A GPU then loads them while that kernel runs.
    """
    _, scale_value, _, cap, *_ = attention_attributes(_DECODE, scale=scale, softcap=softcap)
    left = -1 if window is None else window
    inputs = (q, k, v, k_cache, v_cache, page_table, kv_lengths, cos, sin, q_norm, k_norm, sinks)
    return call(
        _DECODE,
        inputs,
        out,
        (interleaved, full_tables, eps, weight_offset, scale_value, left, cap, load_early),
    )


def merge_attention(
    a: Array, a_lse: Array, b: Array, b_lse: Array, *, out: Array | None = None, out_dtype: Any = None
) -> tuple[Array, Array]:
    """Attention over two disjoint sets of keys, from what `return_lse=True` gave for each.

    Args:
        a: `[..., head_dim_v]`, the result over the first set.
        a_lse: its log-sum-exp, without the last axis. Where that is infinite, the set is empty.
        b: the result over the second set, in any floating-point dtype.
        b_lse: its log-sum-exp.
        out: where to write. It may be exactly a or b.
        out_dtype: by default a's.

    Returns:
        The result and its log-sum-exp.
    """
    result, lse = call(_MERGE, (a, a_lse, b, b_lse), out, (dtype_choice(out_dtype),))
    return result, lse
