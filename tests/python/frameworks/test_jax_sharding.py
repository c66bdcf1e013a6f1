"""Calls on a mesh of JAX's devices: four on the CPU, or all of the GPUs."""

import numpy as np
import pytest

import ridgeline as rl
from harness.calls import CALLS, operands_of

jax = pytest.importorskip("jax")
jnp, P, AxisType = jax.numpy, jax.P, jax.sharding.AxisType

# This must come before any test runs, since JAX counts its devices when it first computes something.
jax.config.update("jax_num_cpu_devices", 4)

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


@pytest.fixture
def make_mesh(jax_device):
    devices = np.array(jax.devices(jax_device.platform)[:4])
    grid = devices.reshape(2, 2) if len(devices) == 4 else devices[:2, None]
    with jax.default_matmul_precision("highest"):
        yield lambda *types: jax.sharding.Mesh(grid, ("a", "b"), axis_types=types)


@pytest.fixture
def mesh(make_mesh):
    return make_mesh(AUTO, AUTO)


def varying(array):
    return set(jax.typeof(array).manual_axis_type.varying)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_trees_close(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)


def test_the_gradient_of_a_replicated_factor_sums_every_shard(mesh):
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("a"), P()), out_specs=P("a"))
    def scaled(p, x, weight):
        return rl.linear(x, weight) * p

    x, weight = jnp.arange(128.0).reshape(4, 32), jnp.ones((8, 32))
    gradient = jax.grad(lambda p: scaled(p, x, weight).sum())
    assert gradient(jnp.ones(8)).tolist() == jax.jit(gradient)(jnp.ones(8)).tolist() == [8128] * 8


@pytest.mark.parametrize("name", CALLS)
def test_every_operation_under_shard_map_scan_and_grad(name, mesh):
    """The first operand differs along "a", and the last along "b"."""
    function, (first, *rest) = CALLS[name][0], operands_of(name)
    firsts = np.stack([first, first * 2])[: mesh.shape["a"]]

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("a"), P()), out_specs=P("a"))
    def scanned(p, firsts, rest):
        if rest:
            both = function(firsts[0], *rest[:-1], jax.lax.pcast(rest[-1], "b", to="varying"))
            assert varying(both) == {"a", "b"}
        assert (
            varying(function(first, *map(jnp.asarray, rest)) if rest else function(jnp.asarray(first)))
            == set()
        )

        def step(_, factor):
            return function(firsts[0], *rest).astype(jnp.float32) * factor, None

        start = jax.lax.pcast(jnp.zeros(expected.shape[1:]), "a", to="varying")
        return jax.lax.scan(step, start, jnp.stack([p, p]))[0][None]

    expected = np.stack([jax.jit(function)(one, *rest) for one in firsts]).astype(np.float32)
    gradient, got = jax.jit(jax.grad(lambda p: ((y := scanned(p, firsts, rest)).sum(), y), has_aux=True))(
        jnp.ones(expected.shape[1:])
    )
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(gradient, expected.sum(0))


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_every_operation_on_a_sharded_array(name, axis_type, make_mesh):
    function, (first, *rest) = CALLS[name][0], operands_of(name)
    axis = max(axis for axis, size in enumerate(first.shape) if size % 2 == 0) if name != "matmul" else None
    spec = P() if axis is None else P(*[None] * axis, "a")
    sharded = jax.device_put(first, jax.NamedSharding(make_mesh(axis_type, axis_type), spec))
    np.testing.assert_array_equal(jax.jit(function)(sharded, *rest), jax.jit(function)(first, *rest))


def layer(x, weight, bias, residual):
    return rl.linear(x, weight, bias, activation="silu", residual=residual)


def plain_layer(x, weight, bias, residual):
    return jax.nn.silu(x @ weight.T + bias) + residual


LAYER = [(4, 6), (8, 6), (8,), (4, 8)]
# Ours, JAX's, the arguments' shapes, their specs, and the result's spec.
PARALLEL = {
    "data": (layer, plain_layer, LAYER, (P("a"), P(), P(), P("a")), P("a")),
    "data and columns": (layer, plain_layer, LAYER, (P("a"), P("b"), P("b"), P("a", "b")), P("a", "b")),
    "only the residual": (layer, plain_layer, [*LAYER[:3], (2, 8)], (P(), P(), P(), P("a")), P("a")),
    "replicated": (layer, plain_layer, LAYER, (P(),) * 4, P()),
    "along k": (
        lambda a, b: jax.lax.psum(rl.matmul(a, b), "b"),
        lambda a, b: jax.lax.psum(a @ b, "b"),
        [(2, 3, 6), (6, 8)],
        (P("a", None, "b"), P("b")),
        P("a"),
    ),
    "addmm": (
        lambda *arrays: rl.addmm(*arrays, beta=2),
        lambda c, a, b: 2 * c + a @ b,
        [(8,), (4, 6), (6, 8)],
        (P("b"), P("a"), P(None, "b")),
        P("a", "b"),
    ),
    "a NumPy weight": (
        lambda x: rl.linear(x, normal(8, 6)),
        lambda x: x @ normal(8, 6).T,
        [(4, 6)],
        (P("a"),),
        P("a"),
    ),
}


