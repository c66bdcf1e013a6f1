"""Times the operations of one call of a graph, for the report."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ridgeline._compile import costs
from ridgeline._compile.kernels import is_kernel
from ridgeline._compile.layouts import channels_last, with_strides
from ridgeline._compile.nodes import Node, aten, operator_of
from ridgeline._compile.report import ReportBuilder
from ridgeline._compile.selection import why_left

# The GPU spins for this many cycles before each timed interval, so that it never waits for the host in one.
_HEAD_START = 1_000_000
_FREE = (
    aten.empty,
    aten.empty_strided,
    aten.empty_like,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
    aten.sym_size,
)
_COPIES: dict[Any, str] = {
    with_strides: "copy to the original layout",
    channels_last: "copy to channels-last",
    aten.reshape: "copy to reshape",
}
_ALSO_OURS = (
    "linear",
    "matmul",
    "conv2d",
    "conv3d",
    "scaled_dot_product_attention",
    "group_norm",
    "layer_norm",
    "rms_norm",
)


class Leftover(NamedTuple):
    """A node that runs in PyTorch."""

    operator: Any
    name: str
    origin: Any  # It is the same for all nodes that came from one call in the user's program.
    reason: str
    estimate: float


def note_origins(functional: Any, dynamo: Any) -> None:
    """Gives each node the name of the call in the user's program that it came from."""
    names = {node.name: getattr(node.target, "__name__", str(node.target)) for node in dynamo.nodes}
    for node in functional.nodes:
        source = next((each.name for each in node.meta.get("from_node", ())), None)
        if source in names:
            node.meta["origin"] = source, names[source].removesuffix(".default")


def _leftover(node: Node) -> Leftover:
    function = operator_of(node)
    origin, name = node.meta.get("origin", (node.name, function.__name__))
    name = _COPIES.get(function) or node.meta.get("name", name)
    reason = why_left(node) or ("ridgeline has no kernel for this part of it" if name in _ALSO_OURS else "")
    return Leftover(function, name, origin, reason, costs.seconds(node))


def leftovers_of(graph: Any) -> list[Leftover]:
    return [
        _leftover(node)
        for node in graph.nodes
        if costs.does_work(node) and not is_kernel(node) and not _is_ours(node.target)
    ]


def _is_ours(function: Any) -> bool:
    return bool(
        getattr(function, "namespace", "").startswith("ridgeline")
        and not function.__name__.startswith("aten_")
    )


class _Stopwatch(TorchDispatchMode):  # type: ignore[misc]
    """Times each operator that is called, and the intervals between them, in which Inductor's kernels run."""

    supports_higher_order_operators = True

    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._on_gpu = on_gpu
        # Each lap has the operator or None, its number of calls, its start and its end.
        self.laps: list[tuple[Any, int, Any, Any]] = []
        self._start = self._started()

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _started(self) -> Any:
        if self._on_gpu:
            torch.cuda._sleep(_HEAD_START)
        return self._now()

    def lap(self, function: Any = None, count: int = 1) -> None:
        self.laps.append((function, count, self._start, self._now()))
        self._start = self._started()

    def microseconds(self, start: Any, end: Any) -> float:
        if not self._on_gpu:
            return 1e6 * float(end - start)
        end.synchronize()
        return 1e3 * float(start.elapsed_time(end))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packet = getattr(function, "overloadpacket", function)
        if (
            getattr(function, "is_view", False)
            or packet in _FREE
            or getattr(function, "namespace", "") in ("prim", "profiler", "inductor")
        ):
            return function(*args, **(kwargs or {}))
        self.lap()
        result = function(*args, **(kwargs or {}))
        self.lap(packet, len(result) if packet.__name__ == "linear_side_by_side" else 1)
        return result


def _our_name(packet: Any) -> str | None:
    if not getattr(packet, "_qualified_op_name", "").startswith("ridgeline") or packet.__name__.startswith(
        "aten_"
    ):
        return None
    name: str = packet.__name__
    return name.removesuffix("_out").removesuffix("_side_by_side").removeprefix("scaled_")


def run_timed(
    run: Callable[..., Any],
    inputs: Sequence[Any],
    report: ReportBuilder,
    leftovers: Sequence[Leftover],
    fused: bool,
    reason: str = "",
) -> Any:
    """Times each operator that runs by itself.

    Fused operators share their total in proportion to estimates.
    """
    with _Stopwatch(any(torch.is_tensor(given) and given.is_cuda for given in inputs)) as stopwatch:
        results = run(*inputs)
        stopwatch.lap()
    measured = defaultdict(list)
    for packet, count, start, end in stopwatch.laps:
        microseconds = stopwatch.microseconds(start, end)
        if (name := _our_name(packet)) is None:
            measured[packet].append(microseconds)
        for _ in range(count if name else 0):
            report.add_call(str(name), True, microseconds / count, "")
    between = measured.pop(None)

    times: dict[int, float] = {}
    for packet in list(measured):
        callers = [index for index, each in enumerate(leftovers) if each.operator is packet]
        if len(callers) == len(measured[packet]):
            times.update(zip(callers, measured.pop(packet), strict=True))
    together = [index for index in range(len(leftovers)) if index not in times]
    if together:
        total = sum(map(sum, measured.values())) + (sum(between) if fused or not measured else 0)
        estimate = sum(leftovers[index].estimate for index in together)
        times.update({index: total * leftovers[index].estimate / estimate for index in together})
    else:
        for packet, each in measured.items():
            for microseconds in each:
                report.add_call(packet.__name__, False, microseconds, reason)
        if fused and not leftovers:
            report.add_call("Inductor's kernels", False, sum(between), reason)

    calls: dict[tuple[Any, str], list[int]] = defaultdict(list)
    for index, leftover in enumerate(leftovers):
        calls[leftover.origin, leftover.name].append(index)
    for (_, name), parts in calls.items():
        why = next((leftovers[index].reason for index in parts if leftovers[index].reason), reason)
        report.add_call(name, False, sum(times[index] for index in parts), why)
    return results
