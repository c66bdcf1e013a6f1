"""Norms whose weight and bias vary by image, linear's scale, and a convolution's gain, against float64."""

import numpy as np
import pytest
import torch

import ridgeline as rl
from harness import conv, reference
from harness.backends import NumpyBackend
from harness.placement import Placed
from harness.rotation import normal
from ridgeline import _native
from ridgeline._ops.gemm import linear_attributes
from ridgeline._ops.options import forced_kernel, state
from ridgeline._ops.schema import INDEX_OF

pytestmark = [pytest.mark.emulated, pytest.mark.sanitize]


def silu(x):
    return x / (1 + np.exp(-x))


def assert_written(out, expected, error):
    reference.assert_matches(
        out.values_after_writing(out.download()), reference.Bounded(expected, error), out.dtype
    )


@pytest.mark.parametrize("function", [rl.layer_norm, rl.rms_norm])
@pytest.mark.parametrize(
    ("shape", "factors", "dtypes", "activation"),
    [
        ((2, 5, 96), (2, 1, 96), ("bfloat16",) * 3, "silu"),
        ((3, 4, 3072), (3, 1, 3072), ("bfloat16",) * 3, None),
        ((3, 2, 1536), (1, 1536), ("float16",) * 3, "silu"),
        ((2, 7, 1536), (2, 7, 1536), ("bfloat16", "float32", "bfloat16"), None),
        ((2, 3, 640), (2, 1, 640), ("float32", "bfloat16", "bfloat16"), None),
        ((2, 3, 64), (3, 64), ("float16", "float16", "float32"), None),
        ((2, 3, 2, 4, 21), (3, 1, 4, 1), ("float32",) * 3, "silu"),
    ],
    ids=str,
)
def test_norms(backend, function, shape, factors, dtypes, activation):
    x, placed = normal(backend, 0, shape, dtypes[0])
    (weight, placed_weight), (bias, placed_bias) = (
        normal(backend, seed, factors, dtypes[1]) for seed in (1, 2)
    )
    out = Placed(backend, shape, dtypes[2])
    function(
        placed.array,
        placed_weight.array,
        bias=placed_bias.array,
        eps=1e-6,
        weight_offset=1.0,
        activation=activation,
        out=out.array,
    )
    x = x - x.mean(-1, keepdims=True) * (function is rl.layer_norm)
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + weight) + bias
    assert_written(out, silu(expected) if activation else expected, 2e-5)


@pytest.mark.parametrize("columns", [96, 100, 2048])
def test_eps_as_a_floor(backend, columns):
    x = reference.rounded(
        np.random.default_rng(0).normal(size=(4, columns)) * [[0], [0.1], [0.6], [3]], "bfloat16"
    )
    weight, placed_weight = normal(backend, 1, (columns,), "bfloat16")
    out = Placed(backend, x.shape, "bfloat16")
    rl.rms_norm(
        Placed(backend, x.shape, "bfloat16", values=x).array,
        placed_weight.array,
        0.25,
        eps_is_floor=True,
        out=out.array,
    )
    assert_written(out, x / np.sqrt(np.maximum((x * x).mean(-1, keepdims=True), 0.25)) * weight, 1e-5)


@pytest.mark.parametrize("function", [rl.layer_norm, rl.rms_norm])
@pytest.mark.parametrize(
    ("columns", "block"),
    [(64, (1, -1)), (3072, (1, -1)), (100, (1, -1)), (256, None), (256, (1, 32))],
    ids=str,
)
def test_a_quantised_result_is_that_of_quantize(backend, function, columns, block):
    x, weight = (
        normal(backend, seed, shape, dtype)[1].array
        for seed, (shape, dtype) in enumerate([((2, 5, columns), "bfloat16"), ((2, 1, columns), "float32")])
    )
    got, expected = (Placed(backend, (2, 5, columns), "float32") for _ in range(2))
    rl.dequantize(function(x, weight, out_format="fp8_e4m3", out_block=block), out=got.array)
    rl.dequantize(
        rl.quantize(function(x, weight, out_dtype="float32"), "fp8_e4m3", block=block), out=expected.array
    )
    got, expected = (each.values_after_writing(each.download()) for each in (got, expected))
    # The statistics may differ in their last bit, which can move a value to the next code.
    assert np.isclose(got, expected, rtol=1e-5, atol=0).mean() > 0.999
    np.testing.assert_allclose(got, expected, rtol=0.13, atol=1e-4)


