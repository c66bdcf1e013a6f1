"""Patterns that fold a neighbour into one of our operations."""

import operator
from typing import Any

import torch

import ridgeline
from ridgeline._backend.idioms import operands
from ridgeline._backend.lowering import channels_last
from ridgeline._backend.nodes import (
    REQUIRED,
    Node,
    arguments,
    calls,
    derive,
    discard,
    feeds_only,
    insert,
    is_last_axis,
    is_number,
    is_tensor,
    name_of,
    region_of,
    replace,
    same_sizes,
    value_of,
)
from ridgeline._backend.views import behind_views, can_undo, undone

GATES = {"silu": "swiglu", "gelu": "geglu"}


def activation_of(node: Node) -> tuple[str, Node] | None:
    """Our name for it, and its argument."""
    if given := arguments(node, "gelu", input=REQUIRED, approximate="none"):
        return "gelu" if given["approximate"] == "none" else "gelu_tanh", given["input"]
    given = arguments(node, "relu", "silu", input=REQUIRED, inplace=False)
    return None if given is None else (str(name_of(node)), given["input"])


def is_bare(node: Node, *functions: Any) -> bool:
    """A call of one of them, with no activation or residual yet."""
    return (
        calls(node, *functions) and node.kwargs["activation"] is None and node.kwargs.get("residual") is None
    )


def fuse_activation(node: Node) -> None:
    if (found := activation_of(node)) is None:
        return
    chain = behind_views(found[1], node)
    if chain and is_bare(chain[0], ridgeline.linear, ridgeline.conv2d, ridgeline.group_norm):
        chain[0].update_kwarg("activation", found[0])
        replace(node, chain[-1])


def _half_of(node: Node) -> tuple[Node, int] | None:
    """The call that cuts the last axis in two, and which half this is."""
    if name_of(node) != "getitem" or node.args[1] not in (0, 1):
        return None
    cut = node.args[0]
    given = arguments(cut, "chunk", "split", input=REQUIRED, sections=REQUIRED, dim=0)
    halves = value_of(cut)
    if given and is_last_axis(given["dim"], given["input"]) and len(halves) == 2 and len(cut.users) == 2:
        return (cut, node.args[1]) if same_sizes(halves[0].shape, halves[1].shape) else None
    return None


def fuse_gate(node: Node) -> None:
    """One half of a linear layer's result, times an activation of the other."""
    for up, activated in operands(node, "mul"):
        name, gate = activation_of(activated) or ("", None)
        gate_half, up_half = _half_of(gate), _half_of(up)
        if name not in GATES or not gate_half or up_half != (gate_half[0], 1 - gate_half[1]):
            continue
        cut, index = gate_half
        layer = cut.args[0]
        links = ((layer, cut), (gate, activated), (activated, node), (up, node))
        if (
            is_bare(layer, ridgeline.linear)
            and all(feeds_only(*link) for link in links)
            and region_of(cut) == region_of(node)
        ):
            settings = {**layer.kwargs, "activation": GATES[name], "gate_layout": ("first", "second")[index]}
            return replace(node, insert(node, ridgeline.linear, **settings, like=node))
    return None


def _has_type_of(term: Node, node: Node) -> bool:
    return is_tensor(term) and (value_of(term).dtype, value_of(term).device) == (
        value_of(node).dtype,
        value_of(node).device,
    )


def _as_rows(term: Node, before: Node) -> Node:
    """[N, C, 1, 1] as [N, C], which it was as a rule."""
    source = term
    while (
        name_of(source) in ("getitem", "unsqueeze")
        and is_tensor(source.args[0])
        and (
            name_of(source) == "unsqueeze"
            or (
                isinstance(source.args[1], tuple)
                and all(index in (None, slice(None), ...) for index in source.args[1])
            )
        )
    ):
        source = source.args[0]
    if same_sizes(value_of(source).shape, value_of(term).shape[:2]):
        return source
    return derive(before, torch.flatten, term, 1)


