"""Forces every compiled configuration that applies scales."""

import pytest

import ridgeline as rl
from harness.backends import sampled
from harness.quantized import BLOCKS, MXFP4, NVFP4, ROWS, Scheme
from harness.quantized_cases import E5M2, PACKED, PER_ROW, pair
from harness.tiles import assert_repeatable, kernels_of, run_all, tiles_of
from harness.trial import Trial

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]

TILES = tiles_of("scaled")
FP8 = (ROWS, BLOCKS)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_edges(hopper, tile):
    for schemes, shape, settings in [
        (FP8, (1, tile.columns - 8, 16), {}),
        (FP8, (tile.rows + 1, 3 * tile.columns + 8, 1424), {"residual": True}),
        (FP8, (17, 4 * tile.columns, 1024), {"out_dtype": "float16", "residual": True, "dtype": "float16"}),
        ((BLOCKS, ROWS), (tile.rows - 1, tile.columns + 8, 784), {"out_dtype": "float32"}),
        ((PACKED, PACKED), (tile.rows, 2 * tile.columns, 640), {}),
    ]:
        assert run_all(hopper, pair(schemes, *shape, **settings), tile)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_persistent_loop(hopper, tile):
    names = run_all(hopper, pair(FP8, 9 * tile.rows - 3, 2 * tile.columns - 8, 112), tile, num_sms=2)
    for schemes, k, num_sms in [(FP8, 2704, 5), (FP8, 1536, 2), ((PER_ROW, PER_ROW), 528, 4)]:
        case = pair(schemes, 3 * tile.rows + 20, 3 * tile.columns + 8, k, activation="relu", residual=True)
        names += run_all(hopper, case, tile, num_sms)
    for feature in ("resident-b", "banded", "multicast 2x1", "multicast 1x2", "multicast 2x2"):
        assert any(feature in name for name in names), feature


@pytest.mark.parametrize("tile", [tile for tile in TILES if tile.columns in (64, 128, 256)], ids=str)
def test_gates(hopper, tile):
    for n, k, gate_layout in [
        (256, 656, "first"),
        (384, 512, "second"),
        (200, 656, "second"),
        (200, 656, "interleaved"),
    ]:
        case = pair(FP8, 70, n, k, activation="swiglu", gate_layout=gate_layout, integers=False)
        assert run_all(hopper, case, tile, num_sms=8)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("schemes", [(None, BLOCKS), (None, NVFP4), (E5M2, ROWS)], ids=str)
def test_upcast_operands(hopper, schemes, dtype):
    case = pair(schemes, 140, 264, 720, dtype=dtype, residual=True)
    assert [name for tile in TILES for name in run_all(hopper, case, tile, num_sms=12)]


@pytest.mark.parametrize(
    ("schemes", "dtype", "family"),
    [
        (FP8, "bfloat16", "scaled"),
        ((None, MXFP4), "bfloat16", "mixed"),
        ((None, MXFP4), "float16", "swapped"),
        ((None, BLOCKS), "float32", "fallback"),
        ((None, Scheme(block=(5, 7))), "bfloat16", "fallback"),
    ],
    ids=str,
)
def test_which_family_runs(hopper, schemes, dtype, family):
    assert Trial(hopper, pair(schemes, 1100, 256, 256, dtype=dtype)).kernels()[0].startswith(family)


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", TILES[::2], ids=str)
def test_each_feature_once(hopper, tile):
    trial = Trial(hopper, pair(FP8, tile.rows + 5, 2 * tile.columns - 8, 1168, residual=True))
    for num_sms, feature in [(2, "multicast 2x1"), (0, "split-k 2")]:
        with rl.options(num_sms=num_sms):
            names = kernels_of(trial, tile)
            trial.run(next((name for name in names if feature in name), names[0]))


def test_batch_invariant_kernels_all_give_the_same_bits(hopper):
    # With blocks of 32 rows, some tiles hold one scale for a group of columns, and others one for each
    # column.
    trial = Trial(hopper, pair((ROWS, Scheme(block=(32, 128))), 300, 520, 1168, integers=False))
    with rl.options(batch_invariant=True):
        names = [name for name in trial.kernels() if name != "fallback"]
        assert len({trial.run(name).tobytes() for name in sampled(names, 4)}) == 1


@pytest.mark.parametrize(
    ("shape", "feature"),
    [((1500, 2056, 1168), "128x256 multicast 2x1"), ((16, 1024, 4096), "64x32 split-k 2")],
)
def test_a_thousand_unsynchronised_repeats_give_the_same_bits(hopper, shape, feature):
    assert_repeatable(hopper, pair(FP8, *shape, residual=True, integers=False), feature)
