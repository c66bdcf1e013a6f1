"""Kernels for neural-network inference, for PyTorch, JAX, NumPy and CuPy arrays."""

from ridgeline import _native
from ridgeline._operations import SwiGLU, addmm, dequantize, fill, linear, matmul, quantize
from ridgeline._options import options
from ridgeline._quantized import Quantized

__all__ = ["Quantized", "SwiGLU", "addmm", "dequantize", "fill", "linear", "matmul", "options", "quantize"]
__version__: str = _native.version()
