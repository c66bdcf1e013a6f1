"""Translates each of PyTorch's operators into the simulator's work, from the shapes of its arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

# The fields of `Work` in C++ that differ from its defaults.
Work: TypeAlias = dict[str, Any]

UNKNOWN: Work = {"kind": "unknown"}
_MOST_SIZE = 1 << 60
_TENSOR_CORE_BYTES = 16


class Tensor(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: str
    value_bytes: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct(self) -> int:
        return math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def order(self) -> list[int]:
        """Its axes, counted from the end, in order of increasing stride."""
        axes = [axis for axis in range(-len(self.shape), 0) if self.shape[axis] > 1 and self.strides[axis]]
        return sorted(axes, key=lambda axis: self.strides[axis])

    @property
    def is_dense(self) -> bool:
        return (
            sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
            == self.elements - 1
        )


# Each argument is a Tensor, a list of them, or a Python value.
Arguments: TypeAlias = Sequence[Any]


def _tensors(arguments: Arguments) -> list[Tensor]:
    flat = (
        part for argument in arguments for part in (argument if isinstance(argument, list) else [argument])
    )
    return [part for part in flat if isinstance(part, Tensor) and part.shape]


def _read_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.distinct * tensor.value_bytes for tensor in tensors)


def _is_misaligned(matrix: Tensor) -> bool:
    return (
        matrix.value_bytes <= 2
        and min(matrix.shape[-2:]) > 1
        and max(matrix.strides[-2:]) * matrix.value_bytes % _TENSOR_CORE_BYTES != 0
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
        "misaligned": columns > 1 and any(map(_is_misaligned, (a, b, result))),
    }


def _is_nchw(images: Tensor) -> bool:
    return images.shape[1] > 1 and images.strides[1] > 1


def _conv(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> Work:
    """A 1D convolution is treated as a 2D one with a height of 1."""
    sides = [(1, 1, 1), (1, 1, 1)]
    for axis, (size, filter_size) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        step, pad, dilated_by = (values[axis % len(values)] for values in (stride, padding, dilation))
        sides.append((size, (size + 2 * pad - dilated_by * (filter_size - 1) - 1) // step + 1, filter_size))
    if len(sides) > 4 or x.shape[1] != groups * weight.shape[1] or weight.shape[0] % groups:
        return UNKNOWN
    return {
        "kind": "conv",
        "value_bytes": x.value_bytes,
        "tf32": x.value_bytes == 4,  # cuDNN's default.
        "batch": x.shape[0],
        "columns": weight.shape[0],
        "depth": x.shape[1],
        "planes": _is_nchw(x),
        "stride": stride[-1],
        "groups": groups,
        **dict(zip(("height", "out_height", "filter_size_h"), sides[-2], strict=True)),
        **dict(zip(("width", "out_width", "filter_size_w"), sides[-1], strict=True)),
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


def _pass(kind: str, x: Tensor, columns: int, written: bool = True) -> Work:
    moved = (x.elements + (x.elements if written else x.elements // columns)) * x.value_bytes
    return {"kind": kind, "rows": x.elements // columns, "columns": columns, "moved_bytes": moved}


def _batch_norm(arguments: Arguments) -> Work:
    x = arguments[0]
    if not _is_nchw(x):
        return _pass("batch_norm", x, x.elements)
    return _pass("batch_norm", x, math.prod(x.shape[2:])) | {"planes": True}


def _reduction(arguments: Arguments) -> Work:
    x, axes = arguments[0], arguments[1] if len(arguments) > 1 else None
    if isinstance(axes, Tensor):  # `min` and `max` also compare two arrays.
        return _elementwise("maximum", arguments)
    axes = [axes] if type(axes) is int else axes if isinstance(axes, list) else []
    columns = math.prod(x.shape[axis] for axis in axes) if axes else x.elements
    if axes and x.order and x.order[0] not in (axis % len(x.shape) - len(x.shape) for axis in axes):
        # When the reduced axis is not the contiguous one, a thread takes several results.
        least_of_a_thread = 16
        columns = min(max(columns, least_of_a_thread), x.elements)
    most_of_a_block = 1 << 14  # A longer row is split among thread blocks.
    return _pass("reduction", x, min(columns, most_of_a_block), written=False)


def _access(tensors: Sequence[Tensor], count: int) -> str:
    if any(tensor.dtype != tensors[0].dtype for tensor in tensors if tensor.dtype != "bool"):
        return "cast"
    alike = all(t.is_dense and t.elements == count and t.order == tensors[0].order for t in tensors)
    return "dense" if alike else "strided"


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
    tensors = _tensors(arguments) or [Tensor((1,), (1,), "", 4)]
    rank = max(len(tensor.shape) for tensor in tensors)
    count = math.prod(
        max(t.shape[-axis] for t in tensors if len(t.shape) >= axis) for axis in range(1, rank + 1)
    )
    access = _access(tensors, count)
    read = 0 if name in _WRITERS else _read_bytes(tensors)
    return {
        "kind": "elementwise",
        "role": _role(name, tensors, count),
        "access": "transcendental" if access == "dense" and name in _TRANSCENDENTAL else access,
        "columns": count,
        "moved_bytes": read + count * max(tensor.value_bytes for tensor in tensors),
    }


def _copy(arguments: Arguments) -> Work:
    target, source = arguments[:2]
    work = {"columns": target.elements, "moved_bytes": _read_bytes((target, source))}
    if target.dtype != source.dtype:
        return work | {"kind": "elementwise", "access": "cast"}
    if target.order == source.order or source.distinct < source.elements:
        return work | {"kind": "copy", "access": _access((target, source), target.elements)}
    access = "strided" if target.order[:1] == source.order[:1] else "transposed"
    return work | {"kind": "copy", "role": "identity", "access": access}


def _concatenation(arguments: Arguments) -> Work:
    parts = _tensors(arguments[:1])
    of_channels = all(len(part.shape) == 4 for part in parts) and list(arguments[1:]) == [1]
    return {
        "kind": "copy",
        "role": "identity" if of_channels else "none",
        "access": "dense" if all(part.is_dense for part in parts) else "indexed",
        "columns": sum(part.elements for part in parts),
        "moved_bytes": 2 * _read_bytes(parts),
    }


def _resampling(x: Tensor, results: int, access: str = "strided") -> Work:
    moved = (x.elements + results) * x.value_bytes
    return {"kind": "elementwise", "access": access, "columns": results, "moved_bytes": moved}


def _upsampling(arguments: Arguments) -> Work:
    """The operator takes the result's size, or else scale factors, which the profiler leaves out."""
    x, size = arguments[:2]
    factors = arguments[-1] if isinstance(arguments[-1], list) and arguments[-1] else (2, 2)
    return _resampling(x, math.prod((*x.shape[:2], *size)) if size else int(x.elements * math.prod(factors)))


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


