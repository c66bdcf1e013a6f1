"""A convolution as data, its float64 result, and running it."""

import random
import zlib
from dataclasses import dataclass, field, fields

import ml_dtypes
import numpy as np

import ridgeline as rl
from harness import reference
from harness.placement import Placed
from ridgeline import _native
from ridgeline._frameworks.ndarray import NUMPY_DTYPES
from ridgeline._ops.conv import conv_attributes
from ridgeline._ops.options import forced_kernel, state
from ridgeline._ops.schema import INDEX_OF

DTYPES = ("float16", "bfloat16", "float32")
# Winograd's rounding error, as a multiple of a direct convolution's over the largest neighbouring inputs.
WINOGRAD_GROWTH = 4


@dataclass(frozen=True)
class Case:
    channels: int = 64
    filters: int = 64
    size: tuple = (9, 11)
    images: int = 2
    taps: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple | str = (1, 1)
    dilation: tuple = (1, 1)
    groups: int = 1
    upsample: int = 1
    dtype: str = "float16"
    bias: str | None = "shared"  # Or "per image".
    activation: str | None = None
    residual: str | None = None  # "whole", "out" or "per image".
    algorithm: str = "direct"
    layout: str = "channels-last"
    gain: bool = False
    layouts: dict = field(default_factory=dict)  # The layouts of the arrays that differ from `layout`.

    def __str__(self):
        values = ((f.name, getattr(self, f.name), f.default) for f in fields(self))
        return ",".join(
            f"{name}={value}" for name, value, default in values if value not in (default, {})
        ).replace(" ", "")


def drawn_case(seed):
    rng = random.Random(seed)

    def pair(*choices):
        return rng.choice(choices), rng.choice(choices)

    groups, channels = rng.choice(
        [(1, 3), (1, 4), (1, 40), (1, 64), (1, 136), (2, 64), (3, 5), (16, 1), (5, 1)]
    )
    taps, dilation, stride = pair(1, 2, 3, 3, 5, 7), pair(1, 1, 2, 3), pair(1, 1, 2, 3)
    return Case(
        groups * channels,
        groups * rng.choice((1, 1, 2, 24, 70) if groups < 5 else (1, 1, 3)),
        tuple((count - 1) * step + rng.randint(1, 14) for count, step in zip(taps, dilation, strict=True)),
        rng.randint(1, 3),
        taps,
        stride,
        "same" if stride == (1, 1) and rng.random() < 0.5 else pair(0, 1, 2, 4),
        dilation,
        groups,
        rng.choice((1, 1, 1, 2)),
        rng.choice(DTYPES),
        rng.choice((None, "shared", "per image")),
        rng.choice((None, "relu", "silu")),
        rng.choice((None, None, "whole", "out", "per image")),
        layout=rng.choice(("channels-last", "channels-last", "dense")),
    )


def windows_of(case, x):
    """Returns im2col's [images, groups, windows, channels x filter area], and the result's H and W."""
    x = x.repeat(case.upsample, 2).repeat(case.upsample, 3)
    reach = [(taps - 1) * dilation for taps, dilation in zip(case.taps, case.dilation, strict=True)]
    sides = (
        [(span // 2, span - span // 2) for span in reach]
        if case.padding == "same"
        else [(side, side) for side in case.padding]
    )
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), *sides]), [span + 1 for span in reach], (2, 3)
    )
    windows = windows[:, :, :: case.stride[0], :: case.stride[1], :: case.dilation[0], :: case.dilation[1]]
    size = windows.shape[2:4]
    channels = case.channels // case.groups
    windows = windows.reshape(
        case.images, case.groups, channels, size[0] * size[1], case.taps[0] * case.taps[1]
    )
    return windows.swapaxes(2, 3).reshape(
        case.images, case.groups, size[0] * size[1], channels * case.taps[0] * case.taps[1]
    ), size


