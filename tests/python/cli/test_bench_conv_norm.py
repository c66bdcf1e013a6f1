"""The `conv` and `norm` suites."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ridgeline._cli.bench import floor, libraries, suites, timing
from ridgeline._cli.bench.conv import Conv
from ridgeline._cli.bench.norm import GroupNorm, LayerNorm
from ridgeline._cli.bench.workload import OURS
from ridgeline._cli.main import main
from ridgeline._ops.devices import find_device

CPU = find_device("cpu")
WORKLOADS = [
    Conv(2, 7, 4, 6, stride=2),
    Conv(1, 5, 8, 8, groups=8),
    Conv(1, 5, 8, 8, upsample=2, algorithm="winograd"),
    Conv(1, 16, 16, 16, dtype="float32"),
    GroupNorm(2, 3, 64),
    LayerNorm(3, 40),
]


@pytest.fixture(params=["numpy", "torch"])
def library(request):
    if request.param == "numpy":
        return libraries.NumpyLibrary(0)
    return libraries.TorchLibrary(pytest.importorskip("torch"), "cpu", 0)


@pytest.mark.parametrize(
    ("suite", "match"), [("conv", "4>320"), ("norm", "8x8 x 1280"), ("norm", "128 x 1280")]
)
def test_cases_run(capsys, monkeypatch, suite, match):
    monkeypatch.setattr(floor, "ceilings_of", lambda *_: floor.OPTIMISTIC)
    monkeypatch.setattr(timing, "_CPU_REST_SECONDS", 0)
    assert main(["bench", suite, "--match", match, "--device", "cpu", "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    assert case["correct"]


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
@pytest.mark.parametrize("damage", [np.nan, 0.05])
def test_every_contender_passes_the_check_and_one_bad_element_fails(library, workload, damage):
    workload = replace(workload, dtype="float32")
    operands = workload.operands(library)
    results = {name: call() for name, call in workload.contenders(library, CPU, operands).items()}
    assert all(workload.is_right(library, operands, result) for result in results.values())
    results[OURS][(-1,) * results[OURS].ndim] += damage
    assert not workload.is_right(library, operands, results[OURS])


def test_the_gpu_s_cases():
    cases = [
        case for suite in ("conv", "norm") for case in suites.SUITES[suite](replace(CPU, kind="cuda"), 0)
    ]
    assert [sum(case.group == group for case in cases) for group in ("diffusion", "group", "layer")] == [
        15,
        14,
        4,
    ]
