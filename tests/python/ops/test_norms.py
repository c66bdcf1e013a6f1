"""`group_norm`, `layer_norm` and `rms_norm` against float64, on every back end."""

import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.backends import NumpyBackend, WebGpuBackend, emulated
from harness.norms import (
    check_group_norm,
    check_layer_norm,
    check_rms_norm,
    normalized,
    placed,
    placed_like,
)
from harness.placement import LAYOUTS, Placed

pytestmark = [pytest.mark.emulated, pytest.mark.also_webgpu]

DTYPES = ("float16", "bfloat16", "float32")


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(1,), (70, 8), (33, 77), (2, 9, 320), (5, 1280), (3, 4096), (2, 20480), (2, 20488)], ids=str
)
def test_layer_norm(backend, shape, dtype):
    check_layer_norm(backend, shape, dtype, mean=0.5)
    with rl.options(num_sms=1):
        check_layer_norm(backend, shape, dtype, out_layout="x", factors="float32")


@pytest.mark.parametrize("layout", [*LAYOUTS, "batch-inside"])
def test_layer_norm_in_any_layout(backend, layout):
    check_layer_norm(backend, (2, 3, 2, 5, 64), "float16", layout)
    check_layer_norm(backend, (2, 3, 2, 5, 64), "float16", out_layout=layout, factors="bfloat16")


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["channels-last", "dense"])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 320, 5, 5), 32),
        ((1, 64, 41, 37), 2),
        ((2, 96, 3, 3), 32),
        ((1, 64, 27, 23), 32),
        ((1, 128, 15, 31), 32),
        ((2, 72, 23, 19), 8),
        ((1, 960, 3, 7), 32),
        ((3, 6, 7), 3),
        ((2, 2048, 3), 1),
        ((5, 32), 4),
        ((1, 16, 2, 3, 4), 16),
    ],
    ids=str,
)
def test_group_norm(backend, shape, groups, layout, dtype):
    check_group_norm(backend, shape, groups, dtype, layout, mean=0.5)
    with rl.options(num_sms=2):
        check_group_norm(backend, shape, groups, dtype, layout, "x", None)


@pytest.mark.parametrize("layout", [*LAYOUTS, "channels-last", "channels-last-padded"])
def test_group_norm_in_any_layout(backend, layout):
    for layouts in ((layout, "dense"), ("channels-last", layout), (layout, layout)):
        check_group_norm(backend, (2, 16, 5, 6), 2, "float16", *layouts, activation="gelu")


@pytest.mark.parametrize(
    ("dtype", "mean", "spread"), [("float16", 0, 1000), ("float16", 1000, 1), ("float32", -1e4, 0.1)]
)
def test_large_values_and_means(backend, dtype, mean, spread):
    for layout in ("channels-last", "dense"):
        check_group_norm(backend, (1, 80, 48, 48), 2, dtype, layout, mean=mean, spread=spread)
    for columns in (640, 5001):
        check_layer_norm(backend, (3, columns), dtype, mean=mean, spread=spread)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["channels-last", "dense"])
def test_a_constant_gives_zeros(backend, layout, dtype):
    x = Placed(backend, (2, 40, 24, 24), dtype, layout, 1234.567)
    for result in (rl.group_norm(x.array, 2), rl.layer_norm(x.array)):
        assert not backend.download(result).any()


@pytest.mark.parametrize("layout", ["channels-last", "dense"])
def test_a_nan_or_a_spike_stays_in_its_group(backend, layout):
    values = reference.rounded(np.random.default_rng(0).normal(size=(2, 40, 30, 30)), "float16")
    values[0, 10, 0, 0], values[1, 9, 0, 0], values[1, 20, 0, 0] = np.nan, 60000, np.inf
    x = Placed(backend, values.shape, "float16", layout, values)
    with np.errstate(invalid="ignore"):
        expected = normalized(values.reshape(2, 4, -1)).value.reshape(values.shape)
    got = backend.download(rl.group_norm(x.array, 4)).astype(np.float64)
    np.testing.assert_allclose(got, expected, rtol=2.0**-10, atol=1e-6)


@pytest.mark.parametrize(("channels", "side"), [(320, 64), (960, 64), (1920, 32), (128, 200)])
def test_group_norm_at_diffusion_s_sizes(backend, channels, side):
    if emulated():
        pytest.skip("too long for the emulator")
    check_group_norm(backend, (2, channels, side, side), 32, "float16", "channels-last", mean=0.5)


