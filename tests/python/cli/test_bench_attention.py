"""The `attention` suite."""

import json
import sys
import types
from dataclasses import replace

import numpy as np
import pytest

import ridgeline as rl
from ridgeline._cli.bench import floor, libraries, suites, timing
from ridgeline._cli.bench.attention import Attention, PagedAttention
from ridgeline._cli.bench.workload import OURS
from ridgeline._cli.main import main
from ridgeline._ops.devices import find_device

CPU = find_device("cpu")
HOPPER = replace(CPU, kind="cuda", architecture="sm_90")


@pytest.fixture
def library():
    return libraries.TorchLibrary(pytest.importorskip("torch"), "cpu", 0)


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("match", ["256x256x160", "paged"])
def test_cases_run(capsys, monkeypatch, match):
    monkeypatch.setattr(floor, "ceilings_of", lambda *_: floor.OPTIMISTIC)
    monkeypatch.setattr(timing, "_CPU_REST_SECONDS", 0)
    assert main(["bench", "attention", "--match", match, "--device", "cpu", "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    assert (case["correct"], case["against"]) == (True, "torch")


@pytest.mark.parametrize(
    "workload", [Attention(2, 2, 70, 90, 40, causal=True), PagedAttention(2, 64)], ids=str
)
@pytest.mark.parametrize("damage", [np.nan, 0.1])
def test_check_notices_one_bad_element(library, workload, damage):
    operands = workload.operands(library)
    result = workload.contenders(library, CPU, operands)[OURS]()
    assert workload.is_right(library, operands, result)
    result.view(-1)[-1] += damage
    assert not workload.is_right(library, operands, result)


@pytest.mark.parametrize(
    ("peer", "path"), [("flash 3", "flash_attn_interface"), ("flash 4", "flash_attn.cute")]
)
def test_an_installed_flash_attention_gets_the_same_problem(library, monkeypatch, peer, path):
    def flash_attn_func(*arrays, causal):
        return rl.attention(*(array.transpose(1, 2) for array in arrays), is_causal=causal).transpose(1, 2)

    monkeypatch.setitem(sys.modules, path, types.SimpleNamespace(flash_attn_func=flash_attn_func))
    for backend in ("cudnn", "flash"):
        monkeypatch.setattr(library.xp.backends.cuda, f"can_use_{backend}_attention", lambda _: False)
    workload = Attention(2, 3, 20, 20, 8, causal=True)
    calls = workload.contenders(library, HOPPER, workload.operands(library))
    assert calls[peer]().transpose(1, 2).equal(calls[OURS]())


def test_small_heads_are_bound_by_their_exponentials():
    cases = suites.SUITES["attention"](HOPPER, 0)
    assert [
        sum(case.group == group for case in cases) for group in ("diffusion", "long", "paged decode")
    ] == [7, 6, 9]
    ceilings = floor.ceilings_of(replace(HOPPER, name="NVIDIA H100 80GB HBM3"), None)
    assert ceilings.floor_us(cases[0].workload.cost) == pytest.approx(1.5 + 16 * 4096**2 / 3.9e6)