class Trial:
    def __init__(self, backend, case, tf32=False):
        self.backend = backend
        self.case = case
        self._random = np.random.default_rng(zlib.crc32(str(case).encode()))
        self.inputs = {}
        k = case.channels // case.groups * case.taps[0] * case.taps[1]
        x = self._place("x", (case.images, case.channels, *case.size))
        weight = self._place(
            "weight", (case.filters, case.channels // case.groups, *case.taps), max(k, 1) ** -0.5
        )
        windows, size = windows_of(case, x)
        accumulators = reference.matmul(
            windows,
            weight.reshape(case.groups, case.filters // case.groups, k).swapaxes(1, 2),
            low_precision=tf32,
        )
        shape = (case.images, case.filters, *size)
        value, error = (
            array.swapaxes(2, 3).reshape(shape) for array in (accumulators.value, accumulators.error)
        )
        if case.algorithm != "direct" and not backend.on_gpu:
            error = WINOGRAD_GROWTH * error.max((2, 3), keepdims=True)
        elif case.algorithm != "direct":
            # Transformed inputs and filters are rounded to their type, and x is of unit size.
            norms = np.sqrt((weight * weight).sum((1, 2, 3)))[:, None, None]
            error = error + WINOGRAD_GROWTH * float(ml_dtypes.finfo(NUMPY_DTYPES[case.dtype]).eps) * norms
        expected = reference.Bounded(value, error)
        if case.gain:
            gain = self._place("gain", shape[1:2])[:, None, None]
            # The gain may be rounded into a copy of the weight.
            norms = np.sqrt((weight * weight).sum((1, 2, 3)))[:, None, None]
            rounding = 2 * float(ml_dtypes.finfo(NUMPY_DTYPES[case.dtype]).eps) * norms
            expected = reference.Bounded(value * gain, (error + rounding) * np.abs(gain))
        if case.bias:
            bias = self._place("bias", shape[1:2] if case.bias == "shared" else shape[:2])
            expected = expected.plus(bias[..., None, None])
        expected = reference.activate(expected, case.activation, None)
        if case.residual:
            expected = expected.plus(
                self._place("residual", (*shape[:2], 1, 1) if case.residual == "per image" else shape)
            )
        self.expected = reference.after_residual(expected, case.activation)
        self.out = (
            self.inputs.pop("residual")
            if case.residual == "out"
            else Placed(backend, shape, case.dtype, self._layout("out"))
        )

    def _layout(self, name):
        return self.case.layouts.get(name, "dense" if name in ("bias", "gain") else self.case.layout)

    def _place(self, name, shape, spread=1.0):
        values = reference.rounded(spread * self._random.normal(size=shape), self.case.dtype)
        self.inputs[name] = Placed(self.backend, shape, self.case.dtype, self._layout(name), values)
        return values

    @property
    def _settings(self):
        names = ("stride", "padding", "dilation", "groups", "upsample", "activation", "algorithm")
        return {name: getattr(self.case, name) for name in names}

    def _arrays(self):
        arrays = {name: placed.array for name, placed in self.inputs.items()}
        return {**arrays, "residual": self.out.array} if self.case.residual == "out" else arrays

    def call(self, out, **replaced):
        return rl.conv2d(**{**self._arrays(), **self._settings, **replaced}, out=out)

    def kernels(self):
        """Every kernel that can run this under the current options, the planned one first."""
        arrays = {name: self.backend.export(array) for name, array in self._arrays().items()}
        inputs = tuple(map(arrays.get, ("x", "weight", "bias", "residual", "transformed", "gain")))
        out = self.backend.export(self.out.array)
        return [
            name
            for name, _ in _native.kernels(
                INDEX_OF["conv2d"], inputs, out, conv_attributes(**self._settings), state.values
            )
        ]

    def run(self, kernel="", **replaced):
        """Calls the operation on a freshly poisoned output, and judges it. Returns the result."""
        self.out.reset()
        with forced_kernel(kernel), self.backend.watch_allocations():
            assert self.call(self.out.array, **replaced) is self.out.array
        got = self.out.values_after_writing(self.out.download())
        try:
            reference.assert_matches(got, self.expected, self.case.dtype)
        except AssertionError as error:
            raise AssertionError(f"{self.case} with kernel '{kernel}': {error}") from None
        for placed in self.inputs.values():
            placed.assert_unchanged()
        return got

    def run_each_route(self):
        """Runs the best kernel of each family."""
        best = {}
        for name in self.kernels():
            best.setdefault(name.split()[0], name)
        for name in best.values() or [""]:
            self.run(name)
        return list(best)