def _generated(arguments: Arguments) -> Work:
    """Describes a kernel that Inductor generated, whose arguments include its results."""
    tensors = _tensors(arguments)
    return {
        "kind": "elementwise",
        "columns": max(t.elements for t in tensors),
        "moved_bytes": _read_bytes(tensors),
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
    "cudnn_convolution": lambda a: _conv(a[0], a[1], a[3], a[2], a[4], a[5]),
    "_conv_depthwise2d": lambda a: _conv(a[0], a[1], a[4], a[5], a[6], a[0].shape[1]),
    "convolution": lambda a: UNKNOWN if a[6] else _conv(a[0], a[1], a[3], a[4], a[5], a[8]),
    "scaled_dot_product_attention": _attention(5),
    "_scaled_dot_product_cudnn_attention": _attention(6),
    "_scaled_dot_product_efficient_attention": _attention(6, flash2=True),
    "_scaled_dot_product_flash_attention": _attention(4, flash2=True),
    "_scaled_dot_product_flash_attention_for_cpu": _attention(4),
    "_flash_attention_forward": _attention(8, flash2=True, heads_at=-2),
    **_for_names("_softmax _log_softmax", lambda a: _pass("softmax", a[0], a[0].shape[a[1]])),
    **_for_names("native_layer_norm _fused_rms_norm", lambda a: _pass("row_norm", a[0], math.prod(a[1]))),
    "native_group_norm": lambda a: _pass("group_norm", a[0], a[0].elements // a[0].shape[0] // a[6]),
    **_for_names(
        "native_batch_norm cudnn_batch_norm _native_batch_norm_legit_no_training",
        _batch_norm,
    ),
    **_for_names("sum mean amax amin max min argmax all any var", _reduction),
    "linalg_vector_norm": lambda a: _reduction([a[0], *a[2:3]]),
    "copy": _copy,
    "cat": _concatenation,
    **_for_names("upsample_nearest2d upsample_bilinear2d", _upsampling),
    **_for_names("max_pool2d_with_indices avg_pool2d", _pooling),
    **_for_names("_adaptive_avg_pool2d adaptive_max_pool2d", _adaptive_pooling),
    **_for_names("reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d", _padding),
    "im2col": _unfolding,
    "col2im": _folding,
    "glu": lambda a: _resampling(a[0], a[0].elements // 2),
    "flip": lambda a: _resampling(a[0], a[0].elements),
    "embedding": lambda a: _gather(a[0], a[1].elements * a[0].shape[1]),
    "index_select": lambda a: _gather(a[0], a[0].elements // a[0].shape[a[1]] * a[2].elements),
    "roll": lambda a: _resampling(a[0], len(a[1]) * a[0].elements, "indexed"),
    "gather": lambda a: _gather(a[0], a[2].elements),
}

# On a GPU these operators call others, whose names say which kernel runs.
WRAPPERS = {"aten::convolution", "aten::scaled_dot_product_attention"}


def _short(name: str) -> str:
    return name.removeprefix("aten::").removesuffix("_") if name.startswith("aten::") else ""


def is_known(name: str) -> bool:
    return (
        _short(name) in _RULES
        or _short(name) in _ELEMENTWISE
        or name.startswith(("triton_poi", "triton_red", "triton_per"))
    )


def is_sound(work: Work) -> bool:
    """Whether every size is a positive integer in the range that the C++ simulator needs."""
    sizes = [value for value in work.values() if not isinstance(value, bool | str)]
    return all(type(size) is int and 0 < size < _MOST_SIZE for size in sizes)


def works_of(name: str, arguments: Arguments) -> list[Work]:
    """Returns [UNKNOWN] for an operator that has no rule, or for arguments that its rule does not expect."""
    short = _short(name)
    try:
        if short in _ELEMENTWISE:
            work = (
                _elementwise(short, arguments) if any(isinstance(a, Tensor) for a in arguments) else UNKNOWN
            )
        else:
            work = _RULES.get(short, _generated)(arguments) if is_known(name) else UNKNOWN
        has_bias = short == "convolution" and work is not UNKNOWN and isinstance(arguments[2], Tensor)
        works = [work, bias_pass(work)] if has_bias else [work]
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return [UNKNOWN]
    return works if all(map(is_sound, works)) else [UNKNOWN]


class Operation(NamedTuple):
    name: str
    shapes: str
    work: Work


def operations_of(name: str, arguments: Arguments) -> list[Operation]:
    shapes = " ".join("x".join(map(str, tensor.shape)) for tensor in _tensors(arguments)[:3])
    first, *bias = works_of(name, arguments)
    return [Operation(name, shapes, first), *(Operation("bias", shapes, work) for work in bias)]
