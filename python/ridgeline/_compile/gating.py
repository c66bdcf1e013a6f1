"""The pattern that folds a gate, or LayerScale, into the linear layer whose result it multiplies."""

import math

import torch

from ridgeline._compile import kernels
from ridgeline._compile.fusion import is_bare
from ridgeline._compile.nodes import (
    Node,
    aten,
    dtype_of,
    hint,
    insert,
    is_tensor,
    is_used_only_by,
    only_user,
    operands,
    replace,
    same_sizes,
    shape_of,
    value_of,
)
from ridgeline._compile.views import before_upcast, behind_views, is_cast, keeps_rows, reshaped

# With fewer rows for each gate, the GPU's fastest kernels are ones that take no scale.
_LEAST_ROWS = 64


def _is_gate(factor: Node, result: Node) -> bool:
    """Whether it has a value for each column, which all rows of an image share."""
    if (
        not is_tensor(factor)
        or value_of(factor).device != value_of(result).device
        or value_of(result).ndim < 2
    ):
        return False
    *images, rows, columns = (1, *shape_of(factor)) if value_of(factor).ndim else (1, 1)
    rows_each = math.prod(map(hint, shape_of(result)[:-1])) // max(math.prod(map(hint, images)), 1)
    return (
        same_sizes((rows, columns), (1, shape_of(result)[-1]))
        and dtype_of(factor) in (dtype_of(result), torch.float32)
        and rows_each >= (_LEAST_ROWS if value_of(result).is_cuda else 2)
    )


def _rounded_sum(product: Node, like: Node) -> tuple[Node, dict[str, Node]] | None:
    """Follows a float32 product to its cast back, through any residual. Returns the cast and that."""
    user, settings = only_user(product), {}
    for own, term in operands(user, aten.add):
        if (
            own is product
            and is_tensor(term)
            and term is not product
            and same_sizes(shape_of(user), shape_of(product))
        ):
            if (dtype_of(before_upcast(term)), value_of(term).device) != (
                dtype_of(like),
                value_of(like).device,
            ):
                return None
            user, settings = only_user(user), {"residual": before_upcast(term)}
            break
    return (user, settings) if is_cast(user) and dtype_of(user) == dtype_of(like) else None


def fuse_scale(node: Node) -> None:
    for own, gate in operands(node, aten.mul):
        narrow = before_upcast(own)
        chain = behind_views(narrow, node if narrow is own else own) if is_used_only_by(own, node) else []
        if (
            not chain
            or not is_bare(layer := chain[0], kernels.linear, kernels.scaled_linear)
            or not keeps_rows(chain)
        ):
            continue
        if own is gate or not _is_gate(gate, narrow) or not same_sizes(shape_of(node), shape_of(own)):
            continue
        ending = (node, {}) if dtype_of(node) == dtype_of(layer) else _rounded_sum(node, layer)
        if ending is None or (len(chain) > 1 and layer.target is kernels.scaled_linear):
            continue
        result, x = ending[0], layer.kwargs["x"]
        x = reshaped(result, x, (*shape_of(node)[:-1], shape_of(x)[-1]))
        settings = {**layer.kwargs, "x": x, "scale": gate, **ending[1]}
        return replace(result, insert(result, layer.target, **settings, like=result))
    return None
