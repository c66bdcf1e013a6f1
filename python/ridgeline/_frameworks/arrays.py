"""Which framework an array belongs to, and new arrays beside it. None is imported before its user has."""

import sys
from typing import Any

from ridgeline._frameworks.compiling import torch_is_imported
from ridgeline._ops.schema import Array, Inputs, Schema

ARRAY_KINDS = "a torch, NumPy, CuPy, JAX or MLX array"

_ARRAY_TYPES = (
    ("numpy", "numpy", "ndarray"),
    ("numpy", "numpy", "generic"),
    ("cupy", "cupy", "ndarray"),
    ("jax", "jax", "Array"),
    ("mlx", "mlx.core", "array"),
    ("webgpu", "ridgeline._frameworks.webgpu.array", "DeviceArray"),
)


def framework_of(array: Array) -> str | None:
    # Apart from the others, since Dynamo must not read the table of modules.
    if torch_is_imported():
        import torch

        if isinstance(array, torch.Tensor):
            return "torch"
    for framework, module, name in _ARRAY_TYPES:
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return framework
    return None


def checked_framework(function: str, name: str, array: Array) -> str:
    framework = framework_of(array)
    if framework is None:
        raise TypeError(f"{function}: {name} is of type {type(array).__name__}, but must be {ARRAY_KINDS}")
    return framework


def refuse_writes(schema: Schema, inputs: Inputs, out: Array | None, framework: str) -> None:
    """For a framework whose arrays cannot be written."""
    for name, _ in schema.written(inputs, out):
        raise TypeError(f"{schema.name}: {name} was given, but {framework} arrays are immutable")


def empty_beside(neighbour: Array, framework: str, shape: tuple[int, ...], dtype: str) -> Any:
    """On the neighbour's device, in one of the frameworks whose arrays can be written."""
    if framework == "torch":
        import torch

        return neighbour.new_empty(shape, dtype=getattr(torch, dtype))
    if framework == "webgpu":
        from ridgeline._frameworks.webgpu.array import empty

        return empty(shape, dtype)
    from ridgeline._frameworks.ndarray import NUMPY_DTYPES

    if framework == "numpy":
        return sys.modules["numpy"].empty(shape, NUMPY_DTYPES[dtype])
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(neighbour.device.id):
        return cupy.empty(shape, NUMPY_DTYPES[dtype])
