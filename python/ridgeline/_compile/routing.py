"""Patterns that recognise the router in front of a mixture of experts."""

import math
import operator
from typing import Any

from ridgeline._compile import kernels
from ridgeline._compile.constants import is_about, is_number, number_of, unscaled
from ridgeline._compile.idioms import only_argument
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    derive,
    discard,
    is_last_axis,
    is_static,
    is_tensor,
    operands,
    same_sizes,
    shape_of,
)
from ridgeline._compile.selection import takes
from ridgeline._compile.views import before_reshapes, before_upcast, is_cast

_FEW_SLOTS = 32

Settings = dict[str, Any]


def _before_casts(node: Node) -> Node:
    while is_cast(node) or calls(node, aten.alias, aten.detach):
        node = node.args[0]
    return node


def _top_k(node: Node, part: int) -> Settings:
    """Returns the arguments of the `topk` along the last axis whose values (0) or indices (1) the node is."""
    given = (
        arguments(node.args[0], aten.topk) if calls(node, operator.getitem) and node.args[1] == part else {}
    )
    return (
        given
        if given
        and given["largest"]
        and type(given["k"]) is int
        and is_last_axis(given["dim"], given["self"])
        else {}
    )


def _summed(node: Node, keeps_axis: bool) -> Node:
    given = arguments(node, aten.sum.dim_IntList)
    axes = list(given.get("dim") or ())
    return (
        given["self"]
        if len(axes) == 1 and is_last_axis(axes[0], given["self"]) and given["keepdim"] == keeps_axis
        else None
    )


def _scoring(scores: Node) -> Settings:
    if calls(scores, aten.sigmoid):
        return {"logits": before_upcast(scores.args[0]), "scoring": "sigmoid"}
    if calls(scores, aten._softmax) and is_last_axis(scores.args[1], scores):
        return {"logits": before_upcast(scores.args[0]), "scoring": "softmax"}
    return {}


def _without_factors(weights: Node) -> tuple[Node, Settings]:
    """Looks through a scale, and then through a division by the weights' sum."""
    settings: Settings = {"renormalize": False}
    if scaling := unscaled(weights := _before_casts(weights)):
        weights, settings["scale"] = _before_casts(scaling[0]), number_of(scaling[1]) ** scaling[2]
    if quotient := arguments(weights, aten.div.Tensor):
        divisor = quotient["other"]
        divisor = next((own for own, tiny in operands(divisor, aten.add) if is_about(tiny, 1e-20)), divisor)
        if _summed(divisor, True) is quotient["self"]:
            weights, settings["renormalize"] = quotient["self"], True
    return weights, settings


def _kept_groups(masked: Node) -> tuple[Node, Settings]:
    """Matches DeepSeek-V3's choice of groups. Returns the scores before it."""
    given = arguments(masked, aten.masked_fill.Scalar)
    kept = only_argument(only_argument(given.get("mask"), aten.bitwise_not), aten._to_copy)
    if kept is None or given["value"] != -math.inf:
        return masked, {}
    spread = before_reshapes(kept)
    marks = arguments(
        before_reshapes(spread.args[0]) if calls(spread, aten.expand) else spread, aten.scatter.value
    )
    if (
        not marks
        or not calls(marks["self"], aten.zeros_like)
        or not is_number(marks["value"])
        or not is_about(marks["value"], 1)
    ):
        return masked, {}
    best_groups = _top_k(marks["index"], 1)
    best_two = _top_k(_summed(best_groups.get("self"), False), 0)
    if (
        best_two.get("k") == 2
        and is_last_axis(marks["dim"], marks["self"])
        and before_reshapes(best_two["self"]) is before_reshapes(given["self"])
        and is_static(shape := shape_of(best_two["self"])[1:])
        and len(shape) == 2
        and calls(spread, aten.expand)
        and same_sizes((*shape_of(spread)[1:], *shape_of(spread.args[0])[1:]), (*shape, shape[0], 1))
    ):
        return given["self"], {"groups": int(shape[0]), "top_groups": best_groups["k"]}
    return masked, {}


def _rule(ids: Node, weights: Node, chosen: Settings) -> Settings:
    """Returns `route`'s other settings, or nothing. `chosen` has the arguments of the ids' `topk`."""
    weights, settings = _without_factors(weights)

    def is_chosen(values: Node) -> bool:
        return bool(_top_k(values, 0)) and values.args[0] is ids.args[0]

    if is_chosen(weights) and (scoring := _scoring(chosen["self"])):
        return settings | scoring
    # A softmax over the best logits is the renormalised softmax over all.
    if (scoring := _scoring(weights)) and scoring["scoring"] == "softmax" and is_chosen(scoring["logits"]):
        return settings | scoring | {"logits": before_upcast(chosen["self"]), "renormalize": True}
    gathered = arguments(weights, aten.gather)
    if (
        gathered
        and gathered["index"] is ids
        and is_last_axis(gathered["dim"], ids)
        and (scoring := _scoring(gathered["self"]))
    ):
        biased, groups = _kept_groups(chosen["self"])
        for scores, bias in operands(biased, aten.add):
            if (
                scores is gathered["self"]
                and is_tensor(bias)
                and same_sizes(shape_of(bias), shape_of(scores)[-1:])
            ):
                return settings | scoring | groups | {"bias": bias}
    return {}


def lower_router(node: Node) -> None:
    """Changes only what `moe` reads. Other readers keep PyTorch's dtypes and its order of equal scores."""
    if not calls(node, kernels.moe):
        return
    ids, weights = node.kwargs["ids"], node.kwargs["weights"]
    if not (chosen := _top_k(ids, 1)) or not (settings := _rule(ids, weights, chosen)):
        return
    settings["top_k"] = chosen["k"]
    if takes(node, kernels.route, settings, settings["logits"], multiplies=False):
        routed = derive(node, kernels.route, **settings)
        for index, name in enumerate(("ids", "weights")):
            node.update_kwarg(name, derive(node, operator.getitem, routed, index))
        discard(weights)
        discard(ids)


def fuse_router(node: Node) -> None:
    """A few tokens are routed inside their experts' first launch."""
    if (
        not calls(node, kernels.moe)
        or not is_static(slots := shape_of(node.kwargs["ids"]))
        or math.prod(slots) > _FEW_SLOTS
    ):
        return
    given = dict(node.kwargs)
    parts = [given.pop("ids"), given.pop("weights")]
    if not calls(parts[0], operator.getitem) or not calls(routed := parts[0].args[0], kernels.route):
        return
    if [part.args for part in parts] == [(routed, 0), (routed, 1)] and same_sizes(
        shape_of(routed.kwargs["logits"])[1:], shape_of(given["w_down"])[:1]
    ):
        node.target, node.kwargs = kernels.routed_moe, {**given, **routed.kwargs}
        for part in parts:
            discard(part)
