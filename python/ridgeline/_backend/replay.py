"""Replays a rewritten graph as a CUDA graph, one for each set of shapes and weights."""

import contextlib
import functools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ridgeline._collector import collector_paused
from ridgeline._options import state

_MOST_RECORDINGS = 64

# Recording uses one stream on each device, and PyTorch's warnings of synchronisation are global.
_recording = threading.RLock()


@functools.cache
def _side_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


@dataclass(frozen=True)
class _Recording:
    graph: Any
    inputs: list[Any]
    outputs: Sequence[Any]


class Replayer:
    """A first call with some shapes runs as it is, and the second records. Weights are read where they lie.
    Other inputs are copied in and results out, so that all recordings can share their memory."""

    def __init__(
        self, device: Any, weights: Sequence[int], copied: Sequence[int], numbers: Sequence[int]
    ) -> None:
        self._device = device
        self._weights, self._copied, self._numbers = weights, copied, numbers
        self._recordings: OrderedDict[Any, _Recording | None] = OrderedDict()
        self._lock = threading.Lock()
        self._last_stream: Any = None
        self._stale = False
        self.refusal = ""

    def __call__(self, run: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        with torch.cuda.device(self._device):
            if self.refusal or torch.cuda.is_current_stream_capturing():
                return run(*inputs)
            key = self._key(inputs)
            with self._lock:
                if self._stale:
                    self._stale = False
                    self._recordings.clear()
                if key not in self._recordings:
                    results = self._rehearse(run, inputs)
                    self._recordings[key] = None
                    if len(self._recordings) > _MOST_RECORDINGS:
                        self._recordings.popitem(last=False)
                    return results
                self._recordings.move_to_end(key)
                recording = self._recordings[key] = self._recordings[key] or self._record(run, inputs)
                return run(*inputs) if recording is None else self._replay(recording, inputs)

    def forget(self) -> None:
        """The garbage collector may call this at any time, so it takes no lock."""
        self._stale = True

    def _key(self, inputs: Sequence[Any]) -> Any:
        """Dynamo has checked the rest, such as the types and the weights' shapes."""
        return (
            tuple([inputs[index].data_ptr() for index in self._weights]),
            tuple([(inputs[index].shape, inputs[index].stride()) for index in self._copied]),
            tuple(
                [
                    float(inputs[index]) if torch.is_tensor(inputs[index]) else inputs[index]
                    for index in self._numbers
                ]
            ),
            state.values,
            torch.is_inference_mode_enabled(),
        )

    def _on_side_stream(self, work: Callable[[], Any]) -> Any:
        own, side = torch.cuda.current_stream(), _side_stream(self._device)
        with _recording:
            side.wait_stream(own)
            try:
                with torch.cuda.stream(side):
                    return work()
            finally:
                own.wait_stream(side)

    def _rehearse(self, run: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Lets libraries set up the stream, and finds out whether anything waits for the GPU."""

        def watched() -> Any:
            mode = torch.cuda.get_sync_debug_mode()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode(max(mode, 1))
                try:
                    results = run(*inputs)
                finally:
                    torch.cuda.set_sync_debug_mode(mode)
            for warning in caught:
                if "synchronizing CUDA operation" in str(warning.message):
                    self.refusal = "an operation waits for the GPU"
                elif "debug mode" not in str(warning.message):
                    warnings.warn_explicit(
                        warning.message, warning.category, warning.filename, warning.lineno
                    )
            return results

        results = self._on_side_stream(watched)
        for result in filter(torch.is_tensor, results):
            result.record_stream(torch.cuda.current_stream())
        return results

    def _record(self, run: Callable[..., Any], inputs: Sequence[Any]) -> _Recording | None:
        arguments = list(inputs)
        for index in self._copied:
            arguments[index] = torch.empty_like(inputs[index])
        graph = torch.cuda.CUDAGraph()
        pool = next((earlier.graph.pool() for earlier in self._recordings.values() if earlier), None)

        @collector_paused()
        def captured() -> Any:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                # A weight that autocast had cached would go stale in the recording.
                with _no_autocast_cache():
                    return run(*arguments)
            finally:
                graph.capture_end()

        try:
            outputs = self._on_side_stream(captured)
        except RuntimeError as error:
            self.refusal = f"recording failed: {str(error).splitlines()[0]}"
            return None
        return _Recording(graph, [arguments[index] for index in self._copied], outputs)

    def _replay(self, recording: _Recording, inputs: Sequence[Any]) -> Any:
        stream = torch.cuda.current_stream()
        if self._last_stream not in (None, stream):
            stream.wait_stream(self._last_stream)
        self._last_stream = stream
        for own, index in zip(recording.inputs, self._copied, strict=True):
            own.copy_(inputs[index].detach())
        recording.graph.replay()
        return tuple([output.clone() if torch.is_tensor(output) else output for output in recording.outputs])


@contextlib.contextmanager
def _no_autocast_cache() -> Iterator[None]:
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
