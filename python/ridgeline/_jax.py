"""JAX arrays on the CPU, through XLA's foreign function interface."""

import jax
import numpy as np

from ridgeline import _native
from ridgeline._options import OptionValues
from ridgeline._schema import SCHEMAS, Array, Attributes, Inputs, describe

_TARGET = "ridgeline"
jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(), platform="cpu")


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
    described = tuple(None if array is None else describe(array.shape, array.dtype.name) for array in inputs)
    shape, dtype = _native.check(operation, described, None, attributes)
    named = {
        name: value if isinstance(value, str) else np.float64(value)
        for name, value in schema.named_attributes(attributes).items()
    }
    _, _, _, num_threads, _ = options  # The others change nothing on the CPU.
    return jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct(shape, dtype), vmap_method="sequential")(
        *(array for array in inputs if array is not None),
        operation=np.int64(operation),
        present=np.int64(sum(1 << index for index, array in enumerate(inputs) if array is not None)),
        num_threads=np.int64(num_threads),
        **named,
    )
