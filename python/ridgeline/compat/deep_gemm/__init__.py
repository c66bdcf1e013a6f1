"""DeepGEMM's dense interface, for PyTorch tensors on any device. docs/deep_gemm.md lists what is covered."""

from ridgeline.compat.deep_gemm import _uncovered
from ridgeline.compat.deep_gemm import testing as testing
from ridgeline.compat.deep_gemm import utils as utils
from ridgeline.compat.deep_gemm._products import *  # noqa: F403
from ridgeline.compat.deep_gemm._settings import *  # noqa: F403
from ridgeline.compat.deep_gemm.utils import *  # noqa: F403

# The release whose interface this follows.
__version__ = "2.6.1"

__getattr__ = _uncovered.module_getattr(
    "deep_gemm",
    (
        "m_grouped_fp8_fp4_gemm_nt_contiguous",
        "m_grouped_fp8_fp4_gemm_nn_contiguous",
        "m_grouped_fp8_fp4_gemm_nt_masked",
        "m_grouped_fp8_gemm_nt_contiguous",
        "m_grouped_fp8_gemm_nn_contiguous",
        "m_grouped_fp8_gemm_nt_masked",
        "fp8_m_grouped_gemm_nt_masked",
        "m_grouped_bf16_gemm_nt_contiguous",
        "m_grouped_bf16_gemm_nn_contiguous",
        "m_grouped_bf16_gemm_nt_masked",
        "bf16_m_grouped_gemm_nt_masked",
        "k_grouped_fp8_gemm_nt_contiguous",
        "k_grouped_fp8_gemm_tn_contiguous",
        "k_grouped_bf16_gemm_tn_contiguous",
        "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
        "einsum",
        "fp8_einsum",
        "fp8_mqa_logits",
        "fp8_fp4_mqa_logits",
        "fp8_paged_mqa_logits",
        "fp8_fp4_paged_mqa_logits",
        "get_paged_mqa_logits_metadata",
        "tf32_hc_prenorm_gemm",
        "fp8_fp4_mega_moe",
        "bf16_mega_moe",
        "SymmBuffer",
        "get_symm_buffer_for_mega_moe",
        "transform_weights_for_mega_moe",
        "init_dist",
        "uneven_all_gather",
    ),
)
