"""Running a norm, and judging it against float64."""

import numpy as np

import ridgeline as rl
from harness import reference
from harness.placement import Placed

EPS = 1e-5


def placed(backend, shape, dtype, layout="dense", mean=0.0, spread=1.0):
    values = reference.rounded(np.random.default_rng(sum(shape)).normal(mean, spread, shape), dtype)
    return Placed(backend, shape, dtype, layout, values), values


def normalized(x, centred=True):
    """Normalises over the last axis. The error bound allows for a mean that is rounded to fp32."""
    mean = x.mean(-1, keepdims=True) if centred else 0
    factor = (((x - mean) ** 2).mean(-1, keepdims=True) + EPS) ** -0.5
    value = (x - mean) * factor
    return reference.Bounded(
        value, reference.FP32_ULP * (8 * (np.abs(value) + 1) + 2 * np.abs(mean) * factor)
    )


def affine(normal, weight, bias):
    return reference.Bounded(normal.value * weight, normal.error * np.abs(weight)).plus(bias)


def judge(out, expected, *inputs):
    reference.assert_matches(out.values_after_writing(out.download()), expected, out.dtype)
    for array in inputs:
        if array is not out:
            array.assert_unchanged()


def check_layer_norm(backend, shape, dtype, layout="dense", out_layout="dense", factors=None, **spread):
    x, values = placed(backend, shape, dtype, layout, **spread)
    (weight, weights), (bias, biases) = (
        placed(backend, shape[-1:], factors or dtype, mean=mean) for mean in (1, 0)
    )
    out = x if out_layout == "x" else Placed(backend, shape, dtype, out_layout)
    assert rl.layer_norm(x.array, weight.array, bias.array, out=out.array) is out.array
    judge(out, affine(normalized(values), weights, biases), x, weight, bias)


def check_group_norm(backend, shape, groups, dtype, layout, out_layout=None, activation="silu", **spread):
    x, values = placed(backend, shape, dtype, layout, **spread)
    (weight, weights), (bias, biases) = (placed(backend, shape[1:2], dtype, mean=mean) for mean in (1, 0))
    out = x if out_layout == "x" else Placed(backend, shape, dtype, out_layout or layout)
    with backend.watch_allocations():
        rl.group_norm(x.array, groups, weight.array, bias.array, activation=activation, out=out.array)
    normal = normalized(values.reshape(shape[0], groups, -1))
    normal = reference.Bounded(normal.value.reshape(shape), normal.error.reshape(shape))
    along_channels = (-1, *[1] * (len(shape) - 2))
    expected = affine(normal, weights.reshape(along_channels), biases.reshape(along_channels))
    judge(out, reference.activate(expected, activation, None), x, weight, bias)


def check_rms_norm(backend, shape, dtype, residual_dtype, layout="dense", weight_offset=0.0):
    x, values = placed(backend, shape, dtype, layout, mean=0.5)
    weight, weights = placed(backend, shape[-1:], dtype, mean=1)
    if residual_dtype is None:
        rl.rms_norm(x.array, weight.array, EPS, weight_offset=weight_offset, out=x.array)
    else:
        residual, terms = placed(backend, shape, residual_dtype, "padded", spread=3)
        _, total = rl.rms_norm(
            x.array, weight.array, EPS, weight_offset=weight_offset, residual=residual.array, out=x.array
        )
        values = reference.rounded(values + terms, residual_dtype)
        assert (rl.to_numpy(total) == rl.to_numpy(placed_like(backend, values, residual_dtype))).all()
    judge(x, affine(normalized(values, centred=False), weights + weight_offset, 0), weight)


def placed_like(backend, values, dtype):
    return Placed(backend, values.shape, dtype, values=values).array
