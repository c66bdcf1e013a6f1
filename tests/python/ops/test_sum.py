import math

import numpy as np
import pytest

import ridgeline as rl
from harness.backends import emulated
from harness.placement import LAYOUTS, Placed
from harness.sums import check_sum

pytestmark = [pytest.mark.emulated, pytest.mark.also_webgpu]


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", [*LAYOUTS, "channels-last-padded"])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_any_layout(backend, layout, axis):
    check_sum(backend, (3, 2, 4, 2, 19), axis, layout=layout)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((), None),
        ((1,), 0),
        ((0, 5), None),
        ((0, 5), 0),
        ((0, 5), 1),
        ((700, 1), 1),
        ((70, 252), 1),
        ((2, 4097), 1),
        ((2, 16385), 1),
        ((33000,), None),
        ((513, 3), 0),
        ((17, 1030), 0),
        ((2, 1100, 33), 1),
    ],
    ids=str,
)
def test_sizes_around_teams_and_chunks(backend, shape, axis):
    check_sum(backend, shape, axis)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_long_rows_at_every_alignment(backend, dtype):
    check_sum(backend, (9, 16384 + 8192 + 3), 1, dtype)


def test_three_levels_of_chunks_on_few_sms(backend):
    with rl.options(num_sms=2):
        check_sum(backend, (512 * 512 + 1, 2), 0, "bfloat16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_every_dtype_is_rounded_once(backend, dtype, axis):
    values = np.random.default_rng(1).normal(size=(130, 150))
    check_sum(backend, values.shape, axis, dtype, out_dtype=dtype, values=values)


def test_cancellation_and_special_values(backend):
    values = np.ones((4, 1001))
    values[0, :2], values[1, 5], values[2, 7], values[3, :2] = (1e12, -1e12), np.nan, np.inf, (3e38, 3e38)
    check_sum(backend, values.shape, 1, values=values)


def test_a_broadcast_array(backend):
    if emulated():
        pytest.skip("too slow for the emulator")
    row = Placed(backend, (1 << 12,), "float32", values=0.1)
    repeats = 1 << (21 if backend.on_cuda else 14)
    x = backend.view(row.buffer, "float32", (repeats, 1 << 12), (0, 1), row._place[-1])
    assert float(rl.sum(x)) == float(np.float32(0.1)) * math.prod(x.shape)


def test_the_bits_do_not_depend_on_the_processors(backend):
    x = Placed(backend, (600, 500), "float64", values=np.random.default_rng(2).normal(size=(600, 500))).array
    for axis in (None, 0, 1):
        whole = rl.sum(x, axis).tolist()
        with rl.options(num_sms=1, num_threads=1):
            assert rl.sum(x, axis).tolist() == whole


def test_the_result_s_dtype():
    x = np.full(100_000, 1, np.float16)
    assert (rl.sum(x[:9]).dtype, rl.sum(x, out_dtype="float32").item()) == (np.float16, 100_000)
    assert rl.sum(x, out_dtype=np.float64).dtype == np.float64


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones((2, 3)), 2), ValueError, r"sum: axis is 2, but x has shape \[2, 3\]"),
        ((np.ones((2, 3)), (0, 1)), TypeError, "axis is of type tuple"),
        ((np.ones(3, int),), TypeError, "x is int64, but must be float16, bfloat16, float32 or float64"),
        (
            (np.ones(3, complex),),
            TypeError,
            "x is complex128, but must be float16, bfloat16, float32 or float64",
        ),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        rl.sum(*arguments)
