"""rms_norm_linear, and linear on a few rows of a prepared weight, which share a kernel on Hopper."""

import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.placement import Placed

pytestmark = pytest.mark.emulated

CASES = [
    ((1, 1024), 96, {}),
    ((8, 8), 40, {"bias": True}),
    ((1, 20488), 24, {}),
    ((2, 8), 60000, {"residual": True}),
    ((2, 3, 2056), 37, {"residual": True, "activation": "squared_relu"}),
    ((3, 520), 2 * 21, {"activation": "swiglu", "bias": True, "residual": True}),
    ((5, 256), 2 * 64, {"activation": "geglu_tanh", "gate_layout": "interleaved"}),
    ((7, 136), 2200, {"residual": True, "bias": True}),
    ((4, 64), 24, {"out": "transposed"}),
    ((9, 64), 24, {"activation": "gelu"}),
    ((2, 35), 9, {}),
]


@pytest.mark.sanitize
@pytest.mark.parametrize("weight_offset", [None, 0.0, 1.0, 0.5])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("shape", "rows", "settings"), CASES, ids=str)
def test_against_float64(backend, shape, rows, settings, dtype, weight_offset):
    """With no offset there is no norm. The inputs are such that the norm's results are exact in 16 bits."""
    random = np.random.default_rng(0)
    activation, gate_layout = settings.get("activation"), settings.get("gate_layout", "first")
    result_shape = (*shape[:-1], rows // 2 if reference.is_gated(activation) else rows)
    signs = random.choice([-1.0, 1.0], shape)
    x = signs * 2.0 ** random.integers(-3, 4, (*shape[:-1], 1))
    norm = random.integers(-8, 8, shape[-1]) / 4
    weight, bias, residual = (
        reference.rounded(random.normal(size=each) / 16, dtype)
        for each in ((rows, shape[-1]), (rows,), result_shape)
    )
    placed = [
        Placed(backend, each.shape, dtype, "dense", each).array for each in (x, norm, weight, bias, residual)
    ]
    out = Placed(backend, result_shape, dtype, settings.get("out", "dense"))
    arguments = rl.prepare(placed[2], "linear"), placed[3] if "bias" in settings else None
    keywords = {
        "activation": activation,
        "gate_layout": gate_layout,
        "residual": placed[4] if "residual" in settings else None,
        "out": out.array,
    }
    with backend.watch_allocations():
        if weight_offset is None:
            rl.linear(placed[0], *arguments, **keywords)
        else:
            rl.rms_norm_linear(*placed[:2], *arguments, eps=0, weight_offset=weight_offset, **keywords)
    sums = reference.matmul(x if weight_offset is None else signs * (norm + weight_offset), weight.T)
    expected = reference.activate(sums.plus(bias * ("bias" in settings)), activation, gate_layout).plus(
        residual * ("residual" in settings)
    )
    reference.assert_matches(out.values_after_writing(out.download()), expected, dtype)


@pytest.mark.also_webgpu
def test_the_norm_sees_every_column_and_eps(backend):
    x = np.zeros((3, 2048))
    x[[0, 1], [2047, 700]] = 64, -32
    arrays = [
        Placed(backend, each.shape, "bfloat16", "dense", each).array
        for each in (x, np.ones(2048), np.ones((16, 2048)))
    ]
    out = Placed(backend, (3, 16), "float32", "dense")
    rl.rms_norm_linear(
        *arrays[:2], rl.prepare(arrays[2], "linear"), eps=2.0, weight_offset=1.0, out=out.array
    )
    assert np.allclose(out.values_after_writing(out.download()), [[64], [-64 / 2.5**0.5], [0]], rtol=2**-8)


def test_the_norm_s_weight_must_fit():
    x = np.ones((2, 8), np.float32)
    with pytest.raises(ValueError, match=r"norm_weight has shape \[2, 8\]"):
        rl.rms_norm_linear(x, x, x)
