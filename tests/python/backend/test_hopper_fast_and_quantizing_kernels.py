"""Forces the scaled tiles that leave the sum to the tensor cores, and those that write FP8."""

import numpy as np
import pytest

import ridgeline as rl
from harness.placement import Placed
from harness.quantized import BLOCKS, ROWS, PlacedQuantized, quantized_parts, sample
from harness.quantized_cases import PER_ROW, pair
from harness.tiles import assert_repeatable, run_all, tiles_of
from harness.trial import Trial
from ridgeline._ops.options import forced_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]

BY_ROWS = (PER_ROW, PER_ROW)


@pytest.mark.parametrize("tile", tiles_of("fast-accum"), ids=str)
def test_fast_accumulation(hopper, tile):
    gate = "swiglu" if tile.columns % 64 == 0 else "silu"  # Only such tiles have a gate.
    for shape, num_sms, settings in [
        ((1, tile.columns - 8, 16), 0, {}),
        ((9 * tile.rows - 3, 2 * tile.columns, 144), 2, {}),
        ((3 * tile.rows + 20, 3 * tile.columns + 8, 400), 4, {"activation": "relu", "residual": True}),
        ((300, 200, 272), 2, {"activation": gate, "out_dtype": "float16", "integers": False}),
    ]:
        assert run_all(hopper, pair(BY_ROWS, *shape, fast_accum=True, **settings), tile, num_sms)


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", tiles_of("fast-accum"), ids=str)
def test_fast_accumulation_once(hopper, tile):
    with rl.options(num_sms=2):
        Trial(hopper, pair(BY_ROWS, 700, 264, 272, fast_accum=True, residual=True)).run(
            f"{tile} multicast 2x1"
        )


@pytest.mark.parametrize(
    ("schemes", "allowed", "invariant"),
    [(BY_ROWS, False, False), ((ROWS, BLOCKS), True, False), (BY_ROWS, True, True)],
    ids=str,
)
def test_sums_are_promoted_unless_all_allows_otherwise(hopper, schemes, allowed, invariant):
    with rl.options(batch_invariant=invariant):
        names = Trial(hopper, pair(schemes, 300, 256, 256, fast_accum=allowed)).kernels()
    assert not any("fast-accum" in name for name in names)


def test_a_thousand_unsynchronised_repeats_give_the_same_bits(hopper):
    case = pair(BY_ROWS, 3000, 2056, 272, residual=True, fast_accum=True)
    assert_repeatable(hopper, case, "fast-accum 128x128 ping-pong")


@pytest.mark.sanitize
@pytest.mark.parametrize("suffix", ["", " multicast 2x1"])
@pytest.mark.parametrize(
    ("kernel", "schemes", "activation"),
    [
        ("scaled 128x256", (ROWS, BLOCKS), "swiglu"),
        ("scaled 128x256", BY_ROWS, None),
        ("fast-accum 128x128 ping-pong", BY_ROWS, "gelu_tanh"),
    ],
    ids=str,
)
def test_quantising_in_the_epilogue_changes_no_bit(hopper, kernel, schemes, activation, suffix):
    random, (m, n, k) = np.random.default_rng(0), (333, 384, 272)
    rows = 2 * n if activation == "swiglu" else n
    x, weight = (
        PlacedQuantized(hopper, scheme, sample(random, shape, scheme, False)[0]).array
        for shape, scheme in zip([(m, k), (rows, k)], schemes, strict=True)
    )
    bias = Placed(hopper, (rows,), "bfloat16", values=random.normal(size=rows)).array
    settings = {"activation": activation, "fast_accum": True}
    plain = Placed(hopper, (m, n), "float32")
    with rl.options(num_sms=2), forced_kernel(kernel):
        rl.linear(x, weight, bias, out=plain.array, **settings)
    expected = quantized_parts(plain.values_after_writing(plain.download()), ROWS)
    out = PlacedQuantized(hopper, ROWS, expected, "padded", "transposed", written=True)
    with rl.options(num_sms=2), forced_kernel(f"quantizing {kernel}{suffix}"):
        rl.linear(x, weight, bias, out=out.array, out_format="fp8_e4m3", **settings)
    for placed, part in zip(out.parts, expected, strict=True):
        assert np.array_equal(placed.values_after_writing(placed.download()), part)
