"""conv3d against PyTorch's in float64."""

import random

import numpy as np
import pytest
import torch

import ridgeline as rl
from harness import reference
from harness.placement import Placed
from harness.rotation import normal
from ridgeline._ops.options import forced_kernel

pytestmark = pytest.mark.emulated

CAUSAL = ((2, 0), 1, 1)
UNITS = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-19}


def check(
    backend,
    shape,
    filters,
    sides=(3, 3, 3),
    padding=CAUSAL,
    dtype="float16",
    layout="channels-last",
    weight_layout=None,
    residual=False,
    by_video=False,
    **settings,
):
    x, placed_x = normal(backend, 0, shape, dtype, layout)
    weight_shape = (filters, shape[1] // settings.get("groups", 1), *sides)
    weight = reference.rounded(
        np.random.default_rng(1).normal(size=weight_shape) * np.prod(weight_shape[1:]) ** -0.5, dtype
    )
    placed_weight = Placed(backend, weight_shape, dtype, weight_layout or layout, weight)
    bias, placed_bias = normal(backend, 2, (shape[0], filters) if by_video else (filters,), dtype)
    pairs = [side if isinstance(side, tuple) else (side, side) for side in padding]
    expected = (
        torch.conv3d(
            torch.from_numpy(np.pad(x, [(0, 0), (0, 0), *pairs])),
            torch.from_numpy(weight),
            **{name: settings[name] for name in ("stride", "dilation", "groups") if name in settings},
        ).numpy()
        + bias[..., None, None, None]
    )
    if settings.get("activation") == "silu":
        expected = expected / (1 + np.exp(-expected))
    terms, out = normal(backend, 3, expected.shape, dtype, layout)
    expected = expected + residual * terms
    if settings.get("activation") == "add_relu":
        expected = expected.clip(0)
    rl.conv3d(
        placed_x.array,
        placed_weight.array,
        placed_bias.array,
        padding=padding,
        residual=out.array if residual else None,
        out=out.array,
        **settings,
    )
    error = UNITS[dtype] * (4 if settings.get("algorithm") != "direct" or dtype == "float32" else 0.25)
    reference.assert_matches(
        out.values_after_writing(out.download()), reference.Bounded(expected, error), dtype
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "filters", "settings"),
    [
        ((1, 96, 4, 9, 18), 96, {"algorithm": "winograd", "residual": True}),
        ((2, 24, 5, 17, 7), 3, {"algorithm": "winograd", "stride": (2, 1, 1), "dtype": "bfloat16"}),
        (
            (1, 136, 6, 5, 5),
            136,
            {"algorithm": "winograd", "dilation": (2, 1, 1), "padding": (1, (0, 2), 0), "layout": "dense"},
        ),
        ((2, 64, 5, 9, 11), 40, {"activation": "silu", "by_video": True}),
        ((1, 96, 7, 12, 13), 72, {"stride": (2, 2, 1), "residual": True, "activation": "add_relu"}),
        ((1, 64, 7, 6, 8), 64, {"dilation": (2, 1, 2), "padding": (2, 1, 2), "layout": "dense"}),
        ((1, 64, 4, 8, 8), 128, {"sides": (3, 1, 1), "padding": ((2, 0), 0, 0), "dtype": "bfloat16"}),
        ((2, 16, 3, 8, 12), 48, {"sides": (1, 2, 2), "stride": (1, 2, 2), "padding": (0, 0, 0)}),
        (
            (2, 3, 6, 8, 8),
            32,
            {"sides": (2, 4, 4), "stride": (2, 4, 4), "padding": (0, 0, 0), "layout": "dense"},
        ),
        ((2, 32, 3, 4, 5), 24, {"sides": (1, 1, 1), "padding": (0, 0, 0), "residual": True}),
        ((1, 32, 5, 4, 5), 24, {"sides": (1, 1, 1), "padding": ((1, 0), 0, (0, 1)), "stride": (2, 1, 1)}),
        ((1, 3, 1, 9, 9), 16, {}),
        ((1, 8, 2, 5, 5), 8, {"padding": (4, 1, 1), "groups": 8}),
        ((1, 128, 3, 5, 5), 16, {"groups": 2, "weight_layout": "padded"}),
        ((1, 6, 4, 5, 6), 5, {"dtype": "float32", "weight_layout": "transposed"}),
        ((0, 8, 3, 4, 4), 8, {}),
    ],
    ids=str,
)
def test_against_float64(backend, shape, filters, settings):
    check(backend, shape, filters, **{"algorithm": "direct", **settings})


@pytest.mark.parametrize("route", ["implicit", "unfolded", "fallback"])
def test_each_route(tensor_cores, route):
    with forced_kernel(route):
        check(tensor_cores, (1, 64, 7, 7, 9), 24, stride=(2, 1, 1), algorithm="direct")


@pytest.mark.parametrize("seed", range(12))
def test_drawn_settings(backend, seed):
    rng = random.Random(seed)
    sides, stride, dilation = (
        tuple(rng.choices(choices, k=3)) for choices in ((1, 2, 3, 3), (1, 1, 2, 3), (1, 1, 2))
    )
    sizes = [(side - 1) * step + rng.randint(1, 6) for side, step in zip(sides, dilation, strict=True)]
    check(
        backend,
        (rng.randint(1, 2), rng.choice((3, 16, 72)), *sizes),
        rng.choice((3, 24)),
        sides,
        tuple((rng.randint(0, 3), rng.randint(0, 3)) for _ in range(3)),
        rng.choice(list(UNITS)),
        rng.choice(("channels-last", "dense")),
        residual=rng.random() < 0.5,
        stride=stride,
        dilation=dilation,
        algorithm="direct",
    )


@pytest.mark.parametrize("padding", ["same", "valid", 1, (0, 1, 2)], ids=str)
def test_takes_pytorch_s_arguments(padding):
    x, weight = torch.randn(4, 5, 6, 7), torch.randn(8, 4, 3, 3, 3)
    for given in (weight, rl.prepare(weight, "conv3d")):
        torch.testing.assert_close(
            rl.conv3d(x, given, padding=padding),
            torch.conv3d(x, weight, padding=padding),
            rtol=1e-4,
            atol=1e-4,
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stride": (1, 1)}, "one number or three"),
        ({"padding": ((1, 2, 3), 0, 0)}, r"\(before, after\)"),
        ({"padding": ((0, -1), 0, 0)}, "end_padding is -1"),
        ({"dilation": 2}, "at least as large as a filter"),
        ({"groups": 3}, "must divide the channels"),
        ({"padding": "same", "stride": 2}, "must be 1"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        rl.conv3d(np.ones((1, 4, 4, 4, 4), np.float32), np.ones((2, 4, 3, 3, 3), np.float32), **settings)
