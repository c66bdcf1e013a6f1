"""The workload of the `conv` suite."""

import itertools
from dataclasses import dataclass
from typing import Literal

import ridgeline
from ridgeline import _native
from ridgeline._cli.bench.attention import CUDNN
from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.conv import conv_attributes
from ridgeline._ops.devices import Device
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, Array, describe


def channels_last(array: Array) -> Array:
    """Views [N, H, W, C] as [N, C, H, W]."""
    return array.swapaxes(1, 3).swapaxes(2, 3)


def is_close(library: Library, got: Array, expected: Array, growth: float = 1) -> bool:
    """Compares a float16 or float32 result whose values are near 1 in size, and fails on a NaN."""
    relative = 2.0**-10 if got.itemsize == 2 else 2.0**-14
    return bool((abs(library.float64(got) - expected) <= relative * (abs(expected) + growth)).all())


@dataclass(frozen=True)
class Conv:
    """A convolution with a bias, on square images. The padding keeps their size at a stride of 1."""

    images: int
    side: int
    channels: int
    filters: int
    taps: int = 3  # The filter size. The field's name is a key in saved results.
    stride: int = 1
    groups: int = 1
    dtype: str = "float16"
    upsample: int = 1
    algorithm: Literal["auto", "direct", "winograd"] = "auto"

    @property
    def name(self) -> str:
        return (
            f"{self.images} x {self.side}x{self.side} x {self.channels}>{self.filters}"
            + f", {self.taps}x{self.taps}"
            + (f" stride {self.stride}" if self.stride > 1 else "")
            + (f" in {self.groups} groups" if self.groups > 1 else "")
            + (f" upsampled {self.upsample}x" if self.upsample > 1 else "")
            + (", Winograd" if self.algorithm == "winograd" else "")
        )

    @property
    def _result_side(self) -> int:
        return (self.side * self.upsample - 1) // self.stride + 1

    @property
    def cost(self) -> Cost:
        size = 4 if self.dtype == "float32" else 2
        windows, weights = (
            self.images * self._result_side**2,
            self.filters * self.taps**2 * self.channels // self.groups,
        )
        return Cost(
            2.0 * windows * weights,
            size * (self.images * self.side**2 * self.channels + weights),
            size * windows * self.filters,
        )

    @property
    def _settings(self) -> tuple[int, int, int, int]:
        return self.stride, self.taps // 2, 1, self.groups

    def _shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (self.images, self.side, self.side, self.channels), (
            self.filters,
            self.taps,
            self.taps,
            self.channels // self.groups,
        )

    def operands(self, library: Library) -> Operands:
        x, weight = self._shapes()
        return {
            "x": library.normal(x, self.dtype),
            "weight": library.normal(weight, self.dtype, weight[3] ** -0.5 / self.taps),
            "bias": library.normal((self.filters,), self.dtype),
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        """On a GPU, cuDNN is timed without the bias, and ridgeline without a prepared weight."""
        x, weight, bias = channels_last(operands["x"]), channels_last(operands["weight"]), operands["bias"]
        ours = ridgeline.prepare(weight, ridgeline.conv2d) if device.kind == "cpu" else weight
        calls: dict[str, Call] = {
            OURS: lambda: ridgeline.conv2d(
                x, ours, bias, *self._settings, upsample=self.upsample, algorithm=self.algorithm
            )
        }
        if library.name != "torch":
            return calls
        functional = library.xp.nn.functional

        def conv2d(images: Array, *others: Array) -> Array:
            if self.upsample > 1:
                images = functional.interpolate(images, scale_factor=self.upsample)
            return functional.conv2d(images, *others)

        if device.kind != "cpu":
            library.xp.backends.cudnn.benchmark = True
            return {**calls, CUDNN: lambda: conv2d(x, weight, None, *self._settings)}
        planes = x.contiguous(), weight.contiguous()
        return {
            **calls,
            "torch": lambda: conv2d(x, weight, bias, *self._settings),
            "torch nchw": lambda: conv2d(*planes, bias, *self._settings),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        x, weight, bias = map(library.float64, operands.values())
        padding, reach = self.taps // 2, self._result_side * self.stride
        side = self.side * self.upsample
        padded = library.float64(
            library.empty((self.images, side + 2 * padding, side + 2 * padding, self.channels), self.dtype)
        )
        padded[...] = 0
        for y, column in itertools.product(range(padding, padding + self.upsample), repeat=2):
            padded[:, y : padding + side : self.upsample, column : padding + side : self.upsample] = x
        accumulators = 0
        for y, column in itertools.product(range(self.taps), repeat=2):
            seen = padded[:, y : y + reach : self.stride, column : column + reach : self.stride]
            rows = seen.reshape(-1, self.groups, weight.shape[3]).swapaxes(0, 1)
            accumulators = accumulators + rows @ weight[:, y, column].reshape(
                self.groups, -1, weight.shape[3]
            ).swapaxes(1, 2)
        expected: Array = accumulators
        expected = expected.swapaxes(0, 1).reshape(
            self.images, self._result_side, self._result_side, self.filters
        )
        # Winograd's transforms round to 16 bits, which a direct convolution never does.
        growth = 3 if self.algorithm == "winograd" and self.dtype != "float32" else 1
        return is_close(library, result, channels_last(expected + bias), growth)

    def kernel(self, device: Device) -> str:
        def described(images: int, height: int, width: int, channels: int) -> tuple[object, ...]:
            strides = (height * width * channels, 1, width * channels, channels)
            return (
                *describe((images, channels, height, width), self.dtype, device.kind, device.index),
                strides,
            )

        x, weight = (described(*shape) for shape in self._shapes())
        out = described(self.images, self._result_side, self._result_side, self.filters)
        bias = describe((self.filters,), self.dtype, device.kind, device.index)
        return _native.kernels(
            INDEX_OF["conv2d"],
            (x, weight, bias, None, None, None),
            out,
            conv_attributes(*self._settings, self.upsample, None, self.algorithm),
            state.values,
        )[0][0]
