"""Patterns that turn PyTorch's matrix multiplications into ours."""

import math
from typing import Any

import torch

from ridgeline._compile import kernels
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    derive,
    dtype_of,
    hint,
    insert,
    is_static,
    replace,
    same_sizes,
    shape_of,
    value_of,
)
from ridgeline._compile.selection import leave, takes
from ridgeline._compile.views import before_reshapes, reshaped, transposed

# With more rows, cuBLAS is faster if a scale covers a whole row or tensor.
_MOST_ROWS_OF_FP8 = 128
_FP8_BLOCK = 128
_MANY_MATRICES = 512
# Our split-K stays within one cluster, so a matmul with so long a K and so few results leaves most SMs idle.
_LONG_K = 1 << 15
_FEW_RESULTS = 1 << 17


def _is_ours_faster(node: Node, function: Any) -> bool:
    if not value_of(node).is_cuda or function is kernels.grouped_linear:
        return True
    *batch, m, n = (1, 1, *map(hint, shape_of(node)))
    k = hint(shape_of(node.args[1 if calls(node, aten.addmm, aten.baddbmm) else 0])[-1])
    if function is not kernels.linear and math.prod(batch) >= _MANY_MATRICES:
        return leave(node, "cuBLAS is faster on a batch of many matrices")
    if k >= _LONG_K and math.prod(batch) * m * n <= _FEW_RESULTS:
        return leave(node, "cuBLAS is faster where K is very long and the result small")
    return True


def _lower(node: Node, function: Any, *plain: Node, **settings: Any) -> None:
    if takes(node, function, settings, node, *plain) and _is_ours_faster(node, function):
        replace(node, insert(node, function, **settings, like=node))


def _lower_linear(node: Node, x: Node, matrix: Node, bias: Node = None) -> None:
    _lower(node, kernels.linear, x, matrix, bias, x=x, weight=transposed(node, matrix), bias=bias)


def lower_mm(node: Node) -> None:
    if calls(node, aten.mm.default):
        _lower_linear(node, *node.args)
    elif calls(node, aten.mv.default):
        _lower(node, kernels.linear, *node.args, x=node.args[1], weight=node.args[0], bias=None)


def lower_addmm(node: Node) -> None:
    if not (given := arguments(node, aten.addmm.default, aten.baddbmm.default)):
        return
    c, a, b, beta, alpha = given.values()
    if calls(node, aten.addmm) and alpha == beta == 1 and same_sizes(shape_of(c), shape_of(node)[1:]):
        _lower_linear(node, a, b, c)
    # With an alpha of 0, BLAS does not read a and b.
    elif alpha != 0:
        _lower(node, kernels.addmm, c, a, b, c=c, a=a, b=b, alpha=alpha, beta=beta)


def _with_batch_axes(matrices: Node) -> Node:
    """Undoes the flattening of batch axes that `matmul` does for `bmm`, which may copy an operand."""
    source = before_reshapes(matrices)
    return source if same_sizes(shape_of(source)[-2:], shape_of(matrices)[-2:]) else matrices


def lower_bmm(node: Node) -> None:
    if not calls(node, aten.bmm.default) or "left_because" in node.meta:
        return
    a, b = map(_with_batch_axes, node.args)
    function: Any
    shared = b.args[0] if calls(b, aten.expand) else b
    if value_of(shared).ndim == 2 and same_sizes(shape_of(shared), shape_of(b)[-2:]):
        function, settings = kernels.linear, {"x": a, "weight": transposed(node, shared), "bias": None}
    else:
        if not same_sizes(shape_of(a)[:-2], shape_of(b)[:-2]):
            a, b = node.args
        function, settings = kernels.matmul, {"a": a, "b": b}
    if takes(node, function, settings, node, a, b) and _is_ours_faster(node, function):
        like = value_of(node).new_empty((*shape_of(a)[:-1], shape_of(node)[-1]))
        replace(node, reshaped(node, insert(node, function, **settings, like=like), shape_of(node)))


def lower_grouped_mm(node: Node) -> None:
    """Lowers the form that a mixture of experts uses: groups of rows, each with its own weight."""
    given = arguments(node, aten._grouped_mm)
    if not given or given["offs"] is None or given["bias"] is not None:
        return
    x, matrices = given["self"], given["mat2"]
    if (value_of(x).ndim, value_of(matrices).ndim) == (2, 3) and dtype_of(node) == dtype_of(x):
        # PyTorch's offsets are where the groups end. Ours also say where the first begins.
        offsets = derive(node, aten.constant_pad_nd.default, given["offs"], [1, 0])
        _lower(node, kernels.grouped_linear, x, x=x, weight=transposed(node, matrices), offsets=offsets)


def _block_of(scales: Node, matrix: Node) -> tuple[int, int] | None:
    """Returns the block that each scale covers in a [rows, K] matrix, or None if no known block fits."""
    rows, columns = shape_of(matrix)
    if same_sizes([value_of(scales).numel()], [1]):
        return -1, -1
    if same_sizes(shape_of(scales), (rows, 1)):
        return 1, -1
    for height in (1, _FP8_BLOCK):
        if same_sizes(
            shape_of(scales), ((rows + height - 1) // height, (columns + _FP8_BLOCK - 1) // _FP8_BLOCK)
        ):
            return height, _FP8_BLOCK
    return None


def lower_scaled_mm(node: Node) -> None:
    if not (given := arguments(node, aten._scaled_mm.default)):
        return
    x, x_scales, weight_scales = given["self"], given["scale_a"], given["scale_b"]
    is_e4m3 = dtype_of(x) == dtype_of(given["mat2"]) == torch.float8_e4m3fn
    if not is_e4m3 or given["scale_result"] is not None or not is_static(shape_of(given["mat2"])):
        return
    weight = transposed(node, given["mat2"])
    if value_of(weight_scales).ndim == 2:
        weight_scales = transposed(node, weight_scales)
    x_block, weight_block = _block_of(x_scales, x), _block_of(weight_scales, weight)
    if not (x_block and weight_block and dtype_of(x_scales) == dtype_of(weight_scales) == torch.float32):
        return
    if value_of(x).is_cuda and x_block[1] == -1 and hint(shape_of(x)[0]) > _MOST_ROWS_OF_FP8:
        leave(node, f"with over {_MOST_ROWS_OF_FP8} rows and no scales along K, cuBLAS is faster")
        return
    settings = {
        **{"x": x, "x_scales": x_scales, "x_block": x_block},
        **{"weight": weight, "weight_scales": weight_scales, "weight_block": weight_block},
        **{"bias": given["bias"], "dtype": dtype_of(node), "fast_accum": given["use_fast_accum"]},
    }
    if takes(node, kernels.scaled_linear, settings):
        replace(node, insert(node, kernels.scaled_linear, **settings, like=node))


MATMULS = (lower_mm, lower_addmm, lower_bmm, lower_grouped_mm, lower_scaled_mm)
