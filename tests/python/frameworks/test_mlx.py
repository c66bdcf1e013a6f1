import numpy as np
import pytest

import ridgeline as rl
from harness.calls import CALLS, assert_close, operands_of

mx = pytest.importorskip("mlx.core")
primitives = pytest.importorskip("ridgeline._frameworks.mlx.primitives")

AS_PRIMITIVES = pytest.param("primitives", marks=pytest.mark.mlx_extension)
needs_primitives = pytest.mark.parametrize("route", [AS_PRIMITIVES], indirect=True)


@pytest.fixture(autouse=True, params=["copying", AS_PRIMITIVES])
def route(request, monkeypatch):
    if request.param == "copying":
        monkeypatch.setattr(primitives, "extension", lambda: None)
    else:
        assert primitives.extension() is not None, "`make mlx` installs the extension"


def assert_as_on_numpy(got, expected):
    if mx.cuda.is_available():
        assert_close(np.asarray(got), expected)
    else:
        np.testing.assert_array_equal(np.asarray(got), expected, strict=True)


@pytest.mark.parametrize("name", CALLS)
def test_every_operation(name):
    function, operands = CALLS[name][0], operands_of(name)
    got = function(*map(mx.array, operands))
    assert isinstance(got, mx.array)
    assert_as_on_numpy(got, function(*operands))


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


def test_refusals():
    x = mx.ones((4, 32))
    for call in (lambda: rl.linear(x, x, out=x), lambda: rl.random.normal(rl.random.key(0), out=x)):
        with pytest.raises(TypeError, match="MLX arrays are immutable"):
            call()
    with pytest.raises(TypeError, match="MLX has no such dtype"):
        rl.quantize(x, "mxfp4", scale_format="e4m3")


def test_broadcast_offset_and_empty_arrays():
    rows = mx.broadcast_to(mx.arange(40.0)[8:], (3, 32))
    assert rl.linear(rows, mx.eye(32)[1:]).tolist() == rows[:, 1:].tolist()
    assert rl.linear(rows[:0], rows).shape == (0, 3)
    assert rl.linear(rows[:, :0], rows[:2, :0]).tolist() == [[0, 0]] * 3


def test_a_gradient_is_refused():
    x = mx.ones((2, 8))
    with pytest.raises(ValueError, match="linear"):
        mx.grad(lambda w: (rl.linear(x, w) + w[0, 0]).sum())(x)
    with pytest.raises(ValueError, match="linear"):
        mx.jvp(lambda w: rl.linear(x, w), [x], [x])
    assert mx.grad(lambda factor: rl.linear(x, x).sum() * factor)(mx.array(1.0)).item() == 32


@needs_primitives
@pytest.mark.parametrize("name", CALLS)
def test_every_operation_under_compile(name):
    function, (first, *rest) = CALLS[name][0], operands_of(name)
    compiled = mx.compile(lambda first, *rest: -function(first, *rest))
    for values in (first, first[::-1].copy()):
        assert_as_on_numpy(compiled(*map(mx.array, (values, *rest))), -function(values, *rest))


@needs_primitives
def test_calls_that_differ_only_in_an_attribute_are_not_merged():
    both = mx.compile(
        lambda x: rl.linear(x, x, activation="relu") - rl.linear(x, x, activation="squared_relu")
    )
    assert both(mx.ones((1, 4))).item() == 4 - 16


@needs_primitives
def test_a_compiled_function_follows_its_key():
    def draw(key):
        return rl.random.normal(rl.random.split(key)[1], 5)

    compiled = mx.compile(draw)
    for key in map(mx.random.key, (1, 2)):
        assert compiled(key).tolist() == draw(rl.random.Key(np.asarray(key), "threefry_legacy")).tolist()


@needs_primitives
def test_nothing_runs_until_it_is_evaluated():
    before = mx.get_active_memory()
    huge = rl.linear(mx.zeros((2**20, 8)), mx.zeros((2**20, 8)))
    assert huge.shape == (2**20, 2**20)
    assert mx.get_active_memory() < before + 2**20


@needs_primitives
def test_a_long_chain_on_a_stream_of_its_own_keeps_its_temporaries():
    shift = mx.roll(mx.eye(64), 1, 0)
    with mx.stream(mx.new_stream(mx.default_device())):
        x = mx.arange(64.0)[None]
        for _ in range(64):
            x = rl.mlp(x, shift, None, mx.eye(64), None, activation="relu") + 1
    assert x.tolist() == [list(range(64, 128))]


@needs_primitives
def test_a_bad_index_raises_when_it_is_evaluated():
    with mx.stream(mx.cpu):
        result = rl.grouped_linear(mx.ones((4, 8)), mx.ones((1, 2, 8)), mx.array([0, 9]))
        with pytest.raises((ValueError, RuntimeError), match="grouped_linear: offsets"):
            mx.eval(result)
        assert rl.sum(mx.ones(3)).item() == 3
