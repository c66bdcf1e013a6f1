"""Attention beside PyTorch's, and under the frameworks' machinery."""

import itertools

import numpy as np
import pytest

import ridgeline as rl
from harness.attention import Trial, dense
from harness.backends import NumpyBackend
from harness.process import run_python

torch = pytest.importorskip("torch")
sdpa = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def normal(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def paged_arguments(device, dtype=torch.float16):
    table = torch.randperm(40, device=device).view(2, 20)
    lengths = torch.tensor([5, 300], device=device)
    return *normal(device, (2, 4, 64), (40, 16, 2, 64), (40, 16, 2, 64), dtype=dtype), table, lengths


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 8), (7, 8), (7, 3)),
        ((2, 5, 8), (2, 7, 8), (2, 7, 8)),
        ((3, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)),
        ((1, 2, 5, 8), (3, 1, 7, 8), (3, 1, 7, 8)),
        ((2, 3, 2, 2, 5, 8), (3, 2, 2, 7, 8), (2, 1, 2, 2, 7, 8)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
def test_any_rank_and_broadcasting(device, shapes, dtype, tolerance):
    arrays = normal(device, *shapes, dtype=dtype)
    expected = sdpa(*(array.double() for array in arrays), is_causal=True)
    got = rl.attention(*arrays, is_causal=True)
    torch.testing.assert_close(got.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("mask_shape", [None, (1, 1, 1), (3, 1, 1), (1, 5, 4), (3, 5, 4)], ids=str)
@pytest.mark.parametrize(
    ("key_shape", "has_sinks"),
    [((3, 5, 4), False), ((3, 5, 4), True), ((3, 5, 2), False), ((3, 1, 4), False)],
)
def test_two_batch_axes_give_what_a_loop_over_one_does(device, order, mask_shape, key_shape, has_sinks):
    def laid_out(leading, *rest):
        (array,) = normal(device, (*(leading[axis] for axis in order), *rest), dtype=torch.float16)
        return array.movedim((0, 1, 2), order)

    q, k, v = laid_out((3, 5, 4), 20, 64), laid_out(key_shape, 24, 64), laid_out(key_shape, 24, 64)
    arrays = [q, k, v, *([laid_out(mask_shape, 20, 24)] if mask_shape else [])]
    sinks = torch.randn(4, device=device) if has_sinks else None
    with rl.options(batch_invariant=True):
        whole = rl.attention(*arrays, sinks=sinks, return_lse=True)
        for index in range(3):
            parts = rl.attention(
                *(array[index % len(array)] for array in arrays), sinks=sinks, return_lse=True
            )
            for got, expected in zip(whole, parts, strict=True):
                torch.testing.assert_close(got[index], expected, atol=0, rtol=0)


@pytest.mark.gpu
def test_batch_axes_share_launches():
    # The profiler's hooks would stay in this process.
    launches = run_python("""
import torch, ridgeline as rl
for groups, heads, kv_heads in (4, 1, 1), (2, 49, 49), (3, 4, 2):
    q, k = (torch.randn(16, 32, n, groups, 64).half().cuda().transpose(1, 3) for n in (heads, kv_heads))
    with torch.profiler.profile() as profiler:
        rl.attention(q, k, k)
        torch.cuda.synchronize()
    print(sum("_attention<" in event.name for event in profiler.events()))
""")
    assert launches.split() == ["1", "2", "3"]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("spread", [1, 8, 200])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [40, 128, 256])
def test_error_is_at_most_twice_that_of_flash_attention(device, size, dtype, spread, is_causal):
    q, k, v = normal(device, *[(1, 2, 700, size)] * 3, dtype=dtype)
    q *= spread
    exact = sdpa(q.double(), k.double(), v.double(), is_causal=is_causal)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        theirs = sdpa(q, k, v, is_causal=is_causal) - exact
    ours = rl.attention(q, k, v, is_causal=is_causal) - exact
    assert ours.abs().max() <= 2 * theirs.abs().max()
    assert ours.norm() <= 2 * theirs.norm()


def test_the_result_s_layout_follows_q(device):
    q, k, v = (x.transpose(1, 2) for x in normal(device, (2, 9, 3, 4, 16))[0].unbind(2))
    for _ in range(2):
        assert rl.attention(q, k, v).transpose(1, 2).is_contiguous()
        assert rl.attention(q.contiguous(), k, v).is_contiguous()
    assert rl.attention(*(x.cpu().numpy() for x in (q, k, v))).swapaxes(1, 2).flags.c_contiguous
    assert (
        rl.attention(q.to("meta").transpose(0, 1), k.to("meta")[:1, :1], v.to("meta")[:1, :1]).shape[0] == 4
    )


@pytest.mark.parametrize("return_lse", [False, True])
def test_compile(device, return_lse):
    def layer(x, mask, *paged):
        q, k, v = (part.transpose(1, 2) for part in x.unbind(2))
        starts = torch.arange(3, device=x.device) * x.shape[1]
        return (
            rl.attention(q, k, v, mask, window=(3, None), return_lse=return_lse),
            rl.attention_varlen(*x.flatten(0, 1).unbind(1), starts, starts, return_lse=return_lse),
            rl.attention_paged(*paged, softcap=9.0, return_lse=return_lse),
        )

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (9, 14):
        x = normal(device, (2, length, 3, 4, 16), dtype=torch.float16)[0]
        arguments = (x, torch.rand(length, length, device=device) < 0.8, *paged_arguments(device))
        torch.testing.assert_close(compiled(*arguments), layer(*arguments), atol=0, rtol=0, check_stride=True)


def test_autocast(device):
    q, k, v, mask = normal(device, *[(2, 2, 16, 16)] * 4)
    with torch.autocast(device, torch.bfloat16):
        got = rl.attention(q, k, v, mask)
    assert torch.equal(got, rl.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), mask))


