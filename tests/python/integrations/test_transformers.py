"""attn_implementation="ridgeline" in Hugging Face transformers."""

import copy

import pytest

import ridgeline
from harness.process import run_python

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from harness.tiny_transformers import build, language_model_calls, tiny_config  # noqa: E402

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


@pytest.fixture
def calls(monkeypatch):
    """The mask and `is_causal` of each call that reaches ridgeline's attention."""
    seen = []

    def attention(*arrays, **settings):
        seen.append((arrays[3], settings["is_causal"]))
        return ridgeline.attention(*arrays, **settings)

    monkeypatch.setattr("ridgeline._integrations.transformers.attention.attention", attention)
    return seen


def language_model(kind, implementation="ridgeline", **settings):
    return build(transformers.AutoModelForCausalLM, tiny_config(kind, **settings), implementation)


def some_tokens(device="cpu"):
    return torch.randint(3, 96, (2, 12), generator=torch.Generator().manual_seed(0)).to(device)


def test_a_pretrained_model_writes_the_same_text(calls):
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


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        *["modernbert", "vit", "clip", "siglip", "t5", "bart", "llava"],
        # These encoders' layers do not say whether they are causal.
        *["splinter", "markuplm"],
        # These ask for a causal mask, but their layers say that they are not causal.
        *["pegasus_x", "paligemma"],
    ],
)
@torch.no_grad()
def test_other_families_match_eager_attention(device, calls, kind, padded):
    config = tiny_config(kind)
    inputs = {}
    if kind != "vit":
        inputs["input_ids"] = some_tokens(device)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][0, 9:] = int(not padded)
    if kind in ("vit", "clip", "siglip"):
        side = getattr(config, "vision_config", config).image_size
        inputs["pixel_values"] = torch.randn(2, 3, side, side, device=device)
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = some_tokens(device)[:, :7]
    got, expected = (
        build(transformers.AutoModel, config, name).to(device)(**inputs)[0] for name in ("ridgeline", "eager")
    )
    assert calls
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_an_encoder_that_generates_matches_eager_attention():
    generate = language_model_calls("cpu")["static cache"]
    got, expected = (generate(language_model("bert", name)) for name in ("ridgeline", "eager"))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("switched", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gpt_oss", "gemma2"])
@torch.no_grad()
def test_ordinary_decoders_need_no_mask(calls, kind, switched):
    model = language_model(kind, "eager" if switched else "ridgeline", sliding_window=64)
    if switched:
        model.set_attn_implementation("ridgeline")
    model(some_tokens())
    assert calls == [(None, True)] * 2


@torch.no_grad()
def test_a_copy_of_a_model_stays_causal():
    got = copy.deepcopy(language_model("llama"))(some_tokens()).logits
    torch.testing.assert_close(
        got, language_model("llama", "eager")(some_tokens()).logits, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_decoders_compile_to_one_graph(device, kind, padded):
    inputs = {"input_ids": some_tokens(device), "use_cache": False}
    if padded:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][0, :3] = 0
    compiled = torch.compile(language_model(kind).to(device), fullgraph=True, backend="aot_eager")
    expected = language_model(kind, "eager").to(device)(**inputs).logits
    torch.testing.assert_close(compiled(**inputs).logits, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_model_with_attention_of_its_own_says_so():
    with pytest.warns(UserWarning, match="ridgeline: .* of Bloom.* run their own eager attention"):
        model = language_model("bloom")
    assert torch.equal(model(some_tokens()).logits, language_model("bloom", "eager")(some_tokens()).logits)


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"new_feature": 1}, "the keyword new_feature"),
        ({"head_mask": torch.ones(2, 4)}, "the keyword head_mask"),
        ({"output_attentions": True}, "output_attentions=True"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 12])}, "packed sequences"),
    ],
)
def test_keywords_that_cannot_be_honoured_are_refused(keywords, reason):
    with pytest.raises(ValueError, match=f"ridgeline cannot run LlamaAttention: .*{reason}"):
        language_model("llama")(some_tokens(), **keywords)


@torch.no_grad()
def test_harmless_keywords_are_accepted():
    model, tokens = language_model("llama"), some_tokens()
    keywords = {"token_type_ids": tokens * 0, "output_hidden_states": True, "output_attentions": False}
    assert torch.equal(model(tokens, new_feature=None, **keywords).logits, model(tokens).logits)


@torch.no_grad()
def test_block_sparse_attention_is_refused():
    model = language_model(
        "minimax_m3_vl_text", sparse_attention_config={"sparse_attention_freq": [0, 1]}, layer_types=None
    )
    with pytest.raises(ValueError, match=r"ridgeline cannot run .* the keyword block_indices"):
        model(some_tokens())


def test_dropout_is_refused_in_training():
    with pytest.raises(ValueError, match=r"ridgeline cannot run .* dropout of 0\.1"):
        language_model("llama", attention_dropout=0.1).train()(some_tokens())


@pytest.mark.parametrize("order", [1, -1])
def test_either_can_be_imported_first(order):
    imports = ["import ridgeline", "from transformers import AttentionInterface"][::order]
    assert run_python("\n".join([*imports, "print('ridgeline' in AttentionInterface())"])) == "True"
