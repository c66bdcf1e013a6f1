"""Slices, joins and moves quantised arrays. No real value changes."""

import operator
from collections.abc import Sequence
from typing import Any

from ridgeline._frameworks import plain
from ridgeline._ops.schema import DTYPES, Array, dtype_name
from ridgeline._quantized import FOUR_BIT, INTEGERS, Quantized, from_parts
from ridgeline._reordered import with_column_order


def moved(weight: Quantized, device: Any, scales_dtype: Any) -> Quantized:
    arrays = [*weight._parts[:3], weight.column_order]
    if device is not None:
        if dtype_name(device) in DTYPES:
            raise TypeError(f"Quantized.to: {device} is not a device; to cast the scales, pass scales_dtype")
        arrays = [None if array is None else plain.moved(array, device) for array in arrays]
    if scales_dtype is not None:
        old, new = dtype_name(weight.scales.dtype), dtype_name(scales_dtype)
        if old not in DTYPES or new not in DTYPES:
            raise TypeError(f"Quantized.to: the scales are {old}, and cannot be cast to {new}")
        arrays[1] = plain.cast(arrays[1], new)
    return with_column_order(from_parts((*arrays[:3], *weight._parts[3:])), arrays[3])


def _check_layout(function: str, weight: Quantized) -> None:
    if weight.ndim < 2:
        raise ValueError(f"{function}: the shape is {list(weight.shape)}, but must have rows and columns")
    packs = weight.format in FOUR_BIT or dtype_name(weight.scales.dtype) == "int32"
    if packs and weight.block[1] == 1 != weight.block[0]:
        raise ValueError(f"{function}: the values or scales are packed along the columns; transpose it first")


