"""Patterns that recognise an activation in the arithmetic by which models spell it out."""

import math
from typing import Any

from ridgeline._compile.constants import is_about
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    dtype_of,
    insert,
    is_tensor,
    operands,
    replace,
)


def only_argument(node: Node, function: Any) -> Node:
    return node.args[0] if calls(node, function) else None


def base_of_power(node: Node, exponent: int) -> Node:
    if given := arguments(node, aten.pow.Tensor_Scalar):
        return given["self"] if is_about(given["exponent"], exponent) else None
    return next((one for one, other in operands(node, aten.mul) if exponent == 2 and one is other), None)


def _beside(node: Node, function: Any, number: float) -> Node:
    """If the node calls `function` with about that number as one operand, returns the other operand."""
    return next((other for other, found in operands(node, function) if is_about(found, number, 1e-6)), None)


def recognise_silu(node: Node) -> None:
    """x * sigmoid(x)"""
    for x, other in operands(node, aten.mul):
        if is_tensor(x) and only_argument(other, aten.sigmoid) is x and dtype_of(x).is_floating_point:
            return replace(node, insert(node, aten.silu.default, x, like=node))
    return None


def recognise_tanh_gelu(node: Node) -> None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))"""
    for half, rest in operands(node, aten.mul):
        x = _beside(half, aten.mul, 0.5)
        if not is_tensor(x) or dtype_of(x) != dtype_of(node) or not dtype_of(x).is_floating_point:
            continue
        inner = _beside(
            only_argument(_beside(rest, aten.add, 1), aten.tanh), aten.mul, math.sqrt(2 / math.pi)
        )
        for linear, cubic in operands(inner, aten.add):
            if linear is x and base_of_power(_beside(cubic, aten.mul, 0.044715), 3) is x:
                return replace(node, insert(node, aten.gelu.default, x, approximate="tanh", like=node))
    return None


IDIOMS = (recognise_silu, recognise_tanh_gelu)
