"""Patterns that turn PyTorch's convolutions into ours, with the upsampling or padding before them."""

import math
from typing import Any

import torch

from ridgeline._compile import kernels
from ridgeline._compile.constants import evaluated, is_about
from ridgeline._compile.layouts import channels_last
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    discard,
    dtype_of,
    hint,
    insert,
    is_node,
    is_used_only_by,
    replace,
    same_sizes,
    shape_of,
    value_of,
)
from ridgeline._compile.selection import leave, takes
from ridgeline._compile.views import before_upcast, is_cast, is_copy

# With an im2col matrix under this size, a convolution is launch-bound, and ours has the fewest launches.
_FEW_WINDOW_BYTES = 4 << 20
_LEAST_VIDEO_MULTIPLY_ADDS = 1 << 34


def _why_cudnn_is_faster(node: Node, weight: Node, stride: list[int], groups: int) -> str:
    """Our implicit GEMM takes 64 channels at a time, so fewer channels are padded, or go through im2col."""
    _, channels, height, width = map(hint, shape_of(weight))
    images, _, *pixels = map(hint, shape_of(node))
    window_bytes = images * math.prod(pixels) * groups * channels * height * width * dtype_of(node).itemsize
    windows_overlap = height > stride[0] or width > stride[-1]
    is_depthwise = groups > 1 and channels == 1
    if window_bytes <= _FEW_WINDOW_BYTES or is_depthwise or (groups == 1 and not windows_overlap):
        return ""
    if groups == 1 and channels <= 4:
        return ""
    least = 32 if groups == 1 else 64
    return f"cuDNN is faster with under {least} channels in a group" if channels < least else ""


def _without_padding(x: Node, padding: list[int]) -> tuple[Node, list[int], list[int]]:
    """Looks through a padding with zeros. Returns its input, and all the padding before and after it."""
    before = after = list(padding) * (3 // len(padding))
    given = arguments(x, aten.constant_pad_nd)
    if not given or not is_about(given["value"], 0) or len(given["pad"]) > 6:
        return x, before, after
    if not all(type(size) is int and size >= 0 for size in (*given["pad"], *padding)):
        return x, before, after
    sizes = [*given["pad"], *[0] * 6]
    before, after = ([own + sizes[4 - 2 * axis + side] for axis, own in enumerate(before)] for side in (0, 1))
    return given["self"], before, after


def _why_cudnn_is_faster_on_videos(node: Node, weight: Node, groups: int) -> str:
    """We launch once or more for each video, unless the filters are single pixels."""
    videos, _, *pixels = map(hint, shape_of(node))
    filter_values = math.prod(map(hint, shape_of(weight)[1:]))
    if groups > 1:
        return "cuDNN is faster on videos with groups of channels"
    is_small = math.prod(pixels) * hint(shape_of(weight)[0]) * filter_values < _LEAST_VIDEO_MULTIPLY_ADDS
    return (
        "cuDNN is faster on a batch of small videos"
        if videos > 2 and is_small and filter_values > hint(shape_of(weight)[1])
        else ""
    )


def _lower_video_convolution(node: Node, given: dict[str, Any]) -> None:
    x, before, after = _without_padding(given["input"], given["padding"])
    settings = {name: given[name] for name in ("weight", "bias", "stride", "dilation", "groups")}
    settings |= {"padding": before, "end_padding": after}
    if not takes(node, kernels.conv3d, {"x": x, **settings}, x, given["weight"], given["bias"]):
        return
    if value_of(x).is_cuda and (
        reason := _why_cudnn_is_faster_on_videos(node, given["weight"], given["groups"])
    ):
        leave(node, reason)
    elif value_of(x).is_cpu and given["groups"] > 1:
        leave(node, "PyTorch is faster on videos with groups of channels")
    else:
        x = insert(node, channels_last, x, like=x)
        replace(node, insert(node, kernels.conv3d, x=x, **settings, like=node))


def lower_convolution(node: Node) -> None:
    if not (given := arguments(node, aten.convolution)):
        return
    x, weight, bias = given["input"], given["weight"], given["bias"]
    if given["transposed"] or value_of(x).ndim not in (4, 5):
        leave(node, "ridgeline's convolutions have two or three dimensions, and are not transposed")
        return
    if value_of(x).ndim == 5:
        _lower_video_convolution(node, given)
        return
    settings = {name: given[name] for name in ("weight", "bias", "stride", "padding", "dilation", "groups")}
    if not takes(node, kernels.conv2d, {"x": x, **settings}, x, weight, bias):
        return
    if value_of(x).is_cuda and (
        reason := _why_cudnn_is_faster(node, weight, given["stride"], given["groups"])
    ):
        leave(node, reason)
        return
    # A result is channels-last if x is, so only a network's first convolution copies.
    x = insert(node, channels_last, x, like=x)
    replace(node, insert(node, kernels.conv2d, x=x, **settings, like=node))


def _repeats_each_twice(index: Node, shape: tuple[int, ...]) -> bool:
    positions = evaluated(index, at_example_sizes=True)
    return (
        positions is not None
        and positions.shape == shape
        and positions.flatten().tolist() == [position // 2 for position in range(shape[0])]
    )


def _before_doubling(node: Node) -> Node | None:
    """Returns the input of a 2x nearest upsampling, which PyTorch traces as a gather by constant indices."""
    if not calls(node, aten._unsafe_index) or [is_node(index) for index in node.args[1]] != [
        False,
        False,
        True,
        True,
    ]:
        return None
    small, (_, _, rows, columns) = node.args
    height, width = map(hint, shape_of(node)[2:])
    doubles = same_sizes(shape_of(node)[2:], [2 * size for size in shape_of(small)[2:]])
    return (
        small
        if doubles and _repeats_each_twice(rows, (height, 1)) and _repeats_each_twice(columns, (width,))
        else None
    )


def fuse_upsampling(node: Node) -> None:
    if not calls(node, kernels.conv2d):
        return
    images = node.kwargs["x"]
    large, user = images.args[0], images
    # PyTorch upcasts 16-bit values for the upsampling and casts them back, so look through those casts.
    while (
        is_copy(large) or (is_cast(large) and dtype_of(large.args[0]) == torch.float32)
    ) and is_used_only_by(large, user):
        large, user = large.args[0], large
    if not is_used_only_by(large, user) or (small := _before_doubling(large)) is None:
        return
    if dtype_of(small) != dtype_of(images):
        small = before_upcast(small)
    if dtype_of(small) == dtype_of(images):
        node.kwargs = {**node.kwargs, "x": insert(node, channels_last, small, like=small), "upsample": 2}
        discard(images)
