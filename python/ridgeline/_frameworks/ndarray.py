"""NumPy's and CuPy's arrays, which the extension reads and checks itself once their types are bound."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ridgeline import _native
from ridgeline._frameworks.arrays import framework_of
from ridgeline._ops.options import OptionValues
from ridgeline._ops.schema import (
    ALL_DTYPES,
    DLPACK_DEVICE_TYPES,
    SCHEMAS,
    Array,
    Attributes,
    Inputs,
    describe,
)
from ridgeline._quantized import map_arrays

Allocate = Callable[[], Array]


class _NumpyDtypes(dict[str, Any]):
    """Found when they are first needed, since importing ml_dtypes can take half a second."""

    def __missing__(self, name: str) -> Any:
        in_ml_dtypes = name.startswith(("bfloat", "float8"))
        self[name] = getattr(importlib.import_module("ml_dtypes") if in_ml_dtypes else np, name)
        return self[name]


NUMPY_DTYPES = _NumpyDtypes()


def dtype_index(dtype: Any) -> int:
    return ALL_DTYPES.index(dtype.name) if dtype.isnative and dtype.name in ALL_DTYPES else -1


def _allocator(library: Any, shape: tuple[int, ...], dtype: str, order: tuple[int, ...]) -> Allocate:
    """`order` lists the axes from the outermost in memory, and is empty for a row-major array."""
    in_memory = tuple(shape[axis] for axis in order) or shape
    empty = functools.partial(library.empty, in_memory, np.dtype(NUMPY_DTYPES[dtype]))
    if list(order) == sorted(order):
        return empty
    inverse = np.argsort(order).tolist()
    return lambda: empty().transpose(inverse)


def _numpy_allocator(shape: tuple[int, ...], dtype: str, order: tuple[int, ...], _device: int) -> Allocate:
    return _allocator(np, shape, dtype, order)


def _cupy_allocator(shape: tuple[int, ...], dtype: str, order: tuple[int, ...], device: int) -> Allocate:
    cupy = sys.modules["cupy"]
    empty = _allocator(cupy, shape, "uint8" if dtype.startswith("float8") else dtype, order)

    def allocate() -> Array:
        # Each call makes its own Device, since entering a shared one is not thread-safe.
        with cupy.cuda.Device(device):
            return empty()

    return allocate


@functools.cache
def _bind_cupy() -> None:
    cupy = sys.modules["cupy"]
    _native.bind_ndarrays(
        cupy.ndarray,
        dtype_index,
        _cupy_allocator,
        lambda array: (
            array.data.ptr,
            array.shape,
            array.strides,
            DLPACK_DEVICE_TYPES["cuda"],
            array.data.device_id,
        ),
        lambda device: cupy.cuda.get_current_stream(device).ptr,
    )


_native.bind_ndarrays(np.ndarray, dtype_index, _numpy_allocator, None, None)


def _readable(array: Array) -> Array:
    """Copies what the extension cannot read: a scalar, a foreign byte order, or fractional strides."""
    whole_strides = not any(stride % array.itemsize for stride in array.strides)
    if isinstance(array, np.ndarray) and array.dtype.isnative and whole_strides:
        return array
    return np.array(array, dtype=array.dtype.type)


def call(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    """For a call that the extension did not take directly, which includes each library's first."""
    schema = SCHEMAS[operation]
    if any(framework_of(array) == "cupy" for _, array in schema.arrays(inputs, out)):
        _bind_cupy()
    result = _native.try_direct(operation, inputs, out, attributes, options)
    if result is not NotImplemented:
        return result

    def converted(convert: Callable[[Array], Any]) -> tuple[Any, Any]:
        return tuple(map_arrays(convert, argument) for argument in inputs), map_arrays(convert, out)

    # This raises if a dtype is the reason, and says which dtypes that argument may have.
    _native.check(operation, *converted(lambda array: describe(array.shape, array.dtype.name)), attributes)
    written = schema.written(inputs, out)
    for name, array in written:
        if isinstance(array, np.generic):
            raise TypeError(f"{schema.name}: {name} is a NumPy scalar, but must be a writable array")
    copies = {id(array): _readable(array) for _, array in schema.arrays(inputs, out)}
    result = _native.try_direct(operation, *converted(lambda array: copies[id(array)]), attributes, options)
    for _, array in written:
        if copies[id(array)] is not array:
            np.copyto(array, copies[id(array)])
    if out is None:
        return result
    return [out, *result[1:]] if type(result) is list else out
