"""DeepGEMM's casts and scale layouts."""

from ridgeline.compat.deep_gemm import _uncovered
from ridgeline.compat.deep_gemm.utils.layout import *  # noqa: F403
from ridgeline.compat.deep_gemm.utils.math import *  # noqa: F403

__getattr__ = _uncovered.module_getattr(
    "deep_gemm.utils",
    ("get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor", "init_dist", "uneven_all_gather"),
)