def test_more_images_and_rows_than_a_grid_axis_holds(backend):
    if emulated():
        pytest.skip("too long for the emulator")
    check_group_norm(backend, (65537, 8, 2), 2, "float16", "channels-last")
    check_layer_norm(backend, (65537, 2, 9), "float16", "padded")


def test_the_thread_count_does_not_change_a_group_norm_s_bits():
    x = placed(NumpyBackend(), (1, 330, 23, 29), "float32", "channels-last", mean=3)[0].array
    results = set()
    for threads in (1, 2, 5):
        with rl.options(num_threads=threads):
            results.add(rl.group_norm(x, 33, activation="silu").tobytes())
    assert len(results) == 1


def test_a_row_s_bits_do_not_depend_on_the_others(backend):
    x = placed(backend, (40 if emulated() else 5000, 640), "float32", mean=3)[0].array
    with rl.options(batch_invariant=True, num_sms=1 if emulated() else 0):
        together, alone = (backend.download(rl.layer_norm(rows)) for rows in (x, x[1:2]))
    assert np.array_equal(together[1:2], alone)


def test_an_image_s_bits_do_not_depend_on_the_others(backend):
    x = placed(backend, (2 if emulated() else 40, 64, 40, 40), "float32", "channels-last")[0].array
    with rl.options(batch_invariant=True):
        together, alone = (backend.download(rl.group_norm(images, 2)) for images in (x, x[1:2]))
    assert np.array_equal(together[1:2], alone)


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(5, 72), (3, 4096), (2, 3, 2501)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "residual_dtype"),
    [*zip(DTYPES, DTYPES, strict=True), ("bfloat16", "float32"), ("float16", None)],
)
def test_rms_norm(backend, shape, dtype, residual_dtype):
    check_rms_norm(backend, shape, dtype, residual_dtype)


@pytest.mark.parametrize("residual_dtype", [None, "float32"])
@pytest.mark.parametrize("shape", [(33, 77), (5, 1280), (2, 20488)], ids=str)
def test_rms_norm_with_an_offset_weight(backend, shape, residual_dtype):
    check_rms_norm(backend, shape, "bfloat16", residual_dtype, weight_offset=1.0)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("columns", "format"),
    [
        (8, "fp8_e4m3"),
        (200, "fp8_e4m3"),
        (7168, "fp8_e4m3"),
        (2301, "fp8_e4m3"),
        (64, "fp8_e5m2"),
        (64, "mxfp4"),
    ],
)
@pytest.mark.also_webgpu(False)
def test_a_quantised_result_is_that_of_quantize(backend, columns, format):
    x, values = placed(backend, (3, columns), "float32")
    values[1, 0], values[2] = np.nan, 0
    x, weight = placed_like(backend, values, "float32"), placed(backend, (columns,), "float32")[0].array
    # Only the rounding differs between the two, so the statistics must be summed in the same order.
    expected = rl.quantize(rl.rms_norm(x + x, weight), format)
    got, total = rl.rms_norm(x, weight, residual=x, out_format=format)
    assert np.array_equal(backend.download(total), 2 * values, equal_nan=True)
    got, expected = (backend.download(rl.dequantize(result)) for result in (got, expected))
    assert np.array_equal(got, expected, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)], ids=str)
def test_empty_arrays(backend, shape):
    x = Placed(backend, shape, "float16").array
    results = [rl.group_norm(x, 2), rl.layer_norm(x), *rl.rms_norm(x, residual=x)]
    if not isinstance(backend, WebGpuBackend):
        results.append(rl.rms_norm(x, out_format="fp8_e4m3"))
    assert all(tuple(result.shape) == shape for result in results)


X = np.ones((2, 6, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rl.group_norm(X, 4), "group_norm: num_groups is 4"),
        (lambda: rl.group_norm(X, 0), "group_norm: num_groups is 0"),
        (lambda: rl.group_norm(X[0, 0], 1), r"group_norm: .*must be \[N, C, ...\]"),
        (lambda: rl.group_norm(X, 2, X[0, 0]), r"group_norm: weight has shape \[4\], but must be \[6\]"),
        (lambda: rl.layer_norm(X, None, X[0].T), r"layer_norm: bias has shape \[4, 6\]"),
        (lambda: rl.layer_norm(X, eps=-1), "layer_norm: eps is -1"),
        (lambda: rl.layer_norm(X[0, 0, 0]), "layer_norm: .*at least one axis"),
        (lambda: rl.layer_norm(X, out=X[::-1]), "layer_norm: out overlaps x"),
        (lambda: rl.rms_norm(X, residual=X[:, :2]), "rms_norm: residual has shape"),
        (lambda: rl.rms_norm(X, out_format="int4"), "rms_norm: out_format is 'int4'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
