"""`prepare`: copies a weight into the layout that its operation reads fastest, unless it already has it."""

import math
import sys
from typing import Any

from ridgeline import _native
from ridgeline._dispatch import framework_of
from ridgeline._operations import addmm, fill, linear, matmul
from ridgeline._prepared import Prepared, standing_for, unprepared
from ridgeline._quantized import Quantized, from_parts, map_arrays
from ridgeline._schema import INDEX_OF, Array, describe, dtype_name

_OPERATIONS = (linear, matmul, addmm)
# A row that starts inside a cache line takes about three times as long to load.
_LINE_BYTES = 128


def prepare(weight: Array, op: Any) -> Prepared:
    """Lays a weight out for `op`, and declares it constant, so that a GPU may start to read it early.

    A weight that already has the best layout is not copied. Either way, neither it nor its scales may change
    while the result is in use.

    Args:
        weight: an array or a `Quantized`, as `op` takes it: `[N, K]` for `linear`, and `[..., K, N]` else.
        op: `linear`, `matmul` or `addmm`, or the name of one.
    """
    function = next((known for known in _OPERATIONS if op is known or op == known.__name__), None)
    if function is None:
        raise ValueError(f"prepare: op is {op!r}, but must be 'linear', 'matmul' or 'addmm'")
    weight = unprepared(weight)
    data = weight.data if isinstance(weight, Quantized) else weight
    if (framework := framework_of(data)) is None:
        raise TypeError(
            f"prepare: weight is of type {type(data).__name__}, but must be a torch, NumPy, CuPy or JAX array"
        )
    _check(weight, function is linear)
    if framework == "jax":  # Its arrays have one layout.
        return standing_for(weight)

    if weight.ndim > 1:
        weight = _with_whole_lines(weight, framework, k_is_last=function is linear)
    # No later kernel can overlap the one before this, which may still be writing the weight.
    fill(_empty(data, framework, (1,), sys.modules[framework].float32), 0)
    return standing_for(weight)


def _check(weight: Array, for_linear: bool) -> None:
    if weight.ndim == 0 or (for_linear and weight.ndim > 2):
        needed = "[N, K]" if for_linear else "[..., K, N]"
        raise ValueError(f"prepare: weight has shape {list(weight.shape)}, but must be {needed}")
    described = map_arrays(lambda array: describe(tuple(array.shape), dtype_name(array.dtype)), weight)
    try:
        _native.check(INDEX_OF["matmul"], (described, described), None, ("auto", "nt"))
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("matmul: a", "prepare: weight", 1)) from None


def _with_whole_lines(weight: Array, framework: str, k_is_last: bool) -> Array:
    """With K contiguous, and every row starting a cache line."""
    if isinstance(weight, Quantized):
        data = weight.data.reshape(weight._flat_data_shape())
        return from_parts((_with_whole_lines(data, framework, k_is_last), *weight._parts[1:]))
    rows = weight if k_is_last else weight.swapaxes(-1, -2)
    per_line = _LINE_BYTES // rows.itemsize
    if framework == "torch":
        start, strides = rows.storage_offset(), rows.stride()
    else:
        address = rows.data.ptr if framework == "cupy" else 0
        start, strides = address / rows.itemsize, [stride / rows.itemsize for stride in rows.strides]
    if strides[-1] == 1 and all(offset % per_line == 0 for offset in (start, *strides[:-1])):
        return weight
    *leading, k = rows.shape
    copy = _empty(rows, framework, (*leading, math.ceil(k / per_line) * per_line), rows.dtype)[..., :k]
    copy[...] = rows
    return copy if k_is_last else copy.swapaxes(-1, -2)


def _empty(neighbour: Array, framework: str, shape: tuple[int, ...], dtype: Any) -> Array:
    if framework == "torch":
        return neighbour.new_empty(shape, dtype=dtype)
    if framework == "numpy":
        return sys.modules["numpy"].empty(shape, dtype)
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(neighbour.device.id):
        return cupy.empty(shape, dtype)
