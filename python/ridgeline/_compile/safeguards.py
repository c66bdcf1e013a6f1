"""Changes to a graph that keep Inductor from optimisations that would not give eager PyTorch's results."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.inductor_prims import force_stride_order
from torch.fx.node import map_arg

from ridgeline._compile import kernels
from ridgeline._compile.layouts import READS_MEMORY, with_strides
from ridgeline._compile.nodes import (
    Node,
    aten,
    calls,
    derive,
    dtype_of,
    is_random,
    is_static,
    is_tensor,
    rewrite,
    same_sizes,
    shape_of,
    tensors_of,
    value_of,
)
from ridgeline._compile.selection import is_fusible
from ridgeline._compile.views import base_of, is_cast, is_view, readers_of

_SCATTERS = (
    *(aten.index_put, aten.index_copy, aten.index_add, aten.index_fill, aten.scatter, aten.scatter_add),
    *(aten.scatter_reduce, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter),
)
_NEVER_COPIES = (aten.index, aten.index_select, aten.gather, aten.add, aten.sub, aten.mul)


def _copy_with_strides(array: Any, strides: Sequence[int]) -> Any:
    return array.new_empty_strided(array.shape, strides).copy_(array)


_COPY_WITH_STRIDES = kernels.define(
    "aten_copy", "(Tensor x, SymInt[] strides) -> Tensor", _copy_with_strides, _copy_with_strides
)


def _force_observed_strides(node: Node) -> None:
    """Inductor keeps the strides of a graph's results, but not those that a random operator reads."""
    if calls(node, with_strides) and any(map(is_random, readers_of(node))):
        # Inductor cannot always put symbolic strides in order.
        node.target = force_stride_order if is_static(value_of(node).stride()) else _COPY_WITH_STRIDES


def _keep_rounding(node: Node) -> None:
    """Inductor computes in float32, and would skip a cast to 16 bits that the program upcasts again."""
    if not is_cast(node) or not dtype_of(node).itemsize == 2 < dtype_of(node.args[0]).itemsize:
        return
    results = (tensor for reader in readers_of(node) if is_fusible(reader) for tensor in tensors_of(reader))
    if any(tensor.is_floating_point() and tensor.itemsize > 2 for tensor in results):
        users, following = list(node.users), node.next
        bits = derive(following, aten.view.dtype, node, torch.int16)
        rounded = derive(following, aten.view.dtype, bits, dtype_of(node))
        for user in users:
            if user.op != "output":
                user.replace_input_with(node, rounded)


def _is_safe_in_place(write: Node) -> bool:
    """Whether the write changes only part of an input, such as a cache, whose old values nothing copies."""
    target, source = write.args[0], base_of(write.args[1])
    if calls(source, with_strides):
        source = base_of(source.args[0])
    if calls(source, aten.slice_scatter) and same_sizes(shape_of(source.args[1]), shape_of(source)):
        return False

    def may_keep_a_copy(reader: Node) -> bool:
        if calls(reader, *_SCATTERS, aten.copy, aten.copy_):
            return any(base_of(operand) is target for operand in reader.all_input_nodes[1:])
        return is_fusible(reader) and not calls(reader, *_NEVER_COPIES)

    # An operator of another library that writes its argument is a call with several results.
    return calls(source, *_SCATTERS, operator.getitem) and not any(map(may_keep_a_copy, readers_of(target)))


def _first_tensor(node: Node) -> Node:
    return node if is_tensor(node) else derive(node.graph.output_node(), operator.getitem, node, 0)


def _write(inputs: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> None:
    torch._foreach_copy_([inputs[position] for position in positions], values)


def _apart(tensor: Any, seen: set[int]) -> Any:
    """Clones a tensor whose storage was seen before, since Inductor may merge two copies of a tensor."""
    if (address := torch._C._storage_address(tensor)) in seen:
        return tensor.clone()
    seen.add(address)
    return tensor


def _split_off_ending(graph: Any) -> Callable[..., Any] | None:
    """Takes out of the graph the last steps that Inductor can get wrong.

    It would close the gaps in a view such as `y.diagonal()`, may drop the copy in `y.clone().view(-1)`, and
    may overwrite an input before its last read.
    """
    end = graph.output_node()
    (results,) = end.args
    are_views = [is_view(each) and base_of(each).op != "placeholder" for each in results]
    inputs = list(graph.find_nodes(op="placeholder"))
    writes = [
        write
        for write in graph.find_nodes(op="call_function", target=aten.copy_.default)
        if write.args[0].op == "placeholder" and not write.users and not _is_safe_in_place(write)
    ]
    # Inductor would not sample a random tensor that nothing reads, so such tensors become results. Each
    # random operator waits for the one before it.
    random_calls = [node for node in graph.nodes if is_random(node)]
    unread = [_first_tensor(node) for node in random_calls if node is random_calls[-1] or not node.users]
    if not (unread or writes or any(are_views) or len(results) > 1):
        return None

    ending = torch.fx.Graph()
    given, computed = ending.placeholder("given"), ending.placeholder("computed")
    seen = ending.call_function(set)
    handed_over: dict[Node, Node] = {}

    def as_result(node: Node) -> Node:
        if node not in handed_over:
            handed_over[node] = ending.call_function(operator.getitem, (computed, len(handed_over)))
            if calls(node, with_strides, force_stride_order):
                handed_over[node] = ending.call_function(_apart, (handed_over[node], seen))
        return handed_over[node]

    def as_view(node: Node) -> Node:
        return ending.node_copy(node, as_view) if is_view(node) else as_result(node)

    for node in unread:
        as_result(node)
    if writes:
        positions = [inputs.index(write.args[0]) for write in writes]
        ending.call_function(_write, (given, positions, [as_result(write.args[1]) for write in writes]))
    ending.output(
        [map_arg(each, as_view if view else as_result) for each, view in zip(results, are_views, strict=True)]
    )
    end.args = (tuple(handed_over),)
    for write in writes:
        graph.erase_node(write)
    finish: Callable[..., Any] = torch.fx.GraphModule({}, ending).forward
    return finish


def why_unsafe(graph: Any) -> str:
    """Returns why Inductor must not get the graph at all, or "" if it may."""
    if any(calls(node, *READS_MEMORY) for node in graph.nodes):
        return "it uses as_strided, and Inductor does not keep the memory that this reads"
    return ""


def safeguard(graph: Any) -> Callable[..., Any] | None:
    """Edits the graph for Inductor.

    Returns the function, if one is needed, that finishes a call from its inputs and Inductor's results.
    """
    rewrite(graph, _force_observed_strides, _keep_rounding)
    return _split_off_ending(graph)
