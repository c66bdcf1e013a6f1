"""The `mlp` and `models` suites."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ridgeline._cli.bench import floor, libraries, suites, timing
from ridgeline._cli.bench.mlp import AddmmLoop, Mlp
from ridgeline._cli.bench.workload import OURS
from ridgeline._cli.main import main
from ridgeline._ops.devices import find_device

torch = pytest.importorskip("torch")

CPU = find_device("cpu")


@pytest.mark.parametrize(("suite", "match"), [("mlp", "64>256"), ("models", "tiny")])
def test_cases_run(capsys, monkeypatch, suite, match):
    for package in suites.REQUIREMENTS.get(suite, ()):
        pytest.importorskip(package)
    monkeypatch.setattr(floor, "ceilings_of", lambda *_: floor.OPTIMISTIC)
    monkeypatch.setattr(timing, "_CPU_REST_SECONDS", 0)
    assert main(["bench", suite, "--match", match, "--device", "cpu", "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    assert case["correct"]
    assert case["against"] == "torch"


@pytest.mark.parametrize(
    "workload",
    [Mlp(5, 8, 24, "float32"), Mlp(5, 8, 24, "float32", "relu"), AddmmLoop(5, 8, 16, "float32")],
    ids=str,
)
@pytest.mark.parametrize("damage", [np.nan, 0.01])
def test_every_contender_passes_the_check_and_one_bad_element_fails(workload, damage):
    library = libraries.TorchLibrary(torch, "cpu", 0)
    operands = workload.operands(library)
    results = {name: call() for name, call in workload.contenders(library, CPU, operands).items()}
    assert all(workload.is_right(library, operands, result) for result in results.values())
    results[OURS][..., -1, -1] += damage
    assert not workload.is_right(library, operands, results[OURS])


def test_a_missing_package_is_named(capsys, monkeypatch):
    monkeypatch.setitem(suites.REQUIREMENTS, "models", ("torch", "no_such_package"))
    assert main(["bench", "models", "--device", "cpu"]) == 2
    assert capsys.readouterr().err.endswith("pip install no_such_package\n")


def test_the_gpu_s_cases():
    names = {case.workload.name for case in suites.SUITES["models"](replace(CPU, kind="cuda"), 0)}
    assert {"sd15", "sdxl, frozen", "sd15, 30 steps", "vae"} <= names
