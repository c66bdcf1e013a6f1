"""Forces convolution onto every dense tile."""

from dataclasses import replace

import numpy as np
import pytest

import ridgeline as rl
from harness.backends import emulated
from harness.conv import Case, Trial
from harness.tiles import tiles_of
from ridgeline._ops.options import forced_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]

TILES = tiles_of("wgmma") + tiles_of("portable")


def implicit_kernels(trial, tile):
    names = (name.split(maxsplit=1) for name in trial.kernels())
    return [" ".join(name) for name in names if name[0] == "implicit" and tile.runs(name[1])]


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_configuration(tensor_cores, tile):
    # Tiles span the ends of image rows and of images, and the last tile has only a few rows.
    case = Case(128, 2 * tile.columns + 8, (2 * tile.rows // 21 + 1, 7), 3, residual="whole")
    trial = Trial(tensor_cores, case)
    names = implicit_kernels(trial, tile)
    assert names
    for name in names[:: 8 if emulated() else 1]:
        trial.run(name)


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", TILES[:-4:4] + TILES[-4:], ids=str)
def test_the_persistent_loop_over_groups_and_images(tensor_cores, tile):
    case = Case(
        128, 80, (25, 21), stride=(2, 1), dilation=(1, 2), groups=2, bias="per image", dtype="bfloat16"
    )
    trial = Trial(tensor_cores, case)
    with rl.options(num_sms=2):
        trial.run(implicit_kernels(trial, tile)[0])


@pytest.mark.parametrize("case", [Case(), Case(20, 24, layout="dense"), Case(3, 8)], ids=str)
def test_tf32(tensor_cores, case):
    trial = Trial(tensor_cores, replace(case, dtype="float32"), tf32=True)
    assert trial.kernels() == ["fallback"]
    with rl.options(allow_tf32=True):
        assert set(trial.run_each_route()) == {"implicit", "unfolded", "fallback"}


@pytest.mark.parametrize(
    ("case", "route"),
    [
        (Case(320, 320), "implicit"),
        (Case(4, 320), "few-channels"),
        (Case(8, 320), "unfolded"),
        (Case(groups=64), "depthwise"),
    ],
    ids=str,
)
def test_the_planned_route(tensor_cores, case, route):
    assert Trial(tensor_cores, case).kernels()[0].split()[0] == route


def test_heavy_weights_are_split_along_k(tensor_cores):
    trial = Trial(tensor_cores, Case(1280, 640, (8, 8)))
    assert "split" in trial.kernels()[0]
    if not emulated():
        trial.run()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "case",
    [
        Case(3, 72, (70, 37), taps=(7, 7), stride=(2, 2), padding=(3, 3), activation="relu"),
        Case(4, 136, (17, 33), dtype="bfloat16", bias="per image", residual="out"),
        Case(1, 5, (20, 18), taps=(2, 5), dilation=(3, 1), layout="dense", residual="whole"),
    ],
    ids=str,
)
def test_few_channels(tensor_cores, case):
    trial = Trial(tensor_cores, case)
    first = trial.run("few-channels")
    with rl.options(num_sms=2):
        assert np.array_equal(trial.run("few-channels"), first)


@pytest.mark.sanitize
@pytest.mark.parametrize("channels", [8, 72, 144, 296])
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 1, 1), (7, 1, 1), (5, 2, 1), (3, 3, 2)])
def test_depthwise(tensor_cores, channels, taps, stride, dilation):
    pairs = {"taps": (taps, taps), "stride": (stride, stride), "dilation": (dilation, dilation)}
    trial = Trial(tensor_cores, Case(channels, channels, (14, 13), groups=channels, padding=(2, 3), **pairs))
    first = trial.run("depthwise")
    with rl.options(num_sms=2):
        assert np.array_equal(trial.run("depthwise"), first)


@pytest.mark.parametrize("layout", ["channels-last", "dense"])
def test_calls_repeat_their_bits(tensor_cores, layout):
    if emulated():
        pytest.skip("the emulator repeats itself")
    trial = Trial(tensor_cores, Case(320, 320, (16, 16), layout=layout))
    name = next(name for name in trial.kernels() if "split" in name)
    trial.run(name)
    with forced_kernel(name):
        results = [trial.call(None) for _ in range(200)]
    assert all(result.equal(trial.out.array) for result in results)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "case",
    [
        Case(96, 96, (15, 9), taps=(7, 7), padding=(3, 3), groups=96, activation="silu", residual="whole"),
        Case(40, 40, (7, 16), taps=(5, 5), padding=(2, 0), groups=40, dtype="bfloat16", bias="per image"),
        Case(
            136,
            136,
            (13, 17),
            taps=(5, 5),
            stride=(2, 2),
            padding=(2, 2),
            groups=136,
            bias=None,
            activation="add_relu",
            residual="out",
        ),
    ],
    ids=str,
)
def test_wide_depthwise_filters(tensor_cores, case):
    trial = Trial(tensor_cores, case)
    assert trial.kernels()[0] == "wide-depthwise"
    trial.run()
    with rl.options(num_sms=1):
        trial.run()


@pytest.mark.sanitize
@pytest.mark.parametrize(("side", "stride", "padding"), [(7, 4, 3), (11, 4, 2), (14, 14, 0)])
def test_three_channels_at_a_large_stride(tensor_cores, side, stride, padding):
    Trial(
        tensor_cores,
        Case(3, 72, (70, 84), taps=(side, side), stride=(stride, stride), padding=(padding, padding)),
    ).run()
