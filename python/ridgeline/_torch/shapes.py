"""Result shapes for symbolic sizes. C++ has the same rules for concrete ones, and does the checking."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ridgeline import _native
from ridgeline._quantized import Quantized
from ridgeline._schema import (
    BLOCK_COLUMNS,
    DTYPES,
    INDEX_OF,
    Array,
    Attributes,
    Inputs,
    Schema,
    describe,
    dtype_name,
)

GATED = ("swiglu", "geglu", "clamped_swiglu")
_GPU_WINOGRAD_POINTS = 12  # For each channel of a filter.

Result = tuple[list[Any], Any]  # The shape, and the dtype unless the caller names one.


def _linear(inputs: Inputs, attributes: dict[str, Any]) -> Result:
    x: Array = inputs[0]
    weight: Array = inputs[1]
    halves = 2 if attributes["activation"] in GATED else 1
    return [*x.shape[:-1], *(rows // halves for rows in weight.shape[:-1])], _product_dtype(x)


def _mlp(inputs: Inputs, _attributes: dict[str, Any]) -> Result:
    x: Array = inputs[0]
    w2: Array = inputs[3]
    return [*x.shape[:-1], w2.shape[0]], _product_dtype(x, inputs[1])


def _matmul(inputs: Inputs, _attributes: dict[str, Any]) -> Result:
    a: Array = inputs[0]
    b: Array = inputs[1]
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns], _product_dtype(
        a, b
    )


def _grouped(inputs: Inputs, attributes: dict[str, Any]) -> Result:
    x: Array = inputs[0]
    weight: Array = inputs[1]
    halves = 2 if attributes.get("activation") in GATED else 1
    return [*x.shape[:-1], weight.shape[-2] // halves], _product_dtype(x)


def _moe(inputs: Inputs, _attributes: dict[str, Any]) -> Result:
    x: Array = inputs[0]
    return list(x.shape), _product_dtype(x)


def _conversion(inputs: Inputs, _attributes: dict[str, Any]) -> Result:
    source: Array = inputs[0]
    return list(source.shape), torch.float32


def _rows(inputs: Inputs, _attributes: dict[str, Any]) -> Result:
    x: Array = inputs[0]
    return list(x.shape), x.dtype


def _transformed_filters(inputs: Inputs, _attributes: dict[str, Any]) -> Result:
    weight: Array = inputs[0]
    # A concrete weight shows the sizes of one block.
    smallest = describe((1, 1, 3, 3), "float16", "cuda" if weight.is_cuda else "cpu")
    sample: Any = _native.check(INDEX_OF["transform_filters"], (smallest,), None, ())
    block = list(sample[0])
    parts = (block[0], block[1] // _GPU_WINOGRAD_POINTS) if weight.is_cuda else (block[-1], block[-2])
    blocks = [(size + part - 1) // part for size, part in zip(weight.shape, parts, strict=False)]
    if weight.is_cuda:
        return [count * size for count, size in zip(blocks, block, strict=True)], weight.dtype
    return [*blocks, *block[2:]], torch.float32


def _sum(inputs: Inputs, attributes: dict[str, Any]) -> Result:
    x: Array = inputs[0]
    if attributes["every_axis"]:
        return [], x.dtype
    shape = list(x.shape)
    del shape[int(attributes["axis"])]
    return shape, x.dtype


def _product_dtype(*operands: Array) -> Any:
    dtypes = (operand.dtype for operand in operands if not isinstance(operand, Quantized))
    return next((dtype for dtype in dtypes if dtype_name(dtype) in DTYPES), torch.bfloat16)


_RULES: dict[str, Callable[[Inputs, dict[str, Any]], Result]] = {
    "linear": _linear,
    "mlp": _mlp,
    "matmul": _matmul,
    "addmm": _matmul,
    "quantize": _conversion,
    "dequantize": _conversion,
    "grouped_linear": _grouped,
    "grouped_matmul": _grouped,
    "moe": _moe,
    "layer_norm": _rows,
    "rms_norm": _rows,
    "sum": _sum,
    "transform_filters": _transformed_filters,
}


def result_scheme(schema: Schema, attributes: Attributes) -> tuple[str, int, int] | None:
    """The format and block of a quantised result."""
    named = schema.named_attributes(attributes)
    if schema.name == "quantize":
        return named["format"], int(named["block_rows"]), int(named["block_columns"])
    format = named.get("out_format", "none")
    return (format, 1, BLOCK_COLUMNS[format]) if format in BLOCK_COLUMNS else None


def _parts(shape: list[Any], scheme: tuple[str, int, int], scale_format: str) -> list[tuple[list[Any], str]]:
    _, rows, columns = scheme
    # A small concrete matrix shows which parts there are, their dtypes, and whether the values are paired.
    sample: Any = _native.check(
        INDEX_OF["quantize"], (describe((2, 2), "float32"),), None, (*scheme, scale_format, 0)
    )
    packed = -2 if columns == 1 and rows != 1 else -1
    data, scales = list(shape), list(shape)
    data[packed] //= 2 // sample[0][0][packed]
    for axis, block in [(-1, columns), (-2, rows)][: len(shape)]:
        scales[axis] = 1 if block == -1 else (shape[axis] + block - 1) // block
    if sample[1][1] == "int32":
        scales[packed] = (scales[packed] + 3) // 4
    return [
        (size, part[1])
        for size, part in zip((data, scales, shape[:-2]), sample, strict=False)
        if part is not None
    ]


def _attention_results(schema: Schema, inputs: Inputs, returns_lse: bool) -> list[Array]:
    arrays: Any = inputs
    q, k, v = arrays[:3]
    rows = list(q.shape[:-1])
    if schema.name == "attention" and max(q.ndim, k.ndim, v.ndim) > 2:
        rows = [*torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3]), *[1, *rows][-2:]]
    # Axes take the order of q's strides, and those that q broadcasts keep their places.
    strides = [0] * (len(rows) + 1 - q.ndim) + [
        0 if size == 1 else step for size, step in zip(q.shape, q.stride(), strict=True)
    ]
    order = list(range(len(rows) + 1))
    for first, second in itertools.combinations(range(len(rows)), 2):
        if strides[order[first]] != 0 and strides[order[second]] > strides[order[first]]:
            order[first], order[second] = order[second], order[first]
    out = torch.empty_permuted([*rows, v.shape[-1]], order, dtype=q.dtype, device=q.device)
    return [out, q.new_empty(rows, dtype=torch.float32)] if returns_lse else [out]


def _is_channels_last(array: Array, channel_axis: int) -> bool:
    steps = [
        step
        for size, step in list(zip(array.shape, array.stride(), strict=True))[channel_axis + 1 :]
        if size > 1
    ]
    return bool(array.shape[channel_axis] > 1 and steps and array.stride(channel_axis) < steps[-1])


def _empty_images(like: Array, shape: list[Any], channel_axis: int, channels_last: bool) -> Array:
    order = list(range(len(shape)))
    if channels_last:
        order.append(order.pop(channel_axis))
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _conv_result(inputs: Inputs, attributes: dict[str, Any]) -> Array:
    x: Array = inputs[0]
    weight: Array = inputs[1]
    shape = [*x.shape[:-3], weight.shape[0]]
    for side, size, taps in zip(("down", "across"), x.shape[-2:], weight.shape[2:], strict=True):
        stride, padding, dilation = (
            int(attributes[f"{name}_{side}"]) for name in ("stride", "padding", "dilation")
        )
        lost = 0 if attributes["same_padding"] else (taps - 1) * dilation - 2 * padding
        shape.append((size * int(attributes["upsample"]) - lost - 1) // stride + 1)
    return _empty_images(
        x, shape, x.ndim - 3, _is_channels_last(x, x.ndim - 3) or _is_channels_last(weight, 1)
    )


def has_second_result(schema: Schema, inputs: Inputs, attributes: Attributes) -> bool:
    if schema.name == "rms_norm":
        return inputs[2] is not None
    return bool(schema.named_attributes(attributes).get("return_lse"))


def empty_result(schema: Schema, inputs: Inputs, attributes: Attributes) -> list[Array]:
    """The result, or its parts if it is quantised, and then any second result."""
    named = schema.named_attributes(attributes)
    if "return_lse" in named:
        return _attention_results(schema, inputs, bool(named["return_lse"]))
    like = schema.arrays(inputs, None)[0][1]
    if schema.name == "conv2d":
        return [_conv_result(inputs, named)]
    if schema.name == "group_norm":
        return [_empty_images(like, list(like.shape), 1, _is_channels_last(like, 1))]
    shape, dtype = _RULES[schema.name](inputs, named)
    second = []
    if has_second_result(schema, inputs, attributes):
        residual: Array = inputs[2]
        second = [like.new_empty(shape, dtype=dtype if residual.dtype == dtype else torch.float32)]
    if (scheme := result_scheme(schema, attributes)) is not None:
        parts = _parts(shape, scheme, named.get("scale_format", "auto"))
        return [like.new_empty(size, dtype=getattr(torch, name)) for size, name in parts] + second
    if named.get("out_dtype", "auto") != "auto":
        dtype = getattr(torch, named["out_dtype"])
    return [like.new_empty(shape, dtype=dtype), *second]
