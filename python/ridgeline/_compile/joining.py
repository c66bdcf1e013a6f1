"""The pattern by which kernels write straight into the array that concatenates their results.

Inductor must see no writes, so the kernels and the concatenation become one operator. Its recipe says, as
JSON, how each part is made.
"""

import functools
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ridgeline._compile import kernels
from ridgeline._compile.layouts import is_observed
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    derive,
    dtype_of,
    has_effects,
    hint,
    insert,
    is_node,
    replace,
    shape_of,
    size_arguments,
    value_of,
)
from ridgeline._compile.views import behind_views, keeps_rows, permutation, reshaped

_OF_IMAGES = (kernels.conv2d, kernels.conv3d, kernels.channel_norm)
_WRITERS = {
    function.__name__: function
    for function in (
        *_OF_IMAGES,
        kernels.linear,
        kernels.scaled_linear,
        kernels.attention,
        kernels.rms_norm,
        kernels.rope,
    )
}
_VECTOR = 8  # Our fast kernels store so many aligned values at a time.

_parsed = functools.lru_cache(maxsize=4096)(json.loads)


def _empty(tensors: Sequence[Any], sizes: Sequence[int], recipe: str) -> Any:
    whole = _parsed(recipe)
    order = whole["order"]
    in_memory = tensors[0].new_empty([sizes[axis] for axis in order], dtype=getattr(torch, whole["dtype"]))
    return in_memory.permute([order.index(axis) for axis in range(len(order))])


