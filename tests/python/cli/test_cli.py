import json
import subprocess

import numpy as np
import pytest

import ridgeline as rl
from harness.process import python
from ridgeline import _native
from ridgeline._cli.bench import floor, libraries, runner, suites
from ridgeline._cli.bench.linear import Linear
from ridgeline._cli.main import main
from ridgeline._ops.devices import find_device


@pytest.fixture
def known_ceilings(monkeypatch):
    monkeypatch.setattr(floor, "ceilings_of", lambda *_: floor.OPTIMISTIC)


def run(capsys, *arguments):
    try:
        status = main(arguments)
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def test_info_names_the_devices_and_a_kernel(capsys):
    status, text, _ = run(capsys, "info", "16x4096x4096", "--json")
    assert status == 0
    devices = json.loads(text)["devices"]
    assert devices[-1]["device"] == "cpu"
    status, text, _ = run(capsys, "info", "16x4096x4096")
    assert all(device["kernels"][0]["name"] in text for device in devices if not device["unusable_because"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["info", "12x34"], "not MxNxK"),
        (["info", "1x1x1", "--dtype", "int8"], "int8"),
        (["info", "4x5x6", "--activation", "swiglu"], "even number of rows"),
        (["info", "1x1x1", "--compat-path"], "takes no shape"),
        (["info", "--compat-path", "flash_attn"], "invalid choice"),
        (["bench", "nonsense"], "choose from linear, dispatch"),
        (["bench", "--device", "cuda:99"], "no device 'cuda:99'"),
        (["bench", "--device", "cpu", "--match", "nothing"], "matches 'nothing'"),
        (["bench", "--seed", "-1"], "seed"),
    ],
)
def test_usage_error_is_one_line_and_status_2(capsys, arguments, message):
    status, text, error = run(capsys, *arguments)
    assert (status, text) == (2, "")
    assert message in error
    assert error.count("\n") == 1


def test_bench_json_keeps_samples_device_and_versions(capsys, device):
    status, text, _ = run(
        capsys, "bench", "linear", "--device", device, "--match", "154x1280x768", "--json", "--seed", "7"
    )
    results = json.loads(text)
    assert (status, results["format_version"], results["seed"]) == (0, 1, 7)
    assert results["device"]["name"] == find_device(device).name
    assert results["versions"]["ridgeline"] == rl.__version__
    (case,) = results["cases"]
    assert case["correct"]
    assert case["floor_us"] > 0
    assert all(case["median_us"][name] == np.median(samples) for name, samples in case["samples_us"].items())
    assert case["ratio"] == case["median_us"][case["against"]] / case["median_us"]["ridgeline"]


@pytest.mark.usefixtures("known_ceilings")
def test_bench_without_torch(capsys, monkeypatch, device):
    if device == "cuda":
        pytest.importorskip("cupy")
    installed = libraries.installed
    monkeypatch.setattr(libraries, "installed", lambda name: None if name == "torch" else installed(name))
    for match in ("fill", "154x1280x768"):
        status, text, _ = run(capsys, "bench", "--device", device, "--match", match)
        assert status == 0
        assert match in text
        assert "torch us" not in text


@pytest.mark.usefixtures("known_ceilings")
def test_bench_does_not_time_a_wrong_result(capsys, monkeypatch):
    linear = rl.linear
    monkeypatch.setattr(rl, "linear", lambda x, weight, bias, **settings: linear(x, weight, **settings))
    status, text, error = run(capsys, "bench", "dispatch", "--device", "cpu", "--match", "allocating")
    assert status == 1
    assert "WRONG" in text
    assert "wrong results" in error


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu"])
@pytest.mark.parametrize("damage", [np.nan, 1.05])
def test_bench_check_notices_one_bad_element(activation, damage):
    workload, library = Linear(30, 40, 50, activation=activation, residual=True), libraries.NumpyLibrary(0)
    operands = workload.operands(library)
    result = workload.contenders(library, find_device("cpu"), operands)[runner.OURS]()
    assert workload.is_right(library, operands, result)
    result.flat[np.abs(result).argmax()] *= damage
    assert not workload.is_right(library, operands, result)


def test_sampled_shapes_follow_the_seed_and_a_quarter_are_ragged():
    shapes = suites.sampled_shapes(1)
    assert shapes == suites.sampled_shapes(1) != suites.sampled_shapes(2)
    assert sum(n % 16 == 8 and k % 16 == 8 for _, n, k in shapes) == len(shapes) / 4 == 10


@pytest.mark.skipif(not _native.built_with_cuda(), reason="needs the GPU kernels")
def test_an_old_driver_is_named(tmp_path, monkeypatch):
    source = "int cuDriverGetVersion(int* version) { *version = 11040; return 0; }"
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=source, text=True, check=True
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert "its driver is for CUDA 11.4, and this build needs" in python("-m", "ridgeline", "info").stdout
