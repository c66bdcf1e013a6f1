"""Any operation as a custom call of XLA's, on the CPU or on XLA's stream of a GPU."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ridgeline import _native
from ridgeline._jax.sharding import call_on_mesh
from ridgeline._options import OPTION_TYPES, OptionValues
from ridgeline._quantized import map_arrays
from ridgeline._schema import BLOCK_COLUMNS, SCHEMAS, Array, Attributes, Inputs, describe

_TARGET = "ridgeline"
for _platform, _handler in zip(("cpu", "CUDA"), _native.xla_handlers(), strict=True):
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)


def _is_concrete(array: Array) -> bool:
    return isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)


def likely_device(arrays: Iterable[Array]) -> str:
    """A traced array has no device yet, and is taken to be on the default one."""
    devices = [device for array in arrays if _is_concrete(array) for device in array.devices()]
    device = devices[0] if devices else jax.config.jax_default_device or jax.default_backend()
    return "cpu" if getattr(device, "platform", device) == "cpu" else "cuda"


def put_beside(array: Array, neighbour: Array) -> Array:
    if array is not neighbour and _is_concrete(neighbour) and len(neighbour.devices()) == 1:
        return jax.device_put(array, *neighbour.devices())
    return jax.numpy.asarray(array)


def _layout(described: Any) -> Array:
    """How the handler is told which buffers make up an argument."""
    if described is None or len(described) != 6:
        return np.array([] if described is None else [1], np.int64)
    _, _, global_scale, format, *block = described
    return np.array([2 if global_scale is None else 3, list(BLOCK_COLUMNS).index(format), *block], np.int64)


def call(
    operation: int,
    inputs: Inputs,
    out: Array | None,
    attributes: Attributes,
    options: OptionValues,
    result_form: tuple[tuple[int, ...], str] | None = None,
) -> Array:
    """`result_form` is the shape and dtype, for an operation that takes them from `out`."""
    schema = SCHEMAS[operation]
    if out is not None:
        raise TypeError(f"{schema.name}: out was given, but JAX arrays are immutable")
    given = [array for _, array in schema.arrays(inputs, None)]
    device = likely_device(given)

    # Shapes are known while tracing, so a bad call raises here and not from inside XLA.
    described = tuple(
        map_arrays(lambda array: describe(array.shape, array.dtype.name, device), array) for array in inputs
    )
    result: Any = _native.check(
        operation, described, result_form and describe(*result_form, device), attributes
    )
    first, *second = result if type(result) is list else [result]
    plain = isinstance(first[1], str)
    named: dict[str, Any] = {
        name: value if isinstance(value, str) else np.float64(value)
        for name, value in schema.named_attributes(attributes).items()
    }
    named |= {spec.name: _layout(argument) for spec, argument in zip(schema.inputs, described, strict=True)}
    # The last option, a kernel's name, is only for tests.
    named |= dict(zip(OPTION_TYPES, map(np.int64, options[:-1]), strict=False))
    parts = [
        jax.ShapeDtypeStruct(*part[:2])
        for part in (*([first] if plain else first[:3]), *second)
        if part is not None
    ]
    for dtype in (part.dtype for part in parts):
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"{schema.name}: the result would be {dtype}, but jax_enable_x64 is off")
    named |= {"operation": np.int64(operation), "out": _layout(first)}

    def launch(results: Sequence[Any], *buffers: Array) -> Any:
        return jax.ffi.ffi_call(_TARGET, results, vmap_method="sequential")(*buffers, **named)

    arrays = call_on_mesh(schema.name, launch, parts, given)
    first = arrays[0] if plain else (*(*arrays[: len(arrays) - len(second)], None)[:3], *first[3:])
    return [first, arrays[-1]] if second else first
