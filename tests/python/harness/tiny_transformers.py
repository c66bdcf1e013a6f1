"""Any architecture of transformers in tiny form, made by shrinking its default configuration."""

import copy
import dataclasses

import torch
import transformers

VOCABULARY = 128
# A model with more parameters than this has a size that the table below lacks.
MOST_PARAMETERS = 20_000_000

# Windows, chunks and top-k selections are shorter than the tests' sequences, so that they hide keys.
NAMES_BY_SIZE = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input
        encoder_hash_byte_group_vocab ngram_vocab_size_base""",
    64: """hidden_size d_model n_embd emb_dim dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        lru_width input_embedding_size output_embedding_size out_hidden_size mamba_d_ssm hidden_size_global
        adapter_in_dim adapter_out_dim adapter_input_size""",
    32: """intermediate_size moe_intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff dff d_inner
        ffn_hidden_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size dim_ff
        intermediate_size_mlp dense_intermediate_size moe_shared_expert_intermediate_size mlp_dim
        shared_experts_intermediate_size""",
    16: """head_dim d_kv d_head dim_head kv_channels global_head_dim swa_head_dim v_head_dim q_lora_rank
        kv_lora_rank o_lora_rank index_head_dim indexer_head_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim hidden_size_per_layer_input mamba_d_state state_size ssm_state_size mamba_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_chunk_size
        chunk_size""",
    5: """sliding_window sliding_window_size attention_chunk_size attention_window_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads num_experts
        num_local_experts n_routed_experts moe_num_experts zero_expert_num index_topk indexer_budget""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads o_groups num_experts_per_tok
        num_experts_per_token moe_topk moe_k top_k_experts index_block_size index_topk_blocks
        indexer_compress_ratio""",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace""",
}
SIZES = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
DEPTHS = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers
    num_encoder_layers depth""".split()  # noqa: SIM905

INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 2}
# The last two layers share the first two's keys, and run only on the queries in logits_to_keep.
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
# Shrinking alone leaves these architectures inconsistent, or without the layers that matter here.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_text": SHARED_KEYS,
    "gemma4_unified_text": SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8, "head_dim": 16},
    "qwen4_exp_text": {**INDEXER, "indexer_budget": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
}


def shrink(config):
    """Keywords for a tiny configuration of the same class, with one layer of each kind that `config` has."""
    fields = {field.name for field in dataclasses.fields(config)}
    values = {name: value for name, value in vars(config).items() if name in fields}
    depth = next((values[name] for name in DEPTHS if type(values.get(name)) is int), None)
    per_layer = {
        name: value
        for name, value in values.items()
        if isinstance(value, list | tuple) and len(value) == depth
    }
    kinds = [repr(kind) for kind in zip(*per_layer.values(), strict=True)]
    layers = sorted({kinds.index(kind) for kind in kinds})[:4]
    layers = layers * 2 if len(layers) == 1 else layers or [0, 1]

    settings = {name: [value[layer] for layer in layers] for name, value in per_layer.items()}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**shrink(value))
        elif type(value) is not int:
            continue
        elif name in DEPTHS:
            settings[name] = len(layers)
        elif name in SIZES:
            settings[name] = min(value, SIZES[name])
        elif name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            settings[name] = 0 if name == "pad_token_id" else 2
    if "kv_lora_rank" in values or values.get("num_key_value_heads", 0) is None:
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
    if "qk_rope_head_dim" in values:
        settings.pop("head_dim", None)
    if "head_dim" in values and values["head_dim"] is None:
        settings["head_dim"] = SIZES["head_dim"]
    return settings | SETTINGS.get(config.model_type, {})


def tiny_config(kind, **settings):
    default = transformers.AutoConfig.for_model(kind)
    return type(default)(**shrink(default) | settings)


def language_model_config(kind):
    """An encoder that can also be a language model is told to be one."""
    default = transformers.AutoConfig.for_model(kind)
    either = hasattr(default, "is_decoder") and not default.is_encoder_decoder
    return tiny_config(kind, **{"is_decoder": True} if either else {})


def build(automatic, config, implementation):
    """The weights are the same for every implementation, and large enough for attention to matter."""
    with torch.device("meta"):
        size = automatic.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{config.model_type} still has {size} parameters")
    torch.manual_seed(0)
    model = automatic.from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1 and parameter.is_floating_point():
                parameter.normal_(std=0.1)
    return model.eval()


def language_model_calls(device):
    """Ways to call a causal language model. Each gives the logits at the tokens that are not padding."""
    tokens = torch.randint(3, 96, (2, 12), generator=torch.Generator().manual_seed(0)).to(device)
    full = torch.ones_like(tokens)
    left, right = full.clone(), full.clone()
    left[0, :3] = 0
    right[0, -3:] = 0
    packed = torch.tensor([[*range(5), *range(7)]], device=device)

    def padded(mask):
        return lambda model: model(input_ids=tokens, attention_mask=mask, use_cache=False).logits[mask.bool()]

    def generate(mask, **settings):
        return lambda model: torch.stack(
            model.generate(
                input_ids=tokens,
                attention_mask=mask,
                max_new_tokens=2,
                min_new_tokens=2,
                do_sample=False,
                pad_token_id=0,
                disable_compile=True,
                output_logits=True,
                return_dict_in_generate=True,
                **settings,
            ).logits
        )

    def continued(model):
        first = model(input_ids=tokens[:, :8], attention_mask=full[:, :8], use_cache=True)
        name = "cache" if "cache" in first else "past_key_values"
        return model(
            input_ids=tokens[:, 8:], attention_mask=full, use_cache=True, **{name: first[name]}
        ).logits

    return {
        "no mask": lambda model: model(input_ids=tokens, use_cache=False).logits.flatten(0, 1),
        "no padding": padded(full),
        "left padding": padded(left),
        "right padding": padded(right),
        "packed": lambda model: model(input_ids=tokens[:1], position_ids=packed, use_cache=False).logits,
        "logits_to_keep": lambda model: model(input_ids=tokens, attention_mask=full, logits_to_keep=3).logits,
        "several tokens after a cache": continued,
        "dynamic cache": generate(full),
        "dynamic cache with padding": generate(left),
        "static cache": generate(full, cache_implementation="static"),
    }
