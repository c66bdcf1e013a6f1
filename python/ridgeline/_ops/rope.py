"""Rotary position embedding. Values are turned in fp32, and rounded once."""

from ridgeline._ops.dispatch import call
from ridgeline._ops.schema import INDEX_OF, Array

__all__ = ["rope", "rope_and_cache"]

_ROPE, _ROPE_AND_CACHE = INDEX_OF["rope"], INDEX_OF["rope_and_cache"]


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: bool = False,
    full_tables: bool = False,
    norm: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: Array | None = None,
) -> Array:
    """Rotates the first d values of each head in pairs, and copies the rest.

    Args:
        x: `[..., head_dim]`.
        cos, sin: `[..., d / 2]`, in any of the three dtypes. They broadcast against x's leading axes.
        interleaved: pair i is values `2i` and `2i + 1`, as in GPT-J. Otherwise it is `i` and `i + d / 2`.
        full_tables: `cos` and `sin` are `[..., d]`, with an entry for each value, as in transformers.
        norm: `[head_dim]`. Each head first gets an RMS norm with `eps`, whose weight is
            `norm + weight_offset`. With `[heads * head_dim]`, one norm spans x's last two axes, as in Wan.
        out: where to write. It may be exactly x.

    Returns:
        `out`, or a new array in x's dtype, whose axes have the same order in memory as x's.
    """
    return call(_ROPE, (x, cos, sin, norm), out, (interleaved, full_tables, eps, weight_offset))


def rope_and_cache(
    q: Array,
    k: Array,
    v: Array,
    cos: Array | None,
    sin: Array | None,
    positions: Array | None,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    interleaved: bool = False,
    full_tables: bool = False,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: Array | None = None,
) -> Array:
    """`rope` of q and k, in one launch that also writes k and v to a paged cache. Returns q's result.

    Args:
        q, k, v: `[tokens, heads, head_dim]`. They are not changed.
        cos, sin: `[positions, d / 2]`, or None for a layer that does not rotate.
        positions: int32 or int64 `[tokens]`, each token's row of the tables. With None, token i has row i.
        k_cache, v_cache: `[pages, page_size, kv_heads, head_dim]`, in any strides.
        slots: int32 or int64 `[tokens]`: `page * page_size + place`, or -1 to write nothing.
        q_norm, k_norm: as `rope`'s `norm`.
        out: where to write q's result. It may be exactly q.
    """
    inputs = (q, k, v, cos, sin, positions, k_cache, v_cache, slots, q_norm, k_norm)
    return call(_ROPE_AND_CACHE, inputs, out, (interleaved, full_tables, eps, weight_offset))
