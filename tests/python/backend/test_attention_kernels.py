"""Forces every compiled tile of attention."""

from dataclasses import replace
from typing import NamedTuple

import pytest

import ridgeline as rl
from harness.attention import Case, Trial, dense
from harness.backends import emulated
from ridgeline import _native
from ridgeline._ops.options import forced_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]


KINDS = ("flash", "fp8 flash", "wide flash", "fp8 cache")


class Tile(NamedTuple):
    path: str
    kind: int
    size: int
    value_size: int
    rows: int
    keys: int
    takes_mask: bool
    needs_mask: bool
    reduction_buffer_parts: int

    def __str__(self):
        family = self.path if self.path == "portable" else KINDS[self.kind]
        return f"{family} {self.size}/{self.value_size} {self.rows}x{self.keys}{' masked' * self.needs_mask}"


TILES = [Tile("hopper", *row) for row in _native.attention_tiles()]
TILES += [Tile("portable", *row) for row in _native.portable_attention_tiles()]
FP8_CACHE_TILES = [Tile("any", *row) for row in _native.fp8_cache_tiles()]


def each_tile(keep=lambda _: True):
    return pytest.mark.parametrize("tile", list(filter(keep, TILES)), ids=str)


def run(backend, tile, case, variants=("",), num_sms=2, spare_columns=0):
    sizes = {"size": tile.size - spare_columns, "value_size": tile.value_size - spare_columns}
    if KINDS[tile.kind] == "fp8 flash":
        if "paged" in case.form:
            pytest.skip("a paged cache has kernels of its own")
        sizes = {"size": tile.size - 2 * spare_columns, "value_size": sizes["value_size"]}
        case = replace(case, fp8={"q": "row", "k": "head", **case.fp8})
    if tile.needs_mask and not case.mask:
        if case.form != "dense":
            pytest.skip("only dense attention takes a mask")
        case = replace(case, mask="bool")
    trial = Trial(backend, replace(case, **sizes))
    with rl.options(num_sms=num_sms):
        for variant in variants:
            trial.run(f"{tile} {variant}".strip())


@each_tile()
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_edges_and_the_persistent_loop(tensor_cores, tile, dtype):
    rows, block = tile.rows, tile.keys
    for queries, keys in ((1, 1), (64, block - 1), (65, block), (rows - 1, block + 1)):
        run(tensor_cores, tile, dense(queries, keys, dtype=dtype, heads=3))
    run(tensor_cores, tile, dense(3 * rows + 1, 6 * block + 9, dtype=dtype, heads=1))


@each_tile()
@pytest.mark.sanitize
def test_causal_pairs_windows_and_splits(tensor_cores, tile):
    run(tensor_cores, tile, dense(600, 600, batch=1, heads=1, is_causal=True), ("", "split 3"))
    case = dense(100, 500, batch=1, heads=3, kv_heads=1, window=(30, 200), softcap=5.0, sinks=True)
    run(tensor_cores, tile, case, spare_columns=8)


@each_tile(lambda tile: tile.path == "hopper" and not tile.needs_mask and not tile.reduction_buffer_parts)
@pytest.mark.sanitize
def test_a_last_wave_that_alone_is_split(tensor_cores, tile):
    splits = ("last wave split 2", "last wave split 3")
    run(tensor_cores, tile, dense(3 * tile.rows + 5, 3 * tile.keys + 9, batch=2, heads=1), splits, num_sms=5)
    case = dense(tile.rows + 1, 3 * tile.keys, batch=1, heads=4, kv_heads=2, window=(90, 200), sinks=True)
    run(tensor_cores, tile, case, splits[:1], num_sms=4)


@each_tile()
@pytest.mark.sanitize
@pytest.mark.parametrize("form", ["varlen", "paged varlen"])
def test_ragged_sequences(tensor_cores, tile, form):
    case = Case((1, 70, 0, 3), (4 * tile.keys + 1, 70, 9, 0), form=form, kv_heads=1, is_causal=True)
    run(tensor_cores, tile, case, ("", "split 2"))


@each_tile()
def test_pages_under_a_window(tensor_cores, tile):
    case = Case((2, 2), (3 * tile.keys + 50, 23), form="paged", window=(2 * tile.keys + 20, 0), page_size=8)
    for spare_columns in (0, 8):
        run(tensor_cores, tile, case, spare_columns=spare_columns)


@each_tile(lambda tile: tile.path == "hopper" and tile.rows == 128)
def test_low_tiles(tensor_cores, tile):
    run(tensor_cores, tile, dense(200, 250, batch=1, is_causal=True), ("low",), num_sms=0)


