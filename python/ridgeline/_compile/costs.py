"""Rough times for a graph's nodes. They choose between ways to run it, and are never reported as they are."""

import math
from typing import Any, NamedTuple

import torch

from ridgeline._compile import kernels
from ridgeline._compile.concatenation import empty_images
from ridgeline._compile.nodes import Node, aten, calls, hint, is_random, shape_of, tensors_of, value_of
from ridgeline._compile.selection import is_fusible


class _Rates(NamedTuple):
    launch_seconds: float
    bytes_per_second: float
    flops_per_second: float


GPU = _Rates(2e-6, 2.5e12, 6e14)
_CPU = _Rates(4e-6, 2e10, 1e11)
# What Dynamo's guards and wrappers add to any call.
_CALL_SECONDS = 5e-5
# If what is left to PyTorch takes under this share of a call, Inductor is not worth its compile time.
_NEGLIGIBLE_SHARE = 0.01


def update_values(graph: Any) -> None:
    """Recomputes each node's fake value after rewriting, which shows its strides, and so which nodes copy."""
    for node in graph.nodes:
        if node.op != "call_function" or not tensors_of(node) or "unbacked_bindings" in node.meta:
            continue
        if isinstance(node.target, torch._ops.HigherOrderOperator) or is_random(node):
            continue
        arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), value_of)
        with tensors_of(node)[0].fake_mode:
            node.meta["val"] = node.target(*arguments, **keywords)


def _storages(nodes: list[Node]) -> set[int]:
    return {
        torch._C._storage_address(tensor)
        for node in nodes
        for tensor in tensors_of(node)
        if tensor.layout == torch.strided
    }


def does_work(node: Node) -> bool:
    """Whether it runs a kernel, unlike a view or arithmetic on sizes."""
    if node.op != "call_function" or calls(node, empty_images):
        return False
    writes = "into" in node.kwargs or getattr(getattr(node.target, "_schema", None), "is_mutable", False)
    return bool(writes) or not _storages([node]) <= _storages(node.all_input_nodes)


def _elements(sizes: Any) -> int:
    return math.prod(map(hint, sizes))


def _flops(node: Node) -> int:
    """Returns the FLOPs of one of our kernels: twice the reduction's length for each output element."""
    given = node.kwargs
    if calls(node, kernels.attention):
        return 4 * _elements(shape_of(node)) * hint(shape_of(given["k"])[-2])
    if calls(node, kernels.conv2d, kernels.conv3d):
        return 2 * _elements(shape_of(node)) * _elements(shape_of(given["weight"])[1:])
    if calls(node, kernels.mlp):
        return (
            2
            * _elements(shape_of(node)[:-1])
            * (_elements(shape_of(given["w1"])) + _elements(shape_of(given["w2"])))
        )
    if calls(node, kernels.moe):
        return (
            2
            * _elements(shape_of(given["ids"]))
            * sum(_elements(shape_of(given[name])[1:]) for name in ("w_gate_up", "w_down"))
        )
    left = given.get(
        "a", given.get("x") if "weight" in given and ("eps" not in given or "norm_weight" in given) else None
    )
    return 0 if left is None else 2 * _elements(tensors_of(node)[0].shape) * hint(shape_of(left)[-1])


def seconds(node: Node) -> float:
    results = tensors_of(node)
    operands = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    rates = GPU if any(tensor.is_cuda for tensor in (*results, *operands)) else _CPU
    gathers = calls(node, aten.embedding, aten.index, aten.index_select, aten.gather)
    moved = sum(
        _elements(each.shape) * each.itemsize for each in (results * 2 if gathers else (*results, *operands))
    )
    flops = _flops(node) if kernels.is_kernel(node) else 0
    # PyTorch's kernels that concatenate, broadcast or permute reach about half of the memory bandwidth.
    moved *= 2 if is_fusible(node) else 1
    return rates.launch_seconds + max(moved / rates.bytes_per_second, flops / rates.flops_per_second)


def is_worth_fusing(graph: Any) -> bool:
    """Whether enough is left to PyTorch that Inductor would gain."""
    work = [node for node in graph.nodes if does_work(node)]
    left = [
        node
        for node in work
        if not kernels.is_kernel(node) and "ridgeline" not in getattr(node.target, "namespace", "")
    ]
    # One pointwise operator has nothing to fuse with, and PyTorch's kernel for it is as good.
    if (
        len(left) == 1
        and is_fusible(left[0])
        and torch.Tag.pointwise in left[0].target.tags
        and not calls(left[0], aten.clone)
    ):
        return False
    return sum(map(seconds, left)) > _NEGLIGIBLE_SHARE * (_CALL_SECONDS + sum(map(seconds, work)))
