"""Kernels for neural-network inference, for PyTorch, JAX, NumPy, CuPy and MLX arrays."""

from ridgeline import _native, _transformers_hook, random
from ridgeline._attention import attention, attention_paged, attention_varlen
from ridgeline._compile_report import CompileReport, compile_report
from ridgeline._convolution import conv2d
from ridgeline._grouped import grouped_linear, moe
from ridgeline._norms import group_norm, layer_norm, rms_norm
from ridgeline._operations import SwiGLU, addmm, dequantize, fill, linear, matmul, mlp, quantize, sum
from ridgeline._options import options
from ridgeline._prepare import prepare
from ridgeline._prepared import Prepared
from ridgeline._quantized import Quantized
from ridgeline._simulating import simulate

__all__ = [
    "CompileReport",
    "Prepared",
    "Quantized",
    "SwiGLU",
    "addmm",
    "attention",
    "attention_paged",
    "attention_varlen",
    "compile_report",
    "conv2d",
    "dequantize",
    "fill",
    "group_norm",
    "grouped_linear",
    "layer_norm",
    "linear",
    "matmul",
    "mlp",
    "moe",
    "options",
    "prepare",
    "quantize",
    "random",
    "rms_norm",
    "simulate",
    "sum",
]
__version__: str = _native.version()

_transformers_hook.install()
