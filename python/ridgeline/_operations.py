"""The public operations: typed signatures over the schemas."""

import operator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ridgeline._dispatch import call
from ridgeline._quantized import Block, Format, Quantized, checked_block, checked_format, wrapped
from ridgeline._schema import BLOCK_COLUMNS, INDEX_OF, SCHEMAS, Array, Attributes, dtype_name

_LINEAR, _MATMUL, _ADDMM, _FILL = (INDEX_OF[name] for name in ("linear", "matmul", "addmm", "fill"))
_MLP, _QUANTIZE, _DEQUANTIZE, _SUM = (INDEX_OF[name] for name in ("mlp", "quantize", "dequantize", "sum"))


@dataclass(frozen=True)
class SwiGLU:
    """gpt-oss's clamped gate, with its values as the defaults.

    With `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`, it gives
    `g * sigmoid(alpha * g) * (u + up_offset)`. `limit` may be infinite.
    """

    alpha: float = 1.702
    limit: float = 7.0
    up_offset: float = 1.0


PlainActivation: TypeAlias = Literal["relu", "gelu", "gelu_tanh", "silu"]
Activation: TypeAlias = PlainActivation | Literal["swiglu", "geglu"] | SwiGLU
GateLayout: TypeAlias = Literal["first", "second", "interleaved"]
ScaleFormat: TypeAlias = Literal["float32", "ue8m0", "ue8m0_packed", "ue8m0_float32", "e4m3"]


def _dtype_choice(dtype: Any) -> str:
    return "auto" if dtype is None else dtype_name(dtype)


def linear_attributes(
    activation: Any,
    gate_layout: str,
    out_dtype: Any,
    quantize_input: str | None = None,
    out_format: str | None = None,
) -> Attributes:
    swiglu: Any = SwiGLU
    if activation is None:
        activation = "none"
    elif isinstance(activation, SwiGLU):
        activation, swiglu = "clamped_swiglu", activation
    return (
        activation,
        swiglu.alpha,
        swiglu.limit,
        swiglu.up_offset,
        gate_layout,
        _dtype_choice(out_dtype),
        "none" if quantize_input is None else quantize_input,
        "none" if out_format is None else out_format,
    )


_PLAIN = linear_attributes(None, "first", None)


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: Activation | Literal["add_relu"] | None = None,
    gate_layout: GateLayout = "first",
    residual: Array | None = None,
    quantize_input: Format | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    out_format: Format | None = None,
) -> Array:
    """`activation(x @ weight.T + bias) + residual`, accumulated in fp32 and rounded once.

    Args:
        x: `[..., K]`, in float16, bfloat16 or float32, or a `Quantized`.
        weight: `[N, K]` in x's dtype, a `Quantized` or a `Prepared`; `[2N, K]` for a gated activation.
        bias: one value for each row of `weight`, in any of the three dtypes.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"`, `"silu"`, or gated: `"swiglu"`, `"geglu"`, `SwiGLU`.
            `"add_relu"` is a ReLU that follows the residual.
        gate_layout: whether the gate's rows come `"first"` (Llama), `"second"` (diffusers) or `"interleaved"`
            at the even indices (gpt-oss).
        residual: broadcasts to the result, in any of the three dtypes.
        quantize_input: a format that a plain x is first quantised to, as `quantize` would.
        out: where to write. It may be exactly `residual`, and must not overlap any other input.
        out_dtype: the result's dtype; by default `out`'s, or else a plain x's, or else bfloat16.
        out_format: makes the result a `Quantized`, as `quantize` would from its fp32 values.

    Returns:
        `[..., N]`: `out`, or a new array of x's kind on x's device.
    """
    if activation is out_dtype is quantize_input is out_format is None and gate_layout == "first":
        return call(_LINEAR, (x, weight, bias, residual), out, _PLAIN)
    attributes = linear_attributes(activation, gate_layout, out_dtype, quantize_input, out_format)
    return wrapped(call(_LINEAR, (x, weight, bias, residual), out, attributes))


