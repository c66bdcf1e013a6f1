"""Patterns that turn one of PyTorch's operations into ours. Our calls name all their arguments."""

import functools
from typing import Any

import torch

import ridgeline
from ridgeline._backend.nodes import (
    REQUIRED,
    Node,
    arguments,
    derive,
    insert,
    is_node,
    is_number,
    is_tensor,
    replace,
    same_sizes,
    value_of,
)
from ridgeline._devices import devices
from ridgeline._schema import DTYPES, dtype_name

_LARGEST_FAST_HEAD = 256
_LARGEST_HEAD = 576


@functools.cache
def _architectures() -> dict[str, str]:
    return {device.label: device.architecture for device in devices() if not device.unusable_because}


def _takes(node: Node, *others: Node, multiplies: bool = True) -> bool:
    """Whether we have a fast kernel for the node's result. If not, the report is told why."""
    result = value_of(node)
    arrays = [value_of(other) for other in others if other is not None]
    architecture = _architectures().get(str(result.device))
    if architecture is None:
        reason = f"ridgeline cannot use {result.device}"
    elif any(
        dtype_name(array.dtype) not in DTYPES or array.device != result.device for array in (result, *arrays)
    ):
        reason = "its arrays are not all float16, bfloat16 or float32, on one device"
    elif multiplies and result.is_cuda and (architecture != "sm_90" or result.dtype == torch.float32):
        reason = "on a GPU, ridgeline's products are fast only in 16 bits on Hopper"
    else:
        return True
    node.meta["left_because"] = reason
    return False


def _cast(operand: Node, node: Node) -> Node:
    """As autocast would."""
    dtype = value_of(node).dtype
    if value_of(operand).dtype == dtype:
        return operand
    return insert(node, as_type, operand, dtype, like=value_of(operand).to(dtype))


def as_type(array: Any, dtype: Any) -> Any:
    return array.to(dtype)


def channels_last(images: Any) -> Any:
    """Also copies a slice of channels whose pixels a copy would align, which the fast kernels need."""
    aligned = images.stride(3) % 8 == 0 or images.shape[1] % 8 != 0
    return (
        images if images.stride(1) == 1 and aligned else images.contiguous(memory_format=torch.channels_last)
    )


def _replace_by_linear(node: Node, x: Node, weight: Node, bias: Node) -> None:
    replace(
        node,
        insert(
            node,
            ridgeline.linear,
            x=_cast(x, node),
            weight=_cast(weight, node),
            bias=bias,
            activation=None,
            residual=None,
            like=node,
        ),
    )


def _is_bias(bias: Node, node: Node) -> bool:
    return bias is None or (is_tensor(bias) and same_sizes(value_of(bias).shape, value_of(node).shape[-1:]))


def lower_linear(node: Node) -> None:
    given = arguments(node, "linear", input=REQUIRED, weight=REQUIRED, bias=None)
    if (
        given
        and _takes(node, *given.values())
        and value_of(given["weight"]).ndim == 2
        and _is_bias(given["bias"], node)
    ):
        _replace_by_linear(node, *given.values())


def lower_addmm(node: Node) -> None:
    given = arguments(node, "addmm", input=REQUIRED, mat1=REQUIRED, mat2=REQUIRED)
    if given and _takes(node, *given.values()) and _is_bias(given["input"], node):
        _replace_by_linear(node, given["mat1"], derive(node, torch.t, given["mat2"]), given["input"])


def lower_matmul(node: Node) -> None:
    given = arguments(node, "matmul", input=REQUIRED, other=REQUIRED)
    if not given or not _takes(node, *given.values()):
        return
    a, b = given.values()
    if value_of(b).ndim == 2:
        _replace_by_linear(node, a, derive(node, torch.t, b), None)
    else:
        replace(node, insert(node, ridgeline.matmul, a=_cast(a, node), b=_cast(b, node), like=node))


