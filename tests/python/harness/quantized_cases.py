"""The one list of quantised GEMMs that every back end must get right."""

from dataclasses import replace
from itertools import product

from harness.cases import GATE_LAYOUTS, GATES, PLAIN_ACTIVATIONS
from harness.placement import LAYOUTS
from harness.quantized import AWQ, BLOCKS, E4M3, INT4, INT8, MXFP4, NVFP4, ROWS, Scheme
from harness.trial import Gemm, linear
from ridgeline._ops.schema import DTYPES

E5M2 = Scheme("fp8_e5m2")
PER_TENSOR = Scheme(block=(-1, -1))
PER_ROW = Scheme(block=(1, -1))
PACKED = Scheme(scales="int32")
MXFP8 = Scheme(block=(1, 32), scales="float8_e8m0fnu")

# There is one pair of schemes for each way in which a GPU runs a quantised GEMM.
MAIN_PAIRS = [(ROWS, BLOCKS), (None, BLOCKS), (None, MXFP4), (ROWS, MXFP4), (None, NVFP4), (MXFP8, MXFP8)]
PAIRS = [
    *MAIN_PAIRS,
    (ROWS, ROWS),
    (BLOCKS, ROWS),
    (BLOCKS, BLOCKS),
    (PER_TENSOR, PER_TENSOR),
    (PER_ROW, PER_ROW),
    (PACKED, PACKED),
    (Scheme(scales="uint8"), Scheme(block=(128, 128), scales="bfloat16")),
    (Scheme(block=(3, 256), scales="float16"), Scheme(block=(24, 384), global_scale=True)),
    (E5M2, BLOCKS),
    (ROWS, E5M2),
    (E5M2, E5M2),
    (None, E5M2),
    (None, PER_ROW),
    (ROWS, None),
    (MXFP4, None),
    (MXFP4, MXFP4),
    (NVFP4, NVFP4),
    (MXFP4, ROWS),
    (MXFP8, MXFP4),
    (PACKED, Scheme("mxfp4", (1, 32), "int32")),
    (ROWS, Scheme("mxfp4", (1, 128))),
    (ROWS, Scheme("mxfp4", (1, 32))),
    (None, Scheme("nvfp4", (1, 16), E4M3)),
    (None, Scheme("mxfp4", (32, 1), "int32")),
    (Scheme("mxfp4", (2, 1)), Scheme(block=(5, 7))),
]


def pair(schemes, m, n, k, **settings):
    return linear(m, n, k, a_scheme=schemes[0], b_scheme=schemes[1], **settings)


SCHEMES = [
    *(
        pair(schemes, 70, 264, 400, out_dtype="float32", integers=exact)
        for schemes, exact in product(PAIRS, (True, False))
    ),
    *(
        pair((None, b), 70, 136, 288, dtype=dtype)
        for b, dtype in product((BLOCKS, MXFP4, NVFP4), ("float16", "float32"))
    ),
]

SIZES = [
    # Odd counts of blocks, and partial ones.
    *(pair(schemes, 9, 200, k) for schemes, k in product(MAIN_PAIRS, (0, 2, 128, 384, 576, 1152, 2882))),
    *(
        pair(schemes, m, n, 256)
        for schemes, (m, n) in product(MAIN_PAIRS, [(0, 8), (8, 0), (1, 1), (300, 3), (259, 521)])
    ),
    pair((ROWS, BLOCKS), 5, 7, 131),
    pair((PER_TENSOR, PER_ROW), 5, 7, 0),
]

STRIDES = [
    *(
        pair((ROWS, BLOCKS), m, 256, 640, layouts={"a_scales": layout, "b_scales": layout})
        for m, layout in product((1, 7, 9), ("dense", "dense-transposed", "transposed"))
    ),
    *(
        pair(schemes, 40, 136, 288, layouts={name: layout})
        for schemes, name, layout in product(
            MAIN_PAIRS[::3], ("a", "b", "a_scales", "b_scales", "out"), LAYOUTS[1:]
        )
    ),
    *(
        pair(schemes, m, 272, 416, layouts={"a": a, "b": b})
        for schemes, m, a, b in product(
            MAIN_PAIRS[:3], (67, 144), ("padded", "transposed"), ("padded", "transposed")
        )
    ),
]

EPILOGUES = [
    *(
        pair(schemes, 70, 136, 256, activation=activation, residual=True, integers=False)
        for schemes, activation in product(MAIN_PAIRS[:3:2], PLAIN_ACTIVATIONS)
    ),
    # The up projection's rows start on a scale block's edge, or inside a block.
    *(
        pair(schemes, 40, n, 256, activation=gate, gate_layout=layout, integers=False)
        for schemes, n, (gate, layout) in product(
            [*MAIN_PAIRS, (ROWS, None), (None, Scheme("mxfp4", (2, 1), "uint8"))],
            (256, 99),
            zip(GATES, GATE_LAYOUTS, strict=True),
        )
    ),
    *(
        pair(schemes, 70, 136, 256, residual=True, in_place=True, out_dtype=dtype, term_dtype=dtype)
        for schemes, dtype in product([*MAIN_PAIRS[:3], (ROWS, ROWS), (MXFP4, None)], DTYPES)
    ),
]


