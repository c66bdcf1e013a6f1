"""Prints the products that the cost model is fitted to, for ridgeline_sweep.

shapes.py dense|scaled|swapped common|drawn
"""

import random
import sys

from ridgeline._bench.suites import DECODE, DEEPSEEK, LARGE, LLAMA, SHORT, drawn_shapes

Product = tuple[str, int, int, int]

WIDTHS = (512, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 8192, 11008, 14336)
NARROW_WEIGHTS = ("fp8-fp4", "bf16-fp4", "bf16-fp8")


def drawn(kinds: tuple[str, ...], rows: tuple[int, ...], count: int) -> list[Product]:
    draw = random.Random(5)
    return [
        (kinds[index % len(kinds)], draw.choice(rows), draw.choice(WIDTHS), draw.choice(WIDTHS))
        for index in range(count)
    ]


dense = [*LARGE, *DECODE, *SHORT]
PRODUCTS: dict[str, list[Product]] = {
    "dense common": [("bf16", *shape) for shape in dense],
    "dense drawn": [("bf16", *shape) for shape in sorted(set(drawn_shapes(seed=1, count=420)) - set(dense))],
    "scaled common": [
        *(("fp8", m, n, k) for m in (1, 64, 128, 4096) for n, k in DEEPSEEK),
        *(("fp8", m, n, k) for m in (1, 16) for n, k in LLAMA),
    ],
    "scaled drawn": drawn(("fp8",), (1, 8, 32, 64, 96, 128, 200, 256, 512, 777, 1024, 2048, 3000, 4096), 90),
    "swapped common": [
        *((kind, m, n, k) for kind in NARROW_WEIGHTS for m in (1, 16) for n, k in LLAMA),
        *(("fp8-nn", 128, n, k) for n, k in DEEPSEEK),
    ],
    "swapped drawn": drawn((*NARROW_WEIGHTS, "fp8-nn"), (1, 4, 8, 16, 24, 32, 64, 96, 128, 256), 100),
}

for product in PRODUCTS[" ".join(sys.argv[1:])]:
    print(*product)
