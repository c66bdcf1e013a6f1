"""A two-layer MLP, its float64 result, and running it."""

import ml_dtypes
import numpy as np

import ridgeline as rl
from harness import reference
from harness.placement import Placed
from ridgeline import _native
from ridgeline._frameworks.ndarray import NUMPY_DTYPES
from ridgeline._ops.gemm import mlp_attributes
from ridgeline._ops.options import forced_kernel, state
from ridgeline._ops.schema import INDEX_OF

NAMES = ("x", "w1", "b1", "w2", "b2", "residual")


class Trial:
    def __init__(
        self,
        backend,
        rows,
        inputs,
        hidden,
        outputs,
        dtype="float16",
        activation=None,
        residual=None,
        biases=True,
        layouts=None,
    ):
        self.backend, self.dtype, self.activation, self.residual = backend, dtype, activation, residual
        self._random = np.random.default_rng(inputs + hidden)
        self._layouts = layouts or {}
        self.inputs = {}
        halves = 2 if reference.is_gated(activation) else 1
        x = self._place("x", (*rows, inputs))
        accumulators = reference.matmul(
            x, self._place("w1", (halves * hidden, inputs), max(inputs, 1) ** -0.5).T
        )
        if biases:
            accumulators = accumulators.plus(self._place("b1", (halves * hidden,)))
        layer = reference.activate(accumulators, activation, "first")
        w2 = self._place("w2", (outputs, hidden), max(hidden, 1) ** -0.5)
        expected = reference.matmul(layer.value, w2.T)
        # The hidden layer's roundings add up like a random walk.
        rounding = 2 * float(ml_dtypes.finfo(NUMPY_DTYPES[dtype]).eps) * np.sqrt(layer.value**2 @ (w2**2).T)
        expected.error = expected.error + layer.error @ np.abs(w2).T + rounding
        if biases:
            expected = expected.plus(self._place("b2", (outputs,)))
        if residual:
            expected = expected.plus(
                self._place("residual", (outputs,) if residual == "row" else (*rows, outputs))
            )
        self.expected = expected
        self.out = (
            self.inputs.pop("residual")
            if residual == "out"
            else Placed(backend, (*rows, outputs), dtype, self._layouts.get("out", "dense"))
        )

    def _place(self, name, shape, spread=1.0):
        values = reference.rounded(spread * self._random.normal(size=shape), self.dtype)
        self.inputs[name] = Placed(self.backend, shape, self.dtype, self._layouts.get(name, "dense"), values)
        return values

    def _arrays(self):
        arrays = dict.fromkeys(NAMES) | {name: placed.array for name, placed in self.inputs.items()}
        return {**arrays, "residual": self.out.array} if self.residual == "out" else arrays

    def call(self, out, **replaced):
        return rl.mlp(**{**self._arrays(), **replaced}, activation=self.activation, out=out)

    def kernels(self):
        inputs = tuple(
            None if array is None else self.backend.export(array) for array in self._arrays().values()
        )
        out = self.backend.export(self.out.array)
        return [
            name
            for name, _ in _native.kernels(
                INDEX_OF["mlp"], inputs, out, mlp_attributes(self.activation), state.values
            )
        ]

    def fused_kernels(self):
        """Lists the fused kernels. Under `batch_invariant`, every MLP that can be fused is."""
        with rl.options(batch_invariant=True):
            return [name for name in self.kernels() if name.startswith("fused")]

    def run(self, kernel=""):
        """Calls the operation on a freshly poisoned output, and judges it. Returns the result."""
        self.out.reset()
        with forced_kernel(kernel), self.backend.watch_allocations():
            assert self.call(self.out.array) is self.out.array
        got = self.out.values_after_writing(self.out.download())
        reference.assert_matches(got, self.expected, self.dtype)
        for placed in self.inputs.values():
            placed.assert_unchanged()
        return got

    def run_each_kernel(self):
        for name in ("", *self.fused_kernels(), *(["fallback"] if self.backend.on_cuda else [])):
            self.run(name)
