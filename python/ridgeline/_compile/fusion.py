"""Patterns that fold a neighbour into the epilogue of one of our kernels."""

import math
import operator
from typing import Any

import torch

from ridgeline._compile import kernels
from ridgeline._compile.idioms import base_of_power
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    derive,
    dtype_of,
    hint,
    insert,
    is_last_axis,
    is_tensor,
    is_used_only_by,
    operands,
    replace,
    same_sizes,
    shape_of,
    value_of,
)
from ridgeline._compile.selection import is_fusible_work
from ridgeline._compile.views import before_reshapes, behind_views, keeps_rows, readers_of, reshaped, undone

GATES = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}

# With fewer multiply-adds than this, composing two weights would take longer than it saves.
_LEAST_MULTIPLY_ADDS_TO_COMPOSE = 1 << 33
_LAYERS = (kernels.linear, kernels.scaled_linear, kernels.grouped_linear)
_WITH_RESIDUAL = (kernels.linear, kernels.scaled_linear, kernels.conv2d, kernels.conv3d)


def activation_of(node: Node) -> str | None:
    """Returns ridgeline's name for the activation that the node computes, if it is one."""
    if given := arguments(node, aten.gelu):
        return "gelu" if given["approximate"] == "none" else "gelu_tanh"
    return node.target.overloadpacket.__name__ if calls(node, aten.relu, aten.silu) else None


def is_bare(node: Node, *functions: Any) -> bool:
    """Whether the node calls one of the functions, with no activation, scale or residual yet."""
    return calls(node, *functions) and all(
        node.kwargs.get(name) is None for name in ("activation", "scale", "residual")
    )


def fuse_activation(node: Node, beside_inductor: bool) -> None:
    if (name := activation_of(node)) is None or not (chain := behind_views(node.args[0], node)):
        return
    # Leave the activation if Inductor would fuse it into its readers' kernel at no cost.
    if beside_inductor and all(
        is_fusible_work(reader) and not calls(reader, aten.add) and base_of_power(reader, 2) is None
        for reader in readers_of(node)
    ):
        return
    layer = chain[0]
    if is_bare(layer, *_LAYERS, kernels.conv2d, kernels.conv3d, kernels.group_norm):
        layer.update_kwarg("activation", name)
    elif (
        name == "relu"
        and calls(layer, *_WITH_RESIDUAL)
        and layer.kwargs.get("activation") is layer.kwargs.get("scale") is None
    ):
        layer.update_kwarg("activation", "add_relu")
    else:
        return
    replace(node, chain[-1])


def fuse_square(node: Node) -> None:
    """Turns a linear layer's ReLU into a squared ReLU."""
    chain = behind_views(base_of_power(node, 2), node)
    if (
        chain
        and calls(chain[0], *_LAYERS)
        and chain[0].kwargs.get("activation") == "relu"
        and chain[0].kwargs.get("residual") is None
    ):
        chain[0].update_kwarg("activation", "squared_relu")
        replace(node, chain[-1])


def _half_of(node: Node) -> tuple[Node, int] | None:
    """If the node is one half of another node's last axis, returns that node and which half it is."""
    if calls(node, operator.getitem) and calls(cut := node.args[0], aten.split, aten.split_with_sizes):
        given = arguments(cut, cut.target)
        index = node.args[1] if len(value_of(cut)) == len(cut.users) == 2 else None
    elif (given := arguments(node, aten.slice)) and given["step"] == 1:
        start = value_of(given["start"]) or 0
        index = next((half for half in (0, 1) if same_sizes([start], [half * shape_of(node)[-1]])), None)
    else:
        return None
    whole = given["self"]
    halves = is_last_axis(given["dim"], whole) and same_sizes([2 * shape_of(node)[-1]], shape_of(whole)[-1:])
    return (whole, index) if halves and index in (0, 1) else None


def fuse_gate(node: Node) -> None:
    """Fuses one half of a linear layer's result times an activation of the other, as a gated activation."""
    for up, activated in operands(node, aten.mul):
        name = activation_of(activated)
        if name not in GATES or (gate_half := _half_of(activated.args[0])) is None:
            continue
        whole, index = gate_half
        if _half_of(up) != (whole, 1 - index) or set(readers_of(whole)) != {activated, node}:
            continue
        chain = behind_views(whole)
        if chain and is_bare(chain[0], *_LAYERS) and keeps_rows(chain) and is_used_only_by(activated, node):
            like = value_of(node).new_empty((*shape_of(chain[0])[:-1], shape_of(node)[-1]))
            settings = {
                **chain[0].kwargs,
                "activation": GATES[name],
                "gate_layout": ("first", "second")[index],
            }
            return replace(
                node, reshaped(node, insert(node, chain[0].target, **settings, like=like), shape_of(node))
            )
    return None


