"""Registers `torch.ops.ridgeline.NAME_quantized` and `NAME_quantized_out`, for calls with no gradient.

An operator takes only tensors and scalars, so each operand, and `out`, is spread over six parameters.
"""

from functools import partial
from typing import Any

import torch

from ridgeline import _native
from ridgeline._options import OptionValues
from ridgeline._quantized import Quantized, from_parts
from ridgeline._schema import SCHEMAS, Array, Attributes, Inputs, Schema
from ridgeline._torch.gradients import GRADIENTS
from ridgeline._torch.registration import check_if_concrete, define, library, scalar_parameters
from ridgeline._torch.shapes import empty_result, has_second_result, result_scheme

_SPREAD = 6


def _spread(argument: Any) -> tuple[Any, ...]:
    return argument._parts if isinstance(argument, Quantized) else (argument, None, None, "", 0, 0)


def _gather(parts: tuple[Any, ...]) -> Any:
    return parts[0] if parts[1] is None else from_parts(parts[:_SPREAD])


def _spread_parameters(name: str, written: bool = False) -> str:
    first, second, third = ("(a!)", "(b!)", "(c!)") if written else ("", "", "")
    return (
        f"Tensor{first}? {name}, Tensor{second}? {name}_scales, Tensor{third}? {name}_global_scale, "
        f"str {name}_format, int {name}_block_rows, int {name}_block_columns"
    )


def _sample_by_sample(
    operator: Any, info: Any, axes: tuple[int | None, ...], *arguments: Any
) -> tuple[list[Array], list[int]]:
    """PyTorch's own loop for `vmap` takes no operator that returns a list."""
    given = list(zip(arguments, axes, strict=True))
    samples = [
        operator(*(argument if axis is None else argument.select(axis, index) for argument, axis in given))
        for index in range(info.batch_size)
    ]
    results = [torch.stack(parts) for parts in zip(*samples, strict=True)]
    return results, [0] * len(results)


def _define(operation: int, schema: Schema) -> tuple[Any, Any]:
    arrays = [
        _spread_parameters(spec.name) if spec.is_operand else f"Tensor? {spec.name}" for spec in schema.inputs
    ]
    parameters = ", ".join([*arrays, scalar_parameters(schema)])

    def split(arguments: tuple[Any, ...]) -> tuple[Inputs, Attributes, Any]:
        inputs = []
        for spec in schema.inputs:
            inputs.append(_gather(arguments) if spec.is_operand else arguments[0])
            arguments = arguments[_SPREAD if spec.is_operand else 1 :]
        return tuple(inputs), arguments[: len(schema.attributes)], arguments[len(schema.attributes) :]

    def run(*arguments: Any) -> list[Array]:
        inputs, attributes, options = split(arguments)
        result = _native.run_torch(operation, inputs, None, attributes, options)
        first, *second = result if type(result) is list else [result]
        return [
            part for part in (*(first[:3] if type(first) is tuple else [first]), *second) if part is not None
        ]

    def fake(*arguments: Any) -> list[Array]:
        inputs, attributes, _ = split(arguments)
        check_if_concrete(operation, inputs, None, attributes)
        return empty_result(schema, inputs, attributes)

    def run_out(*arguments: Any) -> None:
        inputs, attributes, options = split(arguments[_SPREAD:])
        _native.run_torch(operation, inputs, _gather(arguments), attributes, options)

    def fake_out(*arguments: Any) -> None:
        inputs, attributes, _ = split(arguments[_SPREAD:])
        check_if_concrete(operation, inputs, _gather(arguments), attributes)

    def refuse(*_: Any) -> None:
        which = "a call with a quantised argument or result" if schema.name in GRADIENTS else "this operation"
        raise RuntimeError(f"{schema.name}: {which} has no gradient")

    name = f"{schema.name}_quantized"
    functional = define(name, f"({parameters}) -> Tensor[]", run, fake)
    torch.library.register_autograd(f"ridgeline::{name}", refuse, lib=library)
    torch.library.register_vmap(f"ridgeline::{name}", partial(_sample_by_sample, functional), lib=library)
    return functional, define(
        f"{name}_out",
        f"({_spread_parameters('result', written=True)}, {parameters}) -> ()",
        run_out,
        fake_out,
    )


_OPERATORS = {index: _define(index, schema) for index, schema in enumerate(SCHEMAS) if schema.inputs}


def call(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    functional, with_out = _OPERATORS[operation]
    arguments: list[Any] = []
    for spec, argument in zip(SCHEMAS[operation].inputs, inputs, strict=True):
        arguments += _spread(argument) if spec.is_operand else (argument,)
    arguments += (*attributes, *options)
    has_second = has_second_result(SCHEMAS[operation], inputs, attributes)
    if out is not None and not has_second:
        with_out(*_spread(out), *arguments)
        return out
    arrays = functional(*arguments)
    parts = arrays[:-1] if has_second else arrays
    # An operator that writes an argument cannot return a list too.
    if out is not None:
        check_if_concrete(operation, inputs, out, attributes)
        for target, part in zip(_spread(out), parts, strict=False):
            target.copy_(part.view(target.dtype).reshape(target.shape))
        return [out, arrays[-1]]
    scheme = result_scheme(SCHEMAS[operation], attributes)
    first = parts[0] if scheme is None else (*(*parts, None)[:3], *scheme)
    return [first, arrays[-1]] if has_second else first
