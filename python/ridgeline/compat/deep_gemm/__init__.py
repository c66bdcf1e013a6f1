"""DeepGEMM's products, for PyTorch tensors on any device. docs/deep_gemm.md lists what is covered."""

from ridgeline.compat.deep_gemm import _uncovered
from ridgeline.compat.deep_gemm import testing as testing
from ridgeline.compat.deep_gemm import utils as utils
from ridgeline.compat.deep_gemm._einsum import *  # noqa: F403
from ridgeline.compat.deep_gemm._k_grouped import *  # noqa: F403
from ridgeline.compat.deep_gemm._m_grouped import *  # noqa: F403
from ridgeline.compat.deep_gemm._products import *  # noqa: F403
from ridgeline.compat.deep_gemm._settings import *  # noqa: F403
from ridgeline.compat.deep_gemm.utils import *  # noqa: F403

# The release whose interface this follows.
__version__ = "2.6.1"

__getattr__ = _uncovered.module_getattr(
    "deep_gemm",
    (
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
