"""The results of a call on fake or meta tensors, by the shape rules in C++."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ridgeline import _native
from ridgeline._ops.schema import SCHEMAS, Array, Attributes, Inputs, describe, dtype_name
from ridgeline._quantized import Quantized, map_arrays


def _described(tensor: Array) -> tuple[Any, ...]:
    place = ("cuda", tensor.device.index or 0) if tensor.is_cuda else ()
    return (*describe(tuple(tensor.shape), dtype_name(tensor.dtype), *place), tensor.stride())


def _described_symbolically(argument: Any) -> tuple[Any, ...] | None:
    if isinstance(argument, Quantized):
        return (argument.shape, *_described(argument.data)[1:4], (0,) * argument.ndim, True)
    return None if argument is None else (*_described(argument), False)


def fake_results(operation: int, inputs: Inputs, out: Array | None, attributes: Attributes) -> list[Any]:
    """The new results, which leaves out `out`. A quantised one is the tuple of its parts.

    A call on concrete sizes raises what a real one would. One on symbolic sizes is checked when it runs.
    """
    tensors = [tensor for _, tensor in SCHEMAS[operation].arrays(inputs, out)]
    if all(type(size) is int for tensor in tensors for size in (*tensor.shape, *tensor.stride())):
        described = tuple(map_arrays(_described, argument) for argument in inputs)
        types = _native.check(operation, described, map_arrays(_described, out), attributes)
    else:
        described = tuple(map(_described_symbolically, inputs))
        types = _native.infer(operation, described, _described_symbolically(out), attributes, guard_or_false)

    def empty(shape: tuple[Any, ...], dtype: str, order: tuple[int, ...]) -> Array:
        return torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device=tensors[0].device)

    return [
        empty(*result)
        if isinstance(result[1], str)
        else (*[None if part is None else empty(*part) for part in result[:3]], *result[3:])
        for result in types[0 if out is None else 1 :]
    ]
