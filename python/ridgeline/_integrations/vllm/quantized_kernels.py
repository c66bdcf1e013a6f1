"""Kernels for vLLM's quantised linear layers. Each goes first in vLLM's list for its format."""

from typing import Any

import torch
from vllm.model_executor.kernels import linear as registry
from vllm.model_executor.parameter import permute_param_layout_
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

import ridgeline
from ridgeline._checkpoints.layer import less_128, nibbles_of
from ridgeline._frameworks.plain import reinterpreted
from ridgeline._integrations.vllm import operators
from ridgeline._ops.schema import Array
from ridgeline._prepared import unprepared
from ridgeline._quantized import Format, Quantized

Verdict = tuple[bool, str | None]

# Release 0.26 has the longer names.
_Fp8Base: Any = getattr(registry, "Fp8LinearKernel", None) or registry.FP8ScaledMMLinearKernel
_Fp8BlockBase: Any = getattr(registry, "Fp8BlockLinearKernel", None) or registry.Fp8BlockScaledMMLinearKernel


class Kernel:
    """What the kernels share. A weight stays in its layer's parameters, and has no second copy."""

    config: Any
    format_name: str
    usual: Any = None  # The kernel of vLLM's that runs the layer after all.

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return True, None

    def parts_of(self, layer: Any) -> tuple[Any, ...]:
        """Data, scales, zero points or global scale, format and block."""
        raise NotImplementedError

    def input_scale_of(self, layer: Any) -> Array | None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        """Most layouts are read as vLLM loads them."""

    def apply_weights(self, layer: Any, x: Array, bias: Array | None = None, **keywords: Any) -> Array:
        if self.usual is not None:
            return self.usual.apply_weights(layer, x, bias, **keywords)
        data, *others = self.parts_of(layer)
        return operators.quantized_linear(x, data, None, *others, bias, self.input_scale_of(layer))


class _Fp8Kernel(Kernel):
    # vLLM's own `apply_weights` quantises the input and then calls one of these. Ours does both at once.
    apply_scaled_mm = apply_block_scaled_mm = None

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        if config.input_dtype not in operators.HALF_DTYPES or config.out_dtype not in (
            None,
            config.input_dtype,
        ):
            return False, "needs a 16-bit input, and a result of the same dtype"
        if config.weight_quant_key.dtype != torch.float8_e4m3fn or config.weight_shape[1] % 16 != 0:
            return False, "needs E4M3 weights whose rows are a multiple of 16 long"
        if getattr(config, "activation_scale_ue8m0", False):
            return False, "does not round the input's scales to powers of two"
        return True, None

    def leave_to_vllm(self, layer: Any, kernels: Any, *arguments: Any) -> None:
        """For what only the layer shows, which vLLM does not pass to `can_implement`."""
        for kernel in kernels[current_platform._enum][1:]:
            if kernel.is_supported()[0] and kernel.can_implement(self.config)[0]:
                self.usual = kernel(self.config, *arguments)
                self.usual.process_weights_after_loading(layer)
                return
        raise ValueError(f"neither ridgeline nor vLLM has a kernel for {layer.prefix}")


class RidgelineFp8Kernel(_Fp8Kernel, _Fp8Base):  # type: ignore[misc]
    """One scale for the weight, or one for each output."""

    format_name = "FP8"

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._get_layer_params(layer)[3] is not None:  # FBGEMM's checkpoints bound the input's scale.
            self.leave_to_vllm(layer, registry._POSSIBLE_FP8_KERNELS, self.layer_param_names)

    def parts_of(self, layer: Any) -> tuple[Any, ...]:
        transposed, scales, _, _ = self._get_layer_params(layer)
        return transposed.t(), scales.reshape(-1, 1), None, "fp8_e4m3", (1 if scales.numel() > 1 else -1, -1)

    def input_scale_of(self, layer: Any) -> Array | None:
        return self._get_layer_params(layer)[2] if self.config.activation_quant_key.scale.static else None


class RidgelineFp8BlockKernel(_Fp8Kernel, _Fp8BlockBase):  # type: ignore[misc]
    format_name = "FP8 block"

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        blocks = [
            tuple(key.scale.group_shape) for key in (config.weight_quant_key, config.activation_quant_key)
        ]
        if blocks != [(128, 128), (1, 128)] or config.activation_quant_key.scale.static:
            return False, "needs weight blocks of 128x128, and dynamic input blocks of 1x128"
        return super().can_implement(config)

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, "is_bmm", False):  # Its model reads the weight itself, in vLLM's layout.
            self.leave_to_vllm(layer, registry._POSSIBLE_FP8_BLOCK_KERNELS)

    def parts_of(self, layer: Any) -> tuple[Any, ...]:
        scales = getattr(layer, "weight_scale_inv", None)
        return layer.weight, layer.weight_scale if scales is None else scales, None, "fp8_e4m3", (128, 128)


