"""Rules by which `vmap` makes one call for a whole batch, where an operation has an axis to hold it.

A rule takes a function that makes the call, the batch's size, the inputs by name and the names of those that
have the batch as their first axis. It returns the results, or None if the samples must go one by one.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeAlias

import jax.numpy as jnp

from ridgeline._ops.schema import Array, Attributes, Inputs, Schema
from ridgeline._quantized import Quantized

Call: TypeAlias = Callable[..., list[Array]]
Named: TypeAlias = dict[str, Any]


def _with_batch(inputs: Named, batched: Collection[str], name: str, rank: int) -> Array:
    """The input with a batch axis, of size 1 if it has none, and then `rank` axes."""
    array = inputs[name] if name in batched else inputs[name][None]
    return array.reshape(array.shape[0], *[1] * (rank + 1 - array.ndim), *array.shape[1:])


def _ranks(inputs: Named, batched: Collection[str], names: Collection[str]) -> dict[str, int]:
    return {name: inputs[name].ndim - (name in batched) for name in names if inputs.get(name) is not None}


def _has_axis(inputs: Named, batched: Collection[str], names: Collection[str]) -> bool:
    """A quantised array's blocks may span its rows, so the batch cannot join those."""
    return set(batched) <= set(names) and not any(isinstance(inputs.get(name), Quantized) for name in names)


def _leading(
    whole: tuple[str, ...],
    broadcast: tuple[str, ...],
    call: Call,
    size: int,
    inputs: Named,
    batched: Collection[str],
) -> list[Array] | None:
    """For any number of leading axes. The inputs in `whole` have them all, and the others broadcast."""
    if not _has_axis(inputs, batched, whole + broadcast):
        return None
    ranks, changed = _ranks(inputs, batched, whole + broadcast), {}
    for name, rank in ranks.items():
        if name in whole:
            array = _with_batch(inputs, batched, name, rank)
            changed[name] = jnp.broadcast_to(array, (size, *array.shape[1:]))
        elif name in batched:
            changed[name] = _with_batch(inputs, batched, name, ranks[whole[0]])
    return call(inputs | changed)


def _linear(call: Call, size: int, inputs: Named, batched: Collection[str]) -> list[Array] | None:
    # A weight that is a vector takes an axis from the result.
    if any(rank < 2 for rank in _ranks(inputs, batched, ("weight", "w1", "w2")).values()):
        return None
    return _leading(("x",), ("residual", "scale"), call, size, inputs, batched)


def _attention(call: Call, size: int, inputs: Named, batched: Collection[str]) -> list[Array] | None:
    ranks = set(_ranks(inputs, batched, "qkv").values())
    if len(ranks) > 1 or min(ranks) < 3:
        return None
    return _leading(("q", "k", "v"), ("attn_mask",), call, size, inputs, batched)


def _rope(call: Call, size: int, inputs: Named, batched: Collection[str]) -> list[Array] | None:
    # The two tables must have one shape.
    if ("cos" in batched) != ("sin" in batched):
        name = "sin" if "cos" in batched else "cos"
        inputs, batched = (
            inputs | {name: jnp.broadcast_to(inputs[name], (size, *inputs[name].shape))},
            {*batched, name},
        )
    return _leading(("x",), ("cos", "sin"), call, size, inputs, batched)


def _folded(
    rank: int | None, names: tuple[str, ...], call: Call, size: int, inputs: Named, batched: Collection[str]
) -> list[Array] | None:
    """For one axis of images or tokens, which the batch joins. The first input has `rank` axes."""
    ranks = _ranks(inputs, batched, names)
    if not _has_axis(inputs, batched, names) or rank not in (None, ranks[names[0]]):
        return None
    arrays = {name: _with_batch(inputs, batched, name, ranks[names[0]]) for name in ranks}
    count = arrays[names[0]].shape[1]
    folded = {
        name: jnp.broadcast_to(array, (size, count, *array.shape[2:])).reshape(size * count, *array.shape[2:])
        for name, array in arrays.items()
    }
    return [result.reshape(size, count, *result.shape[1:]) for result in call(inputs | folded)]


def _matmul(call: Call, size: int, inputs: Named, batched: Collection[str]) -> list[Array] | None:
    if any(isinstance(inputs[name], Quantized) for name in batched):
        return None
    ranks = _ranks(inputs, batched, ("a", "b", "c"))
    if ranks["a"] == 1 and ranks["b"] == 2 and "b" not in batched:
        return _leading(("a",), ("c",), call, size, inputs, batched)
    if ranks["a"] == 2 and ranks["b"] == 1 and set(batched) == {"b"} and "c" not in ranks:
        return [result.T for result in call(inputs | {"b": inputs["b"].T})]
    if min(ranks["a"], ranks["b"]) < 2 or set(batched) == {"c"}:
        return None
    rank = max(ranks["a"], ranks["b"])
    return call(inputs | {name: _with_batch(inputs, batched, name, rank) for name in batched})


_TOKENS = ("x", "expert_ids", "expert_weights", "logits", "residual")
_RULES: dict[str, Callable[..., list[Array] | None]] = {
    "linear": _linear,
    "mlp": _linear,
    "rms_norm_linear": _linear,
    "matmul": _matmul,
    "addmm": _matmul,
    "attention": _attention,
    "merge_attention": partial(_leading, ("a", "a_lse", "b", "b_lse"), ()),
    "layer_norm": partial(_leading, ("x",), ("weight", "bias")),
    "rms_norm": partial(_leading, ("x", "residual"), ("weight", "bias")),
    "rope": _rope,
    "conv2d": partial(_folded, 4, ("x", "residual")),
    "conv3d": partial(_folded, 5, ("x", "residual")),
    "group_norm": partial(_folded, None, ("x",)),
    "route": partial(_folded, 2, ("logits",)),
    "moe": partial(_folded, 2, _TOKENS),
    "routed_moe": partial(_folded, 2, _TOKENS),
}


def has_batch_axis(schema: Schema, attributes: Attributes) -> bool:
    """A call that quantises has none, since a scale for a whole array would depend on the other samples."""
    return schema.name in (*_RULES, "sum") and not schema.quantizes(attributes)


def in_one_call(
    call: Callable[[Inputs, Attributes], Any],
    schema: Schema,
    attributes: Attributes,
    size: int,
    inputs: Inputs,
    batched: Collection[str],
) -> list[Array] | None:
    """Each sample has passed the operation's checks by now."""
    if schema.name == "sum":
        (x,), (axes, dtype) = inputs, attributes
        assert x is not None
        assert isinstance(axes, tuple)
        if not axes:
            return [call((x.reshape(size, math.prod(x.shape[1:])),), ((1,), dtype))]
        return [call((x,), (tuple(axis if axis < 0 else axis + 1 for axis in axes), dtype))]

    def call_by_name(named: Named) -> list[Array]:
        results = call(tuple(named.values()), attributes)
        return results if type(results) is list else [results]

    named = {spec.name: array for spec, array in zip(schema.inputs, inputs, strict=True)}
    return _RULES[schema.name](call_by_name, size, named, batched)
