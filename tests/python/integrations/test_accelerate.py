"""`accelerate` on plain calls, experts and quantised models."""

import copy
import runpy

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from harness.compiled import assert_close, calls_in, compiled, network, normal  # noqa: E402
from harness.generation import assert_greedy_like, model_pair, reasons, request  # noqa: E402
from harness.process import ROOT  # noqa: E402
from ridgeline._integrations.quantized_layers import QuantizedExperts, QuantizedLayer, QuantizedLinear  # noqa: E402
from ridgeline._integrations.transformers.experts import is_experts, layers_of  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@torch.no_grad()
def test_any_module(device):
    model, (images,) = network(device), normal(device, (2, 8, 9, 9))
    expected = model(images)
    assert rl.accelerate(model, freeze=True) is model
    assert_close(model(images), expected)
    assert calls_in(rl.compile_report(model, images))["CONV2D"] == 2


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (len, {}, "must be a torch.nn.Module"),
        (torch.nn.ReLU(), {"freeze": "yes"}, "freeze is 'yes'"),
        (torch.nn.ReLU(), {"quantize": "int3"}, "int3"),
    ],
)
def test_bad_arguments(model, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rl.accelerate(model, **settings)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "olmoe"])
def test_a_prompt_reaches_route_and_moe(kind):
    groups = (
        {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
        if kind == "deepseek_v3"
        else {}
    )
    usual, ours = model_pair(kind, **groups)
    for model in (usual, ours):
        for name, buffer in model.named_buffers():
            if "correction_bias" in name:
                buffer.copy_(torch.arange(len(buffer)).sin() / 4)
    tokens = request()["input_ids"]
    forward = compiled(ours.forward)
    assert_close(forward(tokens, use_cache=False).logits, usual(tokens).logits)
    calls = calls_in(rl.compile_report(forward, tokens, use_cache=False))
    assert calls["ROUTE"] == calls["MOE"] == sum(map(is_experts, ours.modules()))
    assert "topk" not in calls


def test_experts_that_need_gradients_get_them():
    gradients = []
    for model in model_pair("mixtral"):
        model.forward(request()["input_ids"]).logits.square().sum().backward()
        gradients.append(model.model.layers[0].mlp.experts.down_proj.grad)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize(
    "activation", [torch.nn.GELU("tanh"), torch.nn.Hardswish(), torch.nn.ReLU6()], ids=str
)
def test_experts_keep_their_own_activation(activation):
    usual, ours = model_pair("mixtral")
    for model in (usual, ours):
        model.model.layers[0].mlp.experts.act_fn = activation
    assert_close(*(model.forward(request()["input_ids"]).logits for model in (ours, usual)))


def with_dequantised_weights(usual, ours):
    for name, layer in ours.named_modules():
        if isinstance(layer, QuantizedLayer):
            plain = usual.get_submodule(name)
            for part, held in zip(
                layers_of(plain) if is_experts(plain) else ["weight"], layer.weights, strict=True
            ):
                values = rl.dequantize(held.weight)
                getattr(plain, part).data.copy_(
                    values.mT if getattr(plain, "is_transposed", False) else values
                )
    return usual


@pytest.mark.parametrize(
    ("kind", "format"),
    [("qwen2", "fp8_e4m3"), ("llama", "int4"), ("qwen3_moe", "int8"), ("gpt_oss", "mxfp4")],
)
def test_quantize(device, kind, format):
    usual, _ = model_pair(kind, device)
    ours = rl.accelerate(copy.deepcopy(usual), quantize=format)
    assert type(ours.lm_head) is torch.nn.Linear
    assert type(ours.model.layers[0].self_attn.q_proj) is QuantizedLinear
    assert not any(map(is_experts, ours.modules()))
    usual = with_dequantised_weights(usual, ours)
    for padding in ((3, 0, 9), (0,)):
        assert_greedy_like(usual, ours, request(device, padding), 0.5)
    with torch.no_grad():
        tokens = request(device)["input_ids"][:1]
        got, expected = compiled(ours.forward)(tokens).logits.float(), usual(tokens).logits
        assert (got - expected).norm() <= (1e-4 if device == "cpu" else 0.05) * expected.norm()
    with pytest.raises(RuntimeError, match="save the model before"):
        ours.state_dict()


@torch.no_grad()
def test_code_that_reads_a_quantised_layer_s_weight():
    usual, x = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 3, 32)
    ours = rl.accelerate(copy.deepcopy(usual), quantize="int8")
    assert type(ours.linear1) is QuantizedLinear
    assert_close(ours.forward(x), with_dequantised_weights(usual, ours)(x))


