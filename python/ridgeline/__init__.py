"""Kernels for neural-network inference, for PyTorch, JAX, NumPy and CuPy arrays."""

from ridgeline import _native
from ridgeline._operations import SwiGLU, addmm, fill, linear, matmul
from ridgeline._options import options

__all__ = ["SwiGLU", "addmm", "fill", "linear", "matmul", "options"]
__version__: str = _native.version()
