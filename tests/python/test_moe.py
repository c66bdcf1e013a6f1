"""moe against float64, slot by slot."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.operands import Operands
from harness.quantized import BLOCKS, MXFP4, NVFP4, ROWS
from ridgeline._ndarray import NUMPY_DTYPES


@dataclass(frozen=True)
class Case:
    tokens: int = 70
    top_k: int = 3
    experts: int = 5
    width: int = 64
    hidden: int = 96
    x: object = "bfloat16"
    weights: object = "bfloat16"
    out: str = "bfloat16"
    activation: object = "swiglu"
    gate_layout: str = "first"
    extras: bool = False  # Biases and a residual.
    ids: tuple = ()  # What they are drawn from; by default the experts and -1.
    layout: str = "dense"
    index_dtype: str = "int32"


FP32 = {"x": "float32", "weights": "float32", "out": "float32"}
CASES = {
    "bf16": Case(),
    "fp16, int64 ids": Case(x="float16", weights="float16", out="float16", index_dtype="int64"),
    "fp32": Case(**FP32, extras=True),
    "gate second": Case(**FP32, activation="geglu", gate_layout="second"),
    "no gate": Case(**FP32, activation="gelu", extras=True),
    "gpt-oss": Case(weights=MXFP4, activation=rl.SwiGLU(), gate_layout="interleaved", extras=True),
    "fp8": Case(x=ROWS, weights=BLOCKS, width=160, hidden=192),
    "nvfp4 into fp32": Case(weights=NVFP4, out="float32"),
    "transposed": Case(**FP32, layout="transposed", extras=True),
    "strided": Case(layout="strided", extras=True),
    "one token": Case(tokens=1),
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


def rounded(bounded, dtype):
    limits = ml_dtypes.finfo(NUMPY_DTYPES[dtype])
    step = float(limits.eps) / 2 * (np.abs(bounded.value) + bounded.error) + float(limits.smallest_subnormal)
    return reference.Bounded(bounded.value, bounded.error + step)


def run(backend, case):
    operands = Operands(backend)
    rows = case.hidden * (2 if reference.is_gated(case.activation) else 1)
    x, real_x = operands.draw((case.tokens, case.width), case.x, case.layout)
    first, real_first = operands.draw((case.experts, rows, case.width), case.weights, case.layout, 0.1)
    second, real_second = operands.draw(
        (case.experts, case.width, case.hidden), case.weights, case.layout, 0.1
    )
    shapes = {
        "b_gate_up": (case.experts, rows),
        "b_down": (case.experts, case.width),
        "residual": real_x.shape,
    }
    keywords, real = {}, {name: np.zeros(shape) for name, shape in shapes.items()}
    for name, shape in shapes.items() if case.extras else ():
        keywords[name], real[name] = operands.draw(shape, case.out, case.layout)
    real_ids = operands.random.choice(case.ids or range(-1, case.experts), (case.tokens, case.top_k))
    ids = operands.place(real_ids, case.index_dtype, case.layout)
    # The weight of a slot that is not here must not be read.
    real_weights = np.where(
        np.isin(real_ids, range(case.experts)), operands.random.random(real_ids.shape), np.nan
    )
    weights = operands.place(real_weights, "float32", case.layout)
    keywords |= {"activation": case.activation, "gate_layout": case.gate_layout}
    got = operands.result_of(
        lambda out: rl.moe(x, first, second, ids, weights, out=out, **keywords),
        real_x.shape,
        case.out,
        case.layout,
    )

    expected = reference.Bounded(np.zeros(got.shape), np.zeros(got.shape))
    for expert in range(case.experts):
        tokens, choices = np.nonzero(real_ids == expert)
        sums = reference.product(real_x[tokens], real_first[expert].T).plus(real["b_gate_up"][expert])
        hidden = reference.activate(sums, case.activation, case.gate_layout)
        hidden = rounded(hidden, case.x if isinstance(case.x, str) else "bfloat16")
        answer = reference.product(hidden.value, real_second[expert].T).plus(real["b_down"][expert])
        answer.error += hidden.error @ np.abs(real_second[expert].T)
        answer, weight = rounded(answer, case.out), real_weights[tokens, choices, None]
        np.add.at(expected.value, tokens, weight * answer.value)
        np.add.at(
            expected.error,
            tokens,
            weight * (answer.error + case.top_k * reference.FP32_ULP * abs(answer.value)),
        )
    reference.assert_matches(got, expected.plus(real["residual"]), case.out)
    return got


@pytest.mark.sanitize
@pytest.mark.parametrize("name", CASES)
def test_matches_float64(backend, name):
    run(backend, CASES[name])


def test_processors_change_no_bit(backend):
    with rl.options(num_sms=2, num_threads=1):
        few = run(backend, CASES["many slots"])
    assert np.array_equal(few, run(backend, CASES["many slots"]))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("bad", "dtype"), [(5, "int32"), (-2, "int32"), (2**32 + 1, "int64"), (-(2**63), "int64")]
)
def test_ids_out_of_range(backend, bad, dtype):
    case = Case(ids=(0, 4, bad), index_dtype=dtype)
    if backend.on_gpu:
        run(backend, case)
        return
    with pytest.raises(ValueError, match=rf"moe: expert_ids\[\d+, \d\] is {bad}, but must be from -1 to 4"):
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
        ({"quantize_input": "mxfp4"}, ValueError, "the hidden layer .* FP4 needs an even size"),
    ],
)
def test_bad_arguments_write_nothing(changes, error, message):
    out = np.full((4, 8), np.nan, np.float32)
    with pytest.raises(error, match=f"moe: {message}"):
        rl.moe(**arguments() | changes, out=out)
    assert np.isnan(out).all()


def test_scratch_does_not_grow_with_the_experts(monkeypatch):
    sizes, allocate = [], rl._ndarray._host_workspace
    monkeypatch.setattr(rl._ndarray, "_host_workspace", lambda size: sizes.append(size) or allocate(size))
    for experts in (2, 1002):
        rl.moe(**arguments(4096, experts))
    assert sizes[1] - sizes[0] <= 4 * 1000 + 256
