"""`conv2d` against float64, on every back end and by every route."""

from dataclasses import replace

import numpy as np
import pytest

import ridgeline as rl
from harness.backends import NumpyBackend, emulated
from harness.conv import DTYPES, Case, Trial, drawn_case
from harness.placement import LAYOUTS

pytestmark = [pytest.mark.emulated, pytest.mark.also_webgpu]

DEPTHWISE = Case(72, 72, groups=72)


@pytest.mark.parametrize("seed", range(60))
def test_sampled_convolutions(backend, seed):
    assert Trial(backend, drawn_case(seed)).run_each_route()


@pytest.mark.parametrize("layout", ["channels-last", "dense"])
@pytest.mark.parametrize(("side", "size"), [(16, (32, 48)), (8, (19, 27)), (14, (28, 28))])
def test_patch_embeddings(backend, layout, side, size):
    case = Case(3, 40, size, taps=(side, side), stride=(side, side), padding=(0, 0), layout=layout)
    assert Trial(backend, case).run_each_route()


@pytest.mark.parametrize("case", [Case(), Case(3, 20), Case(taps=(1, 1), padding=(0, 0)), DEPTHWISE], ids=str)
@pytest.mark.parametrize("layout", [*LAYOUTS, "channels-last-padded"])
def test_any_layout(backend, case, layout):
    case = replace(case, size=(6, 7), residual="whole")
    for name in ("x", "weight", "out", "residual"):
        Trial(backend, replace(case, layouts={name: layout})).run()
    Trial(backend, replace(case, layout=layout, layouts={"bias": "strided"})).run()


@pytest.mark.parametrize("case", [Case(), Case(4, 40), Case(taps=(1, 1), padding=(0, 0)), DEPTHWISE], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("bias", "activation", "residual"),
    [
        (None, None, None),
        ("per image", "silu", "out"),
        ("shared", "gelu", "per image"),
        ("shared", "gelu_tanh", "whole"),
        ("shared", "add_relu", "whole"),
        (None, "add_relu", "per image"),
        ("per image", "add_relu", None),
    ],
)
def test_epilogues(backend, case, dtype, bias, activation, residual):
    Trial(backend, replace(case, dtype=dtype, bias=bias, activation=activation, residual=residual)).run()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "case",
    [
        Case(size=(1, 1)),
        Case(size=(1, 70), images=1, taps=(1, 4), padding="same"),
        Case(size=(70, 1), taps=(2, 1), padding="same", dilation=(3, 1)),
        Case(size=(16, 16), taps=(16, 16), padding=(0, 0), channels=8),
        Case(3, 40, (32, 48), taps=(16, 16), stride=(16, 16), padding=(0, 0), layout="dense"),
        Case(size=(2, 2), padding=(130, 1)),
        Case(size=(5, 3), upsample=3, stride=(2, 1)),
        Case(40, 24, (8, 8), upsample=2, layout="dense"),
        Case(size=(8, 8), taps=(1, 1), stride=(2, 2), padding=(0, 0)),
        Case(0, 8, residual="whole"),
        Case(40, 21, (4, 6), layout="dense", residual="out", bias="per image"),
        Case(16, 24, (8, 1), groups=2, layout="dense", residual="per image"),
        replace(DEPTHWISE, size=(5, 150), taps=(7, 7), stride=(1, 4)),
        pytest.param(
            replace(DEPTHWISE, size=(12, 12), taps=(11, 11), padding="same"), marks=pytest.mark.large
        ),
        replace(DEPTHWISE, filters=144, layout="dense"),
    ],
    ids=str,
)
def test_edges(backend, case):
    with rl.options(num_sms=3):
        assert Trial(backend, case).run_each_route()


@pytest.mark.parametrize("case", [Case(images=0), Case(filters=0)], ids=str)
def test_an_empty_result(backend, case):
    assert Trial(backend, case).run().size == 0


@pytest.mark.parametrize("case", [Case(8, 8), Case(32, 8, bias="per image"), Case(8, 8, groups=8)], ids=str)
def test_more_images_than_a_grid_axis_holds(backend, case):
    if emulated():
        pytest.skip("too long for the emulator")
    Trial(backend, replace(case, images=65537, size=(1, 2))).run()


