"""Filling and summing."""

import operator
from typing import Any

from ridgeline._ops.dispatch import call
from ridgeline._ops.schema import INDEX_OF, Array, dtype_choice

__all__ = ["fill", "sum"]

_FILL, _SUM = INDEX_OF["fill"], INDEX_OF["sum"]


def fill(out: Array, value: float) -> Array:
    """Sets every element of `out` to `value`, and returns `out`."""
    call(_FILL, (out,), None, (value,))
    return out


def sum(x: Array, axis: int | None = None, *, out: Array | None = None, out_dtype: Any = None) -> Array:
    """Over one axis or all, accumulated in float64 in a fixed order, and then rounded.

    x and the result may be float16, bfloat16, float32 or float64. `out` and `out_dtype` are as for `linear`.
    """
    if axis is None:
        return call(_SUM, (x,), out, ((), dtype_choice(out_dtype)))
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"sum: axis is of type {type(axis).__name__}, but must be an integer or None")
    return call(_SUM, (x,), out, ((operator.index(axis),), dtype_choice(out_dtype)))
