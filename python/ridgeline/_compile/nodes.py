"""Reads and edits the nodes of a functional ATen graph."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

Node: TypeAlias = Any
Pattern: TypeAlias = Callable[[Node], None]

aten = torch.ops.aten

# Stands in for a size that depends on data, in estimates of time.
_UNKNOWN_SIZE = 1024


def is_node(argument: Any) -> bool:
    return isinstance(argument, torch.fx.Node)


def operator_of(node: Node) -> Any:
    """Returns the ATen operator without its overload, or else whatever the node calls."""
    if not is_node(node) or node.op != "call_function":
        return None
    return node.target.overloadpacket if isinstance(node.target, torch._ops.OpOverload) else node.target


def calls(node: Node, *functions: Any) -> bool:
    """Whether the node calls one of the functions.

    Each may be one overload of an operator, or all of them.
    """
    called = operator_of(node)
    return called is not None and any(each is called or each is node.target for each in functions)


def is_aten(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.namespace in ("aten", "prims")


@functools.cache
def _parameters(overload: Any) -> dict[str, Any]:
    return {parameter.name: parameter.default_value for parameter in overload._schema.arguments}


def arguments(node: Node, *operators: Any) -> dict[str, Any]:
    """Returns the node's arguments by their schema names, or nothing unless it calls one of the operators."""
    if not calls(node, *operators):
        return {}
    defaults = _parameters(node.target)
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def operands(node: Node, function: Any) -> list[tuple[Any, Any]]:
    """Returns the two operands of an `aten.add` or `aten.mul` in both orders, or else nothing."""
    given = arguments(node, function)
    if not given or given.get("alpha", 1) != 1:
        return []
    first, second = list(given.values())[:2]
    return [(first, second), (second, first)]


def value_of(argument: Any) -> Any:
    """Returns a node's fake tensor, symbol or sequence of them. Its strides may be stale after a rewrite."""
    return argument.meta.get("val") if is_node(argument) else argument


def is_tensor(argument: Any) -> bool:
    return isinstance(value_of(argument), torch.Tensor)


def shape_of(node: Node) -> Any:
    return value_of(node).shape


def dtype_of(node: Node) -> Any:
    return value_of(node).dtype


def tensors_of(node: Node) -> list[Any]:
    value = value_of(node)
    return [each for each in (value if isinstance(value, tuple | list) else [value]) if torch.is_tensor(each)]


def hint(size: Any) -> int:
    """Returns the size in the call that was traced. It adds no guard, so only speed may depend on it."""
    example = size.node.hint if isinstance(size, torch.SymInt) else size
    return _UNKNOWN_SIZE if example is None else int(example)


def is_static(sizes: Iterable[Any]) -> bool:
    return not any(isinstance(size, torch.SymInt) and size.node.expr.free_symbols for size in sizes)


def same_sizes(first: Iterable[Any], second: Iterable[Any]) -> bool:
    """Whether the sizes are provably equal, whatever values their symbols take."""
    first, second = list(first), list(second)
    return len(first) == len(second) and all(
        statically_known_true(one == other) for one, other in zip(first, second, strict=True)
    )


def is_last_axis(axis: Any, node: Node) -> bool:
    return type(axis) is int and axis in (-1, value_of(node).ndim - 1)


def is_used_only_by(node: Node, user: Node) -> bool:
    return is_node(node) and list(node.users) == [user]


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def first_result(node: Node) -> Node | None:
    """Returns the first result of an operator with several, if the graph uses no other."""
    used = [user for user in node.users if user.users]
    return used[0] if len(used) == 1 and calls(used[0], operator.getitem) and used[0].args[1] == 0 else None


def insert(before: Node, function: Any, *args: Any, like: Any = None, **kwargs: Any) -> Node:
    """Inserts a call whose result has the shape and dtype of `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args, kwargs)
    node.meta["val"] = value_of(like)
    return node


def derive(before: Node, function: Any, *args: Any, **kwargs: Any) -> Node:
    """Inserts a call, and runs it on fake tensors to find its result's shape and dtype."""
    fake_args, fake_kwargs = torch.fx.node.map_arg((args, kwargs), value_of)
    return insert(before, function, *args, like=function(*fake_args, **fake_kwargs), **kwargs)


def _source_of_symbol(symbol: Any, before: Node) -> Node:
    def is_symbol(size: Any) -> bool:
        return isinstance(size, torch.SymInt) and size.node.expr == symbol

    for node in before.graph.nodes:
        if node is before:
            break
        if is_symbol(value_of(node)):
            return node
        for axis, size in enumerate(shape_of(node) if is_tensor(node) else ()):
            if is_symbol(size):
                return insert(before, aten.sym_size.int, node, axis, like=size)
    raise LookupError(f"no node of the graph gives the size {symbol}")


def size_arguments(before: Node, sizes: Sequence[Any]) -> list[Any]:
    """Converts sizes into a node's arguments: each symbolic size becomes a node that computes it."""

    def argument(size: Any) -> Any:
        if is_static([size]):
            return int(size)
        tracer = torch.fx.proxy.GraphAppendingTracer(before.graph)
        symbols = sorted(size.node.expr.free_symbols, key=str)
        known = {symbol: torch.fx.Proxy(_source_of_symbol(symbol, before), tracer) for symbol in symbols}
        with before.graph.inserting_before(before):
            node = sympy_interp(PythonReferenceAnalysis, known, size.node.expr).node
        node.meta.setdefault("val", size)
        return node

    return [argument(size) for size in sizes]


def replace(node: Node, replacement: Node) -> None:
    """Replaces every use of the node, and removes whatever only the node needed."""
    if "eager" in node.meta:  # See layouts.py.
        replacement.meta.setdefault("eager", node.meta["eager"])
    node.replace_all_uses_with(replacement, lambda user: user is not replacement)
    discard(node)


def discard(node: Node) -> None:
    pending = [node]
    while pending:
        node = pending.pop()
        if node._erased or node.op == "placeholder":
            continue
        for unused in [user for user in node.users if calls(user, operator.getitem) and not user.users]:
            node.graph.erase_node(unused)
        if not node.users and not has_effects(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def is_random(node: Node) -> bool:
    """Attention is tagged as random even without dropout, so its `dropout_p` decides."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return bool(arguments(node, node.target).get("dropout_p") != 0)


def has_effects(node: Node) -> bool:
    return is_random(node) or bool(node.is_impure(impure_random=False))


def rewrite(graph: Any, *patterns: Pattern) -> None:
    """Offers every call, in order, to each pattern in turn."""
    for node in list(graph.nodes):
        for pattern in patterns:
            if node.op == "call_function" and not node._erased:
                pattern(node)
