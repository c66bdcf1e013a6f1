"""`mlp` against float64, on every back end and by every kernel."""

import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.backends import emulated
from harness.mlp import Trial
from harness.placement import LAYOUTS

pytestmark = [pytest.mark.emulated, pytest.mark.also_webgpu]

DTYPES = ("float16", "bfloat16", "float32")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "activation",
    [None, "relu", "gelu", "gelu_tanh", "silu", "squared_relu", "swiglu", "geglu", "geglu_tanh", rl.SwiGLU()],
    ids=str,
)
def test_activations(backend, dtype, activation):
    Trial(backend, (3, 11), 40, 72, 24, dtype, activation, residual="whole").run_each_kernel()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(backend, layout):
    for name in ("x", "w1", "b1", "w2", "residual", "out"):
        Trial(backend, (2, 9), 32, 64, 16, residual="whole", layouts={name: layout}).run_each_kernel()


@pytest.mark.parametrize(
    ("rows", "inputs", "hidden", "outputs"),
    [((), 8, 8, 8), ((5,), 7, 13, 3), ((0,), 8, 8, 8), ((4,), 0, 8, 8), ((4,), 8, 0, 8), ((4,), 264, 16, 8)],
    ids=str,
)
@pytest.mark.parametrize("residual", [None, "row", "out"])
def test_edges(backend, rows, inputs, hidden, outputs, residual):
    Trial(backend, rows, inputs, hidden, outputs, activation="relu", residual=residual).run_each_kernel()


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("rows", "inputs", "hidden", "outputs", "dtype"),
    [
        (641, 64, 64, 64, "float16"),
        (513, 24, 648, 56, "bfloat16"),
        (400, 128, 136, 72, "float16"),
        (529, 256, 328, 256, "bfloat16"),
        (130, 200, 8, 8, "float16"),
    ],
)
def test_the_fused_kernel_s_persistent_loop(hopper, rows, inputs, hidden, outputs, dtype):
    trial = Trial(
        hopper, (rows,), inputs, hidden, outputs, dtype, "gelu", residual="out", biases=rows % 2 == 1
    )
    first = trial.run("fused")
    with rl.options(num_sms=2):
        assert len(trial.fused_kernels()) == 2
        for name in trial.fused_kernels():
            assert np.array_equal(trial.run(name), first)


@pytest.mark.gpu
def test_many_rows_are_fused_and_repeat_their_bits(hopper):
    if emulated():
        pytest.skip("too long for the emulator")
    trial = Trial(hopper, (33000,), 256, 768, 256, "bfloat16", "relu")
    assert trial.kernels()[0].startswith("fused")
    trial.run()
    assert all(trial.call(None).equal(trial.out.array) for _ in range(10))
    results = [trial.call(None)[::97].clone() for _ in range(1000)]
    assert all(result.equal(trial.out.array[::97]) for result in results)


def test_a_row_s_bits_do_not_depend_on_the_others(backend):
    trial = Trial(backend, (300,), 64, 128, 64, activation="silu")
    with rl.options(batch_invariant=True):
        together = trial.run()
        trial.out.reset()
        trial.call(trial.out.array[200:201], x=trial.inputs["x"].array[200:201])
    assert np.array_equal(trial.out.inside(trial.out.download())[200], together[200])


def test_it_is_two_linear_layers_with_quantised_and_prepared_weights_too():
    rng = np.random.default_rng(0)
    x, w1, w2 = (rng.normal(size=shape).astype(np.float16) for shape in ((5, 128), (256, 128), (24, 128)))
    w1, w2 = rl.quantize(w1, "fp8_e4m3"), rl.prepare(rl.quantize(w2, "mxfp4"), rl.mlp)
    settings = {"activation": "geglu", "gate_layout": "second"}
    assert np.array_equal(
        rl.mlp(x, w1, None, w2, None, **settings), rl.linear(rl.linear(x, w1, **settings), w2)
    )


def test_the_hidden_layer_is_rounded():
    x, w1, w2 = (np.array(values, np.float16) for values in ([1, 2**-12], [[1, 1], [1, 0]], [[1, -1]]))
    assert rl.mlp(x, w1, None, w2, None) == reference.rounded(1 + 2**-12, "float16") - 1 == 0


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((), np.float32)}, ValueError, "at least one axis"),
        ({"w1": np.ones((6, 5), np.float32)}, ValueError, r"w1 has shape \[6, 5\], but must be \[N, 4\]"),
        ({"w2": np.ones((6, 2), np.float32)}, ValueError, r"w2 has shape \[6, 2\], but must be \[N, 6\]"),
        ({"activation": "swiglu"}, ValueError, r"must be \[N, 3\]"),
        ({"b1": np.ones(2, np.float32)}, ValueError, r"b1 has shape \[2\]"),
        ({"b2": np.ones(6, np.float32)}, ValueError, r"b2 has shape \[6\]"),
        ({"w2": np.ones((2, 6), np.float16)}, TypeError, "w2 is float16"),
        ({"residual": np.ones(3, np.float32)}, ValueError, "must broadcast"),
    ],
)
def test_bad_arguments(changes, error, message):
    shapes = {"x": (3, 4), "w1": (6, 4), "b1": (6,), "w2": (2, 6), "b2": (2,)}
    arguments = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    with pytest.raises(error, match=f"mlp: .*{message}"):
        rl.mlp(**{**arguments, **changes})
