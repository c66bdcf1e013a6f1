"""Kernels for neural-network inference, for PyTorch, JAX, NumPy, CuPy and MLX arrays."""

# Each family of operations lists its public names in its own `__all__`.
# ruff: noqa: F403

from ridgeline import _native
from ridgeline import random as random
from ridgeline._cli.simulate import simulate as simulate
from ridgeline._compile.report import CompileReport as CompileReport
from ridgeline._compile.report import compile_report as compile_report
from ridgeline._integrations.accelerate import accelerate as accelerate
from ridgeline._integrations.transformers import hook as _transformers_hook
from ridgeline._operations import SwiGLU as SwiGLU
from ridgeline._ops.attention import *
from ridgeline._ops.basic import *
from ridgeline._ops.choices import *
from ridgeline._ops.conv import *
from ridgeline._ops.gemm import *
from ridgeline._ops.grouped import *
from ridgeline._ops.indexer import *
from ridgeline._ops.norms import *
from ridgeline._ops.options import options as options
from ridgeline._ops.prepare import prepare as prepare
from ridgeline._ops.quantize import *
from ridgeline._ops.rope import *
from ridgeline._ops.transfer import *
from ridgeline._prepared import Prepared as Prepared
from ridgeline._quantized import Quantized as Quantized

__all__ = [name for name in dir() if not name.startswith("_")]
__version__: str = _native.version()

_transformers_hook.install()
