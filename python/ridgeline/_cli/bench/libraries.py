"""The array libraries that a benchmark can hold its operands in."""

import importlib
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

import ridgeline
from ridgeline import _native
from ridgeline._compile.collector import collector_paused
from ridgeline._frameworks.ndarray import NUMPY_DTYPES
from ridgeline._frameworks.webgpu import array as webgpu
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array

Call = Callable[[], object]


def installed(module: str) -> Any:
    """Returns the module, or None if it is absent or cannot be loaded."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError):
        return None


def jax_on(device: Device) -> Any:
    """Returns JAX, or None if it is absent or cannot use the device."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = installed("jax")
    return None if jax is None or (device.kind == "cuda" and jax.default_backend() != "gpu") else jax


class Library(Protocol):
    name: str
    xp: Any  # The array module, for the functions that NumPy, CuPy and PyTorch spell alike.

    def normal(self, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> Array: ...
    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...
    def integers(self, values: Sequence[int]) -> Array: ...
    def float64(self, array: Array) -> Array: ...
    def erf(self, array: Array) -> Array: ...
    def synchronize(self) -> None: ...

    def capture(self, calls: Sequence[Call]) -> Callable[[], float]:
        """Records the calls as a CUDA graph.

        Returns a function that replays it and gives the seconds taken.
        """


class TorchLibrary:
    name = "torch"

    def __init__(self, torch: Any, device: str, seed: int) -> None:
        self.xp = torch
        self._device = torch.device(device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            self._stream = torch.cuda.Stream()
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> Array:
        return self.empty(shape, dtype).normal_(std=scale, generator=self._generator)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.xp.empty(shape, dtype=getattr(self.xp, dtype), device=self._device)

    def integers(self, values: Sequence[int]) -> Array:
        return self.xp.tensor(values, dtype=self.xp.int32, device=self._device)

    def float64(self, array: Array) -> Array:
        return array.double()

    def erf(self, array: Array) -> Array:
        return array.erf()

    def synchronize(self) -> None:
        if self._device.type == "cuda":
            self.xp.cuda.synchronize()

    def capture(self, calls: Sequence[Call]) -> Callable[[], float]:
        cuda = self.xp.cuda
        graph = cuda.CUDAGraph()
        cuda.synchronize()
        with cuda.stream(self._stream), collector_paused():
            calls[0]()  # cuBLAS sets up each stream on first use, which a graph cannot record.
            # In the default mode, a CUDA call from another thread, such as JAX's, can invalidate the capture.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
        cuda.synchronize()
        start, stop = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)

        def replay() -> float:
            # Keep the GPU busy while the graph is submitted, so that the host's time is not measured.
            cuda._sleep(200_000)
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            return float(start.elapsed_time(stop)) / 1e3

        return replay


class NumpyLibrary:
    name = "numpy"

    def __init__(self, seed: int, xp: Any = np) -> None:
        self.xp = xp
        self._generator = xp.random.default_rng(seed)

    def normal(self, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> Array:
        values = self._generator.standard_normal(shape, dtype=np.float32) * np.float32(scale)
        return values.astype(NUMPY_DTYPES[dtype], copy=False)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.xp.empty(shape, NUMPY_DTYPES[dtype])

    def integers(self, values: Sequence[int]) -> Array:
        return self.xp.array(values, np.int32)

    def float64(self, array: Array) -> Array:
        return array.astype(np.float64)

    def erf(self, array: Array) -> Array:
        return np.vectorize(math.erf)(array)

    def synchronize(self) -> None:
        pass

    def capture(self, calls: Sequence[Call]) -> Callable[[], float]:
        raise TypeError("NumPy has no graphs")


class CupyLibrary(NumpyLibrary):
    name = "cupy"

    def __init__(self, cupy: Any, index: int, seed: int) -> None:
        cupy.cuda.Device(index).use()
        self._stream = cupy.cuda.Stream(non_blocking=True).use()
        super().__init__(seed, cupy)

    def erf(self, array: Array) -> Array:
        return importlib.import_module("cupyx.scipy.special").erf(array)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def capture(self, calls: Sequence[Call]) -> Callable[[], float]:
        cuda = self.xp.cuda
        calls[0]()  # This leaves the result's memory in CuPy's pool, for the captured calls to reuse.
        self._stream.begin_capture()
        for call in calls:
            call()
        graph = self._stream.end_capture()
        start, stop = cuda.Event(), cuda.Event()

        def replay() -> float:
            start.record()
            graph.launch()
            stop.record()
            stop.synchronize()
            return float(cuda.get_elapsed_time(start, stop)) / 1e3

        return replay


class WebGpuLibrary(NumpyLibrary):
    """Operands are sampled on the host, and results are checked there."""

    name = "webgpu"

    def normal(self, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> Array:
        return ridgeline.to_device(super().normal(shape, dtype, scale), "webgpu")

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return webgpu.empty(shape, dtype)

    def synchronize(self) -> None:
        _native.device_synchronize()


def library_for(kind: str, index: int, seed: int) -> Library | None:
    """Prefers PyTorch, since it brings the peers.

    Returns None for a GPU that no installed library can use.
    """
    if kind == "webgpu":
        return WebGpuLibrary(seed)
    torch = installed("torch")
    usable = torch is not None and torch.__version__ >= "2.10"
    if kind == "cpu":
        return TorchLibrary(torch, "cpu", seed) if usable else NumpyLibrary(seed)
    if usable and torch.cuda.is_available():
        return TorchLibrary(torch, f"cuda:{index}", seed)
    cupy = installed("cupy")
    return None if cupy is None else CupyLibrary(cupy, index, seed)
