"""Every compiled tile of attention, forced."""

from dataclasses import replace

import pytest

import ridgeline as rl
from harness.attention import Case, Trial, dense
from harness.backends import emulated
from ridgeline import _native
from ridgeline._options import forced_kernel

pytestmark = pytest.mark.gpu

TILES = _native.attention_tiles()
each_tile = pytest.mark.parametrize("tile", TILES, ids=str)


def run(backend, tile, case, splits=(1,), num_sms=2):
    size, value_size, keys, _ = tile
    trial = Trial(backend, replace(case, size=size, value_size=value_size))
    with rl.options(num_sms=num_sms):
        for count in splits:
            trial.run(f"flash {size}/{value_size} by {keys}{f' split {count}' if count > 1 else ''}")


@each_tile
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_edges_and_the_persistent_loop(hopper, tile, dtype):
    block = tile[2]
    for queries, keys in ((1, 1), (64, block - 1), (65, block), (127, block + 1), (385, 6 * block + 9)):
        run(hopper, tile, dense(queries, keys, dtype=dtype, heads=1 if queries > 200 else 3))


@each_tile
@pytest.mark.sanitize
def test_causal_pairs_windows_and_splits(hopper, tile):
    run(hopper, tile, dense(600, 600, batch=1, heads=1, is_causal=True), splits=(1, 3))
    case = dense(100, 500, batch=1, heads=3, kv_heads=1, window=(30, 200), softcap=5.0, sinks=True)
    run(hopper, tile, case)


@each_tile
@pytest.mark.sanitize
@pytest.mark.parametrize("form", ["varlen", "paged varlen"])
def test_ragged_sequences(hopper, tile, form):
    case = Case((1, 70, 0, 3), (4 * tile[2] + 1, 70, 9, 0), form=form, kv_heads=1, is_causal=True)
    run(hopper, tile, case, splits=(1, 2))


@pytest.mark.sanitize
@pytest.mark.parametrize("mask", ["bool", "bfloat16", "float32"])
@pytest.mark.parametrize("tile", [tile for tile in TILES if tile[3]], ids=str)
def test_masks(hopper, tile, mask):
    for keys in (2 * tile[2] + 2, 2 * tile[2] + 1):
        run(hopper, tile, dense(130, keys, batch=1, mask=mask), splits=(1, 2))


@pytest.mark.sanitize
@pytest.mark.parametrize("form", ["varlen", "paged varlen"])
def test_the_fallback(hopper, form):
    Trial(hopper, Case((1, 40), (200, 33), 40, form, 300, is_causal=True)).run("fallback")


@each_tile
def test_calls_repeat_their_bits(hopper, tile):
    if emulated():
        pytest.skip("the emulator repeats itself")
    size, value_size, keys, _ = tile
    torch = hopper.torch
    q, k = torch.randn(2, 3, 16, 1100, size, device="cuda", dtype=torch.bfloat16)
    v = torch.randn(3, 16, 1100, value_size, device="cuda", dtype=torch.bfloat16)
    with forced_kernel(f"flash {size}/{value_size} by {keys}"):
        first, *others = (rl.attention(q, k, v, is_causal=True) for _ in range(100))
    assert all(torch.equal(first, other) for other in others)
