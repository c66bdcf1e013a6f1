"""Any operation as a custom call of XLA's, on the CPU or on XLA's stream of a GPU."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from ridgeline import _native
from ridgeline._frameworks.arrays import refuse_writes
from ridgeline._frameworks.jax.sharding import call_on_mesh
from ridgeline._ops.options import OPTION_TYPES, OptionValues
from ridgeline._ops.schema import BLOCK_COLUMNS, SCHEMAS, Array, Attributes, Inputs, describe
from ridgeline._quantized import map_arrays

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


def _is_quantized(described: Any) -> bool:
    return not isinstance(described[1], str)


def _parts(described: Any) -> list[Any]:
    return [part for part in described[:3] if part is not None] if _is_quantized(described) else [described]


def _layout(described: Any) -> Array:
    """Tells the handler how many buffers make up an array, and the format and block of a quantised one."""
    if described is None:
        return np.array([], np.int64)
    scheme = [list(BLOCK_COLUMNS).index(described[3]), *described[4:]] if _is_quantized(described) else []
    return np.array([len(_parts(described)), *scheme], np.int64)


_ATTRIBUTE_TYPES: dict[str, Callable[[Any], Any]] = {
    "float": np.float64,
    "int": np.int64,
    "bool": np.int64,
    "str": str,
    "int[]": partial(np.array, dtype=np.int64),
}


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
    refuse_writes(schema, inputs, out, "JAX")
    given = [array for _, array in schema.arrays(inputs, None)]
    device = likely_device(given)

    # Shapes are known while tracing, so a bad call raises here and not from inside XLA.
    described = tuple(
        map_arrays(lambda array: describe(array.shape, array.dtype.name, device), array) for array in inputs
    )
    results = _native.check(operation, described, result_form and describe(*result_form, device), attributes)
    parts = [jax.ShapeDtypeStruct(*part[:2]) for result in results for part in _parts(result)]
    for dtype in (part.dtype for part in parts):
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"{schema.name}: the result would be {dtype}, but jax_enable_x64 is off")

    named: dict[str, Any] = {"operation": schema.name}
    for attribute, value in zip(schema.attributes, attributes, strict=True):
        named[attribute.name] = _ATTRIBUTE_TYPES[attribute.type](value)
    names = [spec.name for spec in schema.inputs] + [spec.name for spec in schema.results]
    named |= {name: _layout(array) for name, array in zip_longest(names, (*described, *results))}
    # The last option, a kernel's name, is only for tests.
    named |= dict(zip(OPTION_TYPES, map(np.int64, options[:-1]), strict=False))

    def launch(types: Sequence[Any], *buffers: Array) -> Any:
        return jax.ffi.ffi_call(_TARGET, types, vmap_method="sequential")(*buffers, **named)

    arrays = iter(call_on_mesh(schema.name, launch, parts, given))

    def assembled(result: Any) -> Any:
        if not _is_quantized(result):
            return next(arrays)
        return (*[None if part is None else next(arrays) for part in result[:3]], *result[3:])

    return assembled(results[0]) if len(results) == 1 else [assembled(result) for result in results]
