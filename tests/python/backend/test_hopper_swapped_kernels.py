"""Forces every compiled configuration that upcasts or transposes weights in registers."""

from itertools import product

import pytest

import ridgeline as rl
from harness.backends import sampled
from harness.quantized import BLOCKS, MXFP4, NVFP4, ROWS, Scheme
from harness.quantized_cases import PACKED, PER_ROW, PER_TENSOR, pair
from harness.tiles import assert_repeatable, kernels_of, run_all, tiles_of
from harness.trial import Trial

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]

TILES = list(dict.fromkeys(tiles_of("swapped")))
TRANSPOSING_TILES = [tile for tile in TILES if tile.columns >= 128 and tile.rows >= 16]
TRANSPOSED = {"b": "transposed"}
# The schemes and x's dtype for each kernel of a tile, apart from the kernel that transposes.
FORMS = [
    *(((None, b), dtype) for b, dtype in product((MXFP4, NVFP4, BLOCKS), ("bfloat16", "float16"))),
    ((ROWS, MXFP4), "bfloat16"),
    ((ROWS, NVFP4), "bfloat16"),
]


@pytest.mark.parametrize(("schemes", "dtype"), FORMS, ids=str)
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_edges_and_the_persistent_loop(hopper, tile, schemes, dtype):
    if not run_all(hopper, pair(schemes, 1, tile.columns - 7, 32, dtype=dtype), tile):
        assert tile.rows > 16, "only wide tiles lack the registers for a form"
        return
    case = pair(
        schemes, tile.rows + 1, 2 * tile.columns + 9, 2272, dtype=dtype, residual=True, activation="add_relu"
    )
    assert any("split-k 3" in name for name in run_all(hopper, case, tile))
    assert run_all(hopper, case, tile, num_sms=1)


@pytest.mark.parametrize("tile", TRANSPOSING_TILES, ids=str)
def test_transposed_weights(hopper, tile):
    for schemes, shape, num_sms in [
        ((ROWS, BLOCKS), (1, 16, 16), 0),
        ((ROWS, BLOCKS), (tile.rows + 1, 2 * tile.columns + 9, 1168), 0),
        ((BLOCKS, ROWS), (3 * tile.rows - 1, 3 * tile.columns - 16, 2704), 2),
    ]:
        assert run_all(hopper, pair(schemes, *shape, residual=True, layouts=TRANSPOSED), tile, num_sms)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_gates(hopper, tile):
    for schemes, gate_layout in [
        ((None, NVFP4), "first"),
        ((ROWS, MXFP4), "interleaved"),
        ((None, ROWS), "second"),
    ]:
        case = pair(schemes, 20, 203, 800, activation="swiglu", gate_layout=gate_layout, integers=False)
        assert run_all(hopper, case, tile, num_sms=8) or tile.rows > 16
    case = pair((None, BLOCKS), 20, 200, 800, activation="geglu", integers=False)
    assert run_all(hopper, case, tile, num_sms=8) or tile.rows > 16


WORD_SCALES = [
    (ROWS, Scheme("mxfp4", (1, 32), "int32")),
    (PER_TENSOR, Scheme("mxfp4", (1, 32))),
    (BLOCKS, Scheme("mxfp4", (1, 256))),
    (None, Scheme("mxfp4", (1, -1))),
    (None, PER_ROW),
    (None, PER_TENSOR),
    (None, PACKED),
]
SMALL_SCALES = [
    (None, MXFP4),
    (None, NVFP4),
    (ROWS, Scheme("mxfp4", (1, 64), "uint8")),
    (PER_ROW, Scheme("mxfp4", (1, 128), "bfloat16", global_scale=True)),
    (None, Scheme(scales="uint8")),
    (None, Scheme(block=(24, 384), scales="bfloat16")),
]


@pytest.mark.parametrize(
    ("schemes", "layout"),
    [
        *product(WORD_SCALES, ("dense", "transposed", "strided")),
        *product(SMALL_SCALES, ("dense", "padded", "offset", "odd-pitch")),
    ],
    ids=str,
)
def test_scales_of_any_type_and_strides(hopper, schemes, layout):
    layouts = {"a_scales": layout, "b_scales": layout}
    assert run_all(hopper, pair(schemes, 12, 140, 1440, layouts=layouts), TILES[0], num_sms=6)
    case = pair(
        schemes, 12, 144, 1440, activation="geglu", gate_layout="interleaved", integers=False, layouts=layouts
    )
    Trial(hopper, case).run()


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_feature_once(hopper, tile):
    cases = []
    if (tile.rows, tile.columns) != (64, 256):  # That tile has only the transposing kernel.
        cases.append(pair((ROWS, MXFP4), tile.rows + 5, 2 * tile.columns - 8, 1312, residual=True))
    if tile in TRANSPOSING_TILES:
        cases.append(pair((ROWS, BLOCKS), 3, tile.columns + 16, 656, layouts=TRANSPOSED))
    for case, (num_sms, feature) in product(cases, [(1, ""), (0, "split-k 2")]):
        trial = Trial(hopper, case)
        with rl.options(num_sms=num_sms):
            trial.run(next(name for name in kernels_of(trial, tile) if feature in name))


@pytest.mark.parametrize(
    ("schemes", "layouts", "families"),
    [
        ((ROWS, NVFP4), {}, ["swapped"]),
        ((None, BLOCKS), {}, ["swapped"]),
        ((ROWS, BLOCKS), TRANSPOSED, ["scaled", "swapped"]),
    ],
    ids=str,
)
def test_batch_invariant_kernels_all_give_the_same_bits(hopper, schemes, layouts, families):
    trial = Trial(hopper, pair(schemes, 100, 528, 1312, integers=False, out_dtype="float32", layouts=layouts))
    with rl.options(batch_invariant=True, num_sms=3):
        names = [name for name in trial.kernels() if name != "fallback"]
        assert sorted({name.split()[0] for name in names}) == families
        assert len({trial.run(name).tobytes() for name in sampled(names, 4)}) == 1


@pytest.mark.parametrize(("n", "feature"), [(1024, "split-k 2"), (20000, "2-way")])
def test_a_thousand_unsynchronised_repeats_give_the_same_bits(hopper, n, feature):
    assert_repeatable(hopper, pair((ROWS, MXFP4), 16, n, 2048, residual=True, integers=False), feature)
