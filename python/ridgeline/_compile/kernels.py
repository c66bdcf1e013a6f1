"""What a rewritten graph calls: ridgeline's operations, with only tensors and scalars as arguments.

Each is also an operator in `torch.ops.ridgeline_compiled`, which is how Inductor's code calls it. Unlike
those of `torch.ops.ridgeline`, these read `ridgeline.options` when they run, not when they are traced.

`constant` declares a weight prepared. `into` is where to write, and is never set in a graph for Inductor.
"""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import ridgeline
from ridgeline._frameworks.torch import operators  # noqa: F401 - fake tensors need them.
from ridgeline._prepared import standing_for

Function = TypeVar("Function", bound=Callable[..., Any])

library = torch.library.Library("ridgeline_compiled", "DEF")
OPERATORS: dict[Any, Any] = {}

FP8_BLOCK = (1, 128)
_FP8_FORMATS = {torch.float8_e4m3fn: "fp8_e4m3", torch.uint8: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}


def define(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    library.define(name + signature, tags=(torch.Tag.needs_exact_strides,))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ridgeline_compiled::{name}", fake, lib=library)
    return getattr(torch.ops.ridgeline_compiled, name).default


def kernel_with_fake(fake: Callable[..., Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        # Without defaults, Inductor passes every argument by position, which takes the host less time.
        signature = re.sub(r"=[^,)]+", "", torch.library.infer_schema(function, mutates_args=()))
        OPERATORS[function] = define(function.__name__, signature, function, fake)
        return function

    return register


def kernel(function: Function) -> Function:
    """Registers a function as its own fake implementation, since ridgeline's functions take fake tensors."""
    return kernel_with_fake(function)(function)


def is_kernel(node: Any) -> bool:
    return bool(node.op == "call_function" and node.target in OPERATORS)


def call_as_operator(node: Any) -> None:
    if is_kernel(node):
        given = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        given.apply_defaults()
        node.target, node.args, node.kwargs = OPERATORS[node.target], given.args, {}


def call_as_function(node: Any) -> None:
    """The reverse, so that the patterns see an operator that a model calls itself."""
    for function, operator in OPERATORS.items():
        if node.target is operator:
            node.target, node.args, node.kwargs = (
                function,
                (),
                inspect.signature(function).bind(*node.args, **node.kwargs).arguments,
            )


def _choice(name: str | None) -> Any:
    """Hides a string's type from mypy, since an operator's schema cannot have literal types."""
    return name


@kernel
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    gate_layout: str = "first",
    residual: Tensor | None = None,
    constant: bool = False,
    scale: Tensor | None = None,
    into: Tensor | None = None,
) -> Tensor:
    return ridgeline.linear(
        x,
        standing_for(weight) if constant else weight,
        bias,
        activation=_choice(activation),
        gate_layout=_choice(gate_layout),
        scale=scale,
        residual=residual,
        out=into,
    )


@kernel
def mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str | None = None,
    gate_layout: str = "first",
    residual: Tensor | None = None,
    constant: bool = False,
    into: Tensor | None = None,
) -> Tensor:
    first, second = (standing_for(w1), standing_for(w2)) if constant else (w1, w2)
    return ridgeline.mlp(
        x,
        first,
        b1,
        second,
        b2,
        activation=_choice(activation),
        gate_layout=_choice(gate_layout),
        residual=residual,
        out=into,
    )


@kernel
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return ridgeline.matmul(a, b)


@kernel
def addmm(c: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    return ridgeline.addmm(c, a, b, alpha=alpha, beta=beta)


@kernel
def grouped_linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    activation: str | None = None,
    gate_layout: str = "first",
    constant: bool = False,
) -> Tensor:
    return ridgeline.grouped_linear(
        x,
        standing_for(weight) if constant else weight,
        offsets,
        activation=_choice(activation),
        gate_layout=_choice(gate_layout),
    )


def _in_fp8(data: Tensor, scales: Tensor, block: Sequence[int]) -> ridgeline.Quantized:
    return ridgeline.Quantized(data, scales, _choice(_FP8_FORMATS[data.dtype]), (block[0], block[1]))


@kernel
def scaled_linear(
    x: Tensor,
    x_scales: Tensor,
    x_block: Sequence[int],
    weight: Tensor,
    weight_scales: Tensor,
    weight_block: Sequence[int],
    bias: Tensor | None,
    dtype: torch.dtype,
    fast_accum: bool = False,
    activation: str | None = None,
    gate_layout: str = "first",
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    into: Tensor | None = None,
) -> Tensor:
    return ridgeline.linear(
        _in_fp8(x, x_scales, x_block),
        _in_fp8(weight, weight_scales, weight_block),
        bias,
        activation=_choice(activation),
        gate_layout=_choice(gate_layout),
        scale=scale,
        residual=residual,
        out=into,
        out_dtype=dtype,
        fast_accum=fast_accum,
    )


def _empty_blocks(x: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    return (
        x.new_empty((*x.shape[:-1], columns), dtype=torch.float8_e4m3fn),
        x.new_empty((*x.shape[:-1], columns // FP8_BLOCK[1]), dtype=torch.float32),
    )


@kernel_with_fake(lambda x, columns, *_, **__: _empty_blocks(x, columns))
def quantizing_linear(
    x: Tensor,
    columns: int,
    prefix: Tensor | None,
    x_scales: Tensor,
    x_block: Sequence[int],
    weight: Tensor,
    weight_scales: Tensor,
    weight_block: Sequence[int],
    bias: Tensor | None,
    fast_accum: bool = False,
    activation: str | None = None,
    gate_layout: str = "first",
) -> tuple[Tensor, Tensor]:
    """Returns `scaled_linear`'s result in E4M3 blocks. Its `columns` start with those of `prefix`."""
    codes, scales = _empty_blocks(x, columns)
    start = 0 if prefix is None else prefix.shape[-1]
    blocks = start // FP8_BLOCK[1]
    if prefix is not None:
        ridgeline.quantize(
            prefix, "fp8_e4m3", out=_in_fp8(codes[..., :start], scales[..., :blocks], FP8_BLOCK)
        )
    ridgeline.linear(
        _in_fp8(x, x_scales, x_block),
        _in_fp8(weight, weight_scales, weight_block),
        bias,
        activation=_choice(activation),
        gate_layout=_choice(gate_layout),
        out=_in_fp8(codes[..., start:], scales[..., blocks:], FP8_BLOCK),
        out_format="fp8_e4m3",
        fast_accum=fast_accum,
    )
    return codes, scales


@kernel
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str | None = None,
    residual: Tensor | None = None,
    upsample: int = 1,
    constant: bool = False,
    transformed: Tensor | None = None,
    gain: Tensor | None = None,
    into: Tensor | None = None,
) -> Tensor:
    return ridgeline.conv2d(
        x,
        standing_for(weight, transformed) if constant else weight,
        bias,
        stride,
        padding,
        dilation,
        groups,
        activation=_choice(activation),
        residual=residual,
        gain=gain,
        upsample=upsample,
        out=into,
    )


@kernel
def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    end_padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str | None = None,
    residual: Tensor | None = None,
    constant: bool = False,
    into: Tensor | None = None,
) -> Tensor:
    return ridgeline.conv3d(
        x,
        standing_for(weight) if constant else weight,
        bias,
        stride,
        list(zip(padding, end_padding, strict=True)),
        dilation,
        groups,
        activation=_choice(activation),
        residual=residual,
        out=into,
    )


@kernel
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    masked_rows_are_nan: bool = False,
    quantize_input: str | None = None,
    into: Tensor | None = None,
) -> Tensor:
    """A fully masked row gives zeros in fused attention, ours included, but NaN in an explicit softmax."""
    settings: dict[str, Any] = {
        "is_causal": is_causal,
        "scale": scale,
        "quantize_input": quantize_input,
        "out": into,
    }
    if not masked_rows_are_nan:
        return ridgeline.attention(q, k, v, mask, **settings)
    result, lse = ridgeline.attention(q, k, v, mask, return_lse=True, **settings)
    return result.masked_fill_(lse.isneginf().unsqueeze(-1), math.nan)


@kernel
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None = None,
) -> Tensor:
    return ridgeline.group_norm(x, groups, weight, bias, eps, activation=_choice(activation))