def lower_conv2d(node: Node) -> None:
    given = arguments(
        node, "conv2d", input=REQUIRED, weight=REQUIRED, bias=None, stride=1, padding=0, dilation=1, groups=1
    )
    if (
        not given
        or value_of(node).ndim != 4
        or not _takes(node, given["input"], given["weight"], given["bias"])
    ):
        return
    x, weight = (_cast(given.pop(name), node) for name in ("input", "weight"))
    # A result is channels-last if x is, so only a network's first convolution copies.
    x = insert(node, channels_last, x, like=x)
    replace(
        node,
        insert(
            node, ridgeline.conv2d, x=x, weight=weight, **given, activation=None, residual=None, like=node
        ),
    )


def lower_group_norm(node: Node) -> None:
    given = arguments(
        node, "group_norm", input=REQUIRED, num_groups=REQUIRED, weight=None, bias=None, eps=1e-5
    )
    if given and _takes(node, given["input"], given["weight"], given["bias"], multiplies=False):
        x = _cast(given.pop("input"), node)
        replace(node, insert(node, ridgeline.group_norm, x=x, **given, activation=None, like=node))


def _covers_last_axis(shape: Any) -> bool:
    return isinstance(shape, tuple | list) and len(shape) == 1


def lower_layer_norm(node: Node) -> None:
    given = arguments(
        node, "layer_norm", input=REQUIRED, normalized_shape=REQUIRED, weight=None, bias=None, eps=1e-5
    )
    if not given or not _covers_last_axis(given.pop("normalized_shape")):
        return
    if _takes(node, given["input"], given["weight"], given["bias"], multiplies=False):
        x = _cast(given.pop("input"), node)
        replace(node, insert(node, ridgeline.layer_norm, x=x, **given, like=node))


def lower_rms_norm(node: Node) -> None:
    given = arguments(node, "rms_norm", input=REQUIRED, normalized_shape=REQUIRED, weight=None, eps=None)
    if not given or not _covers_last_axis(given.pop("normalized_shape")):
        return
    # PyTorch's releases disagree on the default for 16-bit types.
    has_epsilon = given["eps"] is not None or value_of(node).dtype == torch.float32
    if has_epsilon and _takes(node, given["input"], given["weight"], multiplies=False):
        replace(node, insert(node, ridgeline.rms_norm, x=_cast(given.pop("input"), node), **given, like=node))


def lower_attention(node: Node) -> None:
    given = arguments(
        node,
        "scaled_dot_product_attention",
        query=REQUIRED,
        key=REQUIRED,
        value=REQUIRED,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        enable_gqa=False,
    )
    if not given or not is_number(given["dropout_p"]) or given["dropout_p"] != 0:
        return
    q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    shapes = [value_of(each).shape for each in (q, k, v)]
    # We take one head of keys for many of queries, but not the reverse.
    if not _takes(node, q, k, v) or not (
        same_sizes(shapes[1][:-2], shapes[2][:-2]) and same_sizes(shapes[0][:-1], value_of(node).shape[:-1])
    ):
        return
    largest = _LARGEST_FAST_HEAD if value_of(node).is_cuda else _LARGEST_HEAD
    if not all(type(shape[-1]) is int and shape[-1] <= largest for shape in shapes):
        node.meta["left_because"] = f"its heads may be larger than {largest}"
        return
    if is_node(mask) and value_of(mask).dtype not in (torch.bool, torch.float32):
        mask = _cast(mask, node)
    replace(
        node,
        insert(
            node,
            ridgeline.attention,
            q=_cast(q, node),
            k=_cast(k, node),
            v=_cast(v, node),
            attn_mask=mask,
            is_causal=given["is_causal"],
            scale=given["scale"],
            like=node,
        ),
    )


LOWERINGS = (
    lower_linear,
    lower_addmm,
    lower_matmul,
    lower_conv2d,
    lower_group_norm,
    lower_layer_norm,
    lower_rms_norm,
    lower_attention,
)
