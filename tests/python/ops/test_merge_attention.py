"""merge_attention against attention over all the keys."""

import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.placement import Placed

pytestmark = pytest.mark.emulated


def merged(backend, arrays, dtypes, layout="dense", in_place=False):
    placed = [Placed(backend, x.shape, dtype, layout, x) for x, dtype in zip(arrays, dtypes, strict=True)]
    out = placed[0] if in_place else Placed(backend, arrays[0].shape, dtypes[0], layout)
    with backend.watch_allocations(alignment=4):
        _, lse = rl.merge_attention(*(x.array for x in placed), out=out.array)
    return out.values_after_writing(out.download()), backend.download(lse).astype(np.float64)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["dense", "batch-inside", "transposed", "odd-pitch"])
@pytest.mark.parametrize("shape", [(2, 3, 37, 128), (2, 2, 2, 3, 5, 7), (3, 4, 2100)], ids=str)
@pytest.mark.parametrize(("first", "second"), [("bfloat16", "bfloat16"), ("float32", "float16")])
def test_against_float64(backend, shape, layout, first, second):
    random = np.random.default_rng(0)
    a, b = (reference.rounded(random.normal(size=shape), dtype) for dtype in (first, second))
    a_lse, b_lse = reference.rounded(300 + 3 * random.normal(size=(2, *shape[:-1])), "float32")
    total = np.logaddexp(a_lse, b_lse)
    terms = a * np.exp(a_lse - total)[..., None], b * np.exp(b_lse - total)[..., None]
    for in_place in (False, True):
        got, lse = merged(
            backend, (a, a_lse, b, b_lse), (first, "float32", second, "float32"), layout, in_place
        )
        reference.assert_matches(got, reference.Bounded(sum(terms), 1e-6 * sum(map(np.abs, terms))), first)
        reference.assert_matches(lse, reference.Bounded(total, 1e-6), "float32")


def test_a_part_with_no_keys_may_hold_anything(backend):
    a, b = np.array([[np.nan], [2], [np.nan], [np.nan], [1]]), np.array([[3], [np.inf], [np.nan], [5], [1]])
    a_lse, b_lse = np.array([-np.inf, 1, -np.inf, np.inf, np.nan]), np.array([7, -np.inf, -np.inf, 4, 0])
    got, lse = merged(backend, (a, a_lse, b, b_lse), ["float32"] * 4)
    assert np.array_equal(got[:, 0], [3, 2, 0, 5, np.nan], equal_nan=True)
    assert np.array_equal(lse, [7, 1, -np.inf, 4, np.nan], equal_nan=True)


def test_a_chunked_prompt_gives_the_whole_prompt_s_result():
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 4, 90, 32)).astype(np.float32)
    sinks = np.arange(4, dtype=np.float32)
    whole, whole_lse = rl.attention(q, k, v, is_causal=True, sinks=sinks, return_lse=True)
    new, old = np.s_[:, :, 60:], np.s_[:, :, :60]
    own = rl.attention(q[new], k[new], v[new], is_causal=True, sinks=sinks, return_lse=True)
    got, lse = rl.merge_attention(*own, *rl.attention(q[new], k[old], v[old], return_lse=True))
    assert np.allclose(got, whole[new], atol=1e-5)
    assert np.allclose(lse, whole_lse[new], atol=1e-5)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 4), (3,), (3, 5), (3,)], "b has shape"),
        ([(3, 4), (3, 1), (3, 4), (3,)], "a_lse has shape"),
        ([()] * 4, "a has shape"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        rl.merge_attention(*(np.ones(shape, np.float32) for shape in shapes))
