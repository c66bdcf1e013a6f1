"""Gradients of the matrix multiplications. Their GEMMs run in ridgeline, and can be differentiated again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ridgeline._ops.schema import Array

_GATED = ("swiglu", "geglu", "geglu_tanh", "clamped_swiglu")


class Backward(NamedTuple):
    """A forward call as its gradient sees it."""

    inputs: tuple[Array, ...]  # Those that the gradient does not read are None.
    shapes: tuple[Any, ...]
    needed: tuple[bool, ...]
    attributes: dict[str, Any]
    matmul: Callable[..., Array]  # Takes a, b and optionally the result's dtype.


class Gradient(NamedTuple):
    backward: Callable[[Backward, Array], tuple[Array, ...]]
    inputs_read: Callable[[dict[str, Any]], int]  # How many leading inputs it reads, given the attributes.


def _scaled(gradient: Array, factor: float) -> Array:
    return gradient if factor == 1 else gradient * factor


def _flatten_rows(array: Array) -> Array:
    return array.unsqueeze(0).flatten(0, -2)


def _swish_slope(x: Array, alpha: float) -> Array:
    """The derivative of x * sigmoid(alpha * x)."""
    sigmoid = torch.sigmoid(alpha * x)
    return sigmoid * (1 + alpha * x * (1 - sigmoid))


def _through_gate(gradient: Array, values: Array, attributes: dict[str, Any]) -> Array:
    layout = attributes["gate_layout"]
    gate, up = (
        (values[..., 0::2], values[..., 1::2]) if layout == "interleaved" else values.tensor_split(2, -1)
    )
    if layout == "second":
        gate, up = up, gate

    if attributes["activation"] in ("geglu", "geglu_tanh"):
        form = "none" if attributes["activation"] == "geglu" else "tanh"
        to_gate = torch.ops.aten.gelu_backward(gradient * up, gate, approximate=form)
        to_up = gradient * torch.nn.functional.gelu(gate, approximate=form)
    else:
        alpha, limit, offset = 1.0, float("inf"), 0.0
        if attributes["activation"] == "clamped_swiglu":
            alpha, limit, offset = (attributes[f"swiglu_{name}"] for name in ("alpha", "limit", "up_offset"))
        clamped = gate.clamp(max=limit)
        to_gate = (
            gradient * (up.clamp(-limit, limit) + offset) * _swish_slope(clamped, alpha) * (gate <= limit)
        )
        to_up = gradient * clamped * torch.sigmoid(alpha * clamped) * (up.abs() <= limit)

    if layout == "interleaved":
        return torch.stack((to_gate, to_up), -1).flatten(-2)
    return torch.cat((to_gate, to_up) if layout == "first" else (to_up, to_gate), -1)


def _through_activation(gradient: Array, values: Array, attributes: dict[str, Any]) -> Array:
    activation = attributes["activation"]
    if activation in _GATED:
        return _through_gate(gradient, values, attributes)
    if activation == "relu":
        return torch.ops.aten.threshold_backward(gradient, values, 0)
    if activation == "squared_relu":
        return gradient * 2 * values.relu()
    if activation == "silu":
        return gradient * _swish_slope(values, 1.0)
    return torch.ops.aten.gelu_backward(
        gradient, values, approximate="tanh" if activation == "gelu_tanh" else "none"
    )


def _linear(call: Backward, gradient: Array) -> tuple[Array, ...]:
    x, weight, bias, residual, _ = call.inputs
    if call.shapes[4] is not None:
        raise RuntimeError("linear: a call with a scale has no gradient")
    if call.attributes["activation"] == "add_relu":
        values = call.matmul(x, weight.mT if weight.dim() == 2 else weight, "float32")
        if bias is not None:
            values = values + (bias if weight.dim() == 2 else bias.reshape(()))
        gradient = gradient * ((values if residual is None else values + residual) > 0)
    to_residual = gradient.sum_to_size(call.shapes[3]) if call.needed[3] else None
    if weight.dim() == 1:
        weight, gradient = weight.unsqueeze(0), gradient.unsqueeze(-1)
    if call.attributes["activation"] not in ("none", "add_relu") and any(call.needed[:3]):
        # The forward pass never stored what went into the activation.
        values = call.matmul(x, weight.mT, "float32")
        gradient = _through_activation(
            gradient.float(), values if bias is None else values + bias, call.attributes
        )

    to_bias = (
        _flatten_rows(gradient).sum(0, dtype=torch.float32).sum_to_size(call.shapes[2])
        if call.needed[2]
        else None
    )
    gradient = gradient.to(x.dtype)
    to_x = call.matmul(gradient, weight) if call.needed[0] else None
    to_weight = None
    if call.needed[1]:
        to_weight = call.matmul(_flatten_rows(gradient).mT, _flatten_rows(x)).reshape(call.shapes[1])
    return to_x, to_weight, to_bias, to_residual


def _matmul(call: Backward, gradient: Array) -> tuple[Array, ...]:
    a, b = call.inputs[:2]
    gradient = gradient.to(a.dtype)
    if b.dim() == 1:
        b, gradient = b.unsqueeze(-1), gradient.unsqueeze(-1)
    if a.dim() == 1:
        a, gradient = a.unsqueeze(0), gradient.unsqueeze(-2)

    to_a = to_b = None
    if call.needed[0]:
        to_a = call.matmul(gradient, b.mT).sum_to_size(a.shape).reshape(call.shapes[0])
    if call.needed[1]:
        if b.dim() == 2:
            # One GEMM over all rows, in place of a copy of b's gradient for every matrix in the batch.
            a, gradient = _flatten_rows(a), _flatten_rows(gradient)
        to_b = call.matmul(a.mT, gradient).sum_to_size(b.shape).reshape(call.shapes[1])
    return to_a, to_b


def _addmm(call: Backward, gradient: Array) -> tuple[Array, ...]:
    alpha, beta = call.attributes["alpha"], call.attributes["beta"]
    factors = (None if part is None else _scaled(part, alpha) for part in _matmul(call, gradient))
    return *factors, _scaled(gradient.sum_to_size(call.shapes[2]), beta) if call.needed[2] else None


GRADIENTS = {
    "linear": Gradient(_linear, lambda attributes: 4 if attributes["activation"] == "add_relu" else 3),
    "matmul": Gradient(_matmul, lambda _: 2),
    "addmm": Gradient(_addmm, lambda _: 2),
}
