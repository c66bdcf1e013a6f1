"""The calls that PyTorch must see: compiled, differentiated, autocast, or on a tensor subclass.

They are checked and autocast here, and then go through the registered operators.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from ridgeline._frameworks.torch.registration import call_operator
from ridgeline._ops.options import OptionValues
from ridgeline._ops.schema import (
    DTYPES,
    SCHEMAS,
    Array,
    Attributes,
    AttributeSpec,
    Inputs,
    Schema,
    dtype_name,
)
from ridgeline._quantized import Quantized


def _checked_number(function: str, name: str, value: Any, whole: bool) -> Any:
    if isinstance(value, int):
        return value
    if not isinstance(value, float) and not hasattr(value, "__float__"):
        needed = "an integer" if whole else "a real number"
        raise TypeError(f"{function}: {name} is of type {type(value).__name__}, but must be {needed}")
    if isinstance(value, torch.Tensor) and value.requires_grad:
        raise TypeError(f"{function}: {name} requires grad, but must be a constant")
    if whole and value % 1 != 0:
        raise ValueError(f"{function}: {name} is {value}, but must be a whole number")
    return int(value) if whole else value


def _checked_attribute(function: str, spec: AttributeSpec, value: Any) -> Any:
    if spec.type == "int[]":
        return tuple([_checked_number(function, spec.name, number, True) for number in value])
    if spec.type != "str":
        return _checked_number(function, spec.name, value, spec.type != "float")
    if not isinstance(value, str):
        raise TypeError(f"{function}: {spec.name} is of type {type(value).__name__}, but must be a string")
    return value


def _check_arrays(schema: Schema, inputs: Inputs, out: Array | None) -> None:
    """What PyTorch's argument parser would otherwise refuse in its own words, or let through."""
    for spec, array in zip(schema.inputs, inputs, strict=True):
        if array is None and not spec.optional:
            raise TypeError(f"{schema.name}: {spec.name} is missing, but must be an array")
        if isinstance(array, Quantized) and not spec.quantizable:
            raise TypeError(f"{schema.name}: {spec.name} is a Quantized, but must be a plain array")
    if isinstance(out, Quantized) and not schema.results[0].format_attribute:
        raise TypeError(f"{schema.name}: out is a Quantized, but must be a plain array")

    arrays, written = schema.arrays(inputs, out), schema.written(inputs, out)
    for name, array in arrays:
        if array.device != arrays[0][1].device:
            first_name, first = arrays[0]
            raise ValueError(
                f"{schema.name}: {name} is on {array.device}, but must be on {first.device} like {first_name}"
            )
        if array.layout != torch.strided or array.is_nested:
            raise TypeError(f"{schema.name}: {name} is sparse or nested, but must be a dense tensor")
        if written and array.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{schema.name}: {name} requires grad, but a call with {written[0][0]} has no gradient"
            )
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None:
            raise RuntimeError(f"{schema.name}: {name} has a tangent, but only reverse-mode gradients exist")


def _autocast(array: Array) -> Array:
    if array is None or isinstance(array, Quantized):
        return array
    device = array.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and dtype_name(array.dtype) in DTYPES:
        return array.to(torch.get_autocast_dtype(device))
    return array


def _autocast_inputs(schema: Schema, inputs: Inputs) -> Inputs:
    """No schema casts a bias, a residual or a mask: each is added in fp32, so a cast would only lose bits."""
    given = list(zip(schema.inputs, inputs, strict=True))
    cast = [_autocast(array) if spec.autocast else array for spec, array in given]
    changed = [spec.name for (spec, array), new in zip(given, cast, strict=True) if new is not array]
    return tuple(
        [None if spec.derived_from in changed else new for (spec, _), new in zip(given, cast, strict=True)]
    )


def call(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    schema = SCHEMAS[operation]
    _check_arrays(schema, inputs, out)
    given = zip(schema.attributes, attributes, strict=True)
    attributes = tuple([_checked_attribute(schema.name, spec, value) for spec, value in given])
    # As in PyTorch, autocast leaves a call with `out` alone.
    if out is None:
        inputs = _autocast_inputs(schema, inputs)
    return call_operator(operation, inputs, out, attributes, options)
