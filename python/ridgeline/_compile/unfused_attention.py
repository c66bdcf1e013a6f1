"""The pattern that recognises attention in two matmuls and a softmax, as models and PyTorch spell it out."""

import math
from typing import Any, NamedTuple, TypeAlias

import torch

from ridgeline._compile.attention import as_grouped_query, attend
from ridgeline._compile.constants import evaluated, number_of, unscaled
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    derive,
    dtype_of,
    is_last_axis,
    is_node,
    is_tensor,
    is_used_only_by,
    only_user,
    operands,
    replace,
    same_sizes,
    shape_of,
    value_of,
)
from ridgeline._compile.selection import is_fusible, leave
from ridgeline._compile.views import (
    base_of,
    before_reshapes,
    before_upcast,
    is_cast,
    is_copy,
    is_reshape,
    reshaped,
    transposed,
)

Factors: TypeAlias = list[tuple[Any, int]]  # Scalar factors, each with 1 or -1 as its exponent.


class _Masking(NamedTuple):
    scores: Node
    mask: Node | None = None  # It is additive, or else boolean.
    true_hides: bool = False


def _step_back(node: Node, user: Node, dtype: Any) -> Node | None:
    """Walks back over reshapes that keep the last axis, copies, and casts to that dtype or float32.

    Returns None if any node on the way has a second user.
    """
    columns = shape_of(node)[-1:]
    while is_used_only_by(node, user):
        if not (
            is_reshape(node) or is_copy(node) or (is_cast(node) and dtype_of(node) in (dtype, torch.float32))
        ):
            return node if same_sizes(shape_of(node)[-1:], columns) else None
        node, user = node.args[0], node
    return None


def _is_minus_infinity(filler: Any) -> bool:
    if is_node(filler):
        filler = evaluated(filler) if is_tensor(filler) and not shape_of(filler) else None
    return filler is not None and bool(filler == -math.inf)


def _maskings(logits: Node) -> list[_Masking]:
    """Lists each way in which the node can be read as scores with a mask applied."""
    found = [
        _Masking(scores, mask)
        for scores, mask in operands(logits, aten.add)
        if is_tensor(scores) and is_tensor(mask) and dtype_of(mask).is_floating_point
    ]
    if (given := arguments(logits, aten.masked_fill)) and _is_minus_infinity(given["value"]):
        found.append(_Masking(given["self"], given["mask"], true_hides=True))
    if (given := arguments(logits, aten.where.self)) and _is_minus_infinity(given["other"]):
        found.append(_Masking(given["self"], given["condition"]))
    return [each for each in found if same_sizes(shape_of(each.scores), shape_of(logits))]


def _scores_matmul(scores: Node, user: Node, dtype: Any) -> tuple[Node, Factors] | None:
    """Returns the `bmm` that the scores are a multiple of, and the scalar factors between them."""
    factors = []
    while (found := _step_back(scores, user, dtype)) is not None and (scaling := unscaled(found)):
        scores, user = scaling[0], found
        factors.append(scaling[1:])
    return (found, factors) if calls(found, aten.bmm.default) else None


def _operand(before: Node, flat: Node, batch: Any, factors: Factors) -> Node:
    """Returns an operand of `bmm` with its batch axes restored. Any scalar factor is moved to `factors`."""
    source = before_reshapes(flat)
    if (scaling := unscaled(source)) and dtype_of(scaling[0]) == dtype_of(source):
        source = before_reshapes(scaling[0])
        factors.append(scaling[1:])
    return reshaped(before, source, (*batch, *shape_of(flat)[1:]))


def _in_16_bits(node: Node, heads: list[Node]) -> tuple[Node, list[Node]]:
    """Returns the attention's last node, and its q, k and v.

    PyTorch's math back end upcasts 16-bit inputs to float32, so this looks through those casts.
    """
    cast = only_user(node)
    while is_reshape(cast):
        cast = only_user(cast)
    narrow = [before_upcast(before_reshapes(each)) for each in heads]
    if not is_cast(cast) or {dtype_of(each) for each in narrow} != {dtype_of(cast)}:
        return node, heads
    return cast, [reshaped(node, source, shape_of(each)) for source, each in zip(narrow, heads, strict=True)]


def _fuse(node: Node, softmax: Node, masking: _Masking, user: Node) -> None:
    if (found := _scores_matmul(masking.scores, user, dtype_of(node))) is None:
        return
    matmul, factors = found
    *batch, queries, keys = (1, *shape_of(masking.scores))[-max(2, len(shape_of(masking.scores))) :]
    if not same_sizes(shape_of(matmul), shape_of(node.args[0])) or not same_sizes(
        (queries, keys), shape_of(matmul)[1:]
    ):
        return
    q, k = (_operand(node, flat, batch, factors) for flat in matmul.args)
    v = reshaped(node, before_reshapes(node.args[1]), (*batch, *shape_of(node.args[1])[1:]))
    result, (q, k, v) = _in_16_bits(node, [q, *as_grouped_query(node, transposed(node, k), v)])
    mask = derive(node, aten.logical_not.default, masking.mask) if masking.true_hides else masking.mask
    scale = math.prod((number_of(factor) ** power for factor, power in factors), start=1.0)
    ours = attend(node, q, k, v, mask, False, scale=scale, masked_rows_are_nan=calls(softmax, aten._softmax))
    if ours is not None:
        # Our result is laid out like q, so passing through the flat shape of `bmm` would copy it.
        restored: Node = only_user(result)
        if is_reshape(restored) and same_sizes(shape_of(restored), shape_of(ours)):
            result = restored
            result.meta["eager"] = value_of(result)  # A view has none of its own. See layouts.py.
        replace(result, reshaped(result, ours, shape_of(result)))


def _behind_fusible_work(node: Node) -> Node:
    node = base_of(node)
    while is_fusible(node) and node.all_input_nodes and not calls(node, aten._softmax, aten._safe_softmax):
        node = base_of(node.all_input_nodes[0])
    return node


def recognise_attention(node: Node) -> None:
    """Matches `softmax(q @ k * scale + mask) @ v`, if nothing else needs the softmax's result."""
    softmax: Node = _behind_fusible_work(node.args[0]) if calls(node, aten.bmm.default) else None
    if not calls(softmax, aten._softmax, aten._safe_softmax) or not is_last_axis(softmax.args[1], softmax):
        return
    if softmax == _step_back(node.args[0], node, dtype_of(node)):
        logits = _step_back(softmax.args[0], softmax, dtype_of(node))
        for masking, user in [
            (_Masking(softmax.args[0]), softmax),
            *((each, logits) for each in _maskings(logits)),
        ]:
            if not node._erased:
                _fuse(node, softmax, masking, user)
    if not node._erased and calls(matmul := _behind_fusible_work(softmax.args[0]), aten.bmm.default):
        reason = node.meta.get(
            "left_because", "it is part of a form of attention that Inductor may fuse, and ridgeline cannot"
        )
        for each in (matmul, node):
            leave(each, reason)
