"""Attention with operands or a cache in FP8, against float64 on their real values."""

from dataclasses import replace

import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.attention import Case, Trial, dense
from harness.backends import emulated
from harness.placement import Placed

pytestmark = pytest.mark.emulated

RULES = [
    {},
    {"is_causal": True, "dtype": "float16"},
    {"softcap": 3.0, "scale": -0.2, "sinks": True},
    {"spread": 40.0},
]


@pytest.mark.parametrize("rules", RULES, ids=str)
@pytest.mark.parametrize("scales", ["one", "head", "row"])
@pytest.mark.parametrize("size", [80, 128])
def test_caches(backend, size, scales, rules):
    case = Case((2, 2, 2), (1, 300, 0), size, "paged", heads=8, kv_heads=4, fp8={"k": scales, "v": scales})
    Trial(backend, replace(case, **rules)).run()


@pytest.mark.parametrize(
    "case",
    [
        Case((1,), (40,), form="paged", heads=4, page_size=4, fp8={"k": "head", "v": "head"}),
        Case((1,), (40,), form="paged", fp8={"k": "head"}),
        Case((1,), (40,), form="paged", fp8={"q": "row", "k": "one", "v": "one"}),
        Case((1,), (40,), form="paged", dtype="float32", fp8={"k": "one", "v": "head"}),
        Case((1,), (70,), 576, "paged", 512, kv_heads=1, fp8={"k": "one", "v": "one"}),
        Case((50, 1), (200, 33), form="paged varlen", is_causal=True, fp8={"k": "head", "v": "head"}),
    ],
    ids=str,
)
def test_unusual_caches(backend, case):
    Trial(backend, case).run()


@pytest.mark.parametrize("rules", [*RULES, {"mask": "bool"}], ids=str)
@pytest.mark.parametrize(
    "fp8",
    [{"q": "row", "k": "head"}, {"q": "head", "k": "one", "v": "head"}, {"k": "row", "v": "row"}],
    ids=str,
)
def test_quantised_operands(backend, fp8, rules):
    Trial(backend, dense(150, 290, 128, heads=4, kv_heads=2, fp8=fp8, **rules)).run()


def test_quantised_operands_of_several_sequences(backend):
    Trial(backend, Case((1, 140), (300, 140), 128, "varlen", fp8={"q": "row", "k": "head", "v": "one"})).run()


@pytest.mark.parametrize("size", [64, 128])
def test_quantize_input_is_quantize_and_then_attention(backend, size):
    values = np.random.default_rng(0).normal(size=(3, 2, 2, 150, size))
    q, k, v = (Placed(backend, x.shape, "bfloat16", values=x).array for x in values)
    results = [Placed(backend, q.shape, "bfloat16") for _ in range(3)]
    rl.attention(q, k, v, quantize_input="fp8_e4m3", out=results[0].array)
    rounded = rl.quantize(q, "fp8_e4m3", block=(1, -1)), rl.quantize(k, "fp8_e4m3", block=(-1, -1))
    rl.attention(*rounded, v, out=results[1].array)
    rl.attention(q, k, v, out=results[2].array)
    fused, apart, exact = (result.values_after_writing(result.download()) for result in results)
    assert np.array_equal(fused, apart)
    assert 0.01 < np.linalg.norm(fused - exact) / np.linalg.norm(exact) < 0.06


@pytest.mark.large
def test_sums_stay_accurate_over_128k_keys(backend):
    """One key has a third of the weight. Each other adds too little for FP8's accumulators to keep."""
    keys = 1 << (12 if emulated() else 17)
    one, two = 0x38, 0x40  # In E4M3.
    k, v = np.zeros((2, keys // 16, 16, 1, 128), np.uint8)
    k[0, 0, 0, 0], v[:] = one, one
    v[0, 0] = two
    arrays = [
        Placed(backend, np.shape(values), dtype, values=values).array
        for values, dtype in (
            (np.ones((1, 1, 128)), "float16"),
            (k, "uint8"),
            (v, "uint8"),
            ([1.0], "float32"),
            (np.arange(keys // 16)[None], "int32"),
            ([keys], "int32"),
        )
    ]
    q, k, v, scale, table, lengths = arrays
    out = Placed(backend, (1, 1, 128), "float16")
    caches = (rl.Quantized(cache, scale, "fp8_e4m3", (-1, -1)) for cache in (k, v))
    with rl.options(batch_invariant=True):
        rl.attention_paged(q, *caches, table, lengths, scale=float(np.log((keys - 1) / 2)), out=out.array)
    expected = np.full((1, 1, 128), 4 / 3)
    reference.assert_matches(
        out.values_after_writing(out.download()), reference.Bounded(expected, 1e-3), "float16"
    )


X = np.ones((2, 4, 2, 128), np.float32)
TABLE, LENGTHS = np.zeros((2, 1), np.int32), np.ones(2, np.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rl.attention(X, X, X, quantize_input="mxfp4"), ValueError, "quantize_input"),
        (
            lambda: rl.attention(rl.quantize(X, "fp8_e4m3"), X, X, quantize_input="fp8_e4m3"),
            TypeError,
            "must be plain",
        ),
        (lambda: rl.attention(X, X, X, out_dtype="float16"), TypeError, "must be float32 like q"),
        (
            lambda: rl.attention_paged(X[:, 0], rl.quantize(X, "mxfp4"), X, TABLE, LENGTHS),
            ValueError,
            "k_cache is a Quantized",
        ),
        (
            lambda: rl.attention_paged(
                X[:, 0],
                X,
                rl.Quantized(X.astype(np.uint8), np.ones(3, np.float32), "fp8_e4m3", (-1, -1)),
                TABLE,
                LENGTHS,
            ),
            ValueError,
            "v_cache.scales has shape",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
