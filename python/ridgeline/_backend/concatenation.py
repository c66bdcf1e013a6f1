"""The pattern by which layers write straight into the array that concatenates their results."""

from typing import Any

import torch

import ridgeline
from ridgeline._backend.nodes import (
    REQUIRED,
    Node,
    arguments,
    calls,
    derive,
    insert,
    region_of,
    replace,
    value_of,
)
from ridgeline._backend.views import behind_views, undone

# Otherwise the next part would start at an awkward address.
_CHANNEL_MULTIPLE = 8


def empty_images(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)


def once_written(whole: Any, *_parts: Any) -> Any:
    """The parts are arguments so that the graph keeps the calls that write them."""
    return whole


def _chain_to(part: Node) -> list[Node]:
    """From the layer that could write it. Only the part itself may have other users."""
    chain = behind_views(part)
    layer = chain[0] if chain else None
    writes = calls(layer, ridgeline.conv2d, ridgeline.linear, ridgeline.mlp) and "out" not in chain[0].kwargs
    return chain if writes else []


def _is_undone_by_views(chain: list[Node], slot: Any) -> bool:
    """A reshape that copied would have the layer write into the copy."""
    scratch = torch.fx.Graph()
    start = scratch.placeholder("slot")
    start.meta["example_value"] = slot
    end = scratch.output(None)
    end.meta["region"] = 0
    target = value_of(undone(chain, start, end))
    columns = 1 if calls(chain[0], ridgeline.conv2d) else -1
    return bool(target._base is slot._base and target.stride(columns) == 1)


def write_in_place(node: Node) -> None:
    """Images joined along their channels, such as a UNet's skip connections."""
    given = arguments(node, "cat", tensors=REQUIRED, dim=0)
    if given is None or given["dim"] not in (1, -3) or not isinstance(given["tensors"], tuple | list):
        return
    parts, result = given["tensors"], value_of(node)
    if result.ndim != 4 or len(set(parts)) < len(parts):
        return
    chains = [_chain_to(part) for part in parts]
    links = [link for chain in chains for link in chain]
    if not all(chains) or not all(
        region_of(link) == region_of(node)
        and value_of(link).dtype == result.dtype
        and all(type(size) is int and size > 0 for size in value_of(link).shape)
        for link in links
    ):
        return
    widths = [value_of(part).shape[1] for part in parts]
    shape = tuple(result.shape)
    slots = empty_images(shape, result.dtype, "meta").split(widths, 1)
    if any(width % _CHANNEL_MULTIPLE for width in widths) or not all(map(_is_undone_by_views, chains, slots)):
        return
    with result.fake_mode:
        like = empty_images(shape, result.dtype, result.device)
    whole = insert(min(links), empty_images, shape, result.dtype, result.device, like=like)
    start = 0
    for chain, width in zip(chains, widths, strict=True):
        slot = derive(chain[0], torch.narrow, whole, 1, start, width)
        chain[0].update_kwarg("out", undone(chain, slot, chain[0]))
        start += width
    replace(node, insert(node, once_written, whole, *parts, like=node))
