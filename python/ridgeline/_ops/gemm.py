"""The dense matrix multiplications."""

from typing import Any, Literal

from ridgeline._operations import Activation, GateLayout, SwiGLU
from ridgeline._ops.dispatch import call
from ridgeline._ops.quantize import quantized_input
from ridgeline._ops.schema import INDEX_OF, SCHEMAS, Array, Attributes, dtype_choice
from ridgeline._quantized import Block, FloatFormat, wrapped

__all__ = ["addmm", "linear", "matmul", "mlp", "rms_norm_linear"]

_RMS_NORM_LINEAR = INDEX_OF["rms_norm_linear"]
_LINEAR, _MLP, _MATMUL, _ADDMM = (INDEX_OF[name] for name in ("linear", "mlp", "matmul", "addmm"))


def linear_attributes(
    activation: Any,
    gate_layout: str,
    out_dtype: Any,
    quantize_input: str | None = None,
    out_format: str | None = None,
    fast_accum: bool = False,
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
        dtype_choice(out_dtype),
        "none" if quantize_input is None else quantize_input,
        "none" if out_format is None else out_format,
        fast_accum,
    )


_PLAIN = linear_attributes(None, "first", None)


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: Activation | Literal["add_relu"] | None = None,
    gate_layout: GateLayout = "first",
    scale: Array | None = None,
    residual: Array | None = None,
    quantize_input: FloatFormat | None = None,
    input_block: Block | None = None,
    input_scale: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    out_format: FloatFormat | None = None,
    fast_accum: bool = False,
) -> Array:
    """`activation(x @ weight.T + bias) * scale + residual`, accumulated in fp32 and rounded once.

    Args:
        x: `[..., K]`, in float16, bfloat16 or float32, or a `Quantized`.
        weight: `[N, K]` in x's dtype, a `Quantized` or a `Prepared`; `[2N, K]` for a gated activation.
        bias: one value for each row of `weight`, in any of the three dtypes.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"`, `"silu"`, `"squared_relu"`, or gated: `"swiglu"`,
            `"geglu"`, `"geglu_tanh"`, `SwiGLU`. `"add_relu"` is a ReLU that follows the residual.
        gate_layout: whether the gate's rows come `"first"` (Llama), `"second"` (diffusers) or `"interleaved"`
            at the even indices (gpt-oss).
        scale, residual: broadcast to the result, in any of the three dtypes.
        quantize_input: a format that a plain x is first quantised to, as `quantize` would.
        input_block, input_scale: `quantize`'s `block` and `scale` for that. `(1, -1)` is a scale a token.
        out: where to write. It may be exactly `residual`, and must not overlap any other input.
        out_dtype: the result's dtype; by default `out`'s, or else a plain x's, or else bfloat16.
        out_format: makes the result a `Quantized`, as `quantize` would from its fp32 values.
        fast_accum: lets FP8 tensor cores keep a whole sum in their accumulators, which have about 14 bits.

    Returns:
        `[..., N]`: `out`, or a new array of x's kind on x's device.
    """
    if input_block is not None or input_scale is not None:
        plain, x = x, quantized_input("linear", x, quantize_input, input_block, input_scale)
        quantize_input, out_dtype = None, plain.dtype if out_dtype is out is out_format is None else out_dtype
    if (
        activation is out_dtype is quantize_input is out_format is None
        and gate_layout == "first"
        and not fast_accum
    ):
        return call(_LINEAR, (x, weight, bias, residual, scale), out, _PLAIN)
    attributes = linear_attributes(activation, gate_layout, out_dtype, quantize_input, out_format, fast_accum)
    return wrapped(call(_LINEAR, (x, weight, bias, residual, scale), out, attributes))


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


def rms_norm_linear(
    x: Array,
    norm_weight: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: Activation | None = None,
    gate_layout: GateLayout = "first",
    residual: Array | None = None,
    quantize_input: FloatFormat | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """`linear(rms_norm(x, norm_weight, eps, weight_offset=weight_offset), weight, bias, ...)`.

    On Hopper it is one launch for up to 8 rows of bfloat16 and a prepared weight.
    """
    attributes = (*linear_attributes(activation, gate_layout, out_dtype, quantize_input), eps, weight_offset)
    return call(_RMS_NORM_LINEAR, (x, weight, bias, residual, None, norm_weight), out, attributes)


def matmul(a: Array, b: Array, *, out: Array | None = None, out_dtype: Any = None) -> Array:
    """`a @ b`, accumulated in fp32, with NumPy's rules for batch axes and vectors.

    Either may be a `Quantized`. `out` and `out_dtype` are as for `linear`.
    """
    return call(_MATMUL, (a, b), out, (dtype_choice(out_dtype), "nn"))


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
    return call(_ADDMM, (a, b, c), out, (dtype_choice(out_dtype), "nn", alpha, beta))
