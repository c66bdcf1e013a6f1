"""The helpers of DeepGEMM's tests, except those that time a kernel."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from ridgeline._ops.schema import Array
from ridgeline.compat.deep_gemm import _uncovered

__all__ = ["assert_bitwise_equal", "calc_diff", "count_bytes", "get_arch_major", "ignore_env", "test_filter"]

_Test: TypeAlias = Callable[..., None]


def assert_bitwise_equal(x: Array, y: Array, label: str = "") -> None:
    """Raises `AssertionError` unless two tensors have the same shape, dtype and bits."""
    prefix = f"{label}: " if label else ""
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        raise AssertionError(f"{prefix}{x.dtype} {list(x.shape)} is not {y.dtype} {list(y.shape)}")
    x_bytes, y_bytes = (each.contiguous().view(-1).view(torch.uint8) for each in (x, y))
    if not torch.equal(x_bytes, y_bytes):
        raise AssertionError(f"{prefix}{int((x_bytes != y_bytes).sum())} bytes differ")


def calc_diff(x: Array, y: Array) -> float:
    """`|x - y|^2 / (|x|^2 + |y|^2)`, or 0 if both are all zeros."""
    x, y = x.double(), y.double()
    energy = float(x.square().sum() + y.square().sum())
    return float((x - y).square_().sum()) / energy if energy else 0.0


def count_bytes(*tensors: Any) -> int:
    """Counts the bytes of tensors, and of tuples and lists of them. None counts as nothing."""
    return sum(
        count_bytes(*item) if isinstance(item, tuple | list) else item.nbytes
        for item in tensors
        if item is not None
    )


def get_arch_major() -> int:
    """The current GPU's major compute capability, which is 9 for Hopper."""
    return int(torch.cuda.get_device_capability()[0])


def test_filter(condition: Callable[[], bool]) -> Callable[[_Test], _Test]:
    """A decorator that skips a test unless the condition holds when the test is called."""

    def decorate(test: _Test) -> _Test:
        @functools.wraps(test)
        def filtered(*arguments: Any, **keywords: Any) -> None:
            if condition():
                test(*arguments, **keywords)
            else:
                print(f"{test.__name__} is skipped, since its condition does not hold")

        return filtered

    return decorate


def ignore_env(name: str, condition: Callable[[], bool]) -> Callable[[_Test], _Test]:
    """A decorator that hides an environment variable from a test if the condition holds."""

    def decorate(test: _Test) -> _Test:
        @functools.wraps(test)
        def without_variable(*arguments: Any, **keywords: Any) -> None:
            hidden = {name: os.environ.pop(name)} if name in os.environ and condition() else {}
            try:
                test(*arguments, **keywords)
            finally:
                os.environ.update(hidden)

        return without_variable

    return decorate


__getattr__ = _uncovered.module_getattr("deep_gemm.testing", ("bench", "bench_kineto"))
