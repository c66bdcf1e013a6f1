"""DeepGEMM's MQA logits, for DeepSeek-V3.2's sparse-attention indexer."""

from typing import Any

import torch

from ridgeline._ops.indexer import indexer_attributes
from ridgeline._ops.schema import INDEX_OF, Array
from ridgeline.compat._arguments import check_shape, check_tensor, checked_integer
from ridgeline.compat.deep_gemm._launch import launch
from ridgeline.compat.deep_gemm._operands import checked_pair
from ridgeline.compat.deep_gemm._uncovered import refuse
from ridgeline.compat.deep_gemm.utils.math import align

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
]

_DENSE, _PAGED = INDEX_OF["indexer_logits"], INDEX_OF["indexer_logits_paged"]
_FP8 = (torch.float8_e4m3fn,)
_SCALE_BYTES = 4
_ROW_ALIGNMENT = 1024  # In bytes. The engines' top-k kernels rely on it.


def _fp8_queries(function: str, q: Any, rank: int) -> Array:
    data, scales = checked_pair(function, "q", q)
    if scales is not None:
        refuse(function, "an FP4 q")
    check_tensor(function, "q", data, (rank,), _FP8)
    return data


def _new_logits(function: str, like: Array, rows: int, columns: int, dtype: Any) -> Array:
    if dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"{function}: logits_dtype is {dtype}, but must be float32 or bfloat16")
    return like.new_empty((rows, align(columns, _ROW_ALIGNMENT // dtype.itemsize)), dtype=dtype)[:, :columns]


def fp8_fp4_mqa_logits(
    q: Any,
    kv: Any,
    weights: Array,
    cu_seq_len_k_start: Array,
    cu_seq_len_k_end: Array,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: Any = torch.float32,
) -> Array:
    """`ridgeline.indexer_logits`, where q is `(data, None)` and kv is `(data, scales)`."""
    name = "fp8_fp4_mqa_logits"
    q = _fp8_queries(name, q, 3)
    k, scales = checked_pair(name, "kv", kv)
    check_tensor(name, "kv[0]", k, (2,), _FP8)
    check_shape(name, "kv[1]", scales, (len(k),))
    max_keys = checked_integer(name, "max_seqlen_k", max_seqlen_k, 0)
    logits = _new_logits(name, q, len(q), max_keys or len(k), logits_dtype)
    inputs = (q, (k, scales[:, None], None, "fp8_e4m3", 1, -1), weights, cu_seq_len_k_start, cu_seq_len_k_end)
    launch(name, _DENSE, inputs, logits, indexer_attributes(max_keys or None, not clean_logits))
    return logits


def fp8_mqa_logits(
    q: Array,
    kv: Any,
    weights: Array,
    cu_seq_len_k_start: Array,
    cu_seq_len_k_end: Array,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Array:
    return fp8_fp4_mqa_logits(
        (q, None), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k
    )


def get_paged_mqa_logits_metadata(
    context_lens: Array, block_kv: int, num_sms: int, indices: Array | None = None
) -> Array:
    """Returns zeros in DeepGEMM's shape. Our kernel divides its work by itself, and reads no schedule."""
    name = "get_paged_mqa_logits_metadata"
    check_tensor(name, "context_lens", context_lens, (1, 2))
    checked_integer(name, "block_kv", block_kv, 1)
    if indices is not None:
        refuse(name, "indices")
    return context_lens.new_zeros((checked_integer(name, "num_sms", num_sms, 0) + 1, 2), dtype=torch.int32)


def _cache_parts(function: str, kv_cache: Array, head_dim: int) -> tuple[Any, ...]:
    """Whatever its shape says, a page holds the values of all its keys, and then their scales."""
    check_tensor(function, "kv_cache", kv_cache, (4,), (torch.uint8,))
    pages, page_size = kv_cache.shape[:2]
    key_bytes = head_dim + _SCALE_BYTES
    check_shape(function, "kv_cache", kv_cache, (pages, page_size, 1, key_bytes))
    if (
        (kv_cache.stride(1), kv_cache.stride(3)) != (key_bytes, 1)
        or kv_cache.stride(0) % _SCALE_BYTES
        or kv_cache.storage_offset() % _SCALE_BYTES
    ):
        raise ValueError(f"{function}: each page of kv_cache must be contiguous, and aligned to 4 bytes")
    values, scales = kv_cache.flatten(1).split((page_size * head_dim, page_size * _SCALE_BYTES), 1)
    return (
        values.unflatten(1, (page_size, head_dim)),
        scales.view(torch.float32)[..., None],
        None,
        "fp8_e4m3",
        1,
        -1,
    )


def fp8_fp4_paged_mqa_logits(
    q: Any,
    kv_cache: Array,
    weights: Array,
    context_lens: Array,
    block_table: Array,
    schedule_meta: Array,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: Any = torch.float32,
    indices: Array | None = None,
) -> Array:
    """`ridgeline.indexer_logits_paged`, with the result's first two axes merged.

    If `context_lens` has one axis, it gives the length that each sequence's last query sees.
    """
    name = "fp8_fp4_paged_mqa_logits"
    if indices is not None:
        refuse(name, "indices")
    q = _fp8_queries(name, q, 4)
    batch, queries, heads, head_dim = q.shape
    cache = _cache_parts(name, kv_cache, head_dim)
    check_shape(name, "weights", weights, (batch * queries, heads))
    check_tensor(name, "context_lens", context_lens, (1, 2))
    if context_lens.ndim == 1:
        earlier = torch.arange(1 - queries, 1, dtype=context_lens.dtype, device=context_lens.device)
        context_lens = (context_lens[:, None] + earlier).clamp(min=0)
    max_keys = checked_integer(name, "max_context_len", max_context_len, 0)
    logits = _new_logits(name, q, batch * queries, max_keys, logits_dtype)
    if max_keys > 0:
        inputs = (q, cache, weights.unflatten(0, (batch, queries)), block_table, context_lens)
        attributes = indexer_attributes(max_keys, not clean_logits)
        launch(name, _PAGED, inputs, logits.unflatten(0, (batch, queries)), attributes)
    return logits


def fp8_paged_mqa_logits(
    q: Array,
    kv_cache: Array,
    weights: Array,
    context_lens: Array,
    block_table: Array,
    schedule_meta: Array,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Array | None = None,
) -> Array:
    arguments = (kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits)
    return fp8_fp4_paged_mqa_logits((q, None), *arguments, indices=indices)
