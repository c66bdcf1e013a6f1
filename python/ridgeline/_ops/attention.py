"""The public attention operations."""

import math
from typing import Any, TypeAlias

from ridgeline._ops.dispatch import call
from ridgeline._ops.schema import INDEX_OF, SCHEMAS, Array, Attributes, Inputs

__all__ = ["attention", "attention_paged", "attention_varlen"]

Window: TypeAlias = tuple[int | None, int | None]

_DENSE, _VARLEN, _PAGED = (INDEX_OF[f"attention{form}"] for form in ("", "_varlen", "_paged"))
_USUAL_SCALE = math.inf


def attention_attributes(
    operation: int,
    is_causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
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
    out: Array | None = None,
    dropout_p: float = 0.0,
    enable_gqa: bool = True,
) -> Any:
    """`softmax(scale * q @ k.T + attn_mask) @ v`, as PyTorch's `scaled_dot_product_attention`.

    A query that sees no key gets zeros.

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
        out: where to write. It must not overlap any input.
        dropout_p: must be 0. It and `enable_gqa`, which changes nothing, are for PyTorch's callers.

    Returns:
        `[..., heads, queries, head_dim_v]`, with its axes in the order of q's in memory. With `return_lse`,
        a pair of that and `[..., heads, queries]`.
    """
    if dropout_p != 0:
        raise ValueError(f"attention: dropout_p is {dropout_p}, but must be 0")
    return _attend(_DENSE, (q, k, v, sinks, attn_mask), out, is_causal, scale, window, softcap, return_lse)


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
    return _attend(_VARLEN, inputs, out, is_causal, scale, window, softcap, return_lse)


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
) -> Any:
    """`attention` over a paged cache, which already holds the queries' own keys.

    For `is_causal` and `window`, a sequence's last query stands at its last key. Pages and lengths that are
    out of range raise on the CPU, and are clamped on a GPU.

    Args:
        q: `[batch, heads, queries, head_dim]`, or `[batch, heads, head_dim]` for one query each. With
            `cu_seqlens_q`, which is as for `attention_varlen`, `[tokens, heads, head_dim]`.
        k_cache: `[pages, page_size, kv_heads, head_dim]`, where the page size is a power of two.
        v_cache: `[pages, page_size, kv_heads, head_dim_v]`.
        page_table: int32 or int64 `[batch, most pages]`. Entries that no query reaches may hold anything.
        kv_lengths: int32 or int64 `[batch]`.

    Returns:
        q's shape, with `head_dim_v`. With `return_lse`, a pair of that and one without the last axis.
    """
    inputs = (q, k_cache, v_cache, sinks, cu_seqlens_q, page_table, kv_lengths)
    return _attend(_PAGED, inputs, out, is_causal, scale, window, softcap, return_lse)