def _undone(slot: Any, views: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
    """Undoes the views between a kernel and its part, and returns the slot with each step from it.

    A reshape makes a copy if the strides allow no view.
    """
    steps = [slot]
    for kind, indices in views:
        steps.append(
            steps[-1].permute(indices)
            if kind == "permute"
            else steps[-1].reshape([sizes[index] for index in indices])
        )
    return steps


@kernels.kernel_with_fake(_empty)
def concatenation(tensors: Sequence[Tensor], sizes: Sequence[int], recipe: str) -> Tensor:
    """`sizes` start with the result's shape. The recipe indexes both lists."""
    whole, result = _parsed(recipe), _empty(tensors, sizes, recipe)
    slots = result.split([sizes[part["length"]] for part in whole["parts"]], whole["axis"])
    for part, slot in zip(whole["parts"], slots, strict=True):
        given = {name: tensors[index] for name, index in part["tensors"].items()}
        if "kernel" not in part:
            slot.copy_(given["x"])
            continue
        given |= {name: getattr(torch, dtype) for name, dtype in part["dtypes"].items()}
        steps = _undone(slot, part["views"], sizes)
        _WRITERS[part["kernel"]](**given, **part["settings"], into=steps[-1])
        # A reshape that was a view for the sizes that were traced may be a copy for these.
        for later, earlier in itertools.pairwise(reversed(steps)):
            if not torch._C._is_alias_of(later, earlier):
                earlier.copy_(later.reshape(earlier.shape))
    return result


class _Recipe:
    def __init__(self, cat: Node, axis: int, order: list[int]) -> None:
        self.tensors: list[Node] = []
        self.sizes = list(shape_of(cat))
        self.whole: dict[str, Any] = {
            "dtype": _name_of(dtype_of(cat)),
            "axis": axis,
            "order": order,
            "parts": [],
        }

    def _size_indices(self, sizes: Sequence[Any]) -> list[int]:
        self.sizes += sizes
        return list(range(len(self.sizes) - len(sizes), len(self.sizes)))

    def add(self, part: Node, chain: list[Node]) -> None:
        """With no chain, the part is copied."""
        given = (
            {name: value for name, value in chain[0].kwargs.items() if name != "into"}
            if chain
            else {"x": part}
        )
        entry: dict[str, Any] = {
            "length": self._size_indices([shape_of(part)[self.whole["axis"]]])[0],
            "tensors": {},
        }
        for name in [name for name, value in given.items() if is_node(value)]:
            entry["tensors"][name] = len(self.tensors)
            self.tensors.append(given.pop(name))
        if chain:
            dtypes = {
                name: _name_of(given.pop(name))
                for name, value in list(given.items())
                if isinstance(value, torch.dtype)
            }
            views = [
                ("permute", [order.index(axis) for axis in range(len(order))])
                if (order := permutation(view))
                else ("reshape", self._size_indices(shape_of(view.args[0])))
                for view in chain[:0:-1]
            ]
            entry |= {"kernel": chain[0].target.__name__, "dtypes": dtypes, "settings": given, "views": views}
        self.whole["parts"].append(entry)

    def suits_kernels(self) -> bool:
        """Whether every kernel gets an aligned view of its slot, and every copy a contiguous one."""
        sizes, axis = list(map(hint, self.sizes)), self.whole["axis"]
        result = _empty([torch.empty(0, device="meta")], sizes, json.dumps(self.whole))
        slots = result.split([sizes[part["length"]] for part in self.whole["parts"]], axis)
        for part, slot in zip(self.whole["parts"], slots, strict=True):
            if "kernel" not in part:
                if not slot.permute(self.whole["order"]).is_contiguous():
                    return False
                continue
            target = _undone(slot, part["views"], sizes)[-1]
            strides = list(target.stride())
            innermost = strides.pop(1 if _WRITERS[part["kernel"]] in _OF_IMAGES else -1)
            if (
                not torch._C._is_alias_of(target, slot)
                or innermost != 1
                or math.gcd(target.storage_offset(), *strides) % _VECTOR
            ):
                return False
        return True


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _followers(part: Node, cat: Node) -> set[Node]:
    """Returns the nodes before the concatenation that depend on the part."""
    found: set[Node] = set()
    pending = [part]
    while pending:
        users = {user for user in pending.pop().users if user < cat} - found
        found |= users
        pending += users
    return found


def _restore_batch_axes(part: Node) -> None:
    """PyTorch flattens a linear layer's rows, but those of a slot are evenly spaced only within one image."""
    chain = behind_views(part)
    if len(chain) < 2 or not calls(layer := chain[0], kernels.linear) or not keeps_rows(chain[:2]):
        return
    view, x = chain[1], layer.kwargs["x"]
    if (
        value_of(view).ndim > 2
        and layer.kwargs.get("residual") is layer.kwargs.get("scale") is None
        and "into" not in layer.kwargs
    ):
        x = reshaped(view, x, (*shape_of(view)[:-1], shape_of(x)[-1]))
        replace(view, insert(view, kernels.linear, **{**layer.kwargs, "x": x}, like=view))


def _chain_to(part: Node, cat: Node) -> list[Node]:
    """Returns the views from the kernel that could write the part in place, or an empty list."""
    chain, parts = behind_views(part), cat.args[0]
    if not chain or not calls(chain[0], *_WRITERS.values()) or chain[0].kwargs.get("into") is not None:
        return []
    followers = _followers(part, cat)
    if (
        dtype_of(part) != dtype_of(cat)
        or parts.count(part) > 1
        or followers & set(parts)
        or any(map(has_effects, followers))
    ):
        return []
    return [] if is_observed(part) else chain


def _order_in_memory(chain: list[Node]) -> list[int]:
    """Follows the kernel's own layout, so that heads which were transposed for attention keep their rows."""
    part = value_of(chain[-1])
    if len(chain) == 1 and calls(chain[0], *_OF_IMAGES):
        return [0, *range(2, part.ndim), 1]
    if len(chain) == 1 and calls(chain[0], kernels.rms_norm, kernels.rope):
        part = value_of(chain[0].kwargs["x"])
    return sorted(range(part.ndim), key=lambda axis: -hint(part.stride(axis)))


def join_in_place(node: Node) -> None:
    given = arguments(node, aten.cat)
    if not given or not all(
        value_of(part).ndim == value_of(node).ndim and hint(value_of(part).numel())
        for part in given["tensors"]
    ):
        return
    for index in range(len(given["tensors"])):
        _restore_batch_axes(node.args[0][index])
    parts, rank = list(node.args[0]), value_of(node).ndim
    chains, axis = [_chain_to(part, node) for part in parts], given["dim"] % rank
    copied = sum(hint(shape_of(part)[axis]) for part, chain in zip(parts, chains, strict=True) if not chain)
    if 3 * copied > 2 * hint(shape_of(node)[axis]) or any(
        value_of(part).device != value_of(node).device for part in parts
    ):
        return
    recipe = _Recipe(node, axis, _order_in_memory(next(filter(None, chains))))
    for part, chain in zip(parts, chains, strict=True):
        recipe.add(part, chain)
    if not recipe.suits_kernels():
        return
    written = [part for part, chain in zip(parts, chains, strict=True) if chain]
    followers = sorted(set().union(*(_followers(part, node) for part in written)))
    sizes = size_arguments(node, recipe.sizes)
    whole = insert(
        node, concatenation, tensors=recipe.tensors, sizes=sizes, recipe=json.dumps(recipe.whole), like=node
    )
    start = 0
    for part in parts:
        end = start + shape_of(part)[axis]
        if part in written and len(part.users) > 1:
            piece = derive(node, aten.slice.Tensor, whole, axis, *size_arguments(node, [start, end]))
            part.replace_all_uses_with(piece, lambda user: user is not node)
        start = end
    for follower in followers:
        node.prepend(follower)
    replace(node, whole)
