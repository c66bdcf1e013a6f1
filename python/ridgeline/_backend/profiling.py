"""Runs a graph node by node, and times each for the report."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ridgeline._backend.concatenation import empty_images
from ridgeline._backend.concurrency import linear_side_by_side
from ridgeline._backend.effects import in_order
from ridgeline._backend.lowering import as_type, channels_last
from ridgeline._backend.nodes import Node, calls, is_ours, name_of, tensors_of
from ridgeline._compile_report import ReportBuilder

# The GPU spins for so many cycles for each call in a node, so that it never waits for the host within one.
_HEAD_START = 400_000
_OUR_COPIES: dict[Any, str] = {
    in_order: "copy to the original layout",
    channels_last: "copy to channels-last",
    as_type: "to",
}


def _label(node: Node) -> tuple[str, bool]:
    """And whether it runs in ridgeline."""
    if calls(node, *_OUR_COPIES):
        return _OUR_COPIES[node.target], False
    if calls(node, linear_side_by_side):
        return "linear", True
    name = name_of(node) or getattr(node.target, "__name__", str(node.target))
    return name.removesuffix(".default").removesuffix("_quantized"), is_ours(node) or str(
        node.target
    ).startswith("ridgeline.")


def _calls_in(node: Node) -> int:
    return len(node.args[1]) if calls(node, linear_side_by_side) else 1


def _is_view(result: Any, arguments: Any) -> bool:
    def addresses(tree: Any) -> set[int]:
        tensors = (
            leaf
            for leaf in torch.utils._pytree.tree_leaves(tree)
            if type(leaf) in (torch.Tensor, torch.nn.Parameter)
        )
        return {tensor.untyped_storage().data_ptr() for tensor in tensors if torch._C._has_storage(tensor)}

    return addresses(result) <= addresses(arguments)


def _timed(work: Callable[[], Any], on_gpu: bool, launches: int) -> tuple[Any, Callable[[], float]]:
    """The result, and a function that gives the microseconds."""
    if not on_gpu:
        start = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - start
        return result, lambda: 1e6 * seconds
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START * launches)
    begin.record()
    result = work()
    end.record()

    def microseconds() -> float:
        end.synchronize()
        return 1e3 * float(begin.elapsed_time(end))

    return result, microseconds


def run_timed(
    module: Any, inputs: Sequence[Any], report: ReportBuilder, left_whole: str, not_replayed: str
) -> Any:
    """Views and arithmetic on sizes cost nothing, and are left out."""
    interpreter = torch.fx.Interpreter(module)
    run_node = interpreter.run_node
    on_gpu = any(torch.is_tensor(given) and given.is_cuda for given in inputs)
    timings = []

    def run_and_time(node: Node) -> Any:
        if not node.op.startswith("call") or calls(node, empty_images):
            return run_node(node)
        result, microseconds = _timed(lambda: run_node(node), on_gpu, _calls_in(node))
        writes = node.meta.get("has_effects") and any(map(tensors_of, node.all_input_nodes))
        if (
            writes
            or "out" in node.kwargs
            or not _is_view(result, interpreter.fetch_args_kwargs_from_env(node))
        ):
            timings.append((node, microseconds))
        return result

    interpreter.run_node = run_and_time
    results = interpreter.run(*inputs)
    report.add_graph(not_replayed if on_gpu else "")
    for node, microseconds in timings:
        name, ours = _label(node)
        reason = "" if ours else left_whole or node.meta.get("left_because", "")
        for _ in range(count := _calls_in(node)):
            report.add_call(name, ours, microseconds() / count, reason)
    return results
