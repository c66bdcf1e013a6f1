"""`prepare`: copies a weight into the layout that the back end asks for, unless it already has it."""

from typing import Any

from ridgeline import _native
from ridgeline._frameworks.arrays import checked_framework, empty_beside
from ridgeline._ops.basic import fill
from ridgeline._ops.dispatch import call
from ridgeline._ops.schema import INDEX_OF, SCHEMAS, Array, describe, dtype_name
from ridgeline._prepared import Prepared, standing_for, unprepared
from ridgeline._quantized import Quantized, from_parts, map_arrays
from ridgeline._reordered import with_column_order

_PREPARABLE = [schema.name for schema in SCHEMAS if schema.preparable]


def prepare(weight: Array, op: Any) -> Prepared:
    """Lays a weight out for `op`, and declares it constant, so that a GPU may start to read it early.

    A weight that already has the best layout is not copied. Either way, neither it nor its scales may change
    while the result is in use. 3x3 filters also get their Winograd transform: for every 9 values, 36 floats
    on the CPU, and 12 values on a GPU. On a GPU, an integer or MXFP4 weight's scales may be copied.

    Args:
        weight: an array or a `Quantized`, as `op` takes it. For `mlp` and `moe`, either of its two.
        op: `linear`, `mlp`, `matmul`, `addmm`, `grouped_linear`, `moe`, `conv2d` or `conv3d`, or its name.
    """
    name = op.__name__ if getattr(op, "__module__", "").startswith("ridgeline") else op
    if name not in _PREPARABLE:
        raise ValueError(f"prepare: op is {op!r}, but must be one of {', '.join(map(repr, _PREPARABLE))}")
    weight = unprepared(weight)
    data = weight.data if isinstance(weight, Quantized) else weight
    framework = checked_framework("prepare", "weight", data)
    described = map_arrays(lambda array: (_described(array, framework), _address(array, framework)), weight)
    layouts, transforms = _native.plan_prepared(INDEX_OF[name], described)

    transformed = None
    if transforms:
        filters = weight.detach() if framework == "torch" else weight
        transformed = call(INDEX_OF["transform_filters"], (filters,), None, ())
    if framework in ("jax", "mlx"):  # Their arrays have one layout.
        return standing_for(weight, transformed)

    if not isinstance(weight, Quantized):
        weight = _copied(weight, framework, *layouts[0])
    elif any(order for order, _ in layouts):
        parts = (
            _copied(part, framework, *layout)
            for part, layout in zip(weight._full_parts(), layouts, strict=True)
        )
        weight = with_column_order(from_parts((*parts, *weight._parts[3:])), weight.column_order)
    # A kernel may start to read a prepared weight while the kernel before it still runs. This launch ensures
    # that the one before it is not the one that writes the weight.
    fill(empty_beside(data, framework, (1,), "float32"), 0)
    return standing_for(weight, transformed)


def _described(array: Array, framework: str) -> tuple[Any, ...]:
    shape, dtype = tuple(array.shape), dtype_name(array.dtype)
    if framework == "jax":
        from ridgeline._frameworks.jax.calls import likely_device

        return describe(shape, dtype, likely_device([array]))
    if framework == "mlx":
        from ridgeline._frameworks.mlx import primitives

        return describe(shape, dtype, *(primitives.current_place()[1:] if primitives.extension() else ()))
    if framework == "torch":
        place = ("cuda", array.device.index) if array.is_cuda else ()
        return (*describe(shape, dtype, *place), array.stride())
    device = (
        ("cuda", array.device.id)
        if framework == "cupy"
        else ("cpu" if framework == "numpy" else framework, 0)
    )
    return (*describe(shape, dtype, *device), tuple(stride // array.itemsize for stride in array.strides))


def _address(array: Array, framework: str) -> int:
    """Only its alignment matters. PyTorch aligns every storage, and a NumPy copy is no better aligned."""
    if framework == "torch":
        return int(array.storage_offset() * array.itemsize)
    if framework == "webgpu":
        return int(array._address)
    return int(array.data.ptr) if framework == "cupy" else 0


def _copied(values: Array, framework: str, order: tuple[int, ...], pitch: int) -> Array:
    """With its axes in this order in memory, and the innermost one padded to `pitch` elements.

    With no order, nothing is copied.
    """
    if not order:
        return values
    *outer, innermost = (values.shape[axis] for axis in order)
    padded = empty_beside(values, framework, (*outer, pitch), dtype_name(values.dtype))[..., :innermost]
    inverse = [order.index(axis) for axis in range(len(order))]
    copy = padded.permute(inverse) if framework == "torch" else padded.transpose(inverse)
    copy[...] = values
    return copy
