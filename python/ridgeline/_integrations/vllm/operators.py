"""The operators that vLLM's compiler sees. It traces a model once, so each chooses its kernel as it runs."""

from collections.abc import Callable
from typing import Any

import torch

import ridgeline
from ridgeline._integrations.quantized_layers import fp8_input_settings
from ridgeline._ops.schema import Array
from ridgeline._prepared import standing_for
from ridgeline._quantized import from_parts

HALF_DTYPES = (torch.bfloat16, torch.float16)

_library = torch.library.Library("ridgeline_vllm", "DEF")


def plain(parameter: Array | None) -> Array | None:
    """vLLM's parameters are subclasses, which would take ridgeline's slower way through the dispatcher."""
    return None if parameter is None else parameter.data


def _operator(signature: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        _library.define(function.__name__ + signature)
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")
        operator = getattr(torch.ops.ridgeline_vllm, function.__name__).default
        torch.library.register_fake(operator, fake, lib=_library)
        return operator

    return define


def _fake_product(x: Array, weight: Array, gate: str | None, *_: Any) -> Array:
    return x.new_empty((*x.shape[:-1], weight.shape[0] // (2 if gate else 1)))


@_operator("(Tensor x, Tensor weight, str? gate, Tensor? bias) -> Tensor", _fake_product)
def linear(x: Array, weight: Array, gate: Any, bias: Array | None) -> Array:
    return ridgeline.linear(x, standing_for(plain(weight)), plain(bias), activation=gate)


@_operator(
    "(Tensor x, Tensor data, str? gate, Tensor scales, Tensor? zeros_or_global_scale, str format, "
    "int[2] block, Tensor? bias, Tensor? input_scale) -> Tensor",
    _fake_product,
)
def quantized_linear(
    x: Array,
    data: Array,
    gate: Any,
    scales: Array,
    zeros_or_global_scale: Array | None,
    format: str,
    block: list[int],
    bias: Array | None,
    input_scale: Array | None,
) -> Array:
    weight = from_parts((plain(data), plain(scales), plain(zeros_or_global_scale), format, *block))
    settings = fp8_input_settings(weight, x)
    if settings and input_scale is not None:
        settings |= {"input_block": (-1, -1), "input_scale": plain(input_scale)}
    return ridgeline.linear(x, standing_for(weight), plain(bias), activation=gate, **settings)


@_operator("(Tensor x, Tensor? weight, float eps) -> Tensor", lambda x, *_: x.new_empty(x.shape))
def rms_norm(x: Array, weight: Array | None, eps: float) -> Array:
    return ridgeline.rms_norm(x, plain(weight), eps)


@_operator(
    "(Tensor x, Tensor residual, Tensor? weight, float eps) -> (Tensor, Tensor)",
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
)
def add_rms_norm(x: Array, residual: Array, weight: Array | None, eps: float) -> Any:
    return ridgeline.rms_norm(x, plain(weight), eps, residual=residual)
