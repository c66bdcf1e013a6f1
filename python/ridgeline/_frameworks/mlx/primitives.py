"""Calls as lazy primitives of MLX, through the optional package `ridgeline-mlx`."""

import functools
import importlib.metadata
import importlib.util
import itertools
import warnings
from typing import Any

import mlx.core as mx

from ridgeline import _native
from ridgeline._frameworks import described
from ridgeline._frameworks.arrays import refuse_writes
from ridgeline._ops.options import OptionValues
from ridgeline._ops.schema import SCHEMAS, Array, Attributes, Inputs, describe, dtype_name
from ridgeline._quantized import check_scales_as_bytes, map_arrays


@functools.cache
def extension() -> Any:
    """The compiled module that suits this build of MLX, or None."""
    if importlib.util.find_spec("ridgeline_mlx") is None:
        return None
    built_for = importlib.import_module("ridgeline_mlx").MLX_VERSION
    if built_for != (installed := importlib.metadata.version("mlx")):
        warnings.warn(
            f"ridgeline-mlx is for MLX {built_for}, but this is {installed}, so calls copy their arrays",
            stacklevel=2,
        )
        return None
    if not mx.cuda.is_available():
        return importlib.import_module("ridgeline_mlx._cpu")
    if _native.built_with_cuda() and importlib.util.find_spec("ridgeline_mlx._cuda") is not None:
        return importlib.import_module("ridgeline_mlx._cuda")
    warnings.warn("ridgeline or ridgeline-mlx was built without CUDA, so calls run on the CPU", stacklevel=2)
    return importlib.import_module("ridgeline_mlx._cpu")


def current_place(in_float64: bool = False) -> tuple[Any, str, int]:
    """The stream that a call goes to, with the kind and index of its device.

    MLX allows float64 only on the CPU.
    """
    device = mx.default_device()
    if device.type == mx.gpu and not in_float64 and extension().__name__.endswith("_cuda"):
        return (
            mx.default_stream(device),
            "cuda",
            next(i for i in itertools.count() if mx.Device(mx.gpu, i) == device),
        )
    return mx.default_stream(mx.cpu), "cpu", 0


def _dtype_named(name: str) -> Any:
    """MLX has no 8-bit or 4-bit floats, so those come as their bytes."""
    return (
        mx.uint8
        if name.startswith(("float8", "float4"))
        else mx.bool_
        if name == "bool"
        else getattr(mx, name)
    )


def call(
    operation: int,
    inputs: Inputs,
    out: Array | None,
    attributes: Attributes,
    options: OptionValues,
    result_form: described.ResultForm | None = None,
) -> Array:
    schema = SCHEMAS[operation]
    refuse_writes(schema, inputs, out, "MLX")
    given = [array for _, array in schema.arrays(inputs, None)]
    dtypes = [*(dtype_name(array.dtype) for array in given), *attributes, result_form and result_form[1]]
    stream, kind, index = current_place("float64" in dtypes)
    arguments = (
        tuple(
            map_arrays(lambda array: describe(array.shape, dtype_name(array.dtype), kind, index), each)
            for each in inputs
        ),
        result_form and describe(*result_form, kind, index),
        attributes,
    )
    results = _native.check(operation, *arguments)
    for result in filter(described.is_quantized, results):
        check_scales_as_bytes(schema.name, "MLX", result[3], result[1][1])
    parts = [part for result in results for part in described.parts(result)]
    arrays = extension().make_results(
        f"ridgeline.{schema.name}",
        _native.defer(operation, *arguments, options),
        given,
        [part[0] for part in parts],
        [_dtype_named(part[1]) for part in parts],
        stream,
    )
    return described.assembled(results, arrays)
