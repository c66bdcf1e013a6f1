"""Capturing a CUDA graph, in the back end and in the benchmarks, works whatever else the process does."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import ridgeline as rl
from ridgeline._cli.bench.libraries import TorchLibrary
from ridgeline._compile.collector import collector_paused

torch = pytest.importorskip("torch")

from harness.compiled import assert_close, compiled, normal  # noqa: E402


@pytest.fixture
def doomed_graphs(monkeypatch):
    """Each capture begins by turning one of these graphs into garbage, and provoking a garbage collection."""
    graphs = [TorchLibrary(torch, "cuda:0", 0).capture([torch.ones(8, device="cuda").zero_])]
    begin = torch.cuda.CUDAGraph.capture_begin

    def littering_begin(*arguments, **settings):
        begin(*arguments, **settings)
        cycle = [graphs.pop()]
        cycle.append(cycle)
        del cycle
        _ = [[] for _ in range(10 * gc.get_threshold()[0])]

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", littering_begin)
    return graphs


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_the_back_end_records(doomed_graphs, monkeypatch):
    monkeypatch.setattr("ridgeline._compile.replay.gains_from_replay", lambda *_: True)

    def function(x, weight):
        return torch.nn.functional.linear(x, weight).relu()

    ours, inputs = compiled(function), normal("cuda", (16, 16), (16, 16))
    for _ in range(3):
        assert_close(ours(*inputs), function(*inputs))
    assert not doomed_graphs
    assert rl.compile_report(ours, *inputs).not_replayed == ()


@pytest.mark.gpu
def test_a_benchmark_records(doomed_graphs):
    x = torch.ones(8, device="cuda")
    replay = TorchLibrary(torch, "cuda:0", 0).capture([x.zero_])
    x.fill_(1)
    replay()
    assert not doomed_graphs
    assert not x.any()


@pytest.mark.gpu
def test_a_benchmark_records_while_another_thread_uses_the_gpu():
    x, event = torch.ones(8, device="cuda"), torch.cuda.Event()
    event.record()
    with ThreadPoolExecutor(1) as other:
        replay = TorchLibrary(torch, "cuda:0", 0).capture(
            [x.zero_, lambda: other.submit(event.query).result()]
        )
    x.fill_(1)
    replay()
    assert not x.any()


@pytest.mark.gpu
def test_a_benchmark_that_raises_leaves_the_gpu_usable():
    x = torch.ones(8, device="cuda")
    with pytest.raises(ZeroDivisionError):
        TorchLibrary(torch, "cuda:0", 0).capture([x.zero_, lambda: 1 / 0])
    torch.cuda.synchronize()
    assert torch.randn(8, device="cuda").isfinite().all()


def test_the_collector_is_left_as_it_was():
    with pytest.raises(ZeroDivisionError), collector_paused():
        _ = 1 / gc.isenabled()
    assert gc.isenabled()
    with collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