@pytest.mark.parametrize(
    "case", [Case(192, 32, (8, 8)), Case(32, 32, (16, 16), algorithm="auto"), DEPTHWISE], ids=str
)
def test_an_image_s_bits_do_not_depend_on_the_others(backend, case):
    trial = Trial(backend, replace(case, images=5))
    with rl.options(batch_invariant=True):
        together = trial.run()
        trial.out.reset()
        trial.call(trial.out.array[3:4], x=trial.inputs["x"].array[3:4])
    assert np.array_equal(trial.out.inside(trial.out.download())[3], together[3])


@pytest.mark.parametrize("case", [Case(), Case(taps=(1, 1)), DEPTHWISE], ids=str)
def test_prepared_weights_give_the_same_bits(backend, case):
    if emulated():
        pytest.skip("prepare takes an emulated array for one on the CPU")
    trial = Trial(backend, replace(case, layouts={"weight": "dense"}))
    assert np.array_equal(trial.run(weight=rl.prepare(trial.inputs["weight"].array, rl.conv2d)), trial.run())


@pytest.mark.parametrize(
    "case",
    [
        Case(1, 1, (1, 1)),
        Case(70, 33, (13, 70), residual="out", activation="silu", bias="per image"),
        Case(130, 20, (40, 37), 3, padding=(0, 3), layout="dense"),
        Case(700, 8, (40, 40)),
        Case(32, 80, groups=2, upsample=2, padding="same"),
        Case(0, 4),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_winograd(case, dtype):
    trial = Trial(NumpyBackend(), replace(case, dtype=dtype, algorithm="winograd"))
    prepared = rl.prepare(trial.inputs["weight"].array, "conv2d")
    for kernel in trial.kernels():
        first = trial.run(kernel)
        with rl.options(num_threads=1):
            assert np.array_equal(trial.run(kernel, weight=prepared), first)


def test_winograd_s_error_is_a_few_times_the_direct_one():
    trial = Trial(NumpyBackend(), Case(320, 64, (32, 32), dtype="float32", algorithm="auto"))
    winograd, direct = (
        np.linalg.norm(trial.run(algorithm=name) - trial.expected.value) for name in ("auto", "direct")
    )
    assert direct < winograd < 4 * direct


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_winograd_keeps_a_special_value_to_the_windows_that_hold_it(special):
    rng = np.random.default_rng(0)
    x, weight = (rng.normal(size=shape).astype(np.float32) for shape in ((2, 20, 40, 40), (40, 20, 3, 3)))
    x[0, 3, 5, 6] = x[1, :, ::7] = special
    winograd, direct = (rl.conv2d(x, weight, padding=1, algorithm=name) for name in ("winograd", "direct"))
    assert np.isfinite(direct[0]).sum() == 40 * (40 * 40 - 9)
    np.testing.assert_allclose(winograd, direct, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((4, 4), np.float32)}, ValueError, r"must be \[N, C, H, W\]"),
        ({"weight": np.ones((6, 3, 3, 3), np.float32)}, ValueError, r"weight has shape \[6, 3, 3, 3\]"),
        ({"weight": np.ones((6, 4, 3, 3), np.float16)}, TypeError, "weight is float16"),
        ({"bias": np.ones((3, 6), np.float32)}, ValueError, r"bias has shape \[3, 6\]"),
        ({"residual": np.ones(6, np.float32)}, ValueError, "must broadcast"),
        ({"groups": 3}, ValueError, "groups is 3"),
        ({"stride": 0}, ValueError, "stride is 0"),
        ({"stride": (1, 2, 3)}, ValueError, "one number or two"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": "full"}, ValueError, "padding is 'full'"),
        ({"padding": "same", "stride": 2}, ValueError, "with padding 'same' must be 1"),
        ({"dilation": 1.5}, ValueError, "dilation is 1.5"),
        ({"dilation": 3}, ValueError, "a filter, which spans 7"),
        ({"upsample": None}, TypeError, "upsample is of type NoneType"),
        ({"activation": ""}, ValueError, "'silu', 'add_relu'"),
        ({"activation": "swiglu"}, ValueError, "activation is 'swiglu'"),
        ({"algorithm": "winograd", "stride": 2}, ValueError, "needs 3x3 filters"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": np.ones((2, 4, 5, 5), np.float32), "weight": np.ones((6, 4, 3, 3), np.float32)}
    with pytest.raises(error, match=f"conv2d: .*{message}"):
        rl.conv2d(**{**arguments, **changes})
