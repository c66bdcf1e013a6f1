"""quantize, dequantize and Quantized, against their definitions in NumPy."""

import ml_dtypes
import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.operands import Operands
from harness.placement import LAYOUTS, Placed
from harness.quantized import (
    BLOCKS,
    MXFP4,
    NVFP4,
    ROWS,
    VALUE_TYPES,
    PlacedQuantized,
    Scheme,
    sample,
)
from harness.quantizing import SCALE_FORMATS, SCHEMES, check_quantize, varied
from ridgeline._ops.schema import DTYPES

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_bytes(backend, scheme):
    for shape, dtype in [((260, 384), "bfloat16"), ((2, 3, 130, 142), "float16"), ((2, 70000), "float32")]:
        check_quantize(backend, varied(shape, dtype), dtype, scheme)
    for shape in [(0, 64), (4, 0), (0, 4, 64)]:
        check_quantize(backend, np.zeros(shape), "float32", scheme)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scheme", [ROWS, BLOCKS, MXFP4, Scheme(block=(-1, -1))], ids=str)
def test_any_strides(backend, scheme, layout):
    for layouts in [(layout, "dense", "dense"), ("dense", layout, layout)]:
        check_quantize(backend, varied((2, 131, 328), "bfloat16"), "bfloat16", scheme, layouts)


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2"])
def test_a_static_scale(backend, format):
    x = varied((70, 300), "float32")
    x[0, :3] = np.nan, np.inf, -1e30
    operands = Operands(backend)
    q = rl.quantize(operands.place(x, "float32"), format, scale=operands.place([0.375], "bfloat16"))
    largest = float(ml_dtypes.finfo(VALUE_TYPES[format]).max)
    stored = np.clip(x * (1 / np.float32(0.375)), -largest, largest).astype(VALUE_TYPES[format])
    got = operands.result_of(lambda out: rl.dequantize(q, out=out), x.shape, "float32")
    assert q.block == (-1, -1)
    np.testing.assert_array_equal(got, stored.astype(np.float32) * np.float32(0.375))


def test_powers_of_two_in_fp32(backend):
    check_quantize(backend, varied((300,), "float32"), "float32", ROWS, power_of_two=True)


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2", "mxfp4"])
@pytest.mark.parametrize("block", [(1, 2), (1, 32)], ids=str)
@pytest.mark.large
def test_every_value_and_tie_rounds_to_even(backend, format, block):
    largest = float(ml_dtypes.finfo(VALUE_TYPES[format]).max)
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = values[np.abs(values) <= largest]
    values = np.concatenate([values, np.nextafter(values, np.float32(0)), np.nextafter(values, 2 * values)])
    x = np.stack([np.clip(values, -largest, largest), np.full_like(values, largest)], -1)
    check_quantize(backend, x, "float32", Scheme(format, block))


@pytest.mark.parametrize("scheme", [ROWS, Scheme("fp8_e5m2", (2, 64), "int32"), MXFP4, NVFP4], ids=str)
def test_zeros_extremes_infinities_and_nan(backend, scheme):
    x = np.ones((7, 2, 256), np.float32)
    x[0], x[1], x[2], x[3] = 0, 1e-42, 1e-36, 3e38
    x[4, 0, 3], x[5, 0, 3], x[6, 0, 3] = np.inf, -np.inf, np.nan
    check_quantize(backend, x, "float32", scheme)

    scale_format = SCALE_FORMATS[scheme.scales]
    real = rl.dequantize(rl.quantize(x, scheme.format, block=scheme.block, scale_format=scale_format))
    assert (real[0] == 0).all()
    assert np.isnan(real[4:, 0, : scheme.block[1]]).all()
    assert (np.isnan(real[4:, :, 128:]) == scheme.global_scale).all()