def _terms(node: Node) -> list[tuple[list[Node], Node]]:
    """For an addition, returns each operand's chain of views that nothing else reads, with the other operand.

    The chain whose source comes later in the graph is first.
    """
    found = [
        (chain, term)
        for own, term in operands(node, aten.add)
        if own is not term and is_tensor(term) and (chain := behind_views(own, node))
        if all(
            (each.dtype, each.device) == (value_of(node).dtype, value_of(node).device)
            for each in map(value_of, (own, term))
        )
        if same_sizes(shape_of(own), shape_of(node))
    ]
    return sorted(found, key=lambda pair: pair[0][0], reverse=True)


def _move_to(node: Node, chain: list[Node], **settings: Node) -> None:
    """Moves the kernel down to the node's place, where all its new arguments exist, and replaces the node."""
    for link in chain:
        node.prepend(link)
    chain[0].kwargs = {**chain[0].kwargs, **settings}
    replace(node, chain[-1])


def fuse_bias(node: Node) -> None:
    """Fuses a bias that PyTorch adds separately, as it does when it cannot flatten a linear layer's input."""
    for chain, term in _terms(node):
        unbiased = is_bare(chain[0], kernels.linear) and chain[0].kwargs["bias"] is None
        if unbiased and keeps_rows(chain) and same_sizes(shape_of(term), shape_of(node)[-1:]):
            return _move_to(node, chain, bias=term)
    return None


def fuse_image_bias(node: Node) -> None:
    """Adds a term that is the same for all pixels, such as a time embedding, to a convolution's bias."""
    for chain, term in _terms(node):
        if len(chain) > 1 or not is_bare(conv := chain[0], kernels.conv2d):
            continue
        images, filters = shape_of(conv)[:2]
        if not any(same_sizes(shape_of(term), (count, filters, 1, 1)) for count in (1, images)):
            continue
        bias = reshaped(node, before_reshapes(term), shape_of(term)[:2])
        if conv.kwargs["bias"] is not None:
            bias = derive(node, aten.add.Tensor, bias, conv.kwargs["bias"])
        _move_to(node, chain, bias=bias)
        return fuse_residual(bias)
    return None


def fuse_residual(node: Node) -> None:
    """Fuses an addition as a residual. If both terms come from kernels, the later kernel takes it."""
    for chain, term in _terms(node):
        if not calls(chain[0], *_WITH_RESIDUAL, kernels.moe) or chain[0].kwargs.get("residual") is not None:
            continue
        is_row = keeps_rows(chain) and same_sizes(shape_of(term), shape_of(node)[-1:])
        if len(chain) == 1 or is_row:
            return _move_to(node, chain, residual=term)
        if same_sizes(shape_of(term), shape_of(node)):
            return _move_to(node, chain, residual=undone(chain, term, node))
    return None


def compose_layers(node: Node) -> None:
    """Composes two linear layers with nothing between them into one, whose weight is `w2 @ w1`.

    That weight is rounded instead of the hidden layer. It could underflow in float16, which is left alone.
    """
    chain = behind_views(node.kwargs["x"], node) if calls(node, kernels.linear) else []
    if (
        not chain
        or not is_bare(chain[0], kernels.linear)
        or not keeps_rows(chain)
        or dtype_of(node) == torch.float16
    ):
        return
    first, second = chain[0].kwargs, node.kwargs
    (hidden, k), n = map(hint, shape_of(first["weight"])), hint(shape_of(second["weight"])[0])
    rows = math.prod(map(hint, shape_of(node)[:-1]))
    apart, composed = rows * hidden * (k + n), k * n * (rows + hidden)
    if (
        apart < max(_LEAST_MULTIPLY_ADDS_TO_COMPOSE, 2 * composed)
        or sum(given is chain[-1] for given in second.values()) > 1
    ):
        return
    bias = second["bias"]
    if first["bias"] is not None:
        bias = derive(node, kernels.linear, x=first["bias"], weight=second["weight"], bias=bias)
    x = reshaped(node, first["x"], (*shape_of(node)[:-1], shape_of(first["x"])[-1]))
    weight = derive(node, kernels.matmul, a=second["weight"], b=first["weight"])
    replace(
        node, insert(node, kernels.linear, **{**second, "x": x, "weight": weight, "bias": bias}, like=node)
    )


def fuse_mlp(node: Node) -> None:
    """Fuses two linear layers that have only an activation between them."""
    if not calls(node, kernels.linear) or node.kwargs.get("activation") is not None or "scale" in node.kwargs:
        return
    chain, second = behind_views(node.kwargs["x"], node), node.kwargs
    if not chain or not calls(chain[0], kernels.linear) or not keeps_rows(chain):
        return
    first = dict(chain[0].kwargs)
    if first.pop("constant", False) != second.get("constant", False):
        return
    if (
        first.pop("residual", None) is not None
        or "scale" in first
        or sum(given is chain[-1] for given in second.values()) > 1
    ):
        return
    x = first.pop("x")
    settings = {
        **{
            "x": reshaped(node, x, (*shape_of(node)[:-1], shape_of(x)[-1])),
            "residual": second.get("residual"),
            "constant": second.get("constant", False),
        },
        **{"w1": first.pop("weight"), "b1": first.pop("bias"), "w2": second["weight"], "b2": second["bias"]},
    }
    replace(node, insert(node, kernels.mlp, **settings, **first, like=node))
