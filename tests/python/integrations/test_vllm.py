"""A real vLLM engine, with the plug-in, gives the log-probabilities that transformers gives in float32."""

import copy
import gc
import json
import os
from types import SimpleNamespace

import pytest

import ridgeline as rl

pytestmark = pytest.mark.vllm

# The first is longer than a step's budget, so it comes in chunks, beside the others' decoding.
PROMPTS = [list(range(3, 48)), [7, 8, 9], [*range(3, 36), 200, 201]]
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 256,
    "initializer_range": 0.05,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}


@pytest.fixture(autouse=True)
def torch():
    os.environ["VLLM_RIDGELINE"] = "1"
    import torch

    import harness.vllm_engine  # noqa: F401

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    return torch


def saved_model(folder, model_type, **settings):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "bias" in name:
            parameter += torch.randn_like(parameter) * (1 if "sinks" in name else 0.1)
        if name.endswith(("mlp.gate.weight", "router.weight")):
            parameter *= 4  # Rounding then seldom decides which expert is chosen.
    model.bfloat16().save_pretrained(folder)
    return reference(folder)


def reference(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def quantized_model(folder, quantize, model_type="llama", **settings):
    """Quantises every projection of a saved model, and returns a plain model with the same real weights."""
    from safetensors.torch import load_file, save_file

    saved_model(folder, model_type, **settings)
    file, stored = folder / "model.safetensors", {}
    real = load_file(file)
    for name, weight in real.items():
        if name.endswith("_proj.weight"):
            tensors, config, values = quantize(weight.float())
            stored |= {
                name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in tensors.items()
            }
            real[name] = values.detach().float().contiguous()
        else:
            stored[name] = weight
    save_file(real, file, {"format": "pt"})
    model = reference(folder)
    file.unlink()  # The reference may still map it.
    save_file(stored, file, {"format": "pt"})
    described = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(described | {"quantization_config": config}))
    return model


def layers_by_owner(model):
    from ridgeline._integrations.vllm import plugin, report

    return report.layers_by_owner(model, plugin.PARTS)


def assert_serves_like(model, folder, allowance=2, **settings):
    """The error may be so many times that of transformers in bfloat16.

    Returns the kinds of layers that ridgeline took, and those that it left.
    """
    import torch
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    from harness.vllm_engine import ENGINE_SETTINGS

    engine = vllm.LLM(str(folder), **ENGINE_SETTINGS | settings)
    try:
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=3, logprobs=4, ignore_eos=True, detokenize=False
        )
        results = engine.generate(
            [{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False
        )
        taken, left = engine.apply_model(layers_by_owner)[0]
    finally:
        engine.llm_engine.engine_core.shutdown()
        del engine
        gc.collect()
        cleanup_dist_env_and_memory()
    errors, usual_error, rounded = [], 0, copy.deepcopy(model).bfloat16()
    for prompt, result in zip(PROMPTS, results, strict=True):
        (output,) = result.outputs
        tokens = torch.tensor([[*prompt, *output.token_ids]])
        expected, usual = (
            each(tokens).logits[0, len(prompt) - 1 :].float().log_softmax(-1) for each in (model, rounded)
        )
        usual_error = max(usual_error, (usual - expected).abs().max())
        errors += [
            abs(expected[step, token] - found.logprob)
            for step, likeliest in enumerate(output.logprobs)
            for token, found in likeliest.items()
        ]
    assert len(errors) == len(PROMPTS) * 3 * 4
    assert max(errors) <= allowance * usual_error
    return set(taken), set(left)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": True, "head_dim": 32}),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}),
        ("qwen3_moe", EXPERTS),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}),
    ],
)
def test_every_layer_of_a_16_bit_model_is_taken(tmp_path, model_type, settings):
    taken, left = assert_serves_like(saved_model(tmp_path, model_type, **settings), tmp_path)
    assert {"attention", "linear (unquantised)"} <= taken
    assert not left


def fp8(block, static=False):
    def quantize(weight):
        import torch

        # vLLM quantises a fused layer's parts again unless their scales agree.
        scale = None if block else torch.tensor(2.0**-10)
        quantized = rl.quantize(weight, "fp8_e4m3", block=block or (-1, -1), scale=scale)
        tensors = {"weight": quantized.data}
        tensors |= {"weight_scale_inv": quantized.scales} if block else {"weight_scale": scale}
        tensors |= {"input_scale": torch.tensor(2.0**-5)} if static else {}
        config = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
        config |= {
            "weight_block_size": block,
            "ignored_layers": [f"model.layers.{i}.mlp.gate" for i in range(2)],
        }
        return tensors, config, rl.dequantize(quantized)

    return quantize


def compressed(preset, format):
    def quantize(weight):
        from harness import checkpoints

        # vLLM keeps one global scale for the parts of a fused layer.
        weight = weight.clamp(-0.125, 0.125)
        tensors, config, values = checkpoints.compressed(preset, weight)
        if "input_global_scale" in tensors:
            tensors["input_global_scale"].fill_(1)
        return tensors, config | {"format": format, "ignore": ["lm_head", "re:.*mlp.gate$"]}, values

    return quantize


def packed(tool, **settings):
    def quantize(weight):
        from harness import checkpoints

        tensors, config, values = getattr(checkpoints, tool)(shape=tuple(weight.shape), **settings)
        return tensors, config | {"desc_act": False}, values

    return quantize


