"""Gradients of the matrix multiplications.

The backward pass differentiates a call as a plain GEMM, which runs in ridgeline, and an epilogue in JAX.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ridgeline._frameworks.jax import calls
from ridgeline._frameworks.jax.sharding import aligned
from ridgeline._ops.options import OptionValues
from ridgeline._ops.schema import INDEX_OF, SCHEMAS, Array, Attributes, Inputs
from ridgeline._quantized import Quantized

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "squared_relu": lambda x: jax.nn.relu(x) ** 2,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
}


def _bare_gemm(a: Array, b: Array, transposed: tuple[bool, bool], options: OptionValues) -> Array:
    """In float32. `transposed` says which operands are given transposed."""
    layout = "".join("t" if flag else "n" for flag in transposed)
    return calls.call(INDEX_OF["matmul"], (a, b), None, ("float32", layout), options)


_gemm: Any = jax.custom_vjp(_bare_gemm, nondiff_argnums=(2, 3))


def _summed_to(operand: Array, gradient: Array) -> Array:
    gradient = gradient.sum(tuple(range(gradient.ndim - operand.ndim)))
    broadcast = tuple(axis for axis, size in enumerate(operand.shape) if size != gradient.shape[axis])
    return gradient.sum(broadcast, keepdims=True).astype(operand.dtype)


def _gemm_backward(
    transposed: tuple[bool, bool], options: OptionValues, operands: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    a, b = operands
    gradient = gradient.astype(a.dtype)
    to_a = (
        (b, gradient, (transposed[1], True)) if transposed[0] else (gradient, b, (False, not transposed[1]))
    )
    to_b = (
        (gradient, a, (True, transposed[0])) if transposed[1] else (a, gradient, (not transposed[0], False))
    )
    return _summed_to(a, _gemm(*to_a, options)), _summed_to(b, _gemm(*to_b, options))


_gemm.defvjp(lambda a, b, transposed, options: (_gemm(a, b, transposed, options), (a, b)), _gemm_backward)


def _multiplied(a: Array, b: Array, b_is_transposed: bool, options: OptionValues) -> Array:
    """With NumPy's rules for vectors."""
    if b.ndim == 1:
        return _multiplied(a, b[None], True, options)[..., 0]
    if b.ndim == 2:
        # One GEMM over all rows, in place of a copy of b's gradient for every matrix in the batch.
        rows = jax.lax.collapse(a[None], 0, a.ndim)
        values = _gemm(rows, b, (False, b_is_transposed), options)
        return values.reshape(*a.shape[:-1], values.shape[-1])
    if a.ndim == 1:
        return _multiplied(a[None], b, b_is_transposed, options)[..., 0, :]
    return _gemm(a, b, (False, b_is_transposed), options)


def _activated(values: Array, attributes: dict[str, Any]) -> Array:
    activation, layout = attributes["activation"], attributes["gate_layout"]
    if activation in _ACTIVATIONS:
        return _ACTIVATIONS[activation](values)
    gate, up = (values[..., 0::2], values[..., 1::2]) if layout == "interleaved" else jnp.split(values, 2, -1)
    if layout == "second":
        gate, up = up, gate
    if activation != "clamped_swiglu":
        return (
            _ACTIVATIONS[{"geglu": "gelu", "geglu_tanh": "gelu_tanh", "swiglu": "silu"}[activation]](gate)
            * up
        )
    alpha, limit, offset = (attributes[f"swiglu_{name}"] for name in ("alpha", "limit", "up_offset"))
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + offset)


def _added(values: Array, term: Array | None, factor: float = 1) -> Array:
    return values if term is None else values + factor * term.astype(jnp.float32)


def _linear(inputs: Any, attributes: dict[str, Any], options: OptionValues) -> Array:
    x, weight, bias, residual, scale = inputs
    values = _added(_multiplied(x, jnp.atleast_2d(weight), True, options), bias)
    relu_is_last = attributes["activation"] == "add_relu"
    values = values if relu_is_last else _activated(values, attributes)
    values = values[..., 0] if weight.ndim == 1 else values
    values = _added(values if scale is None else values * scale.astype(jnp.float32), residual)
    return jax.nn.relu(values) if relu_is_last else values


def _matmul(inputs: Any, _attributes: dict[str, Any], options: OptionValues) -> Array:
    return _multiplied(inputs[0], inputs[1], False, options)


def _addmm(inputs: Any, attributes: dict[str, Any], options: OptionValues) -> Array:
    return _added(attributes["alpha"] * _matmul(inputs, attributes, options), inputs[2], attributes["beta"])


_DECOMPOSITIONS = {"linear": _linear, "matmul": _matmul, "addmm": _addmm}


def _fused_call(operation: int, attributes: Attributes, options: OptionValues, inputs: Inputs) -> Array:
    return calls.call(operation, inputs, None, attributes, options)


_fused: Any = jax.custom_vjp(_fused_call, nondiff_argnums=(0, 1, 2))


def _fused_backward(
    operation: int, attributes: Attributes, options: OptionValues, inputs: Inputs, gradient: Array
) -> Any:
    schema = SCHEMAS[operation]
    named = schema.named_attributes(attributes)
    _, pull_back = jax.vjp(lambda arrays: _DECOMPOSITIONS[schema.name](arrays, named, options), inputs)
    return pull_back(gradient.astype(jnp.float32))


_fused.defvjp(lambda *arguments: (_fused(*arguments), arguments[-1]), _fused_backward)


def call(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    """Only a traced call can be differentiated, so others skip the wrapper's cost."""
    schema = SCHEMAS[operation]
    if (
        schema.name in _DECOMPOSITIONS
        and out is None
        and any(isinstance(argument, jax.core.Tracer) for argument in inputs)
        and not any(isinstance(argument, Quantized) for argument in inputs)
        and not schema.quantizes(attributes)
    ):
        # The casts come before the custom rule, whose gradients then have the types of its arguments.
        arrays, structure = jax.tree.flatten(inputs)
        return _fused(operation, attributes, options, structure.unflatten(aligned(schema.name, arrays)))
    return calls.call(operation, inputs, out, attributes, options)
