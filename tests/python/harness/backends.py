"""Where a test's arrays live. Each back end turns a buffer of bytes into its framework's strided view."""

import contextlib
import functools
import os
import random
from unittest import mock

import numpy as np
import pytest

import ridgeline as rl
from ridgeline import _native
from ridgeline._frameworks.ndarray import NUMPY_DTYPES
from ridgeline._frameworks.webgpu import array as webgpu
from ridgeline._ops.devices import devices
from ridgeline._ops.schema import describe

# Repeated, this byte is a NaN in every dtype that has one, and differs from the NaN that arithmetic makes.
POISON = 0xFF
GUARD_BYTES = 256


class NumpyBackend:
    on_gpu = on_cuda = False
    has_float8 = True
    has_float64 = True
    negative_strides = True

    def upload(self, buffer):
        return buffer.copy()

    def download(self, buffer):
        return buffer.copy()

    def view(self, buffer, dtype, shape, strides, offset):
        size = np.dtype(NUMPY_DTYPES[dtype]).itemsize
        return np.ndarray(shape, NUMPY_DTYPES[dtype], buffer, offset * size, [s * size for s in strides])

    def export(self, array):
        """Returns a DLPack capsule, and the true dtype if DLPack can only export it as integers."""
        name = array.dtype.name if array.dtype.name.startswith(("bfloat", "float8")) else None
        array = array.view(f"u{array.itemsize}") if name else array
        if isinstance(array, np.ndarray):
            return array.__dlpack__(max_version=(1, 0)), name
        return array.__dlpack__(stream=-1), name

    def watch_allocations(self, alignment=1):
        return contextlib.nullcontext()


class EmulatedBackend(NumpyBackend):
    on_gpu = on_cuda = True


class TorchBackend:
    negative_strides = False
    has_float64 = True
    has_float8 = True

    def __init__(self, device):
        self.torch = pytest.importorskip("torch")
        self.device = device
        self.on_gpu = self.on_cuda = device == "cuda"

    def upload(self, buffer):
        return self.torch.tensor(buffer, device=self.device)

    def download(self, buffer):
        return buffer.cpu().numpy().copy()

    def view(self, buffer, dtype, shape, strides, offset):
        return buffer.view(getattr(self.torch, dtype)).as_strided(shape, strides, offset)

    def export(self, array):
        return self.torch.utils.dlpack.to_dlpack(array), None

    def watch_allocations(self, alignment=1):
        return contextlib.nullcontext()


class CupyBackend(NumpyBackend):
    on_gpu = on_cuda = True
    has_float8 = False

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")

    def upload(self, buffer):
        return self.cupy.asarray(buffer)

    def download(self, buffer):
        return buffer.get()

    def view(self, buffer, dtype, shape, strides, offset):
        size = np.dtype(NUMPY_DTYPES[dtype]).itemsize
        return self.cupy.ndarray(
            shape, NUMPY_DTYPES[dtype], buffer.data + offset * size, [s * size for s in strides]
        )

    @contextlib.contextmanager
    def watch_allocations(self, alignment=1):
        """Makes workspaces and new results start as NaN, between guard bands, at only that alignment."""
        cuda = self.cupy.cuda
        blocks = []

        def allocate(size):
            with cuda.using_allocator(self.cupy.get_default_memory_pool().malloc):
                blocks.append(self.upload(np.full(size + 2 * GUARD_BYTES + alignment, POISON, np.uint8)))
            return blocks[-1].data + GUARD_BYTES + alignment

        with cuda.using_allocator(allocate):
            yield
        for block in map(self.download, blocks):
            assert (block[:GUARD_BYTES] == POISON).all(), "wrote before the workspace"
            assert (block[-GUARD_BYTES:] == POISON).all(), "wrote past the workspace"


class WebGpuBackend(NumpyBackend):
    on_gpu = True
    has_float8 = has_float64 = False

    def __init__(self):
        if reason := why_no_webgpu():
            pytest.skip(reason)

    def upload(self, buffer):
        return rl.to_device(buffer, "webgpu")

    def download(self, buffer):
        return rl.to_numpy(buffer)

    def view(self, buffer, dtype, shape, strides, offset):
        if dtype == "float64" or dtype.startswith("float8"):
            pytest.skip(f"WebGPU has no {dtype}")
        dtype = np.dtype(NUMPY_DTYPES[dtype])
        strides = [stride * dtype.itemsize for stride in strides]
        return webgpu.strided_view(buffer, shape, strides, offset * dtype.itemsize, dtype)

    def export(self, array):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return (*describe(array.shape, array.dtype.name, "webgpu"), strides)

    @contextlib.contextmanager
    def watch_allocations(self, alignment=1):
        """Workspaces and new results start as NaN, between guard bands."""
        blocks, usual = [], _native.device_allocate

        def allocate(size):
            poison = np.full(size + 2 * GUARD_BYTES, POISON, np.uint8)
            blocks.append(webgpu.DeviceArray(*usual(poison.size), poison.shape, (1,), poison.dtype))
            _native.copy_to_device(blocks[-1]._address, poison.ctypes.data, poison.size)
            return blocks[-1], blocks[-1]._address + GUARD_BYTES

        with mock.patch.object(_native, "device_allocate", allocate):
            yield
        for block in blocks:
            assert (self.download(block[:GUARD_BYTES]) == POISON).all(), "wrote before the workspace"
            assert (self.download(block[-GUARD_BYTES:]) == POISON).all(), "wrote past the workspace"


def why_no_webgpu():
    found = devices("webgpu")
    return found[0].unusable_because if found else "this build has no WebGPU back end"


@functools.cache
def emulated():
    """Whether this build runs the GPU kernels in tests/emulator, which lists no device."""
    return not devices()


def sampling():
    """Whether to leave out most kernel configurations and the largest cases, as the emulator is slow."""
    return emulated() and not os.environ.get("RIDGELINE_TEST_EXHAUSTIVE")


def sampled(names, count):
    """All of them, or when sampling at most `count`, which the running test's name chooses."""
    if not sampling() or len(names) <= count:
        return names
    return random.Random(os.environ["PYTEST_CURRENT_TEST"] + str(names)).sample(names, count)


@functools.cache
def gpu():
    return next(
        (device for device in devices() if device.kind == "cuda" and not device.unusable_because), None
    )


def gpu_path():
    if emulated():
        return "portable" if os.environ.get("RIDGELINE_CUDA_PATH") == "portable" else "hopper"
    return gpu() and gpu().path


BACKENDS = {
    "numpy": NumpyBackend,
    "torch-cpu": lambda: TorchBackend("cpu"),
    "torch-cuda": lambda: TorchBackend("cuda"),
    "cupy": CupyBackend,
    "webgpu": WebGpuBackend,
}
