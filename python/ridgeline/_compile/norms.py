"""Patterns that turn norms into ours."""

import math
from typing import Any

import torch

from ridgeline._compile import kernels
from ridgeline._compile.constants import is_about, is_number, number_of
from ridgeline._compile.idioms import base_of_power, only_argument
from ridgeline._compile.layouts import channels_last
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    derive,
    dtype_of,
    first_result,
    insert,
    is_last_axis,
    is_static,
    is_tensor,
    operands,
    replace,
    same_sizes,
    shape_of,
    value_of,
)
from ridgeline._compile.norm_endings import Ending, last_ending
from ridgeline._compile.selection import is_fusible_work, leave, takes
from ridgeline._compile.views import base_of, before_upcast, behind_views, keeps_rows, readers_of, reshaped

_FEW_ROWS = 8
_USES_STATISTICS = "the graph uses its statistics"


def _has_fusible_neighbour(x: Node, result: Node) -> bool:
    return is_fusible_work(base_of(x)) or any(map(is_fusible_work, readers_of(result)))


def _lower(node: Node, result: Node, function: Any, beside_inductor: bool, **settings: Any) -> None:
    """`node` is the one that the report names, and `result` the one that our call replaces."""
    x = settings["x"]
    if not takes(node, function, settings, x, settings["weight"], settings["bias"], multiplies=False):
        return
    if beside_inductor and _has_fusible_neighbour(x, result):
        leave(node, "Inductor fuses it with the work beside it")
    else:
        replace(result, insert(result, function, **settings, like=result))


def lower_group_norm(node: Node) -> None:
    """Always takes it: our kernel beats Inductor's by more than fusing a neighbour would save."""
    if not (given := arguments(node, aten.native_group_norm)):
        return
    x, weight, bias, images, channels, _, groups, eps = given.values()
    if (result := first_result(node)) is None:
        leave(node, _USES_STATISTICS)
    elif dtype_of(result) != dtype_of(x):
        leave(node, "its result has another dtype than its input")
    elif same_sizes(shape_of(x)[:2], torch.fx.node.map_arg((images, channels), value_of)):
        _lower(node, result, kernels.group_norm, False, x=x, groups=groups, weight=weight, bias=bias, eps=eps)


def _lower_rows(node: Node, start: Ending, function: Any, beside_inductor: bool, x: Node, eps: Any) -> None:
    def suits(factor: Node) -> bool:
        """A factor as large as x is more likely a gate, which Inductor would compute on the way."""
        return same_sizes(shape_of(factor)[-1:], shape_of(x)[-1:]) and (
            value_of(factor).ndim == 1 or not same_sizes(shape_of(factor), shape_of(x))
        )

    x = before_upcast(x)
    ending = last_ending(start, x, suits)
    _lower(node, ending.result, function, beside_inductor, x=x, eps=eps, **ending.settings(x))


def _lower_fused_row_norm(node: Node, beside_inductor: bool) -> None:
    given = arguments(node, aten.native_layer_norm, aten._fused_rms_norm)
    if len(given["normalized_shape"]) != 1:
        leave(node, "ridgeline normalises only the last axis")
    elif given["eps"] is None and dtype_of(given["input"]) != torch.float32:
        leave(node, "it has no eps, and PyTorch's releases disagree on the default for 16-bit types")
    elif (result := first_result(node)) is None:
        leave(node, _USES_STATISTICS)
    else:
        function = kernels.layer_norm if calls(node, aten.native_layer_norm) else kernels.rms_norm
        start = Ending(result, given["weight"], given.get("bias"))
        _lower_rows(node, start, function, beside_inductor, given["input"], given["eps"])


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


def lower_row_norm(node: Node, beside_inductor: bool) -> None:
    if calls(node, aten.native_layer_norm, aten._fused_rms_norm):
        _lower_fused_row_norm(node, beside_inductor)
    elif found := _normalised_by_rms(node):
        x, epsilon, root = found
        root.meta["name"] = "rms_norm"
        _lower_rows(root, Ending(node), kernels.rms_norm, beside_inductor, x, number_of(epsilon))


def _normalised_channels(node: Node) -> tuple[Node, float] | None:
    """Matches PyTorch's `normalize` along axis 1 of images or videos, and returns x and its eps."""
    if not (quotient := arguments(node, aten.div.Tensor)) or value_of(node).ndim not in (4, 5):
        return None
    x, divisor = quotient["self"], quotient["other"]
    floored = arguments(only_argument(divisor, aten.expand) or divisor, aten.clamp_min)
    length = arguments(floored.get("self"), aten.linalg_vector_norm)
    if (
        not length
        or length["self"] is not x
        or not is_number(floored["min"])
        or not is_about(length["ord"], 2)
    ):
        return None
    fits = (
        list(length["dim"] or ()) in ([1], [1 - value_of(x).ndim])
        and length["keepdim"]
        and length["dtype"] is None
    )
    return (
        (x, number_of(floored["min"]))
        if fits and is_static(shape_of(x)[1:2]) and shape_of(x)[1] > 0
        else None
    )


def _times(weight: Any, offset: float, factor: float) -> Any:
    return (weight.float() + offset) * factor


def lower_channel_norm(node: Node) -> None:
    """Always takes it, since it lies between convolutions whose images are channels-last."""
    if (found := _normalised_channels(node)) is None or found[1] < 0:
        return
    x, channels = before_upcast(found[0]), int(shape_of(node)[1])
    by_channel = (channels, *[1] * (value_of(x).ndim - 2))
    ending = last_ending(
        Ending(node),
        x,
        lambda factor: any(same_sizes(shape_of(factor), shape) for shape in (by_channel, (1, *by_channel))),
        True,
    )
    result, settings = ending.result, ending.settings(x)
    # An RMS norm is `normalize` times the root of the number of channels.
    factor = (1 if ending.factor is None else number_of(ending.factor)) / math.sqrt(channels)
    for name in ("weight", "bias"):
        settings[name] = settings[name] and reshaped(result, settings[name], [channels])
    if not math.isclose(factor, 1):
        if settings["weight"] is None:
            settings["weight_offset"] = factor - 1
        else:
            settings["weight"] = derive(
                result, _times, settings["weight"], settings.pop("weight_offset"), factor
            )
    x = insert(result, channels_last, x, like=x)
    _lower(node, result, kernels.channel_norm, False, x=x, eps=found[1] ** 2 / channels, **settings)


def plain_rms_norm(node: Node) -> dict[str, Any]:
    """Returns an RMS norm's arguments, if it has a weight for each column and nothing else."""
    given = node.kwargs if calls(node, kernels.rms_norm) else {}
    if not given or given["weight"] is None or given["eps"] is None or value_of(given["weight"]).ndim != 1:
        return {}
    return dict(given) if given["bias"] is given["activation"] is given["dtype"] is None else {}


def fuse_norm_into_linear(node: Node) -> None:
    """Only a few rows and a constant weight take one launch."""
    if (
        not calls(node, kernels.linear)
        or not node.kwargs.get("constant")
        or node.kwargs.get("activation") == "add_relu"
        or "scale" in node.kwargs
    ):
        return
    rows, chain = shape_of(node)[:-1], behind_views(node.kwargs["x"], node)
    if (
        not is_static(rows)
        or math.prod(rows) > _FEW_ROWS
        or not chain
        or not (norm := plain_rms_norm(chain[0]))
        or not keeps_rows(chain)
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