def fuse_image_bias(node: Node) -> None:
    """A term that is the same for all pixels, such as a time embedding, joins a convolution's bias."""
    for conv, term in operands(node, "add"):
        if not (is_bare(conv, ridgeline.conv2d) and feeds_only(conv, node) and _has_type_of(term, conv)):
            continue
        shape = value_of(conv).shape
        if not any(same_sizes(value_of(term).shape, (images, shape[1], 1, 1)) for images in (1, shape[0])):
            continue
        bias = _as_rows(term, node)
        if conv.kwargs["bias"] is not None:
            bias = derive(node, operator.add, bias, conv.kwargs["bias"])
        replace(node, insert(node, ridgeline.conv2d, **{**conv.kwargs, "bias": bias}, like=node))
        return fuse_residual(bias)
    return None


def fuse_residual(node: Node) -> None:
    """Into the later of two products, since it must wait for the other."""
    candidates = [(behind_views(own, node), term) for own, term in operands(node, "add") if own is not term]
    for chain, term in sorted(
        (pair for pair in candidates if pair[0]), key=lambda pair: pair[0][0], reverse=True
    ):
        product = chain[0]
        if not calls(product, ridgeline.linear, ridgeline.conv2d) or product.kwargs["residual"] is not None:
            continue
        shape = value_of(chain[-1]).shape
        fits = _has_type_of(term, product) and same_sizes(shape, value_of(node).shape)
        if not fits or not (len(chain) == 1 or (same_sizes(value_of(term).shape, shape) and can_undo(chain))):
            continue
        residual = undone(chain, term, node)
        for link in chain:
            node.prepend(link)
        product.update_kwarg("residual", residual)
        return replace(node, chain[-1])
    return None


def _doubles(given: dict[str, Any], node: Node) -> bool:
    """With other factors, PyTorch's arithmetic on positions is not always exact."""
    factor = given["scale_factor"]
    if factor is None:
        return same_sizes(value_of(node).shape[2:], [2 * size for size in value_of(given["input"]).shape[2:]])
    return all(
        is_number(each) and each == 2 for each in (factor if isinstance(factor, tuple | list) else [factor])
    )


def fuse_upsampling(node: Node) -> None:
    if not calls(node, ridgeline.conv2d) or "upsample" in node.kwargs:
        return
    images = node.kwargs["x"]
    upsampled = images.args[0]
    given = arguments(
        upsampled,
        "interpolate",
        input=REQUIRED,
        size=None,
        scale_factor=None,
        mode="nearest",
        align_corners=None,
        recompute_scale_factor=None,
        antialias=False,
    )
    if (
        given is None
        or given["mode"] not in ("nearest", "nearest-exact")
        or not feeds_only(upsampled, images)
    ):
        return
    small = given["input"]
    if _doubles(given, upsampled) and _has_type_of(small, upsampled):
        node.kwargs = {**node.kwargs, "x": insert(node, channels_last, small, like=small), "upsample": 2}
        discard(images)


def fuse_mlp(node: Node) -> None:
    """Two linear layers, with only an activation between them."""
    if not calls(node, ridgeline.linear) or node.kwargs["activation"] is not None:
        return
    first, second = node.kwargs["x"], node.kwargs
    if not calls(first, ridgeline.linear) or not feeds_only(first, node) or second["residual"] is first:
        return
    settings = dict(first.kwargs)
    if settings.pop("residual") is None:
        w1, b1 = settings.pop("weight"), settings.pop("bias")
        replace(
            node,
            insert(
                node,
                ridgeline.mlp,
                **settings,
                w1=w1,
                b1=b1,
                w2=second["weight"],
                b2=second["bias"],
                residual=second["residual"],
                like=node,
            ),
        )


EPILOGUES = (fuse_upsampling, fuse_activation, fuse_image_bias, fuse_residual)
