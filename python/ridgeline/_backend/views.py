"""Finds the product behind a chain of views, so that what follows the chain can go into its epilogue."""

import torch

from ridgeline._backend.nodes import Node, derive, feeds_only, is_tensor, name_of, value_of

_RESHAPES = ("reshape", "flatten", "unflatten", "unsqueeze", "squeeze")


def _permutation(view: Node) -> list[int] | None:
    """For each axis of the view, that of its source."""
    axes = list(range(value_of(view).ndim))
    given = view.args[1:]
    if len(given) == 1 and isinstance(given[0], tuple | list):
        given = given[0]
    if view.kwargs or not axes or not all(type(axis) is int for axis in given):
        return None
    if name_of(view) == "permute":
        return [axes[axis] for axis in given]
    if name_of(view) != "transpose":
        return None
    first, second = given
    axes[first], axes[second] = axes[second], axes[first]
    return axes


def behind_views(node: Node, user: Node = None) -> list[Node]:
    """The node and whatever it is a view of, the source first. Empty unless nothing else uses any of them.

    With no user, the node itself may have any.
    """
    chain = []
    while is_tensor(node) and (user is None or feeds_only(node, user)):
        chain.append(node)
        if not (name_of(node) and node.args and (name_of(node) in _RESHAPES or _permutation(node))):
            return chain[::-1]
        node, user = node.args[0], node
    return []


def can_undo(chain: list[Node]) -> bool:
    """A reshape is undone by another, in which one size may be left open."""
    return all(
        _permutation(view) or sum(type(size) is not int for size in value_of(view.args[0]).shape) <= 1
        for view in chain[1:]
    )


def undone(chain: list[Node], array: Node, before: Node) -> Node:
    """An array of the chain's last shape, arranged like its source."""
    for view in chain[:0:-1]:
        if order := _permutation(view):
            array = derive(before, torch.permute, array, [order.index(axis) for axis in range(len(order))])
        else:
            shape = [size if type(size) is int else -1 for size in value_of(view.args[0]).shape]
            array = derive(before, torch.reshape, array, shape)
    return array