def _for_each_row(part: Array, rows: range, block_rows: int) -> Array:
    """Repeats the part's entries, so that each of these rows has its own."""
    blocks = [0 if block_rows == -1 else row // block_rows for row in rows]
    return part[..., plain.indices_beside(part, blocks), :]


def _full_index(index: Any, rank: int) -> list[Any]:
    given = list(index) if isinstance(index, tuple) else [index]
    if not any(each is Ellipsis for each in given):
        given.append(Ellipsis)
    if len(given) - 1 > rank:
        raise IndexError(f"Quantized: there are {len(given) - 1} indices, but only {rank} axes")
    at = next(place for place, each in enumerate(given) if each is Ellipsis)
    given[at : at + 1] = [slice(None)] * (rank - len(given) + 1)
    if not all(isinstance(each, slice) for each in given[-2:]):
        raise TypeError("Quantized: rows and columns take only slices")
    return [each if isinstance(each, slice) else operator.index(each) for each in given]


def _slice_of_blocks(taken: range, block: int) -> slice:
    return slice(None) if block == -1 else slice(taken.start // block, -(-taken.stop // block))


def sliced(weight: Quantized, index: Any) -> Quantized:
    _check_layout("Quantized", weight)
    *leading, row_slice, column_slice = _full_index(index, weight.ndim)
    rows, columns = range(weight.shape[-2])[row_slice], range(weight.shape[-1])[column_slice]
    block_rows, block_columns = weight.block
    per_byte = 2 if weight.format in FOUR_BIT else 1
    scale_columns = block_columns * (
        4 if dtype_name(weight.scales.dtype) == "int32" and block_columns > 0 else 1
    )
    if weight.column_order is not None and len(columns) < weight.shape[-1]:
        raise ValueError("Quantized: a weight in activation order cannot be sliced by columns")
    if columns.step != 1 or columns.start % max(scale_columns, per_byte) or len(columns) % per_byte:
        raise ValueError(
            f"Quantized: the columns are {columns.start}:{columns.stop}:{columns.step}, but must be "
            f"consecutive, start at a multiple of {max(scale_columns, per_byte)} and fill whole bytes"
        )
    for place, (size, each) in enumerate(zip(weight.shape, leading, strict=False)):
        if not isinstance(each, slice) and not -size <= each < size:
            raise IndexError(f"Quantized: index {each} is outside axis {place}, whose size is {size}")
    keeps_blocks = block_rows in (1, -1) or (rows.step == 1 and rows.start % block_rows == 0)

    def of_batch(part: Array) -> Array:
        broadcast = (slice(None) if isinstance(each, slice) else 0 for each in leading)
        choices = zip(part.shape, weight.shape, leading, broadcast, strict=False)
        return part[tuple(each if size == full else first for size, full, each, first in choices)]

    def of_blocks(part: Array) -> Array:
        part = of_batch(part)[..., _slice_of_blocks(columns, scale_columns)]
        if not keeps_blocks:
            return _for_each_row(part, rows, block_rows)
        return part[..., row_slice if block_rows == 1 else _slice_of_blocks(rows, block_rows), :]

    data, scales, third = weight._full_parts()
    data = of_batch(data)[..., row_slice, columns.start // per_byte : columns.stop // per_byte]
    if weight.zeros is not None:
        third = of_blocks(third)
    elif third is not None:
        third = of_batch(third)[..., row_slice if third.shape[-2] > 1 else slice(None), :]
    parts = (data, of_blocks(scales), third, weight.format, block_rows if keeps_blocks else 1, block_columns)
    return with_column_order(from_parts(parts), weight.column_order)


def _check_alike(function: str, weights: Sequence[Quantized], compares_rows: bool) -> None:
    if len(weights) == 0 or not all(isinstance(weight, Quantized) for weight in weights):
        raise TypeError(f"{function}: weights must be a sequence of one or more Quantized")

    def traits(weight: Quantized) -> dict[str, Any]:
        _check_layout(function, weight)
        *batch, rows, columns = weight.shape
        scales = dtype_name(weight.scales.dtype)
        return {
            "format": weight.format,
            "shape": [*batch, rows if compares_rows else "N", columns],
            "block": [
                weight.block[0] if compares_rows else "any",
                weight.block[1] if 0 < weight.block[1] < columns else -1,
            ],
            "scales": "floating-point" if scales in DTYPES else scales,
        }

    first, first_order = traits(weights[0]), weights[0].column_order
    for index, weight in enumerate(weights):
        for name, value in traits(weight).items():
            if value != first[name]:
                raise ValueError(
                    f"{function}: weight {index} has {name} {value}, but weight 0 has {first[name]}"
                )
        order = weight.column_order
        if (order is None) != (first_order is None) or (
            order is not None and bool((order != first_order).any())
        ):
            raise ValueError(f"{function}: weight {index} has another activation order than weight 0")


def _complete_parts(weights: Sequence[Quantized]) -> list[list[Any]]:
    """Each weight's parts, with every leading axis, in common dtypes, and with a third if any has one."""
    scale_dtypes = {dtype_name(weight.scales.dtype) for weight in weights}
    data_dtypes = {dtype_name(weight.data.dtype) for weight in weights}
    has_third = any(weight._parts[2] is not None for weight in weights)
    complete = []
    for weight in weights:
        data, scales, third = weight._full_parts()
        module = plain.module_of(data)
        if len(data_dtypes) > 1:
            data = plain.reinterpreted(data, "uint8")
        if len(scale_dtypes) > 1:
            scales = plain.cast(scales, "float32")
        if has_third and third is None:
            integers = weight.format in INTEGERS
            usual = plain.indices_beside(data, [{"int4": 8, "int8": 0}.get(weight.format, 1)])
            third = plain.cast(usual, dtype_name(data.dtype) if integers else "float32")
            third = module.broadcast_to(third, scales.shape if integers else (1,) * weight.ndim)
        parts = (data, scales, third) if has_third else (data, scales)
        complete.append([module.broadcast_to(part, (*data.shape[:-2], *part.shape[-2:])) for part in parts])
    return complete


def _from_joined(first: Quantized, parts: list[list[Any]], axis: int, block_rows: int) -> Quantized:
    data, scales, third = (*(plain.joined(arrays, axis) for arrays in zip(*parts, strict=True)), None)[:3]
    joined = from_parts((data, scales, third, first.format, block_rows, first.block[1]))
    return with_column_order(joined, first.column_order)


def _repeat_global_scales(weights: Sequence[Quantized], parts: list[list[Any]]) -> None:
    for weight, of_weight in zip(weights, parts, strict=True):
        if len(of_weight) == 3 and weight.format not in INTEGERS and of_weight[2].shape[-2] == 1:
            of_weight[2] = _for_each_row(of_weight[2], range(weight.shape[-2]), -1)


def concatenate(weights: Sequence[Quantized]) -> Quantized:
    _check_alike("Quantized.concatenate", weights, compares_rows=False)
    parts, block_rows = _complete_parts(weights), weights[0].block[0]
    aligned = block_rows > 0 and all(weight.shape[-2] % block_rows == 0 for weight in weights[:-1])
    if not aligned or any(weight.block[0] != block_rows for weight in weights):
        block_rows = 1
        for weight, of_weight in zip(weights, parts, strict=True):
            for index in range(1, len(of_weight) if weight.format in INTEGERS else 2):
                of_weight[index] = _for_each_row(of_weight[index], range(weight.shape[-2]), weight.block[0])
    _repeat_global_scales(weights, parts)
    return _from_joined(weights[0], parts, -2, block_rows)


def stack(weights: Sequence[Quantized]) -> Quantized:
    _check_alike("Quantized.stack", weights, compares_rows=True)
    parts = _complete_parts(weights)
    if len({tuple(of_weight[-1].shape) for of_weight in parts}) > 1:
        _repeat_global_scales(weights, parts)
    return _from_joined(weights[0], [[part[None] for part in each] for each in parts], 0, weights[0].block[0])
