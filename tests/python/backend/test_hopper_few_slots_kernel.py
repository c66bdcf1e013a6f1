"""The mixture of experts for a few tokens, which runs in two launches."""

from dataclasses import replace

import numpy as np
import pytest

import ridgeline as rl
from harness import experts
from harness.operands import Operands
from harness.quantized import BLOCKS, Scheme
from ridgeline._ops.grouped import moe_attributes

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]

ONE_TOKEN = experts.Case(1, 3, 4, 640, 256, weights=BLOCKS, quantize_input="fp8_e4m3")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"top_k": 1, "ids": (2,), "out": "float32", "x": "float32"},
        {"top_k": 16, "width": 128, "extras": True, "index_dtype": "int64", "ids": (-1, 0, 3, 4, 2**40)},
        {
            "tokens": 2,
            "top_k": 2,
            "experts": 16,
            "width": 128,
            "hidden": 128,
            "x": "float16",
            "out": "float16",
        },
        {"activation": rl.SwiGLU(), "gate_layout": "interleaved", "extras": True},
        {"weights": Scheme("fp8_e4m3", (1, -1)), "activation": "geglu", "gate_layout": "second"},
        {"ids": (-1,), "extras": True},
    ],
    ids=str,
)
def test_matches_float64(hopper, changes):
    experts.run(hopper, replace(ONE_TOKEN, **changes))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"top_k": 1, "ids": (2,), "width": 8, "hidden": 8, "out": "float32"},
        {
            "top_k": 32,
            "width": 72,
            "hidden": 24,
            "extras": True,
            "index_dtype": "int64",
            "ids": (-1, 0, 3, 4, 2**40),
        },
        {
            "tokens": 3,
            "top_k": 2,
            "experts": 24,
            "width": 264,
            "hidden": 40,
            "x": "float16",
            "weights": "float16",
            "out": "float16",
        },
        {"tokens": 11, "top_k": 1, "experts": 44, "width": 16, "hidden": 16, "extras": True},
        {"activation": rl.SwiGLU(), "gate_layout": "interleaved", "extras": True},
        {"activation": "squared_relu", "extras": True},
        {"ids": (-1,), "extras": True},
    ],
    ids=str,
)
def test_16_bit_experts_match_float64(hopper, changes):
    experts.run(hopper, replace(experts.Case(1, 3, 4, 520, 136), **changes))


def test_it_rounds_as_the_grouped_gemms_do(hopper):
    operands = Operands(hopper)
    inputs = (
        operands.sample((1, 512), "bfloat16")[0],
        operands.sample((4, 512, 512), BLOCKS, "dense", 0.1)[0],
        operands.sample((4, 512, 256), BLOCKS, "dense", 0.1)[0],
        operands.place(np.array([[3, 0, 1]]), "int32"),
        operands.place(np.array([[0.5, 0.3, 0.2]]), "float32"),
    )
    attributes = moe_attributes("swiglu", "first", None, "fp8_e4m3")
    results = {}
    for invariant in (False, True):
        with rl.options(batch_invariant=invariant):
            name = operands.kernels("moe", (*inputs, *[None] * 5), (1, 512), "float32", attributes)[0]
            assert (name == "few slots") != invariant
            results[invariant] = operands.result_of(
                lambda out: rl.moe(*inputs, quantize_input="fp8_e4m3", out=out), (1, 512), "float32"
            )
    # FP8 wgmma's short sums move a few hidden values to the next code. Not quantising would move all, by 3%.
    assert np.linalg.norm(results[False] - results[True]) < 0.015 * np.linalg.norm(results[True])
