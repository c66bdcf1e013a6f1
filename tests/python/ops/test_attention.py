"""The three forms of attention against float64, on every back end."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.attention import PATTERNS, Case, Trial, dense
from harness.backends import emulated
from harness.placement import Placed
from ridgeline._frameworks.ndarray import NUMPY_DTYPES
from ridgeline._ops.options import forced_kernel

pytestmark = [pytest.mark.emulated, pytest.mark.also_webgpu]

RULES = [
    {},
    {"is_causal": True},
    {"window": (20, 7)},
    {"window": (0, 0)},
    {"window": (None, 3), "dtype": "float16"},
    {"window": (140, None), "is_causal": True, "sinks": True},
    {"softcap": 3.0, "scale": 0.4},
    {"scale": -0.2, "is_causal": True},
    {"scale": 0.0},
    {"heads": 6, "kv_heads": 2, "is_causal": True},
    {"heads": 5, "kv_heads": 1, "sinks": True, "dtype": "float32"},
    {"value_size": 24},
    {"spread": 300.0},
]
FORMS = [
    dense(150, 290),
    dense(290, 150),
    Case((1, 0, 140, 37, 5), (300, 9, 140, 20, 0), form="varlen"),
    Case((1, 1, 1), (1, 300, 0), form="paged"),
    Case((3, 3), (2, 257), form="paged", index_dtype="int64"),
    Case((1, 140, 0, 2), (17, 300, 40, 128), form="paged varlen"),
]


@pytest.mark.parametrize("rules", RULES, ids=str)
@pytest.mark.parametrize("case", FORMS, ids=str)
def test_every_rule_in_every_form(backend, case, rules):
    Trial(backend, replace(case, **rules)).run()


def test_a_key_that_dominates_its_row_is_not_rounded(backend):
    """Two distant keys have the same value, and each row prefers one by its own margin."""
    value = 4 - 2**-6  # Just under a power of two, where a probability's rounding shows most.
    q, k = np.zeros((1, 1, 128, 64)), np.zeros((1, 1, 600, 64))
    q[..., 0], q[..., 1] = np.concatenate([np.linspace(-4, -2, 64), np.linspace(2, 4, 64)]), 1
    k[..., 1:-1, 1], k[..., 0, 0] = -50, 1
    arrays = [Placed(backend, x.shape, "bfloat16", values=x).array for x in (q, k, np.full(k.shape, value))]
    out = Placed(backend, q.shape, "bfloat16")
    with rl.options(batch_invariant=True):
        rl.attention(*arrays, scale=1.0, out=out.array)
    assert np.all(out.values_after_writing(out.download()) == value)


@pytest.mark.parametrize(
    ("size", "value_size"),
    [(size, size) for size in (1, 7, 8, 32, 40, 72, 80, 96, 100, 128, 160, 200, 256, 257, 512)]
    + [(192, 128), (576, 512), (16, 256), (64, 3)],
)
def test_head_sizes(backend, size, value_size):
    Trial(backend, dense(33, 130, size, batch=1, value_size=value_size, dtype="float16")).run()
    Trial(backend, Case((1, 1), (5, 70), size, "paged", value_size, heads=4, kv_heads=1)).run()


@pytest.mark.parametrize("broadcasts", [(), (1,), (1, 2), (0, 1), (3,)], ids=str)
@pytest.mark.parametrize("mask", ["bool", "bfloat16", "float32"])
def test_masks(backend, mask, broadcasts):
    for keys, is_causal in ((170, False), (171, True)):
        case = dense(70, keys, heads=4, kv_heads=2, mask=mask, mask_broadcasts=broadcasts)
        Trial(backend, replace(case, is_causal=is_causal)).run()


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("mask", "least"), [("bool", False), ("bfloat16", True), ("float32", False)])
def test_masks_that_hide_whole_blocks(backend, pattern, mask, least):
    case = dense(
        150, 801, kv_heads=1, mask=mask, mask_broadcasts=(1,), pattern=pattern, hides_with_least=least
    )
    Trial(backend, case).run()
    Trial(backend, replace(case, queries=(1, 1), keys=(9000, 9000))).run()
    Trial(backend, replace(case, queries=(400,), keys=(400,), mask_broadcasts=(1, 2), is_causal=True)).run()


@pytest.mark.parametrize("heads", [16, 128])
def test_latent_attention(backend, heads):
    case = Case((2, 2), (200, 65), 576, "paged", 512, heads, 1, is_causal=True, latent=True, page_size=64)
    Trial(backend, case).run()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "layouts",
    [
        ("batch-inside", "padded", "batch-inside", "padded", "batch-inside"),
        ("transposed", "offset", "odd-pitch", "transposed", "padded"),
        ("strided", "transposed", "transposed", "offset", "transposed"),
        ("odd-pitch", "batch-inside", "strided", "strided", "offset"),
        ("reversed",) * 5,
    ],
    ids="-".join,
)
def test_strides(backend, layouts):
    layouts = dict(zip(("q", "k", "v", "attn_mask", "out"), layouts, strict=True))
    Trial(backend, dense(40, 90, mask="float32", layouts=layouts)).run()
    for form in ("varlen", "paged varlen"):
        Trial(backend, Case((20, 3), (20, 150), form=form, layouts=layouts)).run()


@pytest.mark.parametrize("page_size", [1, 2, 8, 64, 128, 512])
def test_page_sizes(backend, page_size):
    Trial(backend, Case((2, 2), (129, 600), 128, "paged", page_size=page_size, is_causal=True)).run()


@pytest.mark.parametrize("case", [dense(0, 5), dense(5, 0), dense(5, 0, sinks=True), dense(1, 1)], ids=str)
def test_nothing_or_almost(backend, case):
    Trial(backend, case).run()


def placed(backend, values, dtype="float16"):
    return Placed(backend, np.shape(values), dtype, values=values).array


def result_of(backend, function, shape, *arguments, **settings):
    out = Placed(backend, shape, "float16")
    function(*arguments, out=out.array, **settings)
    return out.values_after_writing(out.download())


@pytest.mark.parametrize("step", [0.01, 0.05, 3.0])
def test_scores_that_keep_rising(backend, step):
    """The softmax's pivot lags behind the row max, and must catch up before a probability overflows."""
    keys = 1000
    k = np.zeros((keys, 64))
    k[:, 0] = np.arange(keys)
    v = reference.rounded(np.random.default_rng(0).normal(size=(keys, 64)), "float16")
    got = result_of(
        backend, rl.attention, (3, 64), *(placed(backend, x) for x in (np.ones((3, 64)), k, v)), scale=step
    )
    weights = np.exp(step * (k[:, 0] - keys))
    weights = np.tile(weights / weights.sum(), (3, 1))
    reference.assert_matches(got, reference.Bounded(weights @ v, 2.0**-10 * weights @ np.abs(v)), "float16")


