"""What is particular to the WebGPU back end: each kernel, arrays larger than a binding, and its failures."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import ridgeline as rl
from harness import attention, conv, norms, sums
from harness.placement import Placed
from harness.process import ROOT
from harness.trial import Gemm, Trial, linear
from ridgeline._frameworks.webgpu import array
from ridgeline._ops.devices import find_device

pytestmark = pytest.mark.webgpu


def in_a_process(script, **variables):
    """The device reads its settings when it is opened, and stays lost once it is."""
    header = "import numpy as np, pytest, ridgeline as rl\non_device = lambda x: rl.to_device(x, 'webgpu')\n"
    variables = {f"RIDGELINE_WEBGPU_{name}": value for name, value in variables.items()}
    finished = subprocess.run(
        [sys.executable, "-c", header + script],
        env=os.environ | variables,
        cwd=ROOT / "tests/python",
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    return finished


@pytest.fixture
def matrices(webgpu):
    if find_device("webgpu").path != "matrix":
        pytest.skip("needs subgroup matrices, which only Dawn has: pip install 'ridgeline[dawn]'")
    return webgpu


def of_each_tile(kernels):
    """The unsplit kernels, and one split kernel of each family."""
    split = {name.split()[0]: name for name in kernels if "split" in name}
    return [name for name in kernels if "split" not in name] + list(split.values())


@pytest.mark.parametrize(
    "case",
    [
        linear(264, 136, 296, "float16", residual=True, activation="relu"),
        linear(133, 140, 75, "float16", activation="swiglu", integers=False, gate_layout="interleaved"),
        linear(136, 264, 72, "float16", layouts={"a": "transposed", "b": "transposed"}),
    ],
    ids=["aligned", "gated and ragged", "transposed"],
)
def test_every_gemm_tile(webgpu, case):
    trial = Trial(webgpu, case)
    for kernel in of_each_tile(trial.kernels()):
        trial.run(kernel)


@pytest.mark.parametrize(
    "layouts", [{"a": "transposed"}, {"b": "transposed"}, {"a": "odd-pitch", "out": "offset"}], ids=str
)
def test_matrix_gemm_in_other_layouts(matrices, layouts):
    trial = Trial(matrices, linear(72, 40, 88, "float16", layouts=layouts))
    trial.run(next(name for name in trial.kernels() if name.startswith("matrix")))


@pytest.mark.parametrize(
    "case",
    [
        conv.Case(32, 40, algorithm="winograd", residual="out", activation="silu", bias="per image"),
        conv.Case(
            5, 7, (4, 5), padding=(2, 0), algorithm="winograd", dtype="float32", layout="dense", upsample=2
        ),
        conv.Case(24, 20, groups=2, stride=(2, 1), dilation=(1, 2), upsample=2),
    ],
    ids=str,
)
def test_every_convolution_route(webgpu, case):
    assert {"plain", "direct"} <= set(conv.Trial(webgpu, case).run_each_route())


def test_prepared_filters_are_what_winograd_reads(webgpu):
    trial = conv.Trial(webgpu, conv.Case(32, 32, algorithm="winograd"))
    weight = rl.prepare(trial.inputs["weight"].array, "conv2d")
    assert np.array_equal(trial.run(), trial.run(weight=weight))
    rl.fill(weight._transformed, 0)
    assert not rl.to_numpy(rl.conv2d(trial.inputs["x"].array, weight, algorithm="winograd")).any()


def test_winograd_does_not_overflow_float16(webgpu):
    x, weight = np.full((1, 8, 4, 4), 60000, np.float16), np.full((8, 8, 3, 3), 2.0**-10, np.float16)
    result = rl.conv2d(rl.to_device(x, "webgpu"), rl.to_device(weight, "webgpu"), algorithm="winograd")
    assert (rl.to_numpy(result) == np.float16(60000 * 72 / 1024)).all()


@pytest.mark.parametrize(
    "case",
    [
        attention.dense(70, 200, 40, dtype="float16", spread=12.0, batch=1),
        attention.dense(70, 90, 24, dtype="float16", is_causal=True, mask="float32", sinks=True, softcap=5.0),
        attention.Case((1, 70, 0), (17, 130, 9), 16, "paged varlen", 24, 4, 2, "float16", window=(40, 0)),
    ],
    ids=str,
)
def test_every_attention_kernel(webgpu, case):
    trial = attention.Trial(webgpu, case)
    for kernel in trial.kernels():
        trial.run(kernel)


def check_arrays_larger_than_a_binding(backend):
    """With bindings of 512 KiB."""
    for layouts in ({}, {"a": "transposed", "b": "transposed"}, {"out": "transposed", "addend": "reversed"}):
        Trial(backend, linear(520, 300, 530, "float32", residual=True, layouts=layouts)).run()
    Trial(backend, linear(40, 300, 530, "float32", activation="swiglu", integers=False)).run()
    Trial(backend, Gemm("matmul", (5, 3, 100, 120), (3, 120, 100), "float32")).run()
    images = conv.Case(8, 12, (150, 131), 2, dtype="float32", residual="whole", bias="per image")
    for changes in (
        {},
        {"layout": "dense"},
        {"algorithm": "winograd"},
        {"stride": (2, 1), "upsample": 2, "groups": 4},
    ):
        conv.Trial(backend, replace(images, **changes)).run()
    for algorithm in ("direct", "winograd"):
        conv.Trial(backend, conv.Case(130, 140, (4, 4), dtype="float32", algorithm=algorithm)).run()
    heads = {"dtype": "float32", "heads": 4, "kv_heads": 2}
    attention.Trial(backend, attention.dense(400, 400, 16, mask="float32", is_causal=True, **heads)).run()
    attention.Trial(backend, attention.Case((2, 2), (700, 900), 64, "paged", **heads)).run()
    for layout in ("dense", "transposed"):
        norms.check_layer_norm(backend, (3, 200, 300), "float32", layout, layout)
        for axis in (None, 0, 1):
            sums.check_sum(backend, (700, 300), axis, layout=layout)
    for layout in ("dense", "channels-last"):
        norms.check_group_norm(backend, (2, 24, 90, 90), 4, "float32", layout)
    out = Placed(backend, (700, 300), "float32", "padded")
    rl.fill(out.array, 3)
    assert (out.values_after_writing(out.download()) == 3).all()
    key = rl.random.key(5)
    rl.random.uniform(key, out=out.array)
    assert np.array_equal(out.values_after_writing(out.download()), rl.random.uniform(key, (700, 300)))
    with pytest.raises(RuntimeError, match=r"layer_norm: one kernel needs \d+ bytes of x at once, but"):
        rl.layer_norm(array.empty((200_000,), "float32"))


def test_arrays_larger_than_a_binding(webgpu):
    script = """
