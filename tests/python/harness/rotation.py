"""Rotary embedding in float64, and operands for its tests."""

import numpy as np

from harness import reference
from harness.placement import Placed


def expected_rotation(x, cos, sin, interleaved=False, full_tables=False, norm=None, weight_offset=0.0):
    if norm is not None:
        rows = x.reshape(-1, len(norm))
        rows = rows / np.sqrt((rows * rows).mean(-1, keepdims=True) + 1e-6) * (norm + weight_offset)
        x = rows.reshape(x.shape)
    turned = cos.shape[-1] * (1 if full_tables else 2)
    low, high = (
        (np.s_[..., 0:turned:2], np.s_[..., 1:turned:2])
        if interleaved
        else (np.s_[..., : turned // 2], np.s_[..., turned // 2 : turned])
    )
    entries = (low, high) if full_tables else (..., ...)
    result = x.copy()
    result[low] = x[low] * cos[entries[0]] - x[high] * sin[entries[0]]
    result[high] = x[high] * cos[entries[1]] + x[low] * sin[entries[1]]
    return reference.Bounded(result, 1e-5 * np.abs(x).max(-1, keepdims=True))


def normal(backend, seed, shape, dtype, layout="dense"):
    values = reference.rounded(np.random.default_rng(seed).normal(size=shape), dtype)
    return values, Placed(backend, shape, dtype, layout, values)


def indices(backend, values, dtype="int32"):
    array = np.array(values, dtype)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return backend.view(backend.upload(array.ravel().view(np.uint8)), dtype, array.shape, strides, 0)
