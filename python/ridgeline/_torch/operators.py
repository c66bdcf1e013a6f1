"""Registers each schema as `torch.ops.ridgeline.NAME` and `NAME_out`, for every call that PyTorch must see:
compiled, differentiated, autocast, or on a subclass. Other calls never come here."""

from typing import Any

import torch
from torch.autograd import forward_ad

from ridgeline import _native
from ridgeline._options import OPTION_TYPES, OptionValues
from ridgeline._schema import DTYPES, SCHEMAS, Array, Attributes, Inputs, Schema, describe, dtype_name
from ridgeline._torch.gradients import GRADIENTS, Backward
from ridgeline._torch.shapes import RESULT_SHAPES

if torch.__version__ < "2.10":
    raise ImportError(f"ridgeline needs PyTorch 2.10 or later, but found {torch.__version__}")

# The operands of every product are its first two inputs.
_OPERAND_COUNT = 2

_library = torch.library.Library("ridgeline", "DEF")


def _split(schema: Schema, arguments: tuple[Any, ...]) -> tuple[Inputs, Attributes, Any]:
    attributes_end = len(schema.inputs) + len(schema.attributes)
    return (
        arguments[: len(schema.inputs)],
        arguments[len(schema.inputs) : attributes_end],
        arguments[attributes_end:],
    )


def _parameters(schema: Schema) -> str:
    inputs = [f"Tensor{'?' if optional else ''} {name}" for name, optional in schema.inputs]
    attributes = [f"{'str' if choices else 'float'} {name}" for name, choices in schema.attributes]
    return ", ".join(
        [*inputs, *attributes, *(f"{kind.__name__} {name}" for name, kind in OPTION_TYPES.items())]
    )


def _check_if_concrete(operation: int, inputs: Inputs, out: Array | None, attributes: Attributes) -> None:
    """Raises for fake and meta tensors what real ones would. Symbolic sizes are checked at run time."""
    arrays = (*inputs, out)
    if all(type(size) is int for array in arrays if array is not None for size in array.shape):
        described = [
            None if array is None else describe(tuple(array.shape), dtype_name(array.dtype))
            for array in arrays
        ]
        _native.check(operation, tuple(described[:-1]), described[-1], attributes)


def _define_out(operation: int, schema: Schema) -> Any:
    name = f"{schema.name}_out"

    def run(out: Array, *arguments: Any) -> None:
        inputs, attributes, options = _split(schema, arguments)
        _native.run_torch(operation, inputs, out, attributes, options)

    def fake(out: Array, *arguments: Any) -> None:
        inputs, attributes, _ = _split(schema, arguments)
        _check_if_concrete(operation, inputs, out, attributes)

    _library.define(f"{name}(Tensor(a!) out, {_parameters(schema)}) -> ()")
    for key in ("CPU", "CUDA"):
        _library.impl(name, run, key)
    torch.library.register_fake(f"ridgeline::{name}", fake, lib=_library)
    return getattr(torch.ops.ridgeline, name).default


def _define_functional(operation: int, schema: Schema) -> Any:
    def run(*arguments: Any) -> Array:
        inputs, attributes, options = _split(schema, arguments)
        return _native.run_torch(operation, inputs, None, attributes, options)

    def fake(*arguments: Any) -> Array:
        inputs, attributes, _ = _split(schema, arguments)
        _check_if_concrete(operation, inputs, None, attributes)
        named = schema.named_attributes(attributes)
        dtype = None if named["out_dtype"] == "auto" else getattr(torch, named["out_dtype"])
        return arguments[0].new_empty(RESULT_SHAPES[schema.name](inputs, named), dtype=dtype)

    _library.define(f"{schema.name}({_parameters(schema)}) -> Tensor")
    for key in ("CPU", "CUDA"):
        _library.impl(schema.name, run, key)
    torch.library.register_fake(f"ridgeline::{schema.name}", fake, lib=_library)
    _register_gradient(schema)
    return getattr(torch.ops.ridgeline, schema.name).default


def _register_gradient(schema: Schema) -> None:
    gradient_of, kept = GRADIENTS[schema.name]
    count = len(schema.inputs)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
        arrays, ctx.attributes, ctx.options = _split(schema, tuple(inputs))
        ctx.shapes = tuple(None if array is None else array.shape for array in arrays)
        ctx.save_for_backward(*arrays[:kept], *[None] * (count - kept))

    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        attributes = schema.named_attributes(ctx.attributes)
        forward = Backward(
            ctx.saved_tensors, ctx.shapes, ctx.needs_input_grad[:count], attributes, ctx.options
        )
        return *gradient_of(forward, gradient), *[None] * (len(attributes) + len(OPTION_TYPES))

    torch.library.register_autograd(f"ridgeline::{schema.name}", backward, setup_context=save, lib=_library)


_OUT = tuple(_define_out(index, schema) for index, schema in enumerate(SCHEMAS))
_FUNCTIONAL = tuple(
    _define_functional(index, schema) if schema.inputs else None for index, schema in enumerate(SCHEMAS)
)

_native.bind_torch(
    (torch.Tensor, torch.nn.Parameter),
    (*(getattr(torch, name) for name in DTYPES), torch.uint8),
    tuple(getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}", None) for kind in ("cpu", "cuda")),
    (
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        torch._C._is_tracing,
    ),
    torch._C._is_any_autocast_enabled,
    torch.is_grad_enabled,
    torch._C._increment_version,
    forward_ad,
)


def _check_arguments(schema: Schema, inputs: Inputs, out: Array | None, attributes: Attributes) -> None:
    """What PyTorch's argument parser would otherwise refuse in its own words, or let through."""
    for (name, optional), array in zip(schema.inputs, inputs, strict=True):
        if array is None and not optional:
            raise TypeError(f"{schema.name}: {name} is missing, but must be an array")
    if out is None and not inputs:
        raise TypeError(f"{schema.name}: out is missing, but must be an array")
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
    _check_arguments(SCHEMAS[operation], inputs, out, attributes)
    if out is not None:
        # As in PyTorch, autocast leaves a call with out alone.
        _OUT[operation](out, *inputs, *attributes, *options)
        return out
    # A bias or residual is added in fp32 whatever its type, so casting it would only lose time and bits.
    operands = [_autocast(operand) for operand in inputs[:_OPERAND_COUNT]]
    operator: Any = _FUNCTIONAL[operation]
    return operator(*operands, *inputs[_OPERAND_COUNT:], *attributes, *options)
