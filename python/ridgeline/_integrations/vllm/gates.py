"""Moves a gated activation into the linear layer before it, in the graph that vLLM is about to compile."""

import functools
import operator
from typing import Any

from torch.fx import Node
from torch.nn import functional

from ridgeline._integrations.vllm import operators

_GATE_ARGUMENT = 2


def _gate_of(node: Node) -> str | None:
    if len(node.args) != 1 or len(node.users) != 1:
        return None
    if node.target is functional.silu and not node.kwargs:
        return "swiglu"
    if node.target is functional.gelu:
        return {"none": "geglu", "tanh": "geglu_tanh"}.get(str(node.kwargs.get("approximate", "none")))
    return None


def _fuse(layer: Node) -> None:
    """Matches `activation(y[..., :half]) * y[..., half:]`, where nothing else reads y."""
    width = layer.meta["example_value"].shape[-1]
    if type(width) is not int or width % 2 or len(layer.users) != 2:
        return
    first, second = sorted(layer.users)
    halves = slice(None, width // 2), slice(width // 2, None)
    for user, half in zip((first, second), halves, strict=True):
        if user.target is not operator.getitem or user.args[1] != (..., half) or len(user.users) != 1:
            return
    (activation,), (product,) = first.users, second.users
    gate = _gate_of(activation)
    if gate is None or product.target is not operator.mul or set(product.args) != {activation, second}:
        return
    layer.update_arg(_GATE_ARGUMENT, gate)
    layer.meta["example_value"] = product.meta["example_value"]
    product.replace_all_uses_with(layer)
    for node in (product, activation, first, second):
        layer.graph.erase_node(node)


def fuse_gates(module: Any) -> None:
    for target in (operators.linear, operators.quantized_linear):
        for layer in module.graph.find_nodes(op="call_function", target=target):
            if layer.args[_GATE_ARGUMENT] is None:
                _fuse(layer)
    module.recompile()


def install() -> None:
    from vllm.compilation.backends import VllmBackend

    usual = VllmBackend.__call__

    @functools.wraps(usual)
    def compile_graph(backend: Any, graph: Any, example_inputs: Any) -> Any:
        fuse_gates(graph)
        return usual(backend, graph, example_inputs)

    VllmBackend.__call__ = compile_graph