def value_and_gradients(function, arrays):
    first = jax.grad(lambda arrays: jnp.sin(function(*arrays)).sum())
    second = jax.grad(lambda arrays: sum(jnp.sin(part).sum() for part in first(arrays)))
    return jax.jit(lambda arrays: (function(*arrays), first(arrays), second(arrays)))(arrays)


@pytest.mark.parametrize(
    ("name", "check_vma"),
    [*((name, True) for name in PARALLEL), ("data and columns", False), ("along k", False)],
)
def test_gradients_under_shard_map(name, check_vma, mesh):
    *functions, shapes, in_specs, out_specs = PARALLEL[name]
    if name == "only the residual":
        shapes = [*shapes[:3], (mesh.shape["a"], 8)]
    mapped = jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma)
    arrays = [normal(*shape) for shape in shapes]
    assert_trees_close(*(value_and_gradients(mapped(function), arrays) for function in functions))


def test_a_gradient_that_is_taken_inside_shard_map(mesh):
    x, *others = arrays = [normal(*shape) for shape in LAYER]

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=PARALLEL["data"][3], out_specs=P())
    def weight_gradient(x, weight, bias, residual):
        return jax.grad(lambda weight: jax.lax.psum(layer(x, weight, bias, residual).sum(), "a"))(weight)

    assert_trees_close(weight_gradient(*arrays), jax.grad(lambda *a: plain_layer(*a).sum(), 1)(x, *others))


def test_a_scan_over_checkpointed_layers(mesh):
    def network(product):
        @jax.shard_map(mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
        def mapped(x, weights):
            return jax.lax.scan(jax.checkpoint(lambda x, weight: (product(x, weight), None)), x, weights)[0]

        return value_and_gradients(mapped, [normal(4, 6), normal(3, 6, 6) / 4])

    assert_trees_close(network(rl.matmul), network(jnp.matmul))


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_vmap(place, mesh):
    def results(product):
        def scaled(x, weight, p):
            return product(x, weight) * p

        in_axes, rows = (0, None, None), P(None, "a") if place == "inside" else P("a")
        mapped = jax.shard_map(mesh=mesh, in_specs=(rows, P(), P()), out_specs=rows)
        if place == "inside":
            function = mapped(jax.vmap(scaled, in_axes))
        else:
            function = jax.vmap(mapped(scaled), in_axes)
        return value_and_gradients(function, [normal(2, 4, 6), normal(6, 8), normal(8)])

    assert_trees_close(results(rl.matmul), results(jnp.matmul))


@pytest.mark.parametrize("format", ["fp8_e4m3", "mxfp4", "nvfp4"])
def test_quantized_arguments_and_results(format, mesh):
    x, weight = normal(4, 128), rl.quantize(jnp.asarray(normal(8, 128)), format)
    by_rows = jax.tree.map(lambda part: P("b") if part.ndim else P(), weight)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P("a"), by_rows), out_specs=(P("a", "b"), P("a")))
    def mapped(x, weight):
        q = rl.quantize(x[None], format)
        assert all(varying(part) == {"a"} for part in jax.tree.leaves(q))
        return rl.linear(x, rl.prepare(weight, "linear")), q

    product, q = mapped(x, weight)
    assert_trees_close(product, rl.linear(x, weight))
    expected = rl.quantize(x.reshape(mesh.shape["a"], -1, 128), format)
    np.testing.assert_array_equal(rl.dequantize(q), rl.dequantize(expected))


def test_second_results_vary_too(mesh):
    @jax.shard_map(mesh=mesh, in_specs=(P("a"), P("b")), out_specs=P("a", "b"))
    def mapped(x, y):
        heads = rl.attention(x[0, None], y[0, None], y[0, None], return_lse=True)
        results = [*heads, *rl.rms_norm(x, residual=y)]
        assert [varying(result) for result in results] == [{"a", "b"}] * 4
        return results[-1]

    jax.eval_shape(mapped, *(jnp.zeros((size, 4, 64), jnp.float16) for size in mesh.shape.values()))


