import numpy as np
import pytest

import ridgeline as rl
from harness import cases
from harness.backends import EmulatedBackend, NumpyBackend
from harness.calls import CALLS, assert_close, operands_of
from harness.trial import Trial

jax = pytest.importorskip("jax")
jnp = jax.numpy

pytestmark = pytest.mark.usefixtures("jax_device")


@pytest.mark.parametrize(
    "case", [*cases.EMPTY, *cases.EPILOGUES[::3], *cases.BATCHES[::3], *cases.ADDMM[::3]], ids=str
)
def test_cases_under_jit(case, device):
    if case.in_place:
        pytest.skip("JAX arrays are immutable")
    trial = Trial(NumpyBackend() if device == "cpu" else EmulatedBackend(), case)

    def call(*arrays):
        for placed, array in zip(trial.inputs.values(), arrays, strict=True):
            placed.array = array
        return trial.call(None)

    result = jax.jit(call)(*(placed.array for placed in trial.inputs.values()))
    assert isinstance(result, jax.Array)
    assert result.dtype == trial.out.array.dtype
    trial.out.array[...] = np.asarray(result)
    trial.judge()


def test_eager_vmap_and_numpy_weights():
    x, weight = jnp.arange(24.0).reshape(2, 3, 4), np.ones((5, 4), np.float32)
    np.testing.assert_array_equal(rl.linear(x, weight), x @ weight.T)
    np.testing.assert_array_equal(
        jax.vmap(lambda rows: rl.linear(rows, weight, out_dtype=jnp.float16))(x), x @ weight.T
    )


def test_refusals():
    x = jnp.ones((4, 4))
    with pytest.raises(TypeError, match="immutable"):
        rl.linear(x, x, out=x)
    with pytest.raises(TypeError, match="immutable"):
        rl.fill(x, 0)
    with pytest.raises(ValueError, match=r"linear: weight has shape \[4, 3\]"):
        jax.jit(rl.linear)(x, x[:, :3])
    with pytest.raises(TypeError, match="x is int32"):
        rl.linear(x.astype(int), x)
    with pytest.raises(ValueError, match=r"layer_norm: .* cannot be differentiated"):
        jax.grad(lambda x: rl.layer_norm(x).sum())(x)
    scaled = jax.grad(lambda x: (x * rl.layer_norm(jax.lax.stop_gradient(x), bias=jnp.ones(4))).sum())
    assert (scaled(x) == 1).all()


@pytest.mark.parametrize("name", CALLS)
def test_every_operation_under_jit_and_vmap(name, jax_device):
    function, operands = CALLS[name][0], operands_of(name)
    expected = function(*operands)
    first, *rest = map(jnp.asarray, operands)
    got = jax.jit(function)(first, *rest)
    assert got.devices() == {jax_device}
    assert_close(got, expected)
    mapped = jax.jit(jax.vmap(lambda first: function(first, *rest)))(
        jnp.stack([jnp.zeros_like(first), first])
    )
    assert_close(mapped[1], expected)


@pytest.mark.parametrize("name", ["moe", "quantize", "attention", "sample"])
def test_a_workspace_as_the_last_result(monkeypatch, name, device):
    """That is the form that XLA can record on a GPU. The CPU's handler takes it too."""
    from ridgeline._frameworks.jax import calls

    def planned_for_the_cpu(operation, inputs, result_form, *settings):
        return rl._native.dense_workspace(operation, *calls._described(inputs, result_form, "cpu"), *settings)

    function, operands = CALLS[name][0], operands_of(name)
    if device == "cpu":
        monkeypatch.setattr(calls, "likely_device", lambda _: "cuda")
        monkeypatch.setattr(calls, "_workspace_bytes", planned_for_the_cpu)
    compiled = jax.jit(lambda *arrays: function(*arrays))
    assert "ridgeline_recordable" in compiled.lower(*operands).as_text()
    assert_close(compiled(*operands), function(*operands))


def test_eager_calls_follow_their_attributes_and_dtypes():
    x = jnp.ones((1, 4))
    assert [rl.addmm(x, x, jnp.eye(4), alpha=alpha)[0, 0] for alpha in (2, 3, jnp.float32(4))] == [3, 4, 5]
    assert rl.linear(*[x.astype(jnp.bfloat16)] * 2).dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="linear: "):
        rl.linear(x, x.T)


