"""Calls with no extension, on the CPU. Arrays go in as NumPy's views of them, and results are copied back."""

from typing import Any

import mlx.core as mx
import numpy as np

from ridgeline._frameworks import ndarray
from ridgeline._frameworks.arrays import refuse_writes
from ridgeline._ops.options import OptionValues
from ridgeline._ops.schema import SCHEMAS, Array, Attributes, Inputs
from ridgeline._quantized import Quantized, check_scales_as_bytes, from_parts, wrapped


def from_numpy(array: Array) -> Array:
    """MLX has no FP8 type, so such values come as their bytes."""
    if array.dtype.name == "bfloat16":
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    if array.dtype.name.startswith("float8"):
        return mx.array(array.view(np.uint8))
    return mx.array(array, mx.float64 if array.dtype == np.float64 else None)


def to_numpy(array: Array) -> Array:
    if array.dtype == mx.bfloat16:
        return np.asarray(array.view(mx.uint16)).view(ndarray.NUMPY_DTYPES["bfloat16"])
    return np.asarray(array)


def _converted(argument: Any, convert: Any) -> Any:
    if isinstance(argument, Quantized):
        return from_parts(
            (*(_converted(part, convert) for part in argument._parts[:3]), *argument._parts[3:])
        )
    return None if argument is None else convert(argument)


def _made_from(function: str, inputs: list[Array], result: Array) -> Array:
    """MLX would otherwise take the result for a constant, and silently leave it out of a gradient."""

    def refuse(*_: Any) -> None:
        raise ValueError(f"{function}: a call on MLX arrays has no gradient")

    dependent = mx.custom_function(lambda *_: result)
    dependent.vjp(refuse)
    dependent.jvp(refuse)
    return dependent(*inputs)


def call(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    schema = SCHEMAS[operation]
    refuse_writes(schema, inputs, out, "MLX")
    given = [array for _, array in schema.arrays(inputs, None)]

    def from_numpy_result(result: Any) -> Any:
        if isinstance(result := wrapped(result), Quantized):
            check_scales_as_bytes(schema.name, "MLX", result.format, result.scales.dtype.name)
        return _converted(result, lambda array: _made_from(schema.name, given, from_numpy(array)))

    views = tuple(_converted(argument, to_numpy) for argument in inputs)
    results = ndarray.call(operation, views, None, attributes, options)
    return list(map(from_numpy_result, results)) if type(results) is list else from_numpy_result(results)
