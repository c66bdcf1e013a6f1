"""The operators between a model's layers, on arrays of the WebGPU device."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ridgeline._compile import kernels, layouts
from ridgeline._compile.nodes import Node, aten, calls, dtype_of, is_node, is_tensor, tensors_of, value_of
from ridgeline._frameworks.webgpu import array
from ridgeline._frameworks.webgpu.array import DeviceArray, empty, order_like, pointwise
from ridgeline._ops.schema import DTYPES, dtype_name

_KERNELS = (
    *(kernels.linear, kernels.mlp, kernels.matmul, kernels.addmm, kernels.conv2d, kernels.attention),
    *(kernels.group_norm, kernels.layer_norm, kernels.rms_norm),
)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_VIEWS = (
    *(
        aten.t,
        aten.transpose,
        aten.permute,
        aten.expand,
        aten.slice,
        aten.select,
        aten.squeeze,
        aten.unsqueeze,
    ),
    *(aten.split, aten.split_with_sizes, aten.unbind, aten.alias, aten.detach),
)
_BINARY = {aten.add.Tensor: "add", aten.sub.Tensor: "sub", aten.mul.Tensor: "mul", aten.div.Tensor: "div"}
_BINARY |= {aten.add.Scalar: "add", aten.sub.Scalar: "sub", aten.mul.Scalar: "mul", aten.div.Scalar: "div"}
_UNARY = {getattr(aten, name).default: name for name in ("sigmoid", "tanh", "relu", "silu", "gelu")}
_CHANNELS_LAST = (0, 2, 3, 1)


class _Layout(NamedTuple):
    """The strides and the offset are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def of(self, x: DeviceArray) -> DeviceArray:
        return array.strided_view(x, self.shape, self.strides, self.offset, x.dtype)


@functools.lru_cache(maxsize=4096)
def _view_layouts(
    function: Any, shape: Any, strides: Any, itemsize: int, arguments: Any, keywords: Any
) -> Any:
    """The layout of the result, or a list of them, found on a tensor with no memory."""

    def layout_of(view: Any) -> _Layout:
        steps = tuple(step * itemsize for step in view.stride())
        return _Layout(tuple(view.shape), steps, view.storage_offset() * itemsize)

    source = torch.empty_strided(shape, [step // itemsize for step in strides], device="meta")
    result = function(source, *arguments, **dict(keywords))
    return layout_of(result) if isinstance(result, torch.Tensor) else [layout_of(part) for part in result]


def _view(function: Any, x: DeviceArray, *arguments: Any, **keywords: Any) -> Any:
    hashable = tuple([tuple(each) if isinstance(each, list) else each for each in arguments])
    found = _view_layouts(function, x.shape, x.strides, x.itemsize, hashable, tuple(keywords.items()))
    return [layout.of(x) for layout in found] if isinstance(found, list) else found.of(x)


@functools.lru_cache(maxsize=4096)
def _reshaped_layout(shape: Any, strides: Any, itemsize: int, new_shape: Any) -> Any:
    """None if it takes a copy."""
    try:
        return _view_layouts(aten.view.default, shape, strides, itemsize, (new_shape,), ())
    except (RuntimeError, ValueError):
        return None


def _reshape(x: DeviceArray, shape: Sequence[int]) -> DeviceArray:
    layout = _reshaped_layout(x.shape, x.strides, x.itemsize, tuple(shape))
    return x.reshape(shape) if layout is None else layout.of(x)


def _pointwise(function: str, dtype: str, a: DeviceArray, b: Any = None, **_keywords: Any) -> DeviceArray:
    shape = (
        np.broadcast_shapes(a.shape, b.shape)
        if isinstance(b, DeviceArray) and b.shape != a.shape
        else a.shape
    )
    return pointwise(function, a, b, out=empty(shape, dtype, order_like(shape, a, b)))


def _channels_last(x: DeviceArray) -> DeviceArray:
    return (
        x if x.strides[1] == x.itemsize else pointwise("copy", x, out=empty(x.shape, x.dtype, _CHANNELS_LAST))
    )


def _clone(x: DeviceArray, memory_format: Any = None) -> DeviceArray:
    """Nothing on the device is written twice, so a clone only matters for its layout."""
    if memory_format == torch.channels_last:
        return _channels_last(x)
    return x.copy() if memory_format == torch.contiguous_format else x


def _cat(dtype: str, parts: Sequence[DeviceArray], dim: int = 0) -> DeviceArray:
    first, dim = parts[0], dim % parts[0].ndim
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    whole, start = empty(shape, dtype, order_like(first.shape, first)), 0
    for part in parts:
        slot = array.strided_view(whole, part.shape, whole.strides, start * whole.strides[dim], whole.dtype)
        pointwise("copy", part, out=slot)
        start += part.shape[dim]
    return whole


def _softmax(x: DeviceArray, dim: int, _half_to_float: bool) -> DeviceArray:
    result: DeviceArray = array.softmax(x.swapaxes(dim, -1)).swapaxes(dim, -1)
    return result


def _is_plain(tensor: Any) -> bool:
    return bool(tensor.is_cpu and tensor.layout == torch.strided and dtype_name(tensor.dtype) in DTYPES)


def is_layer(node: Node) -> bool:
    """Whether it is one of our kernels that the device has."""
    return bool(
        calls(node, *_KERNELS) and not node.kwargs.get("masked_rows_are_nan") and _is_plain(value_of(node))
    )


def is_view(node: Node) -> bool:
    return bool(node.target in _RESHAPES or calls(node, operator.getitem, *_VIEWS))


def device_function(node: Node) -> Callable[..., Any] | None:
    """What computes the node from device arrays, with the same arguments. None if only the host can."""
    if is_layer(node):
        kernel: Callable[..., Any] = node.target
        return kernel
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    if node.op != "call_function" or not tensors_of(node) or not all(map(_is_plain, tensors)):
        return None
    if calls(node, operator.getitem):
        return operator.getitem
    if is_view(node):
        return _reshape if node.target in _RESHAPES else functools.partial(_view, node.target)
    if not is_tensor(node):
        return None
    dtype, first = dtype_name(dtype_of(node)), node.args[0] if node.args else None
    if calls(node, aten.cat) and all(value_of(part).ndim == value_of(node).ndim for part in node.args[0]):
        return functools.partial(_cat, dtype)
    if not is_node(first) or not is_tensor(first):
        return None
    if node.target in _BINARY and len(node.args) == 2 and node.kwargs.get("alpha", 1) == 1:
        return functools.partial(_pointwise, _BINARY[node.target], dtype)
    if node.target in _UNARY:
        name = "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else _UNARY[node.target]
        return functools.partial(_pointwise, name, dtype)
    if calls(node, aten._to_copy):
        return functools.partial(_pointwise, "copy", dtype)
    if calls(node, aten._softmax) and value_of(node).ndim > 0 and dtype_of(first) == dtype_of(node):
        return _softmax
    return {layouts.channels_last: _channels_last, aten.clone.default: _clone}.get(node.target)
