"""moe against the blocks of Hugging Face transformers, with the weights as their checkpoints store them."""

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.emulated

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
EXPERTS, TOP_K, WIDTH, HIDDEN = 8, 3, 256, 128


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_close(got, expected, tolerance):
    assert ((got.float().cpu() - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


def block_scaled_fp8(device, rows, columns):
    """Returns `weight` and `weight_scale_inv`, and the dequantised values."""
    data = (torch.randn(EXPERTS, rows, columns) * 64).to(torch.float8_e4m3fn)
    scales = (1 + torch.rand(EXPERTS, rows // 128, columns // 128)) / 1024
    real = data.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
    return rl.Quantized(data.to(device), scales.to(device), "fp8_e4m3"), real


def mxfp4(device, rows, columns):
    """Returns `*_blocks` and `*_scales`, and the dequantised values."""
    blocks = torch.randint(256, (EXPERTS, rows, columns // 32, 16), dtype=torch.uint8)
    scales = torch.randint(122, 125, blocks.shape[:-1], dtype=torch.uint8)
    values = torch.tensor(E2M1)[torch.stack((blocks % 16, blocks // 16), -1).long()].flatten(-2)
    real = (values * 2.0 ** (scales[..., None] - 127.0)).flatten(-2)
    return rl.Quantized(blocks.to(device), scales.to(device), "mxfp4"), real


@pytest.mark.parametrize(
    ("dtype", "quantize_input", "tolerance"),
    [(torch.float32, None, 1e-5), (torch.bfloat16, None, 1e-2), (torch.bfloat16, "fp8_e4m3", 0.1)],
)
def test_qwen3(device, dtype, quantize_input, tolerance):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = transformers.Qwen3MoeConfig(
        hidden_size=WIDTH,
        moe_intermediate_size=HIDDEN,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        norm_topk_prob=True,
        experts_implementation="eager",
    )
    block = Qwen3MoeSparseMoeBlock(config)
    block.gate.weight.normal_(std=0.1)
    gate_up, block.experts.gate_up_proj[:] = block_scaled_fp8(device, 2 * HIDDEN, WIDTH)
    down, block.experts.down_proj[:] = block_scaled_fp8(device, WIDTH, HIDDEN)
    x = torch.randn(50, WIDTH).to(dtype).float()

    weights, ids = (x @ block.gate.weight.T).softmax(-1).topk(TOP_K)
    routing = ids.to(device), (weights / weights.sum(-1, keepdim=True)).to(device)
    got = rl.moe(x.to(device, dtype), gate_up, down, *routing, quantize_input=quantize_input)
    assert_close(got, block(x[None])[0], tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_gpt_oss(device, dtype, tolerance):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    config = transformers.GptOssConfig(
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        experts_implementation="eager",
    )
    block = GptOssMLP(config)
    for parameter in block.parameters():
        parameter.normal_(std=0.2)
    experts = block.experts
    gate_up, experts.gate_up_proj.mT[:] = mxfp4(device, 2 * HIDDEN, WIDTH)
    down, experts.down_proj.mT[:] = mxfp4(device, WIDTH, HIDDEN)
    x = torch.randn(50, WIDTH).to(dtype).float()
    assert (x @ experts.gate_up_proj[0]).max() > rl.SwiGLU.limit

    logits, ids = (x @ block.router.weight.T + block.router.bias).topk(TOP_K)
    got = rl.moe(
        x.to(device, dtype),
        gate_up,
        down,
        ids.to(device),
        logits.softmax(-1).to(device),
        b_gate_up=experts.gate_up_proj_bias.to(device),
        b_down=experts.down_proj_bias.to(device),
        activation=rl.SwiGLU(),
        gate_layout="interleaved",
    )
    assert_close(got, block(x[None])[0][0], tolerance)
