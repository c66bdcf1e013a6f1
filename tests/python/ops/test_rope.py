"""rope and rope_and_cache against rotations in float64."""

import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.placement import Placed
from harness.rotation import expected_rotation, indices, normal

pytestmark = pytest.mark.emulated


@pytest.mark.sanitize
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("shape", "tables", "dtype", "table_dtype", "layout", "settings"),
    [
        ((2, 3, 9, 128), (9, 64), "bfloat16", "bfloat16", "dense", {}),
        (
            (2, 9, 3, 64),
            (2, 9, 1, 64),
            "float16",
            "float32",
            "batch-inside",
            {"full_tables": True, "norm": True},
        ),
        ((5, 80), (5, 16), "bfloat16", "float32", "dense", {"norm": True, "weight_offset": 1.0}),
        ((3, 2, 600), (3, 1, 288), "float32", "float32", "dense", {"norm": True}),
        ((2, 3, 2, 4, 23), (3, 1, 4, 5), "bfloat16", "float16", "odd-pitch", {"norm": True}),
        ((7, 14), (14,), "float32", "float32", "transposed", {"full_tables": True}),
        ((1400, 6, 40), (1400, 1, 32), "bfloat16", "float32", "dense", {"full_tables": True, "norm": True}),
        ((4, 2050, 16), (2050, 8), "float16", "float16", "dense", {}),
        ((2, 9, 12, 128), (9, 1, 64), "bfloat16", "float32", "dense", {"norm": "tokens"}),
        ((11, 5, 24), (11, 1, 16), "float16", "float16", "dense", {"norm": "tokens", "full_tables": True}),
        ((3, 40, 128), (64,), "float16", "float32", "dense", {"norm": "tokens", "weight_offset": 1.0}),
        ((3, 70, 128), (3, 1, 64), "bfloat16", "bfloat16", "dense", {"norm": "tokens"}),
        ((2, 3, 4, 18), (3, 4, 9), "bfloat16", "float32", "odd-pitch", {"norm": "tokens"}),
        ((6,), (0,), "float16", "float16", "dense", {}),
    ],
    ids=str,
)
def test_against_float64(backend, interleaved, shape, tables, dtype, table_dtype, layout, settings):
    x, placed = normal(backend, 0, shape, dtype, layout)
    (cos, placed_cos), (sin, placed_sin) = (normal(backend, seed, tables, table_dtype) for seed in (1, 2))
    settings = {**settings, "interleaved": interleaved}
    has_norm = settings.pop("norm", False)
    norm, placed_norm = normal(backend, 3, (shape[-1] * (shape[-2] if has_norm == "tokens" else 1),), dtype)
    expected = expected_rotation(x, cos, sin, norm=norm if has_norm else None, **settings)
    for out in (Placed(backend, shape, dtype, layout), placed):
        rl.rope(
            placed.array,
            placed_cos.array,
            placed_sin.array,
            norm=placed_norm.array if has_norm else None,
            out=out.array,
            **settings,
        )
        reference.assert_matches(out.values_after_writing(out.download()), expected, dtype)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_token_s_bits_do_not_depend_on_the_length_of_its_sequence(backend, interleaved):
    (_, x), (_, table), (_, norm) = (
        normal(backend, 0, shape, "bfloat16") for shape in ((1400, 6, 32), (1400, 1, 16), (32,))
    )
    results = []
    for tokens in (3, 1400):
        out, cos = Placed(backend, (tokens, 6, 32), "bfloat16"), table.array[:tokens]
        rl.rope(x.array[:tokens], cos, cos, norm=norm.array, interleaved=interleaved, out=out.array)
        results.append(out.values_after_writing(out.download())[:3])
    np.testing.assert_array_equal(*results)


