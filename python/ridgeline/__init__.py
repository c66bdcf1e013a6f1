"""Kernels for neural-network inference, for PyTorch, JAX, NumPy and CuPy arrays."""

from ridgeline import _native, _transformers_hook
from ridgeline._attention import attention, attention_paged, attention_varlen
from ridgeline._grouped import grouped_linear, moe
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
    "attention",
    "attention_paged",
    "attention_varlen",
    "dequantize",
    "fill",
    "grouped_linear",
    "linear",
    "matmul",
    "moe",
    "options",
    "prepare",
    "quantize",
]
__version__: str = _native.version()

_transformers_hook.install()
