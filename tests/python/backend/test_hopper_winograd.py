"""Winograd's convolution on Hopper."""

from dataclasses import replace

import numpy as np
import pytest

import ridgeline as rl
from harness.backends import emulated
from harness.conv import Case, Trial
from harness.placement import Placed
from ridgeline._ops.options import forced_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]


def winograd_kernels(trial):
    return [name for name in trial.kernels() if name.startswith("winograd")]


def both_algorithms(backend, x, weight, dtype="float16", **settings):
    x, weight = (Placed(backend, array.shape, dtype, "channels-last", array).array for array in (x, weight))
    return [
        backend.download(rl.conv2d(x, weight, algorithm=name, **settings)).astype(np.float64)
        for name in ("winograd", "direct")
    ]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "case",
    [
        Case(136, 168, (33, 15), 1, residual="out", activation="silu"),
        Case(136, 168, (33, 15), 1, residual="whole", activation="add_relu"),
        Case(64, 32, (1, 1), 3, dtype="bfloat16", bias="per image"),
        Case(20, 13, (18, 19), 1, padding=(0, 3), layout="dense", residual="per image"),
        Case(72, 40, (9, 10), 1, upsample=2),
        Case(8, 8, (10, 9), 1, padding=(2, 0), upsample=2, layout="dense", dtype="bfloat16"),
        Case(8, 8, (6, 5), upsample=3, bias=None),
    ],
    ids=str,
)
def test_every_configuration_gives_the_same_bits(hopper, case):
    trial = Trial(hopper, replace(case, algorithm="winograd"))
    first = trial.run()
    assert len(winograd_kernels(trial)) == 4
    with rl.options(num_sms=2):
        for name in winograd_kernels(trial):
            assert np.array_equal(trial.run(name), first)


@pytest.mark.parametrize("upsample", [1, 2])
def test_small_integers_are_exact(hopper, upsample):
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-3, 4, shape) for shape in ((1, 80, 11, 18), (48, 80, 3, 3)))
    assert np.array_equal(*both_algorithms(hopper, x, weight, padding=1, upsample=upsample))


@pytest.mark.parametrize("scales", [(2**15, 2**-10), (2**-10, 2**15)])
def test_no_transform_overflows(hopper, scales):
    rng = np.random.default_rng(0)
    x, weight = (
        rng.choice((-1.5, 1.5), shape) * scale
        for shape, scale in zip(((1, 16, 8, 8), (16, 16, 3, 3)), scales, strict=True)
    )
    winograd, direct = both_algorithms(hopper, x, weight)
    assert np.isfinite(direct).all()
    assert np.array_equal(winograd, direct)


def test_a_nan_reaches_only_the_windows_that_hold_it(hopper):
    x = np.ones((1, 16, 12, 12))
    x[0, 3, 2, 2] = x[0, 5, 7, 8] = np.nan
    winograd, direct = both_algorithms(hopper, x, np.ones((8, 16, 3, 3)), padding=1)
    assert np.isnan(direct).sum() == 8 * 18
    assert np.array_equal(winograd, direct, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_error_is_about_twice_the_direct_one(hopper, dtype):
    trial = Trial(hopper, Case(128, 64, (16, 16), 1, dtype=dtype, bias=None, algorithm="winograd"))
    winograd, direct = (
        np.linalg.norm(trial.run(algorithm=name) - trial.expected.value) for name in ("winograd", "direct")
    )
    assert direct < winograd < 2.2 * direct


@pytest.mark.parametrize("case", [Case(dtype="float32"), Case(groups=2)], ids=str)
def test_what_it_has_no_kernel_for_is_summed_directly(hopper, case):
    trial = Trial(hopper, case)
    assert np.array_equal(trial.run(algorithm="winograd"), trial.run())


def test_auto_takes_it_only_where_it_wins(hopper):
    if emulated():
        pytest.skip("too long for the emulator")
    large = Trial(hopper, Case(128, 128, (128, 128), algorithm="auto"))
    assert large.kernels()[0].startswith("winograd")
    large.run()
    with rl.options(batch_invariant=True):
        assert large.kernels()[0].startswith("implicit")
    assert Trial(hopper, Case(640, 640, (8, 8), algorithm="auto")).kernels()[0].startswith("implicit")


def test_calls_repeat_their_bits_and_so_do_prepared_weights(hopper):
    if emulated():
        pytest.skip("the emulator repeats itself")
    trial = Trial(hopper, Case(200, 328, (80, 72), 3, algorithm="winograd"))
    prepared = rl.prepare(trial.inputs["weight"].array, rl.conv2d)
    assert prepared._transformed is not None
    trial.run()
    for name in winograd_kernels(trial):
        with forced_kernel(name):
            results = [
                trial.call(None, **changes) for _ in range(250) for changes in ({}, {"weight": prepared})
            ]
        assert all(result.equal(trial.out.array) for result in results)
