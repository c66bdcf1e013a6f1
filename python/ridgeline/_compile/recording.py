"""One CUDA graph, which copies its inputs in and its results out, and so keeps no memory between replays."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ridgeline._compile.aliasing import span
from ridgeline._compile.collector import collector_paused

_LARGE_BYTES = 16 << 20


class Arena:
    """The memory pool that all recordings for one stream share. Only one of them runs at a time."""

    def __init__(self, device: Any) -> None:
        self.lock = threading.RLock()
        self.capture_stream = torch.cuda.Stream(device)
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()


class _Result(NamedTuple):
    """Locates a result: in one of the buffers that are copied out, or else in an input."""

    buffer: int | None
    input: int | None
    layout: tuple[Any, ...] | None  # The dtype, offset, shape and strides. None if it is the whole buffer.


def _over(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def _borrowed(tensor: Any) -> Any:
    """Returns an alias that does not own the memory, so that other recordings in the pool may use it too."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    with torch.inference_mode(False):
        return _over(alias, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_dense(tensor: Any) -> bool:
    return bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def _with_gaps(tensor: Any) -> Any:
    return tensor.as_strided((span(tensor),), (1,))


def _copy(targets: list[Any], sources: list[Any]) -> None:
    """Small tensors are copied together in one launch. A large one is faster in a launch of its own."""
    small = []
    for pair in zip(targets, sources, strict=True):
        if len(targets) == 1 or pair[0].nbytes > _LARGE_BYTES:
            pair[0].copy_(pair[1])
        else:
            small.append(pair)
    if small:
        torch._foreach_copy_(*zip(*small, strict=True))


def bytes_copied(inputs: Sequence[Any], copied: Sequence[int], results: Sequence[Any]) -> list[int]:
    """Returns the size of each copy that a replay of this call would make."""
    given = {each.untyped_storage().data_ptr() for each in inputs if torch.is_tensor(each)}
    storages = (each.untyped_storage() for each in results if torch.is_tensor(each))
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages if storage.data_ptr() not in given}
    return [*(span(inputs[index]) * inputs[index].itemsize for index in copied), *sizes.values()]


def _end_capture(graph: Any, pool: Any) -> None:
    """Ends the capture.

    If an operation has invalidated it, PyTorch leaves its allocator and its generator capturing, so this
    resets them.
    """
    try:
        graph.capture_end()
    except RuntimeError:
        with contextlib.suppress(RuntimeError):  # Some releases have already done it.
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        harmless = torch.cuda.CUDAGraph()
        harmless.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device="cuda")
        harmless.capture_end()
        raise


class Recording:
    def __init__(
        self, arena: Arena, run: Callable[..., Any], inputs: Sequence[Any], copied: Sequence[int]
    ) -> None:
        """Captures the call without running it.

        Inputs that are not in `copied` are read and written in place.
        """
        self._graph = torch.cuda.CUDAGraph()
        arguments = list(inputs)
        earlier = next(iter(arena.graphs), None)
        pool = torch.cuda.graph_pool_handle() if earlier is None else earlier.pool()
        with torch.cuda.stream(arena.capture_stream), collector_paused():
            self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                for index in copied:
                    arguments[index] = inputs[index].new_empty_strided(
                        inputs[index].shape, inputs[index].stride()
                    )
                outputs = run(*arguments)
            finally:
                _end_capture(self._graph, pool)
        arena.graphs.add(self._graph)
        self._copied = [(index, _is_dense(inputs[index])) for index in copied]
        self._inputs = [
            _borrowed(arguments[index] if dense else _with_gaps(arguments[index]))
            for index, dense in self._copied
        ]
        self._buffers: list[Any] = []
        self._results = self._locate(outputs, arguments)

    @property
    def returns_an_input(self) -> bool:
        return any(type(result) is _Result and result.buffer is None for result in self._results)

    def _locate(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        address = torch._C._storage_address
        given = {address(each): index for index, each in enumerate(arguments) if torch.is_tensor(each)}
        addresses = [address(each) for each in outputs if torch.is_tensor(each)]
        buffers: dict[int, int] = {}
        results = []
        for output in outputs:
            if not torch.is_tensor(output):
                results.append(output)
                continue
            storage, start, layout = (
                output.untyped_storage(),
                output.storage_offset(),
                (output.shape, output.stride()),
            )
            if (index := given.get(address(output))) is not None:
                offset = (output.data_ptr() - arguments[index].data_ptr()) // output.itemsize
                results.append(_Result(None, index, (output.dtype, offset, *layout)))
                continue
            is_whole = (
                addresses.count(address(output)) == 1
                and _is_dense(output)
                and output.nbytes == storage.nbytes()
            )
            if address(output) not in buffers:
                buffers[address(output)] = len(self._buffers)
                self._buffers.append(
                    _borrowed(
                        output if is_whole else _over(storage, torch.uint8, 0, (storage.nbytes(),), (1,))
                    )
                )
            results.append(
                _Result(buffers[address(output)], None, None if is_whole else (output.dtype, start, *layout))
            )
        return results

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        if self._copied:
            _copy(
                self._inputs,
                [inputs[index] if dense else _with_gaps(inputs[index]) for index, dense in self._copied],
            )
        self._graph.replay()
        copies = [torch.empty_like(buffer) for buffer in self._buffers]
        _copy(copies, self._buffers)

        def tensor(result: _Result) -> Any:
            source = inputs[result.input] if result.buffer is None else copies[result.buffer]  # type: ignore[index]
            if result.layout is None:
                return source
            dtype, offset, shape, strides = result.layout
            start = source.storage_offset() * source.itemsize // dtype.itemsize
            return _over(source.untyped_storage(), dtype, start + offset, shape, strides)

        return [tensor(result) if type(result) is _Result else result for result in self._results]
