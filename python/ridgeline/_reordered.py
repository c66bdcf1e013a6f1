"""Weights in GPTQ's activation order, whose scale groups are scattered along K.

Their columns are stored sorted by group, so that every kernel can take them, and x's columns are gathered to
match. Pickles name this module, so it keeps its place.
"""

from collections.abc import Callable
from typing import Any

from ridgeline._frameworks.pytrees import Node, register_pending, register_pytree
from ridgeline._ops.schema import INDEX_OF, SCHEMAS, Array, Attributes, Inputs
from ridgeline._prepared import Prepared, standing_for, unprepared
from ridgeline._quantized import FOUR_BIT, Quantized, from_parts


class Reordered(Quantized):
    """The extension does not know this class, so a call with one always comes to `call_reordered`."""

    _order: Array

    @property
    def column_order(self) -> Array:
        return self._order

    @property
    def mT(self) -> Quantized:  # noqa: N802 - as in every array library.
        raise ValueError("Quantized: a weight in activation order cannot be transposed; pass it to linear")

    T = mT


def _from_leaves(scheme: Any, leaves: Any) -> Quantized:
    reordered = object.__new__(Reordered)
    reordered._parts, reordered._order = (*leaves[1:], *scheme), leaves[0]
    register_pending()
    return reordered


def with_column_order(weight: Quantized, order: Array | None) -> Quantized:
    return weight if order is None else _from_leaves(weight._parts[3:], (order, *weight._parts[:3]))


def _as_stored(weight: Any) -> Any:
    stored = from_parts(unprepared(weight)._parts)
    return standing_for(stored) if isinstance(weight, Prepared) else stored


def _gathered(function: str, x: Any, order: Array) -> Any:
    if (
        isinstance(x, Reordered | Prepared)
        or not hasattr(x, "shape")
        or tuple(x.shape[-1:]) != tuple(order.shape)
    ):
        raise ValueError(f"{function}: x must be an array of shape [..., {order.shape[0]}], like the weight")
    if not isinstance(x, Quantized):
        return x[..., order]
    if x.block[1] != -1 or x.format in FOUR_BIT:
        raise ValueError(f"{function}: for a weight in activation order, a quantised x needs one scale a row")
    return from_parts((x.data[..., order], *x._parts[1:]))


def call_reordered(
    call: Callable[..., Array], operation: int, inputs: Inputs, out: Array | None, attributes: Attributes
) -> Array:
    name = SCHEMAS[operation].name
    first: Any = inputs[0]
    if name == "dequantize":
        stored = call(operation, (_as_stored(first),), out, attributes)
        values = stored[..., first.column_order.argsort()]
        if out is None:
            return values
        out[...] = values
        return out
    if name == "mlp":
        linear, rest = INDEX_OF["linear"], ("auto", "none", "none", False)
        hidden = call(linear, (*inputs[:3], None, None), None, (*attributes, *rest))
        return call(linear, (hidden, *inputs[3:], None), out, ("none", *attributes[1:], *rest))
    if name not in ("linear", "grouped_linear") or not isinstance(unprepared(inputs[1]), Reordered):
        raise TypeError(
            f"{name}: only the weights of linear, mlp and grouped_linear may be in activation order"
        )
    x = _gathered(name, first, unprepared(inputs[1]).column_order)
    return call(operation, (x, _as_stored(inputs[1]), *inputs[2:]), out, attributes)


register_pytree(
    Node(
        Reordered,
        ("column_order", "data", "scales", "zeros"),
        lambda q: ((q._order, *q._parts[:3]), q._parts[3:]),
        _from_leaves,
    )
)
