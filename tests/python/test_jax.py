import numpy as np
import pytest

import ridgeline as rl
from harness import cases
from harness.backends import NumpyBackend
from harness.trial import Trial

jax = pytest.importorskip("jax")
jax.config.update("jax_platforms", "cpu")
jnp = jax.numpy


@pytest.mark.parametrize(
    "case", [*cases.EMPTY, *cases.EPILOGUES[::3], *cases.BATCHES[::3], *cases.ADDMM[::3]], ids=str
)
def test_cases_under_jit(case):
    if case.in_place:
        pytest.skip("JAX arrays are immutable")
    trial = Trial(NumpyBackend(), case)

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
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda x: rl.linear(x, x).sum())(x)
