"""Forces every compiled configuration, on sizes around its tile's edges."""

from itertools import product

import pytest

import ridgeline as rl
from harness.backends import sampled
from harness.tiles import assert_repeatable, kernels_of, run_all, tiles_of
from harness.trial import Trial, linear

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]

TILES = tiles_of("wgmma")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_edges(hopper, tile, dtype):
    rows, columns = tile.rows, tile.columns
    shapes = [
        (1, columns - 8, 8),
        (rows - 1, columns, 64),
        (rows, 4 * columns, 584),
        (rows + 1, columns + 8, 1352),
        (17, 4 * columns + 8, 520),
    ]
    for (m, n, k), residual in product(shapes, (False, True)):
        assert run_all(
            hopper, linear(m, n, k, dtype, residual=residual, layouts={"a": "padded", "out": "padded"}), tile
        )


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_persistent_loop(hopper, tile):
    rows, columns = tile.rows, tile.columns
    names = run_all(hopper, linear(9 * rows - 3, 2 * columns - 8, 72), tile, num_sms=2)
    for k, num_sms in [(64, 4), (200, 1), (1032, 5)]:
        case = linear(7 * rows + 20, 3 * columns + 8, k, activation="relu", residual=True, in_place=k == 200)
        names += run_all(hopper, case, tile, num_sms)
    for feature in ("resident-b", "banded", "multicast 2x1", "multicast 1x2", "multicast 2x2"):
        assert any(feature in name for name in names), feature


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_transposed_operands(hopper, tile):
    rows, columns = tile.rows, tile.columns
    for a, b, dtype in product(("padded", "transposed"), ("padded", "transposed"), ("bfloat16", "float16")):
        names = run_all(
            hopper, linear(rows + 21, 4 * columns - 3, 203, dtype, layouts={"a": a, "b": b}), tile, num_sms=8
        )
        assert bool(names) == (b == "padded" or columns % 64 == 0)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_epilogues(hopper, tile):
    rows, columns = tile.rows, tile.columns
    m, n = rows + 30, columns + 40
    for activation, out_dtype in [
        ("gelu", None),
        ("gelu_tanh", None),
        ("silu", "float32"),
        ("add_relu", None),
        ("add_relu", "float32"),
    ]:
        case = linear(m, n, 200, activation=activation, residual=True, out_dtype=out_dtype, integers=False)
        assert run_all(hopper, case, tile, num_sms=8)
    for gate, gate_layout, layouts in [
        ("swiglu", "first", {}),
        ("geglu", "interleaved", {"out": "odd-pitch"}),
        (rl.SwiGLU(limit=1.0), "second", {"b": "transposed"}),
    ]:
        case = linear(
            m,
            n,
            200,
            activation=gate,
            gate_layout=gate_layout,
            residual=True,
            integers=False,
            layouts=layouts,
        )
        assert bool(run_all(hopper, case, tile, num_sms=12)) == (
            columns % (128 if "b" in layouts else 64) == 0
        )
    # A column-major result turns the bias into one along the rows.
    assert run_all(hopper, linear(n, m, 72, layouts={"out": "transposed"}), tile)


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_feature_once(hopper, tile):
    rows, columns = tile.rows, tile.columns
    trial = Trial(hopper, linear(3 * rows - 5, 2 * columns - 8, 136, residual=True))
    for num_sms, features in [
        (2, ["multicast 2x1", "multicast 1x2", "resident-b"]),
        (0, ["split-k 3", "2x2"]),
    ]:
        with rl.options(num_sms=num_sms):
            names = kernels_of(trial, tile)
            assert names
            for feature in features:
                trial.run(next((name for name in names if feature in name), names[0]))


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["padded", "transposed", "odd-pitch"])
def test_tf32(hopper, layout):
    trial = Trial(hopper, linear(150, 270, 203, "float32", residual=True, layouts={"a": layout, "b": layout}))
    with rl.options(allow_tf32=True):
        names = trial.kernels()
        assert names[0].startswith("wgmma")
        for name in names:
            trial.run(name)


@pytest.mark.parametrize("layout", ["offset", "odd-pitch", "odd-transposed", "strided"])
def test_misaligned_operands_reach_the_tensor_cores(hopper, layout):
    assert (
        Trial(hopper, linear(255, 255, 255, layouts={"a": layout, "b": layout}))
        .kernels()[0]
        .startswith("wgmma")
    )


@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
def test_batch_invariant_kernels_all_give_the_same_bits(hopper, activation):
    trial = Trial(hopper, linear(300, 520, 1032, activation=activation, residual=True, integers=False))
    with rl.options(batch_invariant=True):
        names = [name for name in trial.kernels() if name != "fallback"]
        assert len({trial.run(name).tobytes() for name in sampled(names, 4)}) == 1
    assert not any("split-k" in name for name in names)


@pytest.mark.parametrize(
    ("shape", "feature"),
    [
        ((2000, 4104, 520), "128x256 multicast 2x1"),
        ((2000, 4104, 520), "ping-pong multicast 1x2"),
        ((30000, 320, 128), "resident-b"),
        ((16, 2048, 4096), "split-k 4"),
        ((200, 1024, 4096), "multicast 1x2 split-k 2"),
        ((300, 520, 264), "fallback"),
    ],
)
@pytest.mark.parametrize("layout", ["dense", "offset"])
def test_a_thousand_unsynchronised_repeats_give_the_same_bits(hopper, shape, feature, layout):
    assert_repeatable(hopper, linear(*shape, residual=True, integers=False, layouts={"a": layout}), feature)
