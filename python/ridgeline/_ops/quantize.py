"""Conversion to and from the quantised formats."""

from typing import Any, Literal, TypeAlias

from ridgeline._ops.dispatch import call
from ridgeline._ops.schema import BLOCK_COLUMNS, INDEX_OF, Array, dtype_choice
from ridgeline._quantized import INTEGERS, Block, Format, Quantized, checked_block, checked_format, wrapped

__all__ = ["dequantize", "quantize"]

ScaleFormat: TypeAlias = Literal[
    "float32", "ue8m0", "ue8m0_packed", "ue8m0_float32", "e4m3", "float16", "bfloat16"
]

_QUANTIZE, _DEQUANTIZE = INDEX_OF["quantize"], INDEX_OF["dequantize"]


def quantize(
    x: Array,
    format: Format,
    *,
    block: Block | None = None,
    scale_format: ScaleFormat | None = None,
    scale: Array | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """Scales each block's largest magnitude to the format's largest value, and rounds to nearest even.

    Every device gives the same bytes. A block of zeros gets the smallest scale. A block that holds an
    infinity or a NaN gets a NaN scale, so all of it dequantises to NaN.

    Args:
        x: in float16, bfloat16 or float32.
        format: `"fp8_e4m3"`, `"fp8_e5m2"`, `"mxfp4"`, `"nvfp4"`, `"int4"` or `"int8"`.
        block: what one scale covers on the last two axes; -1 is the whole axis, so `(1, -1)` is a scale a
            token. By default `(1, 32)` for MXFP4, `(1, 16)` for NVFP4, and otherwise `(1, 128)`.
        scale_format: `"float32"` (FP8's default), `"float16"` or `"bfloat16"` (integers take x's dtype);
            `"e4m3"` under a global scale (NVFP4's); or rounded up to a power of two, and kept as `"ue8m0"`
            bytes (MXFP4's), as `"ue8m0_packed"` four to an int32, or as `"ue8m0_float32"`.
        scale: for FP8, a static scale to use for all of x, as an array of one value. Larger values saturate.
        out: where to write, in any strides. Its format, block and type of scales must be the result's.
    """
    checked_format("quantize", format)
    usual = (1, BLOCK_COLUMNS[format]) if scale is None else (-1, -1)
    block = usual if block is None else checked_block("quantize", block)
    attributes = (format, block, "auto" if scale_format is None else scale_format, 0.0)
    result: Quantized = wrapped(call(_QUANTIZE, (x, scale), out, attributes))
    return result


def quantized_input(
    function: str, x: Array, format: Any, block: Block | None, scale: Array | None
) -> Quantized:
    """A layer's x under `quantize_input`, with its `input_block` or `input_scale`."""
    if format is None:
        raise ValueError(f"{function}: input_block or input_scale is given, but quantize_input is not")
    if isinstance(x, Quantized):
        raise TypeError(f"{function}: x is a Quantized, but with quantize_input must be plain")
    if format in INTEGERS:
        raise ValueError(f"{function}: quantize_input is {format!r}, but must be an FP8 or FP4 format")
    return quantize(x, format, block=block, scale=scale)


def dequantize(q: Quantized, dtype: Any = None, *, out: Array | None = None) -> Array:
    """The real values, computed in fp32 and rounded to `dtype`: by default `out`'s, or else float32."""
    return call(_DEQUANTIZE, (q,), out, (dtype_choice(dtype),))
