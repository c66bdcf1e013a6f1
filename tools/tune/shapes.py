"""Prints the shapes that the cost model is fitted to, for ridgeline_sweep: `shapes.py common|drawn`."""

import sys

from ridgeline._bench.suites import DECODE, LARGE, SHORT, drawn_shapes

common = [*LARGE, *DECODE, *SHORT]
shapes = {"common": common, "drawn": sorted(set(drawn_shapes(seed=1, count=420)) - set(common))}[sys.argv[1]]
for shape in shapes:
    print(*shape)
