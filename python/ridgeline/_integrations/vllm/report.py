"""Logs which of a model's layers run on ridgeline, and which stay with vLLM."""

import functools
from collections import Counter
from collections.abc import Collection
from typing import Any

from vllm.logger import init_logger

# vLLM prints only the loggers under its own name.
logger = init_logger("vllm.plugins.ridgeline")


def leave(what: str, reason: str) -> None:
    logger.info_once("ridgeline leaves %s to vLLM, since %s", what, reason)


def _linear_layer(layer: Any, parts: Collection[str]) -> tuple[str, bool]:
    from ridgeline._integrations.vllm import linear, quantized_kernels

    method = layer.quant_method
    if isinstance(method, linear.PLAIN_METHODS):
        applies = any(type(method).apply is plain.apply for plain in linear.PLAIN_METHODS)
        return "linear (unquantised)", "linear" in parts and applies and linear.takes_plain_weight(layer)
    holder = getattr(layer, "scheme", method)
    for kernel in vars(holder).values():
        if isinstance(kernel, quantized_kernels.Kernel) and kernel.usual is None:
            return f"linear ({kernel.format_name})", True
    return f"linear ({type(holder).__name__})", False


def _kind_and_owner(layer: Any, parts: Collection[str]) -> tuple[str, bool] | None:
    """What kind of layer it is, and whether ridgeline runs it."""
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    if isinstance(layer, LinearBase | ParallelLMHead):
        return _linear_layer(layer, parts)
    if isinstance(layer, RoutedExperts):
        experts = getattr(layer.quant_method, "experts_cls", None)
        return f"experts ({type(layer.quant_method).__name__})", getattr(
            experts, "__name__", ""
        ) == "RidgelineExperts"
    if isinstance(layer, AttentionLayerBase):
        return "attention", getattr(getattr(layer, "impl", None), "refusal", "") is None
    if isinstance(layer, RMSNorm):
        return "RMS norm", "norms" in parts and layer.variance_size_override is None
    return None


def layers_by_owner(model: Any, parts: Collection[str]) -> tuple[Counter[str], Counter[str]]:
    """Counts the kinds of layers that ridgeline takes, and those that it leaves."""
    found = [each for layer in model.modules() if (each := _kind_and_owner(layer, parts)) is not None]
    return Counter(kind for kind, taken in found if taken), Counter(
        kind for kind, taken in found if not taken
    )


def install(parts: Collection[str]) -> None:
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    usual = BaseModelLoader.load_model

    @functools.wraps(usual)
    def load_model(*arguments: Any, **keywords: Any) -> Any:
        model = usual(*arguments, **keywords)
        taken, left = (
            ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none"
            for counts in layers_by_owner(model, parts)
        )
        logger.info("ridgeline takes these layers: %s. It leaves to vLLM: %s.", taken, left)
        return model

    BaseModelLoader.load_model = load_model
