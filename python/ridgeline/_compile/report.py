"""`compile_report`: what a compiled model runs where, and what each part costs."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class OperationCost:
    name: str
    in_ridgeline: bool  # Otherwise it runs in PyTorch.
    calls: int
    microseconds: float  # The total over all its calls.
    reason: str  # Why PyTorch runs it, if ridgeline has such an operation.


@dataclass(frozen=True)
class CompileReport:
    operations: tuple[OperationCost, ...]  # The costliest first.
    graphs: int  # More than one shows that Dynamo broke the graph. What ran between them is not listed.
    not_replayed: tuple[str, ...]  # For each graph on a GPU that is not replayed as a CUDA graph, why.
    not_fused: tuple[str, ...] = ()  # For each graph that was kept from Inductor, or that it failed on, why.

    def __str__(self) -> str:
        total = sum(operation.microseconds for operation in self.operations) or 1
        lines = [f"{'operation':30} {'runs in':9} {'calls':>6} {'us':>10} {'share':>6}"]
        lines += [
            f"{each.name:30} {'ridgeline' if each.in_ridgeline else 'PyTorch':9} {each.calls:6} "
            f"{each.microseconds:10.1f} {each.microseconds / total:6.1%}  {each.reason}".rstrip()
            for each in self.operations
        ]
        lines.append(f"{self.graphs} graph{'' if self.graphs == 1 else 's'}")
        lines += [f"Not replayed as a CUDA graph: {reason}" for reason in self.not_replayed]
        lines += [f"Not fused by Inductor: {reason}" for reason in self.not_fused]
        return "\n".join(lines)


class ReportBuilder:
    def __init__(self) -> None:
        self._times: dict[tuple[str, bool, str], list[float]] = {}
        self._graphs: list[tuple[str, str]] = []

    def add_graph(self, not_replayed: str, not_fused: str) -> None:
        self._graphs.append((not_replayed, not_fused))

    def add_call(self, name: str, in_ridgeline: bool, microseconds: float, reason: str) -> None:
        self._times.setdefault((name, in_ridgeline, reason), []).append(microseconds)

    def finished(self) -> CompileReport:
        costs = (
            OperationCost(name, ours, len(times), sum(times), reason)
            for (name, ours, reason), times in self._times.items()
        )
        return CompileReport(
            tuple(sorted(costs, key=lambda cost: -cost.microseconds)),
            len(self._graphs),
            tuple(not_replayed for not_replayed, _ in self._graphs if not_replayed),
            tuple(not_fused for _, not_fused in self._graphs if not_fused),
        )


_thread = threading.local()


def in_progress() -> ReportBuilder | None:
    return getattr(_thread, "report", None)


def compile_report(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CompileReport:
    """Calls a model that was compiled with `backend="ridgeline"`, once, and times each of its operations.

    Call the model once before, or the times include the loading of kernels. On a GPU they are the device's,
    and each includes a few microseconds that a CUDA graph would save.
    """
    outer, _thread.report = in_progress(), ReportBuilder()
    try:
        model(*args, **kwargs)
        report: CompileReport = _thread.report.finished()
    finally:
        _thread.report = outer
    if report.graphs == 0:
        raise ValueError("compile_report: the call ran no graph of torch.compile(..., backend='ridgeline')")
    return report
