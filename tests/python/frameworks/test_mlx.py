import numpy as np
import pytest

import ridgeline as rl
from harness.calls import CALLS, operands_of

mx = pytest.importorskip("mlx.core")


@pytest.mark.parametrize("name", CALLS)
def test_every_operation(name):
    function, operands = CALLS[name][0], operands_of(name)
    got = function(*map(mx.array, operands))
    assert isinstance(got, mx.array)
    np.testing.assert_array_equal(np.asarray(got), function(*operands), strict=True)


def test_lazy_views_in_bfloat16():
    x = (mx.arange(12).reshape(3, 4) - 5).astype(mx.bfloat16)
    got = rl.matmul(x.T, x[::-1])
    assert got.dtype == mx.bfloat16
    assert got.tolist() == (x.T @ x[::-1]).tolist()


def test_its_keys_have_the_legacy_layout():
    key = mx.random.key(2**40 + 7)
    assert rl.random.split(key, 3).tolist() == mx.random.split(key, 3).tolist()
    ours = rl.random.Key(np.asarray(key), "threefry_legacy")
    for dtype in (mx.bfloat16, mx.float64):
        got = rl.random.normal(key, 5, dtype)
        assert (got.dtype, got.tolist()) == (dtype, rl.random.normal(ours, 5, dtype).tolist())
    assert isinstance(rl.random.key(0, like=key).data, mx.array)


def test_refusals(monkeypatch):
    x = mx.ones((4, 32))
    for call in (lambda: rl.linear(x, x, out=x), lambda: rl.random.normal(rl.random.key(0), out=x)):
        with pytest.raises(TypeError, match="MLX arrays are immutable"):
            call()
    with pytest.raises(TypeError, match="MLX has no such dtype"):
        rl.quantize(x, "mxfp4", scale_format="e4m3")
    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    with pytest.raises(ValueError, match="linear: MLX is built for CUDA"):
        rl.linear(x, x)