def _store_prepared(layer: Any, weight: Quantized, names: tuple[str | None, ...]) -> None:
    for name, part in zip(names, unprepared(ridgeline.prepare(weight, "linear"))._parts, strict=False):
        if name is not None and part is not None:
            replace_parameter(layer, name, part)


class RidgelineIntegerKernel(Kernel, registry.MPLinearKernel):  # type: ignore[misc]
    """GPTQ, AWQ and compressed-tensors, which vLLM hands over as unsigned codes packed into words."""

    @property
    def format_name(self) -> str:  # type: ignore[override]
        return f"INT{self.config.weight_type.size_bits}"

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        biased, unbiased = (
            (scalar_types.uint4b8, scalar_types.uint8b128),
            (scalar_types.uint4, scalar_types.uint8),
        )
        if config.weight_type not in (unbiased if config.zero_points else biased):
            return False, "needs 4-bit or 8-bit integers"
        if config.act_type not in operators.HALF_DTYPES or config.out_type not in (None, config.act_type):
            return False, "needs a 16-bit input, and a result of the same dtype"
        if getattr(config, "has_g_idx", False):
            return False, "does not take weights in activation order"
        length = config.partition_weight_shape[0]
        if length % 64 != 0 or (
            config.group_size != -1 and (config.group_size % 32 or length % config.group_size)
        ):
            return False, "needs whole groups of a multiple of 32 in rows of a multiple of 64"
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        def by_output(name: str, **packing: int) -> Array:
            return permute_param_layout_(getattr(layer, name), input_dim=1, output_dim=0, **packing).data

        words, scales = by_output(self.w_q_name, packed_dim=1), by_output(self.w_s_name)
        is_4_bit = self.config.weight_type.size_bits == 4
        zeros = None
        if self.config.zero_points:
            zeros = (nibbles_of if is_4_bit else less_128)(by_output(self.w_zp_name, packed_dim=0).T)
            zeros = zeros[:, : words.shape[0]].T
        data = reinterpreted(words, "uint8") if is_4_bit else less_128(words)
        format: Format = "int4" if is_4_bit else "int8"
        weight = Quantized(
            data, scales.to(self.config.act_type), format, (1, self.config.group_size), zeros=zeros
        )
        _store_prepared(layer, weight, (self.w_q_name, self.w_s_name, self.w_zp_name))

    def parts_of(self, layer: Any) -> tuple[Any, ...]:
        data, scales, zeros, *_ = self._get_weight_params(layer)
        format = f"int{self.config.weight_type.size_bits}"
        return data, scales, zeros if self.config.zero_points else None, format, (1, self.config.group_size)


class _Fp4Kernel(Kernel):
    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        """Hopper has no FP4 tensor cores, so the input stays in 16 bits."""


class RidgelineMxFp4Kernel(_Fp4Kernel, registry.MxFp4LinearKernel):  # type: ignore[misc]
    format_name = "MXFP4"

    def process_weights_after_loading(self, layer: Any) -> None:
        _store_prepared(
            layer, Quantized(layer.weight.data, layer.weight_scale.data, "mxfp4"), ("weight", "weight_scale")
        )

    def parts_of(self, layer: Any) -> tuple[Any, ...]:
        return layer.weight, layer.weight_scale, None, "mxfp4", (1, 32)


class RidgelineNvFp4Kernel(_Fp4Kernel, registry.NvFp4LinearKernel):  # type: ignore[misc]
    format_name = "NVFP4"

    def parts_of(self, layer: Any) -> tuple[Any, ...]:
        return layer.weight, layer.weight_scale, layer.weight_global_scale, "nvfp4", (1, 16)


def install() -> None:
    """`register_linear_kernel` would put them last, behind kernels that take every layer."""
    for kernels, kernel in (
        (registry._POSSIBLE_FP8_KERNELS, RidgelineFp8Kernel),
        (registry._POSSIBLE_FP8_BLOCK_KERNELS, RidgelineFp8BlockKernel),
        (registry._POSSIBLE_KERNELS, RidgelineIntegerKernel),
        (registry._POSSIBLE_MXFP4_KERNELS, RidgelineMxFp4Kernel),
        (registry._POSSIBLE_NVFP4_KERNELS, RidgelineNvFp4Kernel),
    ):
        kernels.setdefault(current_platform._enum, []).insert(0, kernel)
