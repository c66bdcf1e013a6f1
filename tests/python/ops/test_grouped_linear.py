"""grouped_linear against float64, group by group."""

import numpy as np
import pytest

import ridgeline as rl
from harness.grouped import Case, run
from harness.quantized import AWQ, BLOCKS, INT8, MXFP4, NVFP4, ROWS, Scheme

pytestmark = pytest.mark.emulated

CASES = {
    "ragged": Case(),
    "fp16 with int64 offsets": Case(x="float16", weight="float16", out="float16", index_dtype="int64"),
    "fp32": Case(x="float32", weight="float32", out="float32", bias=(True, True)),
    "rows in no group": Case(offsets=(7, 30, 90), rows=100, bias=(True, True), activation="gelu"),
    "rows in no group keep their residual": Case(offsets=(7, 30, 90), rows=100, residual=True),
    "all groups empty": Case(offsets=(0, 0, 0), rows=9),
    "no groups": Case(offsets=(0,), rows=9, residual=True),
    "no rows": Case(offsets=(0, 0), rows=0),
    "K of zero": Case(k=0, bias=(True, True)),
    "a thousand groups": Case(offsets=tuple(g * g // 700 for g in range(1001)), rows=1428, n=24, k=40),
    "wider than a block": Case(offsets=(0, 3, 40), rows=40, n=600, k=300, activation="swiglu"),
    "one bias for all groups": Case(bias=(False, True), activation="relu"),
    "one bias for each group": Case(bias=(True, False)),
    **{
        f"gate {layout}": Case(activation=activation, gate_layout=layout, bias=(True, True), residual=True)
        for layout, activation in (("first", "swiglu"), ("second", "geglu"), ("interleaved", rl.SwiGLU()))
    },
    **{layout: Case(layout=layout, residual=True) for layout in ("transposed", "odd-pitch", "strided")},
    **{f"fp8, K = {k}": Case(x=ROWS, weight=BLOCKS, n=136, k=k) for k in (128, 384, 576)},
    "fp8 by matrix": Case(x=Scheme(block=(1, -1)), weight=Scheme(block=(-1, -1)), out="float32"),
    "fp8 gate": Case(x=BLOCKS, weight=BLOCKS, n=136, activation="swiglu"),
    "mxfp4": Case(weight=MXFP4, activation=rl.SwiGLU(), gate_layout="interleaved", bias=(True, True)),
    "int4": Case(weight=AWQ, activation="swiglu", bias=(True, True)),
    "int8": Case(weight=INT8, residual=True),
    "fp8 by rows": Case(x=Scheme(block=(1, -1)), weight=Scheme(block=(1, -1)), n=136, activation="swiglu"),
    "nvfp4": Case(x=ROWS, weight=NVFP4),
}


@pytest.mark.parametrize("integers", [pytest.param(True, marks=pytest.mark.sanitize), False])
@pytest.mark.parametrize("name", CASES)
def test_matches_float64(backend, name, integers):
    run(backend, CASES[name], integers)


@pytest.mark.parametrize("limit", [1, 3])
def test_few_processors(backend, limit):
    with rl.options(num_sms=limit, num_threads=limit):
        run(backend, CASES["ragged"], True)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("given", "clamped", "message"),
    [
        ((0, 50, 20, 70), (0, 50, 50, 70), r"offsets\[2\] is 20, but must be from 50 to 80"),
        ((0, 50, 2**31 - 1, 70), (0, 50, 80, 80), r"offsets\[2\] is 2147483647"),
        ((-(2**31), 5, 5, 81), (0, 5, 5, 80), r"offsets\[0\] is -2147483648, but must be from 0 to 80"),
    ],
)
def test_bad_offsets(backend, given, clamped, message):
    case = Case(offsets=clamped, rows=80)
    if backend.on_gpu:
        run(backend, case, True, given)
        return
    out = np.full((80, 4), np.nan, np.float32)
    x, weight = np.ones((80, 2), np.float32), np.ones((3, 4, 2), np.float32)
    with pytest.raises(ValueError, match=f"grouped_linear: {message}"):
        rl.grouped_linear(x, weight, np.array(given, np.int32), out=out)
    assert np.isnan(out).all()


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": ones(1, 4, 8)}, ValueError, r"x has shape \[1, 4, 8\], but must be \[rows, K\]"),
        ({"weight": ones(6, 8)}, ValueError, r"weight has shape \[6, 8\], but must be \[groups, N, 8\]"),
        ({"weight": ones(2, 6, 8, dtype=np.float16)}, TypeError, "weight is float16, but must be float32"),
        ({"offsets": ones(2, dtype=np.int32)}, ValueError, r"offsets has shape \[2\], but must be \[3\]"),
        ({"offsets": ones(3)}, TypeError, "offsets is float32, but must be int32 or int64"),
        ({"offsets": ones(3, dtype=np.uint32)}, TypeError, "offsets is uint32, but must be int32 or int64"),
        ({"offsets": [0, 1, 4]}, TypeError, "offsets is of type list"),
        ({"bias": ones(3, 6)}, ValueError, r"bias has shape \[3, 6\], but must broadcast to \[2, 6\]"),
        ({"bias": ones(6, dtype=np.int64)}, TypeError, "bias is int64, but must be float16"),
        ({"weight": ones(2, 5, 8), "activation": "swiglu"}, ValueError, "weight .* even number of rows"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": ones(4, 8), "weight": ones(2, 6, 8), "offsets": np.array([0, 1, 4])}
    with pytest.raises(error, match=f"grouped_linear: {message}"):
        rl.grouped_linear(**arguments | changes)
