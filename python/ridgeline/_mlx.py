"""MLX arrays on the CPU, which go in as NumPy's views of them. Results are copied back."""

from typing import Any

import mlx.core as mx
import numpy as np

from ridgeline import _ndarray
from ridgeline._options import OptionValues
from ridgeline._quantized import Quantized, check_scales_as_bytes, from_parts
from ridgeline._schema import SCHEMAS, Array, Attributes, Inputs


def check_device(function: str) -> None:
    if mx.cuda.is_available():
        raise ValueError(f"{function}: MLX is built for CUDA, where it cannot share an array's memory")


def from_numpy(array: Array) -> Array:
    """MLX has no FP8 type, so such values come as their bytes."""
    if array.dtype.name == "bfloat16":
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    if array.dtype.name.startswith("float8"):
        return mx.array(array.view(np.uint8))
    return mx.array(array, mx.float64 if array.dtype == np.float64 else None)


def _to_numpy(array: Array) -> Array:
    if array.dtype == mx.bfloat16:
        return np.asarray(array.view(mx.uint16)).view(_ndarray.NUMPY_DTYPES["bfloat16"])
    return np.asarray(array)


def _converted(argument: Any, convert: Any) -> Any:
    if isinstance(argument, Quantized):
        return from_parts(
            (*(_converted(part, convert) for part in argument._parts[:3]), *argument._parts[3:])
        )
    if isinstance(argument, list):
        return [_converted(result, convert) for result in argument]
    return None if argument is None else convert(argument)


def call(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    name = SCHEMAS[operation].name
    if out is not None:
        raise TypeError(f"{name}: out was given, but MLX arrays are immutable")
    check_device(name)
    views = tuple(_converted(argument, _to_numpy) for argument in inputs)
    result = _ndarray.call(operation, views, None, attributes, options)
    first = result[0] if isinstance(result, list) else result
    if isinstance(first, Quantized):
        check_scales_as_bytes(name, "MLX", first.format, first.scales.dtype.name)
    return _converted(result, from_numpy)
