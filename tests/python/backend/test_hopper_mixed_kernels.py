"""Forces every compiled configuration that dequantises 4-bit and 8-bit weights in registers."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import ridgeline as rl
from harness.backends import sampled
from harness.operands import Operands, forcing
from harness.quantized import AWQ, INT4, INT8, MXFP4, ROWS, Scheme
from harness.quantized_cases import PER_ROW, PER_TENSOR, pair
from harness.tiles import assert_repeatable, kernels_of, run_all, tiles_of
from harness.trial import Gemm, Trial
from ridgeline._frameworks.ndarray import NUMPY_DTYPES

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]

TILES = list(dict.fromkeys(tiles_of("mixed")))
TALL = next(tile for tile in TILES if (tile.rows, tile.columns) == (64, 128))
TALLEST = next(tile for tile in TILES if tile.rows == 256)
# The schemes and x's dtype for each kernel of a tile. Every tile has the first three.
FORMS = [
    ((None, INT4), "bfloat16"),
    ((None, AWQ), "float16"),
    ((None, MXFP4), "bfloat16"),
    ((None, INT8), "bfloat16"),
    ((None, INT8), "float16"),
    ((PER_ROW, INT4), "bfloat16"),
    ((ROWS, MXFP4), "bfloat16"),
]
PREPARED = {"b_scales": "transposed"}  # As integers are. MXFP4's scales are read in place if they are dense.


@pytest.mark.parametrize(("schemes", "dtype"), FORMS, ids=str)
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_edges_and_the_persistent_loop(hopper, tile, schemes, dtype):
    if not run_all(hopper, pair(schemes, 1, tile.columns - 7, 32, dtype=dtype), tile):
        assert (schemes, dtype) not in FORMS[:3]
        return
    k = 1312 if tile.rows <= 32 else 672
    case = pair(
        schemes, tile.rows + 1, tile.columns + 24, k, dtype=dtype, residual=True, activation="add_relu"
    )
    assert any("split-k 2" in name for name in run_all(hopper, case, tile))
    assert run_all(hopper, replace(case, layouts=PREPARED), tile, num_sms=1)


@pytest.mark.parametrize("gate_layout", ["first", "interleaved"])
@pytest.mark.parametrize("x", [None, ROWS], ids=str)
def test_mxfp4_scales_in_place(hopper, x, gate_layout):
    case = pair((x, MXFP4), 40, 144, 1024, activation="swiglu", gate_layout=gate_layout, integers=False)
    assert run_all(hopper, case, TALL)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_gates(hopper, tile):
    for weight, n, gate_layout in [(AWQ, 144, "first"), (MXFP4, 136, "interleaved"), (AWQ, 75, "second")]:
        weight = replace(weight, scales="bfloat16") if weight.integer else weight
        settings = {"activation": "swiglu", "gate_layout": gate_layout, "integers": False}
        assert run_all(
            hopper, pair((None, weight), 40, n, 288, layouts=PREPARED, **settings), tile, num_sms=4
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"out_dtype": "float32", "residual": True},
        {"out_dtype": "float16", "term_dtype": "float16", "residual": True, "in_place": True},
        {"activation": "gelu", "integers": False},
        {"activation": "geglu", "residual": True, "integers": False},
        {"activation": "geglu", "integers": False, "layouts": {"out": "strided"}},
    ],
    ids=str,
)
def test_epilogues_of_a_tall_tile(hopper, settings):
    assert run_all(hopper, pair((None, INT4), 75, 136, 256, **settings), TALL)


@pytest.mark.parametrize(
    "schemes",
    [
        (None, Scheme("int4", (1, 64), "bfloat16", zeros=True)),
        (None, Scheme("int4", (1, 256), "bfloat16", zeros=True)),
        (None, Scheme("int4", (1, 384), "bfloat16")),
        (None, Scheme("int8", (1, -1), "bfloat16", zeros=True)),
        (None, Scheme("mxfp4", (1, 128), "uint8")),
        (None, Scheme("mxfp4", (1, 32), "int32")),
        (PER_TENSOR, Scheme("int4", (1, 256))),
        (ROWS, Scheme("int4", (1, -1), "float16")),
        (PER_ROW, Scheme("mxfp4", (1, 64), "uint8")),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_scales_of_any_type_and_strides(hopper, schemes, layout):
    trial = Trial(hopper, pair(schemes, 12, 144, 800, layouts={"b_scales": layout}))
    names = [name for name in trial.kernels() if name.startswith("mixed")]
    assert names
    for name in sampled(names, 2):
        trial.run(name)


@pytest.mark.parametrize("rows", range(72, 257, 8))
def test_plain_weights_at_every_fitted_height(hopper, rows):
    case = Gemm("linear", (2 * rows - 3, 136), (120, 136), "float16" if rows % 24 == 0 else "bfloat16")
    assert run_all(hopper, case, TALLEST, num_sms=2)


@pytest.mark.sanitize
def test_plain_weights_with_an_epilogue_and_multicast(hopper):
    case = Gemm("linear", (600, 200), (392, 200), addend=(600, 392), activation="gelu", integers=False)
    trial = Trial(hopper, case)
    with rl.options(num_sms=4):
        names = kernels_of(trial, TALLEST)
        assert any("multicast" in name for name in names)
        for name in names:
            trial.run(name)


def run_on_mixed_tiles(operands, x, weight, shape):
    """The float32 results of two tall tiles."""
    inputs, attributes = (x, weight, None, None, None), rl._ops.gemm.linear_attributes(None, "first", None)
    for tile in (TALL, TALLEST):
        with forcing(operands.kernels_of(tile, "linear", inputs, shape, "float32", attributes)[0]):
            yield operands.result_of(lambda out: rl.linear(x, weight, out=out), shape, "float32")


@pytest.mark.parametrize("in_fp8", [False, True])
def test_mxfp4_blocks_of_very_different_sizes_each_keep_their_value(hopper, in_fp8):
    operands, random = Operands(hopper), np.random.default_rng(0)
    codes = random.integers(0, 256, (70, 128), np.uint8)
    exponents = random.choice([3, 100, 115, 116, 127, 250], (70, 8)).astype(np.uint8)
    exponents[:8], exponents[-1, 2] = 127, 255
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(70, 256)
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles % 8] * np.where(nibbles < 8, 1, -1)
    expected = (values * 2.0 ** (exponents.astype(int) - 127).repeat(32, 1)).T
    expected[:, -1] = np.nan
    weight = rl.Quantized(operands.place(codes, "uint8"), operands.place(exponents, "uint8"), "mxfp4")
    x = operands.place(np.eye(256), "bfloat16")
    if in_fp8:
        ones = operands.place(np.ones((256, 1)), "float32")
        x = rl.Quantized(operands.place(np.eye(256) * 0x38, "uint8"), ones, "fp8_e4m3")
    for result in run_on_mixed_tiles(operands, x, weight, (256, 70)):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("format", "dtype"), list(product(("int4", "int8"), ("bfloat16", "float16"))))
def test_an_integer_weight_is_rounded_once_to_the_dtype_of_x(hopper, format, dtype):
    operands, random, type = Operands(hopper), np.random.default_rng(0), NUMPY_DTYPES[dtype]
    least, stored = (0, "uint8") if format == "int4" else (-128, "int8")
    codes, zeros = (random.integers(least, 16 if format == "int4" else 128, (40, k)) for k in (128, 2))
    scales = random.normal(size=(40, 2)).astype(type)
    data = codes[:, ::2] | codes[:, 1::2] << 4 if format == "int4" else codes
    weight = rl.Quantized(
        operands.place(data, stored),
        operands.place(scales, dtype),
        format,
        zeros=operands.place(zeros, stored),
    )
    expected = ((codes - zeros.repeat(64, 1)) * scales.astype(np.float32).repeat(64, 1)).astype(np.float32)
    for result in run_on_mixed_tiles(operands, operands.place(np.eye(128), dtype), weight, (128, 40)):
        np.testing.assert_array_equal(result, expected.astype(type).astype(float).T)


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_feature_once(hopper, tile):
    pairs = [(None, AWQ), *([(ROWS, MXFP4)] if tile == TALL else [])]
    features = [(1, ""), (0, "split-k 2"), *([(2, "multicast")] if tile.rows >= 128 else [])]
    for schemes, (num_sms, feature) in product(pairs, features):
        trial = Trial(hopper, pair(schemes, tile.rows + 5, 2 * tile.columns + 8, 544, residual=True))
        with rl.options(num_sms=num_sms):
            trial.run(next(name for name in kernels_of(trial, tile) if feature in name))


@pytest.mark.parametrize("schemes", [(None, AWQ), (None, MXFP4), (ROWS, MXFP4)], ids=str)
def test_batch_invariant_kernels_all_give_the_same_bits(hopper, schemes):
    trial = Trial(hopper, pair(schemes, 100, 272, 672, integers=False, out_dtype="float32"))
    with rl.options(batch_invariant=True, num_sms=3):
        names = [name for name in trial.kernels() if name != "fallback"]
        assert {name.split()[0] for name in names} == {"mixed"}
        assert len({trial.run(name).tobytes() for name in sampled(names, 4)}) == 1


@pytest.mark.parametrize(
    ("schemes", "m", "feature"),
    [((None, AWQ), 16, "2-way"), ((None, INT4), 600, "multicast"), ((ROWS, MXFP4), 100, "split-k 2")],
    ids=str,
)
def test_a_thousand_unsynchronised_repeats_give_the_same_bits(hopper, schemes, m, feature):
    assert_repeatable(hopper, pair(schemes, m, 2048, 2048, residual=True, integers=False), feature)
