"""The pattern that lowers PyTorch's fused attention to ours, with the fewest KV heads and simplest mask."""

import math
from typing import Any

import torch

from ridgeline._compile import kernels
from ridgeline._compile.constants import evaluated
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    first_result,
    hint,
    insert,
    is_static,
    replace,
    same_sizes,
    shape_of,
    value_of,
)
from ridgeline._compile.selection import ATTENTIONS, leave, takes
from ridgeline._compile.views import (
    before_reshapes,
    is_copy,
    reshaped,
)

_LARGEST_FAST_HEADS = (576, 512)  # Of q, and of v.
_LARGEST_HEAD = 576
_FEW_QUERIES = 16
_FEW_KEYS = 512


def _unrepeated(heads: Node) -> Node | None:
    """Returns the `[..., kv_heads, 1, keys, head_dim]` tensor that `heads` is an expanded reshape of."""
    expanded = before_reshapes(heads)
    if not calls(expanded, aten.expand) or not 3 < value_of(expanded).ndim == value_of(heads).ndim + 1:
        return None
    *batch, kv_heads, repeats, keys, size = shape_of(expanded)
    is_grouped = same_sizes(shape_of(expanded.args[0]), (*batch, kv_heads, 1, keys, size))
    return (
        expanded.args[0]
        if is_grouped and same_sizes(shape_of(heads), (*batch, kv_heads * repeats, keys, size))
        else None
    )


def as_grouped_query(before: Node, k: Node, v: Node) -> tuple[Node, Node]:
    """Undoes any repetition of the KV heads.

    Our kernel does grouped-query attention, so the cache needs no copy.
    """
    few_k, few_v = _unrepeated(k), _unrepeated(v)
    if few_k is None or few_v is None or not same_sizes(shape_of(few_k)[:-1], shape_of(few_v)[:-1]):
        return k, v
    k, v = (
        reshaped(before, before_reshapes(few), (*shape_of(few)[:-3], *shape_of(few)[-2:]))
        for few in (few_k, few_v)
    )
    return k, v


def _filler(node: Node) -> Any:
    return node.args[0] if calls(node, aten.scalar_tensor) else None


def _as_given(mask: Node) -> Node:
    """Returns the mask as the user gave it, before PyTorch made it additive, padded it and expanded it."""
    while calls(mask, aten.expand) or is_copy(mask):
        mask = mask.args[0]
    cut = arguments(mask, aten.slice)
    padding = arguments(cut.get("self"), aten.constant_pad_nd)
    if (
        padding
        and not cut["start"]
        and cut["step"] == 1
        and len(padding["pad"]) == 2
        and padding["pad"][0] == 0
    ):
        mask = padding["self"] if same_sizes(shape_of(padding["self"]), shape_of(mask)) else mask
    choice = arguments(mask, aten.where.self)
    if choice and (_filler(choice["self"]), _filler(choice["other"])) == (0, -math.inf):
        return choice["condition"]
    return mask


def _simplified(mask: Node | None, is_causal: bool, queries: Any, keys: Any) -> tuple[Node | None, bool]:
    """Drops a constant mask that hides nothing, or replaces it with `is_causal` if it is the causal mask."""
    if mask is None:
        return None, is_causal
    mask = _as_given(mask)
    if "known" not in mask.meta:
        mask.meta["known"] = _kind_of(evaluated(mask))
    if mask.meta["known"] == "empty":
        return None, is_causal
    if mask.meta["known"] == "causal" and same_sizes(shape_of(mask)[-2:], (queries, keys)):
        return None, True
    return mask, is_causal


def _kind_of(mask: Any) -> str:
    if mask is None:
        return "other"
    visible = mask if mask.dtype == torch.bool else mask == 0
    if visible.all():
        return "empty"
    # Models, and PyTorch for cuDNN, also hide a key with the lowest finite value of float16 or a wider dtype.
    hides = mask.dtype == torch.bool or bool((visible | (mask <= torch.finfo(torch.float16).min)).all())
    is_causal = hides and mask.ndim > 1 and torch.equal(visible, torch.ones_like(visible).tril_())
    return "causal" if is_causal else "other"


