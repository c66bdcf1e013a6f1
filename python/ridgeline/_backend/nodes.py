"""Reads and edits the nodes of Dynamo's graph, in which one operation has many spellings."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Node: TypeAlias = Any

REQUIRED = object()

_KNOWN_MODULES = (
    "torch",
    "torch.functional",
    "torch.nn.functional",
    *(f"torch._C._{part}" for part in ("nn", "linalg", "fft", "special")),
    "_operator",
    "math",
)
# As Dynamo spells `.T` and `.mT`, in one release or another.
_TRANSPOSES = (getattr, torch.ops.aten.numpy_T, torch.ops.aten.mT)
_USUAL_NAMES = {
    "truediv": "div",
    "true_divide": "div",
    "multiply": "mul",
    "iadd": "add_",
    "isub": "sub_",
    "imul": "mul_",
    "itruediv": "div_",
    "bmm": "matmul",
    "mm": "matmul",
    "concat": "cat",
}


def is_node(argument: Any) -> bool:
    return isinstance(argument, torch.fx.Node)


def is_ours(node: Node) -> bool:
    return is_node(node) and str(getattr(node.target, "__module__", "")).startswith("ridgeline")


def name_of(node: Node) -> str | None:
    """Of one of PyTorch's or Python's own operations."""
    if not is_node(node):
        return None
    if node.op == "call_method":
        name = node.target
    elif node.op == "call_function" and (
        node.target in _TRANSPOSES or getattr(node.target, "__module__", None) in _KNOWN_MODULES
    ):
        name = node.target.__name__
    else:
        return None
    return str(_USUAL_NAMES.get(name, name))


def calls(node: Node, *functions: Callable[..., Any]) -> bool:
    return is_node(node) and node.op == "call_function" and node.target in functions


def arguments(node: Node, *names: str, **parameters: Any) -> dict[str, Any] | None:
    """By name, if the node is one of those operations, and these are its parameters and their defaults."""
    if name_of(node) not in names or len(node.args) > len(parameters) or set(node.kwargs) - set(parameters):
        return None
    bound = {**parameters, **dict(zip(parameters, node.args, strict=False)), **node.kwargs}
    return None if any(value is REQUIRED for value in bound.values()) else bound


def value_of(argument: Any) -> Any:
    """A node's is a fake tensor, a symbol or a tuple of them, with the strides from before any rewriting."""
    return argument.meta.get("example_value") if is_node(argument) else argument


def is_tensor(argument: Any) -> bool:
    return isinstance(value_of(argument), torch.Tensor)


def tensors_of(node: Node) -> list[Any]:
    values = torch.utils._pytree.tree_leaves(value_of(node))
    return [value for value in values if isinstance(value, torch.Tensor)]


def is_number(argument: Any) -> bool:
    return type(argument) in (int, float)


def same_sizes(first: Iterable[Any], second: Iterable[Any]) -> bool:
    """Whatever values their symbols take."""
    first, second = list(first), list(second)
    return len(first) == len(second) and all(
        statically_known_true(one == other) for one, other in zip(first, second, strict=True)
    )


def is_last_axis(axis: Any, node: Node) -> bool:
    return type(axis) is int and axis in (-1, value_of(node).ndim - 1)


def region_of(node: Node) -> int:
    """Nothing is written in place, and no mode changes, between nodes of one region."""
    return int(node.meta["region"])


def feeds_only(node: Node, user: Node) -> bool:
    return is_node(node) and list(node.users) == [user] and region_of(node) == region_of(user)


def insert(before: Node, function: Callable[..., Any], *args: Any, like: Node = None, **kwargs: Any) -> Node:
    """A new call, whose result has the shape and type of `like`'s."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args, kwargs)
    node.meta["region"] = before.meta["region"]
    node.meta["example_value"] = value_of(like)
    return node


def derive(before: Node, function: Callable[..., Any], *args: Any) -> Node:
    """A new call of one of PyTorch's operations, whose fake result is worked out."""
    return insert(before, function, *args, like=function(*torch.fx.node.map_arg(args, value_of)))


def replace(node: Node, replacement: Node) -> None:
    """And removes whatever only the node needed."""
    node.replace_all_uses_with(replacement, lambda user: user is not replacement)
    discard(node)


def discard(node: Node) -> None:
    if node.users or node._erased or node.op == "placeholder" or node.meta.get("has_effects"):
        return
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for source in inputs:
        discard(source)


def rewrite(graph: Any, *patterns: Callable[[Node], None]) -> None:
    """Offers every node, in order, to each pattern in turn."""
    for node in list(graph.nodes):
        for pattern in patterns:
            if not node._erased and not node.meta.get("has_effects"):
                pattern(node)
