"""attn_implementation="ridgeline" in Hugging Face transformers."""

import pytest

import ridgeline
from harness.process import run_python

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
GROUPED = {**SMALL, "num_key_value_heads": 2, "head_dim": 16}


def test_a_pretrained_model_writes_the_same_text(monkeypatch):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The ridge", "On the morning after the storm, the climbers went out and"]
    batch = tokenizer(prompts, return_tensors="pt", padding=True)

    def generate(implementation):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=implementation, dtype=torch.float32
        )
        return model.generate(
            **batch, max_new_tokens=30, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )

    expected = generate("sdpa")
    calls = []
    monkeypatch.setattr(
        "ridgeline._transformers.attention",
        lambda *arrays, **settings: calls.append(1) or ridgeline.attention(*arrays, **settings),
    )
    assert tokenizer.batch_decode(generate("ridgeline")) == tokenizer.batch_decode(expected)
    assert len(calls) == 6 * 30


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 5}),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 1.0}),
        ("gpt_oss", {"sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_decoders_match_eager_attention(device, kind, settings, padded, cache):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **GROUPED, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="ridgeline")
    model.to(device).eval()
    tokens = torch.randint(3, 99, (2, 12), device=device)
    mask = torch.ones_like(tokens)
    mask[0, :4] = int(not padded)

    def logits():
        return model.generate(
            tokens,
            attention_mask=mask,
            max_new_tokens=4,
            do_sample=False,
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits

    got = logits()
    model.set_attn_implementation("eager")
    torch.testing.assert_close(got, logits(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padded", [False, True])
def test_an_encoder_matches_eager_attention(device, padded):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("bert", **SMALL)
    model = transformers.AutoModel.from_config(config, attn_implementation="ridgeline").to(device).eval()
    tokens = torch.randint(3, 99, (2, 12), device=device)
    mask = torch.ones_like(tokens)
    mask[0, 8:] = int(not padded)
    got = model(tokens, mask).last_hidden_state
    model.set_attn_implementation("eager")
    torch.testing.assert_close(got, model(tokens, mask).last_hidden_state, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_either_can_be_imported_first(order):
    imports = ["import ridgeline", "from transformers import AttentionInterface"][::order]
    assert run_python("\n".join([*imports, "print('ridgeline' in AttentionInterface())"])) == "True"
