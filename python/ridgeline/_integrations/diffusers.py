"""What `accelerate` does to a model of diffusers."""

import re
from typing import Any

import torch

from ridgeline._integrations.compiled_modules import compile_module
from ridgeline._integrations.fp8_linear import Fp8Linear
from ridgeline._integrations.transformers.quantization import quantize_layers

# Compiling one block for all its repeats takes seconds, where the whole model takes minutes. It is as fast
# only if little lies outside the blocks.
_LEAST_SHARE_IN_BLOCKS = 0.85
_LEAST_BLOCKS = 8
_LAYOUTS = {torch.nn.Conv2d: torch.channels_last, torch.nn.Conv3d: torch.channels_last_3d}
# These layers see one row for each image, or are adapters.
_KEPT_IN_16_BITS = re.compile(r"norm|mod(\.|$|ulation)|emb|ada|lora_")
_FP8_ALIGNMENT = 16


def _is_autoencoder(model: Any) -> bool:
    return isinstance(getattr(model, "decoder", None), torch.nn.Module) and hasattr(model, "decode")


def _size(*modules: Any) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _parts_to_compile(model: Any) -> list[Any]:
    if _is_autoencoder(model):
        return [part for part in (getattr(model, "encoder", None), model.decoder) if part is not None]
    if isinstance(getattr(model, "nets", None), torch.nn.ModuleList):
        return [part for net in model.nets for part in _parts_to_compile(net)]
    names = getattr(model, "_repeated_blocks", None) or ()
    blocks = [module for module in model.modules() if type(module).__name__ in names]
    is_unet = hasattr(model, "down_blocks")
    return (
        blocks
        if len(blocks) >= _LEAST_BLOCKS
        and not is_unet
        and _size(*blocks) >= _LEAST_SHARE_IN_BLOCKS * _size(model)
        else [model]
    )


def _fetches_weights(module: Any) -> bool:
    """Sequential and group offloading fetch a layer's weights in a hook."""
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
    return bool(getattr(vars(module).get("_hf_hook"), "offload", False)) or "group_offloading" in hooks


def _keep_lengths_static(arguments: Any) -> None:
    """A causal VAE pads by the length of its cache. That has few values, so each gets a graph."""
    for video in torch.utils._pytree.tree_leaves(arguments):
        if torch.is_tensor(video) and video.ndim == 5:
            torch._dynamo.mark_static(video, 2)


def _compile(part: Any, **options: bool) -> None:
    """Offloading may be switched on or off later, so each call looks for it."""
    compile_module(part, **options)
    compiled = part._compiled_call_impl
    watched = [part, *part.children(), *[module for module in part.modules() if module._parameters][:1]]

    def call(*arguments: Any, **keywords: Any) -> Any:
        if "feat_cache" in keywords:
            _keep_lengths_static((arguments, keywords))
        return (part._call_impl if any(map(_fetches_weights, watched)) else compiled)(*arguments, **keywords)

    part._compiled_call_impl = call


def _refuse_to_fuse(*_arguments: Any, **_keywords: Any) -> None:
    raise RuntimeError("ridgeline: a quantised model cannot fuse or unfuse a LoRA; do that before accelerate")


def quantize_to_fp8(model: Any) -> None:
    """Takes the layers inside lists of blocks, and so leaves the embedders and the output layer."""
    layers = {
        layer
        for blocks in model.modules()
        if isinstance(blocks, torch.nn.ModuleList)
        for name, layer in blocks.named_modules()
        if type(layer) is torch.nn.Linear and name.count(".") > 0 and not _KEPT_IN_16_BITS.search(name)
    }
    if any(layer.weight.is_meta or _fetches_weights(layer) for layer in layers):
        raise ValueError(
            "accelerate: the model's weights are offloaded layer by layer; quantise before enabling that"
        )
    for layer in layers:
        if layer.weight.dtype in (torch.float16, torch.bfloat16, torch.float32) and not any(
            size % _FP8_ALIGNMENT for size in layer.weight.shape
        ):
            Fp8Linear.convert(layer)


def accelerate_model(model: Any, freeze: bool, quantize: str | None) -> None:
    for module in model.modules():
        for kind, layout in _LAYOUTS.items():
            if isinstance(module, kind) and type(module.weight) is torch.nn.Parameter:
                module.weight.data = module.weight.data.contiguous(memory_format=layout)
    quantize = None if _is_autoencoder(model) else quantize
    if quantize == "fp8_e4m3":
        quantize_to_fp8(model)
    elif quantize is not None:
        for blocks in model.children():
            if isinstance(blocks, torch.nn.ModuleList):
                quantize_layers(blocks, quantize)
    if quantize is not None:
        # PEFT would stop at the first quantised layer, with the layers before it already changed.
        model.fuse_lora = model.unfuse_lora = _refuse_to_fuse
    for part in _parts_to_compile(model):
        _compile(
            part, freeze=freeze, channels_last=_is_autoencoder(model), fp8_attention=quantize == "fp8_e4m3"
        )
