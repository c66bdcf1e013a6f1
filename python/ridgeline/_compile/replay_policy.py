"""Whether a graph can be a CUDA graph, and whether it would gain from that."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ridgeline._compile import costs
from ridgeline._compile.layouts import READS_MEMORY
from ridgeline._compile.nodes import (
    Node,
    aten,
    calls,
    is_aten,
    is_random,
    tensors_of,
)
from ridgeline._compile.views import base_of

# The GPU time that a CUDA graph saves between two kernels.
_GAP_SECONDS = 1e-6
# The host's time for a replay, and for each of its copies.
_REPLAY_SECONDS = 8e-6
_COPY_SECONDS = 3e-6
# A smaller gain is not worth a recording's memory.
_LEAST_GAIN = 0.01

# cuSOLVER may synchronise where PyTorch does not see it. That invalidates a capture, and cuSOLVER stays
# broken afterwards.
_SOLVERS = re.compile(r"linalg_(?!vector_norm|cross)|cholesky|geqrf|ormqr|triangular_solve")


def is_on_gpu(node: Node) -> bool:
    return any(tensor.is_cuda for tensor in tensors_of(node))


def why_never_replayed(graph: Any, weights: Collection[Node]) -> str:
    """Returns why the graph cannot be a CUDA graph, or "" if it can.

    A recording freezes what the host computes, which is harmless only for the scalars in its cache key.
    """
    if len({tensor.device for node in graph.nodes for tensor in tensors_of(node) if not tensor.is_cpu}) != 1:
        return "its tensors are not all on one GPU"
    for node in graph.nodes:
        if "unbacked_bindings" in node.meta or (is_aten(node) and _SOLVERS.search(node.target.__name__)):
            return "an operation waits for the GPU"
        if any(tensor.is_cpu for tensor in tensors_of(node)):
            is_scalar = all(tensor.ndim == 0 for tensor in tensors_of(node)) and not is_random(node)
            is_result = any(user.op == "output" for user in node.users)
            if (
                not is_scalar
                or is_result
                or calls(node, aten.copy_)
                or any(map(is_on_gpu, node.all_input_nodes))
            ):
                return "its tensors are not all on one GPU"
        if calls(node, aten.copy_, aten.set_, aten.resize_, *READS_MEMORY):
            base = base_of(node.args[0])
            if base.op == "placeholder" and base not in weights:
                return "an input is written, or its strides matter"
        if _has_unknown_effects(node):
            return "it calls a function whose effects are unknown"
    return ""


def _has_unknown_effects(node: Node) -> bool:
    """An operator of another library may compute on the host, or talk to other processes."""
    if calls(node, torch.ops.higher_order.flex_attention):
        return False
    wraps = isinstance(node.target, torch._ops.HigherOrderOperator)
    called = (
        node.args[0]
        if wraps
        and isinstance(node.args[0], torch._ops.OpOverload)
        and "auto_functionalized" in str(node.target)
        else node.target
    )
    if isinstance(called, torch._ops.OpOverload):
        return not (is_aten(node) or called.namespace.startswith("ridgeline"))
    return wraps


def gains_from_replay(
    host_seconds: float, device_seconds: float, kernels: int, copies: Sequence[int], stall: float = 0
) -> bool:
    """Whether a replay beats a direct call with these times.

    `copies` has the bytes of each copy that it needs. `stall` is how long the GPU waits in a direct call.
    """
    replayed = max(
        _REPLAY_SECONDS + _COPY_SECONDS * len(copies),
        device_seconds - _GAP_SECONDS * kernels + 2 * sum(copies) / costs.GPU.bytes_per_second,
    )
    return replayed < (1 - _LEAST_GAIN) * max(host_seconds, device_seconds + stall)


def stall_seconds(host_seconds: float, device_seconds: float, kernel_costs: Sequence[float]) -> float:
    """How long an idle GPU waits for the host, which falls behind on short kernels that come first."""
    scale, ahead, stall = device_seconds / (sum(kernel_costs) or 1), 0.0, 0.0
    for cost in kernel_costs:
        ahead -= host_seconds / len(kernel_costs)
        stall = max(stall, -ahead)
        ahead += scale * cost
    return stall