@pytest.mark.parametrize(
    "scheme", [*SCHEMES, Scheme(scales="bfloat16"), Scheme(scales="float8_e8m0fnu")], ids=str
)
def test_dequantize(backend, scheme):
    for dtype, layout, shape in zip(
        DTYPES, ("dense", "odd-transposed", "padded"), [(2, 130, 384), (66, 142), (4, 2500)], strict=True
    ):
        parts, real = sample(np.random.default_rng(0), shape, scheme, integers=False)
        out = Placed(backend, shape, dtype, layout)
        rl.dequantize(PlacedQuantized(backend, scheme, parts, layout, layout).array, out=out.array)
        reference.assert_matches(
            out.values_after_writing(out.download()), reference.Bounded(real, 0), dtype, exact=True
        )


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2"])
def test_every_code_upcasts(backend, format):
    codes = np.arange(256, dtype=np.uint8)
    ones = np.full(256, np.array(1, VALUE_TYPES[format]).view(np.uint8))
    for data, scales, expected in [
        (codes, 127, codes.view(VALUE_TYPES[format])),
        (ones, codes, codes.view(ml_dtypes.float8_e8m0fnu)),
    ]:
        parts = [data, np.broadcast_to(np.uint8(scales), 256)]
        out = Placed(backend, (256,), "float32")
        rl.dequantize(PlacedQuantized(backend, Scheme(format, (1, 1), "uint8"), parts).array, out=out.array)
        np.testing.assert_array_equal(out.values_after_writing(out.download()), expected.astype(float))


@pytest.mark.parametrize(
    ("format", "block", "parts"),
    [
        ("fp8_e4m3", (1, 128), [("float8_e4m3fn", (3, 4, 200)), ("float32", (3, 4, 2))]),
        ("fp8_e5m2", (1, 128), [("float8_e5m2", (3, 4, 200)), ("float32", (3, 4, 2))]),
        ("mxfp4", (1, 32), [("uint8", (3, 4, 100)), ("uint8", (3, 4, 7))]),
        ("nvfp4", (1, 16), [("uint8", (3, 4, 100)), ("float8_e4m3fn", (3, 4, 13)), ("float32", (3,))]),
    ],
)
def test_defaults(format, block, parts):
    q = rl.quantize(np.ones((3, 4, 200), np.float16), format)
    assert (q.format, q.block, q.shape, q.ndim) == (format, block, (3, 4, 200), 3)
    assert [
        (part.dtype.name, part.shape) for part in (q.data, q.scales, q.global_scale) if part is not None
    ] == parts
    assert rl.dequantize(q).dtype == np.float32
    assert rl.dequantize(q, "bf16").dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("block", "scales_shape"),
    [
        ((-1, -1), (2,)),
        ((-1, -1), (2, 1, 1)),
        ((1, -1), (2, 300)),
        ((1, -1), (2, 300, 1)),
        ((1, 128), (2, 300, 4)),
        ((128, 128), (2, 3, 4)),
        ((1, 32), (2, 300, 13)),
        ((128, 1), (2, 3, 400)),
    ],
    ids=str,
)
def test_checkpoint_shapes_imply_their_block_and_transpose(block, scales_shape):
    q = rl.quantize(varied((2, 300, 400), "float32").astype(np.float32), "fp8_e4m3", block=block)
    stored = rl.Quantized(q.data, q.scales.reshape(scales_shape), "fp8_e4m3")
    assert stored.block == block
    assert np.array_equal(rl.dequantize(stored), rl.dequantize(q))
    assert np.array_equal(rl.dequantize(stored.mT), rl.dequantize(q).mT)


@pytest.mark.parametrize(
    "scale", [np.float32(2), np.full(1, 2, np.float32), np.full((1, 1, 1), 2, np.float32)]
)
def test_one_scale_in_any_shape(scale):
    q = rl.Quantized(np.ones((3, 4), ml_dtypes.float8_e4m3fn), scale, "fp8_e4m3", global_scale=scale)
    assert (rl.dequantize(q) == 4).all()
    assert rl.dequantize(q.T).shape == (4, 3)


def test_fp4_in_blocks_of_sixteen_bytes():
    q = rl.quantize(varied((2, 5, 96), "float32").astype(np.float32), "mxfp4")
    stored = rl.Quantized(q.data.reshape(2, 5, 3, 16), q.scales, "mxfp4")
    assert (stored.shape, stored.mT.shape) == ((2, 5, 96), (2, 96, 5))
    assert np.array_equal(rl.dequantize(stored), rl.dequantize(q))
    assert np.array_equal(rl.dequantize(stored.mT), rl.dequantize(q).mT)