@each_tile(lambda tile: tile.reduction_buffer_parts)
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("heads", "queries", "splits"), [(1, 1, 8), (3, 1, 3), (5, 3, 6), (8, 4, 2), (16, 2, 8)]
)
def test_splits_in_a_cluster(tensor_cores, tile, heads, queries, splits):
    case = Case(
        (queries,) * 3, (8 * tile.keys + 1, 70, 0), form="paged", heads=heads, kv_heads=1, is_causal=True
    )
    case = replace(case, sinks=heads == 5, dtype="float16" if splits == 3 else "bfloat16")
    for form in ("paged", "paged varlen") if heads < 5 else ("paged",):
        run(tensor_cores, tile, replace(case, form=form), (f"split {splits} clustered",), num_sms=0)


@each_tile(lambda tile: tile.takes_mask)
@pytest.mark.sanitize
@pytest.mark.parametrize("mask", ["bool", "bfloat16", "float32"])
def test_masks(tensor_cores, tile, mask):
    for keys in (2 * tile.keys + 2, 2 * tile.keys + 1):
        run(tensor_cores, tile, dense(130, keys, batch=1, mask=mask), ("", "split 2"))


@each_tile(lambda tile: tile.takes_mask and tile.path == "hopper")
@pytest.mark.sanitize
@pytest.mark.parametrize("pattern", ["padded left", "sinks and window", "blocks", "clear and mixed"])
def test_masks_that_skip_blocks(tensor_cores, tile, pattern):
    case = dense(140, 700, batch=1, heads=1, mask="bfloat16", pattern=pattern, hides_with_least=True)
    run(tensor_cores, tile, case, ("", "split 3"), num_sms=1)


@each_tile(lambda tile: KINDS[tile.kind] == "wide flash")
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("heads", "queries", "page_size"), [(16, 1, 64), (128, 1, 16), (40, 3, 1), (8, 2, 256)]
)
def test_values_that_are_a_view_of_the_keys(tensor_cores, tile, heads, queries, page_size):
    case = Case(
        (queries,) * 3, (330, 0, 64), form="paged", heads=heads, kv_heads=1, is_causal=True, latent=True
    )
    run(tensor_cores, tile, replace(case, page_size=page_size), ("", "split 2"))
    run(tensor_cores, tile, dense(70, 150, batch=1, heads=1, latent=True, dtype="float16"))


@pytest.mark.sanitize
@pytest.mark.parametrize("any_tile", FP8_CACHE_TILES, ids=str)
@pytest.mark.parametrize("page_size", [1, 16, 64])
def test_fp8_caches(tensor_cores, any_tile, page_size):
    fp8 = {"k": "head", "v": "one" if page_size == 1 else "head"}
    case = Case((1, 1, 1), (300, 0, 17), form="paged", heads=8, kv_heads=2, fp8=fp8, page_size=page_size)
    run(tensor_cores, any_tile, case, ("", "split 3"))
    case = replace(case, queries=(9, 40, 0), form="paged varlen", is_causal=True, dtype="float16", sinks=True)
    run(
        tensor_cores,
        any_tile,
        replace(case, window=(100, 0), softcap=4.0),
        ("", "split 2"),
        num_sms=0,
        spare_columns=16,
    )


@each_tile(lambda tile: tile.path == "hopper" and tile.size == 128 and tile.kind == 0)
@pytest.mark.parametrize("num_sms", [4, 5, 7])
def test_the_tail_of_causal_pairs(tensor_cores, tile, num_sms):
    case = dense(4 * tile.rows + 5, 4 * tile.rows + 5, batch=1, heads=3, is_causal=True)
    run(tensor_cores, tile, case, num_sms=num_sms)


@pytest.mark.sanitize
@pytest.mark.parametrize("form", ["varlen", "paged varlen"])
def test_the_fallback(tensor_cores, form):
    Trial(tensor_cores, Case((1, 40), (200, 33), 40, form, 300, is_causal=True)).run("fallback")


@each_tile()
def test_calls_repeat_their_bits(tensor_cores, tile):
    if emulated():
        pytest.skip("the emulator repeats itself")
    torch = tensor_cores.torch
    q, k = torch.randn(2, 3, 16, 1100, tile.size, device="cuda", dtype=torch.bfloat16)
    v = torch.randn(3, 16, 1100, tile.value_size, device="cuda", dtype=torch.bfloat16)
    quantize_input = "fp8_e4m3" if KINDS[tile.kind] == "fp8 flash" else None
    mask = torch.rand(1100, 1100, device="cuda") < 0.9 if tile.needs_mask else None
    with forced_kernel(str(tile)):
        first, *others = (
            rl.attention(q, k, v, mask, is_causal=True, quantize_input=quantize_input) for _ in range(100)
        )
    assert all(torch.equal(first, other) for other in others)
