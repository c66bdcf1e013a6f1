"""A GEMM as data, and running it."""

import zlib
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

import ridgeline as rl
from harness import quantized, reference
from harness.placement import Placed
from ridgeline import _native
from ridgeline._ops.gemm import linear_attributes
from ridgeline._ops.options import forced_kernel, state
from ridgeline._ops.schema import INDEX_OF
from ridgeline._quantized import map_arrays


@dataclass(frozen=True)
class Gemm:
    """For `linear`, `a` is x and `b` the weight. `addend` is the residual, or addmm's c."""

    operation: str
    a: tuple
    b: tuple
    dtype: str = "bfloat16"
    bias: tuple | None = None
    addend: tuple | None = None
    activation: Any = None
    gate_layout: str = "first"
    alpha: float = 1.0
    beta: float = 1.0
    out_dtype: str | None = None
    term_dtype: str | None = None  # The dtype of the bias and the addend.
    in_place: bool = False  # `out` is the addend.
    integers: bool = True  # Small integers, which accumulate exactly. Otherwise the values are normals.
    a_scheme: quantized.Scheme | None = None
    b_scheme: quantized.Scheme | None = None
    fast_accum: bool = False
    layouts: dict = field(default_factory=dict)

    def __str__(self):
        values = ((f.name, getattr(self, f.name), f.default) for f in fields(self))
        return ",".join(
            f"{name}={value}" for name, value, default in values if value not in (default, {})
        ).replace(" ", "")


def linear(m, n, k, dtype="bfloat16", *, residual=False, **settings):
    """Makes a `linear` case with a bias, and a result of m x n."""
    rows = 2 * n if reference.is_gated(settings.get("activation")) else n
    return Gemm(
        "linear", (m, k), (rows, k), dtype, bias=(rows,), addend=(m, n) if residual else None, **settings
    )


class Trial:
    def __init__(self, backend, case, tf32=False):
        self.backend = backend
        self.case = case
        self._random = np.random.default_rng(zlib.crc32(str(case).encode()))
        self.inputs = {}
        term_dtype = case.term_dtype or case.dtype
        a = self._sample("a", case.a, case.dtype)
        b = self._sample("b", case.b, case.dtype, scale=max(case.a[-1], 1) ** -0.5)
        low_precision = tf32 or (backend.on_gpu and quantized.multiplies_in_fp8(case.a_scheme, case.b_scheme))
        expected = reference.matmul(a, b.T if case.operation == "linear" else b, case.alpha, low_precision)
        if case.bias is not None:
            expected = expected.plus(self._sample("bias", case.bias, term_dtype))
        expected = reference.activate(expected, case.activation, case.gate_layout)
        if case.addend is not None:
            expected = expected.plus(case.beta * self._sample("addend", case.addend, term_dtype))
        expected = reference.after_residual(expected, case.activation)
        self.expected = reference.Bounded(np.asarray(expected.value), np.asarray(expected.error))

        shape, layout = self.expected.value.shape, case.layouts.get("out", "dense")
        self.out = (
            self.inputs.pop("addend")
            if case.in_place
            else Placed(backend, shape, case.out_dtype or case.dtype, layout)
        )
        self._verified = None

    def _sample(self, name, shape, dtype, scale=1.0):
        if (scheme := getattr(self.case, f"{name}_scheme", None)) is not None:
            parts, values = quantized.sample(self._random, shape, scheme, self.case.integers, scale)
            layouts = (self.case.layouts.get(key, "dense") for key in (name, f"{name}_scales"))
            self.inputs[name] = quantized.PlacedQuantized(self.backend, scheme, parts, *layouts)
            return values
        values = (
            self._random.integers(-3, 4, shape)
            if self.case.integers
            else scale * self._random.normal(size=shape)
        )
        values = reference.rounded(values, dtype)
        self.inputs[name] = Placed(self.backend, shape, dtype, self.case.layouts.get(name, "dense"), values)
        return values

    def _arrays(self):
        placed = self.inputs | ({"addend": self.out} if self.case.in_place else {})
        return [placed[name].array if name in placed else None for name in ("a", "b", "bias", "addend")]

    def call(self, out):
        case = self.case
        a, b, bias, addend = self._arrays()
        if case.operation == "matmul":
            return rl.matmul(a, b, out=out, out_dtype=case.out_dtype)
        if case.operation == "addmm":
            return rl.addmm(addend, a, b, alpha=case.alpha, beta=case.beta, out=out, out_dtype=case.out_dtype)
        settings = {
            "activation": case.activation,
            "gate_layout": case.gate_layout,
            "out_dtype": case.out_dtype,
            "fast_accum": case.fast_accum,
        }
        return rl.linear(a, b, bias, residual=addend, out=out, **settings)

    def kernels(self):
        """Every kernel that can run this `linear` under the current options, the planned one first."""
        inputs = tuple(map_arrays(self.backend.export, array) for array in (*self._arrays(), None))
        attributes = linear_attributes(
            self.case.activation, self.case.gate_layout, None, fast_accum=self.case.fast_accum
        )
        out = self.backend.export(self.out.array)
        return [
            name for name, _ in _native.kernels(INDEX_OF["linear"], inputs, out, attributes, state.values)
        ]

    def run(self, kernel=""):
        """Calls the operation on a freshly poisoned output, and judges it. Returns the result's bytes."""
        self.out.reset()
        with forced_kernel(kernel), self.backend.watch_allocations():
            assert self.call(self.out.array) is self.out.array
        try:
            return self.judge()
        except AssertionError as error:
            raise AssertionError(f"{self.case} with kernel '{kernel}': {error}") from None

    def judge(self):
        written = self.out.download()
        if not np.array_equal(written, self._verified):
            exact = self.case.integers and self.case.activation in (None, "relu", "add_relu")
            reference.assert_matches(
                self.out.values_after_writing(written), self.expected, self.out.dtype, exact
            )
            for placed in self.inputs.values():
                placed.assert_unchanged()
            self._verified = written
        return written