def mlp_attributes(activation: Any, gate_layout: str = "first") -> Attributes:
    return linear_attributes(activation, gate_layout, None)[: len(SCHEMAS[_MLP].attributes)]


def mlp(
    x: Array,
    w1: Array,
    b1: Array | None,
    w2: Array,
    b2: Array | None,
    *,
    activation: Activation | None = None,
    gate_layout: GateLayout = "first",
    residual: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`linear(linear(x, w1, b1, activation=activation), w2, b2, residual=residual)`.

    On Hopper it is one kernel, with no hidden layer in memory, if x and the result have up to 256 columns.
    The arguments are those of the two calls.
    """
    return call(_MLP, (x, w1, b1, w2, b2, residual), out, mlp_attributes(activation, gate_layout))


def matmul(a: Array, b: Array, *, out: Array | None = None, out_dtype: Any = None) -> Array:
    """`a @ b`, accumulated in fp32, with NumPy's rules for batch axes and vectors.

    Either may be a `Quantized`. `out` and `out_dtype` are as for `linear`.
    """
    return call(_MATMUL, (a, b), out, (_dtype_choice(out_dtype), "nn"))


def addmm(
    c: Array,
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """`alpha * (a @ b) + beta * c`, accumulated in fp32 and rounded once.

    `a` and `b` are as for `matmul`. `c` broadcasts to the result, costs no more than a bias when it is a
    row or a column, and is not read if `beta` is 0. `out` may be exactly `c`.
    """
    return call(_ADDMM, (a, b, c), out, (_dtype_choice(out_dtype), "nn", alpha, beta))


def fill(out: Array, value: float) -> Array:
    """Sets every element of `out` to `value`, and returns `out`."""
    return call(_FILL, (), out, (value,))


def sum(x: Array, axis: int | None = None, *, out: Array | None = None, out_dtype: Any = None) -> Array:
    """Over one axis or all, accumulated in float64 in a fixed order, and then rounded.

    x and the result may be float16, bfloat16, float32 or float64. `out` and `out_dtype` are as for `linear`.
    """
    if axis is None:
        return call(_SUM, (x,), out, (1.0, 0.0, _dtype_choice(out_dtype)))
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"sum: axis is of type {type(axis).__name__}, but must be an integer or None")
    return call(_SUM, (x,), out, (0.0, float(operator.index(axis)), _dtype_choice(out_dtype)))


def quantize(
    x: Array,
    format: Format,
    *,
    block: Block | None = None,
    scale_format: ScaleFormat | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """Scales each block's largest magnitude to the format's largest value, and rounds to nearest even.

    Every device gives the same bytes. A block of zeros gets the smallest scale. A block that holds an
    infinity or a NaN gets a NaN scale, so all of it dequantises to NaN.

    Args:
        x: in float16, bfloat16 or float32.
        format: `"fp8_e4m3"`, `"fp8_e5m2"`, `"mxfp4"` or `"nvfp4"`.
        block: what one scale covers on the last two axes; -1 is the whole axis. By default `(1, 128)` for
            FP8, `(1, 32)` for MXFP4 and `(1, 16)` for NVFP4.
        scale_format: `"float32"` (FP8's default); `"e4m3"` under a global scale (NVFP4's); or rounded up to a
            power of two, and kept as `"ue8m0"` bytes (MXFP4's), as `"ue8m0_packed"` four to an int32, or as
            `"ue8m0_float32"`.
        out: where to write, in any strides. Its format, block and type of scales must be the result's.
    """
    checked_format("quantize", format)
    rows, columns = (1, BLOCK_COLUMNS[format]) if block is None else checked_block("quantize", block)
    attributes = (format, rows, columns, "auto" if scale_format is None else scale_format, 0.0)
    result: Quantized = wrapped(call(_QUANTIZE, (x,), out, attributes))
    return result


def dequantize(q: Quantized, dtype: Any = None, *, out: Array | None = None) -> Array:
    """The real values, computed in fp32 and rounded to `dtype`: by default `out`'s, or else float32."""
    return call(_DEQUANTIZE, (q,), out, (_dtype_choice(dtype),))
