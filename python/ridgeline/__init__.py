"""Kernels for neural-network inference, for PyTorch, JAX, NumPy and CuPy arrays."""

from ridgeline import _native
from ridgeline._operations import SwiGLU, addmm, dequantize, fill, linear, matmul, quantize
from ridgeline._options import options
from ridgeline._prepare import prepare
from ridgeline._prepared import Prepared
from ridgeline._quantized import Quantized

__all__ = [
    "Prepared",
    "Quantized",
    "SwiGLU",
    "addmm",
    "dequantize",
    "fill",
    "linear",
    "matmul",
    "options",
    "prepare",
    "quantize",
]
__version__: str = _native.version()