@pytest.mark.sanitize
@pytest.mark.parametrize("hidden_by", ["bool", "float16", "is_causal"])
def test_a_cache_that_is_nan_but_for_one_row(backend, hidden_by):
    cache = np.full((1, 2, 128, 64), np.nan)
    cache[:, :, 0] = reference.rounded(np.random.default_rng(0).normal(size=(2, 64)), "float16")
    in_use = np.arange(128) < 1
    if hidden_by == "is_causal":
        settings = {"is_causal": True}
    else:
        mask = in_use if hidden_by == "bool" else np.where(in_use, 0, -np.inf)
        settings = {"attn_mask": placed(backend, mask, hidden_by)}
    q, kv = placed(backend, np.ones((1, 2, 1, 64))), placed(backend, cache)
    got = result_of(backend, rl.attention, q.shape, q, kv, kv, **settings)
    assert np.array_equal(got, cache[:, :, :1])


@pytest.mark.parametrize("keys", [7, 300])
@pytest.mark.parametrize(
    ("dtype", "mask_dtype"),
    [("float32", "float32"), ("float16", "float32"), ("bfloat16", "float32"), ("bfloat16", "bfloat16")],
)
def test_a_row_of_the_least_mask_value_gives_the_mean_of_v(backend, dtype, mask_dtype, keys):
    """This is how transformers masks a padding token's row.

    The mask absorbs the scores, which become equal.
    """
    trial = Trial(backend, dense(5, keys, batch=1, dtype=dtype, mask=mask_dtype))
    least = float(ml_dtypes.finfo(NUMPY_DTYPES[mask_dtype]).min)
    mask = np.full((1, 2, 5, keys), least)
    mask[:, :, 1, -1] = 0
    trial.inputs["attn_mask"] = Placed(backend, mask.shape, mask_dtype, values=mask)
    v = np.arange(2 * keys * 64).reshape(1, 2, keys, 64) % 13
    trial.inputs["v"] = Placed(backend, v.shape, dtype, values=v)
    expected = np.repeat(v.mean(2, keepdims=True), 5, 2)
    expected[:, :, 1] = v[:, :, -1]
    for kernel in trial.kernels():
        trial.out.reset()
        with forced_kernel(kernel):
            trial.call(out=trial.out.array)
        got = trial.out.values_after_writing(trial.out.download())
        reference.assert_matches(got, reference.Bounded(expected, 1e-5 * expected), dtype)


