"""Joins a trace's kernels to their launches, and those to the operators that asked for them."""

import bisect
import functools
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from ridgeline._cli.tools.operations import is_own, operations_of
from ridgeline._cli.tools.operators import WRAPPERS, is_known
from ridgeline._cli.tools.trace_events import (
    DeviceEvent,
    Events,
    HostEvent,
    Inputs,
    arguments_of,
    read_events,
)
from ridgeline._cli.tools.work import Operation, estimated

_TRANSFER = re.compile("Memcpy (HtoD|DtoH)")
# Operators that only describe or allocate an array, or call others.
_NO_WORK = re.compile(
    r"aten::_?(.*view(_as)?|reshape.*|as_strided|t|transpose|permute|expand(_as)?|slice|select|narrow|(un)?squeeze|"
    r"(un)?flatten|.*split.*|chunk|unbind|.*empty.*|resize|set|alias|detach|lift_fresh|resolve_.*|result_type|to|"
    r"type_as|contiguous|dropout|item|local_scalar_dense|is_nonzero|mT|numpy_T|movedim|broadcast_.*|unfold)_?"
)
_HOST_WAITS = re.compile(r"(cuda|cu)(Stream|Device|Ctx|Event)Synchronize|cudaMemcpy$")
_HOPPER = re.compile(r"\bG?H(100|200|800|20)\b")
_PURPOSES = {
    "layout": re.compile(r"nchwToNhwc|nhwcToNchw", re.IGNORECASE),
    "readback": re.compile(r"^Memcpy DtoH"),
    "clear": re.compile(r"^Memset"),
    "pointwise": re.compile(r"elementwise_kernel|^Memcpy DtoD"),
}


@dataclass
class Trace:
    card: str = ""
    operations: list[Operation] = field(default_factory=list)
    # Each operation's time: on the GPU if the trace has one, and otherwise on the host.
    microseconds: list[float] = field(default_factory=list)
    # These three lists are in the form that `_native.explain` takes.
    activities: list[tuple[Any, ...]] = field(default_factory=list)
    host_waits: list[tuple[float, float]] = field(default_factory=list)
    stream_waits: list[tuple[float, float]] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)


class _Nesting:
    """Finds each operator's owner: the outermost modelled operator that contains it, or else itself."""

    def __init__(self, operators: list[HostEvent], on_gpu: bool) -> None:
        self.operators = operators
        self.owners: list[int] = []
        self.parents: list[int | None] = []
        self._by_id = {event.external_id: index for index, event in enumerate(operators)}
        self._by_id.pop(None, None)
        self._by_thread: dict[int, list[int]] = defaultdict(list)
        self.counts = functools.cache(
            lambda name: is_own(name) or (is_known(name) and not (on_gpu and name in WRAPPERS))
        )
        for index, event in enumerate(operators):
            earlier = self._by_thread[event.thread]
            parent = self._open_at(earlier[-1] if earlier else None, event.begin)
            inside = parent is not None and self.counts(operators[self.owners[parent]].name)
            self.owners.append(self.owners[parent] if inside and parent is not None else index)
            self.parents.append(parent)
            earlier.append(index)

    def _open_at(self, index: int | None, time: float) -> int | None:
        while index is not None and self.operators[index].end <= time:
            index = self.parents[index]
        return index

    def owner_of(self, activity: DeviceEvent, launch: HostEvent | None) -> int | None:
        index = self._by_id.get((activity if launch is None else launch).external_id)
        # Older profilers give a launch its own number as the id, which then names some unrelated operator.
        if launch is not None and (
            index is None or not self.operators[index].begin <= launch.begin <= self.operators[index].end
        ):
            earlier = self._by_thread[launch.thread]
            position = bisect.bisect_right(
                earlier, launch.begin, key=lambda index: self.operators[index].begin
            )
            index = self._open_at(earlier[position - 1] if position else None, launch.begin)
        return None if index is None else self.owners[index]


@functools.lru_cache(maxsize=1 << 16)
def _operations(name: str, inputs: Inputs | None) -> list[Operation]:
    return operations_of(name, arguments_of(inputs))


@functools.lru_cache(maxsize=1 << 16)
def _purpose(kernel: str) -> str:
    return next((purpose for purpose, pattern in _PURPOSES.items() if pattern.search(kernel)), "own")


def _with_kernel(operation: Operation, kernel: str, card: str) -> Operation:
    """Adds what only a kernel's name reveals: a GEMM in TF32, or a kernel of an older release."""
    if operation.work["kind"] == "softmax" and "cunn_SoftMaxForward<" in kernel:
        return operation._replace(work=operation.work | {"variant": "softmax_in_memory"})
    if (
        operation.work.get("value_bytes") == 4
        and not operation.work.get("tf32")
        and re.search("tf32|tensorop", kernel)
    ):
        return operation._replace(work=operation.work | {"tf32": True})
    if operation.work["kind"] == "linear" and "cutlass_80_" in kernel and _HOPPER.search(card):
        return operation._replace(work=operation.work | {"older_kernel": True})
    return operation


