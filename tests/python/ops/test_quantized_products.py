"""GEMMs of quantised operands, on every back end."""

import numpy as np
import pytest

import ridgeline as rl
from harness import quantized_cases
from harness.placement import Placed
from harness.quantized import BLOCKS, MXFP4, ROWS, PlacedQuantized, Scheme, quantized_parts, sample
from harness.quantized_cases import MAIN_PAIRS, pair
from harness.trial import Trial

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("case", quantized_cases.CASES, ids=str)
def test_case(backend, case):
    Trial(backend, case).run()


@pytest.mark.sanitize
@pytest.mark.parametrize("schemes", MAIN_PAIRS, ids=str)
def test_the_last_resort_kernel(backend, schemes):
    trial = Trial(backend, pair(schemes, 70, 72, 160, activation="swiglu", residual=True, integers=False))
    trial.run(trial.kernels()[-1])


def written(backend, shape, dtype, call):
    out = Placed(backend, shape, dtype)
    with backend.watch_allocations():
        call(out.array)
    return out.values_after_writing(out.download())


def normal(backend, shape, dtype="bfloat16"):
    return Placed(backend, shape, dtype, values=np.random.default_rng(1).normal(size=shape)).array


def sampled(backend, shape, scheme):
    return PlacedQuantized(backend, scheme, sample(np.random.default_rng(2), shape, scheme, False)[0]).array


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2", "mxfp4"])
@pytest.mark.parametrize("scheme", [BLOCKS, MXFP4, None], ids=str)
def test_quantize_input_is_quantize_then_linear(backend, format, scheme):
    x = normal(backend, (3, 11, 384))
    weight = normal(backend, (136, 384)) if scheme is None else sampled(backend, (136, 384), scheme)
    q = rl.quantize(x, format)
    assert np.array_equal(
        written(
            backend, (3, 11, 136), "float32", lambda out: rl.linear(x, weight, quantize_input=format, out=out)
        ),
        written(backend, (3, 11, 136), "float32", lambda out: rl.linear(q, weight, out=out)),
    )


@pytest.mark.parametrize("result", [ROWS, Scheme("fp8_e5m2"), MXFP4], ids=str)
@pytest.mark.parametrize(("m", "n", "activation"), [(200, 392, None), (5, 256, "swiglu"), (0, 64, None)])
@pytest.mark.parametrize("schemes", [(None, None), *MAIN_PAIRS[:3:2]], ids=str)
def test_out_format_quantises_the_fp32_result(backend, schemes, m, n, activation, result):
    x, weight = (
        normal(backend, shape) if scheme is None else sampled(backend, shape, scheme)
        for shape, scheme in zip([(m, 256), (2 * n if activation else n, 256)], schemes, strict=True)
    )
    settings = {"activation": activation, "residual": normal(backend, (m, n))}
    with rl.options(batch_invariant=True):
        plain = written(backend, (m, n), "float32", lambda out: rl.linear(x, weight, out=out, **settings))
        expected = quantized_parts(plain, result)
        out = PlacedQuantized(backend, result, expected, "padded", "transposed", written=True)
        with backend.watch_allocations():
            rl.linear(x, weight, out=out.array, out_format=result.format, **settings)
    for placed, part in zip(out.parts, expected, strict=True):
        assert np.array_equal(placed.values_after_writing(placed.download()), part)
    fresh = rl.linear(x, weight, out_format=result.format, **settings)
    assert (fresh.shape, fresh.format, fresh.block) == ((m, n), result.format, result.block)


def test_result_dtypes():
    x = np.ones((2, 32), np.float16)
    q = rl.quantize(x, "fp8_e4m3")
    results = [
        rl.linear(x, q),
        rl.linear(x, q, quantize_input="mxfp4"),
        rl.matmul(q.T, x),
        rl.linear(q, x),
        rl.linear(q, q),
    ]
    assert [result.dtype.name for result in results] == ["float16"] * 3 + ["bfloat16"] * 2


@pytest.mark.parametrize("schemes", MAIN_PAIRS[:4], ids=str)
def test_batch_invariance(backend, schemes):
    x = normal(backend, (300, 2048))
    weight = sampled(backend, (256, 2048), schemes[1])
    format = schemes[0] and schemes[0].format
    with rl.options(batch_invariant=True):
        rows = [
            written(
                backend,
                (m, 256),
                "float32",
                lambda out, m=m: rl.linear(x[:m], weight, quantize_input=format, out=out),
            )[0]
            for m in (1, 16, 70, 300)
        ]
    assert all(np.array_equal(row, rows[0]) for row in rows)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mxfp4_is_right_for_any_scales(backend, dtype):
    """Each row of x picks one weight, so a small scale cannot hide behind a large one."""
    random = np.random.default_rng(3)
    parts, _ = sample(random, (64, 256), MXFP4, integers=False)
    parts[1] = random.permutation(np.resize(np.arange(2, 253, dtype=np.uint8), 512)).reshape(64, 8)
    parts[1][5, 3] = 255
    expected = rl.dequantize(rl.Quantized(*parts, "mxfp4")).T
    expected[:, 5] = np.nan
    x = Placed(backend, (256, 256), dtype, values=np.eye(256)).array
    weight = PlacedQuantized(backend, MXFP4, parts).array
    for m in (8, 256):
        got = written(backend, (m, 64), "float32", lambda out, m=m: rl.linear(x[:m], weight, out=out))
        np.testing.assert_array_equal(got, expected[:m])


@pytest.mark.parametrize("scheme", [BLOCKS, Scheme("fp8_e5m2", (128, 128))], ids=str)
def test_every_fp8_code_in_a_weight(backend, scheme):
    parts = [np.zeros((256, 16), np.uint8), np.ones((2, 1), np.float32)]
    parts[0][np.arange(256), np.arange(256) % 16] = np.arange(256)
    expected = rl.dequantize(rl.Quantized(*parts, scheme.format, scheme.block)).sum(1)
    weight = PlacedQuantized(backend, scheme, parts).array
    for dtype in ("bfloat16", "float16"):
        x = Placed(backend, (16,), dtype, values=1).array
        got = written(backend, (256,), "float32", lambda out, x=x: rl.linear(x, weight, out=out))
        np.testing.assert_array_equal(got, expected)


def test_a_long_sum_is_promoted_to_fp32(backend):
    """Left in the tensor cores' own accumulator, a sum of positive terms drifts by several percent."""
    random = np.random.default_rng(4)
    values = [random.uniform(0, 1, (rows, 16384)).astype(np.float32) for rows in (32, 128)]
    x, weight = (quantized_parts(value, scheme) for value, scheme in zip(values, (ROWS, BLOCKS), strict=True))
    real = [rl.dequantize(rl.Quantized(*parts, "fp8_e4m3")).astype(float) for parts in (x, weight)]
    x, weight = PlacedQuantized(backend, ROWS, x).array, PlacedQuantized(backend, BLOCKS, weight).array
    got = written(backend, (32, 128), "float32", lambda out: rl.linear(x, weight, out=out))
    np.testing.assert_allclose(got, real[0] @ real[1].T, rtol=2e-3)
