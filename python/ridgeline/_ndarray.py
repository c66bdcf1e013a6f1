"""NumPy and CuPy arrays, which go in as DLPack capsules, without a copy."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ridgeline import _native
from ridgeline._options import OptionValues
from ridgeline._quantized import from_parts, map_arrays
from ridgeline._schema import ALL_DTYPES, SCHEMAS, Array, Attributes, Inputs, describe

# Those of ml_dtypes, which NumPy can export only as integers.
_EXTENSIONS = {name for name in ALL_DTYPES if name.startswith(("bfloat", "float8"))}


class _NumpyDtypes(dict[str, Any]):
    """Found when they are first needed, since importing ml_dtypes can take half a second."""

    def __missing__(self, name: str) -> Any:
        self[name] = getattr(importlib.import_module("ml_dtypes") if name in _EXTENSIONS else np, name)
        return self[name]


NUMPY_DTYPES = _NumpyDtypes()


def call(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    schema = SCHEMAS[operation]
    arrays = schema.arrays(inputs, out)
    for name, array in arrays:
        if array.dtype.type.__name__ not in ALL_DTYPES:
            # Raises, and says which dtypes this argument may have.
            described = [map_arrays(_described, argument) for argument in (*inputs, out)]
            _native.check(operation, tuple(described[:-1]), described[-1], attributes)
        if isinstance(array, np.generic) and name.startswith("out"):
            raise TypeError(f"{schema.name}: {name} is a NumPy scalar, but must be a writable array")
    if arrays and not isinstance(arrays[0][1], np.ndarray | np.generic):
        return _call_cupy(operation, inputs, out, attributes, options, arrays[0][1].device)

    exported = tuple(map_arrays(lambda array: export(_expressible(array)), argument) for argument in inputs)
    if out is None or schema.second_name:
        out = _allocate(
            _native.check(operation, exported, None, attributes),
            lambda shape, dtype: np.empty(shape, NUMPY_DTYPES[dtype]),
            out,
        )
    targets: list[tuple[Array, Array]] = []

    def export_target(array: Array) -> tuple[object, str | None]:
        targets.append((array, _expressible(array)))
        return export(targets[-1][1])

    _native.run(
        operation, exported, _map_results(export_target, out), attributes, options, 0, _host_workspace
    )
    for array, target in targets:
        if target is not array:
            np.copyto(array, target)
    return out


def export(array: Array) -> tuple[object, str | None]:
    """A capsule, and the dtype that its integers stand for, if any."""
    name = array.dtype.type.__name__
    extension = name if name in _EXTENSIONS else None
    if extension is not None:
        array = array.view(f"u{array.itemsize}")
    if isinstance(array, np.ndarray):
        return array.__dlpack__(max_version=(1, 0)), extension
    # The work goes on CuPy's current stream, so there is nothing to synchronise with.
    return array.__dlpack__(stream=-1), extension


def _described(array: Array) -> tuple[Any, ...]:
    return describe(array.shape, array.dtype.name)


def _map_results(function: Callable[[Array], Any], results: Any) -> Any:
    return (
        [map_arrays(function, result) for result in results]
        if type(results) is list
        else map_arrays(function, results)
    )


def _allocate(result: Any, empty: Callable[[tuple[int, ...], str], Array], out: Array | None) -> Any:
    """What `check` describes, but for an `out` that was given."""
    if type(result) is list:
        return [_allocate(result[0], empty, out), empty(*result[1])]
    if out is not None:
        return out
    if not isinstance(result[1], str):
        return from_parts((*(None if part is None else empty(*part) for part in result[:3]), *result[3:]))
    if len(result) == 2:
        return empty(*result)
    shape, dtype, strides = result
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return empty(tuple(shape[axis] for axis in order), dtype).transpose(np.argsort(order).tolist())


def _host_workspace(size: int) -> tuple[object, int]:
    memory = np.empty(size, np.uint8)
    return memory, memory.ctypes.data


def _expressible(array: Array) -> Array:
    """Copies only what DLPack cannot describe: a foreign byte order, or strides of part of an element."""
    if (
        isinstance(array, np.ndarray)
        and array.dtype.isnative
        and not any(s % array.itemsize for s in array.strides)
    ):
        return array
    return np.array(array, dtype=array.dtype.type)


def _call_cupy(
    operation: int,
    inputs: Inputs,
    out: Array | None,
    attributes: Attributes,
    options: OptionValues,
    device: Any,
) -> Array:
    cupy = sys.modules["cupy"]

    def allocate(size: int) -> tuple[object, int]:
        memory = cupy.cuda.alloc(size)
        return memory, memory.ptr

    def empty(shape: tuple[int, ...], dtype: str) -> Array:
        return cupy.empty(shape, np.uint8 if dtype.startswith("float8") else NUMPY_DTYPES[dtype])

    # CuPy's own Device objects are shared between arrays, and entering one is not thread-safe.
    with cupy.cuda.Device(device.id):
        exported = tuple(map_arrays(export, argument) for argument in inputs)
        if out is None or SCHEMAS[operation].second_name:
            result: Any = _native.check(operation, exported, None, attributes)
            if (result[0] if type(result) is list else result)[1][1] == "float8_e4m3fn":
                raise TypeError(
                    f"{SCHEMAS[operation].name}: the scales would be E4M3, but CuPy has no such dtype"
                )
            out = _allocate(result, empty, out)
        stream = cupy.cuda.get_current_stream().ptr
        _native.run(operation, exported, _map_results(export, out), attributes, options, stream, allocate)
    return out
