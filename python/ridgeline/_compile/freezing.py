"""Patterns that derive new weights from frozen ones. `derived.py` computes those once."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

import ridgeline
from ridgeline._compile import kernels
from ridgeline._compile.fusion import GATES, activation_of, is_bare
from ridgeline._compile.layouts import is_observed
from ridgeline._compile.nodes import (
    Node,
    aten,
    calls,
    derive,
    has_effects,
    insert,
    is_aten,
    is_node,
    is_static,
    is_used_only_by,
    operands,
    replace,
    same_sizes,
    shape_of,
    value_of,
)
from ridgeline._compile.views import behind_views, keeps_rows, reshaped

_WEIGHTS = {
    kernels.linear: (("weight",), "linear"),
    kernels.grouped_linear: (("weight",), "grouped_linear"),
    kernels.moe: (("w_gate_up", "w_down"), "moe"),
    kernels.conv2d: (("weight",), "conv2d"),
    kernels.conv3d: (("weight",), "conv3d"),
}


def is_constant(argument: Any) -> bool:
    """Whether the argument depends only on frozen weights."""
    if not is_node(argument):
        return True
    if "frozen" not in argument.meta:
        # A node that is not ATen's may be one of the functions that patterns insert.
        is_known = is_aten(argument) or getattr(argument.target, "__module__", "").startswith(
            "ridgeline._compile"
        )
        argument.meta["frozen"] = (
            argument.op == "call_function"
            and (is_known or calls(argument, operator.getitem))
            and not (has_effects(argument) or kernels.is_kernel(argument))
            and bool(argument.all_input_nodes)
            and all(source.meta.get("frozen") or is_constant(source) for source in argument.all_input_nodes)
        )
    return bool(argument.meta["frozen"])


def mark_frozen(graph: Any, inputs: Sequence[Node]) -> None:
    for node in inputs:
        node.meta["frozen"] = True
    # Visiting the nodes in graph order keeps `is_constant` from recursing beyond a node's own operands.
    for node in graph.nodes:
        is_constant(node)


def _has_constant_weights(layer: Node) -> bool:
    return is_constant(layer.kwargs["weight"]) and is_constant(layer.kwargs["bias"])


def _are_alike(first: Node, second: Node) -> bool:
    """Whether two layers share their input, and have weights that can be stacked.

    An input of the graph that stands for a quantised weight has a `format`.
    """
    formats = [layer.kwargs["weight"].meta.get("format") for layer in (first, second)]
    return first.kwargs["x"] is second.kwargs["x"] and formats[0] == formats[1]


def stacked_biases(weights: Sequence[Any], biases: Sequence[Any]) -> Any:
    return torch.cat(
        [
            weight.new_zeros(len(weight)) if bias is None else bias
            for weight, bias in zip(weights, biases, strict=True)
        ]
    )


def _stacked(layers: Sequence[Node], before: Node) -> dict[str, Node]:
    """Returns the arguments of one linear layer whose weight is all the layers' weights stacked by rows."""
    weights, biases = ([layer.kwargs[name] for layer in layers] for name in ("weight", "bias"))
    # A later layer's weight may be computed after the first layer, so move those nodes up.
    for source in sorted(_ancestors([*weights, *filter(is_node, biases)], before)):
        before.prepend(source)
    return {
        "x": layers[0].kwargs["x"],
        "weight": derive(before, aten.cat.default, weights),
        "bias": derive(before, stacked_biases, weights, biases) if any(map(is_node, biases)) else None,
    }


def _ancestors(nodes: Sequence[Node], after: Node) -> set[Node]:
    later = [node for node in nodes if node > after]
    return set(later).union(*(_ancestors(node.all_input_nodes, after) for node in later))


def merge_gate(node: Node) -> None:
    """Merges `activation(linear(x)) * linear(x)` into one linear layer with a gated activation."""
    for other, activated in operands(node, aten.mul):
        if (name := activation_of(activated)) not in GATES or not is_used_only_by(activated, node):
            continue
        chains = behind_views(activated.args[0], activated), behind_views(other, node)
        if not all(
            chain
            and is_bare(chain[0], kernels.linear)
            and _has_constant_weights(chain[0])
            and keeps_rows(chain)
            and same_sizes(shape_of(chain[-1]), shape_of(node))
            for chain in chains
        ):
            continue
        gate, up = (chain[0] for chain in chains)
        if _are_alike(gate, up):
            gated = insert(
                node, kernels.linear, **_stacked((gate, up), node), activation=GATES[name], like=gate
            )
            return replace(node, reshaped(node, gated, shape_of(node)))
    return None


def fold_constant_residual(node: Node) -> None:
    """Adds a constant residual of shape [N] to the bias."""
    if (
        not calls(node, kernels.linear)
        or node.kwargs.get("activation")
        or "scale" in node.kwargs
        or not _has_constant_weights(node)
    ):
        return
    row, bias = node.kwargs.get("residual"), node.kwargs["bias"]
    if row is not None and is_constant(row) and same_sizes(shape_of(row), shape_of(node)[-1:]):
        total = row if bias is None else derive(node, aten.add.Tensor, bias, row)
        node.kwargs = {**node.kwargs, "bias": total, "residual": None}


def merge_siblings(node: Node) -> None:
    """Merges linear layers with the same input, such as the Q, K and V projections."""

    def can_merge(layer: Node) -> bool:
        if not is_bare(layer, kernels.linear) or not _has_constant_weights(layer) or is_observed(layer):
            return False
        # Otherwise the next layer's slice of the result might not be 16-byte aligned.
        return is_static(shape_of(layer)[-1:]) and bool(shape_of(layer)[-1] % 8 == 0)

    if not can_merge(node):
        return
    layers = sorted(user for user in node.kwargs["x"].users if can_merge(user) and _are_alike(user, node))
    if len(layers) < 2:
        return
    merged = derive(layers[0], kernels.linear, **_stacked(layers, layers[0]))
    start = 0
    for layer in layers:
        end = start + int(shape_of(layer)[-1])
        replace(layer, insert(layer, aten.slice.Tensor, merged, -1, start, end, like=layer))
        start = end


def prepared_parts(weight: Any, operation: str) -> list[Any]:
    prepared = ridgeline.prepare(weight, operation)
    return [part for part in (prepared._weight, prepared._transformed) if part is not None]


def prepare_weights(node: Node) -> None:
    names, operation = _WEIGHTS.get(node.target, ((), ""))
    if not names or not all(is_constant(node.kwargs[name]) for name in names):
        return
    node.update_kwarg("constant", True)
    for name in names:
        parts = derive(node, prepared_parts, node.kwargs[name], operation)
        for index, parameter in enumerate((name, "transformed")[: len(value_of(parts))]):
            node.update_kwarg(parameter, derive(node, operator.getitem, parts, index))
