"""DeepGEMM's casts and scale layouts."""

from ridgeline.compat.deep_gemm import _uncovered
from ridgeline.compat.deep_gemm.utils.layout import *  # noqa: F403
from ridgeline.compat.deep_gemm.utils.math import *  # noqa: F403

__getattr__ = _uncovered.module_getattr(
    "deep_gemm.utils",
    ("init_dist", "uneven_all_gather"),
)