@kernel
def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float = 0.0,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return ridgeline.layer_norm(
        x, weight, bias, eps, weight_offset=weight_offset, activation=_choice(activation), out_dtype=dtype
    )


@kernel
def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    weight_offset: float = 0.0,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
    into: Tensor | None = None,
) -> Tensor:
    return ridgeline.rms_norm(
        x,
        weight,
        eps,
        weight_offset=weight_offset,
        bias=bias,
        activation=_choice(activation),
        out=into,
        out_dtype=dtype,
    )


@kernel
def channel_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float = 0.0,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
    into: Tensor | None = None,
) -> Tensor:
    """An RMS norm over axis 1, whose `eps` is a floor."""
    return ridgeline.rms_norm(
        x.movedim(1, -1),
        weight,
        eps,
        weight_offset=weight_offset,
        bias=bias,
        activation=_choice(activation),
        eps_is_floor=True,
        out=None if into is None else into.movedim(1, -1),
        out_dtype=dtype,
    ).movedim(-1, 1)


@kernel
def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns E4M3 codes, and a scale for each row."""
    quantized = ridgeline.quantize(x, "fp8_e4m3", block=(1, -1))
    return quantized.data, quantized.scales


@kernel
def quantized_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    is_rms: bool,
    weight_offset: float = 0.0,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize_rows` of a norm."""
    norm: Any = ridgeline.rms_norm if is_rms else ridgeline.layer_norm
    quantized = norm(
        x,
        weight,
        bias=bias,
        eps=eps,
        weight_offset=weight_offset,
        activation=activation,
        out_format="fp8_e4m3",
        out_block=(1, -1),
    )
    return quantized.data, quantized.scales


