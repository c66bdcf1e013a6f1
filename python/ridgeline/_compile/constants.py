"""Finds the values that are known before a graph runs: Python's numbers, and tensors made from no input."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_float

from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    dtype_of,
    has_effects,
    is_aten,
    is_node,
    is_tensor,
    operands,
    value_of,
)

_UNINITIALISED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


def note_symbols(graph: Any, traced: Sequence[Any]) -> None:
    """Records each input's symbol.

    Under `dynamic=True`, a Python float becomes an input: a one-element tensor that remembers its symbol.
    """
    for node, given in zip(graph.find_nodes(op="placeholder"), traced, strict=True):
        node.meta["symbol"] = getattr(given, "item_memo", given)


def _symbol_of(node: Node) -> Any:
    symbol = node.meta.get("symbol")
    return (
        symbol if isinstance(symbol, torch.SymFloat | torch.SymInt) and symbol.node.hint is not None else None
    )


def _ancestry(node: Node, allows: Callable[[Node], bool]) -> list[Node]:
    """Returns the node and its ancestors in order, or nothing if any is not allowed or has side effects."""
    found, pending = {node}, [node]
    while pending:
        each = pending.pop()
        if each.op == "call_function":
            is_python = getattr(each.target, "__module__", "") in ("_operator", "math", "torch")
            if not (is_aten(each) or is_python) or has_effects(each) or calls(each, *_UNINITIALISED):
                return []
        if not allows(each):
            return []
        pending += [source for source in each.all_input_nodes if source not in found]
        found.update(each.all_input_nodes)
    return sorted(found)


def _run(nodes: list[Node]) -> Any:
    """Evaluates the nodes. Symbolic inputs get the values that they had in the call that was traced."""
    values: dict[Node, Any] = {}
    for each in nodes:
        if each.op == "placeholder":
            example = _symbol_of(each).node.hint
            values[each] = (
                torch.tensor(example, dtype=torch.float64, device="cpu") if is_tensor(each) else example
            )
        elif each.op == "get_attr":
            values[each] = getattr(each.graph.owning_module, each.target)
        else:
            args, kwargs = torch.fx.node.map_arg((each.args, each.kwargs), values.__getitem__)
            values[each] = each.target(*args, **kwargs)
    return values[nodes[-1]]


def evaluated(node: Node, at_example_sizes: bool = False) -> Any:
    """Returns the node's concrete value, or None if it depends on an input."""

    def allows(each: Node) -> bool:
        return each.op != "placeholder" or (
            at_example_sizes and not is_tensor(each) and _symbol_of(each) is not None
        )

    nodes = _ancestry(node, allows)
    return _run(nodes) if nodes else None


def _float_arithmetic(argument: Any) -> list[Node]:
    """Returns the nodes that compute the argument from symbolic floats, if it is such a number."""

    def allows(each: Node) -> bool:
        is_scalar = is_tensor(each) and value_of(each).is_cpu and value_of(each).ndim == 0
        return is_scalar and (each.op != "placeholder" or isinstance(_symbol_of(each), torch.SymFloat))

    nodes = (
        _ancestry(argument, allows) if is_tensor(argument) and dtype_of(argument).is_floating_point else []
    )
    return nodes if any(each.op == "placeholder" for each in nodes) else []


def is_number(argument: Any) -> bool:
    return type(argument) in (int, float) or bool(_float_arithmetic(argument))


def number_of(argument: Any) -> float:
    """Returns the value.

    For symbolic floats it adds guards, so the graph holds only for their present values.
    """
    if not (nodes := _float_arithmetic(argument)):
        return float(argument)
    for each in nodes:
        if each.op == "placeholder":
            guard_float(_symbol_of(each))
    return float(_run(nodes))


def is_about(argument: Any, number: float, tolerance: float = 0.0) -> bool:
    """Whether the argument is close to the number. It adds guards only if the answer is yes."""
    if not is_number(argument):
        return False
    example = float(_run(_float_arithmetic(argument))) if is_node(argument) else argument
    return math.isclose(example, number, rel_tol=tolerance) and number_of(argument) == example


def unscaled(node: Node) -> tuple[Node, Any, int] | None:
    """Matches a multiplication or division by a number.

    Returns the other operand, the number, and the number's exponent, which is 1 or -1.
    """
    quotient = arguments(node, aten.div.Tensor, aten.div.Scalar, aten.true_divide)
    if quotient and is_number(quotient["other"]) and not is_about(quotient["other"], 0):
        return quotient["self"], quotient["other"], -1
    return next(((other, factor, 1) for other, factor in operands(node, aten.mul) if is_number(factor)), None)
