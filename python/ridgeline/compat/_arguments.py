"""Checks of the arguments that never reach C++ as they were given."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from ridgeline._ops.schema import Array, dtype_name


def checked_integer(function: str, name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{function}: {name} is {value!r}, but must be an integer")
    if not least <= value <= most:
        raise ValueError(f"{function}: {name} is {value}, but must be from {least} to {most}")
    return operator.index(value)


def checked_sizes(function: str, name: str, sizes: Any, count: int, least: int = 1) -> tuple[int, ...]:
    if not isinstance(sizes, tuple | list) or len(sizes) != count:
        raise TypeError(f"{function}: {name} is {sizes!r}, but must be {count} integers")
    for size in sizes:
        # Each GEMM checks its recipe on every call, so the usual case is decided without a function call.
        if type(size) is not int or size < least:
            return tuple(checked_integer(function, f"a size in {name}", size, least) for size in sizes)
    return tuple(sizes)


def check_tensor(
    function: str, name: str, tensor: Array, ranks: tuple[int, ...] = (), dtypes: tuple[Any, ...] = ()
) -> None:
    """An empty `ranks` or `dtypes` allows any."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{function}: {name} is of type {type(tensor).__name__}, but must be a torch tensor")
    if dtypes and tensor.dtype not in dtypes:
        needed = " or ".join(map(dtype_name, dtypes))
        raise TypeError(f"{function}: {name} is {dtype_name(tensor.dtype)}, but must be {needed}")
    if ranks and tensor.ndim not in ranks:
        needed = " or ".join(map(str, ranks))
        raise ValueError(f"{function}: {name} has shape {list(tensor.shape)}, but needs {needed} axes")


def check_shape(function: str, name: str, tensor: Array, needed: Sequence[int]) -> None:
    check_tensor(function, name, tensor)
    if tuple(tensor.shape) != tuple(needed):
        raise ValueError(f"{function}: {name} has shape {list(tensor.shape)}, but must be {list(needed)}")
