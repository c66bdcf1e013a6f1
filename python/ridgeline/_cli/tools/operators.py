"""Translates each of PyTorch's operators into the simulator's work, from the shapes of its arguments."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ridgeline._cli.tools.work import Arguments, Tensor, Work, read_bytes, tensors_in

_TENSOR_CORE_BYTES = 16


def _is_misaligned(matrix: Tensor, alignment: int = _TENSOR_CORE_BYTES) -> bool:
    return (
        matrix.value_bytes <= 2
        and min(matrix.shape[-2:]) > 1
        and max(matrix.strides[-2:]) * matrix.value_bytes % alignment != 0
    )


def _gemm(a: Tensor, b: Tensor) -> Work:
    *batch, rows, k = a.shape
    columns = b.shape[-1] if len(b.shape) > 1 else 1
    result = Tensor((rows, columns), (columns, 1), a.dtype, a.value_bytes)
    return {
        "kind": "linear",
        "value_bytes": a.value_bytes,
        "batch": math.prod(batch),
        "rows": rows,
        "columns": columns,
        "depth": k,
        "float16": a.dtype in ("float16", "c10::Half"),
        "misaligned": columns > 1 and any(map(_is_misaligned, (a, b, result))),
        "odd": any(_is_misaligned(matrix, 2 * a.value_bytes) for matrix in (a, b, result)),
    }


def _is_nchw(images: Tensor) -> bool:
    return images.shape[1] > 1 and images.strides[1] > 1


def conv(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> Work:
    """A 1D convolution has a height of 1. A 3D one has an image for each frame."""
    sides = [(1, 1, 1)] * 3
    for axis, (size, filter_size) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        step, pad, dilated_by = (values[axis % len(values)] for values in (stride, padding, dilation))
        sides.append((size, (size + 2 * pad - dilated_by * (filter_size - 1) - 1) // step + 1, filter_size))
    if len(sides) > 6 or x.shape[1] != groups * weight.shape[1] or weight.shape[0] % groups:
        raise ValueError("the filters do not fit the images")
    (_, frames, filter_frames), (height, out_height, filter_height) = sides[-3:-1]
    return {
        "kind": "conv",
        "value_bytes": x.value_bytes,
        "tf32": x.value_bytes == 4,  # cuDNN's default.
        "batch": x.shape[0] * frames,
        "columns": weight.shape[0],
        "depth": x.shape[1],
        "planes": _is_nchw(x),
        "stride": stride[-1],
        "groups": groups,
        "height": height,
        "out_height": out_height,
        "filter_size_d": filter_frames,
        "filter_size_h": filter_height,
        **dict(zip(("width", "out_width", "filter_size_w"), sides[-1], strict=True)),
    }


def spread_over_experts(tokens: int, top_k: int, experts: int, columns: int, k: int) -> Work:
    """The GEMMs of the experts that tokens reach if each chooses evenly."""
    reached = max(1, round(experts * (1 - (1 - min(1, top_k / experts)) ** tokens)))
    rows = -(-tokens * top_k // reached)
    return {"kind": "linear", "batch": reached, "rows": rows, "columns": columns, "depth": k}


def _grouped_gemm(a: Tensor, b: Tensor) -> Work:
    if len(a.shape) == 3:
        return _gemm(a, b)
    experts, k, columns = b.shape
    return spread_over_experts(a.shape[0], 1, experts, columns, k) | {
        "value_bytes": a.value_bytes,
        "role": "experts",
    }


def bias_pass(conv: Work) -> Work:
    """PyTorch adds a convolution's bias in a separate kernel."""
    count = conv["batch"] * conv["out_height"] * conv["out_width"] * conv["columns"]
    moved = 2 * count * conv.get("value_bytes", 2)
    return {
        "kind": "elementwise",
        "role": "bias",
        "access": "strided",
        "columns": count,
        "moved_bytes": moved,
    }


def attention(
    batch: int, heads: int, kv_heads: int, queries: int, keys: int, size: int, causal: bool
) -> Work:
    if heads % kv_heads:
        raise ValueError(f"{heads} heads are no multiple of {kv_heads}")
    few_queries = 16  # With no more queries than this, it is decoding rather than cross-attention.
    return {
        "kind": "attention",
        "batch": batch,
        "heads": heads,
        "kv_heads": kv_heads,
        "rows": queries,
        "columns": keys,
        "depth": size,
        "causal": causal,
        "cross": not causal and few_queries < queries != keys,
    }