def cached(backend, positions, slots, head_dim=64, dtype="bfloat16", layout="dense", rows=(9,), norms=False):
    """Returns q's result and both caches, and what each should be."""
    tokens = len(slots)
    shapes = [
        (tokens, 4, head_dim),
        (tokens, 2, head_dim),
        (tokens, 2, 40),
        (*rows, 8),
        (*rows, 8),
        (3, 4, 2, head_dim),
        (3, 4, 2, 40),
        (head_dim,),
        (head_dim,),
    ]
    values, placed = zip(
        *(
            normal(backend, seed, shape, dtype, layout if len(shape) > 2 else "dense")
            for seed, shape in enumerate(shapes)
        ),
        strict=True,
    )
    q, k, v, cos, sin, k_cache, v_cache, q_norm, k_norm = values
    arrays = [each.array for each in placed]
    out = Placed(backend, q.shape, dtype, "dense")
    rl.rope_and_cache(
        *arrays[:5],
        None if positions is None else indices(backend, positions, "int64"),
        *arrays[5:7],
        indices(backend, slots),
        out=out.array,
        **({"q_norm": arrays[7], "k_norm": arrays[8]} if norms else {}),
    )
    at = np.clip(range(tokens) if positions is None else positions, 0, rows[0] - 1)
    turned_q, turned_k = (
        expected_rotation(x, cos[at, None], sin[at, None], norm=norm if norms else None)
        for x, norm in ((q, q_norm), (k, k_norm))
    )
    for token, slot in enumerate(slots):
        if 0 <= slot < 12:
            k_cache[divmod(slot, 4)], v_cache[divmod(slot, 4)] = turned_k.value[token], v[token]
    got = [each.values_after_writing(each.download()) for each in (out, *placed[5:7])]
    return zip(got, (turned_q, reference.Bounded(k_cache, 1e-4), reference.Bounded(v_cache, 0)), strict=True)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("head_dim", "dtype", "layout"),
    [(64, "bfloat16", "dense"), (128, "float16", "batch-inside"), (18, "float32", "odd-pitch")],
)
@pytest.mark.parametrize("norms", [False, True])
def test_writes_only_its_slots(backend, head_dim, dtype, layout, norms):
    for positions, rows in (([8, 0, 3, 3, 5], (9,)), (None, (5,))):
        for got, expected in cached(
            backend, positions, [11, -1, 0, 6, 5], head_dim, dtype, layout, rows, norms
        ):
            reference.assert_matches(got, expected, dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("positions", "slots", "name"), [([9, -(2**40)], [0, 1], "positions"), ([0, 1], [12, -7], "slots")]
)
def test_bad_indices_raise_on_the_cpu_and_stay_in_bounds_on_a_gpu(backend, positions, slots, name):
    if not backend.on_gpu:
        with pytest.raises(ValueError, match=name):
            cached(backend, positions, slots)
        return
    for got, expected in cached(backend, positions, slots):
        reference.assert_matches(got, expected, "bfloat16")


@pytest.mark.sanitize
def test_with_no_heads_of_q_it_fills_a_cache_that_keeps_each_key_beside_its_value(backend):
    """The plug-in for vLLM writes and reads its cache so."""
    (k, keys), (v, values), (_, cache) = (
        normal(backend, seed, shape, "bfloat16", "dense")
        for seed, shape in enumerate([(3, 2, 64)] * 2 + [(2, 16, 2, 128)])
    )
    halves = cache.array[..., :64], cache.array[..., 64:]
    rl.rope_and_cache(
        keys.array[:, :0], keys.array, values.array, None, None, None, *halves, indices(backend, [16, -1, 0])
    )
    stored = cache.values_after_writing(cache.download())
    np.testing.assert_array_equal(stored[::-1, 0], np.concatenate([k, v], -1)[::2])
    out = Placed(backend, (3, 2, 64), "bfloat16", "dense")
    rl.attention_paged(
        keys.array, *halves, indices(backend, [[1], [1], [0]]), indices(backend, [1, 0, 1]), out=out.array
    )
    np.testing.assert_array_equal(out.values_after_writing(out.download()), v * [[[1]], [[0]], [[1]]])


def test_with_no_tables_it_only_stores():
    q, cache = np.arange(8, dtype=np.float32).reshape(1, 2, 4), np.zeros((2, 1, 2, 2, 4), np.float32)
    assert np.array_equal(rl.rope_and_cache(q, 2 * q, 3 * q, None, None, None, *cache, np.array([1])), q)
    assert np.array_equal(cache[:, 0], [[0 * q[0], 2 * q[0]], [0 * q[0], 3 * q[0]]])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 8), (3, 5), (3, 5)], "cos has shape"),
        ([(3, 8), (2, 4), (2, 4)], "must broadcast"),
        ([(3, 8), (3, 4), (4,)], "sin has shape"),
        ([(), (1,), (1,)], "x has shape"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        rl.rope(*(np.ones(shape, np.float32) for shape in shapes))
