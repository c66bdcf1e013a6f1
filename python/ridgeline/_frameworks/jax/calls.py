"""Any operation as a custom call of XLA's, on the CPU or on XLA's stream of a GPU."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from ridgeline import _native
from ridgeline._frameworks.arrays import refuse_writes
from ridgeline._frameworks.described import ResultForm, assembled, is_quantized, parts
from ridgeline._frameworks.jax.batching import has_batch_axis, in_one_call
from ridgeline._frameworks.jax.eager import remember_type
from ridgeline._frameworks.jax.sharding import call_on_mesh
from ridgeline._ops.options import OPTION_TYPES, OptionValues
from ridgeline._ops.schema import BLOCK_COLUMNS, SCHEMAS, Array, Attributes, Inputs, describe
from ridgeline._quantized import map_arrays, wrapped

# XLA may record the second into a command buffer. If it needs a workspace, that is its last result.
_TARGET, _RECORDABLE_TARGET = "ridgeline", "ridgeline_recordable"
_on_cpu, _on_gpu, _recordable_on_gpu = _native.xla_handlers()
jax.ffi.register_ffi_target(_TARGET, _on_cpu, platform="cpu")
jax.ffi.register_ffi_target(_TARGET, _on_gpu, platform="CUDA")
jax.ffi.register_ffi_target(_RECORDABLE_TARGET, _on_cpu, platform="cpu")
jax.ffi.register_ffi_target(_RECORDABLE_TARGET, _recordable_on_gpu, platform="CUDA")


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
    """Tells the handler how many buffers make up an array, and the format and block of a quantised one."""
    if described is None:
        return np.array([], np.int64)
    scheme = [list(BLOCK_COLUMNS).index(described[3]), *described[4:]] if is_quantized(described) else []
    return np.array([len(parts(described)), *scheme], np.int64)


_ATTRIBUTE_TYPES: dict[str, Callable[[Any], Any]] = {
    "float": np.float64,
    "int": np.int64,
    "bool": np.int64,
    "str": str,
    "int[]": partial(np.array, dtype=np.int64),
}


def _workspace_bytes(
    operation: int, inputs: Inputs, result_form: ResultForm | None, *settings: Any
) -> int | None:
    """The most that the call needs on any of this process's GPUs, or None if ridgeline cannot use them."""
    try:
        indices = {
            gpu.device_kind: gpu.local_hardware_id for gpu in jax.local_devices(backend="gpu")
        }.values()
        return max(
            _native.dense_workspace(operation, *_described(inputs, result_form, "cuda", index), *settings)
            for index in indices
        )
    except RuntimeError:  # The call may yet run on the CPU. If not, the handler raises the same error.
        return None


def _described(
    inputs: Inputs, result_form: ResultForm | None, device: str, index: int = 0
) -> tuple[Any, Any]:
    return (
        tuple(
            map_arrays(lambda array: describe(array.shape, array.dtype.name, device, index), each)
            for each in inputs
        ),
        result_form and describe(*result_form, device, index),
    )


def _without_gradient(name: str, function: Callable[..., Sequence[Array]]) -> Any:
    """JAX's own error would not say which operation it is."""

    def refuse(*_: Any) -> Any:
        raise ValueError(
            f"{name}: ridgeline's call cannot be differentiated; put jax.lax.stop_gradient around its "
            "arguments, or use JAX's own operation"
        )

    wrapper = jax.custom_jvp(function)
    wrapper.defjvp(refuse)
    return wrapper


def call(
    operation: int,
    inputs: Inputs,
    out: Array | None,
    attributes: Attributes,
    options: OptionValues,
    result_form: ResultForm | None = None,
) -> Array:
    schema = SCHEMAS[operation]
    refuse_writes(schema, inputs, out, "JAX")
    given = [array for _, array in schema.arrays(inputs, None)]
    for array in given:
        remember_type(array)
    device = likely_device(given)

    # Shapes are known while tracing, so a bad call raises here and not from inside XLA.
    described, result = _described(inputs, result_form, device)
    results = _native.check(operation, described, result, attributes)
    forms = [jax.ShapeDtypeStruct(*part[:2]) for result in results for part in parts(result)]
    for dtype in (part.dtype for part in forms):
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"{schema.name}: the result would be {dtype}, but jax_enable_x64 is off")

    named: dict[str, Any] = {"operation": schema.name}
    for attribute, value in zip(schema.attributes, attributes, strict=True):
        named[attribute.name] = _ATTRIBUTE_TYPES[attribute.type](value)
    names = [spec.name for spec in schema.inputs] + [spec.name for spec in schema.results]
    named |= {name: _layout(array) for name, array in zip_longest(names, (*described, *results))}
    # The last option, a kernel's name, is only for tests.
    named |= dict(zip(OPTION_TYPES, map(np.int64, options[:-1]), strict=False))

    # XLA refuses to record a call that launches nothing.
    is_recordable = device == "cuda" and any(form.size for form in forms)
    workspace = (
        _workspace_bytes(operation, inputs, result_form, attributes, options) if is_recordable else None
    )

    def launch(types: Sequence[Any], *buffers: Array) -> Any:
        if workspace is None:
            return jax.ffi.ffi_call(_TARGET, types, vmap_method="sequential")(*buffers, **named)
        scratch = [types[0].update(shape=(workspace // 256 + 1, 256), dtype=np.uint8)] if workspace else []
        recordable = jax.ffi.ffi_call(_RECORDABLE_TARGET, [*types, *scratch], vmap_method="sequential")
        return recordable(*buffers, **named)[: len(types)]

    def launch_batch(size: int, is_batched: Sequence[bool], arrays: Sequence[Array]) -> list[Array] | None:
        remaining = iter(arrays)
        whole = tuple(wrapped(map_arrays(lambda _: next(remaining), each)) for each in inputs)
        names = [name.partition(".")[0] for name, _ in schema.arrays(inputs, None)]
        batched = {name for name, flag in zip(names, is_batched, strict=True) if flag}
        return in_one_call(
            lambda arrays, changed: call(operation, arrays, None, changed, options),
            schema,
            attributes,
            size,
            whole,
            batched,
        )

    def on_mesh(*arrays: Array) -> Sequence[Array]:
        batch = launch_batch if has_batch_axis(schema, attributes) else None
        return call_on_mesh(schema.name, launch, batch, forms, arrays)

    return assembled(results, _without_gradient(schema.name, on_mesh)(*given))
