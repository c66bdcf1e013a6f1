"""The public operations whose rows choose among several weights."""

from typing import Any, Literal

from ridgeline._operations import Activation, GateLayout
from ridgeline._ops.dispatch import call
from ridgeline._ops.gemm import linear_attributes
from ridgeline._ops.quantize import quantized_input
from ridgeline._ops.schema import INDEX_OF, Array, Attributes
from ridgeline._quantized import Block, FloatFormat, Quantized, checked_block, wrapped

__all__ = ["grouped_linear", "moe", "routed_moe"]

_ROUTED_MOE = INDEX_OF["routed_moe"]
_GROUPED_LINEAR, _MOE = INDEX_OF["grouped_linear"], INDEX_OF["moe"]


def grouped_linear(
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None = None,
    *,
    activation: Activation | None = None,
    gate_layout: GateLayout = "first",
    residual: Array | None = None,
    quantize_input: FloatFormat | None = None,
    input_block: Block | None = None,
    input_scale: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    out_format: FloatFormat | None = None,
) -> Array:
    """`linear` with `weight[g]` and `bias[g]` for rows `offsets[g]:offsets[g + 1]` of x.

    A row in no group gets its residual, or zeros. The keyword arguments are as for `linear`.

    Args:
        x: `[rows, K]`, plain or a `Quantized`.
        weight: `[groups, N, K]`; `[groups, 2N, K]` for a gated activation.
        offsets: int32 or int64 `[groups + 1]`, on x's device. One that decreases or leaves x raises on the
            CPU. On a GPU it is clamped to lie between the one before it and `rows`.
        bias: one value for each row of each weight, or what broadcasts to that.

    Returns:
        `[rows, N]`.
    """
    if input_block is not None or input_scale is not None:
        plain, x = x, quantized_input("grouped_linear", x, quantize_input, input_block, input_scale)
        quantize_input, out_dtype = None, plain.dtype if out_dtype is out is out_format is None else out_dtype
    attributes = linear_attributes(activation, gate_layout, out_dtype, quantize_input, out_format)
    return wrapped(call(_GROUPED_LINEAR, (x, weight, offsets, bias, residual), out, attributes))


def moe_attributes(
    activation: Any,
    gate_layout: str,
    out_dtype: Any,
    quantize_input: str | None,
    first_expert: int = 0,
    all_experts: int = 0,
    input_block: tuple[int, ...] = (),
) -> Attributes:
    *of_layer, _out_format, _fast_accum = linear_attributes(
        activation, gate_layout, out_dtype, quantize_input
    )
    return (*of_layer, first_expert, all_experts, input_block)


def moe(
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    expert_ids: Array,
    expert_weights: Array,
    *,
    b_gate_up: Array | None = None,
    b_down: Array | None = None,
    activation: Activation | None = "swiglu",
    gate_layout: GateLayout = "first",
    quantize_input: FloatFormat | None = None,
    input_block: Block | None = None,
    input_scale: Array | None = None,
    hidden_scale: Array | None = None,
    residual: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """A mixture-of-experts layer: for each token, the weighted sum of what its experts make of it.

    Expert e gives `linear(linear(x, w_gate_up[e], b_gate_up[e], activation=...), w_down[e], b_down[e])`. The
    sum is taken in fp32, in the order of `expert_ids`, and `residual` is added to it.

    Args:
        x: `[tokens, H]`, plain or a `Quantized`.
        w_gate_up: `[experts, 2I, H]`; `[experts, I, H]` for an activation that is not gated.
        w_down: `[experts, H, I]`.
        expert_ids: int32 or int64 `[tokens, top_k]`. -1 means "not on this device", and adds nothing. Any
            other id that is no expert's raises on the CPU, and counts as -1 on a GPU.
        expert_weights: `[tokens, top_k]`, in float16, bfloat16 or float32.
        quantize_input: a format that the hidden layer, and x if it is plain, are quantised to.
        input_block: `quantize`'s `block` for both: `(1, -1)` is a scale a token.
        input_scale, hidden_scale: static scales for x and for the hidden layer, which are given together.
        out: where to write. It may be exactly `residual`, and must not overlap any other input.
        out_dtype: the result's dtype; by default `out`'s, or else a plain x's, or else bfloat16.

    Returns:
        `[tokens, H]`.
    """
    block: tuple[int, ...] = () if input_block is None else checked_block("moe", input_block)
    if input_scale is not None or hidden_scale is not None:
        if hidden_scale is None or (input_scale is None and not isinstance(x, Quantized)):
            raise ValueError("moe: static scales need both input_scale and hidden_scale")
        block = block or (-1, -1)
        if input_scale is not None:
            plain, x = x, quantized_input("moe", x, quantize_input, input_block, input_scale)
            out_dtype = plain.dtype if out_dtype is out is None else out_dtype
    inputs = (
        x,
        w_gate_up,
        w_down,
        expert_ids,
        expert_weights,
        b_gate_up,
        b_down,
        residual,
        None,
        hidden_scale,
    )
    attributes = moe_attributes(activation, gate_layout, out_dtype, quantize_input, input_block=block)
    return call(_MOE, inputs, out, attributes)


def routed_moe(
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    logits: Array,
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    b_gate_up: Array | None = None,
    b_down: Array | None = None,
    activation: Activation | None = "swiglu",
    gate_layout: GateLayout = "first",
    quantize_input: FloatFormat | None = None,
    residual: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """`moe` on the experts that `route` chooses. For a few tokens, the choice needs no launch of its own."""
    *of_layer, _out_format, _fast_accum = linear_attributes(
        activation, gate_layout, out_dtype, quantize_input
    )
    inputs = (x, w_gate_up, w_down, logits, bias, b_gate_up, b_down, residual)
    return call(_ROUTED_MOE, inputs, out, (*of_layer, top_k, scoring, renormalize, groups, top_groups, scale))
