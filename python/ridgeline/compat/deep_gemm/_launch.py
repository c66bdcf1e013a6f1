"""Runs an operation under DeepGEMM's settings."""

from numbers import Real
from typing import Any

from torch.compiler import is_dynamo_compiling

# Lets the extension take PyTorch's tensors directly from the first call on.
import ridgeline._frameworks.torch.operators  # noqa: F401
from ridgeline._frameworks import profiling
from ridgeline._native import try_direct
from ridgeline._ops.dispatch import call_through_framework
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, Array, Attributes
from ridgeline._quantized import wrapped
from ridgeline.compat.deep_gemm._settings import settings

MATMUL, _ADDMM = INDEX_OF["matmul"], INDEX_OF["addmm"]
LAYOUTS = ("nt", "nn", "tn", "tt")
# The extension skips parsing a tuple of attributes if it is the same object as in the previous call.
MATMUL_ATTRIBUTES = {layout: ("auto", layout) for layout in LAYOUTS}
_ADDMM_ATTRIBUTES = {layout: ("auto", layout, 1.0, 1.0) for layout in LAYOUTS}


def launch(function: str, operation: int, inputs: tuple[Any, ...], d: Array, attributes: Attributes) -> None:
    """A quantised input is passed as the tuple of its parts."""
    if d is None:
        raise TypeError(f"{function}: d is None, but must be a tensor")
    if settings.compile_only:
        return
    _, allow_tf32, num_sms, num_threads, kernel = state.values
    options = (settings.batch_invariant, allow_tf32, settings.num_sms or num_sms, num_threads, kernel)
    if is_dynamo_compiling():
        result = NotImplemented
    elif profiling.torch_profiler._is_profiler_enabled:
        with profiling.recording(operation, inputs, attributes):
            result = try_direct(operation, inputs, d, attributes, options)
    else:
        result = try_direct(operation, inputs, d, attributes, options)
    if result is NotImplemented:
        call_through_framework(operation, tuple(map(wrapped, inputs)), d, attributes, options)


def multiply(function: str, layout: str, a: Any, b: Any, d: Array, c: Array | None) -> None:
    if c is None:
        launch(function, MATMUL, (a, b), d, MATMUL_ATTRIBUTES[layout])
    else:
        launch(function, _ADDMM, (a, b, c), d, _ADDMM_ATTRIBUTES[layout])


def multiply_with_alpha(
    function: str, layout: str, a: Any, b: Any, d: Array, c: Array | None, alpha: float
) -> None:
    if not isinstance(alpha, Real):
        raise TypeError(f"{function}: alpha is of type {type(alpha).__name__}, but must be a number or None")
    # With a beta of 0 the addend is not read, so d can stand in for it.
    addend, beta = (d, 0.0) if c is None else (c, 1.0)
    launch(function, _ADDMM, (a, b, addend), d, ("auto", layout, float(alpha), beta))
