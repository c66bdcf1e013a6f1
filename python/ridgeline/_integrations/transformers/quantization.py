"""Replaces a model's layers with quantised ones, made from its checkpoint's tensors or from its weights."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

import ridgeline
from ridgeline._integrations.quantized_layers import QuantizedExperts, QuantizedLayer, QuantizedLinear
from ridgeline._integrations.transformers.experts import gate_of, is_experts, layers_of
from ridgeline._quantized import Quantized

_log = logging.getLogger("ridgeline")

# A narrower layer is a router or the like: it holds few bytes, and its errors change choices.
_LEAST_WIDTH = 8
_K_ALIGNMENT = 32


def _layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Keeps only names, so that each layer is freed as soon as it is replaced. Children come first."""
    for name in reversed([name for name, _ in model.named_modules() if name]):
        if not isinstance(module := model.get_submodule(name), QuantizedLayer):
            yield name, module


def _biases_of(experts: Any) -> list[Any]:
    return [getattr(experts, f"{name}_bias", None) for name in layers_of(experts)]


def quantize_layers(model: Any, format: Any) -> None:
    """Leaves the output layer, routers, and any layer whose weight is shared or that has hooks."""
    owners = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    routers = {
        child
        for module in model.modules()
        if any(map(is_experts, module.children()))
        for child in module.children()
        if type(child) is torch.nn.Linear
    }

    def quantized(weight: Any) -> Quantized:
        block = (1, -1) if format.startswith("fp8") or format == "int8" else None
        if weight.ndim == 3:
            return Quantized.stack([quantized(matrix) for matrix in weight])
        return ridgeline.quantize(weight.detach(), format, block=block)

    def suits(module: Any, *weights: Any) -> bool:
        return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)) and all(
            owners[id(weight)] == 1
            and weight.dtype in (torch.bfloat16, torch.float16, torch.float32)
            and min(weight.shape[-2:]) >= _LEAST_WIDTH
            and weight.shape[-1] % _K_ALIGNMENT == 0
            for weight in weights
        )

    for name, module in _layers(model):
        if (
            type(module) is torch.nn.Linear
            and module is not head
            and module not in routers
            and suits(module, module.weight)
        ):
            model.set_submodule(
                name, QuantizedLinear(quantized(module.weight), module.bias, module.weight.dtype)
            )
        elif (
            is_experts(module)
            and (gate := gate_of(module))
            and suits(module, *(weights := [getattr(module, each) for each in layers_of(module)]))
        ):
            parts = [quantized(weight.mT if module.is_transposed else weight) for weight in weights]
            model.set_submodule(name, QuantizedExperts(parts, _biases_of(module), weights[0].dtype, gate))


def _own_tensors(module: Any) -> dict[str, Any]:
    named = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name: tensor.detach() for name, tensor in named}


def _agrees(module: Any, weight: Quantized, dtype: Any) -> bool:
    """Whether a layer computes what its tensors say. Its library may have repacked them."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, weight.shape[1], generator=generator, device="cpu").to(weight.data.device, dtype)
    expected = module(x).float()
    return bool((ridgeline.linear(x, weight, module.bias) - expected).norm() <= 0.05 * expected.norm())


def _read_linear(module: Any, config: dict[str, Any], dtype: Any) -> QuantizedLayer:
    tensors = _own_tensors(module)
    if "qweight" not in tensors:
        return QuantizedLinear(Quantized.from_checkpoint(tensors, config), module.bias, dtype)
    # GPTQ's loaders turn the first version's zero points into the second's.
    for settings in (config, {**config, "checkpoint_format": "gptq_v2"}):
        weight = Quantized.from_checkpoint(tensors, settings)
        if weight.shape == (module.out_features, module.in_features) and _agrees(module, weight, dtype):
            return QuantizedLinear(weight, module.bias, dtype)
    raise ValueError("its tensors are no longer in the checkpoint's layout")


def _read_experts(module: Any, config: dict[str, Any], dtype: Any) -> QuantizedLayer:
    if (gate := gate_of(module)) is None or getattr(module, "is_transposed", False):
        raise ValueError("its experts have an activation or a layout that ridgeline lacks")
    tensors = _own_tensors(module)
    weights = [
        Quantized.from_checkpoint(
            {key.replace(name, "weight"): tensor for key, tensor in tensors.items() if key.startswith(name)},
            config,
        )
        for name in layers_of(module)
    ]
    return QuantizedExperts(weights, _biases_of(module), dtype, gate)


def _read(module: Any, config: dict[str, Any], dtype: Any) -> QuantizedLayer:
    if hasattr(module, "_apply_gate"):
        return _read_experts(module, config, dtype)
    if (
        not hasattr(module, "in_features")
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._modules
    ):
        raise ValueError("it is more than a linear layer")
    return _read_linear(module, config, dtype)


def adopt_checkpoint(model: Any) -> None:
    """Takes over the layers that transformers has loaded quantised. Any that cannot be read stay."""
    config = model.config.quantization_config
    config = config.to_dict() if hasattr(config, "to_dict") else config
    dtype = model.get_input_embeddings().weight.dtype
    # compressed-tensors dequantises the whole model at its first call, so it gives up every layer or none.
    hook = getattr(model, "ct_decompress_hook", None)
    waiting = {}
    for name, module in _layers(model):
        is_packed = any(
            each.itemsize == 1 or each.dtype == torch.int32
            for each in _own_tensors(module).values()
            if each.ndim > 1 and each.dtype != torch.bool
        )
        if not is_packed and not hasattr(module, "quantization_scheme"):
            continue
        try:
            waiting[name] = _read(module, config, dtype)
        except (TypeError, ValueError) as error:
            _log.warning(
                "ridgeline: %s stays as transformers loaded it: %s",
                name if hook is None else f"{name}, and so the whole model,",
                error,
            )
            if hook is not None:
                return
        while waiting and hook is None:
            model.set_submodule(*waiting.popitem())
    for name, layer in waiting.items():
        model.set_submodule(name, layer)
    if hook is not None:
        hook.remove()
        del model.ct_decompress_hook
