"""The pattern by which small linear layers of one input share the GPU, each with a part of its SMs."""

import operator
import threading
from collections.abc import Sequence
from typing import Any

import torch

import ridgeline
from ridgeline._backend.nodes import Node, calls, insert, region_of, replace, value_of
from ridgeline._options import OPTION_TYPES, state

# A larger layer keeps the whole of an H100 busy.
_MOST_RESULTS = 3 << 19
_MOST_WEIGHTS = 3 << 20
_MOST_PRODUCTS = 1 << 30

_NUM_SMS = list(OPTION_TYPES).index("num_sms")

_thread = threading.local()


def _side_streams(device: Any) -> list[Any]:
    by_device = vars(_thread)
    if device not in by_device:
        by_device[device] = [torch.cuda.Stream(device) for _ in range(2)]
    return list(by_device[device])


def _deal(layers: Sequence[dict[str, Any]], sms: int) -> list[tuple[list[int], int]]:
    """Into lanes, each with its layers and its SMs. Two hide each other's launches, and more gain nothing."""
    lanes: list[list[int]] = [[] for _ in range(3 if len(layers) == 3 else 2)]
    loads = [0] * len(lanes)
    for index, layer in enumerate(layers):
        lightest = loads.index(min(loads))
        lanes[lightest].append(index)
        loads[lightest] += layer["weight"].shape[0]
    # Even counts leave no SM out of a cluster of two.
    return [
        (lane, max(1, 2 * round(sms * load / sum(loads) / 2)))
        for lane, load in zip(lanes, loads, strict=True)
    ]


def linear_side_by_side(x: Any, layers: Sequence[dict[str, Any]]) -> list[Any]:
    """Only a CUDA graph gains from streams, but the shares of SMs decide the bits, so they always hold."""
    results = [x.new_empty((*x.shape[:-1], layer["weight"].shape[0])) for layer in layers]
    present = torch.cuda.get_device_properties(x.device).multi_processor_count
    allowed = int(state.values[_NUM_SMS])
    lanes = _deal(layers, min(present, allowed or present))
    own = torch.cuda.current_stream(x.device)
    sides = _side_streams(x.device)[: len(lanes) - 1] if torch.cuda.is_current_stream_capturing() else []
    for side in sides:
        side.wait_stream(own)
    for number, (lane, sms) in enumerate(lanes):
        with (
            torch.cuda.stream(sides[number] if number < len(sides) else None),
            ridgeline.options(num_sms=sms),
        ):
            for index in lane:
                ridgeline.linear(x, **layers[index], out=results[index])
    for side in sides:
        own.wait_stream(side)
    return results


def _is_small(layer: Node) -> bool:
    if not calls(layer, ridgeline.linear) or "gate_layout" in layer.kwargs or "out" in layer.kwargs:
        return False
    x, weight, result = value_of(layer.kwargs["x"]), value_of(layer.kwargs["weight"]), value_of(layer)
    if result is None or weight is None or not all(type(size) is int for size in (*x.shape, *weight.shape)):
        return False
    results = result.numel()
    return bool(
        0 < results <= _MOST_RESULTS
        and weight.numel() <= _MOST_WEIGHTS
        and results * x.shape[-1] <= _MOST_PRODUCTS
    )


def run_siblings_together(node: Node) -> None:
    """Such as the queries, keys and values, or every block's keys and values of one prompt."""
    if not _is_small(node):
        return
    x = node.kwargs["x"]
    layers = sorted(
        user
        for user in x.users
        if _is_small(user)
        and user >= node
        and user.kwargs["x"] is x
        and region_of(user) == region_of(node)
        and all(source < node for source in user.all_input_nodes)
    )
    if len(layers) < 2:
        return
    settings = [{name: value for name, value in layer.kwargs.items() if name != "x"} for layer in layers]
    together = insert(node, linear_side_by_side, x, settings)
    for index, layer in enumerate(layers):
        replace(layer, insert(layer, operator.getitem, together, index, like=layer))
