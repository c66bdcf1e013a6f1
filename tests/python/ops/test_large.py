"""Arrays of more than 2^31 elements, where a 32-bit offset would wrap."""

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")

ROWS = (1 << 21) + 72
WIDE = 1024


def integers(shape, device):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


def kernels(device):
    return ["", "fallback"] if device == "cuda" else [""]


def test_large_result(device):
    x, weight = integers((ROWS, 8), device), integers((WIDE, 8), device)
    out = torch.empty(ROWS, WIDE, dtype=torch.bfloat16, device=device)
    for kernel in kernels(device):
        rl.fill(out, 500)
        assert out[0, 0] == out[ROWS // 2, 5] == out[-1, -1] == 500
        with rl._ops.options.forced_kernel(kernel):
            rl.linear(x, weight, out=out)
        for rows in (slice(0, 200), slice(0, None, 1009), slice(-200, None)):
            assert torch.equal(out[rows].float(), x[rows].float() @ weight.float().T)


@pytest.mark.parametrize("first_column", [0, 1])
def test_large_operand(device, first_column):
    """Only 16 columns are used, but the last rows lie past 2^31 elements."""
    x = torch.empty(ROWS // 64, WIDE * 64, dtype=torch.bfloat16, device=device)[
        :, first_column : first_column + 16
    ]
    x.copy_(integers(x.shape, device))
    other = integers((8, 16), device)
    expected = x.float() @ other.float().T
    for kernel in kernels(device):
        with rl._ops.options.forced_kernel(kernel):
            assert torch.equal(rl.linear(x, other).float(), expected)
            assert torch.equal(rl.linear(other, x).float(), expected.T)
