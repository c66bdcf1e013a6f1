"""Which calls gain from a CUDA graph, given their times."""

import pytest

torch = pytest.importorskip("torch")

from ridgeline._compile.replay import _with_python_warnings  # noqa: E402
from ridgeline._compile.replay_policy import gains_from_replay, stall_seconds  # noqa: E402

MEGABYTE = 1 << 20


@pytest.mark.parametrize(
    ("host_seconds", "device_seconds", "kernels", "copies", "gains"),
    [
        pytest.param(12e-3, 5e-3, 400, [65536] * 3, True, id="the host is behind"),
        pytest.param(1e-3, 2e-3, 120, [19 * MEGABYTE], True, id="many short kernels"),
        pytest.param(2e-5, 1e-3, 1, [512 * MEGABYTE] * 2, False, id="the copies outlast the kernel"),
        pytest.param(1e-3, 17e-3, 30, [MEGABYTE], False, id="few long kernels"),
        pytest.param(6e-6, 3e-6, 1, [1024] * 3, False, id="more copies than kernels"),
    ],
)
def test_policy(host_seconds, device_seconds, kernels, copies, gains):
    assert gains_from_replay(host_seconds, device_seconds, kernels, copies) == gains


def test_short_kernels_stall_the_gpu_only_where_they_come_first():
    short, long = [0.0] * 48, [1.0] * 2
    assert stall_seconds(1e-3, 20e-3, short + long) == pytest.approx(49 * 20e-6)
    assert stall_seconds(1e-3, 20e-3, long + short) == pytest.approx(20e-6)
    assert [gains_from_replay(1e-3, 20e-3, 50, [], stall) for stall in (20e-6, 980e-6)] == [False, True]


def test_an_operator_s_warnings_can_be_caught():
    """A timed call relies on catching warnings to learn that an operator synchronises with the GPU."""
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert _with_python_warnings(lambda: torch.ops.aten.std.correction(torch.ones(1))).isnan()
