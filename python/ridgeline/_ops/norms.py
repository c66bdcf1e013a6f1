"""The public norms. Statistics are taken in fp32 or better, and each result is rounded once."""

from typing import Any

from ridgeline._operations import PlainActivation
from ridgeline._ops.dispatch import call
from ridgeline._ops.schema import INDEX_OF, Array
from ridgeline._quantized import FloatFormat, wrapped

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


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out: Array | None = None,
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * (weight + weight_offset) + bias`, over the last axis.

    `weight` and `bias` may have any of the three dtypes, and the result has x's. `out` may be exactly x.
    """
    return call(_LAYER, (x, weight, bias), out, (eps, weight_offset))


def rms_norm(
    x: Array,
    weight: Array | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    residual: Array | None = None,
    out: Array | None = None,
    out_format: FloatFormat | None = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * (weight + weight_offset)`, over the last axis.

    Args:
        x: in float16, bfloat16 or float32.
        weight: in any of the three dtypes.
        eps: by default float32's machine epsilon.
        weight_offset: is 1 in Gemma's norms.
        residual: is first added to x. The sum is rounded to their dtype, or to float32 if they differ.
        out: where to write. It may be exactly x or `residual`.
        out_format: makes the result a `Quantized`, as `quantize` would from its fp32 values.

    Returns:
        The result, in x's dtype unless it is quantised; with a residual, the pair `(result, x + residual)`.
    """
    attributes = (
        _FLOAT32_EPSILON if eps is None else eps,
        "none" if out_format is None else out_format,
        weight_offset,
    )
    result = call(_RMS, (x, weight, residual), out, attributes)
    return wrapped(result) if residual is None else (wrapped(result[0]), result[1])