def scaled_layer(
    backend,
    rows,
    n,
    scale_shape,
    dtype="bfloat16",
    scale_dtype=None,
    bias=True,
    residual=True,
    activation=None,
    layout="dense",
    fp8=False,
    k=128,
):
    """Returns the arguments of linear, and a function that checks its result."""
    shapes = [(*rows, k), (n, k), (n,), (*rows, n)]
    values, placed = map(
        list, zip(*(normal(backend, seed, shape, dtype) for seed, shape in enumerate(shapes)), strict=True)
    )
    scale, placed_scale = normal(backend, 5, scale_shape, scale_dtype or dtype)
    arrays = [each.array for each in placed]
    for index in (0, 1) * fp8:
        arrays[index], rounded = (
            rl.quantize(arrays[index], "fp8_e4m3", block=(1, -1)),
            Placed(backend, shapes[index], "float32"),
        )
        rl.dequantize(arrays[index], out=rounded.array)
        values[index] = rounded.values_after_writing(rounded.download())
    expected = values[0] @ values[1].T + bias * values[2]
    expected = (silu(expected) if activation == "silu" else expected) * scale + residual * values[3]
    out = Placed(backend, shapes[3], dtype, layout)
    inputs = (*arrays[:2], arrays[2] if bias else None, arrays[3] if residual else None, placed_scale.array)

    def check():
        out.reset()
        rl.linear(*inputs[:3], residual=inputs[3], scale=inputs[4], activation=activation, out=out.array)
        assert_written(
            out,
            expected.clip(0) if activation == "add_relu" else expected,
            (0.03 if fp8 else 3e-4) * (1 + np.abs(scale)),
        )

    return inputs, out, check


@pytest.mark.parametrize(
    ("rows", "n", "scale", "settings"),
    [
        ((2, 150), 264, (2, 1, 264), {}),
        ((300,), 72, (72,), {"bias": False, "residual": False, "scale_dtype": "float32"}),
        ((2, 140), 136, (2, 1, 136), {"fp8": True}),
        ((260,), 136, (136,), {"fp8": True, "bias": False, "residual": False}),
        ((3,), 136, (136,), {"fp8": True}),
        ((2, 1), 64, (2, 1, 64), {"dtype": "float16"}),
        ((70,), 40, (70, 1), {}),
        ((70,), 40, (70, 40), {"activation": "add_relu"}),
        ((70,), 40, (40,), {"activation": "add_relu"}),
        ((70,), 40, (40,), {"activation": "silu"}),
        ((70,), 40, (40,), {"layout": "transposed"}),
        ((70,), 33, (), {"dtype": "float32"}),
    ],
    ids=str,
)
def test_linear_s_scale(backend, rows, n, scale, settings):
    scaled_layer(backend, rows, n, scale, **settings)[2]()


def test_every_tile_applies_the_scale_to_many_tiles_in_a_row(hopper):
    inputs, out, check = scaled_layer(hopper, (2, 400), 328, (2, 1, 328), k=64)
    exported = tuple(map(hopper.export, inputs)), hopper.export(out.array)
    with rl.options(num_sms=2):
        names = _native.kernels(
            INDEX_OF["linear"], *exported, linear_attributes(None, "first", None), state.values
        )
        for name in {(*name.split()[:2], "ping-pong" in name): name for name, _ in reversed(names)}.values():
            with forced_kernel(name):
                check()


@pytest.mark.parametrize(
    "case",
    [
        conv.Case(gain=True, activation="relu"),
        conv.Case(128, 72, taps=(1, 1), padding=(0, 0), gain=True, activation="add_relu", residual="whole"),
        conv.Case(gain=True, algorithm="winograd", bias=None),
        conv.Case(3, 24, gain=True, layout="dense"),
        conv.Case(128, 128, groups=2, gain=True, bias="per image"),
        conv.Case(16, 16, groups=16, gain=True, dtype="float32"),
    ],
    ids=str,
)
def test_a_convolution_s_gain(backend, case):
    conv.Trial(backend, case).run()


def test_the_gradient_of_a_scaled_layer_is_refused():
    x = torch.ones(2, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="a call with a scale has no gradient"):
        rl.linear(x, torch.ones(3, 4), scale=torch.ones(3)).sum().backward()


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 9, 264), "bfloat16"), ((5, 8960), "float16"), ((4, 20480), "bfloat16")], ids=str
)
def test_long_rows_are_quantised_as_on_the_cpu(backend, shape, dtype):
    values = reference.rounded(np.random.default_rng(0).normal(size=shape), dtype)
    values[..., 0, :], values[..., 1, -1], values[..., 2, 5], values[..., 3, 2] = 0, -300, np.nan, np.inf
    results = []
    for each in (backend, NumpyBackend()):
        out = Placed(each, shape, "float32")
        rl.dequantize(
            rl.quantize(Placed(each, shape, dtype, values=values).array, "fp8_e4m3", block=(1, -1)),
            out=out.array,
        )
        results.append(out.inside(out.download()))
    np.testing.assert_array_equal(*results)
