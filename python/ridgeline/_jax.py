"""JAX arrays on the CPU, through XLA's foreign function interface."""

from typing import Any

import jax
import numpy as np

from ridgeline import _native
from ridgeline._options import OptionValues
from ridgeline._quantized import map_arrays
from ridgeline._schema import BLOCK_COLUMNS, SCHEMAS, Array, Attributes, Inputs, describe

_TARGET = "ridgeline"
jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(), platform="cpu")


def _layout(described: Any) -> Array:
    """How the handler is told which buffers make up an argument."""
    if described is None or len(described) != 6:
        return np.array([] if described is None else [1], np.int64)
    _, _, global_scale, format, *block = described
    return np.array([2 if global_scale is None else 3, list(BLOCK_COLUMNS).index(format), *block], np.int64)


def call(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    schema = SCHEMAS[operation]
    if out is not None:
        raise TypeError(f"{schema.name}: out was given, but JAX arrays are immutable")
    for name, array in schema.arrays(inputs, None):
        concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
        if concrete and any(device.platform != "cpu" for device in array.devices()):
            raise ValueError(f"{schema.name}: {name} is on {array.device}, but JAX arrays must be on the CPU")

    # Shapes are known while tracing, so a bad call raises here and not from inside XLA.
    described = tuple(
        map_arrays(lambda array: describe(array.shape, array.dtype.name), array) for array in inputs
    )
    result: Any = _native.check(operation, described, None, attributes)
    first, *second = result if type(result) is list else [result]
    plain = isinstance(first[1], str)
    named = {
        name: value if isinstance(value, str) else np.float64(value)
        for name, value in schema.named_attributes(attributes).items()
    }
    named |= {spec.name: _layout(argument) for spec, argument in zip(schema.inputs, described, strict=True)}
    _, _, _, num_threads, _ = options  # The others change nothing on the CPU.
    parts = [
        jax.ShapeDtypeStruct(*part[:2])
        for part in (*([first] if plain else first[:3]), *second)
        if part is not None
    ]
    arrays = jax.ffi.ffi_call(_TARGET, parts, vmap_method="sequential")(
        *(array for _, array in schema.arrays(inputs, None)),
        operation=np.int64(operation),
        num_threads=np.int64(num_threads),
        out=_layout(first),
        **named,
    )
    first = arrays[0] if plain else (*(*arrays[: len(arrays) - len(second)], None)[:3], *first[3:])
    return [first, arrays[-1]] if second else first
