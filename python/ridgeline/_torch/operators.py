"""Registers each schema as `torch.ops.ridgeline.NAME` and `NAME_out`, for every call that PyTorch must see:
compiled, differentiated, autocast, or on a subclass. Other calls never come here."""

from typing import Any

import torch
from torch.autograd import forward_ad

from ridgeline import _native
from ridgeline._options import OPTION_TYPES, OptionValues
from ridgeline._quantized import Quantized
from ridgeline._schema import DTYPES, SCHEMAS, Array, Attributes, Inputs, Schema, dtype_name
from ridgeline._torch import quantized_operators
from ridgeline._torch.gradients import GRADIENTS, Backward, inputs_needed
from ridgeline._torch.registration import check_if_concrete, define, library, scalar_parameters
from ridgeline._torch.shapes import empty_result

# These have no gradient, and so only the operators that also take quantised arguments.
_LAYERS = ("grouped_linear", "moe", "mlp")


def _split(schema: Schema, arguments: tuple[Any, ...]) -> tuple[Inputs, Attributes, Any]:
    attributes_end = len(schema.inputs) + len(schema.attributes)
    return (
        arguments[: len(schema.inputs)],
        arguments[len(schema.inputs) : attributes_end],
        arguments[attributes_end:],
    )


def _parameters(schema: Schema) -> str:
    inputs = [f"Tensor{'?' if spec.optional else ''} {spec.name}" for spec in schema.inputs]
    return ", ".join([*inputs, scalar_parameters(schema)])


def _define_out(operation: int, schema: Schema) -> Any:
    def run(out: Array, *arguments: Any) -> None:
        inputs, attributes, options = _split(schema, arguments)
        _native.run_torch(operation, inputs, out, attributes, options)

    def fake(out: Array, *arguments: Any) -> None:
        inputs, attributes, _ = _split(schema, arguments)
        check_if_concrete(operation, inputs, out, attributes)

    return define(f"{schema.name}_out", f"(Tensor(a!) out, {_parameters(schema)}) -> ()", run, fake)


def _define_functional(operation: int, schema: Schema) -> Any:
    def run(*arguments: Any) -> Array:
        inputs, attributes, options = _split(schema, arguments)
        return _native.run_torch(operation, inputs, None, attributes, options)

    def fake(*arguments: Any) -> Array:
        inputs, attributes, _ = _split(schema, arguments)
        check_if_concrete(operation, inputs, None, attributes)
        return empty_result(schema, inputs, attributes)[0]

    operator = define(schema.name, f"({_parameters(schema)}) -> Tensor", run, fake)
    _register_gradient(schema)
    return operator


def _register_gradient(schema: Schema) -> None:
    gradient_of = GRADIENTS[schema.name]
    count = len(schema.inputs)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
        arrays, ctx.attributes, ctx.options = _split(schema, tuple(inputs))
        ctx.shapes = tuple(None if array is None else array.shape for array in arrays)
        kept = inputs_needed(schema.name, schema.named_attributes(ctx.attributes))
        ctx.save_for_backward(*arrays[:kept], *[None] * (count - kept))

    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        attributes = schema.named_attributes(ctx.attributes)
        forward = Backward(
            ctx.saved_tensors, ctx.shapes, ctx.needs_input_grad[:count], attributes, ctx.options
        )
        return *gradient_of(forward, gradient), *[None] * (len(attributes) + len(OPTION_TYPES))

    torch.library.register_autograd(f"ridgeline::{schema.name}", backward, setup_context=save, lib=library)


_OUT = {
    index: _define_out(index, schema)
    for index, schema in enumerate(SCHEMAS)
    if schema.name in GRADIENTS or not schema.inputs
}
_FUNCTIONAL = {
    index: _define_functional(index, schema)
    for index, schema in enumerate(SCHEMAS)
    if schema.name in GRADIENTS
}


def _check_arguments(schema: Schema, inputs: Inputs, out: Array | None, attributes: Attributes) -> None:
    """What PyTorch's argument parser would otherwise refuse in its own words, or let through."""
    for spec, array in zip(schema.inputs, inputs, strict=True):
        if array is None and not spec.optional:
            raise TypeError(f"{schema.name}: {spec.name} is missing, but must be an array")
        if isinstance(array, Quantized) and not spec.is_operand:
            raise TypeError(f"{schema.name}: {spec.name} is a Quantized, but must be a plain array")
    if not inputs and (out is None or isinstance(out, Quantized)):
        raise TypeError(
            f"{schema.name}: out is {'missing' if out is None else 'a Quantized'}, but must be a plain array"
        )
    for (name, choices), value in zip(schema.attributes, attributes, strict=True):
        if not (
            isinstance(value, str)
            if choices
            else isinstance(value, float | int) or hasattr(value, "__float__")
        ):
            needed = "a string" if choices else "a real number"
            raise TypeError(f"{schema.name}: {name} is of type {type(value).__name__}, but must be {needed}")
        if isinstance(value, torch.Tensor) and value.requires_grad:
            raise TypeError(f"{schema.name}: {name} requires grad, but must be a constant")

    arrays = schema.arrays(inputs, out)
    for name, array in arrays:
        if array.device != arrays[0][1].device:
            first_name, first = arrays[0]
            raise ValueError(
                f"{schema.name}: {name} is on {array.device}, but must be on {first.device} like {first_name}"
            )
        if array.layout != torch.strided or array.is_nested:
            raise TypeError(f"{schema.name}: {name} is sparse or nested, but must be a dense tensor")
        if out is not None and array.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{schema.name}: {name} requires grad, but a call with out has no gradient")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None:
            raise RuntimeError(f"{schema.name}: {name} has a tangent, but only reverse-mode gradients exist")


def _autocast(operand: Array) -> Array:
    if isinstance(operand, Quantized):
        return operand
    device = operand.device.type
    if (
        device in ("cpu", "cuda")
        and torch.is_autocast_enabled(device)
        and dtype_name(operand.dtype) in DTYPES
    ):
        return operand.to(torch.get_autocast_dtype(device))
    return operand


def call(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    schema = SCHEMAS[operation]
    _check_arguments(schema, inputs, out, attributes)
    is_product = operation in _FUNCTIONAL
    # As in PyTorch, autocast leaves a call with out alone. A bias or residual is added in fp32 whatever its
    # type, so casting it would only lose time and bits.
    if (is_product or schema.name in _LAYERS) and out is None:
        given = zip(schema.inputs, inputs, strict=True)
        inputs = tuple([_autocast(array) if spec.is_operand else array for spec, array in given])
    if schema.name.startswith("attention") and out is None:
        # PyTorch's casts an additive mask too. In fp32 it loses nothing, and needs no pass.
        inputs = (*[_autocast(array) for array in inputs[:3]], *inputs[3:])
    if schema.name == "conv2d" and out is None:
        x, weight = (_autocast(array) for array in inputs[:2])
        # The transform of a weight is not that of its rounded copy.
        inputs = (x, weight, *inputs[2:4], inputs[4] if weight is inputs[1] else None)
    quantized = any(isinstance(argument, Quantized) for argument in (*inputs, out))
    if quantized or (inputs and not is_product) or schema.quantizes(attributes):
        return quantized_operators.call(operation, inputs, out, attributes, options)
    if out is None:
        return _FUNCTIONAL[operation](*inputs, *attributes, *options)
    _OUT[operation](out, *inputs, *attributes, *options)
    return out
