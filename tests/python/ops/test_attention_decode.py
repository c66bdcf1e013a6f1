"""attention_decode against a rotation and a softmax in float64."""

import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.placement import Placed
from harness.rotation import expected_rotation, indices, normal

pytestmark = pytest.mark.emulated


def check(
    backend,
    lengths,
    heads=(4, 2),
    size=64,
    turned=None,
    dtype="bfloat16",
    tables=None,
    page=16,
    width=None,
    norms=False,
    sinks=False,
    **settings,
):
    batch, (q_heads, kv_heads), turned = len(lengths), heads, size if turned is None else turned
    width = width or -(-max(*lengths, 1) // page)
    table = np.random.default_rng(0).permutation(batch * width).reshape(batch, width)
    kept = np.clip(lengths, 0, width * page)
    shapes = [(batch, count, size) for count in (q_heads, kv_heads, kv_heads)] + [
        (size,),
        (size,),
        (q_heads,),
    ]
    (q, k, v, q_norm, k_norm, sink), placed = zip(
        *(normal(backend, seed, shape, dtype) for seed, shape in enumerate(shapes)), strict=True
    )
    (cos, placed_cos), (sin, placed_sin) = (
        normal(backend, seed, (batch, turned // 2), tables or dtype) for seed in (7, 8)
    )
    # Whatever a sequence does not see is NaN, its new token's place included.
    caches = np.full((2, batch * width, page, kv_heads, size), np.nan)
    seen = [np.arange(max(length - 1 - settings.get("window", length), 0), length) for length in kept]
    places = [(table[row, keys // page], keys % page) for row, keys in enumerate(seen)]
    for row, (pages, rows) in enumerate(places):
        old = np.random.default_rng(row).normal(size=(2, len(rows[:-1]), kv_heads, size))
        caches[:, pages[:-1], rows[:-1]] = reference.rounded(old, dtype)
    placed_caches = [Placed(backend, cache.shape, dtype, "dense", cache) for cache in caches]
    out = Placed(backend, q.shape, dtype, "dense")
    rl.attention_decode(
        *(each.array for each in (*placed[:3], *placed_caches)),
        indices(backend, table),
        indices(backend, lengths, "int64"),
        *([placed_cos.array, placed_sin.array] if turned else []),
        **({"q_norm": placed[3].array, "k_norm": placed[4].array} if norms else {}),
        sinks=placed[5].array if sinks else None,
        out=out.array,
        **settings,
    )

    q, k = (
        expected_rotation(
            x, cos[:, None], sin[:, None], settings.get("interleaved"), norm=norm if norms else None
        ).value
        for x, norm in ((q, q_norm), (k, k_norm))
    )
    got_caches = np.stack([each.values_after_writing(each.download()) for each in placed_caches])
    expected = np.zeros_like(q)
    for row, (pages, rows) in enumerate(places):
        if len(rows) == 0:
            continue
        caches[:, pages[-1], rows[-1]] = k[row], v[row]
        keys, values = got_caches[:, pages, rows].repeat(q_heads // kv_heads, 2)
        scores = np.einsum("hd,khd->hk", reference.rounded(q[row], dtype), keys) * settings.get(
            "scale", size**-0.5
        )
        if cap := settings.get("softcap"):
            scores = cap * np.tanh(scores / cap)
        shares = np.exp(scores) / (np.exp(scores).sum(1) + sinks * np.exp(sink))[:, None]
        expected[row] = np.einsum("hk,khd->hd", shares, values)
    unit = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-18}[dtype]
    np.testing.assert_allclose(got_caches, caches, rtol=unit, atol=1e-5)
    np.testing.assert_allclose(out.values_after_writing(out.download()), expected, rtol=unit, atol=2 * unit)


@pytest.mark.sanitize
@pytest.mark.parametrize("load_early", [False, True])
@pytest.mark.parametrize(
    ("lengths", "settings"),
    [
        ([1, 0, 16, 17, 40], {}),
        ([1700], {"heads": (2, 1), "size": 128, "page": 64, "norms": True}),
        ([90, 33], {"heads": (12, 1), "size": 80, "turned": 32, "dtype": "float16", "tables": "float32"}),
        ([700, 5], {"heads": (8, 1), "size": 256, "norms": True, "interleaved": True, "softcap": 3.0}),
        ([300, 20, 64], {"heads": (3, 3), "window": 37, "sinks": True, "scale": 0.05, "turned": 0}),
        ([50, 1], {"window": 0, "size": 8}),
        ([420, *range(1, 25)], {"heads": (4, 4)}),
        ([45] * 7, {"heads": (8, 8), "size": 96, "dtype": "float16"}),
        # These take two launches on every GPU.
        ([9, 30], {"page": 4, "size": 20, "window": 11}),
        ([9, 0], {"dtype": "float32", "norms": True, "sinks": True}),
    ],
    ids=str,
)
def test_against_float64(backend, lengths, settings, load_early):
    check(backend, lengths, load_early=load_early, **settings)


@pytest.mark.sanitize
@pytest.mark.parametrize("page", [4, 16])
def test_bad_lengths_raise_on_the_cpu_and_are_clamped_on_a_gpu(backend, page):
    if backend.on_gpu:
        check(backend, [2**40, -3], width=2, page=page)
    else:
        with pytest.raises(ValueError, match="kv_lengths"):
            check(backend, [2**40, -3], width=2, page=page)


def test_a_bad_page_raises_before_anything_is_written():
    heads, caches = np.ones((2, 1, 4), np.float32), np.zeros((2, 2, 2, 1, 4), np.float32)
    with pytest.raises(ValueError, match=r"page_table\[1, 0\] is 2"):
        rl.attention_decode(heads, heads, heads, *caches, np.array([[0], [2]]), np.array([1, 1]))
    assert not caches.any()
