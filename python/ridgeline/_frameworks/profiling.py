"""Shows calls that bypass PyTorch's dispatcher to its profiler, as the operators that they stand for."""

import contextlib
import sys
from types import SimpleNamespace
from typing import Any

from ridgeline._ops.schema import SCHEMAS, Attributes, Inputs
from ridgeline._prepared import unprepared
from ridgeline._quantized import wrapped

# Once PyTorch is bound, this is its module `torch.autograd.profiler`.
torch_profiler: Any = SimpleNamespace(_is_profiler_enabled=False)


def recording(operation: int, inputs: Inputs, attributes: Attributes) -> Any:
    """A context that the profiler shows as the call, with its shapes."""
    from ridgeline._frameworks.torch.arguments import flatten_inputs

    torch, schema = sys.modules["torch"], SCHEMAS[operation]
    flat = flatten_inputs(schema, tuple([wrapped(unprepared(argument)) for argument in inputs]))
    if not any(isinstance(value, torch.Tensor) for value in flat):
        return contextlib.nullcontext()
    values = [list(value) if type(value) is tuple else value for value in attributes]
    return torch._C._profiler._RecordFunctionFast(f"ridgeline::{schema.name}", [*flat, *values])
