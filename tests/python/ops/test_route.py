"""route against sorting in float64."""

import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.placement import Placed

pytestmark = pytest.mark.emulated


def routed(backend, logits, top_k, dtype="float32", layout="dense", bias=None, **settings):
    placed = Placed(backend, logits.shape, dtype, layout, logits)
    bias = None if bias is None else Placed(backend, bias.shape, "float32", "dense", bias)
    with backend.watch_allocations(alignment=4):
        return [
            backend.download(each)
            for each in rl.route(placed.array, top_k, bias=bias and bias.array, **settings)
        ]


def best(values, count):
    return np.argsort(-values, -1, kind="stable")[:, :count]


def expected_route(
    logits, top_k, scoring="softmax", renormalize=True, bias=None, groups=1, top_groups=1, scale=1.0
):
    scores = (
        1 / (1 + np.exp(-logits))
        if scoring == "sigmoid"
        else np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    )
    grouped = (scores if bias is None else scores + bias).reshape(len(logits), groups, -1)
    kept = np.zeros(grouped.shape[:2], bool)
    np.put_along_axis(
        kept, best(np.sort(grouped)[..., -1 if bias is None else -2 :].sum(-1), top_groups), True, -1
    )
    ids = best(np.where(kept[..., None], grouped, -np.inf).reshape(logits.shape), top_k)
    weights = np.take_along_axis(scores, ids, -1)
    return ids, scale * weights / (weights.sum(-1, keepdims=True) if renormalize else 1)


RULES = {
    "qwen": (128, 8, "bfloat16", {}),
    "not renormalised": (60, 4, "float16", {"renormalize": False}),
    "every expert": (5, 5, "float32", {}),
    "deepseek-v2": (160, 6, "bfloat16", {"groups": 8, "top_groups": 3, "renormalize": False, "scale": 16.0}),
    "deepseek-v3": (
        256,
        8,
        "float32",
        {"scoring": "sigmoid", "bias": True, "groups": 8, "top_groups": 4, "scale": 2.5},
    ),
    "many groups": (4096, 40, "float32", {"scoring": "sigmoid", "groups": 512, "top_groups": 35}),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize("rule", RULES)
def test_against_float64(backend, rule, layout):
    experts, top_k, dtype, settings = RULES[rule]
    random = np.random.default_rng(0)
    logits = reference.rounded(random.normal(size=(19, experts)), dtype)
    if "bias" in settings:
        settings = {**settings, "bias": reference.rounded(random.normal(size=experts) / 4 - 1, "float32")}
    ids, weights = routed(backend, logits, top_k, dtype, layout, **settings)
    expected_ids, expected_weights = expected_route(logits, top_k, **settings)
    assert (ids.dtype, weights.dtype) == (np.int32, np.float32)
    assert np.array_equal(ids, expected_ids)
    assert np.allclose(weights, expected_weights, rtol=1e-5, atol=0)


def test_ids_are_distinct_experts_whatever_the_logits(backend):
    logits = np.array([[0, 0, 0, 0], [np.nan, 1, -np.inf, 2], [-np.inf] * 4, [-900, 0, -800, -700]])
    ids, weights = routed(backend, logits, 3)
    assert ids.tolist() == [[0, 1, 2], [3, 1, 0], [0, 1, 2], [1, 3, 2]]
    assert np.allclose(weights, [[1 / 3] * 3, [np.nan] * 3, [np.nan] * 3, [1, 0, 0]], equal_nan=True)


@pytest.mark.parametrize(
    ("top_k", "settings", "message"),
    [
        (9, {}, "only 8 experts"),
        (-1, {}, "top_k is -1"),
        (3, {"groups": 4}, "only 2 experts"),
        (1, {"groups": 3}, "must divide"),
        (1, {"top_groups": 2}, "only 1 groups"),
        (1, {"scoring": "relu"}, "scoring"),
        (1, {"bias": np.ones(7, np.float32)}, "bias has shape"),
    ],
)
def test_bad_settings(top_k, settings, message):
    with pytest.raises(ValueError, match=message):
        rl.route(np.ones((2, 8), np.float32), top_k, **settings)
