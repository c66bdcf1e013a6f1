"""Times a graph for each set of sizes, and records and replays it as a CUDA graph where that is faster."""

import math
import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ridgeline._compile import costs
from ridgeline._compile.nodes import is_static, is_tensor, value_of
from ridgeline._compile.recording import Arena, Recording, bytes_copied
from ridgeline._compile.replay_policy import gains_from_replay, is_on_gpu, stall_seconds
from ridgeline._ops.options import state

_MOST_SIZES = 64
# The limit for each set of sizes. Repeated blocks share a graph, but each has its own weights.
_MOST_WEIGHT_SETS = 1024
# Once the inputs have stayed where they are for so many more replays, a recording reads them there. The wait
# grows by the same factor each time, so that inputs which move now and then cause few recordings.
_STEADY_REPLAYS = 4

_LARGE_COPY_BYTES = 16 << 20
# Before a timed call the GPU spins for this many cycles per kernel, so that it never waits for the host.
_HEAD_START = 100_000

_arenas: dict[tuple[int, int], Arena] = {}
# PyTorch's sync debug mode is global, so only one call is timed at a time.
_timing = threading.RLock()


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(_context: Any, work: Callable[[], None]) -> None:
        work()


def _with_python_warnings(work: Callable[[], Any]) -> Any:
    """Runs `work` so that its C++ warnings reach Python.

    An operator called through `torch.ops` only prints its warnings, unless it runs inside another binding.
    """
    results = []
    _Call.apply(lambda: results.append(work()))
    return results[0]


@dataclass
class _Recordings:
    """The recordings for one stream and one set of weights. A place is the other inputs' addresses."""

    copying: Recording | None = None
    in_place: Recording | None = None
    recorded_place: list[int] | None = None
    latest_place: list[int] | None = None
    repeats: int = 0
    patience: int = _STEADY_REPLAYS

    def is_steady_at(self, place: list[int]) -> bool:
        self.repeats = self.repeats + 1 if place == self.latest_place else 0
        self.latest_place = place
        return self.repeats >= self.patience


@dataclass
class _Sizes:
    """What is known of the calls with one set of sizes."""

    calls: int = 0
    host_seconds: float = math.inf
    pays: bool | None = None
    # The recordings are keyed by the stream and the weights' addresses.
    recordings: OrderedDict[Any, _Recordings] = field(default_factory=OrderedDict)
    # The latest call's stream, weights' addresses and recordings. The addresses are indexed like the inputs.
    latest: tuple[Any, list[int | None], _Recordings] | None = None


def _recent(entries: OrderedDict[Any, Any], key: Any, new: Callable[[], Any], most: int) -> Any:
    if key in entries:
        entries.move_to_end(key)
        return entries[key]
    if len(entries) == most:
        entries.popitem(last=False)
    return entries.setdefault(key, new())


