"""The drop-in's MQA logits, against PyTorch on the same values."""

import pytest

torch = pytest.importorskip("torch")

from ridgeline.compat import deep_gemm  # noqa: E402

HEADS, SIZE, PAGE = 32, 128, 64


def operands(device, queries, keys):
    torch.manual_seed(0)
    q, k = (
        torch.randn(*shape, SIZE, device=device).to(torch.float8_e4m3fn)
        for shape in ((*queries, HEADS), keys)
    )
    return q, k, torch.rand(keys, device=device), torch.randn(*queries, HEADS, device=device)


def expected(q, k, scales, weights):
    dots = q.double() @ (k.double() * scales[..., None]).mT
    return (dots.relu() * weights[..., None]).sum(-2)


def assert_close(got, wanted):
    assert (got - wanted).norm() < (4e-3 if got.dtype == torch.bfloat16 else 5e-4) * wanted.norm()


def test_dense(device):
    q, k, scales, weights = operands(device, (9,), (300,))
    starts = torch.arange(9, dtype=torch.int32, device=device) * 11
    wanted, key = expected(q, k, scales, weights), torch.arange(300, device=device)
    inside = (key >= starts[:, None]) & (key < starts[:, None] + 100)
    logits = deep_gemm.fp8_mqa_logits(q, (k, scales), weights, starts, starts + 100)
    assert torch.equal(logits == -torch.inf, ~inside)
    assert logits.stride(0) % 256 == 0
    assert_close(logits[inside], wanted[inside])
    compact = deep_gemm.fp8_fp4_mqa_logits(
        (q, None), (k, scales), weights, starts, starts + 100, False, 100, torch.bfloat16
    )
    assert_close(compact.flatten(), wanted[inside])


@pytest.mark.parametrize("lengths", [[[99, 100], [0, 1]], [100, 1]], ids=str)
def test_paged(device, lengths):
    q, k, scales, weights = operands(device, (2, 2), (4, PAGE))
    cache = torch.cat([k.view(torch.uint8).flatten(1), scales.view(torch.uint8)], 1).view(
        4, PAGE, 1, SIZE + 4
    )
    table, lengths = (
        torch.tensor(values, dtype=torch.int32, device=device) for values in ([[3, 0], [2, 1]], lengths)
    )
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, 132)
    assert schedule.shape == (133, 2)
    logits = deep_gemm.fp8_paged_mqa_logits(
        q, cache, weights.flatten(0, 1), lengths, table, schedule, 120, True
    )
    wanted = expected(
        q, k.float()[table].view(2, 1, -1, SIZE), scales[table].view(2, 1, -1), weights
    ).flatten(0, 1)
    inside = torch.arange(120, device=device) < torch.tensor([[99], [100], [0], [1]], device=device)
    assert torch.equal(logits == -torch.inf, ~inside)
    assert_close(logits[inside], wanted[:, :120][inside])


def test_what_only_blackwell_has_is_refused():
    q, k, scales, weights = operands("cpu", (1,), (4,))
    bounds = torch.zeros(1, dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="an FP4 q is not covered"):
        deep_gemm.fp8_fp4_mqa_logits((q, scales), (k, scales), weights, bounds, bounds)
    with pytest.raises(NotImplementedError, match="indices is not covered"):
        deep_gemm.get_paged_mqa_logits_metadata(bounds[None], PAGE, 132, indices=bounds)
