"""Hands a graph to Inductor, set so that it gives eager PyTorch's results."""

import functools
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.inductor_prims import force_stride_order

from ridgeline._compile import kernels
from ridgeline._compile.layouts import READS_MEMORY, with_strides
from ridgeline._compile.nodes import (
    Node,
    aten,
    calls,
    derive,
    dtype_of,
    insert,
    is_aten,
    is_random,
    is_tensor,
    rewrite,
    tensors_of,
    value_of,
)
from ridgeline._compile.selection import is_fusible
from ridgeline._compile.views import base_of, is_cast, is_view, readers_of

_log = logging.getLogger("ridgeline")

# Inductor removes each of these where it changes no value.
_MAY_ONLY_COPY = (
    *(aten.clone, aten._to_copy, aten.repeat, aten.constant_pad_nd, aten.pow.Tensor_Scalar),
    *(aten.ceil, aten.floor, aten.round, aten.trunc, torch.ops.prims.convert_element_type),
)
_CLONE = kernels.define("aten_clone", "(Tensor x) -> Tensor", torch.clone, torch.clone)


@functools.cache
def _in_turn(overload: Any) -> Any:
    """The same operator, opaque to Inductor, with a first argument that only makes it wait for another."""

    def run(_earlier: Any, *args: Any, **kwargs: Any) -> Any:
        return overload(*args, **kwargs)

    parameters = str(overload._schema).partition("(")[2]
    return kernels.define(str(overload).replace(".", "_"), f"(Tensor[] earlier, {parameters}", run, run)


class _KeepRandomNumbers(CustomGraphPass):  # type: ignore[misc]
    """What a random operator gives depends on those before it and on its operand's strides.

    Inductor would reorder them, drop those that nothing reads, and choose other strides.
    """

    def __call__(self, graph: Any) -> None:
        earlier: list[Any] = []
        for node in [node for node in graph.nodes if is_aten(node) and is_random(node)]:
            if not node.users or node.target._schema.is_mutable:
                raise NotImplementedError(f"it could change the random numbers that follow {node.target}")
            node.target, node.args = _in_turn(node.target), (earlier, *node.args)
            if "eager_input_vals" in node.meta:
                arguments, keywords = node.meta["eager_input_vals"]
                node.meta["eager_input_vals"] = ([each.meta["val"] for each in earlier], *arguments), keywords
            earlier = [node if torch.is_tensor(node.meta["val"]) else min(node.users)]

    def uuid(self) -> Any:
        return get_hash_for_files((__file__,))


_RANDOM_SETTINGS = {
    "fallback_random": True,
    "reorder_for_locality": False,
    "post_grad_custom_post_pass": _KeepRandomNumbers(),
}
_SETTINGS = {
    # It would turn `x / 1.0` into x itself, which a later write would then change.
    "joint_graph_constant_folding": False,
    # These are the back end's own to do.
    "freezing": False,
    "triton.cudagraphs": False,
}


def _force_observed_strides(node: Node) -> None:
    """Inductor keeps the strides of a graph's results, but not always those that an operator reads."""
    if calls(node, with_strides) and any(
        is_random(user) or calls(user, *READS_MEMORY) for user in _users_through_views(node)
    ):
        node.target = force_stride_order


def _users_through_views(node: Node) -> list[Node]:
    return [
        each for user in node.users for each in (user, *(_users_through_views(user) if is_view(user) else ()))
    ]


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


def _copied_from(node: Node) -> Node:
    """The earliest node that it is nothing but a copy of, whole or in part."""
    while True:
        if calls(node, aten.copy, aten.slice_scatter):
            node = node.args[1]
        elif calls(node, aten.cat):
            node = node.args[0][0]
        elif is_view(node) or calls(node, with_strides, *_MAY_ONLY_COPY):
            node = node.args[0]
        else:
            return node


def _keep_old_values(graph: Any) -> None:
    """Where one input is written and another gets its old values, Inductor would drop the copy between."""
    writes = list(graph.find_nodes(op="call_function", target=aten.copy_.default))
    written = {base_of(write.args[0]) for write in writes}
    for write in writes:
        source = write.args[1]
        if _copied_from(source) in written:
            write.update_arg(1, insert(writes[0], _CLONE, source, like=source))


def copy_of(module: Any) -> Any:
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return torch.fx.GraphModule(module, graph)


def failure(what: str, error: Exception) -> str:
    """Logs it, and returns it in one line for the report. Dynamo's request to trace again is no failure."""
    if isinstance(error, RestartAnalysis):
        raise error
    reason = f"{what}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    _log.warning("ridgeline: %s", reason, exc_info=_log.isEnabledFor(logging.DEBUG))
    return reason


def compiled(module: Any, inputs: Sequence[Any], may_be_random: bool = True) -> Callable[..., Any]:
    """Inductor may change the module."""
    from torch._inductor.compile_fx import compile_fx

    function: Callable[..., Any] = compile_fx(
        module, list(inputs), config_patches=_SETTINGS | (_RANDOM_SETTINGS if may_be_random else {})
    )
    return function


def _first_tensor(node: Node) -> Node:
    return node if is_tensor(node) else derive(node.graph.output_node(), operator.getitem, node, 0)


def compiled_around_kernels(rewritten: Any) -> Callable[..., Any]:
    module = copy_of(rewritten)
    graph = module.graph
    rewrite(graph, _force_observed_strides, _keep_rounding, kernels.call_as_operator)
    _keep_old_values(graph)
    # A random tensor that nothing reads becomes one more result, or it would not be drawn.
    unread = [_first_tensor(node) for node in list(graph.nodes) if is_random(node) and not node.users]
    (results,) = graph.output_node().args
    graph.output_node().args = ((*results, *unread),)
    module.recompile()
    # The branches of a condition are graphs of their own.
    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    is_any_random = any(is_random(node) for each in graphs for node in each.nodes)
    run = compiled(module, list(map(value_of, graph.find_nodes(op="placeholder"))), is_any_random)
    count = len(results)
    return (lambda *inputs: run(*inputs)[:count]) if unread else run
