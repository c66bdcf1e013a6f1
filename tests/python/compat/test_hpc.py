"""HPC-Ops' interface, against its layouts spelt out in PyTorch."""

import itertools

import pytest

from harness.process import run_python
from ridgeline._cli.main import main

torch = pytest.importorskip("torch")
hpc = pytest.importorskip("ridgeline.compat.hpc")

pytestmark = pytest.mark.emulated

FP8 = torch.float8_e4m3fn
N, K = 256, 384
SIZES, CAPACITY = (70, 0, 1, 33), 96
STARTS = tuple(CAPACITY * group for group in range(len(SIZES) + 1))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def integers(*shape):
    return torch.randint(-3, 4, shape).float()


def powers_of_two(*shape):
    return 2.0 ** torch.randint(-1, 2, shape)


def on(device, *tensors):
    return [tensor.to(device) for tensor in tensors]


def block_scaled(groups, rows, columns, factor=1.0):
    """Returns the data, its scales with NaN for padding, and the dequantised values."""
    values, scales = (
        integers(groups, rows, columns),
        factor * powers_of_two(groups, rows // 128, columns // 128),
    )
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[2] % 4), value=float("nan"))
    return values.to(FP8), padded, values * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)


def grouped(x, weight):
    """Computes the expected result, in which rows in no group are 7."""
    result = torch.full((len(x), N), 7.0)
    for start, size, matrix in zip(STARTS, SIZES, weight, strict=False):
        result[start : start + size] = x[start : start + size] @ matrix.T
    return result.bfloat16()


def bounds():
    return torch.tensor(SIZES, dtype=torch.int32), torch.tensor(STARTS, dtype=torch.int32)


def sevens(device):
    return torch.full((STARTS[-1], N), 7.0, dtype=torch.bfloat16, device=device)


@pytest.mark.sanitize
def test_per_tensor(device):
    x, weight, scales = integers(STARTS[-1], K), integers(4, N, K), powers_of_two(4)
    arguments = on(device, x.to(FP8), weight.to(FP8), *bounds(), scales)
    expected = grouped(x, weight * scales[:, None, None])
    assert torch.equal(hpc.group_gemm_pertensor_fp8(*arguments, output=sevens(device)).cpu(), expected)
    assert torch.equal(hpc.group_gemm_fp8(*arguments)[:70].cpu(), expected[:70])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("average", "height"),
    [(1, 8), (9, 16), (32, 32), (33, 48), (64, 64), (65, 48), (128, 32), (144, 48), (145, 64)],
)
def test_blockwise(device, average, height):
    x, scales = integers(STARTS[-1], K), powers_of_two(STARTS[-1], K // 128)
    weight, weight_scales, real_weight = block_scaled(4, N, K)
    padded = [
        torch.nn.functional.pad(scales[start : start + size].T, (0, -size % height))
        for start, size in zip(STARTS, SIZES, strict=False)
    ]
    x_scale = torch.cat(padded, 1)
    reformatted = hpc.reformat_x_scale(*on(device, scales, *bounds()), average)
    assert torch.equal(reformatted[:, : x_scale.shape[1]].cpu(), x_scale)

    for layout in (x_scale, reformatted):
        arguments = on(device, x.to(FP8), weight, *bounds(), layout, weight_scales)
        got = hpc.group_gemm_blockwise_fp8(*arguments, average, sevens(device))
        assert torch.equal(got.cpu(), grouped(x * scales.repeat_interleave(128, 1), real_weight))


def test_too_few_scales_raise_on_the_cpu():
    weight, weight_scales, _ = block_scaled(4, N, K)
    x = integers(STARTS[-1], K).to(FP8)
    with pytest.raises(ValueError, match="the scales have 104 rows, but group 3 needs 161"):
        hpc.group_gemm_blockwise_fp8(x, weight, *bounds(), torch.ones(3, sum(SIZES)), weight_scales)


def layer(x, gate_up, down, ids, weights, rank, round_hidden):
    total = torch.zeros_like(x)
    for token, choice in itertools.product(range(len(x)), range(ids.shape[1])):
        if 0 <= (expert := ids[token, choice] - rank * len(down)) < len(down):
            gate, up = (gate_up[expert] @ x[token]).chunk(2)
            total[token] += weights[token, choice] * (
                down[expert] @ round_hidden(torch.nn.functional.silu(gate) * up)
            )
    return total


def assert_close(got, expected):
    """The bound is tighter than FP8's rounding, but allows a few hidden values to round the other way."""
    assert got.dtype == torch.bfloat16
    assert (got.float().cpu() - expected).norm() < 6e-3 * expected.norm()


@pytest.mark.sanitize
@pytest.mark.parametrize("rank", [0, 2])
def test_fuse_moe(device, rank):
    x, gate_up, down, shared = integers(30, K), integers(4, 256, K), integers(4, K, 128), integers(30, K)
    gate_up_scale, down_scale, factor = torch.rand(4) / 16, torch.rand(4) / 64, torch.tensor([40.0])
    weights, ids = torch.rand(30, 12).topk(4)
    tensors = on(
        device,
        *(array.to(FP8) for array in (x, gate_up, down)),
        gate_up_scale,
        down_scale,
        factor,
        ids.int(),
        weights,
    )
    got = hpc.fuse_moe(*tensors, rank, 12, shared_output=shared.to(device, torch.bfloat16))
    experts = gate_up * gate_up_scale[:, None, None], down * down_scale[:, None, None]
    expected = layer(
        x, *experts, ids, weights, rank, lambda hidden: (hidden * factor).clamp(-448, 448).to(FP8).float()
    )
    assert_close(got, expected + shared)


@pytest.mark.parametrize("rank", [0, 2])
def test_fuse_moe_blockwise(device, rank):
    x, scales = integers(30, K), powers_of_two(30, K // 128)
    (*gate_up, real_gate_up), (*down, real_down) = block_scaled(4, 256, K, 1 / 64), block_scaled(4, K, 128)
    weights, ids = torch.rand(30, 12).topk(4)
    arguments = on(device, x.to(FP8), scales, *gate_up, *down, ids.int(), weights)

    def round_hidden(hidden):
        scale = hidden.abs().max() / 448
        return (hidden / scale).to(FP8).float() * scale

    expected = layer(
        x * scales.repeat_interleave(128, 1), real_gate_up, real_down, ids, weights, rank, round_hidden
    )
    assert_close(hpc.fuse_moe_blockwise(*arguments, rank, 12), expected)
    with pytest.raises(ValueError, match="4 experts from 12 on, but the layer has 12"):
        hpc.fuse_moe_blockwise(*arguments, 3, 12)


def test_each_library_has_a_compat_path(capsys, monkeypatch):
    for module in ("deep_gemm", "hpc"):
        assert main(["info", "--compat-path", module]) == 0
        monkeypatch.setenv("PYTHONPATH", capsys.readouterr().out.strip(), prepend=":")
    script = """
import deep_gemm, hpc, torch
x, weight = torch.ones(128, 128).to(torch.float8_e4m3fn), torch.ones(1, 128, 128).to(torch.float8_e4m3fn)
sizes, starts, scales = torch.tensor([128]).int(), torch.tensor([0, 128]).int(), torch.ones(1, 1, 4)
y = hpc.group_gemm_blockwise_fp8(x, weight, sizes, starts, torch.ones(1, 128), scales)
d = torch.empty_like(y)
a, b = (x, torch.ones(128, 1)), (weight, scales[..., :1])
deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, torch.zeros(128).int())
print(y.unique().item(), d.unique().item(), hasattr(hpc, "rope"))
"""
    assert run_python(script) == "128.0 128.0 False"
