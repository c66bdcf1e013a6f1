"""Patterns that turn norms into ours."""

import math
from typing import Any

import torch

from ridgeline._compile import kernels
from ridgeline._compile.constants import is_number, number_of
from ridgeline._compile.idioms import base_of_power, only_argument
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    dtype_of,
    first_result,
    insert,
    is_last_axis,
    is_static,
    is_tensor,
    only_user,
    operands,
    replace,
    same_sizes,
    shape_of,
)
from ridgeline._compile.selection import is_fusible, leave, takes
from ridgeline._compile.views import base_of, before_upcast, behind_views, is_cast, keeps_rows, readers_of

_FEW_ROWS = 8


def _has_fusible_neighbour(x: Node, result: Node) -> bool:
    return is_fusible(base_of(x)) or any(map(is_fusible, readers_of(result)))


def _lower(node: Node, result: Node | None, function: Any, beside_inductor: bool, **settings: Any) -> None:
    """`node` is the one that the report names, and `result` the one that our call replaces."""
    x = settings["x"]
    if result is None:
        leave(node, "the graph uses its statistics")
    elif not takes(node, function, settings, x, settings["weight"], settings.get("bias"), multiplies=False):
        return
    elif dtype_of(result) != dtype_of(x):
        leave(node, "its result has another dtype than its input")
    elif beside_inductor and _has_fusible_neighbour(x, result):
        leave(node, "Inductor fuses it with the work beside it")
    else:
        replace(result, insert(result, function, **settings, like=result))


def lower_group_norm(node: Node) -> None:
    """Always takes it: our kernel beats Inductor's by more than fusing a neighbour would save."""
    if not (given := arguments(node, aten.native_group_norm)):
        return
    x, weight, bias, images, channels, _, groups, eps = given.values()
    if same_sizes(shape_of(x)[:2], torch.fx.node.map_arg((images, channels), lambda size: size.meta["val"])):
        _lower(
            node,
            first_result(node),
            kernels.group_norm,
            False,
            x=x,
            groups=groups,
            weight=weight,
            bias=bias,
            eps=eps,
        )


def _lower_fused_row_norm(node: Node, beside_inductor: bool) -> None:
    given = arguments(node, aten.native_layer_norm, aten._fused_rms_norm)
    x, shape = given.pop("input"), given.pop("normalized_shape")
    if len(shape) != 1:
        leave(node, "ridgeline normalises only the last axis")
    elif given["eps"] is None and dtype_of(x) != torch.float32:
        leave(node, "it has no eps, and PyTorch's releases disagree on the default for 16-bit types")
    else:
        function = kernels.layer_norm if calls(node, aten.native_layer_norm) else kernels.rms_norm
        _lower(node, first_result(node), function, beside_inductor, x=x, **given)


def _normalised_by_rms(node: Node) -> tuple[Node, Any, Node] | None:
    """Matches `x * rsqrt(mean(x ** 2) + epsilon)`, and returns x, epsilon and the rsqrt node."""
    for x, root in operands(node, aten.mul):
        for average, epsilon in operands(only_argument(root, aten.rsqrt), aten.add):
            mean = arguments(average, aten.mean.dim)
            if not (
                mean and is_tensor(x) and is_number(epsilon) and mean["keepdim"] and mean["dtype"] is None
            ):
                continue
            squared, axes = base_of_power(mean["self"], 2), list(mean["dim"] or ())
            if len(axes) == 1 and is_last_axis(axes[0], x) and before_upcast(squared) is before_upcast(x):
                return x, epsilon, root
    return None


def _endings(normalised: Node, x: Node) -> list[tuple[Node, Node | None]]:
    """Lists each node at which our norm could end, with the norm's weight at that point.

    They follow `normalised` through casts and at most one multiplication.
    """
    endings: list[tuple[Node, Node | None]] = [(normalised, None)]
    while (user := only_user(endings[-1][0])) is not None:
        last, weight = endings[-1]
        factor = next(
            (other for own, other in operands(user, aten.mul) if own is last and other is not last), None
        )
        if weight is None and is_tensor(factor) and same_sizes(shape_of(factor), shape_of(x)[-1:]):
            weight = factor
        elif not is_cast(user):
            break
        # A cast to any other type would round more than our kernel does.
        if dtype_of(user) not in (dtype_of(x), torch.float32):
            break
        endings.append((user, weight))
    return endings


def _weight_and_offset(weight: Node | None) -> dict[str, Any]:
    """Matches Gemma's `1 + weight`, if that sum is in float32."""
    for own, offset in operands(weight, aten.add):
        if is_tensor(own) and is_number(offset) and dtype_of(own) == torch.float32:
            return {"weight": before_upcast(own), "weight_offset": number_of(offset)}
    return {"weight": before_upcast(weight)}


def lower_row_norm(node: Node, beside_inductor: bool) -> None:
    if calls(node, aten.native_layer_norm, aten._fused_rms_norm):
        return _lower_fused_row_norm(node, beside_inductor)
    if (found := _normalised_by_rms(node)) is None:
        return None
    wide, epsilon, root = found
    root.meta["name"] = "rms_norm"
    for x in (before_upcast(wide), wide):
        endings = [ending for ending in _endings(node, x) if dtype_of(ending[0]) == dtype_of(x)]
        if endings:
            result, weight = endings[-1]
            return _lower(
                root,
                result,
                kernels.rms_norm,
                beside_inductor,
                x=x,
                eps=number_of(epsilon),
                **_weight_and_offset(weight),
            )
    leave(root, "its result has another dtype than its input")
    return None


def fuse_norm_into_linear(node: Node) -> None:
    """Only a few rows and a constant weight take one launch."""
    if (
        not calls(node, kernels.linear)
        or not node.kwargs.get("constant")
        or node.kwargs.get("activation") == "add_relu"
    ):
        return
    rows, chain = shape_of(node)[:-1], behind_views(node.kwargs["x"], node)
    if (
        not is_static(rows)
        or math.prod(rows) > _FEW_ROWS
        or not chain
        or not calls(chain[0], kernels.rms_norm)
        or not keeps_rows(chain)
    ):
        return
    norm = chain[0].kwargs
    if (
        norm["weight"] is None
        or norm["eps"] is None
        or sum(given is chain[-1] for given in node.kwargs.values()) > 1
    ):
        return
    node.target = kernels.rms_norm_linear
    node.kwargs = {
        **node.kwargs,
        "norm_weight": norm["weight"],
        "eps": norm["eps"],
        "weight_offset": norm.get("weight_offset", 0.0),
    }
    replace(chain[0], norm["x"])
