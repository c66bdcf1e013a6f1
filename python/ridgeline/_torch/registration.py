"""What all of ridgeline's PyTorch operators share."""

from collections.abc import Callable
from typing import Any

import torch

from ridgeline import _native
from ridgeline._options import OPTION_TYPES
from ridgeline._quantized import map_arrays
from ridgeline._schema import SCHEMAS, Array, Attributes, Inputs, Schema, describe, dtype_name
from ridgeline._torch import binding  # noqa: F401 - the operators call the extension.

library = torch.library.Library("ridgeline", "DEF")


def scalar_parameters(schema: Schema) -> str:
    attributes = [f"{'str' if choices else 'float'} {name}" for name, choices in schema.attributes]
    return ", ".join([*attributes, *(f"{kind.__name__} {name}" for name, kind in OPTION_TYPES.items())])


def define(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    library.define(name + signature)
    for key in ("CPU", "CUDA"):
        library.impl(name, run, key)
    torch.library.register_fake(f"ridgeline::{name}", fake, lib=library)
    return getattr(torch.ops.ridgeline, name).default


def check_if_concrete(operation: int, inputs: Inputs, out: Array | None, attributes: Attributes) -> None:
    """Raises for fake and meta tensors what real ones would. Symbolic sizes are checked at run time."""

    def described(array: Array) -> tuple[Any, ...]:
        return describe(tuple(array.shape), dtype_name(array.dtype))

    if all(type(size) is int for _, array in SCHEMAS[operation].arrays(inputs, out) for size in array.shape):
        _native.check(
            operation,
            tuple(map_arrays(described, array) for array in inputs),
            map_arrays(described, out),
            attributes,
        )
