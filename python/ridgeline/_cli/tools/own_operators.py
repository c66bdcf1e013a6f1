"""Translates ridgeline's own calls into the simulator's work.

A profile keeps no strings among a call's arguments, so gates, layouts and formats are inferred from shapes.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ridgeline._cli.tools import operators
from ridgeline._cli.tools.work import Arguments, Tensor, Work, read_bytes, tensors_in
from ridgeline._ops.schema import INDEX_OF, SCHEMAS

PREFIX = "ridgeline::"
_FIELDS_OF_QUANTIZED = 6


def _by_name(name: str, arguments: Arguments) -> Any:
    """Undoes the flattening of `_frameworks/torch/arguments.py`. A quantised array stands as its data."""
    schema, named = SCHEMAS[INDEX_OF[name.removesuffix("_out")]], {}
    at = 0 if not name.endswith("_out") else _FIELDS_OF_QUANTIZED if schema.results[0].format_attribute else 1
    for spec in schema.inputs:
        named[spec.name] = arguments[at]
        at += _FIELDS_OF_QUANTIZED if spec.quantizable else 1
    return SimpleNamespace(
        **named, **dict(zip((spec.name for spec in schema.attributes), arguments[at:], strict=False))
    )


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _gemm(x: Tensor, columns: int, batch: int = 1) -> Work:
    sizes = {"batch": batch, "rows": _rows(x) // batch, "columns": columns, "depth": x.shape[-1]}
    return {"kind": "linear", **sizes}


def _with_weight(work: Work, weight: Tensor) -> Work:
    """A weight of 4 bits counts as one of 8, the narrowest that the models know."""
    return work | {"value_bytes": weight.value_bytes}


def _linear(call: Any) -> Work:
    return _with_weight(_gemm(call.x, _rows(call.weight)), call.weight)


def _matmul(call: Any) -> Work:
    a, b = (
        (call.a.shape if len(call.a.shape) > 1 else (1, *call.a.shape)),
        (*call.b.shape, 1)[: max(2, len(call.b.shape))],
    )
    k = next(size for size in (a[-1], a[-2]) if size in b[-2:])
    batch = max(math.prod(a[:-2]), math.prod(b[:-2]))
    sizes = {"batch": batch, "rows": a[-2] * a[-1] // k, "columns": b[-2] * b[-1] // k, "depth": k}
    return _with_weight({"kind": "linear", **sizes}, call.b)


def _mlp(call: Any) -> Work:
    """Its two GEMMs count as one with their FLOPs and their weights."""
    hidden, width = call.w2.shape[::-1]
    return _with_weight(_gemm(call.x, _rows(call.w1) + max(1, hidden * width // call.x.shape[-1])), call.w1)


def _experts(call: Any, top_k: int) -> Work:
    experts, rows = call.w_gate_up.shape[:2]
    hidden = call.w_down.shape[2] * call.x.shape[-1] // call.w_gate_up.shape[2]
    work = operators.spread_over_experts(_rows(call.x), top_k, experts, rows + hidden, call.x.shape[-1])
    return _with_weight(work, call.w_gate_up)


def _grouped_linear(call: Any) -> Work:
    groups, columns = call.weight.shape[:2]
    work = operators.spread_over_experts(_rows(call.x), 1, groups, columns, call.x.shape[-1])
    return _with_weight(work, call.weight)


def _attention(call: Any) -> Work:
    q, k = ((1, 1, *tensor.shape) for tensor in (call.q, call.k))
    return operators.attention(
        math.prod(q[:-3]), q[-3], k[-3], q[-2], k[-2], q[-1], call.is_causal is True
    ) | {"masked": call.attn_mask is not None}


def _conv(call: Any) -> Work:
    x, rank = call.x, len(call.weight.shape)
    if len(x.shape) < rank:
        x = x._replace(shape=(1, *x.shape), strides=(0, *x.strides))
    sides = []
    for axis, size in enumerate(x.shape[2:]):
        before = call.padding[axis]
        margins = before + getattr(call, "end_padding", call.padding)[axis]
        if call.same_padding:
            margins = call.dilation[axis] * (call.weight.shape[2 + axis] - 1)
        sides.append(size * getattr(call, "upsample", 1) + margins)
    padded = x._replace(shape=(*x.shape[:2], *sides))
    return operators.conv(padded, call.weight, call.stride, [0], call.dilation, call.groups) | {
        "planes": False
    }


def _row_norm(call: Any) -> Work:
    work = operators.row_pass("row_norm", call.x, call.x.shape[-1])
    return work | {"moved_bytes": work["moved_bytes"] * (2 if getattr(call, "residual", None) else 1)}


def _pass_over(*arrays: Tensor) -> Work:
    return {
        "kind": "elementwise",
        "columns": sum(x.elements for x in arrays),
        "moved_bytes": 2 * read_bytes(tensors_in(arrays)),
    }


# The work of the others, such as paged attention, depends on the values in their arrays.
_RULES: dict[str, Callable[[Any], Work]] = {
    **dict.fromkeys(("linear", "rms_norm_linear"), _linear),
    **dict.fromkeys(("matmul", "addmm"), _matmul),
    **dict.fromkeys(("conv2d", "conv3d"), _conv),
    **dict.fromkeys(("layer_norm", "rms_norm"), _row_norm),
    "mlp": _mlp,
    "grouped_linear": _grouped_linear,
    "moe": lambda call: _experts(call, call.expert_ids.shape[-1]),
    "routed_moe": lambda call: _experts(call, call.top_k),
    "attention": _attention,
    "group_norm": lambda call: operators.row_pass(
        "group_norm", call.x, call.x.elements // call.x.shape[0] // call.num_groups
    ),
    "rope": lambda call: _pass_over(call.x),
    "rope_and_cache": lambda call: _pass_over(call.q, call.k, call.v),
    "merge_attention": lambda call: _pass_over(call.a),
    "quantize": lambda call: _pass_over(call.x),
}


def work_of(name: str, arguments: Arguments) -> Work:
    """It raises for a call that has no rule, or on arguments that its rule does not expect."""
    short = name.removeprefix(PREFIX)
    return _RULES[short.removesuffix("_out")](_by_name(short, arguments))
