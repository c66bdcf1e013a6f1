"""DeepGEMM's fused MoE with communication is not covered. SGLang imports this module by name."""

from ridgeline.compat.deep_gemm import _uncovered

_FUNCTIONS = (
    "SymmBuffer",
    "bf16_mega_moe",
    "fp8_fp4_mega_moe",
    "get_symm_buffer_for_mega_moe",
    "mega_moe_pre_dispatch",
    "transform_weights_for_mega_moe",
)

__getattr__ = _uncovered.module_getattr("deep_gemm.mega", _FUNCTIONS)
