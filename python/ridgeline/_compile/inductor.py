"""Hands a graph to Inductor, configured so that it gives eager PyTorch's results."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.exc import OperatorIssue

from ridgeline._compile import kernels
from ridgeline._compile.nodes import aten, is_aten, is_random, is_tensor, rewrite, value_of
from ridgeline._compile.safeguards import safeguard

_log = logging.getLogger("ridgeline")


def _ordered(overload: Any) -> Any:
    """Wraps an operator so that it is opaque to Inductor, with an extra first argument that only orders it.

    The call has to wait for the tensors in that argument.
    """

    def run(_earlier: Any, *args: Any, **kwargs: Any) -> Any:
        return overload(*args, **kwargs)

    parameters = str(overload._schema).partition("(")[2]
    return kernels.define(str(overload).replace(".", "_"), f"(Tensor[] earlier, {parameters}", run, run)


@functools.cache
def _random_operators() -> dict[Any, Any]:
    """Defines all the wrappers at once, since code from Inductor's cache calls them without our pass."""
    names = (
        name.removeprefix("aten::").partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    overloads: Iterator[Any] = (
        getattr(getattr(aten, name, None), overload or "default", None) for name, _, overload in names
    )
    return {
        each: _ordered(each)
        for each in overloads
        if torch.Tag.nondeterministic_seeded in getattr(each, "tags", ()) and not each._schema.is_mutable
    }


class _KeepRandomNumbers(CustomGraphPass):  # type: ignore[misc]
    """A random operator's values depend on the random operators before it and on its operand's strides.

    Inductor would reorder them, drop those that nothing reads, and choose other strides.
    """

    def __call__(self, graph: Any) -> None:
        earlier: list[Any] = []
        random_calls = [node for node in graph.nodes if is_aten(node) and is_random(node)]
        for node in random_calls:
            is_held = node.users or (node is not random_calls[-1] and is_tensor(node))
            if not is_held or node.target not in _random_operators():
                raise NotImplementedError(f"it could change the random numbers that follow {node.target}")
            node.target, node.args = _random_operators()[node.target], (earlier, *node.args)
            if "eager_input_vals" in node.meta:
                arguments, keywords = node.meta["eager_input_vals"]
                node.meta["eager_input_vals"] = (list(map(value_of, earlier)), *arguments), keywords
            earlier = [node if is_tensor(node) else min(node.users)]

    def uuid(self) -> Any:
        return get_hash_for_files((__file__,))


_RANDOM_SETTINGS = {
    "fallback_random": True,
    "reorder_for_locality": False,
    "post_grad_custom_post_pass": _KeepRandomNumbers(),
}
_SETTINGS = {
    # Constant folding would turn `x / 1.0` into x itself, which a later write would then change.
    "joint_graph_constant_folding": False,
    # This back end does its own freezing and CUDA graphs.
    "freezing": False,
    "triton.cudagraphs": False,
}


def copy_of(module: Any) -> Any:
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return torch.fx.GraphModule(module, graph)


def failure(what: str, error: Exception) -> str:
    """Logs the error, and returns it as one line for the report.

    Dynamo's request to trace again is re-raised.
    """
    if isinstance(error, RestartAnalysis):
        raise error
    reason = f"{what}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    _log.warning("ridgeline: %s", reason, exc_info=_log.isEnabledFor(logging.DEBUG))
    return reason


def compiled(module: Any, inputs: Sequence[Any], may_be_random: bool = True) -> Callable[..., Any]:
    """Compiles the module with Inductor, which may change it."""
    from torch._inductor.compile_fx import compile_fx

    if may_be_random:
        _random_operators()
    # To log or raise, Inductor prints a call's arguments as trees of all that they depend on. Behind a few
    # blocks with residuals, that never ends.
    with patch.object(OperatorIssue, "operator_str", staticmethod(lambda target, *_: f"target: {target}")):
        function: Callable[..., Any] = compile_fx(
            module, list(inputs), config_patches=_SETTINGS | (_RANDOM_SETTINGS if may_be_random else {})
        )
    return function


def compiled_around_kernels(rewritten: Any) -> Callable[..., Any]:
    module = copy_of(rewritten)
    graph = module.graph
    finish = safeguard(graph)
    rewrite(graph, kernels.call_as_operator)
    module.recompile()
    # The branches of a `torch.cond` are graphs of their own.
    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    is_any_random = any(is_random(node) for each in graphs for node in each.nodes)
    run = compiled(module, list(map(value_of, graph.find_nodes(op="placeholder"))), is_any_random)
    return run if finish is None else lambda *inputs: finish(inputs, run(*inputs))
