"""The schemes that `quantize` makes, and judging its bytes."""

from itertools import product

import numpy as np

import ridgeline as rl
from harness import reference
from harness.placement import Placed
from harness.quantized import INT4, MXFP4, NVFP4, PlacedQuantized, Scheme, quantized_parts

SCALE_FORMATS = {"float32": "float32", "uint8": "ue8m0", "int32": "ue8m0_packed", "float8_e4m3fn": "e4m3"}
SCALE_FORMATS |= {"float16": "float16", "bfloat16": "bfloat16"}
SCHEMES = [
    *(
        Scheme(format, block, scales)
        for (format, scales), block in product(
            [("fp8_e4m3", "float32"), ("fp8_e5m2", "uint8"), ("fp8_e4m3", "int32")],
            [(1, 128), (128, 128), (1, -1), (-1, -1), (128, 1), (1, 32), (3, 50)],
        )
    ),
    MXFP4,
    NVFP4,
    INT4,
    Scheme("int4", (2, 1), "float16"),
    Scheme("int8", (1, -1)),
    Scheme("mxfp4", (32, 1), "int32"),
    Scheme("mxfp4", (1, 512)),
    Scheme("nvfp4", (1, 6), "float8_e4m3fn", global_scale=True),
]


def varied(shape, dtype):
    """Rows of very different sizes."""
    random = np.random.default_rng(len(shape))
    return reference.rounded(
        random.normal(size=shape) * 2.0 ** random.integers(-10, 10, (*shape[:-1], 1)), dtype
    )


def check_quantize(backend, x, dtype, scheme, layouts=("dense",) * 3, power_of_two=False):
    expected = quantized_parts(x, scheme, power_of_two)
    source = Placed(backend, x.shape, dtype, layouts[0], x)
    out = PlacedQuantized(backend, scheme, expected, *layouts[1:], written=True)
    scale_format = "ue8m0_float32" if power_of_two else SCALE_FORMATS[scheme.scales]
    with backend.watch_allocations():
        result = rl.quantize(
            source.array, scheme.format, block=scheme.block, scale_format=scale_format, out=out.array
        )
    assert result is out.array
    for placed, part in zip(out.parts, expected, strict=True):
        np.testing.assert_array_equal(placed.values_after_writing(placed.download()), part.astype(float))
    source.assert_unchanged()
