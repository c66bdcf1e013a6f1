"""Moves arrays to and from a WebGPU device."""

from typing import Literal

from ridgeline._frameworks.arrays import checked_framework
from ridgeline._ops.schema import ALL_DTYPES, Array, dtype_name

__all__ = ["to_device", "to_numpy"]


def to_device(x: Array, device: Literal["webgpu"]) -> Array:
    """Copies an array to the WebGPU device. Operations on the result are queued there, and not waited for.

    Args:
        x: a NumPy, PyTorch, JAX, CuPy or MLX array. The copy has its axes in the same order in memory, so
            channels-last images stay so. An array that is already on the device is returned as it is.
        device: `"webgpu"`.
    """
    if device not in ("webgpu", "webgpu:0"):
        raise ValueError(f"to_device: device is {device!r}, but must be 'webgpu'")
    if (framework := checked_framework("to_device", "x", x)) == "webgpu":
        return x
    if (
        dtype := dtype_name(x.dtype) if framework != "numpy" else x.dtype.name
    ) not in ALL_DTYPES or dtype == "float64":
        raise TypeError(f"to_device: x is {dtype}, which is not supported on WebGPU")
    from ridgeline._frameworks.webgpu.array import upload

    return upload(to_numpy(x))


def to_numpy(x: Array) -> Array:
    """The values of any array, on the host. It waits for the device, and may share a host array's memory."""
    framework = checked_framework("to_numpy", "x", x)
    import numpy as np

    from ridgeline._frameworks.ndarray import NUMPY_DTYPES

    if framework == "torch":
        import torch

        tensor, dtype = x.detach().cpu().resolve_neg(), dtype_name(x.dtype)
        if dtype.startswith(("bfloat", "float8")):
            return (
                tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
                .numpy()
                .view(NUMPY_DTYPES[dtype])
            )
        return tensor.numpy()
    if framework == "mlx":
        from ridgeline._frameworks.mlx import copying

        return copying.to_numpy(x)
    return x.get() if framework == "cupy" else np.asarray(x)
