"""A grouped_linear as data, and judging it against float64, group by group."""

import itertools
from dataclasses import dataclass

import numpy as np

import ridgeline as rl
from harness import reference
from harness.operands import Operands, forcing
from harness.quantized import multiplies_in_fp8
from ridgeline._ops.gemm import linear_attributes

RAGGED = (0, 1, 1, 64, 128, 193, 193, 500)


@dataclass(frozen=True)
class Case:
    offsets: tuple = RAGGED
    rows: int = 500
    n: int = 72
    k: int = 160
    x: object = "bfloat16"
    weight: object = "bfloat16"
    out: str = "bfloat16"
    bias: tuple | None = None  # For each of the bias's two axes, whether it is full rather than broadcast.
    activation: object = None
    gate_layout: str = "first"
    residual: bool = False
    layout: str = "dense"
    index_dtype: str = "int32"


def run(backend, case, integers, offsets=None, tile=None):
    """The result must follow the case's offsets even if other `offsets` are given.

    With a `tile`, forces each of its configurations. Returns their names.
    """
    operands = Operands(backend, integers)
    groups, weight_rows = len(case.offsets) - 1, case.n * (2 if reference.is_gated(case.activation) else 1)
    x, real_x = operands.sample((case.rows, case.k), case.x, case.layout)
    weight, real_weight = operands.sample((groups, weight_rows, case.k), case.weight, case.layout, 0.1)
    bias, real_bias, residual, real_residual = None, 0.0, None, 0.0
    if case.bias:
        bias, real_bias = operands.sample(
            (groups if case.bias[0] else 1, weight_rows if case.bias[1] else 1), "float32"
        )
    if case.residual:
        residual, real_residual = operands.sample((case.rows, case.n), case.out, case.layout)
    bounds = operands.place(offsets or case.offsets, case.index_dtype, "strided")
    keywords = {"activation": case.activation, "gate_layout": case.gate_layout, "residual": residual}

    shape = (case.rows, case.n)
    expected = reference.Bounded(np.zeros(shape), np.zeros(shape))
    low_precision = backend.on_gpu and multiplies_in_fp8(case.x, case.weight)
    for group, (first, end) in enumerate(itertools.pairwise(case.offsets)):
        accumulators = reference.matmul(real_x[first:end], real_weight[group].T, low_precision=low_precision)
        accumulators = accumulators.plus(np.broadcast_to(real_bias, (groups, weight_rows))[group])
        part = reference.activate(accumulators, case.activation, case.gate_layout)
        expected.value[first:end], expected.error[first:end] = part.value, part.error
    exact = integers and case.activation in (None, "relu")
    expected = expected.plus(real_residual)

    inputs = (x, weight, bounds, bias, residual)
    attributes = linear_attributes(case.activation, case.gate_layout, None)
    names = operands.kernels_of(tile, "grouped_linear", inputs, shape, case.out, attributes) if tile else [""]
    for name in names:
        with forcing(name):
            got = operands.result_of(
                lambda out: rl.grouped_linear(x, weight, bounds, bias, out=out, **keywords),
                shape,
                case.out,
                case.layout,
            )
            reference.assert_matches(got, expected, case.out, exact)
    return names
