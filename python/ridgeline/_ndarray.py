"""NumPy and CuPy arrays, which go in as DLPack capsules, without a copy."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from ridgeline import _native
from ridgeline._options import OptionValues
from ridgeline._schema import SCHEMAS, Array, Attributes, Inputs

NUMPY_DTYPES: dict[str, Any] = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def call(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    schema = SCHEMAS[operation]
    arrays = schema.arrays(inputs, out)
    for name, array in arrays:
        if array.dtype.type not in NUMPY_DTYPES.values():
            raise TypeError(
                f"{schema.name}: {name} is {array.dtype}, but must be float16, bfloat16 or float32"
            )
    if arrays and not isinstance(arrays[0][1], np.ndarray | np.generic):
        return _call_cupy(operation, inputs, out, attributes, options, arrays[0][1].device)

    if isinstance(out, np.generic):
        raise TypeError(f"{schema.name}: out is a NumPy scalar, but must be a writable array")
    exported = tuple(None if array is None else export(_expressible(array)) for array in inputs)
    if out is None:
        shape, dtype = _native.check(operation, exported, None, attributes)
        out = np.empty(shape, NUMPY_DTYPES[dtype])
    target = _expressible(out)
    _native.run(operation, exported, export(target), attributes, options, 0, None)
    if target is not out:
        np.copyto(out, target)
    return out


def export(array: Array) -> tuple[object, bool]:
    """A capsule, and whether it stands for bfloat16, which NumPy can export only as integers."""
    is_bfloat16 = array.dtype == _BFLOAT16
    if is_bfloat16:
        array = array.view(np.uint16)
    if isinstance(array, np.ndarray):
        return array.__dlpack__(max_version=(1, 0)), is_bfloat16
    # The work goes on CuPy's current stream, so there is nothing to synchronise with.
    return array.__dlpack__(stream=-1), is_bfloat16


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

    # CuPy's own Device objects are shared between arrays, and entering one is not thread-safe.
    with cupy.cuda.Device(device.id):
        exported = tuple(None if array is None else export(array) for array in inputs)
        if out is None:
            shape, dtype = _native.check(operation, exported, None, attributes)
            out = cupy.empty(shape, NUMPY_DTYPES[dtype])
        stream = cupy.cuda.get_current_stream().ptr
        _native.run(operation, exported, export(out), attributes, options, stream, allocate)
    return out
