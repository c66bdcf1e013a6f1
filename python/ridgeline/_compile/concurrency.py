"""The pattern that runs small linear layers with the same input concurrently, each on some of the SMs."""

import operator
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ridgeline
from ridgeline._compile import kernels
from ridgeline._compile.nodes import Node, calls, insert, is_static, replace, value_of
from ridgeline._ops.options import OPTION_TYPES, state

# A layer above any of these limits keeps the whole of an H100 busy by itself.
_MOST_RESULTS = 3 << 19
_MOST_WEIGHTS = 3 << 20
_MOST_MULTIPLY_ADDS = 1 << 30

_NUM_SMS = list(OPTION_TYPES).index("num_sms")

_thread = threading.local()


def _side_streams(device: Any) -> list[Any]:
    by_device = vars(_thread)
    if device not in by_device:
        by_device[device] = [torch.cuda.Stream(device) for _ in range(2)]
    return list(by_device[device])


def _assign_lanes(weights: Sequence[Any], sms: int) -> list[tuple[list[int], int]]:
    """Assigns the layers to lanes, one for each stream, and returns each lane's layers and number of SMs.

    Two lanes hide each other's launch latency, and more gain nothing.
    """
    lanes: list[list[int]] = [[] for _ in range(3 if len(weights) == 3 else 2)]
    loads = [0] * len(lanes)
    for index, weight in enumerate(weights):
        lightest = loads.index(min(loads))
        lanes[lightest].append(index)
        loads[lightest] += weight.shape[0]
    # SM counts are even, so that clusters of two CTAs can use them all.
    return [
        (lane, max(1, 2 * round(sms * load / sum(loads) / 2)))
        for lane, load in zip(lanes, loads, strict=True)
    ]


def _results(x: Any, weights: Sequence[Any], *_: Any) -> list[Any]:
    return [x.new_empty((*x.shape[:-1], weight.shape[0])) for weight in weights]


@kernels.kernel_with_fake(_results)
def linear_side_by_side(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    residuals: Sequence[Tensor | None],
    constant: bool,
) -> list[Tensor]:
    results = _results(x, weights)
    present = torch.cuda.get_device_properties(x.device).multi_processor_count
    allowed = int(state.values[_NUM_SMS])
    lanes = _assign_lanes(weights, min(present, allowed or present))
    own = torch.cuda.current_stream(x.device)
    sides = _side_streams(x.device)[: len(lanes) - 1]
    for side in sides:
        side.wait_stream(own)
    for stream, (lane, sms) in zip([*sides, own], lanes, strict=True):
        with torch.cuda.stream(stream), ridgeline.options(num_sms=sms):
            for index in lane:
                settings = {"residual": residuals[index], "constant": constant, "into": results[index]}
                kernels.linear(x, weights[index], biases[index], **settings)
    for side in sides:
        own.wait_stream(side)
    return results


def _is_small(layer: Node) -> bool:
    if (
        not calls(layer, kernels.linear)
        or layer.kwargs.get("activation")
        or {"into", "scale"} & set(layer.kwargs)
    ):
        return False
    x, weight, result = value_of(layer.kwargs["x"]), value_of(layer.kwargs["weight"]), value_of(layer)
    return bool(
        is_static((*x.shape, *weight.shape))
        and 0 < result.numel() <= _MOST_RESULTS
        and weight.numel() <= _MOST_WEIGHTS
        and result.numel() * x.shape[-1] <= _MOST_MULTIPLY_ADDS
    )


def run_siblings_together(node: Node) -> None:
    """Matches layers such as the Q, K and V projections, or all blocks' K and V projections of a prompt."""
    if not _is_small(node):
        return
    x, constant = node.kwargs["x"], node.kwargs.get("constant", False)
    layers = sorted(
        user
        for user in x.users
        if _is_small(user)
        and user >= node
        and (user.kwargs["x"], user.kwargs.get("constant", False)) == (x, constant)
        and all(source < node for source in user.all_input_nodes)
    )
    if len(layers) < 2:
        return
    lists = ([layer.kwargs.get(name) for layer in layers] for name in ("weight", "bias", "residual"))
    together = insert(node, linear_side_by_side, x, *lists, constant, like=list(map(value_of, layers)))
    for index, layer in enumerate(layers):
        replace(layer, insert(layer, operator.getitem, together, index, like=layer))
