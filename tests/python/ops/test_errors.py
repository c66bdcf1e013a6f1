"""Bad input raises before anything is written, and says what is wrong."""

import math
import threading

import numpy as np
import pytest

import ridgeline as rl
from harness.placement import Placed
from ridgeline._ops.options import state


class Arrays:
    def __init__(self, backend):
        self._backend = backend
        self.made = []
        self.x, self.w, self.out = self(4, 8), self(6, 8), self(4, 6)

    def __call__(self, *shape, dtype="float32"):
        self.made.append(Placed(self._backend, shape, dtype, values=1))
        return self.made[-1].array

    def strided(self, shape, strides):
        self(64)
        return self._backend.view(self.made[-1].buffer, "float32", shape, strides, 64)


def overlapping_residual(a):
    rows = a(5, 6)
    rl.linear(a.x, a.w, residual=rows[1:], out=rows[:4])


def transposed_c(a):
    square = a(8, 8)
    rl.addmm(square.T, a(8, 8), a(8, 8), out=square)


BAD_CALLS = [
    (
        lambda a: rl.linear(a.x, a(6, 7), out=a.out),
        ValueError,
        r"linear: weight has shape \[6, 7\], but must be \[N, 8\]",
    ),
    (lambda a: rl.linear(a.x, a(2, 6, 8)), ValueError, r"weight has shape \[2, 6, 8\]"),
    (lambda a: rl.linear(a(), a.w), ValueError, r"x has shape \[\], but needs at least one axis"),
    (lambda a: rl.linear(a.x, None), TypeError, "linear: weight is missing"),
    (lambda a: rl.linear(None, None), TypeError, "linear: x is missing"),
    (lambda a: rl.linear(a.x, [[1.0] * 8]), TypeError, "linear: weight is of type list"),
    (
        lambda a: rl.linear(a.x, a(6, 8, dtype="float16")),
        TypeError,
        "weight is float16, but must be float32 like x",
    ),
    (lambda a: rl.linear(a.x, a.w, a(5), out=a.out), ValueError, r"bias has shape \[5\], but must be \[6\]"),
    (lambda a: rl.linear(a.x, a.w, residual=a(3, 6)), ValueError, r"residual has shape \[3, 6\].*\[4, 6\]"),
    (lambda a: rl.linear(a.x, a(7, 8), activation="swiglu"), ValueError, "needs an even number of rows"),
    (
        lambda a: rl.linear(a.x, a.w, activation="tanh"),
        ValueError,
        "activation is 'tanh', but must be one of.*'gelu'",
    ),
    (
        lambda a: rl.linear(a.x, a.w, activation=abs),
        TypeError,
        "activation is of type builtin.*must be a string",
    ),
    (lambda a: rl.linear(a.x, a.w, activation=rl.SwiGLU(limit=math.nan)), ValueError, "a positive limit"),
    (lambda a: rl.linear(a.x, a.w, gate_layout="last"), ValueError, "gate_layout is 'last'"),
    (lambda a: rl.linear(a.x, a.w, out_dtype="int8"), ValueError, "out_dtype is 'int8'"),
    (
        lambda a: rl.linear(a.x, a.w, out=a.out, out_dtype="float16"),
        TypeError,
        "out is float32, but out_dtype is float16",
    ),
    (
        lambda a: rl.linear(a.x, a.w, out=a(6, 4)),
        ValueError,
        r"out has shape \[6, 4\], but the result has shape \[4, 6\]",
    ),
    (lambda a: rl.linear(a.x, a(8, 8), out=a.x), ValueError, "out overlaps x"),
    (lambda a: rl.linear(a.x, a.w, a.out[0], out=a.out), ValueError, "out overlaps bias"),
    (lambda a: rl.linear(a.x, a.w, residual=a.out[0], out=a.out), ValueError, "out overlaps residual"),
    (overlapping_residual, ValueError, "out overlaps residual, but must be exactly that array"),
    (transposed_c, ValueError, "addmm: out overlaps c"),
    (lambda a: rl.linear(a.x, a.w, out=a.strided((4, 6), (0, 1))), ValueError, "must not share memory"),
    (lambda a: rl.fill(a.strided((4, 6), (5, 1)), 0), ValueError, "fill: out .* must not share memory"),
    (lambda a: rl.matmul(a.x, a.w), ValueError, r"matmul: b has shape \[6, 8\], but needs 8 rows"),
    (lambda a: rl.matmul(a(2, 4, 8), a(3, 8, 6)), ValueError, "batch axes must broadcast"),
    (lambda a: rl.addmm(a(2, 4, 6), a.x, a.w.T), ValueError, r"addmm: c has shape \[2, 4, 6\]"),
    (
        lambda a: rl.addmm(a.out, a.x, a.w.T, alpha="2"),
        TypeError,
        "alpha is of type str, but must be a real number",
    ),
    (lambda a: rl.fill(a.out, None), TypeError, "fill: value is of type NoneType"),
    (lambda a: rl.fill(None, 0), TypeError, "fill: out is missing"),
]


@pytest.mark.parametrize(
    ("call", "error", "message"), BAD_CALLS, ids=[message for _, _, message in BAD_CALLS]
)
def test_bad_call(backend, call, error, message):
    arrays = Arrays(backend)
    with pytest.raises(error, match=message):
        call(arrays)
    for placed in arrays.made:
        placed.assert_unchanged()
    assert (rl.linear(arrays.x, arrays.w) == 8).all()


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.uint16, np.complex64, object, "U1"])
def test_unsupported_numpy_dtype(dtype):
    with pytest.raises(TypeError, match=r"matmul: a is .*, but must be float16, bfloat16 or float32"):
        rl.matmul(np.ones((2, 2), dtype), np.ones((2, 2), np.float32))


def test_read_only_out():
    out = np.ones(3, np.float32)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="fill: out is read-only"):
        rl.fill(out, 0)


def test_too_many_axes():
    with pytest.raises(ValueError, match="out has 33 axes"):
        rl.fill(np.ones((1,) * 33, np.float32), 0)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"num_sms": -1}, ValueError),
        ({"num_threads": 1.5}, TypeError),
        ({"batch_invariant": "no"}, TypeError),
        ({"fast": True}, TypeError),
    ],
)
def test_bad_options(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        rl.options(**settings)


def test_options_nest_unwind_and_belong_to_one_thread():
    before = state.values
    seen = []
    with rl.options(num_threads=3, batch_invariant=True):
        with pytest.raises(KeyError), rl.options(num_threads=5):  # noqa: PT012
            seen.append(state.values)
            raise KeyError
        seen.append(state.values)
        other = threading.Thread(target=lambda: seen.append(state.values))
        other.start()
        other.join()
    assert seen == [(True, False, 0, 5, ""), (True, False, 0, 3, ""), before]
    assert state.values == before
