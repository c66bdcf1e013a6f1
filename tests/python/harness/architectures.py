"""Tiny networks of transformers, diffusers and timm. Each function gives a model and its keyword inputs."""

from functools import partial

import pytest
import torch

WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**WIDTHS, "vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
SEQ2SEQ = {
    **{"d_model": 32, "vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{
        f"{side}_{name}": value
        for side in ("encoder", "decoder")
        for name, value in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 48)]
    },
}


def tokens(padded=True):
    inputs = {"input_ids": torch.randint(3, 96, (2, 9))}
    return inputs | (
        {"attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long()} if padded else {}
    )


def of_transformers(kind, inputs, automatic="AutoModel", **settings):
    transformers = pytest.importorskip("transformers")
    configuration = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, automatic).from_config(configuration), inputs()


def decoder(kind, padded=True, **settings):
    return partial(of_transformers, kind, partial(tokens, padded), "AutoModelForCausalLM", **TEXT | settings)


def encoder(kind, **settings):
    return partial(of_transformers, kind, tokens, **TEXT | settings)


def vision(kind, **settings):
    return partial(of_transformers, kind, lambda: {"pixel_values": torch.randn(2, 3, 32, 32)}, **settings)


def with_decoder(**inputs):
    return lambda: {**(inputs or tokens()), "decoder_input_ids": torch.randint(3, 96, (2, 5))}


def of_diffusers(kind, shapes, **settings):
    def build():
        inputs = {
            name: torch.rand(shape) if "time" in name else torch.randn(shape)
            for name, shape in shapes.items()
        }
        return getattr(pytest.importorskip("diffusers"), kind)(**settings), inputs

    return build


def of_timm(name, side=64):
    model = pytest.importorskip("timm").create_model(name, num_classes=10)
    # As initialised, a batch norm changes nothing, and one at the end of a block zeroes that block's whole
    # residual branch.
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            for statistic in (norm.weight, norm.running_var):
                torch.nn.init.uniform_(statistic, 0.7, 1.3)
            torch.nn.init.normal_(norm.running_mean, std=0.1)
    return model, {"x": torch.randn(2, 3, side, side)}


ARCHITECTURES = {
    "llama": decoder("llama", **GROUPED),
    "qwen3": decoder("qwen3", padded=False, **GROUPED),
    "qwen3_moe": decoder(
        "qwen3_moe", **GROUPED, num_experts=4, num_experts_per_tok=4, moe_intermediate_size=16
    ),
    "mistral": decoder("mistral", **GROUPED, sliding_window=4),
    "gemma2": decoder("gemma2", **GROUPED, attn_implementation="eager"),
    "phi3": decoder("phi3"),
    "olmo2": decoder("olmo2", attn_implementation="eager"),
    "gpt2": decoder("gpt2"),
    "gpt_neox": decoder("gpt_neox", padded=False),
    "opt": decoder("opt", ffn_dim=48, word_embed_proj_dim=32),
    "bloom": decoder("bloom"),
    "falcon": decoder("falcon"),
    "bert": encoder("bert"),
    "deberta-v2": encoder("deberta-v2"),
    "modernbert": encoder("modernbert", cls_token_id=1, sep_token_id=2),
    "t5": partial(
        of_transformers,
        "t5",
        with_decoder(),
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=1,
        num_heads=4,
        vocab_size=96,
    ),
    "bart": partial(of_transformers, "bart", with_decoder(), **SEQ2SEQ),
    "whisper": partial(
        of_transformers,
        "whisper",
        with_decoder(input_features=torch.linspace(-2, 2, 320).sin().view(2, 8, 20)),
        **SEQ2SEQ,
        num_mel_bins=8,
        max_source_positions=10,
    ),
    "vit": vision("vit", **WIDTHS, image_size=32, patch_size=8),
    "clip": vision("clip_vision_model", **WIDTHS, image_size=32, patch_size=8),
    "swin": vision("swin", image_size=32, embed_dim=16, depths=[2, 1], num_heads=[2, 2], window_size=4),
    "segformer": vision(
        "segformer",
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[16, 32],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
    ),
    "autoencoder": of_diffusers(
        "AutoencoderKL",
        {"sample": (2, 3, 16, 16)},
        block_out_channels=(32, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    ),
    "unet": of_diffusers(
        "UNet2DModel",
        {"sample": (2, 3, 16, 16), "timestep": (2,)},
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ),
    "flux": of_diffusers(
        "FluxTransformer2DModel",
        {
            "hidden_states": (1, 16, 8),
            "encoder_hidden_states": (1, 8, 32),
            "pooled_projections": (1, 32),
            "timestep": (1,),
            "img_ids": (16, 3),
            "txt_ids": (8, 3),
        },
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    ),
    "sd3": of_diffusers(
        "SD3Transformer2DModel",
        {
            "hidden_states": (2, 4, 8, 8),
            "encoder_hidden_states": (2, 7, 32),
            "pooled_projections": (2, 16),
            "timestep": (2,),
        },
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        caption_projection_dim=32,
        pooled_projection_dim=16,
        pos_embed_max_size=8,
    ),
    "wan": of_diffusers(
        "WanTransformer3DModel",
        {"hidden_states": (1, 4, 2, 8, 8), "timestep": (1,), "encoder_hidden_states": (1, 7, 16)},
        num_attention_heads=2,
        attention_head_dim=24,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        ffn_dim=48,
        num_layers=1,
        rope_max_seq_len=32,
    ),
    "wan_autoencoder": of_diffusers(
        "AutoencoderKLWan",
        {"sample": (1, 3, 1, 16, 16)},
        base_dim=8,
        z_dim=16,
        dim_mult=[1, 1],
        num_res_blocks=1,
        temperal_downsample=[True],
    ),
    **{
        name: partial(of_timm, name)
        for name in ("test_resnet", "test_efficientnet", "test_convnext", "test_nfnet", "test_byobnet")
    },
    "test_vit": partial(of_timm, "test_vit", 160),
}
