"""vLLM's mixtures of experts in 16 bits and FP8. vLLM still routes the tokens, and moves them."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

import ridgeline
from ridgeline._integrations.vllm import report
from ridgeline._integrations.vllm.operators import HALF_DTYPES, plain
from ridgeline._ops.schema import Array
from ridgeline._prepared import standing_for
from ridgeline._quantized import from_parts

_ACTIVATIONS = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "swigluoai": ridgeline.SwiGLU(),
    "swigluoai_uninterleave": "swiglu",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "squared_relu",
}

# Pairs of the weights' scheme and the inputs'.
_SCHEMES = (
    (None, None),
    (keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym),
    (keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym),
    (keys.kFp8StaticTensorSym, keys.kFp8DynamicTokenSym),
    (keys.kFp8StaticTensorSym, keys.kFp8DynamicTensorSym),
    (keys.kFp8StaticTensorSym, keys.kFp8StaticTensorSym),
)


class RidgelineExperts(modular_kernel.FusedMoEExpertsModular):  # type: ignore[misc]
    """It reads the weights as vLLM lays them out for its Triton kernels, which is the checkpoints' layout."""

    expects_unquantized_inputs = True

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (weight_key, activation_key) in _SCHEMES

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in _ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(parallel: Any) -> bool:
        """The libraries for all-to-all quantise and lay out tokens for particular kernels."""
        return not parallel.use_all2all_kernels or parallel.all2all_backend == "allgather_reducescatter"

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, _rows: int, width: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, width)

    def _gate(self, activation: Any) -> dict[str, Any]:
        def setting(of_scheme: str, of_layer: str, default: float) -> float:
            values = getattr(self.quant_config, of_scheme), getattr(self.moe_config, of_layer), default
            return float(next(value for value in values if value is not None))

        name, limit = activation.value, setting("gemm1_clamp_limit", "swiglu_limit", math.inf)
        if name == "swigluoai_uninterleave":
            alpha, offset = setting("gemm1_alpha", "swiglu_alpha", 1), setting("gemm1_beta", "swiglu_beta", 0)
            return {"activation": ridgeline.SwiGLU(alpha, limit, offset)}
        if name == "silu" and limit < math.inf:
            return {"activation": ridgeline.SwiGLU(1, limit, 0)}
        return {
            "activation": _ACTIVATIONS[name],
            "gate_layout": "interleaved" if name == "swigluoai" else "first",
        }

    def _weight(self, data: Array, scales: Array | None) -> Any:
        if scales is None:
            return standing_for(plain(data))
        if self.block_shape is not None:
            return standing_for(from_parts((plain(data), plain(scales), None, "fp8_e4m3", *self.block_shape)))
        scales = scales.data.reshape(data.shape[0], -1, 1)
        return standing_for(
            from_parts((plain(data), scales, None, "fp8_e4m3", 1 if scales.shape[1] > 1 else -1, -1))
        )

    def _input_settings(self) -> dict[str, Any]:
        if self.w1_scale is None:
            return {}
        if self.a1_scale is not None and self.a2_scale is not None:
            scales = {"input_scale": plain(self.a1_scale), "hidden_scale": plain(self.a2_scale)}
            return {"quantize_input": "fp8_e4m3", **scales}
        return {"quantize_input": "fp8_e4m3", "input_block": None if self.block_shape else (1, -1)}

    def apply(
        self,
        output: Array,
        hidden_states: Array,
        w1: Array,
        w2: Array,
        topk_weights: Array,
        topk_ids: Array,
        activation: Any,
        expert_map: Array | None,
        apply_router_weight_on_input: bool,
        **_workspaces_and_counts: Any,
    ) -> None:
        if getattr(self, "post_gemm2_hook", None) is not None:
            raise RuntimeError(
                "ridgeline: this model sums its experts' results in a kernel of its own. "
                "Leave them to vLLM with VLLM_RIDGELINE=linear,attention,norms."
            )
        if expert_map is not None:  # An id of -1 marks padding, and would index the map from its end.
            topk_ids = expert_map[topk_ids].masked_fill_(topk_ids < 0, -1)
        ridgeline.moe(
            hidden_states,
            self._weight(w1, self.w1_scale),
            self._weight(w2, self.w2_scale),
            topk_ids,
            torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
            b_gate_up=plain(self.w1_bias),
            b_down=plain(self.w2_bias),
            out=output,
            **self._gate(activation),
            **self._input_settings(),
        )


def _refusal(config: Any, weight_key: Any, activation_key: Any) -> str | None:
    if config.moe_backend != "auto":
        return f"--moe-backend is {config.moe_backend}"
    if config.in_dtype not in HALF_DTYPES:
        return "its input is not in 16 bits"
    if config.hidden_dim % 16 != 0 or config.intermediate_size_per_partition % 16 != 0:
        return "its sizes are not multiples of 16"
    supported, reason = RidgelineExperts.is_supported_config(
        RidgelineExperts, config, weight_key, activation_key, RidgelineExperts.activation_format()
    )
    return None if supported else f"ridgeline's {reason}"


def _choose_first(module: Any, name: str, layout: Any, refusal: Callable[..., str | None]) -> None:
    """Wraps one of vLLM's functions that choose a kernel, also where a module has imported it by name."""
    usual = getattr(module, name)

    @functools.wraps(usual)
    def select(*arguments: Any, **keywords: Any) -> Any:
        if (reason := refusal(*arguments, **keywords)) is None:
            return layout, RidgelineExperts
        report.leave("a layer of experts", reason)
        return usual(*arguments, **keywords)

    for module_name, importer in tuple(sys.modules.items()):
        if module_name.startswith("vllm.") and getattr(importer, "__dict__", {}).get(name) is usual:
            setattr(importer, name, select)


def install() -> None:
    _choose_first(
        unquantized,
        "select_unquantized_moe_backend",
        unquantized.UnquantizedMoeBackend.TRITON,
        lambda moe_config: _refusal(moe_config, None, None),
    )
    _choose_first(
        fp8,
        "select_fp8_moe_backend",
        fp8.Fp8MoeBackend.TRITON,
        lambda config, weight_key, activation_key, allow_vllm_cutlass=False: _refusal(
            config, weight_key, activation_key
        ),
    )