SCHEMES = {
    "fp8 by blocks": (fp8((128, 128)), "FP8 block"),
    "fp8 static": (fp8(None, static=True), "FP8"),
    "fp8 by rows": (compressed("FP8_DYNAMIC", "float-quantized"), "FP8"),
    "gptq": (packed("gptq", symmetric=True), "INT4"),
    "w8a16": (compressed("W8A16", "pack-quantized"), "INT8"),
    "awq": (packed("awq", group=64), "INT4"),
    "w4a16 with zeros": (compressed("W4A16_ASYM", "pack-quantized"), "INT4"),
    "mxfp4": (compressed("MXFP4A16", "mxfp4-pack-quantized"), "MXFP4"),
    "nvfp4": (compressed("NVFP4", "nvfp4-pack-quantized"), "NVFP4"),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantised_linear_layers(tmp_path, scheme):
    quantize, name = SCHEMES[scheme]
    taken, left = assert_serves_like(quantized_model(tmp_path, quantize), tmp_path)
    assert f"linear ({name})" in taken
    assert not left


@pytest.mark.parametrize("scheme", ["fp8 by blocks", "fp8 static", "fp8 by rows"])
def test_experts_and_long_prompts_in_fp8(tmp_path, scheme):
    """Their inputs are quantised too, with four bits fewer than bfloat16."""
    model = quantized_model(tmp_path, SCHEMES[scheme][0], "qwen3_moe", **EXPERTS | {"num_experts_per_tok": 4})
    _, left = assert_serves_like(model, tmp_path, allowance=8, max_num_batched_tokens=128)
    assert not left


def test_two_ranks_with_the_experts_split_between_them(tmp_path, torch):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    model = saved_model(tmp_path, "qwen3_moe", **EXPERTS)
    _, left = assert_serves_like(model, tmp_path, tensor_parallel_size=2, enable_expert_parallel=True)
    assert not left


def test_a_compiled_model(tmp_path):
    _, left = assert_serves_like(quantized_model(tmp_path, SCHEMES["awq"][0]), tmp_path, enforce_eager=False)
    assert not left


@pytest.mark.parametrize(
    ("ending", "gate"),
    [
        (None, "swiglu"),
        (lambda y, f: f.gelu(y[..., :8], approximate="tanh") * y[..., 8:], "geglu_tanh"),
        (lambda y, f: f.silu(y[..., 8:]) * y[..., :8], None),
        (lambda y, f: f.silu(y[..., :8]) + y[..., 8:], None),
        (lambda y, f: f.silu(y[..., :8]) * y[..., 8:] + y.sum(), None),
    ],
)
def test_only_a_whole_gate_joins_its_layer(torch, ending, gate):
    from vllm.model_executor.layers.activation import SiluAndMul

    from ridgeline._integrations.vllm import gates, operators

    def backend(module, _inputs):
        gates.fuse_gates(module)
        found.extend(node.args[2] for node in module.graph.nodes if node.target is operators.linear)
        return module.forward

    def function(x, weight):
        y = operators.linear(x, weight, None, None)
        return ending(y, torch.nn.functional) if ending else SiluAndMul.forward_native(y)

    found, inputs = [], (torch.randn(3, 32), torch.randn(16, 32))
    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(function, backend=backend)(*inputs), function(*inputs), atol=1e-4, rtol=1e-4
    )
    assert found == [gate]


def test_compiled_models_are_keyed_on_the_setting():
    from vllm import envs
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    assert "attention" in envs.compile_factors()["VLLM_RIDGELINE"]


def attention_layer(**changes):
    from ridgeline._integrations.vllm.attention import RidgelineAttentionImpl

    usual = {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto"}
    return RidgelineAttentionImpl(num_heads=2, head_size=64, scale=1, num_kv_heads=1, **usual | changes)


def test_a_decoding_step_that_is_padded_as_for_a_cuda_graph(torch):
    """The padding has a slot of -1, no keys, and a stale row of the block table."""
    layer, cache = attention_layer(), torch.zeros(3, 1, 16, 128, dtype=torch.bfloat16)
    q, k, v = (torch.randn(4, heads, 64).bfloat16() for heads in (2, 1, 1))
    layer.do_kv_cache_update(None, k, v, cache, torch.tensor([32, 16, -1]))
    batch = SimpleNamespace(
        num_actual_tokens=3,
        max_query_len=1,
        query_start_loc=torch.tensor([0, 1, 2, 2], dtype=torch.int32),
        seq_lens=torch.tensor([1, 1, 0], dtype=torch.int32),
        block_table=torch.tensor([[2], [1], [2]], dtype=torch.int32),
        causal=True,
    )
    result = layer.forward(None, q, k, v, cache, batch, torch.full_like(q, torch.nan))
    assert torch.equal(result[:2], v[:2].expand(2, 2, 64))
    assert not result[2].any()
    assert cache.any(-1).sum() == 2


@pytest.mark.parametrize("changes", [{"alibi_slopes": [1.0, 0.5]}, {"attn_type": "encoder_only"}])
def test_other_attention_goes_to_flash_attention(monkeypatch, changes):
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    monkeypatch.setattr(FlashAttentionImpl, "forward", lambda *_: "theirs")
    assert attention_layer(**changes).forward(*[None] * 5, SimpleNamespace(causal=True), None) == "theirs"