X = np.ones((4, 256), np.float32)
BYTES = np.zeros((4, 256), np.uint8)
SCALES = np.ones((4, 2), np.float32)
Q = rl.Quantized(BYTES, SCALES, "fp8_e4m3")

BAD_CALLS = [
    (lambda: rl.quantize(X, "int3"), ValueError, "quantize: format is 'int3', but must be one of 'fp8_e4m3'"),
    (lambda: rl.quantize(X, "mxfp4", block=32), TypeError, "block is 32, but must be two integers"),
    (lambda: rl.quantize(X, "mxfp4", block=(1, 0)), ValueError, "each size must be positive"),
    (lambda: rl.quantize(X, "mxfp4", block=(2, 32)), ValueError, "a 4-bit block must be an even number"),
    (
        lambda: rl.quantize(X[:, 1:], "mxfp4"),
        ValueError,
        r"x has shape \[4, 255\], but a 4-bit format needs an even size",
    ),
    (lambda: rl.quantize(X[0, 0], "fp8_e4m3"), ValueError, "needs at least one axis"),
    (lambda: rl.quantize(X, "mxfp4", scale_format="int"), ValueError, "scale_format is 'int'"),
    (lambda: rl.quantize(Q, "mxfp4"), TypeError, "x is a Quantized, but must be a plain array"),
    (lambda: rl.quantize(BYTES, "mxfp4"), TypeError, "x is uint8, but must be float16"),
    (lambda: rl.quantize(X, "fp8_e5m2", out=Q), TypeError, "out must be a Quantized in fp8_e5m2"),
    (lambda: rl.quantize(X, "fp8_e4m3", out=X.copy()), TypeError, "out must be a Quantized"),
    (
        lambda: rl.quantize(X, "fp8_e4m3", scale_format="ue8m0", out=Q),
        TypeError,
        "out.scales is float32, but must be uint8",
    ),
    (
        lambda: rl.quantize(X, "fp8_e4m3", out=rl.Quantized(BYTES, X[:, :2], "fp8_e4m3")),
        ValueError,
        "out.scales overlaps x",
    ),
    (lambda: rl.dequantize(X), TypeError, "q is a plain array, but must be a Quantized"),
    (lambda: rl.dequantize(Q, "int8"), ValueError, "'int8'"),
    (lambda: rl.fill(Q, 0), TypeError, "fill: out is a Quantized"),
    (
        lambda: rl.Quantized(BYTES, 1.0, "fp8_e4m3"),
        TypeError,
        "scales is of type float, but must be an array",
    ),
    (lambda: rl.Quantized(BYTES, X[:, :5], "fp8_e4m3"), ValueError, "pass block"),
    (
        lambda: rl.linear(X, rl.Quantized(BYTES, SCALES, "fp8_e4m3", (128, 128))),
        ValueError,
        r"linear: weight.scales has shape \[4, 2\], but must be \[1, 2\]",
    ),
    (
        lambda: rl.linear(X, rl.Quantized(X, SCALES, "fp8_e4m3")),
        TypeError,
        "weight.data is float32, but for fp8_e4m3",
    ),
    (
        lambda: rl.linear(X, rl.Quantized(BYTES, SCALES.astype(float), "fp8_e4m3")),
        TypeError,
        "weight.scales is float64",
    ),
    (
        lambda: rl.linear(X, rl.Quantized(BYTES, SCALES, "fp8_e4m3", global_scale=SCALES)),
        ValueError,
        "weight.global_scale has shape",
    ),
    (lambda: rl.linear(X, X, Q), TypeError, "bias is a Quantized"),
    (lambda: rl.linear(Q, Q, quantize_input="mxfp4"), TypeError, "with quantize_input must be plain"),
    (lambda: rl.linear(X, Q, quantize_input="fp8"), ValueError, "quantize_input is 'fp8'"),
    (lambda: rl.linear(X, Q, out_format="mxfp4", out_dtype="float16"), ValueError, "only one may be"),
    (lambda: rl.matmul(X.T, Q, out=Q), TypeError, "out is a Quantized, but the result is plain"),
]


@pytest.mark.parametrize(
    ("call", "error", "message"), BAD_CALLS, ids=[message for _, _, message in BAD_CALLS]
)
def test_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not BYTES.any()
    assert (X == 1).all()
