"""Turns DeepGEMM's `(data, scales)` pairs and recipes into the parts of quantised arrays."""

from collections.abc import Sequence
from typing import Any

import torch

from ridgeline._ops.schema import Array, Parts, dtype_name
from ridgeline.compat._arguments import check_tensor, checked_sizes
from ridgeline.compat.deep_gemm.utils.math import ceil_div, transpose_packed_fp4

Pair = Sequence[Array]
Recipe = Sequence[int] | None
# What one scale covers: rows of the operand, then values along K.
Granularity = tuple[int, ...]

DEFAULT_GRANULARITIES = (1, 128), (128, 128)

_FP8_FORMATS = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}
_PACKED_FP4 = torch.int8
_PACKED_SCALES = torch.int32


def granularities(
    function: str, recipe: Any, recipe_a: Any, recipe_b: Any
) -> tuple[Granularity, Granularity]:
    """Returns the scale granularities of a and of b."""
    if recipe_a is None and recipe_b is None:
        if recipe is None:
            return DEFAULT_GRANULARITIES
        a_rows, b_rows, gran_k = checked_sizes(function, "recipe", recipe, 3)
        return (a_rows, gran_k), (b_rows, gran_k)
    if recipe is not None or recipe_a is None or recipe_b is None:
        raise ValueError(f"{function}: give either recipe, or both recipe_a and recipe_b")
    return checked_sizes(function, "recipe_a", recipe_a, 2), checked_sizes(function, "recipe_b", recipe_b, 2)


def checked_pair(function: str, name: str, pair: Any) -> Pair:
    if isinstance(pair, tuple | list) and len(pair) == 2:
        return pair
    raise TypeError(f"{function}: {name} must be a pair of tensors, (data, scales)")


def operand_parts(function: str, name: str, pair: Any, granularity: Granularity, k_first: bool) -> Parts:
    """`k_first` says that the data is `[K, rows]`."""
    try:
        # A tensor of two rows would unpack as well.
        data, scales = pair if isinstance(pair, (tuple, list)) else ()
        format, packed = _FP8_FORMATS.get(data.dtype), scales.dtype is _PACKED_SCALES
    except (AttributeError, ValueError):
        raise TypeError(f"{function}: {name} must be a pair of tensors, (data, scales)") from None
    rows, gran_k = granularity
    # Packed scales have a row for each row of data, whatever the recipe was before packing.
    if packed:
        rows = 1
    if format is None:
        format = "mxfp4"
        data, scales = _fp4_along_k(function, name, data, scales, rows, k_first)
        rows = 1
    return (
        (data, scales, None, format, gran_k, rows) if k_first else (data, scales, None, format, rows, gran_k)
    )


def with_unit_scale(operand: Any) -> Any:
    """Wraps a bare FP8 tensor as the parts of a quantised array whose one scale is 1.

    Others are unchanged.
    """
    format = _FP8_FORMATS.get(operand.dtype) if isinstance(operand, torch.Tensor) else None
    if format is None:
        return operand
    return operand, operand.new_ones((1, 1), dtype=torch.float32), None, format, -1, -1


def transposed_parts(function: str, name: str, parts: Parts) -> Parts:
    data, scales, _, format, rows, columns = parts
    check_tensor(function, f"{name}'s data", data, (3,))
    check_tensor(function, f"{name}'s scales", scales, (3,))
    return data.mT, scales.mT, None, format, columns, rows


def _fp4_along_k(
    function: str, name: str, data: Array, scales: Array, rows: int, k_first: bool
) -> tuple[Array, Array]:
    """Repacks FP4 so that its pairs and blocks lie along K.

    DeepGEMM's pairs lie along the contiguous axis.
    """
    if data.dtype is not _PACKED_FP4:
        raise TypeError(
            f"{function}: {name}'s data is {dtype_name(data.dtype)}, "
            "but must be float8_e4m3fn, float8_e5m2, or int8 for FP4"
        )
    check_tensor(function, f"{name}'s data", data, (2, 3))
    k_axis, row_axis = (-2, -1) if k_first else (-1, -2)
    strides = data.stride()
    if strides[k_axis] != 1 and strides[row_axis] == 1:
        data = _transpose_fp4(data).mT if k_first else _transpose_fp4(data.mT)
    if rows != 1:
        check_scale_rows(function, name, scales, data.shape[row_axis], rows, row_axis)
        scales = scales_by_row(scales, data.shape[row_axis], rows, row_axis)
    return data, scales


def _transpose_fp4(data: Array) -> Array:
    return transpose_packed_fp4(data) if data.ndim == 2 else torch.stack([*map(transpose_packed_fp4, data)])


def check_scale_rows(function: str, name: str, scales: Array, size: int, rows: int, axis: int) -> None:
    check_tensor(function, f"{name}'s scales", scales, (2, 3))
    if scales.shape[axis] != ceil_div(size, rows):
        raise ValueError(
            f"{function}: {name}'s scales have shape {list(scales.shape)}, but need {ceil_div(size, rows)} "
            f"on axis {axis % scales.ndim} for {size} rows in blocks of {rows}"
        )


def scales_by_row(scales: Array, size: int, rows: int, axis: int) -> Array:
    """Returns a copy that repeats each block's scale for each of the block's rows."""
    return scales.repeat_interleave(rows, axis).narrow(axis, 0, size)
