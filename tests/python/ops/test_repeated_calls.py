"""A call like an earlier one skips its checks and planning. No state of the earlier call may leak into it."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")
deep_gemm = pytest.importorskip("ridgeline.compat.deep_gemm")

M, N, K = 24, 256, 256
# A new thread count changes no bit of a result, but makes a call miss the plan cache.
UNUSED_THREAD_COUNTS = itertools.count(1)


@pytest.fixture
def integers(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randint(-3, 4, shape, device=device).bfloat16()


def matmul(a, b):
    return (a.double() @ b.double().T).float()


def as_bytes(result):
    parts = (result.data, result.scales) if isinstance(result, rl.Quantized) else (result,)
    return torch.cat([part.contiguous().view(torch.uint8).flatten() for part in parts])


CALLS = {
    "gate": lambda new: (
        rl.linear,
        (new(M, K), new(2 * N, K), new(2 * N)),
        {"activation": "swiglu", "gate_layout": "second", "residual": new(M, N)},
    ),
    "misaligned": lambda new: (rl.linear, (new(M, K + 1)[:, 1:], new(N, K + 3)[:, 3:]), {}),
    "several launches": lambda new: (rl.matmul, (new(2, 1, 2, M, K), new(1, 3, 1, K, N)), {}),
    "fp8": lambda new: (
        rl.linear,
        (rl.quantize(new(M, K), "fp8_e4m3"), rl.quantize(new(N, K), "fp8_e4m3", block=(128, 128))),
        {},
    ),
    "prepared nvfp4": lambda new: (
        rl.linear,
        (new(M, K), rl.prepare(rl.quantize(new(N, K) * new(1).exp(), "nvfp4"), "linear")),
        {},
    ),
    "temporaries": lambda new: (
        rl.linear,
        (new(M, K), rl.quantize(new(N, K), "mxfp4")),
        {"quantize_input": "fp8_e4m3", "out_format": "fp8_e4m3"},
    ),
    "groups": lambda new: (
        rl.grouped_linear,
        (new(M, K), new(2, N, K), new(3).abs().long().cumsum(0), new(2, N)),
        {"residual": new(M, N)},
    ),
    "experts": lambda new: (
        rl.moe,
        (new(M, K), new(4, 2 * N, K), new(4, K, N), new(M, 2).abs().int(), new(M, 2)),
        {"quantize_input": "fp8_e4m3", "residual": new(M, K)},
    ),
    "masked attention": lambda new: (
        rl.attention,
        (new(2, M, 64), new(2, N, 64), new(2, N, 64), new(M, N) > 0),
        {},
    ),
    "FP8 attention": lambda new: (
        rl.attention,
        (new(2, M, 128), new(2, N, 128), new(2, N, 128)),
        {"quantize_input": "fp8_e4m3"},
    ),
    "merged attention": lambda new: (
        lambda *parts: rl.merge_attention(*parts)[0],
        (new(M, K), new(M), new(M, K), new(M)),
        {},
    ),
    "indexer": lambda new: (
        rl.indexer_logits,
        (
            new(M, 4, 64).to(torch.float8_e4m3fn),
            rl.quantize(new(N, 64), "fp8_e4m3", block=(1, -1)),
            new(M, 4),
            new(M).int(),
            new(M).int() + 99,
        ),
        {},
    ),
    "quantize": lambda new: (rl.quantize, (new(M, K), "nvfp4"), {}),
    "dequantize": lambda new: (rl.dequantize, (rl.quantize(new(M, K), "fp8_e5m2"),), {}),
    "fill": lambda new: (rl.fill, (new(M, K)[:, ::2], 0.5), {}),
    "rope": lambda new: (rl.rope, (new(M, 2, 64), new(M, 1, 16), new(M, 1, 16)), {"norm": new(64)}),
    "route": lambda new: (lambda logits, bias: rl.route(logits, 3, bias=bias)[0], (new(M, N), new(N)), {}),
    "sample": lambda new: (
        rl.sample,
        (new(M, K), new(2).int()),
        {"top_k": new(M).abs().int(), "temperature": new(M).abs()},
    ),
    "norm and linear": lambda new: (
        rl.rms_norm_linear,
        (new(2, K), new(K), rl.prepare(new(N, K), "linear")),
        {},
    ),
    "K of zero": lambda new: (rl.linear, (new(M, 0), new(N, 0), new(N)), {}),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", CALLS)
def test_new_arrays_give_what_a_first_call_does(integers, name):
    calls = [CALLS[name](integers) for _ in range(3)]
    repeated = [as_bytes(function(*arguments, **keywords)) for function, arguments, keywords in calls]
    for (function, arguments, keywords), got in zip(calls, repeated, strict=True):
        with rl.options(num_threads=next(UNUSED_THREAD_COUNTS)):
            assert torch.equal(got, as_bytes(function(*arguments, **keywords)))


def test_every_alignment_in_turn(integers):
    xs, weight, outs = integers(M * K + 16), integers(N, K), integers(M * N + 16).float()
    for start in [*range(17), 0, 8]:
        x, out = xs[start:][: M * K].view(M, K), outs[start // 2 :][: M * N].view(M, N)
        assert torch.equal(rl.linear(x, weight, out=out), matmul(x, weight))


def test_overlap_is_still_refused(integers):
    rows, weight = integers(3 * M, K), integers(K, K)
    for _ in range(2):
        rl.linear(rows[:M], weight, out=rows[2 * M :])
    before = rows.clone()
    with pytest.raises(ValueError, match="out overlaps x"):
        rl.linear(rows[:M], weight, out=rows[M - 1 : 2 * M - 1])
    assert torch.equal(rows, before)


def test_arrays_that_coincide_in_only_some_calls(integers):
    a, b = integers(K, K), integers(K, K)
    c, d = integers(K, K).float(), integers(K, K).float()
    for left, right, addend, out in [(a, a, c, c), (a, b, d, d), (b, a, c, d), (b, b, d, d), (a, b, d, c)]:
        expected = matmul(left, right.T) + addend
        assert torch.equal(rl.addmm(addend, left, right, out=out), expected)


def test_each_difference_counts(integers):
    a, b, c = integers(K, K), integers(K, K), integers(K, K).float()
    alpha = torch.tensor(1.0)
    for left, right, scale in [(a, b, 1), (a.T, b, 1), (a.half(), b.half(), 1), (a, b, 2), (a, b, 3)]:
        got = rl.addmm(c, left, right, alpha=alpha.fill_(scale), out_dtype=torch.float32)
        assert torch.equal(got, scale * matmul(left, right.T) + c)
    with pytest.raises(ValueError, match="has shape"):
        rl.addmm(c, a, b[1:], out_dtype=torch.float32)


def test_out_is_marked_as_written_each_time(integers):
    out = integers(M, N)
    versions = [rl.fill(out, 1.0)._version for _ in range(3)]
    assert versions == sorted(set(versions))


def test_more_axes_than_are_remembered(integers):
    ones = (1,) * 22
    for m in (2, 3, 2):
        a, b, c = integers(*ones, m, 8), integers(*ones, 8, 8), integers(*ones, m, 8).float()
        assert torch.equal(rl.addmm(c, a, b, out=torch.empty_like(c)), a.float() @ b.float() + c)


def test_deep_gemm_s_pairs_change_format(integers):
    a, b, d = integers(M, K), integers(N, K), integers(M, N).float()
    a_scales, b_scales = (d.new_ones(rows, K // 128) for rows in (M, N // 128))
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2) * 2:
        deep_gemm.fp8_gemm_nt((a.to(dtype), a_scales), (b.to(dtype), b_scales), d.zero_())
        assert torch.equal(d, matmul(a, b))


def test_threads_with_more_shapes_than_are_remembered(integers):
    x, weight = integers(400, 8), integers(32, 8)
    expected = matmul(x, weight)

    def is_right(n):
        return all(
            torch.equal(rl.linear(x[:m], weight[:n], out_dtype=torch.float32), expected[:m, :n])
            for m in range(1, 401)
            for _ in range(2)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, (8, 16, 24, 32)))
