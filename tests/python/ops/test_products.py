"""The shared list of cases, and what holds for any GEMM on any back end."""

import numpy as np
import pytest

import ridgeline as rl
from harness import cases, reference
from harness.placement import Placed
from harness.trial import Gemm, Trial, linear
from ridgeline._ops.schema import DTYPES

pytestmark = [pytest.mark.emulated, pytest.mark.also_webgpu]


def place(backend, values, dtype="float32"):
    return Placed(backend, np.shape(values), dtype, values=np.asarray(values, np.float32))


def values_of(placed):
    return placed.values_after_writing(placed.download())


def marked(case):
    # Racecheck takes minutes over tens of thousands of blocks.
    return pytest.param(case, marks=pytest.mark.large if case.a[0] >= 70000 else pytest.mark.sanitize)


@pytest.mark.parametrize("case", [marked(case) for case in cases.CASES], ids=str)
def test_case(backend, case):
    Trial(backend, case).run()


@pytest.mark.parametrize(
    "case", [marked(case) for case in (*cases.EMPTY, *cases.BATCHES[::2], *cases.EPILOGUES[::5])], ids=str
)
def test_allocated_result_is_like_the_input(backend, case):
    trial = Trial(backend, case)
    result = trial.call(None)
    assert type(result) is type(trial.out.array)
    assert (tuple(result.shape), result.dtype) == (tuple(trial.out.array.shape), trial.out.array.dtype)
    trial.out.array[...] = result
    trial.judge()


def test_addmm_scales_the_matmul_and_not_c(backend):
    out = Placed(backend, (1, 1), "float32")
    c, a, b = (place(backend, [[value]]).array for value in (5, 2, 3))
    rl.addmm(c, a, b, alpha=0.5, out=out.array)
    assert values_of(out) == 8


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("c_shape", [(16,), (8, 16)])
def test_addmm_ignores_nan_in_c_when_beta_is_zero(backend, dtype, c_shape):
    out = Placed(backend, (8, 16), dtype)
    a, b = (place(backend, np.ones(shape), dtype).array for shape in [(8, 8), (8, 16)])
    rl.addmm(Placed(backend, c_shape, dtype).array, a, b, beta=0, out=out.array)
    assert (values_of(out) == 8).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, *cases.PLAIN_ACTIVATIONS, *cases.GATES], ids=str)
def test_nan_stays_in_its_row(backend, dtype, activation):
    x = np.ones((9, 16))
    x[4, 3] = np.nan
    out = Placed(backend, (9, 8 if reference.is_gated(activation) else 16), dtype)
    rl.linear(
        place(backend, x, dtype).array,
        place(backend, np.eye(16), dtype).array,
        activation=activation,
        out=out.array,
    )
    assert (np.isnan(values_of(out)) == (np.arange(9) == 4)[:, None]).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("activation", cases.PLAIN_ACTIVATIONS)
def test_activation_is_accurate_over_its_whole_range(backend, dtype, activation):
    inputs = np.concatenate(
        [np.linspace(-20, 20, 4000), np.geomspace(1e-30, 1e30, 100), -np.geomspace(1e-30, 1e30, 100)]
    )
    inputs = reference.rounded(inputs, "float32")
    out = Placed(backend, (1, inputs.size), "float32")
    x, weight = (place(backend, np.zeros(shape), dtype).array for shape in [(1, 8), (inputs.size, 8)])
    rl.linear(x, weight, place(backend, inputs).array, activation=activation, out=out.array)
    expected = reference.activate(
        reference.Bounded(inputs[None], np.zeros((1, inputs.size))), activation, None
    )
    reference.assert_matches(values_of(out), expected, "float32")


def test_the_sum_is_rounded_once(backend):
    """256 + 1 + 1 in bf16 would stay 256 if it were rounded after each term."""
    x, weight, bias, residual = (
        place(backend, v, "bfloat16").array for v in ([[16] * 8], [[2] * 8] * 8, [1] * 8, [[1] * 8])
    )
    out = Placed(backend, (1, 8), "bfloat16")
    rl.linear(x, weight, bias, residual=residual, out=out.array)
    assert (values_of(out) == 258).all()


def test_fp32_is_true_fp32_unless_tf32_is_allowed(backend):
    case = linear(130, 140, 150, "float32", integers=False)
    exact = Trial(backend, case)
    exact.run()
    with rl.options(allow_tf32=True):
        Trial(backend, case, tf32=True).run()
        if exact.kernels()[0].startswith(("wgmma", "portable")):
            with pytest.raises(AssertionError, match="elements are wrong"):
                exact.run()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
@pytest.mark.large
def test_batch_invariant_rows_keep_their_bits(backend, dtype, activation):
    trial = Trial(
        backend, linear(700, 264, 2056, dtype, activation=activation, residual=True, integers=False)
    )
    x, weight, bias, residual = (trial.inputs[name].array for name in ("a", "b", "bias", "addend"))
    with rl.options(batch_invariant=True):
        whole = trial.out.inside(trial.run())
        for rows in (slice(0, 1), slice(699, 700), slice(5, 21), slice(100, 229), slice(0, 700, 7)):
            part = Placed(backend, whole[rows].shape, dtype)
            rl.linear(x[rows], weight, bias, activation=activation, residual=residual[rows], out=part.array)
            assert part.inside(part.download()).tobytes() == whole[rows].tobytes()


def test_batch_invariant_addmm_row_keeps_its_bits_when_c_becomes_a_bias(backend):
    trial = Trial(
        backend,
        Gemm(
            "addmm",
            (40, 520),
            (520, 64),
            addend=(40, 64),
            alpha=0.3,
            beta=0.7,
            out_dtype="float32",
            integers=False,
        ),
    )
    a, b, c = (trial.inputs[name].array for name in ("a", "b", "addend"))
    row = Placed(backend, (1, 64), "float32")
    with rl.options(batch_invariant=True):
        whole = trial.out.inside(trial.run())
        rl.addmm(c[3:4], a[3:4], b, alpha=0.3, beta=0.7, out=row.array)
    assert row.inside(row.download()).tobytes() == whole[3:4].tobytes()


def test_out_may_interleave_with_an_input(backend):
    both = place(backend, np.ones((16, 48)), "float16")
    rl.matmul(both.array[:, :16], both.array[:, 16:32], out=both.array[:, 32:])
    assert (values_of(both) == np.repeat([1, 1, 16], 16)).all()
