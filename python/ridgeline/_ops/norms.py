"""The public norms. Statistics are taken in fp32 or better, and each result is rounded once."""

from typing import Any

from ridgeline._operations import PlainActivation
from ridgeline._ops.dispatch import call
from ridgeline._ops.schema import INDEX_OF, Array, Attributes, dtype_choice
from ridgeline._quantized import Block, FloatFormat, checked_block, wrapped

__all__ = ["group_norm", "layer_norm", "rms_norm"]

_GROUP, _LAYER, _RMS = (INDEX_OF[f"{kind}_norm"] for kind in ("group", "layer", "rms"))
_FLOAT32_EPSILON = 2.0**-23


def group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    activation: PlainActivation | None = None,
    out: Array | None = None,
) -> Array:
    """PyTorch's `group_norm`, and then an activation.

    Args:
        x: `[N, C, ...]`, in float16, bfloat16 or float32.
        weight, bias: `[C]`, in any of the three dtypes.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`.
        out: where to write. It may be exactly x.

    Returns:
        `out`, or a new array in x's dtype, which is channels-last if x is.
    """
    return call(
        _GROUP, (x, weight, bias), out, (eps, num_groups, "none" if activation is None else activation)
    )


def _row_attributes(
    name: str,
    eps: float,
    weight_offset: float,
    activation: str | None,
    out_dtype: Any,
    out_format: str | None,
    out_block: Block | None,
    eps_is_floor: bool,
) -> Attributes:
    block = () if out_block is None else checked_block(name, out_block)
    return (
        eps,
        weight_offset,
        activation or "none",
        dtype_choice(out_dtype),
        out_format or "none",
        block,
        eps_is_floor,
    )


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    activation: PlainActivation | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    out_format: FloatFormat | None = None,
    out_block: Block | None = None,
) -> Array:
    """`activation((x - mean) / sqrt(variance + eps) * (weight + weight_offset) + bias)`, over the last axis.

    The arguments are as for `rms_norm`.
    """
    attributes = _row_attributes(
        "layer_norm", eps, weight_offset, activation, out_dtype, out_format, out_block, False
    )
    return wrapped(call(_LAYER, (x, weight, bias), out, attributes))


def rms_norm(
    x: Array,
    weight: Array | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    bias: Array | None = None,
    activation: PlainActivation | None = None,
    eps_is_floor: bool = False,
    residual: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    out_format: FloatFormat | None = None,
    out_block: Block | None = None,
) -> Any:
    """`activation(x / sqrt(mean(x * x) + eps) * (weight + weight_offset) + bias)`, over the last axis.

    Args:
        x: in float16, bfloat16 or float32.
        weight, bias: broadcast to x, so `[batch, 1, C]` modulates each image; in any of the three dtypes.
        eps: by default float32's machine epsilon.
        weight_offset: is 1 in Gemma's norms, and in a diffusion transformer's modulation.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`.
        eps_is_floor: divides by `sqrt(max(mean(x * x), eps))` instead, as PyTorch's `normalize` does.
        residual: is first added to x. The sum is rounded to their dtype, or to float32 if they differ.
        out: where to write. It may be exactly x or `residual`.
        out_dtype: the result's dtype; by default `out`'s, or else x's.
        out_format, out_block: make the result a `Quantized`, as `quantize` would from its fp32 values.

    Returns:
        The result; with a residual, the pair `(result, x + residual)`.
    """
    eps = _FLOAT32_EPSILON if eps is None else eps
    attributes = _row_attributes(
        "rms_norm", eps, weight_offset, activation, out_dtype, out_format, out_block, eps_is_floor
    )
    result = call(_RMS, (x, weight, bias, residual), out, attributes)
    return wrapped(result) if residual is None else (wrapped(result[0]), result[1])
