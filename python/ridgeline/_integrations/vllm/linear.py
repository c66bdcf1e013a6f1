"""vLLM's linear layers and output heads. vLLM still loads, shards and reduces them."""

import functools
from typing import Any

from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from ridgeline._integrations.vllm import gates, operators, quantized_kernels
from ridgeline._ops.schema import Array

PLAIN_METHODS = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)


def takes_plain_weight(layer: Any) -> bool:
    return bool(layer.weight.dim() == 2 and layer.weight.dtype in operators.HALF_DTYPES)


def _take_over(method_class: Any) -> None:
    """16-bit layers have no registry of kernels."""
    usual = method_class.apply

    @functools.wraps(usual)
    def apply(method: Any, layer: Any, x: Array, bias: Array | None = None) -> Array:
        if takes_plain_weight(layer) and x.dtype == layer.weight.dtype:
            return operators.linear(x, layer.weight, None, bias)
        return usual(method, layer, x, bias)

    method_class.apply = apply


def install() -> None:
    for method_class in PLAIN_METHODS:
        _take_over(method_class)
    quantized_kernels.install()
    gates.install()
