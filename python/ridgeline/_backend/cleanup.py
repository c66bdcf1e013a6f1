"""Patterns that remove what would stand between two operations that can fuse."""

from typing import Any

import torch

from ridgeline._backend.effects import Effects, storages_of
from ridgeline._backend.nodes import (
    REQUIRED,
    Node,
    arguments,
    insert,
    is_node,
    is_number,
    is_tensor,
    name_of,
    region_of,
    replace,
    value_of,
)

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_REPEATABLE = ("silu", "relu", "gelu", "sigmoid", "tanh")


def _is_identity(node: Node) -> bool:
    if dropout := arguments(node, "dropout", input=REQUIRED, p=0.5, training=True, inplace=False):
        return dropout["training"] is False or dropout["p"] == 0
    if scaling := arguments(node, "mul", "div", input=REQUIRED, other=REQUIRED):
        return is_number(scaling["other"]) and scaling["other"] == 1
    return name_of(node) in ("contiguous", *_CASTS)


def drop_identity(node: Node, effects: Effects) -> None:
    """Dropout that is off, a factor of 1, a cast to the same type, and `contiguous`."""
    if not (node.args and is_tensor(node) and is_tensor(node.args[0]) and _is_identity(node)):
        return
    source = node.args[0]
    before, after = value_of(source), value_of(node)
    if (before.dtype, before.device) != (after.dtype, after.device):
        return
    own, given = storages_of(node), storages_of(source)
    # A copy shields its source from later writes, and itself from writes to the source.
    unobserved = not given & (effects.fixed | effects.inputs) and (
        len(source.users) == 1 or not own & effects.fixed
    )
    if own == given or unobserved:
        replace(node, source)


def relax_view(node: Node) -> None:
    """`view` would refuse a layout that `reshape` copies."""
    name = name_of(node)
    if node.op != "call_method" or name not in ("view", "view_as") or node.kwargs:
        return
    if value_of(node).dtype == value_of(node.args[0]).dtype and not isinstance(node.args[-1], torch.dtype):
        node.target = name.replace("view", "reshape")


def share_repeated(node: Node, effects: Effects, seen: dict[Any, Node]) -> None:
    """Every block of a UNet takes the same activation of its time embedding."""
    if name_of(node) not in _REPEATABLE or not is_tensor(node) or storages_of(node) & effects.fixed:
        return
    key = (node.target, node.args, tuple(node.kwargs.items()), region_of(node))
    first: Node = seen.setdefault(key, node)
    if first is not node and not first._erased:
        replace(node, first)


def fill_on_device(node: Node) -> None:
    """A CUDA graph cannot record `torch.tensor([step])`, which copies from the host."""
    given = arguments(node, "tensor", data=REQUIRED, dtype=None, device=None)
    if given is None or not value_of(node).is_cuda:
        return
    data = given["data"]
    number = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
    if is_number(number) or (is_node(number) and isinstance(value_of(number), torch.SymInt)):
        result = value_of(node)
        replace(
            node,
            insert(
                node,
                torch.full,
                tuple(result.shape),
                number,
                dtype=result.dtype,
                device=result.device,
                like=node,
            ),
        )
