"""Profiles PyTorch's operators on sampled shapes for which it has slower kernels than networks usually meet.

    python tools/tune/record_passes.py SEED COUNT TRACE.json.gz [KIND ...]

The trace has COUNT shapes of each kind, or of those that are named.
It prints the ratio of the measured time to `vendor`'s for each.
"""

import gzip
import json
import math
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from tracing import trace_of

import ridgeline
from ridgeline._cli.tools import files
from ridgeline._cli.tools.traces import read_trace

DEVICE, MOST_VALUES = ("cuda", 3e8) if torch.cuda.is_available() else ("cpu", 1e6)

Call = Callable[[], object]


def between(rng: random.Random, least: float, most: float) -> int:
    return max(1, round(math.exp(rng.uniform(math.log(least), math.log(most)))))


def length(rng: random.Random, least: int, most: int) -> int:
    """Half of the lengths fill whole vectors, and most of the others are odd."""
    return between(rng, least, most) // 8 * 8 + rng.choice((0, 0, 0, 0, 1, 1, 2, 4))


def count_of(rng: random.Random, values_each: int) -> int:
    return max(1, between(rng, MOST_VALUES / 300, MOST_VALUES) // values_each)


def normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def softmax(rng: random.Random) -> Call:
    """A warp takes each short row, and a block each long one. Only aligned rows are loaded as vectors."""
    columns = length(rng, 40, 40000)
    x = normal(count_of(rng, columns), columns, dtype=rng.choice((torch.bfloat16,) * 3 + (torch.float32,)))
    return lambda: x.softmax(-1)


def layer_norm(rng: random.Random) -> Call:
    columns = length(rng, 64, 8192)
    x, weight = normal(count_of(rng, columns), columns), normal(columns)
    return lambda: functional.layer_norm(x, (columns,), weight, weight)


def attention_products(rng: random.Random) -> Call:
    """Scores with rows of an odd length are the result of the first, and an operand of the second."""
    tokens, size = length(rng, 8, min(8000, int(MOST_VALUES**0.5))), rng.choice((32, 64, 80, 128))
    q = normal(min(count_of(rng, tokens * max(tokens, size)), 50000), tokens, size)
    return lambda: torch.bmm(torch.bmm(q, q.mT), q)


def concatenation(rng: random.Random) -> Call:
    """A class token goes before the others, which may be a slice."""
    images, columns = between(rng, 1, 32), length(rng, 64, 2048)
    x = normal(images, 1 + count_of(rng, 4 * images * columns), columns)
    parts = [normal(images, 1, columns), rng.choice((x, x[:, 1:]))]
    return lambda: torch.cat(parts, 1)


def transposition(rng: random.Random) -> Call:
    rows, columns = between(rng, 4, 1000), between(rng, 4, 1000)
    x = normal(count_of(rng, 4 * rows * columns), rows, columns)
    return lambda: x.mT.contiguous()


def strided_product(rng: random.Random) -> Call:
    """Every other value times a table that all heads share, as in a rotary embedding."""
    heads, size = between(rng, 4, 40), rng.choice((64, 128))
    x = normal(count_of(rng, 4 * heads * size), heads, size)
    part, table = rng.choice((x[..., ::2], x[..., : size // 2])), normal(len(x), 1, size // 2)
    return lambda: part * table


def rms_norm(rng: random.Random) -> Call:
    columns = between(rng, 8, 1024) * 8
    x, weight = normal(count_of(rng, 2 * columns), columns), normal(columns)
    return lambda: functional.rms_norm(x, (columns,), weight)


def group_norm(rng: random.Random) -> Call:
    """A block takes each group of each image, so a few large images leave most of the GPU idle."""
    images, channels = between(rng, 1, 8), 32 * between(rng, 2, 40)
    x, weight = normal(images, channels, 16 * count_of(rng, 48 * images * channels)), normal(channels)
    return lambda: functional.group_norm(x, 32, weight, weight)


def tall_linear(rng: random.Random) -> Call:
    """Many rows and a small weight are bound by memory."""
    columns, depth = (32 * between(rng, 2, 32) for _ in range(2))
    x, weight = normal(count_of(rng, (columns + depth) // 2), depth), normal(columns, depth)
    bias = normal(columns)
    return lambda: functional.linear(x, weight, bias)


def mixed_product(rng: random.Random) -> Call:
    """A float32 table times 16-bit values, which is both a cast and a broadcast."""
    heads, size = between(rng, 4, 40), rng.choice((64, 128))
    x = normal(count_of(rng, 8 * heads * size), heads, size)
    table = normal(len(x), 1, size, dtype=torch.float32)
    return lambda: x * table


def middle_sum(rng: random.Random) -> Call:
    terms, columns = between(rng, 2, 200), 8 * between(rng, 8, 512)
    x = normal(count_of(rng, 4 * terms * columns), terms, columns)
    return lambda: x.sum(1)


def video(rng: random.Random, channels: int, share: int) -> Any:
    frames = between(rng, 3, 9)
    side = max(4, round(count_of(rng, share * channels * frames) ** 0.5))
    return normal(1, frames, side, side, channels).movedim(-1, 1)


def conv3d(rng: random.Random) -> Call:
    channels, filters = (32 * between(rng, 1, 16) for _ in range(2))
    x, weight = video(rng, channels, 4), normal(filters, 3, 3, 3, channels).movedim(-1, 1)
    return lambda: functional.conv3d(x, weight)


def frame_concatenation(rng: random.Random) -> Call:
    """Arrays of five axes are copied one by one."""
    x = video(rng, 32 * between(rng, 1, 16), 4)
    return lambda: torch.cat([x[:, :, -2:], x], 2)


def transposing_concatenation(rng: random.Random) -> Call:
    """One row-major part makes the result row-major, and the channels-last part is read with long strides."""
    x = video(rng, 32 * between(rng, 1, 16), 2)
    x = rng.choice((x, x[0].transpose(0, 1)))
    parts = [x[:, :, :1].contiguous(), x]
    return lambda: torch.cat(parts, 2)


def large_conv3d(rng: random.Random) -> Call:
    """A decoder's last layers have few channels, and videos that are far larger than L2."""
    channels, frames = rng.choice((16, 32, 48, 96, 160, 224)), between(rng, 3, 9)
    side = max(4, round((between(rng, MOST_VALUES / 8, MOST_VALUES) / channels / frames) ** 0.5))
    x = normal(1, frames, side, side, channels).movedim(-1, 1)
    weight = normal(rng.choice((channels, 32 * between(rng, 1, 8))), 3, 3, 3, channels).movedim(-1, 1)
    return lambda: functional.conv3d(x, weight)


def upsampling(rng: random.Random) -> Call:
    x = video(rng, 32 * between(rng, 1, 16), 16)[0].transpose(0, 1)
    x = rng.choice((x, x.contiguous())).to(rng.choice((torch.bfloat16, torch.float32)))
    return lambda: functional.interpolate(x, scale_factor=2)


KINDS = (
    *(
        softmax,
        layer_norm,
        attention_products,
        concatenation,
        transposition,
        strided_product,
        rms_norm,
        group_norm,
    ),
    *(tall_linear, mixed_product, middle_sum, conv3d, frame_concatenation, upsampling),
    *(transposing_concatenation, large_conv3d),
)


def main() -> None:
    rng, count, path = random.Random(int(sys.argv[1])), int(sys.argv[2]), Path(sys.argv[3])
    kinds = [{kind.__name__: kind for kind in KINDS}[name] for name in sys.argv[4:]] or KINDS
    calls = [kind(rng) for kind in kinds for _ in range(count)]

    def run_all() -> None:
        for call in calls:
            call()

    trace_of(run_all)
    path.write_bytes(gzip.compress(json.dumps(trace_of(run_all)).encode()))
    measured = read_trace(files.read_bytes(path), path).microseconds
    for operation, microseconds in zip(ridgeline.simulate(path)["ops"], measured, strict=True):
        ratio = microseconds / operation["us"]
        print(f"{ratio:6.2f} {microseconds:9.1f} us ", operation["name"], operation["shapes"])


if __name__ == "__main__":
    main()