def test_a_quantised_model_moves_and_casts(device):
    usual, _ = model_pair("llama")
    ours = rl.accelerate(copy.deepcopy(usual), quantize="fp8_e4m3")
    usual = with_dequantised_weights(usual, ours)
    ours.generate(**request())
    assert_greedy_like(usual.to(device, torch.float16), ours.to(device, torch.float16), request(device), 0.05)


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "W8A16"])
def test_a_checkpoint_of_compressed_tensors(scheme, tmp_path, caplog, monkeypatch):
    pytest.importorskip("compressed_tensors")
    model_pair("llama", intermediate_size=128)[0].save_pretrained(tmp_path / "plain")
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda _: transformers.GenerationConfig()
    )
    runpy.run_path(ROOT / "examples/quantized_checkpoint.py")["quantize_into"](
        tmp_path, tmp_path / "plain", scheme
    )
    usual, ours = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32) for _ in range(2)
    )
    assert_greedy_like(usual, rl.accelerate(ours), request())
    assert sum(type(layer) is QuantizedLinear for layer in ours.modules()) == 14
    assert not reasons(caplog)


class Gptq(torch.nn.Module):
    """A layer as GPTQ's loaders leave it. Its stored zero points are `shift` below the real ones."""

    def __init__(self, layer, shift):
        super().__init__()
        self.out_features, self.in_features, self.bias = *layer.weight.shape, None
        codes = (layer.weight.detach().T / 0.04 + 8).round().clamp(0, 15).int()
        self.register_buffer("qweight", sum(codes[i::8] << 4 * i for i in range(8)))
        self.register_buffer(
            "qzeros", torch.full((1, self.out_features // 8), 0x11111111 * (8 - shift)).to(torch.int32)
        )
        self.register_buffer("scales", torch.full((1, self.out_features), 0.04))
        self.real = [(codes - 8) * 0.04]

    def forward(self, x):
        return x @ self.real[0]


@pytest.mark.parametrize("shift", [0, 1, 2])
def test_gptq_layers_are_taken_only_if_their_tensors_mean_what_they_compute(shift, caplog):
    usual, _ = model_pair("llama")
    usual.config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": -1}
    mlp = usual.model.layers[0].mlp
    mlp.up_proj = Gptq(mlp.up_proj, shift).eval()
    ours = rl.accelerate(copy.deepcopy(usual))
    assert (
        (type(ours.model.layers[0].mlp.up_proj) is QuantizedLinear)
        == (shift < 2)
        != ("no longer in the checkpoint's layout" in caplog.text)
    )
    assert_greedy_like(usual, ours, request())
    caplog.clear()


def test_block_fp8_layers_and_experts(device):
    from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 32}
    usual, _ = model_pair("qwen3_moe", device, **sizes)
    ours = copy.deepcopy(usual)
    ours.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    for name, layer in {
        "mlp.experts": FP8Experts(ours.config, block_size=(128, 128)),
        "self_attn.o_proj": FP8Linear(128, 128, block_size=(128, 128)),
    }.items():
        for part, plain in usual.model.layers[0].get_submodule(name).named_parameters():
            weight = rl.quantize(plain.detach(), "fp8_e4m3", block=(128, 128))
            getattr(layer, part).data, getattr(layer, f"{part}_scale_inv").data = weight.data, weight.scales
            plain.data.copy_(rl.dequantize(weight))
        ours.model.layers[0].set_submodule(name, layer)
    rl.accelerate(ours.eval())
    assert type(ours.model.layers[0].mlp.experts) is QuantizedExperts
    assert_greedy_like(usual, ours, request(device), 0.5)
