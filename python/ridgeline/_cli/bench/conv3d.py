"""The `conv3d` suite: the layers of Wan's VAE decoder, as it makes four frames of 480x832 from its cache."""

import math
from dataclasses import dataclass

import ridgeline
from ridgeline import _native
from ridgeline._cli.bench.attention import CUDNN
from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._cli.bench.workload import OURS, Case, Cost, Operands
from ridgeline._ops.conv import conv3d_attributes
from ridgeline._ops.devices import Device
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, Array, describe


@dataclass(frozen=True)
class Conv3d:
    """A convolution of one channels-last video, padded in space. `frames` are those of the result."""

    frames: int
    height: int
    width: int
    channels: int
    filters: int
    side: int = 3  # Of a filter, in space. It has three frames.
    dtype: str = "bfloat16"

    @property
    def name(self) -> str:
        video = f"{self.frames}x{self.height}x{self.width}"
        return f"{video} x {self.channels}>{self.filters}, 3x{self.side}x{self.side}"

    @property
    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of x, the weight and the result, with the channels last."""
        return (
            (1, self.frames + 2, self.height, self.width, self.channels),
            (self.filters, 3, self.side, self.side, self.channels),
            (1, self.frames, self.height, self.width, self.filters),
        )

    @property
    def _padding(self) -> tuple[int, int, int]:
        return 0, self.side // 2, self.side // 2

    @property
    def cost(self) -> Cost:
        x, weight, result = map(math.prod, self._shapes)
        size = 4 if self.dtype == "float32" else 2
        return Cost(2.0 * result * weight / self.filters, size * (x + weight), size * result)

    def operands(self, library: Library) -> Operands:
        x, weight, _ = self._shapes
        return {
            "x": library.normal(x, self.dtype),
            "weight": library.normal(weight, self.dtype, math.prod(weight[1:]) ** -0.5),
            "bias": library.normal((self.filters,), self.dtype),
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        """The peer is timed without the bias."""
        x, weight = (operands[name].movedim(-1, 1) for name in ("x", "weight"))
        library.xp.backends.cudnn.benchmark = True
        return {
            OURS: lambda: ridgeline.conv3d(x, weight, operands["bias"], padding=self._padding),
            "torch" if device.kind == "cpu" else CUDNN: lambda: library.xp.conv3d(
                x, weight, padding=self._padding
            ),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """Checks the top rows, whose values are near 1 in size."""
        rows = min(self.height - 1, 20)
        x, weight = (operands[name].movedim(-1, 1) for name in ("x", "weight"))
        expected = library.xp.conv3d(
            x[..., : rows + 1, :].double(), weight.double(), operands["bias"].double(), padding=self._padding
        )
        unit = 2.0**-14 if self.dtype == "float32" else 2.0**-7
        return bool(
            (
                (result[..., :rows, :] - expected[..., :rows, :]).abs()
                <= unit * (expected[..., :rows, :].abs() + 3)
            ).all()
        )

    def kernel(self, device: Device) -> str:
        def described(shape: tuple[int, ...]) -> tuple[object, ...]:
            order = (0, 4, 1, 2, 3)
            dense = describe(tuple(shape[axis] for axis in order), self.dtype, device.kind, device.index)
            return (*dense, tuple(math.prod(shape[axis + 1 :]) for axis in order))

        x, weight, out = map(described, self._shapes)
        attributes = conv3d_attributes(padding=self._padding)
        return _native.kernels(INDEX_OF["conv3d"], (x, weight, None, None), out, attributes, state.values)[0][
            0
        ]


def conv3d_cases(device: Device, _seed: int) -> list[Case]:
    if device.kind == "cpu":
        return [Case("vae", Conv3d(2, 16, 24, 32, 32, dtype="float32"), needs_torch=True)]
    layers = [
        Conv3d(1, 60, 104, 16, 384),
        Conv3d(1, 60, 104, 384, 384),
        Conv3d(1, 60, 104, 384, 768, 1),
        Conv3d(2, 120, 208, 192, 384),
        Conv3d(2, 120, 208, 384, 384),
        Conv3d(2, 120, 208, 384, 768, 1),
        Conv3d(4, 240, 416, 192, 192),
        Conv3d(4, 480, 832, 96, 96),
        Conv3d(4, 480, 832, 96, 3),
    ]
    return [Case("vae", layer, needs_torch=True) for layer in layers]
