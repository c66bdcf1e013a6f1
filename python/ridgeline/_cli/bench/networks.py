"""The networks of the `models` suite, from diffusers, transformers and timm, with random weights."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ridgeline._cli.bench.libraries import Library
from ridgeline._cli.bench.workload import Operands
from ridgeline._ops.schema import Array

_VOCABULARY = 151936


@dataclass(frozen=True)
class Network:
    build: Callable[[], Any]
    shapes: dict[str, tuple[int, ...]]  # The shape of each input, by name.
    call: Callable[..., Array]  # Takes the model and the inputs.
    flops: float
    parameters: float


def _of_diffusers(kind: str, **configuration: Any) -> Callable[[], Any]:
    return lambda: getattr(importlib.import_module("diffusers"), kind)(**configuration)


def _of_transformers(kind: str, **configuration: Any) -> Callable[[], Any]:
    def build() -> Any:
        model = getattr(importlib.import_module("transformers"), kind)
        return model(model.config_class(**configuration))

    return build


def _decoder_of(autoencoder: Callable[[], Any]) -> Callable[[], Any]:
    def build() -> Any:
        model = autoencoder()
        model.forward, model.encoder = model.decode, None
        return model

    return build


def _two_linear_layers(*between: str) -> Network:
    def build() -> Any:
        from torch import nn

        return nn.Sequential(
            nn.Linear(256, 768), *(getattr(nn, name)() for name in between), nn.Linear(768, 256)
        )

    return Network(build, {"rows": (1 << 20, 256)}, lambda model, rows: model(rows), 8.25e11, 3.9e5)


def _first_result(model: Any, **inputs: Any) -> Array:
    return model(**inputs, return_dict=False)[0]


def _call_unet(model: Any, sample: Array, timestep: Array, text: Array, **added: Array) -> Array:
    return model(sample, timestep, text, added_cond_kwargs=added or None, return_dict=False)[0]


def _unet(side: int, flops: float, parameters: float, **configuration: Any) -> Network:
    """Describes a UNet with a batch of two, for classifier-free guidance."""
    shapes = {
        "sample": (2, 4, side, side),
        "timestep": (),
        "text": (2, 77, configuration["cross_attention_dim"]),
    }
    if "addition_embed_type" in configuration:
        shapes |= {"text_embeds": (2, 1280), "time_ids": (2, 6)}
    return Network(
        _of_diffusers("UNet2DConditionModel", **configuration), shapes, _call_unet, flops, parameters
    )


def _language_model(kind: str, flops: float, parameters: float, **configuration: Any) -> Network:
    """Describes the prefill of 2048 tokens, which keeps only the last token's logits, as generation does."""
    build = _of_transformers(kind, vocab_size=_VOCABULARY, head_dim=128, **configuration)
    return Network(
        build, {"input_ids": (1, 2048)}, partial(_first_result, logits_to_keep=1), flops, parameters
    )


def _classifier(name: str, flops: float, parameters: float, **settings: Any) -> Network:
    def build() -> Any:
        return importlib.import_module("timm").create_model(name, **settings)

    return Network(build, {"x": (64, 3, 224, 224)}, lambda model, x: model(x), flops, parameters)


NETWORKS = {
    "sd15": _unet(64, 1.607e12, 8.6e8, cross_attention_dim=768),
    "sdxl": _unet(
        128,
        13.52e12,
        2.57e9,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    ),
    "vae": Network(
        _decoder_of(
            _of_diffusers(
                "AutoencoderKL",
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                block_out_channels=(128, 256, 512, 512),
                layers_per_block=2,
            )
        ),
        {"z": (1, 4, 64, 64)},
        _first_result,
        2.51e12,
        4.9e7,
    ),
    "two linear layers": _two_linear_layers(),
    "mlp with gelu": _two_linear_layers("GELU"),
    "vit-b/16": _classifier("vit_base_patch16_224", 2.25e12, 8.66e7),
    "resnet-50": _classifier("resnet50", 5.23e11, 2.56e7, zero_init_last=False),
    "flux, 6 blocks": Network(
        _of_diffusers("FluxTransformer2DModel", num_layers=2, num_single_layers=4, guidance_embeds=True),
        {
            "hidden_states": (1, 4096, 64),
            "encoder_hidden_states": (1, 512, 4096),
            "pooled_projections": (1, 768),
            "timestep": (1,),
            "guidance": (1,),
            "img_ids": (4096, 3),
            "txt_ids": (512, 3),
        },
        _first_result,
        7.84e12,
        1.31e9,
    ),
    "wan, 2 blocks": Network(
        _of_diffusers("WanTransformer3DModel", num_attention_heads=12, ffn_dim=8960, num_layers=2),
        {"hidden_states": (1, 16, 21, 60, 104), "timestep": (1,), "encoder_hidden_states": (1, 512, 4096)},
        _first_result,
        1.889e13,
        1.19e8,
    ),
    "wan's vae": Network(
        _decoder_of(_of_diffusers("AutoencoderKLWan")),
        {"z": (1, 16, 2, 60, 104)},
        _first_result,
        1.78e13,
        7.3e7,
    ),
    "qwen3-0.6b, 8 layers": _language_model(
        "Qwen3ForCausalLM",
        6.5e11,
        2.81e8,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
    "qwen3-30b-a3b, 4 layers": _language_model(
        "Qwen3MoeForCausalLM",
        1.07e12,
        3.11e9,
        hidden_size=2048,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=4,
        norm_topk_prob=True,
    ),
    "tiny": _unet(
        16,
        4e8,
        8e5,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(32, 64),
        layers_per_block=1,
        cross_attention_dim=32,
    ),
}


def _channels_last(tensor: Any) -> Any:
    import torch

    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim, torch.preserve_format)
    return tensor.to(memory_format=layout)


def build(name: str, device: Any, dtype: Any) -> Any:
    import torch

    with torch.device(device):
        model = NETWORKS[name].build()
    torch.nn.Module.to(model, dtype)
    for parameter in model.parameters():
        parameter.data = _channels_last(parameter.data)
    return model.eval().requires_grad_(False)


def inputs_of(name: str, library: Library, dtype: str) -> Operands:
    def sampled(role: str, shape: tuple[int, ...]) -> Array:
        if role == "input_ids":
            return library.normal(shape, "float32", _VOCABULARY).long() % _VOCABULARY
        if role == "timestep" and not shape:
            return library.integers([500])[0]
        array = library.normal(shape, dtype)
        return _channels_last(array) if role == "x" else array

    return {role: sampled(role, shape) for role, shape in NETWORKS[name].shapes.items()}