def _convolution(arguments: Arguments) -> Work:
    x, weight, _, stride, padding, dilation, is_transposed, _, groups = arguments
    if is_transposed:
        return _transposed_conv(x, weight, stride, padding, dilation, groups)
    return conv(x, weight, stride, padding, dilation, groups)


def _transposed_conv(
    x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int
) -> Work:
    """It has the arithmetic and the arrays of the convolution that would turn its result into x."""
    sides = [
        (size - 1) * stride[axis % len(stride)]
        - 2 * padding[axis % len(padding)]
        + dilation[axis % len(dilation)] * (filter_size - 1)
        + 1
        for axis, (size, filter_size) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True))
    ]
    result = x._replace(shape=(x.shape[0], groups * weight.shape[1], *sides))
    return conv(result, weight, stride, padding, dilation, groups)


def _attention(causal_at: int, flash2: bool = False, heads_at: int = -3) -> Callable[[Arguments], Work]:
    def work(arguments: Arguments) -> Work:
        q, k = ((1, *tensor.shape) for tensor in arguments[:2])
        rows_at = -5 - heads_at
        causal = len(arguments) > causal_at and arguments[causal_at] is True
        sizes = (math.prod(q[:-3]), q[heads_at], k[heads_at], q[rows_at], k[rows_at], q[-1])
        work = attention(*sizes, causal) | {"value_bytes": arguments[0].value_bytes, "flash2": flash2}
        if heads_at == -3 and len(arguments) > 3 and isinstance(mask := arguments[3], Tensor):
            work |= {"masked": True, "misaligned": len(mask.shape) > 1 and _is_misaligned(mask)}
        return work

    return work


