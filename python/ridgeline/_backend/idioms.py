"""Patterns that recognise one operation in the several by which models spell it out."""

import math
import re
from typing import Any

import torch
from torch.nn import functional

from ridgeline._backend.nodes import (
    REQUIRED,
    Node,
    arguments,
    derive,
    insert,
    is_last_axis,
    is_node,
    is_number,
    is_tensor,
    name_of,
    region_of,
    replace,
    same_sizes,
    value_of,
)

_CASTS = ("to", "float", "type_as", "type")


def operands(node: Node, name: str) -> list[tuple[Any, Any]]:
    """Of a sum or product, in both orders."""
    given = arguments(node, name, input=REQUIRED, other=REQUIRED)
    return [] if given is None else [(given["input"], given["other"]), (given["other"], given["input"])]


def _beside(node: Node, name: str, number: float) -> Node:
    """The other operand, if one is about that number."""
    pairs = operands(node, name)
    return next(
        (other for other, found in pairs if is_number(found) and math.isclose(found, number, rel_tol=1e-6)),
        None,
    )


def _only_argument(node: Node, name: str) -> Node:
    given = arguments(node, name, input=REQUIRED)
    return given and given["input"]


def _base(node: Node, exponent: int) -> Node:
    given = arguments(node, "pow", input=REQUIRED, exponent=REQUIRED)
    return (
        given["input"] if given and is_number(given["exponent"]) and given["exponent"] == exponent else None
    )


def _before_cast(node: Node) -> Node:
    is_cast = name_of(node) in _CASTS and value_of(node).device == value_of(node.args[0]).device
    return node.args[0] if is_cast and value_of(node.args[0]).is_floating_point() else node


def _replace_in_region(node: Node, earliest: Node, function: Any, *args: Any, **kwargs: Any) -> None:
    """`earliest` is the first of the nodes that the call stands for."""
    if region_of(earliest) == region_of(node):
        replace(node, insert(node, function, *args, like=node, **kwargs))


def recognise_silu(node: Node) -> None:
    """x * sigmoid(x)"""
    for x, other in operands(node, "mul"):
        if is_node(x) and _only_argument(other, "sigmoid") is x and value_of(x).is_floating_point():
            return _replace_in_region(node, other, functional.silu, x)
    return None


