"""An MoE call as data, and its check against float64, slot by slot."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

import ridgeline as rl
from harness import reference
from harness.operands import Operands, forcing
from harness.quantized import multiplies_in_fp8
from ridgeline._frameworks.ndarray import NUMPY_DTYPES
from ridgeline._ops.grouped import moe_attributes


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
    extras: bool = False  # Whether it has biases and a residual.
    # The values that expert ids are sampled from. By default they are all the experts, and -1.
    ids: tuple = ()
    layout: str = "dense"
    index_dtype: str = "int32"
    quantize_input: str | None = None  # Only FP8.


def rounded(bounded, dtype):
    limits = ml_dtypes.finfo(NUMPY_DTYPES[dtype])
    step = float(limits.eps) / 2 * (np.abs(bounded.value) + bounded.error) + float(limits.smallest_subnormal)
    return reference.Bounded(bounded.value, bounded.error + step)


def rounded_to_fp8(bounded):
    """Adds the error of rounding to FP8, under a scale that maps some block's largest magnitude to 448."""
    reach = np.abs(bounded.value) + bounded.error
    subnormal_step = 2.0**-9 / 448 * reach.max(axis=1, keepdims=True, initial=0)
    return reference.Bounded(bounded.value, bounded.error + 2.0**-4 * reach + subnormal_step)


def run(backend, case, kernel="", tile=None):
    """Returns the results by kernel name. It forces the given kernel, or every configuration of `tile`."""
    operands = Operands(backend)
    rows = case.hidden * (2 if reference.is_gated(case.activation) else 1)
    x, real_x = operands.sample((case.tokens, case.width), case.x, case.layout)
    if case.quantize_input and isinstance(case.x, str):
        real_x = rl.dequantize(rl.quantize(real_x.astype(np.float32), case.quantize_input)).astype(np.float64)
    first, real_first = operands.sample((case.experts, rows, case.width), case.weights, case.layout, 0.1)
    second, real_second = operands.sample(
        (case.experts, case.width, case.hidden), case.weights, case.layout, 0.1
    )
    shapes = {
        "b_gate_up": (case.experts, rows),
        "b_down": (case.experts, case.width),
        "residual": real_x.shape,
    }
    keywords, real = {}, {name: np.zeros(shape) for name, shape in shapes.items()}
    for name, shape in shapes.items() if case.extras else ():
        keywords[name], real[name] = operands.sample(shape, case.out, case.layout)
    real_ids = operands.random.choice(case.ids or range(-1, case.experts), (case.tokens, case.top_k))
    ids = operands.place(real_ids, case.index_dtype, case.layout)
    # The weight of a slot whose expert is not on this device must not be read.
    real_weights = np.where(
        np.isin(real_ids, range(case.experts)), operands.random.random(real_ids.shape), np.nan
    )
    weights = operands.place(real_weights, "float32", case.layout)
    inputs = (x, first, second, ids, weights, *map(keywords.get, shapes), None, None)
    keywords |= {name: getattr(case, name) for name in ("activation", "gate_layout", "quantize_input")}

    expected = reference.Bounded(np.zeros(real_x.shape), np.zeros(real_x.shape))
    low_precision = backend.on_gpu and multiplies_in_fp8(case.x, case.weights)
    for expert in range(case.experts):
        tokens, choices = np.nonzero(real_ids == expert)
        accumulators = reference.matmul(real_x[tokens], real_first[expert].T, low_precision=low_precision)
        hidden = reference.activate(
            accumulators.plus(real["b_gate_up"][expert]), case.activation, case.gate_layout
        )
        if case.quantize_input:
            hidden = rounded_to_fp8(hidden)
        else:
            hidden = rounded(hidden, case.x if isinstance(case.x, str) else "bfloat16")
        answer = reference.matmul(
            hidden.value, real_second[expert].T, low_precision=low_precision and case.quantize_input
        )
        answer = answer.plus(real["b_down"][expert])
        answer.error += hidden.error @ np.abs(real_second[expert].T)
        answer, weight = rounded(answer, case.out), real_weights[tokens, choices, None]
        np.add.at(expected.value, tokens, weight * answer.value)
        np.add.at(
            expected.error,
            tokens,
            weight * (answer.error + case.top_k * reference.FP32_ULP * abs(answer.value)),
        )
    expected = expected.plus(real["residual"])

    attributes = moe_attributes(case.activation, case.gate_layout, None, case.quantize_input)
    names = operands.kernels_of(tile, "moe", inputs, real_x.shape, case.out, attributes) if tile else [kernel]
    results = {}
    for name in names:
        with forcing(name):
            results[name] = operands.result_of(
                lambda out: rl.moe(*inputs[:5], out=out, **keywords), real_x.shape, case.out, case.layout
            )
            reference.assert_matches(results[name], expected, case.out)
    return results
