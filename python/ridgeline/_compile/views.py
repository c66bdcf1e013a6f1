"""Looks through views, copies and casts, to the operation behind them."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ridgeline._compile.nodes import (
    Node,
    aten,
    calls,
    derive,
    dtype_of,
    insert,
    is_node,
    is_tensor,
    is_used_only_by,
    same_sizes,
    shape_of,
    size_arguments,
    value_of,
)

_RESHAPES = (
    aten.view.default,
    aten._unsafe_view,
    aten.reshape,
    aten.unsqueeze,
    aten.squeeze,
    aten.alias,
    aten.detach,
)


def is_view(node: Node) -> bool:
    """Whether its result may share the memory of its first argument."""
    if calls(node, operator.getitem):
        return is_view(node.args[0])
    return calls(node, aten._unsafe_view) or (is_node(node) and getattr(node.target, "is_view", False))


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def readers_of(node: Node) -> Iterator[Node]:
    """Yields the node's users, looking through views to their own users."""
    for user in node.users:
        if is_view(user) or calls(user, operator.getitem):
            yield from readers_of(user)
        else:
            yield user


def permutation(view: Node) -> list[int] | None:
    """Returns the source's axis for each axis of the view, or None if the view is not a permutation."""
    if not calls(view, aten.permute, aten.transpose, aten.t) or value_of(view).ndim == 0:
        return None
    axes = list(range(value_of(view).ndim))
    if calls(view, aten.permute):
        return [axes[axis] for axis in view.args[1]]
    first, second = view.args[1:] or (0, -1)
    axes[first], axes[second] = axes[second], axes[first]
    return axes


def is_reshape(node: Node) -> bool:
    """Whether it is a view of the same elements in the same order."""
    if calls(node, aten.expand, aten.slice):
        return same_sizes([value_of(node).numel()], [value_of(node.args[0]).numel()])
    if order := permutation(node):
        moved = [
            axis for axis, size in zip(order, shape_of(node), strict=True) if not same_sizes([size], [1])
        ]
        return moved == sorted(moved)
    return calls(node, *_RESHAPES)


def is_cast(node: Node) -> bool:
    """From one floating-point type to another, on one device."""
    if not calls(node, aten._to_copy, torch.ops.prims.convert_element_type) or node.kwargs.get("pin_memory"):
        return False
    before, after = value_of(node.args[0]), value_of(node)
    return bool(
        is_tensor(node.args[0])
        and (before.device, before.layout) == (after.device, after.layout)
        and before.is_floating_point()
        and after.is_floating_point()
    )


def is_copy(node: Node) -> bool:
    """Whether it changes nothing but the layout."""
    return calls(node, aten.clone) or (is_cast(node) and dtype_of(node) == dtype_of(node.args[0]))


def before_upcast(node: Node) -> Node:
    """Returns the 16-bit tensor that a float32 one was upcast from, or else the node itself."""
    is_upcast = is_cast(node) and dtype_of(node) == torch.float32 and dtype_of(node.args[0]).itemsize == 2
    return node.args[0] if is_upcast else node


def before_reshapes(node: Node) -> Node:
    """Returns the earliest node that holds the same elements in the same order."""
    while is_reshape(node) or is_copy(node):
        node = node.args[0]
    return node


def reshaped(before: Node, array: Node, shape: Sequence[Any]) -> Node:
    source = array
    while True:
        if same_sizes(shape_of(source), shape):
            return source
        if not calls(source, aten.reshape):
            break
        source = source.args[0]
    like = value_of(array).new_empty(shape)
    return insert(before, aten.reshape.default, source, size_arguments(before, shape), like=like)


def transposed(before: Node, matrices: Node) -> Node:
    rank = value_of(matrices).ndim
    if permutation(matrices) == [*range(rank - 2), rank - 1, rank - 2]:
        return matrices.args[0]
    return derive(before, aten.transpose.int, matrices, -2, -1)


def behind_views(node: Node, user: Node = None) -> list[Node]:
    """Returns the chain of reshapes and permutations that ends at the node, with its source first.

    The chain is empty if any link has a second user. If `user` is None, the node itself may have any users.
    """
    chain = []
    while is_node(node) and is_tensor(node) and (user is None or is_used_only_by(node, user)):
        chain.append(node)
        if not (is_reshape(node) or permutation(node)):
            return chain[::-1]
        node, user = node.args[0], node
    return []


def keeps_rows(chain: Sequence[Node]) -> bool:
    """Whether each row of the chain's source is a row of its end, in the same order."""
    return all(map(is_reshape, chain[1:])) and same_sizes(shape_of(chain[0])[-1:], shape_of(chain[-1])[-1:])


def undone(chain: Sequence[Node], array: Node, before: Node) -> Node:
    """Applies the chain's inverse to an array of the chain's last shape, to arrange it like the source."""
    for view in chain[:0:-1]:
        if order := permutation(view):
            array = derive(
                before, aten.permute.default, array, [order.index(axis) for axis in range(len(order))]
            )
        else:
            array = reshaped(before, array, shape_of(view.args[0]))
    return array
