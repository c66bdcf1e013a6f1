"""Where random numbers go, keys of every kind, and what is refused."""

import pickle

import numpy as np
import pytest

import ridgeline as rl
from harness.process import run_python
from ridgeline import random

KEY, LEGACY = random.key(1), random.key(1, "threefry_legacy")


def test_keys_index_and_unpack():
    keys = random.split(KEY, (3, 2))
    first, second = keys[2]
    assert (keys.shape, len(keys), keys[..., 1].shape, second.shape) == ((3, 2), 3, (3,), ())
    np.testing.assert_array_equal(first, random.fold_in(KEY, np.uint8(4)))
    np.testing.assert_array_equal(random.split(KEY.data), random.split(KEY), strict=True)
    assert pickle.loads(pickle.dumps(random.split(LEGACY))).impl == "threefry_legacy"


def test_defaults_and_empty_shapes():
    for function, dtype in [(random.bits, "uint32"), (random.normal, "float32"), (random.bernoulli, "bool")]:
        assert (function(KEY).shape, function(KEY).dtype) == ((), dtype)
        assert function(LEGACY, shape=(3, 0)).shape == (3, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.key(1.5), TypeError, "key: seed is of type float"),
        (lambda: random.key(2**64), ValueError, "must fit in 64 bits"),
        (lambda: random.key(0, "mt19937"), ValueError, "impl is 'mt19937', but must be one of 'threefry'"),
        (lambda: random.Key(np.zeros(3, np.uint32)), ValueError, r"data has shape \[3\]"),
        (lambda: len(KEY), TypeError, "a single key"),
        (lambda: random.normal(42), TypeError, "normal: key is of type int"),
        (lambda: random.normal(np.zeros(2)), TypeError, "key is float64"),
        (lambda: random.normal(random.split(KEY)), ValueError, "must be a single key"),
        (lambda: random.normal(KEY, (2, -1)), ValueError, "no size may be negative"),
        (lambda: random.normal(KEY, 2.0), TypeError, "shape is of type float"),
        (lambda: random.normal(KEY, 2, "int32"), TypeError, "dtype is int32"),
        (lambda: random.normal(KEY, 2, draw_dtype="float16"), ValueError, "draw_dtype is float16"),
        (lambda: random.normal(KEY, 2, "float64", draw_dtype="float32"), ValueError, "narrower"),
        (lambda: random.normal(KEY, 2, like="cuda"), TypeError, "like is of type str"),
        (lambda: random.normal(KEY, 2, out=np.zeros(3)), ValueError, r"out has shape \[3\]"),
        (lambda: random.normal(KEY, 2, "float32", out=np.zeros(2)), TypeError, "out is float64"),
        (lambda: random.normal(KEY, out=np.broadcast_to(0.0, 2)), ValueError, "read-only"),
        (lambda: random.bits(KEY, 2, start=-1), ValueError, "start is -1"),
        (lambda: random.bits(KEY, 2, start=2**53), ValueError, r"from 0 to 2\^53 - 1"),
        (lambda: random.bits(KEY, 2, start=4, total=5), ValueError, "total is 5, but the slice has 2"),
        (lambda: random.bits(KEY, 2, total=0), ValueError, "total is 0"),
        (lambda: random.bits(LEGACY, 2, start=1), ValueError, "total is missing"),
        (lambda: random.uniform(KEY, 2, None, 1, 0), ValueError, "must be in order"),
        (lambda: random.uniform(KEY, 2, "float16", -6e4, 6e4), ValueError, "finite in float16"),
        (lambda: random.uniform(KEY, 2, None, np.zeros(3)), ValueError, r"must broadcast to \[2\]"),
        (lambda: random.bernoulli(KEY, float("nan")), ValueError, "p is nan"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_torch_results_follow_like_out_or_the_key(device):
    torch = pytest.importorskip("torch")
    like, expected = torch.empty(0, device=device), torch.from_numpy(random.normal(KEY, 9)).to(device)
    for _ in range(2):
        assert torch.equal(random.normal(KEY, 9, torch.float32, like=like), expected)
        assert torch.equal(random.normal(random.key(1, like=like), 9), expected)
        assert torch.equal(random.normal(torch.tensor([0, 1], dtype=torch.int32), out=0 * expected), expected)
        assert torch.equal(random.normal(KEY, 5, start=torch.tensor(4, device=device)), expected[4:])
    np.testing.assert_array_equal(random.normal(random.key(1, like=like), 9, like=KEY.data), expected.cpu())


def test_the_cpu_checks_a_start_in_an_array():
    torch = pytest.importorskip("torch")
    for start, message in [(-1, "must not be negative"), (4, "ends past total")]:
        with pytest.raises(ValueError, match=message):
            random.bits(KEY, 2, start=torch.tensor(start), total=5)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiler", ["aot_eager", "ridgeline"])
def test_compiles_whole(device, compiler):
    torch = pytest.importorskip("torch")

    def noisy(x, key, step):
        first, second = random.split(random.fold_in(key, step))
        return rl.sum(x + random.normal(first, x.shape), -1) * random.normal_sum(second, 10)

    compiled, x = torch.compile(noisy, fullgraph=True, backend=compiler), torch.ones(3, 5, device=device)
    for seed in range(4):
        arguments = (x, random.key(seed, "philox", like=x), torch.tensor(seed, device=device))
        assert torch.equal(compiled(*arguments), noisy(*arguments))


@pytest.mark.gpu
def test_a_graph_advances_its_key():
    torch = pytest.importorskip("torch")
    key, graph = random.key(1, like=torch.empty(0, device="cuda")), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got, total = random.normal(key, 100_000), random.normal_sum(key, 100_000)
        random.fold_in(key, 1, out=key)
    expected = KEY
    for _ in range(3):
        graph.replay()
        np.testing.assert_array_equal(got.cpu(), random.normal(expected, 100_000))
        assert total.item() == random.normal_sum(expected, 100_000)
        expected = random.fold_in(expected, 1)


@pytest.mark.parametrize("partitionable", [True, False])
def test_jax_s_keys_under_jit_and_vmap(jax_device, partitionable):
    jax = pytest.importorskip("jax")

    def draws(module, key, step):
        _, key = module.split(module.fold_in(key, step))
        return module.uniform(key, (3, 5)), module.bernoulli(key, 0.5, (7,))

    with jax.threefry_partitionable(partitionable):
        for keys in (jax.random.split(jax.random.key(1)), jax.random.split(jax.random.PRNGKey(2))):
            ours = jax.jit(jax.vmap(lambda *given: draws(random, *given)))(keys, np.array([3, 4]))
            for got, expected in zip(ours, draws(jax.random, keys[1], 4), strict=True):
                assert got.devices() == {jax_device}
                np.testing.assert_array_equal(got[1], expected, strict=True)
            assert random.fold_in(keys[0], 7).dtype == keys.dtype
            assert (random.fold_in(keys[0], 7) == jax.random.fold_in(keys[0], 7)).all()


def test_our_keys_in_jax(jax_device):
    jax = pytest.importorskip("jax")
    key = random.key(3, "philox")
    got = jax.jit(lambda key: (random.split(key), random.normal_sum(key, 5000)))(key)
    np.testing.assert_array_equal(got[0], random.split(key))
    assert got[1] == random.normal_sum(key, 5000)
    like = jax.numpy.ones(1)
    np.testing.assert_array_equal(random.normal(key, 9, like=like), random.normal(key, 9))
    with pytest.raises(TypeError, match="JAX arrays are immutable"):
        random.normal(key, out=like)
    with pytest.raises(TypeError, match="jax_enable_x64 is off"):
        random.normal(key, 9, "float64", like=like)
    with pytest.raises(ValueError, match="key is JAX's 'rbg'"):
        random.normal(jax.random.key(0, impl="rbg"))


def test_the_shards_of_a_jax_job_make_the_whole_array():
    pytest.importorskip("jax")
    script = """
import jax, numpy as np, ridgeline as rl
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
@jax.jit
@jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P("rows"))
def shard(key):
    return rl.random.uniform(key, (3, 5), start=15 * jax.lax.axis_index("rows"), total=60)
for layout in (True, False):
    with jax.threefry_partitionable(layout):
        print(np.array_equal(shard(jax.random.key(1)), jax.random.uniform(jax.random.key(1), (12, 5))))
"""
    assert run_python(script) == "True\nTrue"
