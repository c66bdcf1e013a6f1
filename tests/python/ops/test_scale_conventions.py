"""Quantised weights that other tools wrote, and the meaning of uint8 scales on every route."""

import numpy as np
import pytest

import ridgeline as rl
from harness.calls import BOUNDS, IDS, assert_close

# The largest E4M3 scale times the largest E2M1 value.
NVFP4_RANGE = 448 * 6


def normal(*shape):
    """Rows differ in magnitude, so that their scales do."""
    random = np.random.default_rng(shape)
    return (random.normal(size=shape) * 2.0 ** random.uniform(-4, 0, (*shape[:-1], 1))).astype(np.float32)


def converted(q, convert):
    parts = [None if part is None else convert(part) for part in (q.data, q.scales, q.global_scale)]
    return rl.Quantized(*parts[:2], q.format, q.block, global_scale=parts[2])


def with_uint8_scales(q):
    return rl.Quantized(q.data, q.scales.view(np.uint8), q.format, q.block, global_scale=q.global_scale)


@pytest.mark.parametrize(
    ("mode", "format", "has_global_scale"),
    [
        ("mxfp4", "mxfp4", False),
        ("mxfp8", "fp8_e4m3", False),
        ("nvfp4", "nvfp4", False),
        ("nvfp4", "nvfp4", True),
    ],
)
def test_what_mlx_writes(mode, format, has_global_scale):
    mx = pytest.importorskip("mlx.core")
    dense, x = mx.array(normal(24, 256)), mx.array(normal(3, 256))
    amax = {"global_scale": mx.abs(dense).max()} if has_global_scale else {}
    words, scales = mx.quantize(dense, mode=mode, **amax)
    expected = np.asarray(mx.dequantize(words, scales, mode=mode, dtype=mx.float32, **amax))
    global_scale = amax["global_scale"] / NVFP4_RANGE if has_global_scale else None
    weight = rl.Quantized(words.view(mx.uint8), scales, format, global_scale=global_scale)
    np.testing.assert_allclose(rl.dequantize(weight), expected, rtol=2.0**-21)
    np.testing.assert_allclose(rl.linear(x, weight), np.asarray(x) @ expected.T, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "format", "keywords"),
    [
        ("mxfp4", "mxfp4", {}),
        ("mxfp8", "fp8_e4m3", {"block": (1, 32), "scale_format": "ue8m0"}),
        ("nvfp4", "nvfp4", {}),
    ],
)
def test_mlx_reads_what_quantize_writes(mode, format, keywords):
    mx = pytest.importorskip("mlx.core")
    q = rl.quantize(mx.array(normal(24, 256)), format, **keywords)
    amax = {} if q.global_scale is None else {"global_scale": q.global_scale * NVFP4_RANGE}
    theirs = mx.dequantize(q.data.view(mx.uint32), q.scales, mode=mode, dtype=mx.float32, **amax)
    expected = rl.dequantize(rl.quantize(normal(24, 256), format, **keywords))
    np.testing.assert_allclose(theirs, expected, rtol=2.0**-21)
    np.testing.assert_array_equal(rl.dequantize(q), expected)


def test_mlx_gets_no_scales_that_would_be_misread():
    mx = pytest.importorskip("mlx.core")
    with pytest.raises(TypeError, match="float8_e8m0fnu, but MLX has no such dtype"):
        rl.quantize(mx.ones((4, 32)), "nvfp4", scale_format="ue8m0")


# The function, and the shapes of its quantised weights. It takes 6 rows of 128 values, and `place`, which
# moves a NumPy array to where the weights are.
ROUTES = {
    "dequantize": (lambda x, w, place: rl.dequantize(w), [(64, 128)]),
    "linear": (lambda x, w, place: rl.linear(x, w), [(64, 128)]),
    "prepared": (lambda x, w, place: rl.linear(x, rl.prepare(w, "linear")), [(64, 128)]),
    "transposed": (lambda x, w, place: rl.matmul(x, w.T), [(64, 128)]),
    "mlp": (lambda x, w, place: rl.mlp(x, w, None, w, None, activation="relu"), [(128, 128)]),
    "grouped_linear": (lambda x, w, place: rl.grouped_linear(x, w, place(BOUNDS)), [(2, 64, 128)]),
    "moe": (
        lambda x, up, down, place: rl.moe(x, up, down, place(IDS), place(np.ones(IDS.shape, np.float32))),
        [(2, 256, 128), (2, 128, 128)],
    ),
}


def check_route(route, place, download=np.asarray, transform=lambda function: function):
    function, shapes = ROUTES[route]
    x, weights = normal(6, 128).astype(np.float16), [rl.quantize(normal(*shape), "nvfp4") for shape in shapes]
    placed = [converted(with_uint8_scales(weight), place) for weight in weights]
    got = transform(lambda *arrays: function(*arrays, place))(place(x), *placed)
    assert_close(download(got), function(x, *weights, np.asarray))


@pytest.mark.parametrize("route", ROUTES)
def test_uint8_scales_in_numpy(route):
    check_route(route, np.asarray)


@pytest.mark.parametrize("route", ROUTES)
def test_uint8_scales_in_pytorch(route, device):
    torch = pytest.importorskip("torch")
    check_route(route, lambda array: torch.tensor(array, device=device), lambda tensor: tensor.cpu().numpy())


def test_uint8_scales_through_pytorch_s_operators():
    torch = pytest.importorskip("torch")
    check_route("linear", torch.tensor, transform=torch.compile(fullgraph=True, backend="eager"))


@pytest.mark.parametrize("route", ROUTES)
def test_uint8_scales_in_jax(route, jax_device):
    jax = pytest.importorskip("jax")
    check_route(route, jax.numpy.asarray, transform=jax.jit)


@pytest.mark.parametrize("route", ROUTES)
def test_uint8_scales_in_mlx(route):
    check_route(route, pytest.importorskip("mlx.core").array)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ROUTES)
def test_uint8_scales_in_cupy(route):
    cupy = pytest.importorskip("cupy")
    check_route(route, cupy.asarray, cupy.asnumpy)


def test_quantize_writes_e4m3_to_uint8_scales():
    x, expected = normal(8, 64), rl.quantize(normal(8, 64), "nvfp4")
    out = converted(with_uint8_scales(expected), np.zeros_like)
    rl.quantize(x, "nvfp4", out=out)
    np.testing.assert_array_equal(out.scales, expected.scales.view(np.uint8), strict=True)
    with pytest.raises(TypeError, match=r"out\.scales is float8_e4m3fn"):
        rl.quantize(x, "nvfp4", scale_format="ue8m0", out=rl.Quantized(out.data, out.scales, "nvfp4"))


@pytest.mark.parametrize("module", ["numpy", "torch", "jax.numpy"])
def test_nvfp4_with_powers_of_two_for_scales(module):
    x = normal(8, 64)
    q = rl.quantize(pytest.importorskip(module).asarray(x), "nvfp4", scale_format="ue8m0")
    assert str(q.scales.dtype).endswith("float8_e8m0fnu")
    expected = rl.dequantize(rl.quantize(x, "mxfp4", block=(1, 16)))
    np.testing.assert_array_equal(np.asarray(rl.dequantize(q)), expected)
