"""moe against float64, slot by slot."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import ridgeline as rl
from harness.experts import Case, run
from harness.quantized import AWQ, BLOCKS, INT8, MXFP4, NVFP4, ROWS

pytestmark = pytest.mark.emulated

FP32 = {"x": "float32", "weights": "float32", "out": "float32"}
CASES = {
    "bf16": Case(),
    "fp16, int64 ids": Case(x="float16", weights="float16", out="float16", index_dtype="int64"),
    "fp32": Case(**FP32, extras=True),
    "gate second": Case(**FP32, activation="geglu", gate_layout="second"),
    "no gate": Case(**FP32, activation="gelu", extras=True),
    "gpt-oss": Case(weights=MXFP4, activation=rl.SwiGLU(), gate_layout="interleaved", extras=True),
    "fp8": Case(x=ROWS, weights=BLOCKS, width=160, hidden=192),
    "int4": Case(weights=AWQ, extras=True),
    "int8, one token": Case(weights=INT8, tokens=1),
    "nvfp4 into fp32": Case(weights=NVFP4, out="float32"),
    "transposed": Case(**FP32, layout="transposed", extras=True),
    "strided": Case(layout="strided", extras=True),
    "one token": Case(tokens=1),
    "one token, strided": Case(tokens=1, layout="strided", extras=True),
    "few slots": Case(tokens=4, top_k=4, experts=70, ids=(-1, 3, 3, 69, 20), index_dtype="int64"),
    "few slots in fp32": Case(**FP32, tokens=4, top_k=4, experts=70, ids=(-1, 3, 3, 69, 20)),
    "few slots in fp8": Case(x=ROWS, weights=BLOCKS, tokens=4, top_k=8, experts=130, width=160, hidden=64),
    "few slots of gpt-oss": Case(weights=MXFP4, tokens=3, experts=60, activation=rl.SwiGLU(), extras=True),
    "one expert twice": Case(**FP32, top_k=2, ids=(3,)),
    "all elsewhere": Case(ids=(-1,)),
    "all elsewhere, with a residual": Case(ids=(-1,), extras=True),
    "many slots": Case(**FP32, tokens=700, top_k=8, experts=300, width=8, hidden=8),
    "wide": Case(tokens=3, width=1100, hidden=8),
    "no tokens": Case(tokens=0),
    "no choices": Case(top_k=0, extras=True),
    "no experts": Case(experts=0, extras=True),
    "no hidden layer": Case(hidden=0, extras=True),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", CASES)
def test_matches_float64(backend, name):
    run(backend, CASES[name])


def test_processors_change_no_bit(backend):
    with rl.options(num_sms=2, num_threads=1):
        few = run(backend, CASES["many slots"])[""]
    assert np.array_equal(few, run(backend, CASES["many slots"])[""])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("bad", "dtype"), [(5, "int32"), (-2, "int32"), (2**32 + 1, "int64"), (-(2**63), "int64")]
)
@pytest.mark.parametrize("changes", [{}, {"tokens": 1, "top_k": 12}], ids=str)
def test_ids_out_of_range(backend, bad, dtype, changes):
    case = Case(**changes, ids=(0, 4, bad), index_dtype=dtype)
    if backend.on_gpu:
        run(backend, case)
        return
    with pytest.raises(ValueError, match=rf"moe: expert_ids\[\d+, \d+\] is {bad}, but must be from -1 to 4"):
        run(backend, case)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def arguments(tokens=4, experts=2):
    return {
        "x": ones(tokens, 8),
        "w_gate_up": ones(experts, 6, 8),
        "w_down": ones(experts, 8, 3),
        "expert_ids": ones(tokens, 2, dtype=np.int32),
        "expert_weights": ones(tokens, 2),
    }


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": ones(1, 4, 8)}, ValueError, r"x has shape \[1, 4, 8\], but must be \[tokens, H\]"),
        (
            {"x": ones(4, 8, dtype=ml_dtypes.float8_e4m3fn)},
            TypeError,
            "x is float8_e4m3fn, but must be a Quan",
        ),
        ({"w_gate_up": ones(2, 6, 7)}, ValueError, r"w_gate_up .* must be \[groups, N, 8\]"),
        ({"w_down": ones(2, 3, 8)}, ValueError, r"w_down has shape \[2, 3, 8\], but must be \[2, 8, 3\]"),
        ({"w_down": ones(2, 8, 3, dtype=np.float16)}, TypeError, "w_down is float16, but must be float32"),
        ({"expert_ids": ones(3, 2, dtype=np.int32)}, ValueError, r"expert_ids .* must be \[4, top_k\]"),
        ({"expert_ids": ones(4, 2)}, TypeError, "expert_ids is float32, but must be int32 or int64"),
        ({"expert_ids": 2 * ones(4, 2, dtype=np.int32)}, ValueError, r"expert_ids\[0, 0\] is 2"),
        ({"expert_weights": ones(4, 1)}, ValueError, r"expert_weights .* must be \[4, 2\]"),
        ({"b_down": ones(2, 3)}, ValueError, r"b_down has shape \[2, 3\], but must broadcast to \[2, 8\]"),
        ({"residual": ones(4, 3)}, ValueError, "residual has shape"),
        ({"quantize_input": "mxfp4"}, ValueError, "the hidden layer .* 4-bit format needs an even size"),
    ],
)
def test_bad_arguments_write_nothing(changes, error, message):
    out = np.full((4, 8), np.nan, np.float32)
    with pytest.raises(error, match=f"moe: {message}"):
        rl.moe(**arguments() | changes, out=out)
    assert np.isnan(out).all()


def test_scratch_does_not_grow_with_the_experts():
    peaks = []
    for experts in (2, 2, 1002):
        given = arguments(4096, experts)
        tracemalloc.start()
        rl.moe(**given)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] > 4096 * 8
    assert peaks[2] - peaks[1] <= 4 * 1000 + 2048
