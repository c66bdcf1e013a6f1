"""routed_moe gives the bits of route followed by moe."""

import numpy as np
import pytest

import ridgeline as rl
from harness.placement import Placed
from harness.rotation import normal

pytestmark = pytest.mark.emulated


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "dtype", "rule"),
    [
        (1, 16, 4, "bfloat16", {}),
        (3, 64, 2, "float16", {"renormalize": False}),
        (
            10,
            96,
            2,
            "bfloat16",
            {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5, "bias": True},
        ),
        (1, 600, 2, "bfloat16", {}),
        (40, 4, 2, "bfloat16", {}),
        (2, 4, 0, "float32", {}),
    ],
    ids=str,
)
def test_equals_its_two_parts(backend, tokens, experts, top_k, dtype, rule):
    shapes = [(tokens, 32), (experts, 32, 32), (experts, 32, 16), (tokens, experts), (experts,), (tokens, 32)]
    x, first, second, logits, bias, residual = (
        normal(backend, seed, shape, dtype)[1].array for seed, shape in enumerate(shapes)
    )
    rule = {**rule, "bias": bias if "bias" in rule else None}
    got, expected = (Placed(backend, (tokens, 32), dtype, "dense") for _ in range(2))
    rl.routed_moe(x, first, second, logits, top_k, residual=residual, out=got.array, **rule)
    rl.moe(x, first, second, *rl.route(logits, top_k, **rule), residual=residual, out=expected.array)
    assert np.array_equal(*(each.values_after_writing(each.download()) for each in (got, expected)))


def test_logits_need_a_column_for_each_expert():
    x, first, second, logits = (
        np.ones(shape, np.float32) for shape in ((2, 8), (4, 8, 8), (4, 8, 4), (2, 5))
    )
    with pytest.raises(ValueError, match="logits has shape"):
        rl.routed_moe(x, first, second, logits, 2)
