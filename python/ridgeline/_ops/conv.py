"""The public convolutions."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from ridgeline._operations import PlainActivation
from ridgeline._ops.dispatch import call
from ridgeline._ops.schema import INDEX_OF, Array, Attributes
from ridgeline._prepared import Prepared

__all__ = ["conv2d", "conv3d"]

Pair: TypeAlias = int | Sequence[int]

_CONV2D, _CONV3D = INDEX_OF["conv2d"], INDEX_OF["conv3d"]


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) not in (1, 2):
        raise ValueError(f"conv2d: {name} is {value!r}, but must be one number or two")
    return value[0], value[-1]


def conv_attributes(
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    upsample: int = 1,
    activation: str | None = None,
    algorithm: str = "auto",
) -> Attributes:
    same = False
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"conv2d: padding is {padding!r}, but must be 'same', 'valid' or numbers")
        same, padding = padding == "same", 0
    return (
        _pair("stride", stride),
        _pair("padding", padding),
        _pair("dilation", dilation),
        same,
        groups,
        upsample,
        "none" if activation is None else activation,
        algorithm,
    )


def conv2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Pair = 1,
    padding: Pair | Literal["same", "valid"] = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    activation: PlainActivation | Literal["add_relu"] | None = None,
    residual: Array | None = None,
    gain: Array | None = None,
    upsample: int = 1,
    algorithm: Literal["auto", "direct", "winograd"] = "auto",
    out: Array | None = None,
) -> Array:
    """`activation(convolution(x, weight) * gain + bias) + residual`, accumulated in fp32 and rounded once.

    The positional arguments are those of PyTorch's `conv2d`. Channels-last arrays are fastest.

    Args:
        x: `[N, C, H, W]` or `[C, H, W]`, in float16, bfloat16 or float32.
        weight: `[filters, C / groups, height, width]` in x's dtype, or a `Prepared`.
        bias: `[filters]`, or `[N, filters]` for one in each image; in any of the three dtypes.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`. `"add_relu"` is a ReLU that follows the
            residual.
        residual: broadcasts to the result, in any of the three dtypes.
        gain: `[filters]`, such as a batch norm's factors. Some kernels round it into a copy of the weight.
        upsample: first repeats each pixel so many times, along H and W.
        algorithm: `"winograd"` is for 3x3 filters at a stride and dilation of 1. It is less accurate than
            `"direct"`, and `"auto"` takes it where it is faster.
        out: where to write. It may be exactly `residual`, and must not overlap any other input.

    Returns:
        `out`, or a new array, which is channels-last if x or the weight is.
    """
    attributes = conv_attributes(stride, padding, dilation, groups, upsample, activation, algorithm)
    transformed = weight._transformed if isinstance(weight, Prepared) else None
    return call(_CONV2D, (x, weight, bias, residual, transformed, gain), out, attributes)


def _triple(name: str, value: Any) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, 3):
        raise ValueError(f"conv3d: {name} is {value!r}, but must be one number or three")
    return values * (3 // len(values))


def conv3d_attributes(
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str | None = None,
    algorithm: str = "auto",
) -> Attributes:
    if isinstance(padding, str) and padding not in ("same", "valid"):
        raise ValueError(f"conv3d: padding is {padding!r}, but must be 'same', 'valid' or numbers")
    sides = [
        tuple(entry) if isinstance(entry, tuple | list) else (entry, entry)
        for entry in _triple("padding", 0 if isinstance(padding, str) else padding)
    ]
    if any(len(pair) != 2 for pair in sides):
        raise ValueError(
            f"conv3d: padding is {padding!r}, but each entry must be a number or (before, after)"
        )
    before, after = (tuple([pair[side] for pair in sides]) for side in (0, 1))
    same = isinstance(padding, str) and padding == "same"
    return (
        _triple("stride", stride),
        before,
        after,
        _triple("dilation", dilation),
        same,
        groups,
        activation or "none",
        algorithm,
    )


def conv3d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[Pair] | Literal["same", "valid"] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: PlainActivation | Literal["add_relu"] | None = None,
    residual: Array | None = None,
    algorithm: Literal["auto", "direct", "winograd"] = "auto",
    out: Array | None = None,
) -> Array:
    """`conv2d` for videos. The positional arguments are those of PyTorch's `conv3d`.

    Args:
        x: `[N, C, T, H, W]` or `[C, T, H, W]`.
        weight: `[filters, C / groups, frames, height, width]`.
        padding: an entry may also be `(before, after)`. So `((2, 0), 1, 1)` is causal for 3x3x3 filters.
    """
    attributes = conv3d_attributes(stride, padding, dilation, groups, activation, algorithm)
    return call(_CONV3D, (x, weight, bias, residual), out, attributes)
