"""The events of a PyTorch profiler trace, read one at a time so that a large file fits in memory."""

import contextlib
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from ridgeline._cli.tools import files
from ridgeline._cli.tools.work import Arguments, Tensor

_NOTHING = msgspec.Raw(b"[]")
_VALUE_BYTES = {
    **dict.fromkeys(("bool", "unsigned char", "signed char"), 1),
    **dict.fromkeys(("c10::Half", "c10::BFloat16", "short int"), 2),
    **dict.fromkeys(("float", "int"), 4),
    **dict.fromkeys(("double", "long int", "long"), 8),
}


class _Details(msgspec.Struct, gc=False):
    external_id: int | None = msgspec.field(default=None, name="External id")
    correlation: int | None = None
    device: int = 0
    stream: int = 0
    bytes: int = 0
    dims: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input Dims")
    strides: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input Strides")
    types: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input type")
    values: msgspec.Raw = msgspec.field(default=_NOTHING, name="Concrete Inputs")


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: _Details | None = None


class _Card(msgspec.Struct):
    id: int = 0
    name: str = ""


class _File(msgspec.Struct):
    events: list[msgspec.Raw] = msgspec.field(name="traceEvents")
    cards: list[_Card] = msgspec.field(default_factory=list, name="deviceProperties")


# An operator's input dims, strides, types and concrete values, each as the profiler's raw JSON.
Inputs = tuple[bytes, ...]


class HostEvent(NamedTuple):
    """An operator or a CUDA API call.

    `external_id` is the operator's own id, or that of the calling operator.
    """

    begin: float
    end: float
    name: str
    thread: int
    external_id: int | None
    correlation: int | None
    inputs: Inputs | None


class DeviceEvent(NamedTuple):
    begin: float
    end: float
    name: str
    device: int
    stream: int
    external_id: int | None
    correlation: int | None
    copied_bytes: int


@dataclass
class Events:
    """Each list is in order of time, and a call comes before the calls nested in it."""

    operators: list[HostEvent] = field(default_factory=list)
    cuda_calls: list[HostEvent] = field(default_factory=list)
    activities: list[DeviceEvent] = field(default_factory=list)
    cards: dict[int, str] = field(default_factory=dict)
    unreadable: int = 0


def read_events(content: bytearray, where: object) -> Events:
    file = files.decoded(content, _File, where, "a PyTorch profiler trace")
    events = Events(cards={card.id: card.name for card in file.cards})
    decode, no_details = msgspec.json.Decoder(_Event).decode, _Details()
    threads: dict[Any, int] = {}
    distinct: dict[Inputs, Inputs] = {}
    while file.events:
        try:
            event = decode(file.events.pop())
        except (msgspec.DecodeError, UnicodeDecodeError):
            events.unreadable += 1
            continue
        if event.ph != "X":
            continue
        details, category = event.args or no_details, event.cat.lower()
        times = (event.ts, event.ts + max(event.dur, 0), sys.intern(event.name))
        ids = (details.external_id, details.correlation)
        if category in ("kernel", "gpu_memcpy", "gpu_memset"):
            events.activities.append(DeviceEvent(*times, details.device, details.stream, *ids, details.bytes))
            continue
        thread = threads.setdefault((event.pid, event.tid), len(threads))
        if category in ("cuda_runtime", "cuda_driver"):
            events.cuda_calls.append(HostEvent(*times, thread, *ids, None))
        elif category == "cpu_op":
            inputs = tuple(map(bytes, (details.dims, details.strides, details.types, details.values)))
            known = None if details.dims is _NOTHING else distinct.setdefault(inputs, inputs)
            events.operators.append(HostEvent(*times, thread, *ids, known))
    for each in (events.operators, events.cuda_calls, events.activities):
        each.reverse()
        each.sort(key=lambda event: (event.begin, -event.end))
    return events


def _tensor(shape: list[int], strides: list[int], dtype: str, value_bytes: int) -> Tensor:
    if len(strides) != len(shape):  # Older profilers leave them out.
        strides = [1] * len(shape)
        for axis in reversed(range(len(shape) - 1)):
            strides[axis] = strides[axis + 1] * shape[axis + 1]
    return Tensor(tuple(map(int, shape)), tuple(map(int, strides)), dtype, value_bytes)


def _argument(dims: Any, strides: Any, dtype: str, value: str) -> Any:
    if dtype == "TensorList":
        # The profiler gives no dtype for these.
        return [
            _tensor(shape, steps, "", 2)
            for shape, steps in zip(dims, strides or [[]] * len(dims), strict=True)
        ]
    if dtype in _VALUE_BYTES or dtype.startswith("c10::Float8"):
        return _tensor(dims, strides, dtype, _VALUE_BYTES.get(dtype, 1))
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(value.lower())
    return None


def arguments_of(inputs: Inputs | None) -> Arguments:
    """Returns an operator's arguments, or an empty list if the trace does not record them."""
    try:
        dims, strides, types, values = map(msgspec.json.decode, inputs or ())
        missing = len(dims)
        return list(map(_argument, dims, strides or [[]] * missing, types, values or [""] * missing))
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):
        return []
