"""`prepare`: copies a weight into the layout that its operation reads fastest, unless it already has it."""

import math
import sys
from typing import Any

from ridgeline import _native
from ridgeline._convolution import conv2d
from ridgeline._dispatch import call
from ridgeline._frameworks import checked_framework, empty_beside
from ridgeline._grouped import grouped_linear, moe
from ridgeline._operations import addmm, fill, linear, matmul, mlp
from ridgeline._prepared import Prepared, standing_for, unprepared
from ridgeline._quantized import Quantized, from_parts, map_arrays
from ridgeline._schema import INDEX_OF, Array, describe, dtype_name

# How each takes its weight, and the least and the most axes of that.
_WEIGHTS: dict[Any, tuple[str, int, float]] = {
    linear: ("[N, K]", 1, 2),
    mlp: ("[N, K]", 2, 2),
    matmul: ("[..., K, N]", 1, math.inf),
    addmm: ("[..., K, N]", 1, math.inf),
    grouped_linear: ("[groups, N, K]", 3, 3),
    moe: ("[experts, N, K]", 3, 3),
    conv2d: ("[filters, channels, height, width]", 4, 4),
}
# A row that starts inside a cache line takes about three times as long to load.
_LINE_BYTES = 128
# With fewer, or fewer filters, Winograd's convolution is not chosen.
_LEAST_WINOGRAD_CHANNELS = 16
_LEAST_GPU_WINOGRAD_CHANNELS = 64


def prepare(weight: Array, op: Any) -> Prepared:
    """Lays a weight out for `op`, and declares it constant, so that a GPU may start to read it early.

    A weight that already has the best layout is not copied. Either way, neither it nor its scales may change
    while the result is in use. 3x3 filters also get their Winograd transform: for every 9 values, 36 floats
    on the CPU, and 12 values on a GPU.

    Args:
        weight: an array or a `Quantized`, as `op` takes it. For `mlp` and `moe`, either of its two.
        op: `linear`, `mlp`, `matmul`, `addmm`, `grouped_linear`, `moe` or `conv2d`, or the name of one.
    """
    function = next((known for known in _WEIGHTS if op is known or op == known.__name__), None)
    if function is None:
        names = ", ".join(repr(known.__name__) for known in _WEIGHTS)
        raise ValueError(f"prepare: op is {op!r}, but must be one of {names}")
    weight = unprepared(weight)
    data = weight.data if isinstance(weight, Quantized) else weight
    framework = checked_framework("prepare", "weight", data)
    _check(weight, *_WEIGHTS[function])
    transformed = _winograd_transform(weight, framework) if function is conv2d else None
    if framework in ("jax", "mlx"):  # Their arrays have one layout.
        return standing_for(weight, transformed)

    if function is conv2d:
        weight = _channels_last(weight, framework)
    elif weight.ndim > 1:
        weight = _with_whole_lines(weight, framework, k_is_last=function not in (matmul, addmm))
    # No later kernel can overlap the one before this, which may still be writing the weight.
    fill(empty_beside(data, framework, (1,), "float32"), 0)
    return standing_for(weight, transformed)


def _check(weight: Array, needed: str, least_axes: int, most_axes: float) -> None:
    if not least_axes <= weight.ndim <= most_axes:
        raise ValueError(f"prepare: weight has shape {list(weight.shape)}, but must be {needed}")
    described = map_arrays(lambda array: describe(tuple(array.shape), dtype_name(array.dtype)), weight)
    try:
        _native.check(INDEX_OF["matmul"], (described, described), None, ("auto", "nt"))
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("matmul: a", "prepare: weight", 1)) from None


def _is_on_cpu(weight: Array, framework: str) -> bool:
    if framework == "jax":
        from ridgeline._jax.calls import likely_device

        return likely_device([weight]) == "cpu"
    return bool(weight.is_cpu) if framework == "torch" else framework != "cupy"


def _winograd_transform(weight: Array, framework: str) -> Array | None:
    if isinstance(weight, Quantized):
        raise TypeError("prepare: weight is a Quantized, but for conv2d must be a plain array")
    on_cpu = _is_on_cpu(weight, framework)
    least = _LEAST_WINOGRAD_CHANNELS if on_cpu else _LEAST_GPU_WINOGRAD_CHANNELS
    if tuple(weight.shape[2:]) != (3, 3) or min(weight.shape[:2]) < least:
        return None
    if not on_cpu and dtype_name(weight.dtype) == "float32":
        return None
    return call(
        INDEX_OF["transform_filters"], (weight.detach() if framework == "torch" else weight,), None, ()
    )


def _channels_last(weight: Array, framework: str) -> Array:
    """Also makes the results channels-last, as it does in PyTorch."""
    if framework == "torch":
        return weight.contiguous(memory_format=sys.modules["torch"].channels_last)
    return sys.modules[framework].ascontiguousarray(weight.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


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
    padded = (*leading, math.ceil(k / per_line) * per_line)
    copy = empty_beside(rows, framework, padded, dtype_name(rows.dtype))[..., :k]
    copy[...] = rows
    return copy if k_is_last else copy.swapaxes(-1, -2)
