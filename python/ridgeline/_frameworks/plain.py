"""The few steps of rearranging an array that the frameworks spell differently."""

import importlib
from collections.abc import Sequence
from typing import Any

from ridgeline._frameworks.arrays import checked_framework
from ridgeline._ops.schema import Array, dtype_name

_MODULES = {"torch": "torch", "numpy": "numpy", "cupy": "cupy", "jax": "jax.numpy", "mlx": "mlx.core"}


def module_of(array: Array) -> Any:
    framework = checked_framework("Quantized", "a part", array)
    if framework not in _MODULES:
        raise TypeError(f"Quantized: a part is on {framework}, which has no quantised operations")
    return importlib.import_module(_MODULES[framework])


def _dtype_for(array: Array, name: str) -> Any:
    module = module_of(array)
    return getattr(module if hasattr(module, name) else importlib.import_module("ml_dtypes"), name)


def cast(array: Array, dtype: str) -> Array:
    if dtype_name(array.dtype) == dtype:
        return array
    return (array.astype if hasattr(array, "astype") else array.to)(_dtype_for(array, dtype))


def dense(array: Array) -> Array:
    """In row-major order. It is copied only if it is not."""
    module = module_of(array)
    if module.__name__ == "torch":
        return array.contiguous()
    return module.ascontiguousarray(array) if hasattr(module, "ascontiguousarray") else array


def reinterpreted(array: Array, dtype: str) -> Array:
    """The same bytes in another dtype, which changes the size of the last axis."""
    # A framework may keep any stride for an axis of size 1, and then refuse to view it.
    flat = dense(array).reshape(-1).view(_dtype_for(array, dtype))
    return flat.reshape(*array.shape[:-1], array.shape[-1] * array.itemsize // flat.itemsize)


def indices_beside(array: Array, values: Sequence[int]) -> Array:
    """An int32 array on the same device."""
    module = module_of(array)
    if module.__name__ == "torch":
        return module.tensor(list(values), dtype=module.int32, device=array.device)
    return module.array(list(values), dtype=module.int32)


def joined(arrays: Sequence[Array], axis: int) -> Array:
    return module_of(arrays[0]).concatenate(list(arrays), axis=axis)


def moved(array: Array, device: Any) -> Array:
    module = module_of(array)
    if module.__name__ == "torch":
        return array.to(device)
    if module.__name__ == "jax.numpy":
        return importlib.import_module("jax").device_put(array, device)
    if module.__name__ == "cupy":
        with module.cuda.Device(device):
            return module.asarray(array)
    if device != "cpu":
        raise ValueError(
            f"Quantized.to: device is {device!r}, but {module.__name__} arrays stay where they are"
        )
    return array