def attend(
    node: Node, q: Node, k: Node, v: Node, mask: Node | None, is_causal: bool, **settings: Any
) -> Node | None:
    """Inserts a call of our attention before the node. Returns None if the node is left to PyTorch."""
    sizes = (shape_of(q)[-1], shape_of(v)[-1])
    if value_of(q).is_cuda and any(
        hint(size) > most for size, most in zip(sizes, _LARGEST_FAST_HEADS, strict=True)
    ):
        leave(
            node,
            "on a GPU, ridgeline is fast only for heads of up to {}, and {} in v".format(
                *_LARGEST_FAST_HEADS
            ),
        )
        return None
    mask, is_causal = _simplified(mask, is_causal, shape_of(q)[-2], shape_of(k)[-2])
    if mask is None:
        settings.pop("masked_rows_are_nan", None)
    settings |= {"q": q, "k": k, "v": v, "mask": mask, "is_causal": is_causal}
    if not takes(node, kernels.attention, settings, q, k, v):
        return None
    # For a symbolic head_dim this adds a guard, so that a larger one triggers a recompile. A plain comparison
    # would also bound the symbol. Inductor would then size a head's reductions by that bound, and Triton can
    # take minutes to compile such blocks.
    if not all(torch.sym_max(size, _LARGEST_HEAD) == _LARGEST_HEAD for size in sizes):
        return None
    return insert(
        node, kernels.attention, **settings, like=value_of(q).new_empty((*shape_of(q)[:-1], sizes[1]))
    )


def _stays_in_cudnn(node: Node, mask: Node | None, q: Node, k: Node, is_grouped: bool) -> bool:
    """Whether cuDNN is faster.

    A bias doubles our time or worse, and costs cuDNN less unless the number of keys is odd.
    """
    queries, keys = shape_of(q)[-2], shape_of(k)[-2]
    mask = _simplified(mask, False, queries, keys)[0]
    if not calls(node, aten._scaled_dot_product_cudnn_attention) or mask is None:
        return False
    # A mask that the heads share nearly always only hides keys, and we skip those.
    shared = len(shape_of(mask)) < 3 or hint(shape_of(mask)[-3]) == 1 or hint(value_of(mask).stride(-3)) == 0
    if shared and hint(keys) > _FEW_KEYS:
        return False
    # We win at decoding: we need no new plan for each cache length, and read shared keys once for several
    # queries.
    if hint(queries) <= _FEW_QUERIES and (not is_static([keys]) or (is_grouped and hint(queries) > 1)):
        return False
    return hint(keys) % 2 == 0


def lower_fused_attention(node: Node) -> None:
    if not (given := arguments(node, *ATTENTIONS)):
        return
    q, k, v = given["query"], given["key"], given["value"]
    if given["dropout_p"] != 0:
        leave(node, "it has dropout")
    elif (result := first_result(node)) is None:
        leave(node, "the graph uses its other results")
    elif (
        calls(node, aten._scaled_dot_product_flash_attention)
        and given["is_causal"]
        and not same_sizes(shape_of(q)[-2:-1], shape_of(k)[-2:-1])
    ):
        leave(node, "its causal mask starts from the last key")
    else:
        mask = given.get("attn_mask", given.get("attn_bias"))
        few_k, few_v = as_grouped_query(node, k, v)
        if _stays_in_cudnn(
            node, mask, q, k, is_grouped=not same_sizes(shape_of(few_k)[:-2], shape_of(q)[:-2])
        ):
            leave(node, "cuDNN is faster with a bias, or with a mask on few keys")
            # cuDNN does grouped-query attention too, so it also gets the unrepeated heads.
            node.args = (q, few_k, few_v, *node.args[3:])
        elif (
            ours := attend(node, q, few_k, few_v, mask, given["is_causal"], scale=given["scale"])
        ) is not None:
            replace(result, ours)
