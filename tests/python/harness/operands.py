"""Placed arguments together with their real values, for tests of the grouped operations."""

import contextlib

import numpy as np

from harness import quantized, reference
from harness.placement import Placed
from ridgeline import _native
from ridgeline._ops.options import forced_kernel, state
from ridgeline._ops.schema import INDEX_OF
from ridgeline._quantized import map_arrays


@contextlib.contextmanager
def forcing(kernel):
    """Forces a kernel, and adds its name to any failure."""
    try:
        with forced_kernel(kernel):
            yield
    except (AssertionError, RuntimeError) as error:
        error.add_note(f"with kernel '{kernel}'")
        raise


class Operands:
    """With `integers`, the values are small integers, so that accumulation is exact."""

    def __init__(self, backend, integers=False):
        self.backend, self.integers = backend, integers
        self.random = np.random.default_rng(0)
        self._inputs = []

    def sample(self, shape, storage, layout="dense", scale=1.0):
        """Returns the framework's array, and its dequantised values. `storage` is a dtype or a Scheme."""
        if isinstance(storage, quantized.Scheme):
            parts, real = quantized.sample(self.random, shape, storage, self.integers, scale)
            self._inputs.append(quantized.PlacedQuantized(self.backend, storage, parts, layout))
            return self._inputs[-1].array, real
        sampled = (
            self.random.integers(-3, 4, shape) if self.integers else self.random.normal(size=shape) * scale
        )
        real = reference.rounded(sampled, storage)
        return self.place(real, storage, layout), real

    def place(self, values, dtype, layout="dense"):
        values = np.asarray(values)
        self._inputs.append(Placed(self.backend, values.shape, dtype, layout, values))
        return self._inputs[-1].array

    def kernels(self, operation, inputs, shape, dtype, attributes):
        """Lists the kernels that can run the operation's first GEMM, the planned one first."""
        exported = tuple(map_arrays(self.backend.export, array) for array in inputs)
        out = self.backend.export(Placed(self.backend, shape, dtype).array)
        kernels = _native.kernels(INDEX_OF[operation], exported, out, attributes, state.values)
        return [name for name, _ in kernels]

    def kernels_of(self, tile, *call):
        return list(filter(tile.runs, self.kernels(*call)))

    def result_of(self, call, shape, dtype, layout="dense"):
        """Returns what call(out) writes, after checking that nothing else changed."""
        out = Placed(self.backend, shape, dtype, layout)
        with self.backend.watch_allocations():
            assert call(out.array) is out.array
        for placed in self._inputs:
            placed.assert_unchanged()
        return out.values_after_writing(out.download())