def recognise_tanh_gelu(node: Node) -> None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))"""
    for half, rest in operands(node, "mul"):
        x = _beside(half, "mul", 0.5)
        inner = _beside(_only_argument(_beside(rest, "add", 1), "tanh"), "mul", math.sqrt(2 / math.pi))
        for linear, cubic in operands(inner, "add"):
            cube = _beside(cubic, "mul", 0.044715)
            if (
                is_tensor(x)
                and linear is x
                and _base(cube, 3) is x
                and value_of(x).dtype == value_of(node).dtype
            ):
                return _replace_in_region(node, min(half, cube), functional.gelu, x, approximate="tanh")
    return None


def _normalised_by_rms(node: Node) -> tuple[Node, float, Node] | None:
    """x, epsilon and the squares of x * rsqrt(mean(x ** 2) + epsilon)."""
    for x, factor in operands(node, "mul"):
        for average, epsilon in operands(_only_argument(factor, "rsqrt"), "add"):
            mean = arguments(average, "mean", input=REQUIRED, dim=REQUIRED, keepdim=False)
            if mean and is_number(epsilon) and mean["keepdim"] and is_last_axis(mean["dim"], mean["input"]):
                squared = _base(mean["input"], 2)
                if is_tensor(squared) and _before_cast(squared) is _before_cast(x):
                    return (
                        _before_cast(x),
                        epsilon,
                        min(mean["input"], squared if squared is not _before_cast(x) else mean["input"]),
                    )
    return None


def recognise_rms_norm(node: Node) -> None:
    """weight * (x * rsqrt(mean(x ** 2) + epsilon)), perhaps taken in fp32 with or without the weight."""
    for weight, normalised in operands(_before_cast(node), "mul"):
        found = (
            _normalised_by_rms(_before_cast(normalised))
            if is_tensor(weight) and is_tensor(normalised)
            else None
        )
        if found is None:
            continue
        x, epsilon, earliest = found
        columns = value_of(x).shape[-1]
        dtype = value_of(node).dtype
        alike = value_of(x).dtype == dtype and value_of(weight).dtype in (dtype, torch.float32)
        if type(columns) is int and alike and same_sizes(value_of(weight).shape, [columns]):
            return _replace_in_region(node, earliest, functional.rms_norm, x, (columns,), weight, epsilon)
    return None


def recognise_matmul(node: Node) -> None:
    """An einsum of two batches of matrices, the second perhaps transposed."""
    if name_of(node) != "einsum" or node.kwargs or not isinstance(node.args[0], str):
        return
    arrays = node.args[1] if len(node.args) == 2 and not is_node(node.args[1]) else node.args[1:]
    found = re.fullmatch(r"(\w*)(\w)(\w),\1(\w\w)->\1\2(\w)", node.args[0].replace(" ", ""))
    if found is None:
        return
    batch, row, summed, right, column = found.groups()
    distinct = len({*batch, row, summed, column}) == len(batch) + 3
    if not distinct or right not in (summed + column, column + summed):
        return
    a, b = arrays
    # Unlike matmul, einsum would broadcast the axis that is summed.
    if same_sizes(value_of(a).shape[-1:], [value_of(b).shape[right.index(summed) - 2]]):
        b = b if right[0] == summed else derive(node, torch.transpose, b, -1, -2)
        replace(node, insert(node, torch.matmul, a, b, like=node))


def _unscaled(node: Node) -> tuple[Node, float]:
    quotient = arguments(node, "div", input=REQUIRED, other=REQUIRED)
    if quotient and is_number(quotient["other"]) and quotient["other"] != 0:
        return quotient["input"], 1 / quotient["other"]
    return next(
        ((other, factor) for other, factor in operands(node, "mul") if is_number(factor)), (node, 1.0)
    )


def _softmax_input(node: Node) -> Node:
    given = arguments(_before_cast(node), "softmax", input=REQUIRED, dim=REQUIRED, _stacklevel=3, dtype=None)
    return _before_cast(given["input"]) if given and is_last_axis(given["dim"], given["input"]) else None


def recognise_attention(node: Node) -> None:
    """softmax(q @ k * scale + mask) @ v, if nothing else needs the weights."""
    outer = arguments(node, "matmul", input=REQUIRED, other=REQUIRED)
    logits = outer and len(outer["input"].users) == 1 and _softmax_input(outer["input"])
    if not outer or not logits:
        return
    for scaled, mask in [(logits, None), *operands(logits, "add")]:
        scores, scale = _unscaled(scaled)
        inner = arguments(scores, "matmul", input=REQUIRED, other=REQUIRED)
        if inner is None or not same_sizes(value_of(scores).shape, value_of(logits).shape):
            continue
        arrays = [value_of(each) for each in (inner["input"], inner["other"], outer["other"], node)]
        alike = all(
            each.ndim > 2
            and each.dtype == arrays[0].dtype
            and same_sizes(each.shape[:-2], arrays[0].shape[:-2])
            for each in arrays
        )
        mask_suits = mask is None or (
            is_tensor(mask) and value_of(mask).dtype == arrays[0].dtype and value_of(mask).ndim > 1
        )
        if alike and mask_suits and region_of(scores) == region_of(node):
            k = derive(node, torch.transpose, inner["other"], -1, -2)
            _replace_in_region(
                node,
                scores,
                functional.scaled_dot_product_attention,
                inner["input"],
                k,
                outer["other"],
                mask,
                scale=scale,
            )
            return


IDIOMS = (recognise_silu, recognise_tanh_gelu, recognise_rms_norm, recognise_attention)
