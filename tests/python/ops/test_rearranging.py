"""Slicing, joining and moving a Quantized changes no real value."""

import pickle

import numpy as np
import pytest

import ridgeline as rl
from harness.quantized import AWQ, BLOCKS, INT4, INT8, MXFP4, NVFP4, Scheme, sample
from harness.quantized_cases import PACKED, PER_ROW, PER_TENSOR

SCHEMES = [
    BLOCKS,
    PER_ROW,
    PER_TENSOR,
    PACKED,
    MXFP4,
    NVFP4,
    INT4,
    AWQ,
    INT8,
    Scheme("int8", (24, 64), zeros=True),
]


def sampled(shape, scheme, seed=0, convert=np.asarray):
    parts, real = sample(np.random.default_rng(seed), shape, scheme, False)
    data, scales, third = (*map(convert, parts), None)[:3]
    named = {"zeros" if scheme.integer else "global_scale": third}
    return rl.Quantized(data, scales, scheme.format, scheme.block, **named), real


def assert_holds(weight, real):
    assert weight.shape == real.shape
    np.testing.assert_allclose(rl.to_numpy(rl.dequantize(weight)), real, rtol=1e-6)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_slices(scheme):
    weight, real = sampled((3, 300, 1024), scheme)
    for index in np.s_[1, -1, 1:, :0] + (
        np.s_[:, 128:256],
        np.s_[2, 7:290],
        np.s_[..., ::2, :],
        np.s_[0, :, 512:],
        np.s_[..., :200],
    ):
        assert_holds(weight[index], real[index])


@pytest.mark.parametrize("rows", [(256, 128, 40), (70, 9, 130)], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_joined_rows_and_stacked_experts(scheme, rows):
    weights, reals = zip(*(sampled((n, 512), scheme, n) for n in rows), strict=True)
    joined = rl.Quantized.concatenate(weights)
    assert_holds(joined, np.concatenate(reals))
    assert_holds(joined[rows[0] :], np.concatenate(reals[1:]))
    assert_holds(rl.Quantized.stack([joined, joined]), np.stack([np.concatenate(reals)] * 2))


@pytest.mark.parametrize("rows", [3, 600])
@pytest.mark.parametrize("scheme", [PER_TENSOR, NVFP4, AWQ, Scheme(global_scale=True)], ids=str)
def test_a_gate_and_an_up_projection_with_their_own_scales(device, scheme, rows):
    torch = pytest.importorskip("torch")

    def convert(part):
        return torch.from_numpy(part.view(np.uint8) if part.dtype.name.startswith("float8") else part)

    (gate, real_gate), (up, real_up) = (sampled((72, 256), scheme, seed, convert) for seed in (1, 2))
    if scheme.global_scale:
        up.global_scale.mul_(3)
    x = torch.randn(rows, 256).bfloat16() / 64
    real_x = x.double().numpy()
    before, factor = real_x @ real_gate.T, real_x @ real_up.T * (3 if scheme.global_scale else 1)
    joined = rl.Quantized.concatenate([gate, up]).to(device)
    got = rl.linear(x.to(device), joined, activation="swiglu", out_dtype="float32").cpu()
    np.testing.assert_allclose(got, before / (1 + np.exp(-before)) * factor, rtol=1e-4, atol=1e-5)


def test_weights_with_and_without_zero_points_join():
    (first, real_first), (second, real_second) = (
        sampled((8, 64), Scheme("int4", (1, 32), scales, zeros=zeros))
        for scales, zeros in [("float16", True), ("bfloat16", False)]
    )
    assert_holds(rl.Quantized.concatenate([first, second]), np.concatenate([real_first, real_second]))


@pytest.mark.parametrize("module", ["jax.numpy", "mlx.core"])
def test_in_other_frameworks(module):
    weight, real = sampled((40, 64), AWQ, convert=pytest.importorskip(module).array)
    joined = rl.Quantized.concatenate([weight[8:], weight[:8]]).to(scales_dtype="float32")
    assert_holds(joined, np.roll(real, -8, 0))


def test_zero_points_survive_pickling_transposing_and_pytrees():
    torch = pytest.importorskip("torch")
    weight, real = sampled((40, 64), AWQ, convert=torch.from_numpy)
    assert_holds(pickle.loads(pickle.dumps(weight)), real)
    assert_holds(weight.T, real.T)
    assert_holds(torch.utils._pytree.tree_map(torch.clone, weight), real)
    assert weight.to("meta").zeros.is_meta


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda w: w[:, 16:], ValueError, "start at a multiple of 32"),
        (lambda w: w[3], TypeError, "rows and columns take only slices"),
        (lambda w: w[:, :, :], IndexError, "3 indices, but only 2 axes"),
        (lambda w: w.T[:2], ValueError, "packed along the columns"),
        (lambda w: w.to("cuda"), ValueError, "numpy arrays stay where they are"),
        (lambda w: w.to(np.float16), TypeError, "pass scales_dtype"),
        (lambda w: rl.Quantized.concatenate([w, w[:, :32]]), ValueError, "weight 1 has shape"),
        (lambda w: rl.Quantized.concatenate([w, sampled((8, 64), MXFP4)[0]]), ValueError, "has format mxfp4"),
        (lambda w: rl.Quantized.stack([w, w[:4]]), ValueError, "weight 1 has shape"),
        (lambda w: rl.Quantized.stack([]), TypeError, "one or more Quantized"),
        (
            lambda w: rl.Quantized(w.data, w.scales, "mxfp4", zeros=w.zeros),
            ValueError,
            "zeros is given, but mxfp4",
        ),
        (
            lambda w: rl.Quantized(w.data, w.scales, "int4", global_scale=w.zeros),
            ValueError,
            "but int4 has none",
        ),
        (
            lambda w: rl.dequantize(rl.Quantized(w.data, w.scales, "int8")),
            TypeError,
            "data is uint8, but for int8",
        ),
        (
            lambda w: rl.dequantize(rl.Quantized(w.data, w.scales, "int4", zeros=w.zeros[:, :1])),
            ValueError,
            r"q.zeros has shape \[8, 1\], but must be \[8, 2\]",
        ),
    ],
)
def test_bad_input(action, error, text):
    with pytest.raises(error, match=text):
        action(sampled((8, 64), AWQ)[0])
