"""Puts values into a poisoned buffer, in a named layout, between guard bands."""

import numpy as np
import pytest

from harness.backends import GUARD_BYTES, POISON, NumpyBackend
from ridgeline._frameworks.ndarray import NUMPY_DTYPES

# "padded" and "transposed" keep 16-byte alignment, whatever the sizes; the rest are for the awkward paths.
LAYOUTS = ("dense", "padded", "transposed", "offset", "odd-pitch", "odd-transposed", "strided", "reversed")


def _strides(shape, layout, size):
    order = list(range(len(shape)))
    if "transposed" in layout:
        order[-2:] = order[-2:][::-1]
    elif layout == "batch-inside":
        order[-3:-1] = order[-3:-1][::-1]
    elif layout.startswith("channels-last") and len(shape) > 1:
        order.append(order.pop(1))
    strides = [0] * len(shape)
    stride = 2 if layout == "strided" else 1
    for position, axis in enumerate(reversed(order)):
        strides[axis] = -stride if layout == "reversed" else stride
        stride *= max(shape[axis], 1)
        if layout in ("padded", "transposed", "batch-inside", "channels-last-padded"):
            stride += 16 - stride % (16 if size == 1 else 8)
        elif layout.startswith("odd") and position == 0:
            stride += 1 + stride % 2
    return strides


class Placed:
    """`array` is the framework's view.

    With no values it is an output, and starts as NaN like its guard bands.
    """

    def __init__(self, backend, shape, dtype, layout="dense", values=None):
        if layout == "reversed" and not backend.negative_strides:
            pytest.skip("this framework has no negative strides")
        self.backend = backend
        self.dtype = dtype
        size = np.dtype(NUMPY_DTYPES[dtype]).itemsize
        strides = _strides(shape, layout, size)
        reach = sum(abs(stride) * max(extent - 1, 0) for stride, extent in zip(strides, shape, strict=True))
        start = GUARD_BYTES // size + (layout == "offset")
        self._place = (dtype, tuple(shape), strides, start + (reach if layout == "reversed" else 0))
        self._initial = np.full((start + reach + 1) * size + GUARD_BYTES, POISON, np.uint8)
        if values is not None:
            self.inside(self._initial)[...] = values
        self.reset()

    def reset(self):
        self.buffer = self.backend.upload(self._initial)
        self.array = self.backend.view(self.buffer, *self._place)

    def inside(self, host_buffer):
        return NumpyBackend().view(host_buffer, *self._place)

    def download(self):
        return self.backend.download(self.buffer)

    def assert_unchanged(self):
        assert np.array_equal(self.download(), self._initial), "an input was written to"

    def values_after_writing(self, host_buffer):
        """Returns the values as float64, after checking that nothing outside the array changed."""
        host_buffer = host_buffer.copy()
        values = self.inside(host_buffer).astype(np.float64)
        self.inside(host_buffer)[...] = self.inside(self._initial)
        assert np.array_equal(host_buffer, self._initial), "wrote outside the result"
        return values
