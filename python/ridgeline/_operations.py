"""The public operations: typed signatures over the schemas."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ridgeline._dispatch import call
from ridgeline._schema import INDEX_OF, Array, Attributes, dtype_name

_LINEAR, _MATMUL, _ADDMM, _FILL = (INDEX_OF[name] for name in ("linear", "matmul", "addmm", "fill"))


@dataclass(frozen=True)
class SwiGLU:
    """gpt-oss's clamped gate, with its values as the defaults.

    With `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`, it gives
    `g * sigmoid(alpha * g) * (u + up_offset)`. `limit` may be infinite.
    """

    alpha: float = 1.702
    limit: float = 7.0
    up_offset: float = 1.0


Activation: TypeAlias = Literal["relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu"] | SwiGLU
GateLayout: TypeAlias = Literal["first", "second", "interleaved"]


def linear_attributes(activation: Any, gate_layout: str, out_dtype: Any) -> Attributes:
    dtype = "auto" if out_dtype is None else dtype_name(out_dtype)
    if activation is None:
        activation = "none"
    elif isinstance(activation, SwiGLU):
        return (
            "clamped_swiglu",
            activation.alpha,
            activation.limit,
            activation.up_offset,
            gate_layout,
            dtype,
        )
    return (activation, SwiGLU.alpha, SwiGLU.limit, SwiGLU.up_offset, gate_layout, dtype)


_PLAIN = linear_attributes(None, "first", None)


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: Activation | None = None,
    gate_layout: GateLayout = "first",
    residual: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """`activation(x @ weight.T + bias) + residual`, accumulated in fp32 and rounded once.

    Args:
        x: `[..., K]`, in float16, bfloat16 or float32.
        weight: `[N, K]` in x's dtype, or `[2N, K]` for a gated activation.
        bias: one value for each row of `weight`, in any of the three dtypes.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"`, `"silu"`, or gated: `"swiglu"`, `"geglu"`, `SwiGLU`.
        gate_layout: whether the gate's rows come `"first"` (Llama), `"second"` (diffusers) or `"interleaved"`
            at the even indices (gpt-oss).
        residual: broadcasts to the result, in any of the three dtypes.
        out: where to write. It may be exactly `residual`, and must not overlap any other input.
        out_dtype: the result's dtype; by default `out`'s, or else x's.

    Returns:
        `[..., N]`: `out`, or a new array of x's kind on x's device.
    """
    plain = activation is None and out_dtype is None and gate_layout == "first"
    attributes = _PLAIN if plain else linear_attributes(activation, gate_layout, out_dtype)
    return call(_LINEAR, (x, weight, bias, residual), out, attributes)


def matmul(a: Array, b: Array, *, out: Array | None = None, out_dtype: Any = None) -> Array:
    """`a @ b`, accumulated in fp32, with NumPy's rules for batch axes and vectors.

    `out` and `out_dtype` are as for `linear`.
    """
    return call(_MATMUL, (a, b), out, ("auto" if out_dtype is None else dtype_name(out_dtype),))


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
    return call(_ADDMM, (a, b, c), out, ("auto" if out_dtype is None else dtype_name(out_dtype), alpha, beta))


def fill(out: Array, value: float) -> Array:
    """Sets every element of `out` to `value`, and returns `out`."""
    return call(_FILL, (), out, (value,))
