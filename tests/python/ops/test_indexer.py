"""The indexer's logits against float64, with every kernel."""

import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.placement import Placed
from ridgeline import _native
from ridgeline._frameworks.ndarray import NUMPY_DTYPES
from ridgeline._ops.indexer import indexer_attributes
from ridgeline._ops.options import forced_kernel, state
from ridgeline._ops.schema import INDEX_OF
from ridgeline._quantized import map_arrays

pytestmark = pytest.mark.emulated

FP8 = "float8_e4m3fn"


class Logits:
    """One sequence for each row of `ends`. With `starts` there is only one, and it is not paged."""

    def __init__(
        self, backend, ends, keys, starts=None, heads=32, size=64, dtype=FP8, page_size=64, layout="dense"
    ):
        self.backend, self.ends, self.paged = backend, np.atleast_2d(ends), starts is None
        self.starts = np.zeros_like(self.ends) if self.paged else np.atleast_2d(starts)
        random = np.random.default_rng(heads + size)
        q = reference.rounded(random.normal(size=(*self.ends.shape, heads, size)), dtype)
        k = reference.rounded(random.normal(size=(len(q), keys, size)), dtype)
        scales = reference.rounded(
            random.normal(size=(len(q), keys, 1)) if dtype == FP8 else k[..., :1] ** 0, "float32"
        )
        weights = reference.rounded(random.normal(size=q.shape[:-1]), "bfloat16")
        dots = reference.matmul(
            q, (k * scales)[:, None].swapaxes(2, 3), low_precision=backend.on_gpu and dtype == FP8
        )
        self.logits = np.einsum("sqh,sqhk->sqk", weights, np.maximum(dots.value, 0))
        self.error = np.einsum("sqh,sqhk->sqk", np.abs(weights), 2 * dots.error)

        def place(values, dtype, layout="dense"):
            return Placed(backend, np.shape(values), dtype, layout, values).array

        if self.paged:
            order = random.permutation(len(q) * keys // page_size)
            used = np.arange(0, keys, page_size) < self.ends.max(1, keepdims=True)
            own = (
                place(np.where(used, np.argsort(order).reshape(used.shape), -3), "int32"),
                place(self.ends, "int64"),
            )
            k[np.arange(keys) >= self.ends.max(1, keepdims=True)] = np.nan
            k, scales = (x.reshape(len(order), page_size, -1)[order] for x in (k, scales))
        else:
            q, k, scales, weights = q[0], k[0], scales[0], weights[0]
            own = place(starts, "int64"), place(ends, "int32")
        if dtype == FP8:
            k = place(k.astype(NUMPY_DTYPES[FP8]).view(np.uint8), "uint8", layout)
            k = rl.Quantized(k, place(scales, "float32", layout), "fp8_e4m3", (1, -1))
        else:
            k = place(k, dtype, layout)
        self.inputs = (
            place(q, dtype, layout),
            k,
            place(weights, "bfloat16" if heads == 32 else "float32", layout),
            *own,
        )
        self.layout = layout

    def check(self, max_keys=None, leave_rest=False, out_dtype="float32"):
        keys = self.logits.shape[-1]
        columns = max_keys or keys
        starts, ends = (np.clip(bound, 0, keys)[..., None] for bound in (self.starts, self.ends))
        key = np.arange(columns) + (starts if max_keys else 0 * starts)
        inside = (key >= starts) & (key < ends)
        value, error = (
            np.take_along_axis(x, np.minimum(key, keys - 1), 2)[inside] for x in (self.logits, self.error)
        )
        name = "indexer_logits_paged" if self.paged else "indexer_logits"
        out = Placed(self.backend, inside.shape[not self.paged :], out_dtype, self.layout)
        inputs = tuple(map_arrays(self.backend.export, x) for x in self.inputs)
        attributes = indexer_attributes(max_keys, leave_rest)
        for kernel, _ in _native.kernels(
            INDEX_OF[name], inputs, self.backend.export(out.array), attributes, state.values
        ):
            out.reset()
            with forced_kernel(kernel), rl.options(num_sms=3):
                getattr(rl, name)(*self.inputs, max_keys=max_keys, leave_rest=leave_rest, out=out.array)
            got = out.values_after_writing(out.download()).reshape(inside.shape)
            reference.assert_matches(got[inside], reference.Bounded(value, error), out_dtype)
            assert (np.isnan(got[~inside]) if leave_rest else got[~inside] == -np.inf).all(), kernel


RANGES = {
    "starts": [0, 0, 70, 500, -5, 9, 130, 0, 0, 64, 1, 2, 3],
    "ends": [1, 0, 700, 900, 64, 3, 131, 650, 65, 128, 9, 9, 9],
}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("heads", "size"), [(32, 32), (32, 64), (32, 128), (64, 32), (64, 64), (64, 128), (5, 48)]
)
def test_ranges(backend, heads, size):
    logits = Logits(backend, keys=700, heads=heads, size=size, **RANGES)
    logits.check()
    logits.check(max_keys=300, leave_rest=True, out_dtype="bfloat16")


@pytest.mark.sanitize
@pytest.mark.parametrize(("heads", "page_size"), [(64, 64), (32, 128), (32, 16)])
def test_pages(backend, heads, page_size):
    logits = Logits(backend, [[0, 0], [767, 768], [65, 3]], 768, heads=heads, size=128, page_size=page_size)
    logits.check(out_dtype="float16")
    logits.check(max_keys=700, leave_rest=True)


def test_more_pages_than_a_warp_has_lanes(backend):
    Logits(backend, [[2500]] * 6, 2560, heads=8, size=32).check()


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16"},
        {"dtype": "float32", "size": 7},
        {"heads": 70, "size": 130},
        {"layout": "transposed"},
        {"layout": "padded"},
    ],
    ids=str,
)
def test_other_dtypes_sizes_and_strides(backend, settings):
    Logits(backend, keys=200, **RANGES, **settings).check(max_keys=250)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("index", "values", "name"), [(3, [[99, -1]], "page_table"), (4, [[2**40]], "kv_lengths")]
)
def test_indices_out_of_range(backend, index, values, name):
    inputs = list(Logits(backend, [[100]], 128).inputs)
    inputs[index] = Placed(backend, np.shape(values), "int64", values=values).array
    out = Placed(backend, (1, 1, 128), "float32")
    if backend.on_gpu:
        rl.indexer_logits_paged(*inputs, out=out.array)
        out.values_after_writing(out.download())
    else:
        with pytest.raises(ValueError, match=name):
            rl.indexer_logits_paged(*inputs, out=out.array)
        out.assert_unchanged()


Q, K, WEIGHTS, BOUNDS = (
    np.ones((3, 2, 32), np.float32),
    np.ones((5, 32), np.float32),
    np.ones((3, 2), np.float32),
    np.arange(3),
)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, "q has shape"),
        ({"q": rl.quantize(Q, "fp8_e4m3")}, TypeError, "multiply weights by its scales"),
        ({"k": K[:, :8]}, ValueError, "q's head size"),
        ({"k": rl.quantize(K, "mxfp4")}, ValueError, "must be FP8"),
        ({"weights": WEIGHTS.T}, ValueError, "weights has shape"),
        ({"starts": BOUNDS[:2]}, ValueError, "starts has shape"),
        ({"max_keys": 0}, ValueError, "max_keys is 0"),
        ({"max_keys": -1}, ValueError, "max_keys is -1"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        rl.indexer_logits(**{"q": Q, "k": K, "weights": WEIGHTS, "starts": BOUNDS, "ends": BOUNDS, **change})