def row_pass(kind: str, x: Tensor, columns: int, written: bool = True) -> Work:
    moved = (x.elements + (x.elements if written else x.elements // columns)) * x.value_bytes
    return {"kind": kind, "rows": x.elements // columns, "columns": columns, "moved_bytes": moved}


def _softmax(arguments: Arguments) -> Work:
    """A warp takes a short row. A block keeps a longer one in its registers, and reads the longest thrice."""
    most_of_a_warp, most_in_registers = 2048, 9216
    work = row_pass("softmax", arguments[0], arguments[0].shape[arguments[1]])
    if work["columns"] <= most_of_a_warp:
        return work
    return work | {
        "variant": "softmax_in_registers" if work["columns"] <= most_in_registers else "softmax_in_memory"
    }


def _layer_norm(arguments: Arguments) -> Work:
    work = row_pass("row_norm", arguments[0], math.prod(arguments[1]))
    return work | {"variant": "scalar_layer_norm"} if work["columns"] % 4 else work


def _batch_norm(arguments: Arguments) -> Work:
    x = arguments[0]
    if not _is_nchw(x):
        return row_pass("batch_norm", x, x.elements)
    return row_pass("batch_norm", x, math.prod(x.shape[2:])) | {"planes": True}


def _reduction(arguments: Arguments) -> Work:
    x, axes = arguments[0], arguments[1] if len(arguments) > 1 else None
    if isinstance(axes, Tensor):  # `min` and `max` also compare two arrays.
        return _elementwise("maximum", arguments)
    axes = [axes] if type(axes) is int else axes if isinstance(axes, list) else []
    columns = math.prod(x.shape[axis] for axis in axes) if axes else x.elements
    if axes and x.order and x.order[0] not in (axis % len(x.shape) - len(x.shape) for axis in axes):
        return row_pass("reduction", x, columns, written=False) | {"variant": "reduction_across_rows"}
    most_of_a_block = 1 << 14  # A longer row is split among thread blocks.
    return row_pass("reduction", x, min(columns, most_of_a_block), written=False)


def _are_alike(tensors: Sequence[Tensor], count: int) -> bool:
    return all(t.is_dense and t.elements == count and t.order == tensors[0].order for t in tensors)


def _access(tensors: Sequence[Tensor], count: int) -> str:
    if any(tensor.dtype != tensors[0].dtype for tensor in tensors if tensor.dtype != "bool"):
        return "cast"
    return "dense" if _are_alike(tensors, count) else "strided"


def _role(name: str, tensors: Sequence[Tensor], count: int) -> str:
    whole = sum(tensor.distinct == count for tensor in tensors)
    if name == "add":
        return "residual" if whole == 2 else "bias"
    if name in ("mul", "div") and len(tensors) == 1:
        return "identity"  # A scalar factor can be folded into the weights or into alpha.
    if name == "mul" and whole == 2:
        return "gate"
    return "activation" if name in _ACTIVATIONS else "none"


def _elementwise(name: str, arguments: Arguments) -> Work:
    tensors = tensors_in(arguments) or [Tensor((1,), (1,), "", 4)]
    rank = max(len(tensor.shape) for tensor in tensors)
    count = math.prod(
        max(t.shape[-axis] for t in tensors if len(t.shape) >= axis) for axis in range(1, rank + 1)
    )
    access = _access(tensors, count)
    read = 0 if name in _WRITERS else read_bytes(tensors)
    return {
        "kind": "elementwise",
        "role": _role(name, tensors, count),
        "access": "transcendental" if access == "dense" and name in _TRANSCENDENTAL else access,
        "variant": "broadcast_cast" if access == "cast" and not _are_alike(tensors, count) else "usual",
        "columns": count,
        "moved_bytes": read + count * max(tensor.value_bytes for tensor in tensors),
    }


def _copy(arguments: Arguments) -> Work:
    target, source = arguments[:2]
    work = {"columns": target.elements, "moved_bytes": read_bytes((target, source))}
    if target.dtype != source.dtype:
        return work | {"kind": "elementwise", "access": "cast"}
    if target.order == source.order or source.distinct < source.elements:
        return work | {"kind": "copy", "access": _access((target, source), target.elements)}
    work |= {"kind": "copy", "role": "identity"}
    if target.order[:1] == source.order[:1]:
        return work | {"access": "strided"}
    # The threads of a block then use the rest of each sector that one of them reads.
    inner = target.order[0]
    is_narrow = target.shape[inner] < 128 or source.strides[inner] < 32
    return work | {"access": "transposed", "variant": "narrow_transpose" if is_narrow else "usual"}


def _has_strides_of(tensor: Tensor, axes: Sequence[int]) -> bool:
    """Whether the strides grow in that order, even those of axes of size 1."""
    return all(
        tensor.strides[outer] >= tensor.strides[inner] * tensor.shape[inner]
        for inner, outer in itertools.pairwise(axes)
    )


def _share_a_layout(parts: Sequence[Tensor]) -> bool:
    rank = len(parts[0].shape)
    is_row_major = all(part.order == sorted(part.order, reverse=True) for part in parts)
    channels_last = (1, *range(rank - 1, 1, -1), 0)
    return is_row_major or (rank >= 4 and all(_has_strides_of(part, channels_last) for part in parts))


def _concatenation(arguments: Arguments) -> Work:
    parts = [part for part in tensors_in(arguments[:1]) if part.elements]
    is_dense = all(part.is_dense for part in parts) and _share_a_layout(parts)
    # Parts that disagree on being channels-last make a row-major result.
    turns = not _share_a_layout(parts) and any(
        len(part.shape) >= 4 and part.order[:1] == [1 - len(part.shape)] for part in parts
    )
    axis = arguments[1] if len(arguments) > 1 and type(arguments[1]) is int else 0
    runs = (
        part.strides[axis] * part.shape[axis] * part.value_bytes for part in parts if axis < len(part.shape)
    )
    of_channels = all(len(part.shape) == 4 for part in parts) and list(arguments[1:]) == [1]
    variant = "scalar_concatenation" if is_dense and any(run % 16 for run in runs) else "usual"
    return {
        "kind": "copy",
        "role": "identity" if of_channels else "none",
        "access": "dense" if is_dense else "transposed" if turns else "indexed",
        "variant": "transposing_concatenation" if turns else variant,
        "columns": sum(part.elements for part in parts),
        "moved_bytes": 2 * read_bytes(parts),
    }


def _resampling(x: Tensor, results: int, access: str = "strided") -> Work:
    moved = (x.elements + results) * x.value_bytes
    return {"kind": "elementwise", "access": access, "columns": results, "moved_bytes": moved}


def _upsampling(arguments: Arguments) -> Work:
    """The operator takes the result's size, or else scale factors, which the profiler leaves out."""
    x, size = arguments[:2]
    factors = arguments[-1] if isinstance(arguments[-1], list) and arguments[-1] else (2, 2)
    results = math.prod((*x.shape[:2], *size)) if size else int(x.elements * math.prod(factors))
    is_channels_last = x.shape[1] > 1 and _has_strides_of(x, (1, 3, 2, 0))
    return _resampling(x, results) | {"variant": "upsampling" if is_channels_last else "upsampling_planes"}


def _nearest_upsampling(arguments: Arguments) -> Work:
    work = _upsampling(arguments)
    return work | {"role": "doubling" if work["columns"] == 4 * arguments[0].elements else "none"}


def _pooling(arguments: Arguments) -> Work:
    x, window, *rest = arguments
    steps = rest[0] if rest and rest[0] else window
    return _resampling(x, max(1, x.elements // (steps[0] * steps[-1])), "windowed")


def _adaptive_pooling(arguments: Arguments) -> Work:
    x, size = arguments[:2]
    return _resampling(x, math.prod((*x.shape[:-2], *size)), "windowed")


def _padding(arguments: Arguments) -> Work:
    x, margins = arguments[:2]
    sides = list(x.shape)
    for index, margin in enumerate(margins):
        sides[-1 - index // 2] += margin
    return _resampling(x, math.prod(sides), "indexed")


def _unfolding(arguments: Arguments) -> Work:
    x, window, dilation, padding, stride = arguments
    axes = zip(x.shape[-2:], window, dilation, padding, stride, strict=True)
    values = x.shape[-3] * math.prod(
        filter_size * ((size + 2 * pad - dilated_by * (filter_size - 1) - 1) // step + 1)
        for size, filter_size, dilated_by, pad, step in axes
    )
    images = math.prod(x.shape[:-3])
    return _resampling(x, images * values, "indexed") | {"batch": images, "columns": values}


def _folding(arguments: Arguments) -> Work:
    x, size, window = arguments[:3]
    return _resampling(x, x.elements // x.shape[-1] // math.prod(window) * math.prod(size), "windowed")


def _gather(table: Tensor, count: int) -> Work:
    return {"kind": "elementwise", "columns": count, "moved_bytes": 2 * count * table.value_bytes}


def _rows_by_index(arguments: Arguments) -> Work:
    """It raises for a mask or for several indices, which have no rule."""
    table, (rows,) = arguments
    if rows.dtype == "bool":
        raise ValueError("the result's size depends on the mask")
    return _gather(table, table.elements // table.shape[0] * rows.elements)


def _generated(arguments: Arguments) -> Work:
    """Describes a kernel that Inductor generated, whose arguments include its results."""
    tensors = tensors_in(arguments)
    return {
        "kind": "elementwise",
        "columns": max(t.elements for t in tensors),
        "moved_bytes": read_bytes(tensors),
    }


_ACTIVATIONS = {"relu", "clamp_min", "threshold", "gelu", "silu"}
_TRANSCENDENTAL = {"gelu", "silu", "sigmoid", "mish", "erf", "softplus", "elu"}
_WRITERS = {"fill", "zero", "normal", "uniform"}
_ELEMENTWISE = {
    *_ACTIVATIONS,
    *_WRITERS,
    *(
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "pow",
        "neg",
        "abs",
        "reciprocal",
        "sqrt",
        "rsqrt",
        "exp",
        "log",
        "erf",
    ),
    *("sin", "cos", "tanh", "sigmoid", "hardtanh", "hardswish", "hardsigmoid", "leaky_relu", "elu", "mish"),
    *(
        "softplus",
        "clamp",
        "clamp_max",
        "maximum",
        "minimum",
        "where",
        "masked_fill",
        "addcmul",
        "addcdiv",
        "lerp",
    ),
    *(
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "bitwise_and",
        "bitwise_or",
        "bitwise_not",
        "logical_not",
        "tril",
        "triu",
    ),
    *("floor", "round", "isneginf", "native_dropout", "_prelu_kernel"),
}


def _for_names(names: str, rule: Callable[[Arguments], Work]) -> dict[str, Callable[[Arguments], Work]]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Callable[[Arguments], Work]] = {
    **_for_names("mm bmm mv _scaled_mm _int_mm", lambda a: _gemm(a[0], a[1])),
    **_for_names("addmm baddbmm addmv _addmm_activation", lambda a: _gemm(a[1], a[2])),
    # This operator takes the padding before the stride.
    "cudnn_convolution": lambda a: conv(a[0], a[1], a[3], a[2], a[4], a[5]),
    "cudnn_convolution_transpose": lambda a: _transposed_conv(a[0], a[1], a[4], a[2], a[5], a[6]),
    **_for_names("_grouped_mm _scaled_grouped_mm", lambda a: _grouped_gemm(a[0], a[1])),
    "_conv_depthwise2d": lambda a: conv(a[0], a[1], a[4], a[5], a[6], a[0].shape[1]),
    "convolution": _convolution,
    "scaled_dot_product_attention": _attention(5),
    "_scaled_dot_product_cudnn_attention": _attention(6),
    "_scaled_dot_product_efficient_attention": _attention(6, flash2=True),
    "_scaled_dot_product_flash_attention": _attention(4, flash2=True),
    "_scaled_dot_product_flash_attention_for_cpu": _attention(4),
    "_flash_attention_forward": _attention(8, flash2=True, heads_at=-2),
    **_for_names("_softmax _log_softmax", _softmax),
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": lambda a: {"variant": "rms_norm"} | _layer_norm(a),
    "native_group_norm": lambda a: row_pass("group_norm", a[0], a[0].elements // a[0].shape[0] // a[6]),
    **_for_names(
        "native_batch_norm cudnn_batch_norm _native_batch_norm_legit_no_training",
        _batch_norm,
    ),
    **_for_names("sum mean amax amin max min argmax all any var", _reduction),
    "linalg_vector_norm": lambda a: _reduction([a[0], *a[2:3]]),
    "copy": _copy,
    **_for_names("cat stack", _concatenation),
    **_for_names("upsample_nearest2d _upsample_nearest_exact2d", _nearest_upsampling),
    "upsample_bilinear2d": _upsampling,
    **_for_names("max_pool2d_with_indices avg_pool2d", _pooling),
    **_for_names("_adaptive_avg_pool2d adaptive_max_pool2d", _adaptive_pooling),
    **_for_names("reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d", _padding),
    "constant_pad_nd": lambda a: _padding(a) | {"role": "padding"},
    "im2col": _unfolding,
    "col2im": _folding,
    "glu": lambda a: _resampling(a[0], a[0].elements // 2),
    "flip": lambda a: _resampling(a[0], a[0].elements),
    "embedding": lambda a: _gather(a[0], a[1].elements * a[0].shape[1]),
    "index_select": lambda a: _gather(a[0], a[0].elements // a[0].shape[a[1]] * a[2].elements),
    "index": _rows_by_index,
    "roll": lambda a: _resampling(a[0], len(a[1]) * a[0].elements, "indexed"),
    "gather": lambda a: _gather(a[0], a[2].elements),
}

# On a GPU these operators call others, whose names say which kernel runs.
WRAPPERS = {"aten::constant_pad_nd", "aten::stack", "aten::convolution", "aten::scaled_dot_product_attention"}


def _short(name: str) -> str:
    return name.removeprefix("aten::").removesuffix("_") if name.startswith("aten::") else ""


def is_known(name: str) -> bool:
    return (
        _short(name) in _RULES
        or _short(name) in _ELEMENTWISE
        or name.startswith(("triton_poi", "triton_red", "triton_per"))
    )


def works_of(name: str, arguments: Arguments) -> list[Work]:
    """For an operator that `is_known`. It raises on arguments that its rule does not expect."""
    short = _short(name)
    if short in _ELEMENTWISE:
        if not any(isinstance(argument, Tensor) for argument in arguments):
            raise ValueError("the shapes were not recorded")
        return [_elementwise(short, arguments)]
    work = _RULES.get(short, _generated)(arguments)
    has_bias = short == "convolution" and isinstance(arguments[2], Tensor)
    return [work, bias_pass(work)] if has_bias else [work]
