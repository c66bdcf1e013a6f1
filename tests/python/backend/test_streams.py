"""Streams, graphs and threads on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import ridgeline as rl
from harness.process import run_python

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, device="cuda", dtype=dtype)


def delay_current_stream():
    torch.cuda._sleep(200_000_000)


# K = 63 needs a workspace and helper kernels.
@pytest.mark.parametrize(("dtype", "k"), [(torch.bfloat16, 64), (torch.bfloat16, 63), (torch.float32, 64)])
def test_default_stream_then_side_stream_then_graph(dtype, k):
    x, weight = ones(40, k, dtype=dtype), ones(24, k, dtype=dtype)
    assert (rl.linear(x, weight) == k).all()

    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        for value in (3, 2):  # The first round loads the kernels, which may wait for the device.
            delay_current_stream()
            x.fill_(value)
            result = rl.linear(x, weight)
            rl.fill(x, 5)
        assert not side.query(), "the call synchronised"
    side.synchronize()
    assert (result == 2 * k).all()
    assert (x == 5).all()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rl.fill(weight, 2)
        result = rl.linear(x, weight)
    for value in (1, -2):
        x.fill_(value)
        graph.replay()
        assert (result == 2 * value * k).all()


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize(("m", "k"), [(8, 2048), (1000, 512), (64, 255)])
def test_each_call_sees_the_one_before(m, k, graphed):
    """Launches overlap, and each reads what the previous one wrote, as input, weight, bias or residual."""
    torch.manual_seed(0)
    start = torch.randint(-2, 3, (m, k), device="cuda").bfloat16()
    identity = torch.eye(k, device="cuda").bfloat16()
    shift, bias = identity.roll(1, 0), ones(k)

    def chain():
        x = start
        for step in range(60):
            rl.fill(bias, (-1) ** step)
            weight = rl.matmul(identity, shift)
            x = rl.linear(x, weight, bias)
            x = rl.addmm(x, x, identity, alpha=-1, beta=2)
        return x

    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = chain()
        graph.replay()
    else:
        delay_current_stream()
        result = chain()
    assert torch.equal(result, start.roll(60, 1))


@pytest.mark.parametrize("format", [None, "fp8_e4m3"])
@pytest.mark.parametrize(("rows", "n", "k"), [(64, 256, 4096), (600, 2048, 512)])
def test_offsets_that_the_previous_kernel_writes(format, rows, n, k):
    """A grouped tile starts to load on a guess of the offsets, and here the guess is wrong every time."""
    x, weights = ones(rows, k), torch.stack([ones(n, k), -ones(n, k)])
    if format:
        x, weights = rl.quantize(x, format), rl.quantize(weights, format, block=(128, 128))
    bounds = [[0, rows, rows], [0, 0, rows], [0, 0, 0], [5, rows // 2, rows - 1]] * 5
    # One of our own kernels writes the offsets' bits. It is slow, and lets the next one start at once.
    offsets = torch.zeros(3, dtype=torch.int32, device="cuda")
    terms = torch.zeros(len(bounds), 3, 8000, device="cuda")
    terms[..., -1] = torch.tensor(bounds, dtype=torch.int32).view(torch.float32)
    out = ones(len(bounds), rows, n)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for own_terms, result in zip(terms, out, strict=True):
            rl.sum(own_terms, 1, out=offsets.view(torch.float32))
            rl.grouped_linear(x, weights, offsets, out=result)
    graph.replay()
    expected = torch.zeros_like(out)
    for result, (first, middle, end) in zip(expected, bounds, strict=True):
        result[first:middle], result[middle:end] = k, -k
    assert torch.equal(out, expected)


def test_threads_on_their_own_streams():
    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            k = 31 + index
            x, weight = ones(50 * index + 1, k), ones(264, k)
            return all(bool((result == k).all()) for result in [rl.linear(x, weight) for _ in range(200)])

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))


FIRST_CALL = """
import threading, torch, ridgeline as rl
x = torch.ones(64, 64, device="cuda", dtype=torch.bfloat16)
out = torch.zeros_like(x)
"""


def test_first_call_of_a_process_from_a_new_thread():
    script = (
        "thread = threading.Thread(target=lambda: rl.linear(x, x, out=out)); thread.start(); thread.join()"
    )
    assert run_python(f"{FIRST_CALL}{script}\nprint(out.min().item())") == "64.0"


def test_first_call_of_a_process_inside_graph_capture():
    script = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    rl.fill(x, 2)
    rl.linear(x[:, 1:], x[:, 1:], out=out)
graph.replay()
print(out.min().item())
"""
    assert run_python(FIRST_CALL + script) == "252.0"


def test_arrays_on_different_devices():
    with pytest.raises(ValueError, match="linear: weight is on cpu, but must be on cuda:0 like x"):
        rl.linear(ones(4, 8), ones(4, 8).cpu())
    with pytest.raises(ValueError, match="out is on cpu"):
        rl.linear(ones(4, 8), ones(4, 8), out=ones(4, 4).cpu())
    assert (rl.linear(ones(4, 8), ones(4, 8)) == 8).all()


def test_cupy_uses_its_current_stream_and_can_be_captured():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.ones((16, 16), cupy.float16), cupy.zeros((16, 16), cupy.float16)
        stream.begin_capture()
        rl.matmul(x, x, out=out)
        graph = stream.end_capture()
        assert (out == 0).all()
        rl.fill(x, 2)
        graph.launch()
        assert (out == 64).all()
