"""The pattern by which layers that are far apart write into the array that concatenates their results.

It makes the graph write in place, so it comes last, and never in a graph for Inductor.
"""

from typing import Any

import torch

from ridgeline._compile import kernels
from ridgeline._compile.layouts import is_observed
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    derive,
    dtype_of,
    insert,
    is_static,
    replace,
    shape_of,
    value_of,
)
from ridgeline._compile.views import behind_views, permutation, undone

# With any other channel count, the next part could start at an address that is not 16-byte aligned.
_CHANNEL_MULTIPLE = 8


def empty_images(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)


def once_written(whole: Any, *_parts: Any) -> Any:
    """The parts are arguments so that the graph keeps the calls that write them."""
    return whole


def _chain_to(part: Node) -> list[Node]:
    """Returns the chain of views from the layer that could write `part` in place, or an empty list.

    Only the part itself may have other users.
    """
    chain = behind_views(part)
    writes = (
        chain
        and calls(chain[0], kernels.conv2d, kernels.linear, kernels.mlp)
        and "into" not in chain[0].kwargs
    )
    return chain if writes and not is_observed(part) else []


def _is_undone_by_views(chain: list[Node], slot: Any) -> bool:
    """Whether the chain can be inverted on the slot by views alone. The layer must not write to a copy."""
    target = slot
    for view in chain[:0:-1]:
        order = permutation(view)
        inverse = order and [order.index(axis) for axis in range(len(order))]
        target = (
            target.permute(inverse)
            if inverse
            else target.reshape([int(size) for size in shape_of(view.args[0])])
        )
    return bool(
        target._base is slot._base and target.stride(1 if calls(chain[0], kernels.conv2d) else -1) == 1
    )


def write_in_place(node: Node) -> None:
    """Matches images that are concatenated along their channels, such as a UNet's skip connections."""
    given = arguments(node, aten.cat)
    if not given or given["dim"] not in (1, -3):
        return
    parts, result = given["tensors"], value_of(node)
    if result.ndim != 4 or len(set(parts)) < len(parts):
        return
    chains = [_chain_to(part) for part in parts]
    links = [link for chain in chains for link in chain]
    if not all(chains) or not all(
        dtype_of(link) == result.dtype and is_static(shape_of(link)) and value_of(link).numel() > 0
        for link in links
    ):
        return
    widths = [int(shape_of(part)[1]) for part in parts]
    shape = tuple(int(size) for size in result.shape)
    slots = empty_images(shape, result.dtype, "meta").split(widths, 1)
    if any(width % _CHANNEL_MULTIPLE for width in widths) or not all(map(_is_undone_by_views, chains, slots)):
        return
    with result.fake_mode:
        like = empty_images(shape, result.dtype, result.device)
    whole = insert(min(links), empty_images, shape, result.dtype, result.device, like=like)
    start = 0
    for chain, width in zip(chains, widths, strict=True):
        slot = derive(chain[0], aten.slice.Tensor, whole, 1, start, start + width)
        chain[0].update_kwarg("into", undone(chain, slot, chain[0]))
        start += width
    replace(node, insert(node, once_written, whole, *parts, like=node))
