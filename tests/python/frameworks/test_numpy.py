"""What is particular to NumPy arrays."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import ridgeline as rl

X = np.arange(12, dtype=np.float32).reshape(3, 4)
WEIGHT = np.arange(8, dtype=np.float32).reshape(2, 4)


def at_odd_address(values):
    array = np.ndarray(values.shape, values.dtype, np.zeros(values.nbytes + 1, np.uint8), offset=1)
    array[...] = values
    return array


def as_record_field(values):
    records = np.zeros(values.shape, [("value", values.dtype), ("flag", np.uint8)])
    records["value"] = values
    return records["value"]


@pytest.mark.parametrize("awkward", [at_odd_address, as_record_field, lambda values: values.astype(">f4")])
def test_awkward_memory(awkward):
    out = awkward(np.zeros((3, 2), np.float32))
    assert rl.linear(awkward(X), awkward(WEIGHT), out=out) is out
    np.testing.assert_array_equal(out, X @ WEIGHT.T)


def test_broadcast_read_only_and_scalar_inputs():
    x = np.broadcast_to(X[0], (5, 4))
    np.testing.assert_array_equal(rl.addmm(np.float32(2), x, WEIGHT.T), x @ WEIGHT.T + 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "bf16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_dtype_spellings(dtype):
    assert rl.linear(X, WEIGHT, out_dtype=dtype).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_inputs_are_not_copied(dtype):
    weight = np.ones((2000, 2000), dtype)[::-1, ::2]
    x = np.ones(1000, dtype)
    rl.linear(x, weight)
    tracemalloc.start()
    result = rl.linear(x, weight)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (result == 1000).all()
    assert peak < weight.nbytes / 20