def test_the_backward_pass_raises():
    q = torch.randn(2, 5, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="attention"):
        rl.attention(q, q, q).sum().backward()


def test_jax():
    jax = pytest.importorskip("jax")
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 2, 9, 8)).astype(np.float32)
    mask = np.tri(9, dtype=bool)

    def attend(*arrays):
        return rl.attention(*arrays, return_lse=True)

    with jax.default_device(jax.devices("cpu")[0]):
        for function in (jax.jit(attend), jax.vmap(attend, (0, 0, 0, None))):
            results = function(*map(jax.numpy.asarray, (q, k, v, mask)))
            for got, expected in zip(results, attend(q, k, v, mask), strict=True):
                assert np.array_equal(got, expected)


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths_and_pages():
    *arrays, table, lengths = paged_arguments("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = rl.attention_paged(*arrays, table, lengths)
    for new in ([320, 1], [0, 77]):
        lengths.copy_(torch.tensor(new))
        table.copy_(table.flip(0))
        graph.replay()
        assert torch.equal(got, rl.attention_paged(*arrays, table, lengths))


@pytest.mark.gpu
def test_a_cache_of_more_than_2_to_the_32_bytes():
    cache = torch.empty(140_000, 16, 8, 128, device="cuda", dtype=torch.bfloat16)
    cache[-8:].normal_()
    q = normal("cuda", (1, 8, 1, 128), dtype=torch.bfloat16)[0]
    table, lengths = torch.arange(8, device="cuda")[None], torch.tensor([128], device="cuda")
    got = rl.attention_paged(q, cache, cache, table + len(cache) - 8, lengths)
    assert torch.equal(got, rl.attention_paged(q, cache[-8:], cache[-8:], table, lengths))


def test_memory_is_linear_in_the_length():
    grown = run_python(
        "import resource, numpy as np, ridgeline as rl\n"
        "peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss\n"
        "x = np.ones((16384, 8), np.float32)\n"
        "before = peak()\n"
        "assert np.allclose(rl.attention(x, x, x), 1)\n"
        "print(peak() - before)"
    )
    assert int(grown) < 64 << 10  # KiB. The scores would take 1 GiB.


def test_instruction_sets_and_threads():
    trial = Trial(NumpyBackend(), dense(401, 300, 40, dtype="float32", is_causal=True, sinks=True))
    assert "baseline" in trial.kernels()
    for name in trial.kernels():
        results = set()
        for threads in (1, 3, 64):
            with rl.options(num_threads=threads):
                results.add(trial.run(name).tobytes())
        assert len(results) == 1


X = np.zeros((2, 4, 6, 8), np.float32)
STARTS = np.array([0, 4])


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: rl.attention(X, X.astype(np.float16), X), TypeError, "k is float16"),
        (lambda: rl.attention(X, X[..., :4], X), ValueError, "must have q's head size, 8"),
        (lambda: rl.attention(X, X, X[:, :, :5]), ValueError, "the heads and the length of k"),
        (lambda: rl.attention(X, X[:, :3], X[:, :3]), ValueError, "q has 4 heads"),
        (lambda: rl.attention(X[0, 0, 0], X, X), ValueError, "q has shape"),
        (lambda: rl.attention(X, X, X, np.ones((6, 5), bool)), ValueError, "must broadcast to the scores"),
        (lambda: rl.attention(X, X, X, np.ones((6, 6), np.int32)), TypeError, "attn_mask is int32"),
        (lambda: rl.attention(X, X, X, sinks=X[0, 0, 0]), ValueError, "sinks has shape"),
        (lambda: rl.attention(X, X, X, window=3), TypeError, "window is 3"),
        (lambda: rl.attention(X, X, X, window=(-2, 0)), ValueError, "a side of the window is -2"),
        (lambda: rl.attention(X, X, X, softcap=-1), ValueError, "softcap is -1"),
        (lambda: rl.attention(X, X, X, scale=float("nan")), ValueError, "scale is nan"),
        (lambda: rl.attention(X, X, X, scale=np.float32("inf")), ValueError, "scale is inf"),
        (lambda: rl.attention(X, X, X, dropout_p=0.1), ValueError, "dropout_p is 0.1"),
        (lambda: rl.attention(X, X, X, out=X), ValueError, "overlaps"),
        (lambda: rl.attention(X > 0, X, X), TypeError, "q is bool"),
        (lambda: rl.attention_varlen(X, X, X, STARTS, STARTS), ValueError, "tokens, heads, size"),
        (lambda: rl.attention_varlen(*[X[0]] * 3, STARTS, STARTS[:1]), ValueError, "cu_seqlens_k has shape"),
        (lambda: rl.attention_paged(X, X[:, :3], X[:, :3], STARTS, STARTS), ValueError, "a power of two"),
        (lambda: rl.attention_paged(X, X, X, STARTS, STARTS), ValueError, "page_table has shape"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=f"^attention.*{text}"):
        call()
