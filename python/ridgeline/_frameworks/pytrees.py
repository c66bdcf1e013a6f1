"""Registers ridgeline's containers with PyTorch and JAX, once the user has imported those."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ridgeline._frameworks.compiling import is_compiling


class Node(NamedTuple):
    kind: type
    names: tuple[str, ...]  # Of the children. Those that may be None come last.
    flatten: Callable[[Any], tuple[Sequence[Any], Any]]  # To the children, and all else.
    unflatten: Callable[[Any, Sequence[Any]], Any]


def _register_with_torch(node: Node) -> None:
    pytree = sys.modules["torch"].utils._pytree

    def flatten(instance: Any) -> tuple[list[Any], Any]:
        children, context = node.flatten(instance)
        return [child for child in children if child is not None], context

    def flatten_with_keys(instance: Any) -> tuple[list[Any], Any]:
        children, context = flatten(instance)
        return list(zip(map(pytree.GetAttrKey, node.names), children, strict=False)), context

    pytree.register_pytree_node(
        node.kind,
        flatten,
        lambda children, context: node.unflatten(context, (*children, None)[: len(node.names)]),
        serialized_type_name=f"ridgeline.{node.kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


def _register_with_jax(node: Node) -> None:
    sys.modules["jax"].tree_util.register_pytree_node(node.kind, node.flatten, node.unflatten)


_REGISTRARS = {"torch": _register_with_torch, "jax": _register_with_jax}
_pending: dict[tuple[str, type], Node] = {}


def register_pytree(node: Node) -> None:
    _pending.update({(framework, node.kind): node for framework in _REGISTRARS})
    register_pending()


def register_pending() -> None:
    """With each framework that the user has imported by now."""
    if is_compiling():
        return
    for key in tuple(_pending):
        if sys.modules.get(key[0]) is not None and (node := _pending.pop(key, None)) is not None:
            _REGISTRARS[key[0]](node)
