"""The slow, obvious float64 results, and how far a right one may be from them."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ridgeline import SwiGLU
from ridgeline._frameworks.ndarray import NUMPY_DTYPES

FP32_ULP = 2.0**-23
# TF32 drops bits of each operand. An FP8 wgmma drops the bits of each term that lie 13 below the largest
# term.
LOW_PRECISION_ERROR = 2.0**-10
STEEPEST_SLOPE = 1.13  # The largest slope of GELU, SiLU and x * sigmoid(alpha * x).


@dataclass
class Bounded:
    """A value, and the most by which fp32 arithmetic may miss it."""

    value: np.ndarray
    error: np.ndarray

    def plus(self, term):
        total = self.value + term
        return Bounded(total, self.error + FP32_ULP * (np.abs(term) + np.abs(total)))


def is_gated(activation):
    return activation in ("swiglu", "geglu", "geglu_tanh") or isinstance(activation, SwiGLU)


def matmul(a, b, alpha=1.0, low_precision=False):
    # Rounding errors add up like a random walk. The factor of 2 allows for the tensor cores' truncation.
    relative = FP32_ULP * (4 + 2 * math.sqrt(a.shape[-1])) + (LOW_PRECISION_ERROR if low_precision else 0)
    return Bounded(alpha * (a @ b), abs(alpha) * relative * (np.abs(a) @ np.abs(b)))


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x):
    return x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


PLAIN_ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * _sigmoid(x),
}


def _through(function, sums):
    value = function(sums.value)
    return Bounded(value, STEEPEST_SLOPE * sums.error + FP32_ULP * (4 * np.abs(value) + 3))


def activate(sums, activation, gate_layout):
    if activation in (None, "add_relu"):
        return sums
    if activation == "squared_relu":
        value = np.maximum(sums.value, 0)
        return Bounded(value**2, sums.error * (2 * value + sums.error) + FP32_ULP * value**2)
    if not is_gated(activation):
        return _through(PLAIN_ACTIVATIONS[activation], sums)

    half = sums.value.shape[-1] // 2
    halves = {
        "first": (slice(0, half), slice(half, None)),
        "second": (slice(half, None), slice(0, half)),
        "interleaved": (slice(0, None, 2), slice(1, None, 2)),
    }[gate_layout]
    gate, up = (Bounded(sums.value[..., part], sums.error[..., part]) for part in halves)
    if isinstance(activation, SwiGLU):
        limit = activation.limit
        gate = _through(
            lambda x: np.minimum(x, limit) * _sigmoid(activation.alpha * np.minimum(x, limit)), gate
        )
        up = Bounded(np.clip(up.value, -limit, limit), up.error).plus(activation.up_offset)
    else:
        gate = _through(
            PLAIN_ACTIVATIONS[{"geglu": "gelu", "geglu_tanh": "gelu_tanh", "swiglu": "silu"}[activation]],
            gate,
        )
    value = gate.value * up.value
    error = gate.error * (np.abs(up.value) + up.error) + up.error * np.abs(gate.value)
    return Bounded(value, error + FP32_ULP * np.abs(value))


def after_residual(sums, activation):
    return Bounded(np.maximum(sums.value, 0), sums.error) if activation == "add_relu" else sums


def rounded(values, dtype):
    return np.asarray(values, np.float32).astype(NUMPY_DTYPES[dtype]).astype(np.float64)


def assert_matches(got, expected, dtype, exact=False):
    assert got.shape == expected.value.shape
    if exact:
        right = got == rounded(expected.value, dtype)
    else:
        limits = ml_dtypes.finfo(NUMPY_DTYPES[dtype])
        rounding = float(limits.eps) / 2 * (np.abs(expected.value) + expected.error) + float(
            limits.smallest_subnormal
        )
        # The comparison is written so that a NaN fails it.
        right = np.abs(got - expected.value) <= expected.error + rounding
    if not right.all():
        first = tuple(int(index) for index in np.argwhere(~right)[0])
        raise AssertionError(
            f"{(~right).sum()} of {right.size} elements are wrong; "
            f"{first} is {got[first]}, not {expected.value[first]}"
        )