def _turned(scheme):
    return scheme and replace(scheme, block=scheme.block[::-1])


BATCHES = [
    *(
        Gemm("matmul", a, b, a_scheme=schemes[0], b_scheme=_turned(schemes[1]), layouts={"b": layout})
        for schemes, (a, b), layout in product(
            [*MAIN_PAIRS[:5], (BLOCKS, PACKED), (PER_TENSOR, PER_TENSOR)],
            [((2, 3, 130, 256), (256, 144)), ((2, 1, 20, 256), (3, 256, 144)), ((256,), (3, 256, 16))],
            ("dense", "transposed"),
        )
    ),
    *(
        Gemm("linear", shape, (40, 256), a_scheme=a, b_scheme=b)
        for shape, (a, b) in product([(256,), (5, 1, 256)], MAIN_PAIRS)
    ),
    Gemm("linear", (6, 256), (256,), b_scheme=MXFP4),
    Gemm("matmul", (2, 2, 1, 2, 4, 64), (2, 1, 2, 2, 64, 8), a_scheme=NVFP4, b_scheme=_turned(NVFP4)),
    Gemm("matmul", (20, 256), (256, 64), b_scheme=MXFP4),
    *(
        Gemm(
            "addmm",
            (70, 256),
            (256, 144),
            addend=c,
            alpha=0.5,
            beta=-2,
            a_scheme=a,
            b_scheme=_turned(b),
            layouts={"b": "transposed"},
        )
        for c, (a, b) in product([(144,), (70, 1), (70, 144)], MAIN_PAIRS[:3:2])
    ),
]

INTEGER_PAIRS = [
    (None, INT4),
    (None, AWQ),
    (None, INT8),
    (PER_ROW, INT4),
    (ROWS, INT4),
    (PER_TENSOR, AWQ),
    (None, Scheme("int4", (1, -1), zeros=True)),
    (None, Scheme("int8", (1, -1))),
    (None, Scheme("int4", (1, 96), "bfloat16", zeros=True)),
    (None, Scheme("int4", (1, 16), "bfloat16", zeros=True)),
    (None, Scheme("int8", (24, 256), zeros=True)),
    (None, Scheme("int8", (5, 7), zeros=True)),
    (None, Scheme("int4", (32, 1), zeros=True)),
    (AWQ, None),
    (Scheme("int4", (1, 64), zeros=True), INT4),
]

INTEGERS = [
    *(pair(schemes, m, 264, 608, out_dtype="float32") for schemes, m in product(INTEGER_PAIRS, (3, 70))),
    *(
        pair((None, b), 20, 136, 288, dtype=dtype, integers=False)
        for b, dtype in product((INT4, AWQ, INT8), DTYPES)
    ),
    *(pair((None, b), 9, 200, k) for b, k in product((AWQ, INT8), (0, 2, 1152, 2882))),
    *(pair((None, AWQ), m, n, 256) for m, n in [(0, 8), (8, 0), (1, 1), (300, 3), (600, 521)]),
    *(
        pair((None, AWQ), 40, 136, 288, layouts={name: layout})
        for name, layout in product(("b", "b_scales"), LAYOUTS[1:])
    ),
    *(
        pair((None, b), m, n, 256, activation=gate, gate_layout=layout, integers=False)
        for (b, m, n), (gate, layout) in product(
            [(AWQ, 2, 99), (INT8, 70, 256)], zip(GATES, GATE_LAYOUTS, strict=True)
        )
    ),
    *(
        Gemm("matmul", a, (3, 256, 144), b_scheme=_turned(AWQ), layouts={"b": "transposed"})
        for a in [(2, 1, 20, 256), (256,)]
    ),
    Gemm("linear", (5, 2, 256), (40, 256), a_scheme=AWQ),
]

# A scaled tile applies scales that cover all of K after its mainloop.
WHOLE_ROWS = [
    *(
        pair(schemes, 140, 264, 656, residual=True)
        for schemes in [
            (ROWS, PER_ROW),
            (PER_TENSOR, PER_ROW),
            (Scheme(block=(1, -1), scales="bfloat16"), Scheme(block=(24, -1), scales="float16")),
        ]
    ),
    *(
        pair((PER_ROW, PER_ROW), 70, 200, 256, activation=gate, gate_layout=layout, integers=False)
        for gate, layout in zip(GATES, GATE_LAYOUTS, strict=True)
    ),
]

CASES = [*SCHEMES, *SIZES, *STRIDES, *EPILOGUES, *BATCHES, *INTEGERS, *WHOLE_ROWS]