def test_calls_keep_their_order_among_xla_s_own_kernels():
    @jax.jit
    def rotate(x):
        shift = jnp.roll(jnp.eye(256, dtype=x.dtype), 1, 0)
        return jax.lax.fori_loop(0, 50, lambda _, x: rl.linear(x + 1, shift), x)

    x = jnp.arange(256, dtype=jnp.float16) * jnp.ones((300, 1), jnp.float16)
    np.testing.assert_array_equal(rotate(x), np.roll(x, 50, 1) + 50)


def test_prepared_filters():
    x, filters = (jnp.asarray(array) for array in operands_of("conv2d"))
    winograd = jax.jit(lambda weight: rl.conv2d(x, weight, padding=1, algorithm="winograd"))
    prepared = rl.prepare(filters, rl.conv2d)
    assert prepared._transformed is not None
    np.testing.assert_array_equal(winograd(prepared), winograd(filters))


def gate(sums, activation):
    up, gate = jnp.split(sums, 2, -1)
    return activation(gate) * up


def clamped_gate(sums):
    gate, up = jnp.minimum(sums[..., 0::2], 1), jnp.clip(sums[..., 1::2], -1, 1)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


LAYER = [(2, 3, 5), (6, 5), (6,)]
GRADIENTS = {
    "residual": (
        lambda x, w, b, r: rl.linear(x, w, b, activation="gelu", residual=r),
        lambda x, w, b, r: jax.nn.gelu(x @ w.T + b, approximate=False) + r,
        [*LAYER, (3, 1)],
    ),
    "relu after residual": (
        lambda x, w, b, r: rl.linear(x, w, b, activation="add_relu", residual=r),
        lambda x, w, b, r: jax.nn.relu(x @ w.T + b + r),
        [*LAYER, (3, 1)],
    ),
    "gate": (
        lambda *layer: rl.linear(*layer, activation="swiglu", gate_layout="second"),
        lambda x, w, b: gate(x @ w.T + b, jax.nn.silu),
        LAYER,
    ),
    "Gemma's gate": (
        lambda *layer: rl.linear(*layer, activation="geglu_tanh", gate_layout="second"),
        lambda x, w, b: gate(x @ w.T + b, jax.nn.gelu),
        LAYER,
    ),
    "squared relu": (
        lambda *layer: rl.linear(*layer, activation="squared_relu"),
        lambda x, w, b: jax.nn.relu(x @ w.T + b) ** 2,
        LAYER,
    ),
    "clamped gate": (
        lambda *layer: rl.linear(*layer, activation=rl.SwiGLU(limit=1), gate_layout="interleaved"),
        lambda x, w, b: clamped_gate(x @ w.T + b),
        LAYER,
    ),
    "vectors": (rl.linear, jnp.dot, [(5,), (5,)]),
    "broadcast": (rl.matmul, jnp.matmul, [(2, 1, 3, 5), (4, 5, 2)]),
    "vector by batch": (rl.matmul, jnp.matmul, [(5,), (4, 5, 2)]),
    "addmm": (
        lambda *arrays: rl.addmm(*arrays, alpha=0.5, beta=-2),
        lambda c, a, b: 0.5 * a @ b - 2 * c,
        [(4,), (3, 5), (5, 4)],
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_first_and_second_gradients(name):
    *functions, shapes = GRADIENTS[name]
    arrays = [np.random.default_rng(seed).normal(size=shape).astype("f") for seed, shape in enumerate(shapes)]

    def gradients(function):
        first = jax.grad(lambda arrays: jnp.sin(function(*arrays)).sum())
        second = jax.grad(lambda arrays: sum(jnp.sin(part).sum() for part in first(arrays)))
        return jax.jit(lambda arrays: first(arrays) + second(arrays))(arrays)

    with jax.default_matmul_precision("highest"):
        for got, expected in zip(*map(gradients, functions), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-3)


def test_gradients_have_their_inputs_dtypes():
    x, weight, bias = jnp.ones((3, 8), jnp.bfloat16), jnp.ones((4, 8), jnp.bfloat16), jnp.ones(4)
    got = jax.grad(lambda layer: rl.linear(*layer).astype(jnp.float32).sum())((x, weight, bias))
    for gradient, expected in zip(got, (4 * x, 3 * weight, 3 * bias), strict=True):
        np.testing.assert_array_equal(gradient, expected, strict=True)
