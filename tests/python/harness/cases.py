"""The one list of GEMMs that every back end must get right."""

from itertools import product

from harness.placement import LAYOUTS
from harness.trial import Gemm, linear
from ridgeline import SwiGLU
from ridgeline._ops.schema import DTYPES

PLAIN_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
GATES = ("swiglu", "geglu", SwiGLU(1.702, 1.5, 1.0))
GATE_LAYOUTS = ("first", "second", "interleaved")

SIZES = [
    linear(m, n, k, dtype, integers=integers)
    for m, n, k in [
        (1, 1, 1),
        (1, 264, 520),
        (7, 3, 5),
        (65, 129, 63),
        (300, 520, 264),
        (129, 1, 2056),
        (513, 8, 8),
    ]
    for dtype, integers in product(DTYPES, (True, False))
]

EMPTY = [
    linear(0, 16, 16),
    linear(16, 0, 16),
    linear(5, 16, 0),
    linear(5, 16, 0, activation="gelu", residual=True),
    linear(5, 16, 0, "float32", activation="swiglu"),
    Gemm("linear", (2, 0, 8), (4, 8)),
    Gemm("matmul", (3, 5, 0), (3, 0, 4)),
    Gemm("matmul", (0, 5, 8), (1, 8, 4)),
    Gemm("addmm", (5, 0), (0, 4), addend=(5, 4), beta=2),
]

EPILOGUES = [
    *(
        linear(70, 136, 72, dtype, activation=activation, residual=residual, integers=False)
        for activation, dtype, residual in product(PLAIN_ACTIVATIONS, DTYPES, (False, True))
    ),
    *(
        linear(70, n, 72, dtype, activation=gate, gate_layout=layout, residual=n == 136, integers=False)
        for gate, layout, (dtype, n) in product(GATES, GATE_LAYOUTS, zip(DTYPES, (136, 67, 40), strict=True))
    ),
    *(
        linear(70, 136, 72, dtype, residual=True, out_dtype=out_dtype, term_dtype=term_dtype)
        for dtype, out_dtype, term_dtype in product(DTYPES, DTYPES, DTYPES)
    ),
    *(
        linear(m, n, 72, dtype, activation="add_relu", residual=residual)
        for (m, n), dtype, residual in product([(150, 264), (3, 77)], DTYPES, (False, True))
    ),
    *(Gemm("linear", (20, 32), (48, 32), addend=row, activation="add_relu") for row in [(48,), (20, 1)]),
    *(linear(150, 264, 72, dtype, activation="relu", residual=True, in_place=True) for dtype in DTYPES),
    *(
        Gemm("linear", (3, 20, 32), (24, 32), addend=shape)
        for shape in [(), (24,), (20, 1), (3, 1, 24), (20, 24)]
    ),
    *(
        Gemm("linear", (3, 20, 32), (24, 32), bias=(24,), addend=shape)
        for shape in [(24,), (3, 1, 1), (20, 24)]
    ),
    Gemm("linear", (20, 32), (24, 32), bias=()),
    Gemm("linear", (20, 32), (48, 32), activation="swiglu", integers=False),
    Gemm("linear", (20, 32), (48, 32), bias=(1,), activation="geglu", integers=False),
]

_OPERANDS = ("a", "b", "bias", "addend", "out")
STRIDES = [
    # Each array in turn starting one element into its buffer.
    *(linear(16, 16, 16, "float16", residual=True, layouts={name: "offset"}) for name in _OPERANDS),
    *(
        linear(70, 136, 76, residual=True, layouts={name: layout})
        for name, layout in product(_OPERANDS, LAYOUTS[1:])
    ),
    *(
        linear(67, 131, 77, dtype, residual=True, layouts=dict.fromkeys(_OPERANDS, layout))
        for dtype, layout in product(DTYPES, LAYOUTS)
    ),
    *(
        linear(
            70,
            67,
            76,
            activation="swiglu",
            gate_layout=gate_layout,
            integers=False,
            layouts=dict.fromkeys(_OPERANDS, layout),
        )
        for gate_layout, layout in product(GATE_LAYOUTS, ("padded", "transposed", "odd-pitch", "reversed"))
    ),
    *(
        Gemm("matmul", (2, 70, 200), (2, 200, 136), dtype, layouts={"a": a, "b": b, "out": out})
        for dtype in DTYPES
        for a, b, out in product(("padded", "transposed"), repeat=3)
    ),
]

_MATMUL_SHAPES = [
    ((24,), (24,)),
    ((24,), (24, 16)),
    ((10, 24), (24,)),
    ((24,), (3, 24, 16)),
    ((3, 10, 24), (24,)),
    ((3, 10, 24), (24, 16)),
    ((10, 24), (3, 24, 16)),
    ((3, 1, 24), (3, 24, 16)),
    ((2, 1, 10, 24), (3, 24, 16)),
    ((2, 3, 70, 72), (2, 3, 72, 80)),
    ((2, 1, 3, 1, 5, 8), (1, 2, 1, 4, 8, 16)),
    ((70000, 1, 8), (70000, 8, 2)),
]
BATCHES = [
    *(Gemm("matmul", a, b, dtype) for (a, b), dtype in product(_MATMUL_SHAPES, ("bfloat16", "float32"))),
    *(
        Gemm("matmul", (2, 3, 20, 24), b, layouts={"a": layout, "b": layout, "out": "batch-inside"})
        for b, layout in product([(2, 3, 24, 16), (2, 1, 24, 16), (24, 16)], ("batch-inside", "odd-pitch"))
    ),
    Gemm("linear", (24,), (16, 24), bias=(16,), addend=(16,)),
    Gemm("linear", (5, 7, 24), (24,), bias=(), addend=(5, 1)),
    Gemm("linear", (4, 5, 7, 24), (16, 24), bias=(16,), layouts={"a": "padded"}),
    Gemm("linear", (40, 3, 24), (16, 24), bias=(16,), addend=(3, 16), layouts={"a": "batch-inside"}),
]

ADDMM = [
    *(
        Gemm("addmm", (3, 70, 40), (40, 136), dtype, addend=c, alpha=0.5, beta=-2)
        for c, dtype in product(
            [(), (136,), (70, 1), (3, 1, 136), (3, 70, 1), (70, 136), (3, 70, 136)], DTYPES
        )
    ),
    *(
        Gemm("addmm", (m, 40), (40, n), addend=(m, n), in_place=True)
        for m, n in [(70, 136), (1, 136), (70, 1)]
    ),
    Gemm("addmm", (70, 40), (40, 136), addend=(136,), alpha=0.3, beta=0.7, integers=False),
    Gemm("addmm", (70, 40), (40, 136), addend=(136,), layouts={"out": "transposed"}),
    Gemm("addmm", (40,), (3, 40, 16), addend=(3, 1)),
    Gemm("addmm", (3, 20, 40), (40,), addend=(20,)),
]

CASES = [*SIZES, *EMPTY, *EPILOGUES, *STRIDES, *BATCHES, *ADDMM]
