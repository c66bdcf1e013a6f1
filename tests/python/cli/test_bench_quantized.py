"""The `fp8`, `fp4`, `grouped` and `moe` suites, and the DeepGEMM rows of `dispatch`."""

import json
import sys
import types
from dataclasses import replace

import numpy as np
import pytest

from ridgeline._cli.bench import floor, libraries, runner, suites, timing
from ridgeline._cli.bench.deep_gemm_calls import SKIP_HEAD_MID, DeepGemmCall, ForwardPass
from ridgeline._cli.bench.grouped import GroupedProduct, OneTokenContiguous
from ridgeline._cli.bench.moe import Moe
from ridgeline._cli.bench.quantized import Quantize, QuantizedProduct
from ridgeline._cli.bench.workload import OURS
from ridgeline._cli.main import main
from ridgeline._ops.devices import find_device

CPU = find_device("cpu")
HOPPER = replace(CPU, kind="cuda", architecture="sm_90")


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setattr(floor, "ceilings_of", lambda *_: floor.OPTIMISTIC)
    monkeypatch.setattr(timing, "_CPU_REST_SECONDS", 0)
    monkeypatch.setattr(timing, "_HOST_CALLS", 2)

    def run(*arguments):
        assert main(["bench", *arguments, "--device", "cpu", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["cases"]

    return run


@pytest.fixture
def library():
    return libraries.TorchLibrary(pytest.importorskip("torch"), "cpu", 0)


@pytest.fixture
def peer_calls(monkeypatch):
    """Installs a stand-in for DeepGEMM, and gives the calls that it gets."""
    compat, calls = pytest.importorskip("ridgeline.compat.deep_gemm"), []

    def recorded(name):
        if name.startswith("_"):
            raise AttributeError(name)

        def function(*arguments, **keywords):
            calls.append((name, arguments))
            return None if name == "set_pdl" else getattr(compat, name)(*arguments, **keywords)

        return function

    module = types.ModuleType("deep_gemm")
    module.__getattr__ = recorded
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    return calls


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(
    ("suite", "match", "measure", "against"),
    [
        ("fp8", "1x4096x4096", "device", "torch"),
        ("fp8", " tn", "device", "nt"),
        ("fp8", "quantize", "device", None),
        ("fp4", "1x4096x4096", "device", "torch"),
        ("int4", "x4096 int4", "device", "torch bf16"),
        ("grouped", "skewed", "device", "torch"),
        ("moe", "top-2", "device", None),
        ("dispatch", "calls", "host", None),
        ("dispatch", "x fp8_gemm_tt", "eager", None),
        ("dispatch", "new shape", "first", None),
    ],
)
def test_cases_run(bench, suite, match, measure, against):
    for case in bench(suite, "--match", match):
        assert (case["correct"], case["measure"], case["against"]) == (True, measure, against)
        assert case["median_us"][OURS] > 0


def test_without_torch_only_the_deep_gemm_rows_are_left_out(bench, monkeypatch):
    monkeypatch.setattr(libraries, "installed", lambda _: None)
    assert [case["against"] for case in bench("fp8", "--match", " tt")] == ["nt"]
    assert [case["name"] for case in bench("dispatch", "fp4", "--match", "1x4096x40")] == ["1x4096x4096"]
    assert main(["bench", "dispatch", "--device", "cpu", "--match", "fp8 calls"]) == 2


@pytest.mark.parametrize(
    "workload",
    [
        QuantizedProduct(5, 130, 256, layout="tn"),
        QuantizedProduct(5, 130, 256, "bfloat16", "mxfp4"),
        DeepGemmCall("fp8_gemm_nt", 5, 130, 256, accumulate=True),
        DeepGemmCall("bf16_gemm_tn", 5, 130, 256),
        DeepGemmCall(SKIP_HEAD_MID, 5, 512, 256),
        ForwardPass("nn", 5, 130, 256, calls=3),
        GroupedProduct(3, 5, 130, 256, skewed=True),
        Moe(5, 8, 128, 128, 8),
        Moe(5, 4, 96, 64, 2, "mxfp4"),
    ],
    ids=lambda workload: workload.name,
)
@pytest.mark.parametrize("damage", [np.nan, 0.1])
def test_check_notices_one_bad_element(library, workload, damage):
    operands = workload.operands(library)
    result = workload.contenders(library, CPU, operands)[OURS]()
    assert workload.is_right(library, operands, result)
    (result[-1] if isinstance(result, list) else result)[-1, -1] += damage
    assert not workload.is_right(library, operands, result)


@pytest.mark.usefixtures("peer_calls")
def test_one_token_goes_to_each_chosen_expert(library):
    workload = OneTokenContiguous(128, 128, choices=2)
    operands = workload.operands(library)
    for call in workload.contenders(library, HOPPER, operands).values():
        operands["out"].zero_()
        assert not workload.is_right(library, operands, operands["out"])
        assert workload.is_right(library, operands, call())


@pytest.mark.usefixtures("peer_calls")
def test_grouped_peers_get_the_same_gemm(library, monkeypatch):
    hpc = types.ModuleType("hpc")
    hpc.group_gemm_blockwise_fp8 = pytest.importorskip("ridgeline.compat.hpc").group_gemm_blockwise_fp8
    monkeypatch.setitem(sys.modules, "hpc", hpc)
    workload = GroupedProduct(3, 100, 128, 384, skewed=True)
    assert workload.sizes == [164, 81, 55]
    calls = workload.contenders(library, HOPPER, workload.operands(library))
    results = {name: call().clone().flatten(0, -2) for name, call in calls.items()}
    starts = {"deep_gemm": (0, 256, 384), "deep_gemm masked": (0, 256, 512), "hpc": (0, 164, 245)}
    for name, firsts in starts.items():
        rows = [results[name][first:][:size] for first, size in zip(firsts, workload.sizes, strict=True)]
        assert library.xp.cat(rows).equal(results[OURS])
    assert len(suites.SUITES["grouped-sweep"](HOPPER, 0)) == 168


@pytest.mark.usefixtures("peer_calls")
def test_deep_gemm_s_layer_is_the_same_layer(library, monkeypatch):
    monkeypatch.setattr(library.xp, "compile", lambda function, **_: function)
    workload = Moe(150, 3, 256, 128, 2)
    operands = workload.operands(library)
    calls = workload.contenders(library, HOPPER, operands)
    assert list(calls) == [OURS, "deep_gemm", "deep_gemm masked"]
    for call in calls.values():
        assert workload.is_right(library, operands, call())


def test_a_layer_s_floor_counts_only_the_experts_touched():
    one_expert = 3 * 2048 * 768
    assert Moe(1, 128, 2048, 768, 8).cost.bytes_read == pytest.approx(8 * one_expert, rel=1e-3)


def test_quantize_check_notices_one_bad_scale(library):
    workload = Quantize(4, 256)
    operands = workload.operands(library)
    result = workload.contenders(library, CPU, operands)[OURS]()
    assert workload.is_right(library, operands, result)
    result.scales[-1, -1] *= 1.1
    assert not workload.is_right(library, operands, result)


@pytest.mark.parametrize("suite", ["fp8", "fp4", "dispatch"])
def test_every_kind_of_gpu_case_runs_when_shrunk(library, peer_calls, suite):
    cases = {
        replace(case, workload=replace(case.workload, m=5, n=256, k=256), quick=False)
        for case in suites.SUITES[suite](HOPPER, 0)
        if isinstance(case.workload, QuantizedProduct | DeepGemmCall | ForwardPass)
    }
    assert cases
    for case in cases:
        operands = case.workload.operands(library)
        calls = case.workload.contenders(library, HOPPER, operands)
        assert case.workload.is_right(library, operands, calls.pop(OURS)())
        assert (case.against or "deep_gemm") in calls
        for call in calls.values():
            call()
        assert case.workload.kernel(CPU)


def test_deep_gemm_is_given_its_best_layout(library, peer_calls):
    workload = DeepGemmCall("fp8_gemm_tn", 5, 256, 384)
    workload.contenders(library, HOPPER, workload.operands(library))["deep_gemm"]()
    setting, (name, (a, b, _)) = peer_calls
    assert (setting, name) == (("set_pdl", (True,)), "fp8_gemm_tn")
    assert [part.stride() for part in (*a, *b)] == [(1, 384), (8, 1), (1, 384), (1, 3)]


def test_our_own_module_is_not_taken_for_deep_gemm(library, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", pytest.importorskip("ridgeline.compat.deep_gemm"))
    workload = DeepGemmCall("fp8_gemm_nt", 5, 256, 384)
    assert list(workload.contenders(library, HOPPER, workload.operands(library))) == [OURS]


def test_no_ratio_when_the_named_peer_is_absent(library):
    case = replace(suites.SUITES["fp8"](HOPPER, 0)[0], workload=QuantizedProduct(1, 8, 128), measure="first")
    result = runner._run_case("fp8", case, CPU, library, floor.OPTIMISTIC)
    assert (list(result["median_us"]), result["ratio"]) == ([OURS, "torch"], None)