SAMPLERS = {
    "normal": lambda random, key: random.normal(key, (5,)),
    "uniform": lambda random, key: random.uniform(random.split(key)[1], (5,)),
    "bits": lambda random, key: random.bits(key, (5,), "uint8"),
    "bernoulli": lambda random, key: random.bernoulli(key, 0.5, (5,)),
    "normal_sum": lambda random, key: (
        random.normal_sum(key, 9) if random is rl.random else random.normal(key, (9,)).sum()
    ),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_random_numbers_vary_with_their_keys(name, mesh):
    def results(random):
        @jax.shard_map(mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a", "b"))
        def mapped(keys, p):
            assert varying(SAMPLERS[name](random, keys[0])) == {"a"}
            key = random.fold_in(keys[0], jax.lax.axis_index("b"))
            _, values = jax.lax.scan(
                lambda key, _: (random.fold_in(key, 1), SAMPLERS[name](random, key)), key, length=2
            )
            return (values * p)[None, None]

        keys = jax.random.split(jax.random.key(3), mesh.shape["a"])
        return jax.jit(jax.value_and_grad(lambda p: jnp.sin(mapped(keys, p)).sum()))(0.125)

    assert_trees_close(results(rl.random), results(jax.random))


def test_a_varying_result_is_not_taken_for_a_replicated_one(mesh):
    with pytest.raises(ValueError, match="require replication"):
        jax.shard_map(rl.layer_norm, mesh=mesh, in_specs=P("a"), out_specs=P())(jnp.ones((4, 8)))


def placed(mesh, name):
    shapes, specs = PARALLEL[name][2:4]
    pairs = zip(shapes, specs, strict=True)
    return [jax.device_put(normal(*shape), jax.NamedSharding(mesh, spec)) for shape, spec in pairs]


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
def test_gradients_of_sharded_arrays(axis_type, make_mesh):
    mesh = make_mesh(axis_type, axis_type)
    arrays = placed(mesh, "data and columns")
    expected = value_and_gradients(plain_layer, [normal(*shape) for shape in LAYER])
    assert_trees_close(layer(*arrays), expected[0])
    assert_trees_close(jax.jit(layer)(*arrays), expected[0])
    with jax.set_mesh(mesh):
        got = value_and_gradients(layer, arrays)
    assert_trees_close(got, expected)
    assert [jax.typeof(gradient) for gradient in got[1]] == [jax.typeof(array) for array in arrays]


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
def test_vmap_over_a_sharded_axis(axis_type, make_mesh):
    mesh = make_mesh(axis_type, axis_type)
    arrays = [normal(2, 4, 6), normal(6, 8)]
    expected = value_and_gradients(jnp.matmul, arrays)
    with jax.set_mesh(mesh):
        sharded = [jax.device_put(arrays[0], P("a", "b")), jax.device_put(arrays[1], P())]
        assert_trees_close(value_and_gradients(jax.vmap(rl.matmul, (0, None)), sharded), expected)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
def test_shard_map_over_part_of_a_mesh(axis_type, make_mesh):
    mesh = make_mesh(axis_type, axis_type)
    expected = value_and_gradients(plain_layer, [normal(*shape) for shape in LAYER])
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(layer, in_specs=PARALLEL["data"][3], out_specs=P("a"), axis_names={"a"})
        assert_trees_close(value_and_gradients(mapped, placed(mesh, "data and columns")), expected)


def test_reduced_and_unreduced_arguments(make_mesh):
    if make_mesh(AUTO, AUTO).shape["a"] == 1:
        pytest.skip("JAX cannot lower an unreduced array over one device")
    x, weight = normal(4, 6), normal(6, 8)
    with jax.set_mesh(make_mesh(EXPLICIT, EXPLICIT)):
        specs = (P("a"), P(reduced={"a"}))
        mapped = jax.shard_map(rl.matmul, in_specs=specs, out_specs=P("a"))
        arrays = jax.device_put([x, weight], P())
        got = value_and_gradients(lambda *arrays: mapped(*jax.sharding.reshard(arrays, specs)), arrays)

        @jax.shard_map(in_specs=P("a"), out_specs=P("a"))
        def of_partial_sums(x):
            return rl.layer_norm(jax.lax.pcast(x, "a", to="unreduced"))

        with pytest.raises(ValueError, match="layer_norm: an argument is unreduced"):
            jax.jit(of_partial_sums)(jax.device_put(x, P("a")))
    assert_trees_close(got, value_and_gradients(jnp.matmul, [x, weight]))
