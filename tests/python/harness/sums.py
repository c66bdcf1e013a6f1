"""Running `sum`, and judging it against float64."""

import ml_dtypes
import numpy as np

import ridgeline as rl
from harness.placement import Placed
from ridgeline._frameworks.ndarray import NUMPY_DTYPES


def check_sum(backend, shape, axis, dtype="float32", layout="dense", out_dtype=None, values=None):
    """The values are small integers by default, whose sums are exact."""
    exact = values is None
    out_dtype = out_dtype or ("float64" if backend.has_float64 else "float32")
    values = np.random.default_rng(0).integers(-9, 10, shape) if exact else values
    x = Placed(backend, shape, dtype, layout, values)
    expected = np.asarray(values).astype(NUMPY_DTYPES[dtype]).astype(float).sum(axis)
    out = Placed(backend, expected.shape, out_dtype, layout)
    with backend.watch_allocations():
        assert rl.sum(x.array, axis, out=out.array) is out.array
    relative = 0 if exact else float(ml_dtypes.finfo(NUMPY_DTYPES[out_dtype]).eps) / 2 + 1e-7
    with np.errstate(all="ignore"):
        expected = np.where(
            np.isinf(expected.astype(NUMPY_DTYPES[out_dtype])), np.copysign(np.inf, expected), expected
        )
    np.testing.assert_allclose(out.values_after_writing(out.download()), expected, rtol=relative)
    x.assert_unchanged()
