"""Prints the GEMMs that the cost model is fitted to, for ridgeline_sweep.

shapes.py dense|scaled|swapped|mixed|grouped common|drawn
"""

import itertools
import math
import random
import sys

from ridgeline._cli.bench.suites import DECODE, DEEPSEEK, LARGE, LLAMA, SHORT, sampled_shapes

Gemm = tuple[str, int, int, int]
Grouped = tuple[int, int, int, int]

MOST_MULTIPLY_ADDS = 5e11
MOST_WEIGHTS = 1e9

WIDTHS = (512, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 8192, 11008, 14336)
NARROW_WEIGHTS = ("fp8-fp4", "bf16-fp4", "bf16-fp8")
FOUR_BIT = ("bf16-int4", "bf16-fp4", "fp8-int4", "fp8-fp4")


def is_mixed(gemm: Gemm) -> bool:
    return gemm[0].endswith("int4") or (gemm[0].endswith("fp4") and gemm[1] > 32)


def sampled(kinds: tuple[str, ...], rows: tuple[int, ...], count: int) -> list[Gemm]:
    rng = random.Random(5)
    return [
        (kinds[index % len(kinds)], rng.choice(rows), rng.choice(WIDTHS), rng.choice(WIDTHS))
        for index in range(count)
    ]


dense = [*LARGE, *DECODE, *SHORT]
GEMMS: dict[str, list[Gemm]] = {
    "dense common": [("bf16", *shape) for shape in dense],
    "dense drawn": [
        ("bf16", *shape) for shape in sorted(set(sampled_shapes(seed=1, count=420)) - set(dense))
    ],
    "scaled common": [
        *(("fp8", m, n, k) for m in (1, 64, 128, 4096) for n, k in DEEPSEEK),
        *(("fp8", m, n, k) for m in (1, 16) for n, k in LLAMA),
    ],
    "scaled drawn": sampled(
        ("fp8",), (1, 8, 32, 64, 96, 128, 200, 256, 512, 777, 1024, 2048, 3000, 4096), 90
    ),
    "swapped common": [
        *((kind, m, n, k) for kind in NARROW_WEIGHTS for m in (1, 16) for n, k in LLAMA),
        *(("fp8-nn", 128, n, k) for n, k in DEEPSEEK),
    ],
    "swapped drawn": [
        gemm
        for gemm in sampled((*NARROW_WEIGHTS, "fp8-nn"), (1, 4, 8, 16, 24, 32, 64, 96, 128, 256), 100)
        if not is_mixed(gemm)
    ],
    "mixed common": [
        *(("bf16-int4", m, n, k) for m in (1, 16, 64, 256, 4096) for n, k in LLAMA),
        *((kind, m, n, 4096) for kind in FOUR_BIT[1:] for m in (64, 256, 4096) for n in (4096, 28672)),
    ],
    "mixed drawn": list(
        filter(
            is_mixed,
            sampled(FOUR_BIT[:1] + FOUR_BIT, (1, 8, 24, 32, 48, 64, 96, 128, 200, 384, 777, 2048), 90),
        )
    ),
}


def sampled_groups(count: int) -> list[Grouped]:
    rng = random.Random(6)
    groups, rows = (1, 2, 4, 8, 16, 32, 64), (1, 4, 16, 32, 64, 96, 128, 192, 256, 384, 777, 2048)
    return [
        (rng.choice(groups), rng.choice(rows), rng.choice(WIDTHS), rng.choice(WIDTHS)) for _ in range(count)
    ]


GROUPED: dict[str, list[Grouped]] = {
    "grouped common": [
        *itertools.product((1, 4, 16), (128, 1024, 2048, 12288), (1024, 4096, 8192), (4096, 8192)),
        *((32, m, n, k) for m in (4, 64, 192) for n, k in ((4096, 7168), (7168, 2048))),
    ],
    "grouped drawn": sampled_groups(120),
}

name = " ".join(sys.argv[1:])
for kind, *sizes in GEMMS.get(name, []):
    print(kind, 0, *sizes)
for shape in GROUPED.get(name, []):
    if math.prod(shape) <= MOST_MULTIPLY_ADDS and math.prod(shape) // shape[1] <= MOST_WEIGHTS:
        print("fp8", *shape)