@kernel
def rms_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    weight_offset: float,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    gate_layout: str = "first",
    residual: Tensor | None = None,
    constant: bool = False,
) -> Tensor:
    return ridgeline.rms_norm_linear(
        x,
        norm_weight,
        standing_for(weight) if constant else weight,
        bias,
        eps=eps,
        weight_offset=weight_offset,
        activation=_choice(activation),
        gate_layout=_choice(gate_layout),
        residual=residual,
    )


@kernel
def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    full_tables: bool,
    norm: Tensor | None = None,
    eps: float = 0.0,
    weight_offset: float = 0.0,
    into: Tensor | None = None,
) -> Tensor:
    return ridgeline.rope(
        x,
        cos,
        sin,
        interleaved=interleaved,
        full_tables=full_tables,
        norm=norm,
        eps=eps,
        weight_offset=weight_offset,
        out=into,
    )


@kernel
def route(
    logits: Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    return ridgeline.route(
        logits,
        top_k,
        scoring=_choice(scoring),
        renormalize=renormalize,
        bias=bias,
        groups=groups,
        top_groups=top_groups,
        scale=scale,
    )


@kernel
def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    ids: Tensor,
    weights: Tensor,
    b_gate_up: Tensor | None,
    b_down: Tensor | None,
    activation: str,
    gate_layout: str,
    swiglu: Sequence[float],
    residual: Tensor | None = None,
    constant: bool = False,
) -> Tensor:
    """`swiglu` has the parameters of a `SwiGLU`, or is empty."""
    first, second = (standing_for(w_gate_up), standing_for(w_down)) if constant else (w_gate_up, w_down)
    return ridgeline.moe(
        x,
        first,
        second,
        ids,
        weights,
        b_gate_up=b_gate_up,
        b_down=b_down,
        activation=ridgeline.SwiGLU(*swiglu) if swiglu else _choice(activation),
        gate_layout=_choice(gate_layout),
        residual=residual,
    )


@kernel
def routed_moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    b_gate_up: Tensor | None,
    b_down: Tensor | None,
    activation: str,
    gate_layout: str,
    swiglu: Sequence[float],
    logits: Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    residual: Tensor | None = None,
    constant: bool = False,
) -> Tensor:
    first, second = (standing_for(w_gate_up), standing_for(w_down)) if constant else (w_gate_up, w_down)
    return ridgeline.routed_moe(
        x,
        first,
        second,
        logits,
        top_k,
        scoring=_choice(scoring),
        renormalize=renormalize,
        bias=bias,
        groups=groups,
        top_groups=top_groups,
        scale=scale,
        b_gate_up=b_gate_up,
        b_down=b_down,
        activation=ridgeline.SwiGLU(*swiglu) if swiglu else _choice(activation),
        gate_layout=_choice(gate_layout),
        residual=residual,
    )
