"""When the back end replays a CUDA graph, and that a replay acts like a direct call."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")

from harness.compiled import assert_close, assert_like_eager, compiled, network, normal  # noqa: E402
from ridgeline._compile import replay  # noqa: E402

nn, F = torch.nn, torch.nn.functional
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_compiler")]


@pytest.fixture
def replays(monkeypatch):
    """Every graph counts as gaining from a replay, so that no test depends on a time."""
    monkeypatch.setattr(replay, "gains_from_replay", lambda *_: True)
    graphs = []
    original = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(id(graph)), original(graph))
    )
    return graphs


@pytest.mark.parametrize("inductor", [False, True])
@torch.no_grad()
def test_later_calls_replay(replays, inductor):
    model, (x,) = network("cuda"), normal("cuda", (2, 8, 5, 5))

    def function(x, step, factor):
        constants = torch.tensor([step], device=x.device) + torch.tensor([1.0, 2, 3, 4, 5], device=x.device)
        return model(x) * constants.to(x.dtype) * factor

    ours = compiled(function, dynamic=True, inductor=inductor)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for numbers in [(2, 0.5), (3, 0.5), (3, 0.25)] * 3:
                assert_close(ours(x, *numbers), function(x, *numbers))
    assert (len(replays), len(set(replays))) == (9, 6)
    direct = compiled(model, cuda_graphs=False)
    for _ in range(4):
        direct(x)
    assert len(replays) == 9


@pytest.mark.parametrize("inductor", [False, True])
@torch.no_grad()
def test_any_strides_and_shared_memory_replay(replays, inductor):
    def function(x, row, weight):
        y = (F.linear(x, weight) + row).sin() * 2
        return y, y[1], y.T, x[1:], y.cos()[:, ::2], y.argmax(1)

    ours = compiled(function, inductor=inductor)
    for _ in range(4):
        wide, row, weight = normal("cuda", (9, 40), (16,), (16, 16))
        assert_like_eager(ours, function, (wide[1:, 8:24], row.expand(8, 16), weight))
    assert len(replays) == 2


@pytest.mark.parametrize("inductor", [False, True])
@torch.no_grad()
def test_inputs_that_stay_in_place_are_read_there(replays, inductor):
    model = network("cuda")
    ours, (steady, other) = compiled(model, inductor=inductor), normal("cuda", (2, 8, 5, 5), (2, 8, 5, 5))
    inputs = [*[steady] * 9, other, steady, other]
    pairs = [(ours(x.normal_()), model(x)) for x in inputs]
    copying, in_place = replays[0], replays[-2]
    assert copying != in_place
    assert replays == [*[copying] * 4, *[in_place] * 3, copying, in_place, copying]
    weight = next(model.parameters())
    weight.data = -weight.data
    for result, expected in [*pairs, (ours(steady), model(steady))]:
        assert_close(result, expected)


@torch.no_grad()
def test_repeated_blocks_replay_and_share_their_memory(replays):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.norm = nn.Linear(256, 512), nn.Linear(512, 256), nn.LayerNorm(256)

        def forward(self, x):
            return x + self.down(F.gelu(self.up(self.norm(x))))

    model = nn.Sequential(*(Block() for _ in range(60))).to("cuda", torch.float16)
    inputs = [normal("cuda", (rows, 256))[0] for rows in (4096, 4000)]
    expected = [model(x) for x in inputs]
    for block in model:
        block.compile(backend="ridgeline", fullgraph=True)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(4):
        replays.clear()
        for x, result in zip(inputs, expected, strict=True):
            assert (model(x) - result).float().norm() < 0.01 * result.float().norm()
    assert len(set(replays)) == 120
    # A copy of the input and the result for each block would take 240 times x.
    assert torch.cuda.memory_reserved() - before < 60 * inputs[0].nbytes


@torch.no_grad()
def test_threads_and_graphs_that_share_memory_keep_their_results(replays):
    models = [network("cuda") for _ in range(2)]
    functions = [compiled(models[0]), compiled(lambda x: models[1](x + 1))]
    inputs = [normal("cuda", (2, 8, 5, 5))[0] for _ in range(4)]
    expected = [[function(x) for x in inputs] for function in functions]

    @torch.no_grad()
    def work(index):
        return all(
            torch.equal(functions[turn % 2](inputs[index]), expected[turn % 2][index]) for turn in range(40)
        )

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))
    assert len(replays) > 160


@torch.no_grad()
def test_a_graph_that_would_gain_nothing_runs_directly(replays, monkeypatch):
    monkeypatch.setattr(replay, "gains_from_replay", lambda *_: False)
    ours, (x,) = compiled(network("cuda")), normal("cuda", (2, 8, 5, 5))
    for _ in range(4):
        ours(x)
    assert not replays
    assert "no faster" in rl.compile_report(ours, x).not_replayed[0]


@pytest.mark.parametrize("waits", [torch.linalg.eigvalsh, torch.histc], ids=["solver", "histogram"])
@torch.no_grad()
def test_what_waits_for_the_gpu_runs_directly(replays, waits):
    def function(x, weight):
        return waits(F.linear(x, weight).float()).sum()

    ours, inputs = compiled(function), normal("cuda", (16, 16), (16, 16))
    for _ in range(4):
        torch.testing.assert_close(ours(*inputs), function(*inputs), atol=1e-2, rtol=0)
    assert rl.compile_report(ours, *inputs).not_replayed == ("an operation waits for the GPU",)


@torch.no_grad()
def test_a_recording_that_fails_leaves_the_gpu_usable(replays, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    ours, inputs = (
        compiled(lambda x, weight: F.linear(x, weight).float().histc().sum()),
        normal("cuda", (16, 16), (16, 16)),
    )
    assert [ours(*inputs).item() for _ in range(4)] == [256] * 4
    assert rl.compile_report(ours, *inputs).not_replayed[0].startswith("recording failed")
    other = compiled(lambda x, weight: F.dropout(F.linear(x, weight), 0.5))
    assert len({other(*inputs).sum().item() for _ in range(4)}) == 4
    assert len(replays) == 2


@torch.no_grad()
def test_inside_the_caller_s_own_graph():
    model, (x,) = network("cuda"), normal("cuda", (2, 8, 5, 5))
    ours = compiled(model)
    ours(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ours(x)
    x.normal_()
    graph.replay()
    assert_close(result, model(x))
