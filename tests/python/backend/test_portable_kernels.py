"""Forces every compiled configuration of the portable GEMM, on sizes around its tile's edges."""

import itertools
from itertools import product

import pytest

import ridgeline as rl
from harness import experts, grouped
from harness.backends import sampled
from harness.quantized import AWQ, BLOCKS, INT8, MXFP4, NVFP4, ROWS, Scheme
from harness.quantized_cases import E5M2, PACKED, PER_ROW, PER_TENSOR, pair
from harness.tiles import assert_repeatable, run_all, tiles_of
from harness.trial import Trial, linear

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]

DENSE = tiles_of("portable")
UPCASTING = tiles_of("portable upcasting")
SCALED = tiles_of("portable scaled")
HALVES = ("bfloat16", "float16")
TILES_AND_FORMS = [
    *((tile, dtype, dtype) for tile, dtype in product(DENSE, HALVES)),
    *(
        (tile, x, weight)
        for tile in UPCASTING
        for x, weight in (("bfloat16", MXFP4), ("float16", NVFP4), (ROWS, BLOCKS), ("bfloat16", AWQ))
    ),
]


@pytest.mark.parametrize("dtype", [*HALVES, "float32"])
@pytest.mark.parametrize("tile", DENSE, ids=str)
def test_edges(portable, tile, dtype):
    rows, columns = tile.rows, tile.columns
    shapes = [(1, columns - 8, 8), (rows - 1, columns, 64), (rows + 1, columns + 5, 1349)]
    for shape, b in product(shapes, ("padded", "transposed")):
        case = linear(*shape, dtype, residual=True, layouts={"a": "padded", "b": b, "out": "padded"})
        names = run_all(portable, case, tile)
        assert names
    assert any("split-k 3" in name for name in names)


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", DENSE, ids=str)
def test_blocks_that_take_several_tiles_and_splits(portable, tile):
    case = linear(
        2 * tile.rows + 3, tile.columns + 8, 72, activation="add_relu", residual=True, in_place=True
    )
    assert run_all(portable, case, tile, num_sms=2)
    assert len(run_all(portable, linear(9, 50, 520, layouts={"b": "transposed"}), tile)) > 1


@pytest.mark.parametrize("tile", DENSE, ids=str)
def test_epilogues(portable, tile):
    m, n = tile.rows + 3, tile.columns + 20
    for activation, settings in [
        ("gelu", {"out_dtype": "float32"}),
        ("swiglu", {}),
        ("geglu", {"gate_layout": "interleaved", "layouts": {"out": "odd-pitch"}}),
        (rl.SwiGLU(limit=1.0), {"gate_layout": "second", "layouts": {"b": "transposed"}}),
    ]:
        assert run_all(
            portable,
            linear(m, n, 520, activation=activation, residual=True, integers=False, **settings),
            tile,
        )
    # A column-major result turns the bias into one along the rows.
    assert run_all(portable, linear(n, m, 520, layouts={"out": "transposed"}), tile)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("weight", [BLOCKS, MXFP4, NVFP4, AWQ, INT8], ids=str)
@pytest.mark.parametrize("tile", UPCASTING, ids=str)
def test_upcast_weights(portable, tile, weight, dtype):
    assert run_all(portable, pair((None, weight), 1, tile.columns - 7, 32, dtype=dtype), tile)
    case = pair((None, weight), tile.rows + 1, tile.columns + 9, 2272, dtype=dtype, residual=True)
    assert any("split-k 3" in name for name in run_all(portable, case, tile))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "schemes",
    [
        (ROWS, BLOCKS),
        (PACKED, PACKED),
        (PER_TENSOR, PER_ROW),
        (NVFP4, MXFP4),
        (Scheme(block=(3, 96), scales="float16"), Scheme(block=(24, 48), global_scale=True)),
    ],
    ids=str,
)
@pytest.mark.parametrize("tile", UPCASTING, ids=str)
def test_scales_and_gates(portable, tile, schemes):
    layouts = {"a_scales": "transposed", "b_scales": "strided"}
    case = pair(
        schemes, 19, 72, 1120, activation="swiglu", gate_layout="interleaved", integers=False, layouts=layouts
    )
    assert run_all(portable, case, tile, num_sms=2)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("schemes", [(ROWS, None), (None, E5M2)], ids=str)
@pytest.mark.parametrize("tile", SCALED, ids=str)
def test_operands_that_were_upcast_beforehand(portable, tile, schemes, dtype):
    assert run_all(portable, pair(schemes, tile.rows + 1, tile.columns + 9, 2272, dtype=dtype), tile)


@pytest.mark.parametrize(("tile", "x", "weight"), TILES_AND_FORMS, ids=str)
def test_groups(portable, tile, x, weight):
    offsets = tuple(itertools.accumulate((3, 1, 0, 0, 17, tile.rows, 0, 2 * tile.rows + 1)))
    out = "float16" if x == "float16" else "bfloat16"
    case = grouped.Case(
        offsets, offsets[-1] + 5, tile.columns + 24, 288, x, weight, out, (True, True), residual=True
    )
    with rl.options(num_sms=3):
        assert grouped.run(portable, case, True, tile=tile)


@pytest.mark.sanitize
@pytest.mark.parametrize(("tile", "x", "weights"), TILES_AND_FORMS, ids=str)
def test_gathered_rows(portable, tile, x, weights):
    case = experts.Case(
        40, 2, 3, 256, 128, x, weights, "float16" if x == "float16" else "bfloat16", extras=True
    )
    with rl.options(num_sms=2):
        assert experts.run(portable, case, tile=tile)


@pytest.mark.parametrize("schemes", [(None, None), (ROWS, BLOCKS), (None, MXFP4)], ids=str)
def test_batch_invariant_kernels_all_give_the_same_bits(portable, schemes):
    trial = Trial(portable, pair(schemes, 70, 136, 1056, out_dtype="float32", integers=False))
    with rl.options(batch_invariant=True):
        names = trial.kernels()[:-1]
        assert len(names) > 1
        assert len({trial.run(name).tobytes() for name in sampled(names, 4)}) == 1


@pytest.mark.parametrize(
    ("case", "feature"),
    [
        *((linear(2000, 4104, 520, residual=True, integers=False), str(tile)) for tile in DENSE),
        *((pair((ROWS, MXFP4), 100, 4096, 2048, integers=False), str(tile)) for tile in UPCASTING),
        (linear(16, 2048, 4096, integers=False), "split-k 4"),
    ],
    ids=str,
)
def test_a_thousand_unsynchronised_repeats_give_the_same_bits(portable, case, feature):
    assert_repeatable(portable, case, feature)