from backend.test_webgpu_kernels import check_arrays_larger_than_a_binding
from harness.backends import WebGpuBackend
check_arrays_larger_than_a_binding(WebGpuBackend())
"""
    in_a_process(script, BINDING_BYTES=str(1 << 19))


def test_an_array_of_160_megabytes_goes_there_and_back(webgpu):
    """lavapipe binds only 128 MiB, and Dawn copies it through the host's own pages."""
    values = np.arange(40_000_001, dtype=np.int32)
    on_device = rl.to_device(values[1:], "webgpu")
    assert np.array_equal(rl.to_numpy(on_device[::-1000]), values[1:][::-1000])
    assert np.array_equal(rl.to_numpy(on_device), values[1:])


_MULTIPLIES = """
x = (np.arange(48 * 64).reshape(48, 64) % 5).astype(np.float16)
for _ in range(2):
    assert np.array_equal(rl.to_numpy(rl.linear(on_device(x), on_device(x))), x @ x.T)
"""


def test_a_matrix_kernel_that_differs_from_the_plain_one_is_dropped(matrices):
    """The kernel is told a wrong subgroup size, so it loads only part of each stage."""
    shape = "16 8 16" if find_device("webgpu").is_software else "16 16 64"
    warnings = in_a_process(_MULTIPLIES, MATRICES=shape).stderr.splitlines()
    dropped = [line for line in warnings if "a slower kernel replaces 'matrix" in line]
    assert dropped
    assert all("where the plain kernel gave" in line for line in dropped)
    assert len(set(dropped)) == len(dropped)


def test_apple_s_matrix_kernels_are_valid_wgsl(matrices):
    """No adapter of ours has their shape. Dawn checks a shader's text before it says so."""
    if "Metal" in find_device("webgpu").architecture:
        pytest.skip("this adapter runs them")
    script = _MULTIPLIES + "rl.attention(*[on_device(x[:, :40])] * 3).block_until_ready()"
    stderr = in_a_process(script, MATRICES="32 8 32").stderr
    assert "replaces 'matrix" in stderr
    assert "replaces 'attention" in stderr
    assert "parsing WGSL" not in stderr
    assert "workgroup storage" not in stderr


def test_a_lost_device_is_a_clear_error(webgpu):
    script = """
x = on_device(np.ones((2, 2), np.float32))
rl.matmul(x, x)
rl._native.lose_webgpu_device()
for use in (lambda: rl.matmul(x, x), lambda: rl.to_numpy(x), lambda: on_device(np.ones(1, np.float32))):
    with pytest.raises(RuntimeError, match="the WebGPU device was lost"):
        use()
"""
    in_a_process(script)


def test_a_failed_allocation_is_a_clear_error_and_the_device_survives(webgpu):
    x = rl.to_device(np.ones((1 << 20, 1), np.float32), "webgpu")
    with pytest.raises(RuntimeError, match="could not allocate 4398046511104 bytes"):
        rl.matmul(x, x.T)
    assert float(rl.sum(x)) == 1 << 20


def test_with_no_library_the_error_says_how_to_get_one():
    script = """
import sys
sys.modules.update(wgpu=None, wgpudawn=None)
with pytest.raises(RuntimeError, match=r"pip install 'ridgeline.webgpu.'"):
    on_device(np.ones(1, np.float32))
"""
    in_a_process(script, LIBRARY="")
    in_a_process(script.replace("pip install 'ridgeline.webgpu.'", "absent.so"), LIBRARY="absent.so")
