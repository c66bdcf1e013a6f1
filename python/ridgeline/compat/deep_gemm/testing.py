"""What DeepGEMM's users compare results with."""

from typing import Any

from ridgeline._schema import Array
from ridgeline.compat.deep_gemm import _uncovered

__all__ = ["calc_diff", "count_bytes"]


def calc_diff(x: Array, y: Array) -> float:
    """`|x - y|^2 / (|x|^2 + |y|^2)`, or 0 if both are all zeros."""
    x, y = x.double(), y.double()
    energy = float((x.square() + y.square()).sum())
    return float((x - y).square().sum()) / energy if energy else 0.0


def count_bytes(*tensors: Any) -> int:
    """Of tensors, and of tuples and lists of them. None counts as nothing."""
    return sum(
        count_bytes(*item) if isinstance(item, tuple | list) else item.nbytes
        for item in tensors
        if item is not None
    )


__getattr__ = _uncovered.module_getattr(
    "deep_gemm.testing",
    ("bench", "bench_kineto", "get_arch_major", "assert_bitwise_equal", "test_filter", "ignore_env"),
)
