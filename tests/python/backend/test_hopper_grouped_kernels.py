"""Forces every compiled configuration of the grouped tiles."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import ridgeline as rl
from harness import experts, grouped
from harness.quantized import AWQ, BLOCKS, INT4, INT8, MXFP4, NVFP4, ROWS, Scheme
from harness.quantized_cases import PACKED, PER_ROW, PER_TENSOR
from harness.tiles import tiles_of

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]

# The storage of x and the weight, for each kernel of a family's tiles. Every tile supports the first form.
FORMS = {
    "grouped wgmma": [("bfloat16", "bfloat16"), ("float16", "float16")],
    "grouped scaled": [(ROWS, BLOCKS), (PER_TENSOR, PER_ROW), (PACKED, PACKED), (BLOCKS, ROWS)],
    "grouped swapped": [("bfloat16", MXFP4), ("float16", BLOCKS), ("bfloat16", NVFP4), (ROWS, MXFP4)],
    "grouped mixed": [("bfloat16", AWQ), ("float16", INT4), ("bfloat16", MXFP4)],
}
TILES = [tile for family in FORMS for tile in tiles_of(family)]
SPLITTING_TILES = [
    tile
    for tile in TILES
    if tile.family.endswith(("wgmma", "scaled")) and tile.rows * tile.columns <= 128 * 128
]
# Two large scaled tiles lack the registers to hold a separate scale for each column.
TILES_AND_FORMS = [
    (tile, x, weight)
    for tile in TILES
    for x, weight in FORMS[tile.family]
    if weight is BLOCKS or tile.family != "grouped scaled" or 192 not in (tile.rows, tile.columns)
]
# Only some mixed tiles have these kernels.
TILES_AND_FORMS += [
    (tile, x, weight)
    for tile in tiles_of("grouped mixed")
    for x, weight, rows in [
        ("bfloat16", INT8, (16, 128)),
        (PER_ROW, INT4, (64, 128)),
        (ROWS, MXFP4, (64, 128)),
    ]
    if tile.rows in rows
]


def around_edges(tile, x, weight, **changes):
    """Makes groups that are empty, end inside a warp's rows or a tile, or fill them, between two gaps."""
    sizes = (3, 1, 0, 0, 16, 17, tile.rows - 1, tile.rows, 0, tile.rows + 1, 5 * tile.rows + 40)
    offsets = tuple(itertools.accumulate(sizes))
    out = "float16" if x == "float16" else "bfloat16"
    case = grouped.Case(offsets, offsets[-1] + 5, 2 * tile.columns + 24, 672, x, weight, out)
    return replace(case, **changes)


@pytest.mark.parametrize(("tile", "x", "weight"), TILES_AND_FORMS, ids=str)
def test_edges_and_the_persistent_loop(hopper, tile, x, weight):
    with rl.options(num_sms=2):
        assert grouped.run(hopper, around_edges(tile, x, weight), True, tile=tile)


@pytest.mark.parametrize(
    "changes",
    [
        {"bias": (True, True), "activation": "relu", "residual": True},
        {"bias": (True, False), "n": 256, "k": 128},
        {"k": 1024},
        {"k": 512, "activation": "swiglu", "gate_layout": "interleaved"},
        {"out": "float32", "residual": True},
        {"n": 77, "bias": (False, True)},
        {"out": "float32"},
        {"out": "float32", "activation": "swiglu", "n": 256},
        {"activation": "swiglu", "bias": (True, True), "n": 256},
        {"activation": rl.SwiGLU(), "gate_layout": "interleaved", "residual": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_epilogues(hopper, tile, changes):
    case = around_edges(tile, *FORMS[tile.family][0], **{"k": 288} | changes)
    gated = case.activation not in (None, "relu")
    with rl.options(num_sms=6):
        assert grouped.run(hopper, case, not gated, tile=tile) or (gated and tile.columns == 192)


@pytest.mark.parametrize("changes", [{}, {"residual": True, "bias": (True, True)}], ids=str)
@pytest.mark.parametrize("tile", SPLITTING_TILES, ids=str)
def test_split_k(hopper, tile, changes):
    case = grouped.Case(
        (2, 19, tile.rows + 40), tile.rows + 45, tile.columns + 8, 1168, *FORMS[tile.family][0]
    )
    assert any("split-k 3" in name for name in grouped.run(hopper, replace(case, **changes), True, tile=tile))


@pytest.mark.parametrize("tile", tiles_of("grouped wgmma"), ids=str)
def test_transposed_operands(hopper, tile):
    with rl.options(num_sms=4):
        assert grouped.run(
            hopper, around_edges(tile, "bfloat16", "bfloat16", layout="transposed"), True, tile=tile
        )


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_many_groups_on_the_whole_chip(hopper, tile):
    offsets = tuple(group**3 // 4000 for group in range(101))
    case = grouped.Case(
        offsets, offsets[-1], tile.columns + 8, 128, *FORMS[tile.family][0], bias=(True, True)
    )
    assert grouped.run(hopper, case, True, tile=tile)


def layer(tile, x, weights, **changes):
    return experts.Case(
        tokens=2 * tile.rows + 3,
        top_k=2,
        experts=3,
        width=672,
        hidden=256,
        x=x,
        weights=weights,
        out="float16" if x == "float16" else "bfloat16",
        ids=(-1, 0, 0, 0, 0, 2),
        quantize_input="fp8_e4m3" if isinstance(x, Scheme) else None,
        **changes,
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(("tile", "x", "weights"), TILES_AND_FORMS, ids=str)
def test_gathered_rows(hopper, tile, x, weights):
    with rl.options(num_sms=2):
        assert experts.run(hopper, layer(tile, x, weights, activation="gelu", extras=True), tile=tile)


@pytest.mark.parametrize(
    ("x", "weights", "width"),
    [
        ("bfloat16", "bfloat16", 1096),
        pytest.param(ROWS, BLOCKS, 288, marks=pytest.mark.sanitize),
        (PER_TENSOR, PER_ROW, 2080),
    ],
    ids=str,
)
def test_many_rows_are_copied_into_order(hopper, x, weights, width):
    tile = tiles_of("grouped wgmma" if x == "bfloat16" else "grouped scaled")[-2]
    case = replace(layer(tile, x, weights, activation="swiglu"), tokens=150, width=width, hidden=512)
    assert experts.run(hopper, case, tile=tile)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param(
            {"activation": rl.SwiGLU(), "gate_layout": "interleaved", "extras": True},
            marks=pytest.mark.sanitize,
        ),
        {"activation": "geglu", "gate_layout": "second"},
    ],
    ids=str,
)
@pytest.mark.parametrize("suffix", ["", " multicast 2x1"])
@pytest.mark.parametrize("tile", tiles_of("quantizing grouped scaled"), ids=str)
def test_quantising_in_the_epilogue_changes_no_bit(hopper, tile, suffix, changes):
    case = layer(tile, ROWS, BLOCKS, **changes)
    with rl.options(num_sms=2):
        (fused,) = experts.run(hopper, case, f"{tile}{suffix} banded").values()
        (apart,) = experts.run(hopper, case, "grouped scaled 128x128 banded").values()
    assert np.array_equal(fused, apart)