def test_a_nan_stays_with_the_queries_that_it_belongs_to(backend):
    q = np.ones((2, 200, 64))
    q[1, 77, 5] = np.nan
    kv = placed(backend, np.ones((2, 300, 64)))
    got = result_of(backend, rl.attention, q.shape, placed(backend, q), kv, kv)
    assert np.isnan(got[1, 77]).all()
    got[1, 77] = 1
    assert np.array_equal(got, np.ones_like(q))


@pytest.mark.large
def test_65536_sequences_of_one_token(backend):
    count = 700 if emulated() else 65536
    values = reference.rounded(np.random.default_rng(0).normal(size=(count, 1, 1, 8)), "float16")
    x, packed = placed(backend, values), placed(backend, values[:, 0])
    starts = placed(backend, np.arange(count + 1), "int32")
    table, lengths = (
        placed(backend, np.arange(count)[:, None], "int32"),
        placed(backend, [1] * count, "int32"),
    )
    for function, arguments in (
        (rl.attention, (x, x, x)),
        (rl.attention_varlen, (packed, packed, packed, starts, starts)),
        (rl.attention_paged, (packed, x, x, table, lengths)),
    ):
        got = result_of(backend, function, arguments[0].shape, *arguments)
        assert np.array_equal(got.ravel(), values.ravel())


@pytest.mark.parametrize("rules", [{"sinks": True}, {"window": (90, 600)}, {"mask": "bool"}], ids=str)
def test_few_queries_and_many_keys(backend, rules):
    Trial(backend, dense(3, 900, batch=1, heads=1, **rules)).run()


def test_a_short_and_a_long_sequence_with_every_kernel(backend):
    trial = Trial(backend, Case((1, 1), (1, 4096), 128, "paged", heads=4, kv_heads=1))
    for name in trial.kernels():
        trial.run(name)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("form", "name", "values"),
    [
        ("varlen", "cu_seqlens_q", [0, 20, 5]),
        ("varlen", "cu_seqlens_q", [-9, 3, 2**31 - 1]),
        ("varlen", "cu_seqlens_k", [0, 2**30, 7]),
        ("paged varlen", "cu_seqlens_q", [9, 0, 9999]),
        ("paged varlen", "kv_lengths", [-1, 2**31 - 1]),
        ("paged varlen", "page_table", [[-1, 99999, 0, 0], [2**31 - 1, 0, 0, 0]]),
    ],
)
def test_indices_out_of_range(backend, form, name, values):
    trial = Trial(backend, Case((10, 10), (40, 20), form=form))
    trial.inputs[name] = Placed(backend, np.shape(values), "int32", values=values)
    if backend.on_gpu:
        trial.call(out=trial.out.array)
        trial.out.values_after_writing(trial.out.download())
    else:
        with pytest.raises(ValueError, match=name):
            trial.call(out=trial.out.array)
        trial.out.assert_unchanged()


@pytest.mark.parametrize("size", [64, 128])
def test_a_query_s_bits_do_not_depend_on_the_others(backend, size):
    q, k, v = (
        placed(backend, values) for values in np.random.default_rng(0).normal(size=(3, 3, 2, 700, size))
    )
    with rl.options(batch_invariant=True):
        whole = result_of(backend, rl.attention, q.shape, q, k, v)
        one = result_of(backend, rl.attention, (1, 1, 1, size), q[2:, 1:, 9:10], k[2:, 1:], v[2:, 1:])
    assert np.array_equal(one[0, 0, 0], whole[2, 1, 9])