def _add_host_only(trace: Trace, events: Events) -> None:
    nesting = _Nesting(events.operators, on_gpu=False)
    own_times = [event.end - event.begin for event in events.operators]
    for event, parent in zip(events.operators, nesting.parents, strict=True):
        if parent is not None:
            own_times[parent] -= event.end - event.begin
    for index, event in enumerate(events.operators):
        if nesting.owners[index] != index:
            continue
        time = event.end - event.begin
        if not nesting.counts(event.name):
            # An operator that spends most of its time in others only calls them.
            if (
                own_times[index] < time / 2
                or not event.name.startswith("aten::")
                or _NO_WORK.fullmatch(event.name)
            ):
                continue
            time = own_times[index]
        operations = _operations(event.name, event.inputs)
        trace.operations += operations
        trace.microseconds += [time, 0][: len(operations)]
    trace.missing.append(
        "The trace has no GPU activity, so it has only the host's times. Profile with ProfilerActivity.CUDA."
    )


def _operation_behind(activity: DeviceEvent, operator: HostEvent | None) -> Operation:
    operation = (
        Operation(activity.name, "", estimated())
        if operator is None
        else _operations(operator.name, operator.inputs)[0]
    )
    if not _TRANSFER.match(activity.name):
        return operation
    work = {
        "kind": "transfer",
        "moved_bytes": min(max(activity.copied_bytes, 1), 2**59),
        "pageable": "Pageable" in activity.name,
    }
    return operation._replace(work=work)


def _add_activities(trace: Trace, events: Events, activities: list[DeviceEvent]) -> None:
    nesting = _Nesting(events.operators, on_gpu=True)
    launches = {call.correlation: call for call in events.cuda_calls}
    launches.pop(None, None)
    indices: dict[int | None, int] = {}
    replayed = 0
    for activity in activities:
        launch = launches.get(activity.correlation)
        in_graph = launch is not None and "GraphLaunch" in launch.name
        replayed += in_graph
        owner = None if in_graph else nesting.owner_of(activity, launch)
        operator = None if owner is None else events.operators[owner]
        # Each transfer stands apart from its operator's kernels.
        index = None if operator is None or _TRANSFER.match(activity.name) else indices.get(owner)
        if index is None:
            index = len(trace.operations)
            trace.operations.append(_operation_behind(activity, operator))
            trace.microseconds.append(0)
            if not _TRANSFER.match(activity.name):
                indices[owner] = index
        trace.operations[index] = _with_kernel(trace.operations[index], activity.name, trace.card)
        trace.microseconds[index] += activity.end - activity.begin
        launched = (-math.inf, -math.inf) if launch is None else launch[:2]
        requested = launched[0] if operator is None else operator.begin
        stream = activity.stream % 2**62
        trace.activities.append((*activity[:2], *launched, requested, stream, index, _purpose(activity.name)))
    trace.host_waits = [call[:2] for call in events.cuda_calls if _HOST_WAITS.match(call.name)]
    trace.stream_waits = [call[:2] for call in events.cuda_calls if "StreamWaitEvent" in call.name]
    if replayed:
        trace.missing.append(
            f"{replayed} kernels ran in a CUDA graph, which has no shapes. Profile an eager run too."
        )
    if not launches:
        trace.missing.append("The trace has no launches, so the causes of idle time are unknown.")


def read_trace(content: bytearray, where: object) -> Trace:
    events, trace = read_events(content, where), Trace()
    content.clear()
    if not events.operators and not events.activities:
        raise ValueError(f"{where} holds no operator and no kernel of PyTorch's profiler")
    devices = Counter(activity.device for activity in events.activities)
    if devices:
        busiest = devices.most_common(1)[0][0]
        trace.card = events.cards.get(busiest, "")
        _add_activities(trace, events, [each for each in events.activities if each.device == busiest])
        if len(devices) > 1:
            trace.missing.append(f"Of the trace's {len(devices)} GPUs, only number {busiest} is counted.")
    else:
        _add_host_only(trace, events)
    if all(operator.inputs is None for operator in events.operators):
        trace.missing.append(
            "The trace has no shapes, so no operation can be modelled. "
            "Profile with ProfilerActivity.CPU and record_shapes=True."
        )
    if events.unreadable:
        trace.missing.append(f"{events.unreadable} events could not be read.")
    return trace


def is_trace(content: bytearray) -> bool:
    return re.search(rb'"(traceEvents|schemaVersion)"\s*:', content) is not None
