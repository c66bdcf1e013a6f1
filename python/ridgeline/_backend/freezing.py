"""Patterns that derive new weights from constant ones, and the graph that does that once."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

import ridgeline
from ridgeline._backend.fusion import GATES, activation_of, is_bare
from ridgeline._backend.idioms import operands
from ridgeline._backend.lowering import as_type
from ridgeline._backend.nodes import (
    REQUIRED,
    Node,
    arguments,
    calls,
    discard,
    feeds_only,
    insert,
    is_node,
    is_number,
    is_tensor,
    name_of,
    region_of,
    replace,
    same_sizes,
    value_of,
)

_FOLDED = (
    "t",
    "transpose",
    "permute",
    "reshape",
    "flatten",
    "getitem",
    "getattr",
    "numpy_T",
    "mT",
    "to",
    "float",
    "cat",
    "add",
    "mul",
)
_WEIGHTS = {
    ridgeline.linear: (("weight",), "linear"),
    ridgeline.mlp: (("w1", "w2"), "linear"),
    ridgeline.conv2d: (("weight",), "conv2d"),
}


def scaled_filters(weight: Any, variance: Any, gain: Any, epsilon: float) -> Any:
    return (weight * _norm_factors(variance, gain, epsilon)[:, None, None, None]).to(weight.dtype)


def shifted_bias(bias: Any, mean: Any, variance: Any, gain: Any, shift: Any, epsilon: float) -> Any:
    centred = (0 if bias is None else bias.float()) - mean.float()
    return centred * _norm_factors(variance, gain, epsilon) + (0 if shift is None else shift)


def _norm_factors(variance: Any, gain: Any, epsilon: float) -> Any:
    return (variance.float() + epsilon).rsqrt() * (1 if gain is None else gain)


def stacked_biases(weights: Sequence[Any], biases: Sequence[Any]) -> Any:
    return torch.cat(
        [
            weight.new_zeros(len(weight)) if bias is None else bias
            for weight, bias in zip(weights, biases, strict=True)
        ]
    )


def is_constant(argument: Any) -> bool:
    if not is_node(argument):
        return True
    if argument.op == "placeholder":
        return bool(argument.meta.get("frozen"))
    folds = name_of(argument) in _FOLDED or calls(
        argument, as_type, scaled_filters, shifted_bias, stacked_biases, ridgeline.prepare
    )
    return folds and all(map(is_constant, argument.all_input_nodes))


def _has_constant_weights(layer: Node) -> bool:
    return is_constant(layer.kwargs["weight"]) and is_constant(layer.kwargs["bias"])


def fold_batch_norm(node: Node) -> None:
    given = arguments(
        node,
        "batch_norm",
        input=REQUIRED,
        running_mean=REQUIRED,
        running_var=REQUIRED,
        weight=None,
        bias=None,
        training=False,
        momentum=0.1,
        eps=1e-5,
    )
    if given is None or given["training"] is not False or not is_number(given["eps"]):
        return
    conv, mean, variance, gain, shift = list(given.values())[:5]
    if not (is_bare(conv, ridgeline.conv2d) and feeds_only(conv, node) and _has_constant_weights(conv)):
        return
    if all(map(is_constant, (mean, variance, gain, shift))) and value_of(conv).dtype == value_of(node).dtype:
        weight = conv.kwargs["weight"]
        bias = insert(
            node,
            shifted_bias,
            conv.kwargs["bias"],
            mean,
            variance,
            gain,
            shift,
            given["eps"],
            like=value_of(mean).float(),
        )
        weight = insert(node, scaled_filters, weight, variance, gain, given["eps"], like=weight)
        replace(
            node, insert(node, ridgeline.conv2d, **{**conv.kwargs, "weight": weight, "bias": bias}, like=node)
        )


def _stacked(layers: Sequence[Node], before: Node) -> dict[str, Node]:
    """The arguments of one layer that has the rows of all. `extract_constants` takes them out later."""
    weights, biases = ([layer.kwargs[name] for layer in layers] for name in ("weight", "bias"))
    return {
        "x": layers[0].kwargs["x"],
        "weight": insert(before, torch.cat, weights),
        "bias": insert(before, stacked_biases, weights, biases) if any(map(is_node, biases)) else None,
        "residual": None,
    }


def merge_gate(node: Node) -> None:
    """activation(linear(x)) * linear(x)"""
    for up, activated in operands(node, "mul"):
        if (found := activation_of(activated)) is None:
            continue
        name, gate = found
        if name not in GATES or not all(
            is_bare(layer, ridgeline.linear) and _has_constant_weights(layer) for layer in (gate, up)
        ):
            continue
        alike = gate.kwargs["x"] is up.kwargs["x"] and same_sizes(value_of(gate).shape, value_of(up).shape)
        if alike and all(feeds_only(*link) for link in ((gate, activated), (activated, node), (up, node))):
            return replace(
                node,
                insert(
                    node, ridgeline.linear, **_stacked((gate, up), node), activation=GATES[name], like=node
                ),
            )
    return None


def fold_constant_residual(node: Node) -> None:
    """One that is a row joins the bias."""
    if (
        not calls(node, ridgeline.linear)
        or node.kwargs["activation"] is not None
        or not _has_constant_weights(node)
    ):
        return
    row, bias = node.kwargs["residual"], node.kwargs["bias"]
    if row is not None and is_constant(row) and same_sizes(value_of(row).shape, value_of(node).shape[-1:]):
        total = row if bias is None else insert(node, operator.add, bias, row, like=row)
        node.kwargs = {**node.kwargs, "bias": total, "residual": None}


def merge_siblings(node: Node) -> None:
    """Linear layers of one input, such as those of the queries, keys and values."""

    def can_merge(layer: Node) -> bool:
        if not is_bare(layer, ridgeline.linear) or not _has_constant_weights(layer) or not is_tensor(layer):
            return False
        columns = value_of(layer).shape[-1]
        # Otherwise the next one's part of the result would start at an awkward address.
        return type(columns) is int and columns % 8 == 0 and region_of(layer) == region_of(node)

    if not can_merge(node):
        return
    x = node.kwargs["x"]
    layers = sorted(user for user in x.users if can_merge(user) and user.kwargs["x"] is x)
    if len(layers) < 2:
        return
    merged = insert(layers[0], ridgeline.linear, **_stacked(layers, layers[0]), activation=None)
    start = 0
    for layer in layers:
        columns = value_of(layer).shape[-1]
        replace(layer, insert(layer, torch.narrow, merged, -1, start, columns, like=layer))
        start += columns


def prepare_weights(node: Node) -> None:
    names, operation = _WEIGHTS.get(node.target, ((), "")) if node.op == "call_function" else ((), "")
    for name in names:
        if is_constant(weight := node.kwargs[name]):
            node.update_kwarg(name, insert(node, ridgeline.prepare, weight, operation))


def extract_constants(module: Any) -> Any:
    """A module from the same inputs to the derived constants, which this one then takes after its inputs."""
    graph, deriving = module.graph, torch.fx.Graph()
    inputs = list(graph.find_nodes(op="placeholder"))
    copies = {node: deriving.placeholder(node.name) for node in inputs}

    def copy_of(node: Node) -> Node:
        if node not in copies:
            copies[node] = deriving.node_copy(node, copy_of)
        return copies[node]

    prepared = [
        node
        for node in graph.nodes
        if calls(node, ridgeline.prepare, shifted_bias, stacked_biases) and is_constant(node)
    ]
    deriving.output(tuple(map(copy_of, prepared)))
    for index, node in enumerate(prepared):
        with graph.inserting_after(inputs[-1]):
            inputs.append(graph.placeholder(f"ridgeline_constant_{index}"))
        node.replace_all_uses_with(inputs[-1])
    for node in prepared:
        discard(node)
    return torch.fx.GraphModule(module, deriving)