class Replayer:
    """Replays a graph as a CUDA graph, for the sizes at which that is faster.

    The first call with a set of sizes runs directly, and the second is timed. If a CUDA graph would be
    faster, each set of weights is then recorded when it is seen for the second time.
    """

    def __init__(self, graph: Any, weights: Collection[int], run: Callable[..., Any]) -> None:
        inputs = list(enumerate(graph.find_nodes(op="placeholder")))
        on_gpu = [(index, node) for index, node in inputs if is_on_gpu(node)]
        self._weights = [index for index, node in on_gpu if index in weights]
        self._copied = [index for index, node in on_gpu if index not in weights]
        # Dynamo's guards fix all dtypes, and the shapes and strides of the other inputs.
        self._varying = [
            index
            for index, node in on_gpu
            if not is_static((*value_of(node).shape, *value_of(node).stride()))
        ]
        self._scalars = [
            index for index, node in inputs if is_tensor(node) and not is_on_gpu(node) and node.users
        ]
        self._numbers = [index for index, node in inputs if not is_tensor(node)]
        self._device = value_of(on_gpu[0][1]).device
        self._kernel_costs = [costs.seconds(node) for node in graph.nodes if costs.does_work(node)]
        self._kernels = len(self._kernel_costs)
        self._run = run
        self._sizes: OrderedDict[Any, _Sizes] = OrderedDict()
        self._refusal = ""

    def why_not_replayed(self, inputs: Sequence[Any]) -> str:
        known = self._sizes.get(self._key(inputs))
        return self._refusal or ("at these sizes it is no faster so" if known and known.pays is False else "")

    def _key(self, inputs: Sequence[Any]) -> Any:
        return (
            *[(inputs[index].shape, inputs[index].stride()) for index in self._varying],
            # As text, 0.0 differs from -0.0, and NaN equals itself.
            *[repr(inputs[index].item()) for index in self._scalars],
            *[inputs[index] for index in self._numbers],
            state.values,
        )

    def __call__(self, inputs: list[Any]) -> Any:
        if self._refusal:
            return self._run(*inputs)
        if torch.cuda.current_device() != self._device.index:
            with torch.cuda.device(self._device):
                return self(inputs)
        if torch.cuda.is_current_stream_capturing():
            return self._run(*inputs)
        with _timing:
            sizes = _recent(self._sizes, self._key(inputs), _Sizes, _MOST_SIZES)
        return self._run(*inputs) if sizes.pays is False else self._replay_if_known(sizes, inputs)

    def _replay_if_known(self, sizes: _Sizes, inputs: list[Any]) -> Any:
        stream = (self._device.index, torch._C._cuda_getCurrentRawStream(self._device.index))
        arena = _arenas.get(stream) or _arenas.setdefault(stream, Arena(self._device))
        with arena.lock:
            recordings, is_known = self._recordings_for(sizes, stream, inputs)
            sizes.calls += 1
            if sizes.pays is None and sizes.calls > 1:
                return self._timed(sizes, inputs)
            recording = None
            try:
                recording = self._recording(recordings, arena, inputs) if is_known else None
            except RuntimeError as error:
                self._refusal = f"recording failed: {str(error).splitlines()[0]}"
            return self._run(*inputs) if recording is None else recording.replay(inputs)

    def _recordings_for(self, sizes: _Sizes, stream: Any, inputs: list[Any]) -> tuple[_Recordings, bool]:
        """Also returns whether these weights have been seen before."""
        # Reading hundreds of addresses in Python would be most of the host's work before the GPU can start.
        if (
            (latest := sizes.latest) is not None
            and latest[0] == stream
            and torch._C._tensors_data_ptrs_at_indices_equal(inputs, latest[1], self._weights)
        ):
            return latest[2], True
        addresses: list[int | None] = [None] * len(inputs)
        for index in self._weights:
            addresses[index] = inputs[index].data_ptr()
        key = (stream, *addresses)
        is_known = key in sizes.recordings
        recordings = _recent(sizes.recordings, key, _Recordings, _MOST_WEIGHT_SETS)
        sizes.latest = (stream, addresses, recordings)
        return recordings, is_known

    def _recording(self, recordings: _Recordings, arena: Arena, inputs: Sequence[Any]) -> Recording | None:
        if recordings.copying is None:
            recordings.copying = Recording(arena, self._run, inputs, self._copied)
        place = [inputs[index].data_ptr() for index in self._copied]
        is_steady = recordings.is_steady_at(place)
        if place == recordings.recorded_place:
            return recordings.in_place
        # Addresses do not say which inputs share a storage, and a result that is a view would need that.
        if not (is_steady and place) or recordings.copying.returns_an_input:
            return recordings.copying
        recordings.in_place, recordings.recorded_place = Recording(arena, self._run, inputs, ()), place
        recordings.patience *= _STEADY_REPLAYS
        return recordings.in_place

    def _timed(self, sizes: _Sizes, inputs: Sequence[Any]) -> Any:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START * self._kernels)
        begin.record()
        results, host = self._watched(inputs)
        end.record()
        end.synchronize()
        device = begin.elapsed_time(end) / 1e3
        copies = bytes_copied(inputs, self._copied, results)
        is_first, sizes.host_seconds = sizes.host_seconds == math.inf, min(sizes.host_seconds, host)
        # One of several repeated blocks starts while the GPU is still busy with the block before.
        is_alone = len(sizes.recordings) == 1
        stall = stall_seconds(sizes.host_seconds, device, self._kernel_costs) if is_alone else 0
        gains = gains_from_replay(sizes.host_seconds, device, self._kernels, copies, stall)
        # A new allocation can stall the host once, so with large copies the gain must show in a second timing
        # too.
        if not (gains and is_first and sum(copies) > _LARGE_COPY_BYTES):
            sizes.pays = gains
        return results

    def _watched(self, inputs: Sequence[Any]) -> tuple[Any, float]:
        """Returns the results and the host's time.

        It also notes whether any operation synchronises with the GPU.
        """
        with _timing, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode(max(mode, 1))
            try:
                start = time.perf_counter()
                results = _with_python_warnings(lambda: self._run(*inputs))
                seconds = time.perf_counter() - start
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        for warning in caught:
            if "synchronizing CUDA operation" in str(warning.message):
                self._refusal = "an operation waits for the GPU"
            elif "debug mode" not in str(warning.message):
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        return results, seconds
